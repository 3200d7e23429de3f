//! What a request is about, by the apiserver's rules for paths.

use http::Method;
use percent_encoding::{percent_decode_str, utf8_percent_encode};

use super::Query;
use super::query::ESCAPED;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
    DeleteCollection,
}

impl Verb {
    pub fn name(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Watch => "watch",
            Self::Create => "create",
            Self::Update => "update",
            Self::Patch => "patch",
            Self::Delete => "delete",
            Self::DeleteCollection => "deletecollection",
        }
    }

    pub fn is_read(self) -> bool {
        matches!(self, Self::Get | Self::List | Self::Watch)
    }
}

/// The groups that kube-apiserver serves itself, which alone are sure to have protobuf.
const BUILT_IN_GROUPS: [&str; 19] = [
    "admissionregistration",
    "apiextensions",
    "apiregistration",
    "authentication",
    "authorization",
    "certificates",
    "coordination",
    "discovery",
    "events",
    "flowcontrol.apiserver",
    "internal.apiserver",
    "lifecycle",
    "networking",
    "node",
    "rbac.authorization",
    "resource",
    "scheduling",
    "storage",
    "storagemigration",
];

/// A resource in one version of its group.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Resource {
    /// `plural` or `plural.group`, as the configuration and the apiserver's messages name it.
    name: String,
    plural_length: usize,
    version: String,
}

impl Resource {
    pub fn new(group: &str, version: &str, plural: &str) -> Self {
        Self {
            name: match group {
                "" => plural.to_owned(),
                _ => [plural, ".", group].concat(),
            },
            plural_length: plural.len(),
            version: version.to_owned(),
        }
    }

    pub fn namespaces() -> Self {
        Self::new("", "v1", "namespaces")
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn plural(&self) -> &str {
        &self.name[..self.plural_length]
    }

    pub fn group(&self) -> &str {
        self.name.get(self.plural_length + 1..).unwrap_or("")
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    pub fn is_built_in(&self) -> bool {
        let group = self.group();
        matches!(
            group,
            "" | "apps" | "autoscaling" | "batch" | "extensions" | "policy"
        ) || (group.strip_suffix(".k8s.io")).is_some_and(|it| BUILT_IN_GROUPS.contains(&it))
    }

    /// Where its group and version are discovered.
    pub fn api_path(&self) -> String {
        let [group, version] = [self.group(), self.version()].map(escape);
        match group.as_str() {
            "" => format!("/api/{version}"),
            _ => format!("/apis/{group}/{version}"),
        }
    }

    /// The path of one object or, with an empty `name`, of the collection.
    pub fn path(&self, namespace: &str, name: &str) -> String {
        let mut path = self.api_path();
        let scope = (!namespace.is_empty()).then_some(["namespaces", namespace]);
        let name = (!name.is_empty()).then_some(name);
        for segment in scope
            .into_iter()
            .flatten()
            .chain([self.plural()])
            .chain(name)
        {
            path.push('/');
            path.extend(utf8_percent_encode(segment, ESCAPED));
        }
        path
    }
}

fn escape(segment: &str) -> String {
    utf8_percent_encode(segment, ESCAPED).collect()
}

/// A request for a resource.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestInfo {
    pub verb: Verb,
    pub resource: Resource,
    /// Empty across namespaces, and for cluster-scoped objects, Namespaces included.
    pub namespace: String,
    pub name: String,
    pub subresource: String,
    /// Whether the path begins with the old `/watch/`.
    pub is_legacy_watch: bool,
    /// Whether the path is the plain spelling of the above. Only such a path is ever cached.
    pub is_canonical: bool,
}

impl RequestInfo {
    /// `None` for what is no resource request, or has a method that no rule concerns.
    pub fn parse(method: &Method, path: &str, query: &Query) -> Option<Self> {
        let decoded = percent_decode_str(path).decode_utf8_lossy();
        let segments: Vec<_> = decoded.trim_matches('/').split('/').collect();
        let (group, version, rest) = match segments.as_slice() {
            ["api", version, rest @ ..] => ("", *version, rest),
            ["apis", group, version, rest @ ..] if !group.is_empty() => (*group, *version, rest),
            _ => return None,
        };
        let (is_legacy_watch, rest) = match rest {
            ["watch", rest @ ..] => (true, rest),
            _ => (false, rest),
        };
        let (namespace, rest) = match rest {
            ["namespaces", _] | ["namespaces", _, "status" | "finalize", ..] => (None, rest),
            ["namespaces", namespace, rest @ ..] => (Some(*namespace), rest),
            _ => (None, rest),
        };
        let part = |index: usize| rest.get(index).copied().unwrap_or("");
        let is_named = !part(1).is_empty();
        let verb = match *method {
            // For a custom resource, the apiserver takes this verb whatever the method.
            _ if is_legacy_watch => Verb::Watch,
            Method::GET if is_named => Verb::Get,
            Method::GET if query.flag("watch") == Some(true) => Verb::Watch,
            Method::GET => Verb::List,
            Method::POST => Verb::Create,
            Method::PUT => Verb::Update,
            Method::PATCH => Verb::Patch,
            Method::DELETE if is_named => Verb::Delete,
            Method::DELETE => Verb::DeleteCollection,
            _ => return None,
        };
        let is_plain = |segment: &&str| !matches!(*segment, "" | "." | "..");
        Some(Self {
            verb,
            resource: Resource::new(group, version, rest.first()?),
            namespace: namespace.unwrap_or("").to_owned(),
            name: part(1).to_owned(),
            subresource: part(2).to_owned(),
            is_legacy_watch,
            is_canonical: !path.contains('%')
                && (!is_legacy_watch || method == Method::GET)
                && path.strip_prefix('/') == Some(path.trim_matches('/'))
                && segments.iter().all(is_plain)
                && !part(0).contains('.'),
        })
    }

    /// Whether the request and its reply carry the object itself, and not a Scale or a log.
    pub fn carries_object(&self) -> bool {
        matches!(
            self.subresource.as_str(),
            "" | "status" | "finalize" | "approval" | "ephemeralcontainers" | "resize"
        )
    }

    /// Whether the apiserver would hold it open without a time limit.
    pub fn is_long_running(&self) -> bool {
        self.verb == Verb::Watch
            || matches!(
                self.subresource.as_str(),
                "log" | "exec" | "attach" | "portforward" | "proxy"
            )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get(path: &str) -> Option<(Verb, String, bool)> {
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let it = RequestInfo::parse(&Method::GET, path, &Query::new(query))?;
        let parts = [it.resource.name(), &it.namespace, &it.name, &it.subresource];
        Some((it.verb, parts.join("|"), it.is_canonical))
    }

    #[test]
    fn reads_paths_as_the_apiserver_does() {
        use Verb::{Get, List, Watch};
        for (path, verb, parts, canonical) in [
            ("/api/v1/pods", List, "pods|||", true),
            (
                "/apis/apps/v1/namespaces/a/deployments?watch=",
                Watch,
                "deployments.apps|a||",
                true,
            ),
            (
                "/api/v1/namespaces/a/pods/p?watch=1",
                Get,
                "pods|a|p|",
                true,
            ),
            (
                "/api/v1/watch/namespaces/a/pods/p",
                Watch,
                "pods|a|p|",
                true,
            ),
            ("/api/v1/namespaces/a", Get, "namespaces||a|", true),
            (
                "/api/v1/namespaces/a/status",
                Get,
                "namespaces||a|status",
                true,
            ),
            ("api/v1/pods/", List, "pods|||", false),
            ("/api/v1/namespaces//pods", List, "pods|||", false),
            ("/api/v1/namespaces/a%2Fpods", List, "pods|a||", false),
            ("/api/v1/namespaces/a/pods///x", List, "pods|a||", false),
            ("/api/v1/namespaces/a/pods//", List, "pods|a||", false),
            (
                "/api/v1/namespaces/a/pods/p%2Fstatus",
                Get,
                "pods|a|p|status",
                false,
            ),
            ("/api/v1/namespaces/a/pods/..", Get, "pods|a|..|", false),
            (
                "/api/v1/deployments.apps",
                List,
                "deployments.apps|||",
                false,
            ),
        ] {
            assert_eq!(
                get(path),
                Some((verb, parts.to_owned(), canonical)),
                "{path}"
            );
        }
        for path in ["/api/v1", "/apis/apps/v1", "/version", "/api/v1/watch"] {
            assert_eq!(get(path), None, "{path}");
        }
    }
}
