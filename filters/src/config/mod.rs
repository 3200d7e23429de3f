//! The configuration file. Doc comments here become the descriptions of its JSON Schema.

mod derived;
mod initializers;
mod limits;
mod namespaces;
mod resources;
mod route;
mod schema;
mod templates;
mod values;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

pub(crate) use derived::LabelSource;
pub(crate) use initializers::{Initializer, OnTimeout};
pub use limits::{ForwardedRule, LEASES, Limits, is_vital, rule_against};
pub use namespaces::{Controller, Globs, Lookup, Name, Namespaces, Pointer, Profile, Profiles};
pub use resources::{Resource, ResourcePattern, answers_to};
pub use route::Route;
pub use templates::{ObjectTemplate, Template};
pub use values::{Path, Period, Quantity, Staleness};

use derived::DerivedLabels;
use initializers::{Initializers, Viewer};
use values::{Key, LabelSelector, checked_string, or_default};

/// The rules of a kubeveil proxy. Every key is optional.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    api_version: Option<ApiVersion>,
    kind: Option<Kind>,
    #[serde(skip)]
    states_max_memory: bool,
    /// What is cached, and in how much memory.
    #[serde(deserialize_with = "or_default")]
    pub cache: Cache,
    /// What clients may hold at once, and send to the apiserver.
    #[serde(deserialize_with = "or_default")]
    pub limits: Limits,
    /// Labels that are worked out on read.
    #[serde(deserialize_with = "or_default")]
    pub(crate) derived_labels: DerivedLabels,
    /// Who must finish a new object before ordinary clients see it, in order.
    #[serde(deserialize_with = "or_default")]
    pub(crate) initializers: Initializers,
    /// Who sees uninitialized objects without asking, besides the controller manager.
    #[serde(deserialize_with = "or_default")]
    pub(crate) show_uninitialized_to: Vec<Viewer>,
    /// Hides them from the controller manager too. Quotas and garbage collection then miss them.
    pub(crate) hide_uninitialized_from_controller_manager: bool,
    /// The lifecycle and provisioning of namespaces.
    #[serde(deserialize_with = "or_default")]
    pub namespaces: Namespaces,
    /// Where the webhook `/route` sends pods.
    pub route: Option<Route>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
enum ApiVersion {
    #[serde(rename = "kubeveil.io/v1alpha1")]
    V1Alpha1,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
enum Kind {
    Configuration,
}

/// What is cached, and in how much memory.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Cache {
    /// Filled before the proxy is ready. Other resources fill on first use.
    #[serde(deserialize_with = "or_default")]
    pub preload: Vec<Resource>,
    /// The encodings in which they are filled; each takes its own memory. By default `json`.
    #[serde(deserialize_with = "or_default")]
    preload_encodings: Vec<PreloadEncoding>,
    /// Always forwarded, besides Secrets and Events.
    #[serde(deserialize_with = "or_default")]
    pub(crate) never: Vec<ResourcePattern>,
    /// Those of Secrets and Events that are cached after all.
    #[serde(deserialize_with = "or_default")]
    allow: Vec<Allowed>,
    /// Above this, stores are evicted and their reads forwarded. The process takes up to 1.25 times
    /// this and 64Mi. By default 2Gi, or what fits the limit of its cgroup.
    pub max_memory: Quantity,
    /// The most stores, one for each resource, version and encoding.
    pub max_stores: NonZeroUsize,
    /// A store that nobody reads for this long is evicted. By default 30m.
    pub idle_timeout: Period,
    /// How often each store is compared with the apiserver. By default 10m.
    pub verify_interval: Period,
    /// Above zero, a read with no resourceVersion may be answered with a proof that began within
    /// this time. It still sees all that this replica has shown. By default 0s.
    pub max_staleness: Staleness,
    /// While the apiserver is down, reads are answered from the last state, for up to this long
    /// after its last proof. By default 0s.
    pub stale_if_error: Staleness,
    /// ServiceAccounts that get such answers about `preload` from any replica, even from one that
    /// they have never called.
    #[serde(deserialize_with = "or_default")]
    pub preauthorize: Vec<ServiceAccount>,
}

/// Secrets would lie in the proxy's memory and leave the audit log, and Events expire in bulk.
const NEVER_BY_DEFAULT: [&str; 3] = ["secrets", "events", "events.events.k8s.io"];

checked_string!(
    /// One of `secrets`, `events` and `events.events.k8s.io`.
    #[schemars(extend("pattern" = "^([Ss][Ee][Cc][Rr]|[Ee][Vv])"))]
    Allowed(String),
    |text| match Resource::try_from(text.to_owned())?.0 {
        name if NEVER_BY_DEFAULT.contains(&name.as_str()) => Ok(name),
        _ => Err(format!("{text:?} needs no allowing; only {} do", NEVER_BY_DEFAULT.join(", "))),
    }
);

checked_string!(
    /// A user such as `system:serviceaccount:kube-system:coredns`.
    #[schemars(extend("pattern" = "^system:serviceaccount:[^:]+:[^:]+$"))]
    pub ServiceAccount((String, String)),
    |text| match Vec::from_iter(text.split(':'))[..] {
        ["system", "serviceaccount", namespace, name]
            if Name::is_legal(namespace) && name.split('.').all(Name::is_legal) =>
        {
            Ok((namespace.to_owned(), name.to_owned()))
        }
        _ => Err(format!("{text:?} is no ServiceAccount; write system:serviceaccount:NAMESPACE:NAME")),
    }
);

impl Cache {
    /// The resources whose reads are always forwarded. `*` may be among them.
    pub fn never(&self) -> impl Iterator<Item = &str> {
        let is_allowed = |name: &str| self.allow.iter().any(|it| it.0 == name);
        let by_default = NEVER_BY_DEFAULT
            .into_iter()
            .filter(move |it| !is_allowed(it));
        by_default.chain(self.never.iter().map(|it| it.as_str()))
    }

    /// The encodings in which the resources of `preload` are filled.
    pub fn preload_encodings(&self) -> &[PreloadEncoding] {
        match &self.preload_encodings[..] {
            [] => &[PreloadEncoding::Json],
            chosen => chosen,
        }
    }
}

/// An encoding in which to fill a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PreloadEncoding {
    /// What kubectl and most libraries ask for.
    Json,
    /// What Kubernetes' own components ask for. Custom resources have none.
    Protobuf,
}

const fn count(value: usize) -> NonZeroUsize {
    NonZeroUsize::MIN.saturating_add(value - 1)
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            preload: Vec::new(),
            preload_encodings: Vec::new(),
            never: Vec::new(),
            allow: Vec::new(),
            max_memory: Quantity(2 << 30),
            max_stores: count(512),
            idle_timeout: Period(Duration::from_secs(30 * 60)),
            verify_interval: Period(Duration::from_secs(10 * 60)),
            max_staleness: Staleness(Duration::ZERO),
            stale_if_error: Staleness(Duration::ZERO),
            preauthorize: Vec::new(),
        }
    }
}

/// Why a configuration was not accepted, with the line.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadConfig(String);

impl Config {
    /// Reads YAML or JSON.
    pub fn parse(bytes: &[u8]) -> Result<Self, BadConfig> {
        // Empty documents are skipped, such as the one after a closing `---`.
        let mut documents: Vec<Self> =
            serde_saphyr::from_slice_multiple(bytes).map_err(|error| {
                BadConfig(error.render_with_formatter(&serde_saphyr::UserMessageFormatter))
            })?;
        match (documents.pop(), documents.is_empty()) {
            (config, true) => {
                let untyped: Vec<serde_json::Value> =
                    serde_saphyr::from_slice_multiple(bytes).unwrap_or_default();
                Ok(Self {
                    states_max_memory: untyped
                        .iter()
                        .any(|it| it.pointer("/cache/maxMemory").is_some()),
                    ..config.unwrap_or_default()
                })
            }
            (_, false) => Err(BadConfig(
                "it holds several YAML documents; join them".to_owned(),
            )),
        }
    }

    /// Each resource that a rule names, with the key of that rule.
    pub fn named_resources(&self) -> BTreeSet<(&'static str, &str)> {
        let mut named = BTreeSet::new();
        let mut add = |key, name| named.insert((key, String::as_str(name)));
        for name in &self.cache.preload {
            add("cache.preload", name);
        }
        for name in &self.cache.never {
            add("cache.never", name);
        }
        for name in self.derived_labels.0.iter().flat_map(|it| &it.resources) {
            add("derivedLabels", name);
        }
        for name in self.initializers.0.iter().flat_map(|it| &it.resources) {
            add("initializers", name);
        }
        for name in self
            .show_uninitialized_to
            .iter()
            .flat_map(|it| &it.resources)
        {
            add("showUninitializedTo", name);
        }
        for name in self.namespaces.profiles.iter().flat_map(Profile::resources) {
            add("namespaces.profiles", name);
        }
        for name in self.limits.forwarded.iter().flat_map(|it| &it.resources) {
            add("limits.forwarded", name);
        }
        named.retain(|(_, name)| *name != "*");
        named
    }

    /// Whether routed pods may reach the apiserver while no replica is ready. There they would
    /// see no derived label, and every uninitialized object.
    pub fn allows_fallback(&self) -> bool {
        let is_wanted = (self.route.as_ref()).is_some_and(|it| it.fallback != Some(false));
        is_wanted
            && self.derived_labels.0.is_empty()
            && self.initializers.0.is_empty()
            && self.namespaces.profiles.is_empty()
    }

    /// Lowers `cache.maxMemory` to `bytes`, unless the file sets it.
    pub fn lower_default_max_memory(&mut self, bytes: usize) {
        if !self.states_max_memory {
            self.cache.max_memory.0 = bytes.min(self.cache.max_memory.0);
        }
    }

    /// The JSON Schema of the file.
    pub fn schema() -> serde_json::Value {
        schema::of::<Self>()
    }
}
