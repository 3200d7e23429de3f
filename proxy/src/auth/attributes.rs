//! What an access review asks about.

use serde::Serialize;
use serde_json::{Value, json};

use super::authorizer::Breadth;
use super::{AuthError, Caller, Fingerprint, fingerprint};
use crate::request::RequestInfo;

/// What a caller wants to do. Empty means any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Attributes<'a> {
    pub verb: &'a str,
    pub group: &'a str,
    pub version: &'a str,
    pub resource: &'a str,
    pub subresource: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
    #[serde(skip)]
    pub field_selector: &'a str,
    #[serde(skip)]
    pub label_selector: &'a str,
    /// Set only for a request that is for no resource, such as discovery.
    #[serde(skip)]
    pub path: &'a str,
}

impl<'a> Attributes<'a> {
    pub const LIST_NAMESPACES: Self = Self {
        verb: "list",
        group: "",
        version: "v1",
        resource: "namespaces",
        subresource: "",
        namespace: "",
        name: "",
        field_selector: "",
        label_selector: "",
        path: "",
    };

    /// What the apiserver authorizes for `info`, selectors aside.
    pub fn to(info: &'a RequestInfo) -> Self {
        let resource = &info.resource;
        Self {
            verb: info.verb.name(),
            group: resource.group(),
            version: resource.version(),
            resource: resource.plural(),
            subresource: &info.subresource,
            // A Namespace counts as being inside itself.
            namespace: match (resource.plural(), info.namespace.as_str()) {
                ("namespaces", "") => &info.name,
                (_, namespace) => namespace,
            },
            name: &info.name,
            ..Self::default()
        }
    }

    /// What a decision about it is kept by.
    pub(super) fn key(&self, caller: &Caller, breadth: Breadth) -> Fingerprint {
        let Self {
            verb,
            group,
            version,
            resource,
            subresource,
            namespace,
            name,
            field_selector,
            label_selector,
            path,
        } = *self;
        let what = [verb, group, version, resource, subresource, namespace, name];
        let rest = [field_selector, label_selector, path];
        let who = [&caller.identity[..], &[breadth as u8]];
        fingerprint(
            who.into_iter()
                .chain(what.into_iter().chain(rest).map(str::as_bytes)),
        )
    }

    pub(super) fn review(&self) -> Value {
        if !self.path.is_empty() {
            return json!({"spec": {"nonResourceAttributes": {"verb": self.verb, "path": self.path}}});
        }
        let mut attributes = json!(self);
        let (field, label) = (self.field_selector, self.label_selector);
        for (key, selector) in [("fieldSelector", field), ("labelSelector", label)] {
            if !selector.is_empty() {
                attributes[key] = json!({"rawSelector": selector});
            }
        }
        json!({"spec": {"resourceAttributes": attributes}})
    }

    /// The denial, in the apiserver's words.
    pub(super) fn denied(&self, user: &str) -> AuthError {
        let (verb, group) = (self.verb, self.group);
        let resource = [self.resource, self.subresource].join("/");
        let resource = resource.trim_end_matches('/');
        let scope = match self.namespace {
            "" => "at the cluster scope".to_owned(),
            namespace => format!("in the namespace {namespace:?}"),
        };
        let why = format!(
            "User {user:?} cannot {verb} resource {resource:?} in API group {group:?} {scope}"
        );
        let qualified = [self.resource, group].join(".");
        let (resource, name) = (qualified.trim_end_matches('.').into(), self.name.into());
        AuthError::Forbidden {
            resource,
            name,
            why,
        }
    }
}
