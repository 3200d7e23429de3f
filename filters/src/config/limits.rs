//! The `limits` section.

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::time::Duration;

use schemars::JsonSchema;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{IntoDeserializer, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::values::{checked_string, or_default};
use super::{Period, Quantity, Resource, ResourcePattern, count, schema};

/// The resource that leaders hold.
pub const LEASES: &str = "leases.coordination.k8s.io";

/// What clients may hold at once, and send to the apiserver.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Limits {
    /// Open connections, of all users together.
    pub connections: NonZeroUsize,
    /// Open connections from one IP address.
    pub connections_per_address: NonZeroUsize,
    /// Open watches and other long-running requests of one user.
    pub watches_per_user: NonZeroUsize,
    /// Other requests of one user that are in flight.
    pub requests_per_user: NonZeroUsize,
    /// The size of one user's open requests together. By default 256Mi.
    pub request_bytes_per_user: Quantity,
    /// A client that takes this long to send a request, or to read on, is dropped. By default 30s.
    pub client_timeout: Period,
    /// Limits on the requests that reach the apiserver. The first rule that matches applies.
    #[serde(deserialize_with = "or_default")]
    pub forwarded: ForwardedRules,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: count(20_000),
            connections_per_address: count(15_000),
            watches_per_user: count(50_000),
            requests_per_user: count(10_000),
            request_bytes_per_user: Quantity(256 << 20),
            client_timeout: Period(Duration::from_secs(30)),
            forwarded: ForwardedRules::default(),
        }
    }
}

/// Rules, each with a name of its own.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(try_from = "Vec<ForwardedRule>")]
#[schemars(with = "Vec<ForwardedRule>")]
pub struct ForwardedRules(Vec<ForwardedRule>);

impl std::ops::Deref for ForwardedRules {
    type Target = [ForwardedRule];

    fn deref(&self) -> &[ForwardedRule] {
        &self.0
    }
}

impl TryFrom<Vec<ForwardedRule>> for ForwardedRules {
    type Error = String;

    fn try_from(rules: Vec<ForwardedRule>) -> Result<Self, String> {
        let mut seen = HashSet::new();
        match rules.iter().find(|it| !seen.insert(&*it.name)) {
            Some(twice) => Err(format!("two rules are called {}", *twice.name)),
            None => Ok(Self(rules)),
        }
    }
}

/// What each user may send on each replica. A key that is left out matches everything, or sets no limit.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ForwardedRule {
    /// Refusals, reports and metrics show it.
    pub name: RuleName,
    /// Globs for the user's name.
    #[serde(default, deserialize_with = "one_or_more")]
    #[schemars(transform = schema::one_or_more)]
    users: Vec<Glob>,
    /// Globs for `User-Agent`, or for its first word.
    #[serde(default, deserialize_with = "one_or_more")]
    #[schemars(transform = schema::one_or_more)]
    agents: Vec<Glob>,
    /// As in RBAC.
    #[serde(default, deserialize_with = "one_or_more")]
    #[schemars(transform = schema::one_or_more)]
    verbs: Vec<Verb>,
    /// Each with its subresources.
    #[serde(default, deserialize_with = "one_or_more")]
    #[schemars(transform = schema::one_or_more)]
    pub(super) resources: Vec<ResourcePattern>,
    /// Requests a second, which may come at once. Zero refuses all.
    pub per_second: Option<Rate>,
    /// Requests whose replies have not ended.
    pub in_flight: Option<usize>,
    /// Counts what it would refuse, and refuses nothing.
    #[serde(default)]
    pub dry_run: bool,
}

impl ForwardedRule {
    /// Whether it is about such a request. `resource` is empty if the request is for none.
    pub fn matches_request(&self, agent: &str, verb: &str, resource: &str) -> bool {
        let product = agent.split(' ').next().unwrap_or(agent);
        any_or_none(&self.verbs, |it| it.0 == "*" || it.0 == verb)
            && any_or_none(&self.resources, |it| it.covers(resource))
            && any_or_none(&self.agents, |it| it.matches(product) || it.matches(agent))
    }

    /// Whether it is about a caller of this name, or about one who has none.
    pub fn matches_user(&self, name: Option<&str>) -> bool {
        any_or_none(&self.users, |glob| name.is_some_and(|it| glob.matches(it)))
    }
}

/// Whether workloads fail if such a request is late. A leader that cannot renew its Lease steps
/// down, and a server that cannot review its callers refuses them.
pub fn is_vital(verb: &str, resource: &str) -> bool {
    match resource.split_once('.') {
        Some((_, "authentication.k8s.io" | "authorization.k8s.io")) => true,
        _ => resource == LEASES && verb != "list",
    }
}

/// A rule, as it is written, that slows such requests of `user` to one a second. `None` if they
/// are vital, or no rule can name `resource`.
pub fn rule_against(user: &str, verb: &str, resource: &str) -> Option<Value> {
    Resource::exactly(resource).filter(|_| !is_vital(verb, resource))?;
    let words = user.trim_start_matches("system:serviceaccount:");
    let plural = resource.split('.').next()?;
    let name = format!("{verb}-{plural:.20}-{words:.25}");
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let mut rule = json!({
        "name": name.trim_end_matches('-'), "users": [literal_glob(user)],
        "verbs": [verb], "resources": [resource], "perSecond": 1,
    });
    // Each pod of an account needs its own watch open.
    if verb != "watch" {
        rule["inFlight"] = 1.into();
    }
    Some(rule)
}

fn any_or_none<T>(list: &[T], matches: impl Fn(&T) -> bool) -> bool {
    list.is_empty() || list.iter().any(matches)
}

/// Reads a list, or one value for a list of one. An empty list could mean all or none.
fn one_or_more<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    struct List<T>(std::marker::PhantomData<T>);
    impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a list that is not empty; leave the key out to match everything")
        }

        fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<Vec<T>, E> {
            T::deserialize(text.into_deserializer()).map(|it| vec![it])
        }

        fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
            let list = Vec::deserialize(SeqAccessDeserializer::new(items))?;
            match list.is_empty() {
                true => Err(serde::de::Error::invalid_length(0, &self)),
                false => Ok(list),
            }
        }
    }
    from.deserialize_any(List(std::marker::PhantomData))
}

checked_string!(
    /// Up to 63 letters, digits, `-`, `_` and `.`.
    #[schemars(extend("type" = ["string", "number"], "pattern" = "^[A-Za-z0-9_.-]{1,63}$"))]
    pub RuleName(String),
    |text| match kubeveil_cache::selector::is_label_key(text) && !text.contains('/') {
        true => Ok(text.to_owned()),
        false => Err(format!("{text:?} is no name; use up to 63 letters, digits, -, _ and .")),
    }
);

const VERBS: &str = "get list watch create update patch delete deletecollection *";

checked_string!(
    /// One of `get`, `list`, `watch`, `create`, `update`, `patch`, `delete`, `deletecollection` and `*`.
    #[schemars(extend("pattern" = format!("^({})$", VERBS.replace(' ', "|").replace('*', r"\*"))))]
    Verb(String),
    |text| match VERBS.split(' ').any(|it| it == text) {
        true => Ok(text.to_owned()),
        false => Err(format!("{text:?} is none of the verbs {VERBS}")),
    }
);

/// A pattern with `*`, `?`, `[a-z]` and `{a,b}`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
struct Glob(globset::GlobMatcher);

impl Glob {
    fn matches(&self, text: &str) -> bool {
        self.0.is_match(text)
    }
}

impl TryFrom<String> for Glob {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.contains(['“', '”', '‘', '’']) {
            return Err(format!("{text:?} has typographic quotes; write \" instead"));
        }
        let glob = globset::Glob::new(&text).map_err(|error| error.to_string())?;
        Ok(Self(glob.compile_matcher()))
    }
}

/// The glob that matches `text` alone.
fn literal_glob(text: &str) -> String {
    globset::escape(text).replace('\\', "\\\\")
}

/// Zero, or from one request an hour upwards.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "f64")]
#[schemars(with = "f64", extend("minimum" = 0))]
pub struct Rate(pub f64);

impl TryFrom<f64> for Rate {
    type Error = String;

    fn try_from(rate: f64) -> Result<Self, String> {
        match rate == 0.0 || (rate.is_finite() && rate * 3600.0 >= 1.0) {
            true => Ok(Self(rate)),
            false => Err(format!(
                "{rate} is no rate; write 0, or one request an hour or more"
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    fn rule(keys: &str) -> Result<ForwardedRule, String> {
        let text = format!("limits:\n  forwarded:\n    - {{name: a, {keys}}}");
        let config = Config::parse(text.as_bytes()).map_err(|it| it.to_string())?;
        Ok(config.limits.forwarded[0].clone())
    }

    #[test]
    fn every_key_that_is_given_must_match() {
        let agent = "fluent-bit/3.1 (linux/amd64)";
        for (keys, matches) in [
            ("perSecond: 0", true),
            ("verbs: [get, list], resources: [secret]", true),
            (r#"verbs: ["*"], resources: "*""#, true),
            ("verbs: [watch], resources: [secrets]", false),
            ("verbs: [list], resources: [pods]", false),
            ("agents: [fluent-bit/3.1]", true),
            (r#"agents: ["*linux*"]"#, true),
            ("agents: [fluent-bit]", false),
        ] {
            let found = rule(keys)
                .unwrap()
                .matches_request(agent, "list", "secrets");
            assert_eq!(found, matches, "{keys}");
        }
        let of_logging = rule(r#"users: ["system:serviceaccount:logging:*"]"#).unwrap();
        assert!(of_logging.matches_user(Some("system:serviceaccount:logging:agent")));
        assert!(!of_logging.matches_user(Some("system:serviceaccount:logging2:agent")));
        assert!(!of_logging.matches_user(None));
        assert!(rule("inFlight: 1").unwrap().matches_user(None));
    }

    #[test]
    fn a_literal_glob_matches_its_text_alone() {
        for name in [r"CORP\al*ce", "a[b]{c,d}?", "https://issuer/#1"] {
            let glob = Glob::try_from(literal_glob(name)).unwrap();
            assert!(glob.matches(name) && !glob.matches(r"CORP\alice"), "{name}");
        }
    }

    #[test]
    fn a_rule_that_could_hold_the_wrong_caller_or_none_is_refused() {
        for (keys, why) in [
            ("users: []", "leave the key out"),
            ("users: null", "leave the key out"),
            ("users: [“alice”]", "typographic quotes"),
            (r#"agents: ["[a"]"#, "unclosed"),
            ("verbs: [LIST]", "none of the verbs"),
            ("resources: [secretz]", "no built-in resource"),
            ("perSecond: -1", "no rate"),
            ("inFlight: -1", "line 3"),
            ("persecond: 1", "unknown field"),
            ("inFlight: 1}\n    - {name: a", "two rules are called a"),
        ] {
            let error = rule(keys).unwrap_err();
            assert!(error.contains(why), "{keys}: {error}");
        }
    }

    #[test]
    fn no_rule_is_written_against_a_vital_request() {
        for (verb, resource, has_rule) in [
            ("get", LEASES, false),
            ("update", LEASES, false),
            ("list", LEASES, true),
            ("create", "tokenreviews.authentication.k8s.io", false),
            ("create", "subjectaccessreviews.authorization.k8s.io", false),
            ("list", "roles.rbac.authorization.k8s.io", true),
        ] {
            let rule = rule_against("agent", verb, resource);
            assert_eq!(rule.is_some(), has_rule, "{verb} {resource}");
        }
    }
}
