//! The binding and the role by which RBAC allowed a request.
//!
//! Nothing is allowed here. A decision of the apiserver lasts for as long as its grant holds.

use serde::Deserialize;

use super::Attributes;
use super::identity::{UserInfo, service_account_name};

#[derive(Debug, PartialEq)]
enum Subject {
    User(String),
    Group(String),
}

#[derive(Debug, PartialEq)]
pub(super) struct Grant {
    /// That of the binding. Empty for a ClusterRoleBinding.
    pub namespace: String,
    pub binding: String,
    pub role: RoleRef,
    subject: Subject,
}

#[derive(Debug, PartialEq, Deserialize)]
pub(super) struct RoleRef {
    kind: String,
    pub name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Binding {
    role_ref: RoleRef,
    subjects: Vec<BoundSubject>,
}

#[derive(Deserialize)]
struct BoundSubject {
    kind: String,
    name: String,
    #[serde(default)]
    namespace: String,
}

#[derive(Deserialize)]
struct Role {
    rules: Vec<Rule>,
}

/// A field that is not known here could narrow the rule.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Rule {
    verbs: Vec<String>,
    api_groups: Vec<String>,
    resources: Vec<String>,
    resource_names: Vec<String>,
    #[serde(rename = "nonResourceURLs")]
    paths: Vec<String>,
}

impl Rule {
    fn allows(&self, asked: &Attributes<'_>) -> bool {
        let has = |list: &[String], value: &str| list.iter().any(|it| it == "*" || it == value);
        let is_path = |it: &String| {
            it == asked.path
                || (it.ends_with('*') && asked.path.starts_with(it.trim_end_matches('*')))
        };
        let is_resource = |it: &String| match (it.split_once('/'), asked.subresource) {
            (None, subresource) => it == "*" || (it == asked.resource && subresource.is_empty()),
            (Some(_), "") => false,
            (Some((resource, sub)), subresource) => {
                (resource == "*" || resource == asked.resource) && sub == subresource
            }
        };
        let names = &self.resource_names;
        has(&self.verbs, asked.verb)
            && match asked.path {
                "" => {
                    has(&self.api_groups, asked.group)
                        && self.resources.iter().any(is_resource)
                        && (names.is_empty() || names.iter().any(|it| it == asked.name))
                }
                _ => self.paths.iter().any(is_path),
            }
    }
}

impl Subject {
    fn new(kind: &str, name: &str, namespace: &str) -> Option<Self> {
        match kind {
            "User" => Some(Self::User(name.to_owned())),
            "Group" => Some(Self::Group(name.to_owned())),
            "ServiceAccount" => Some(Self::User(service_account_name(namespace, name))),
            _ => None,
        }
    }
}

impl RoleRef {
    pub fn is_namespaced(&self) -> bool {
        self.kind == "Role"
    }
}

impl Grant {
    /// From the `reason` of a review. A webhook can give the same words, so they count only once
    /// [`holds`](Self::holds) has found them true.
    pub fn parse(reason: &str) -> Option<Self> {
        let parts = reason.strip_prefix("RBAC: allowed by ")?.split('"');
        let [binding_kind, binding, role_kind, role, kind, subject, ""] =
            parts.collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (binding, namespace) = match binding_kind {
            "ClusterRoleBinding " => (binding, ""),
            "RoleBinding " => binding.split_once('/')?,
            _ => return None,
        };
        let kind = kind.strip_prefix(" to ")?.trim_end();
        let (name, home) = match kind {
            "ServiceAccount" => subject.split_once('/')?,
            _ => (subject, ""),
        };
        let role = RoleRef {
            kind: role_kind.strip_prefix(" of ")?.trim_end().to_owned(),
            name: role.to_owned(),
        };
        // A name with an escape in it is spelled otherwise in its object.
        (!reason.contains('\\')).then_some(Self {
            namespace: namespace.to_owned(),
            binding: binding.to_owned(),
            role,
            subject: Subject::new(kind, name, home)?,
        })
    }

    pub fn is_for(&self, user: &UserInfo) -> bool {
        match &self.subject {
            Subject::User(name) => user.username == *name,
            Subject::Group(name) => user.groups.contains(name),
        }
    }

    /// Whether its binding and its role, as these are in JSON, allow `asked` to its subject.
    pub fn holds(&self, binding: &[u8], role: &[u8], asked: &Attributes<'_>) -> bool {
        let (Ok(binding), Ok(role)) = (
            serde_json::from_slice::<Binding>(binding),
            serde_json::from_slice::<Role>(role),
        ) else {
            return false;
        };
        let is_subject = |it: &BoundSubject| {
            let home = Some(&it.namespace).filter(|it| !it.is_empty());
            let subject = Subject::new(&it.kind, &it.name, home.unwrap_or(&self.namespace));
            subject.as_ref() == Some(&self.subject)
        };
        (self.namespace.is_empty() || self.namespace == asked.namespace)
            && binding.role_ref == self.role
            && binding.subjects.iter().any(is_subject)
            && role.rules.iter().any(|it| it.allows(asked))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const REASON: &str =
        r#"RBAC: allowed by RoleBinding "b/shop" of ClusterRole "r" to ServiceAccount "web/shop""#;
    const GET: Attributes<'_> = Attributes {
        verb: "get",
        resource: "pods",
        namespace: "shop",
        name: "a",
        ..Attributes::LIST_NAMESPACES
    };

    /// Whether the grant holds after `change` to its binding and to the one rule of its role.
    fn holds(change: Value, asked: Attributes<'_>) -> bool {
        let mut objects = json!({
            "binding": {
                "roleRef": {"kind": "ClusterRole", "name": "r"},
                "subjects": [{"kind": "ServiceAccount", "name": "web"}],
            },
            "rule": {"verbs": ["get"], "apiGroups": [""], "resources": ["pods", "*/scale"]},
        });
        json_patch::merge(&mut objects, &change);
        let role = json!({"rules": [objects["rule"]]}).to_string();
        let binding = objects["binding"].to_string();
        (Grant::parse(REASON).unwrap()).holds(binding.as_bytes(), role.as_bytes(), &asked)
    }

    #[test]
    fn a_grant_ends_with_any_part_of_it() {
        assert!(holds(json!({}), GET));
        assert!(holds(
            json!({"rule": {"verbs": ["*"], "resourceNames": ["a"]}}),
            GET
        ));
        let elsewhere = json!([{"kind": "ServiceAccount", "name": "web", "namespace": "other"}]);
        for change in [
            json!({"binding": {"subjects": null}}),
            json!({"binding": {"subjects": elsewhere}}),
            json!({"binding": {"subjects": [{"kind": "Group", "name": "web"}]}}),
            json!({"binding": {"roleRef": {"kind": "Role"}}}),
            json!({"rule": {"verbs": ["list"]}}),
            json!({"rule": {"apiGroups": ["apps"]}}),
            json!({"rule": {"resources": ["pods/log", "pods/", "*/"]}}),
            json!({"rule": {"resourceNames": ["*", ""]}}),
            json!({"rule": {"conditions": []}}),
        ] {
            assert!(!holds(change.clone(), GET), "{change}");
        }
    }

    #[test]
    fn a_grant_covers_only_its_namespace_and_its_subresources() {
        let covers = |namespace, subresource| {
            holds(
                json!({}),
                Attributes {
                    namespace,
                    subresource,
                    ..GET
                },
            )
        };
        assert!(covers("shop", "scale"));
        assert!(!covers("shop", "log") && !covers("other", "") && !covers("", ""));
    }

    #[test]
    fn any_other_reason_is_no_grant() {
        for reason in [
            "",
            "allowed by a webhook",
            &REASON.replace("web", r"\u00a0"),
            &REASON[..40],
        ] {
            assert_eq!(Grant::parse(reason), None, "{reason}");
        }
    }
}
