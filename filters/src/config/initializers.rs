//! The `initializers` and `showUninitializedTo` sections.

use std::time::Duration;

use kubeveil_cache::selector::is_label_key;
use schemars::JsonSchema;
use serde::Deserialize;

use super::values::checked_string;
use super::{LabelSelector, Period, ResourcePattern};
use crate::initializers::{check_name, is_built_in};

checked_string!(
    /// A domain of at least three segments, such as `sidecar.example.com`.
    InitializerName(String),
    |text| match check_name(text) {
        Err(why) => Err(format!("the initializer's name {text:?} {why}")),
        Ok(()) if is_built_in(text) => Err(format!("the name {text} is in kubeveil's own domain")),
        Ok(()) => Ok(text.to_owned()),
    }
);

checked_string!(
    /// The name of a namespace.
    ExemptNamespace(String),
    |text| match !text.contains('.') && is_label_key(&format!("{text}/x")) {
        true => Ok(text.to_owned()),
        false => Err(format!("{text:?} is no name of a namespace; for many, use namespaceSelector")),
    }
);

/// A controller that finishes new objects.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Initializer {
    /// Its name in the lists of pending objects.
    pub name: InitializerName,
    /// The resources whose new objects wait for it; `*` for all.
    pub resources: Vec<ResourcePattern>,
    /// Only objects in namespaces with these labels.
    pub namespace_selector: Option<LabelSelector>,
    /// Only objects with these labels.
    pub object_selector: Option<LabelSelector>,
    /// How long it may take. By default 5m.
    #[serde(default = "default_timeout")]
    pub timeout: Period,
    /// What happens when it takes longer.
    #[serde(default)]
    pub on_timeout: OnTimeout,
    /// Namespaces whose objects never wait for it. By default `kube-system`.
    #[serde(default = "default_exempt_namespaces")]
    pub exempt_namespaces: Vec<ExemptNamespace>,
}

impl Initializer {
    pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5 * 60);
}

fn default_timeout() -> Period {
    Period(Initializer::DEFAULT_TIMEOUT)
}

fn default_exempt_namespaces() -> Vec<ExemptNamespace> {
    vec![ExemptNamespace("kube-system".to_owned())]
}

/// What happens to an object whose initializer takes too long.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum OnTimeout {
    /// The object is deleted.
    #[default]
    Fail,
    /// It goes on without this initializer.
    Ignore,
}

/// A user who sees uninitialized objects without asking.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Viewer {
    /// A user's name. A ServiceAccount's is `system:serviceaccount:NAMESPACE:NAME`.
    pub user: String,
    /// The resources that they see whole; `*` for all.
    pub resources: Vec<ResourcePattern>,
}

impl Viewer {
    /// With pods hidden from it, quotas and replica counts go wrong.
    pub(super) fn controller_manager() -> Self {
        let resources = ["pods", "namespaces"].map(|name| ResourcePattern(name.to_owned()));
        Self {
            user: "system:kube-controller-manager".to_owned(),
            resources: resources.into(),
        }
    }
}
