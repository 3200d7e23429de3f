//! The `namespaces` section.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::templates::{ObjectTemplate, Template};
use super::values::{checked_string, or_default};
use super::{Key, LabelSelector, Path, Period, Resource};

/// The lifecycle and provisioning of namespaces.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Namespaces {
    /// In a terminating namespace, also refuse updates that are no part of the clean-up.
    pub freeze_terminating: bool,
    /// A create in a missing namespace with such a name makes the namespace. By default none.
    #[serde(deserialize_with = "or_default")]
    pub auto_provision: Globs,
    /// What namespaces are given. Every profile that matches applies, in order.
    #[serde(deserialize_with = "or_default")]
    pub profiles: Profiles,
    /// The controller that carries out the profiles.
    #[serde(deserialize_with = "or_default")]
    pub controller: Controller,
}

/// The controller that carries out the profiles, in one replica at a time.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Controller {
    /// The namespace of its Lease. By default the pod's, or that of the kubeconfig's context.
    pub lease_namespace: Option<Name>,
    /// The name of its Lease. By default `kubeveil-namespaces`.
    pub lease_name: Name,
    /// How long after a replica's death another takes over. By default 15s.
    pub lease_duration: Period,
    /// How often every namespace is looked at though nothing was seen to change. By default 5m.
    pub resync_interval: Period,
}

impl Default for Controller {
    fn default() -> Self {
        Self {
            lease_namespace: None,
            lease_name: Name("kubeveil-namespaces".to_owned()),
            lease_duration: Period(Duration::from_secs(15)),
            resync_interval: Period(Duration::from_secs(5 * 60)),
        }
    }
}

checked_string!(
    /// Up to 63 lower-case letters, digits and inner dashes.
    pub Name(String),
    |text| match Name::is_legal(text) {
        true => Ok(text.to_owned()),
        false => Err(format!("{text:?} is no name; use up to 63 of a-z, 0-9 and inner dashes")),
    }
);

impl Name {
    /// Whether a namespace could be called `text`.
    pub fn is_legal(text: &str) -> bool {
        (1..=63).contains(&text.len())
            && text.trim_matches('-') == text
            && (text.bytes()).all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    }
}

/// A pattern for the names of namespaces, with `*`, `?`, `[a-z]` and `{a,b}`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
struct Glob(globset::GlobMatcher);

impl TryFrom<String> for Glob {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let glob = globset::Glob::new(&text).map_err(|error| error.to_string())?;
        let is_foreign = |c| !matches!(c, 'a'..='z' | '0'..='9') && !"-*?[]!^{},".contains(c);
        match text.is_empty() || text.contains(is_foreign) {
            true => Err(format!("the glob {text:?} matches no name of a namespace")),
            false => Ok(Self(glob.compile_matcher())),
        }
    }
}

/// Patterns for the names of namespaces.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct Globs(Vec<Glob>);

impl Globs {
    /// Whether `name` is legal for a namespace and matches one of them.
    pub fn allow(&self, name: &str) -> bool {
        self.0.iter().any(|glob| glob.0.is_match(name)) && Name::is_legal(name)
    }
}

/// Profiles, each with a name of its own.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(try_from = "Vec<Checked>")]
#[schemars(with = "Vec<Profile>")]
pub struct Profiles(Vec<Profile>);

impl std::ops::Deref for Profiles {
    type Target = [Profile];

    fn deref(&self) -> &[Profile] {
        &self.0
    }
}

impl TryFrom<Vec<Checked>> for Profiles {
    type Error = String;

    fn try_from(profiles: Vec<Checked>) -> Result<Self, String> {
        let mut seen = HashSet::new();
        if let Some(twice) = profiles.iter().find(|it| !seen.insert(&*it.0.name)) {
            return Err(format!("two profiles are called {}", *twice.0.name));
        }
        Ok(Self(profiles.into_iter().map(|it| it.0).collect()))
    }
}

/// What a kind of namespace is given. Templates see `namespace`, `requester` and each lookup.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Profile {
    /// It is stored on what the profile makes, so a renamed profile is a new one.
    pub name: Name,
    /// The namespaces that it is for.
    pub names: Globs,
    /// Only those of them that have these labels.
    pub(crate) selector: Option<LabelSelector>,
    /// Also namespaces that exist already, or were created without the proxy.
    #[serde(default)]
    pub adopt: bool,
    /// Objects to find, by the name under which templates see them.
    #[serde(default, deserialize_with = "or_default")]
    pub lookups: BTreeMap<String, Lookup>,
    /// Labels for the namespace.
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) labels: BTreeMap<String, Template>,
    /// Annotations for the namespace.
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) annotations: BTreeMap<String, Template>,
    /// Manifests. A namespaced one goes into the namespace unless it names another.
    #[serde(default, deserialize_with = "or_default")]
    pub objects: Vec<ObjectTemplate>,
    /// Create and provision the namespaces that this field names, and no others.
    pub requested_by: Option<Pointer>,
    /// A namespace that is no longer requested keeps its objects while this field names it.
    pub keep_while: Option<Pointer>,
    /// Resources that must be gone from a deleted namespace before its outside objects go.
    #[serde(default, deserialize_with = "or_default")]
    pub purge: Vec<Resource>,
}

/// Finds the one object of a resource whose field has a value.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Lookup {
    /// Where to look, in all namespaces.
    pub resource: Resource,
    /// The field to compare.
    pub(crate) field: Path,
    /// What it must hold.
    pub equals: Template,
    /// Whoever creates or relabels the namespace must hold this verb on the match.
    pub require_verb: Option<Name>,
}

/// A field that holds the name of a namespace.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Pointer {
    /// The resource whose objects have the field.
    pub resource: Resource,
    /// The field.
    pub field: Path,
}

#[derive(Deserialize)]
#[serde(try_from = "Profile")]
struct Checked(Profile);

impl TryFrom<Profile> for Checked {
    type Error = String;

    fn try_from(profile: Profile) -> Result<Self, String> {
        let checked = profile.check_keys().and(profile.check_variables());
        checked.map_err(|why| format!("profile {}: {why}", *profile.name))?;
        Ok(Self(profile))
    }
}

impl Profile {
    /// The resources that it names.
    pub(super) fn resources(&self) -> impl Iterator<Item = &Resource> {
        let pointers = self.requested_by.iter().chain(&self.keep_while);
        (self.lookups.values().map(|it| &it.resource))
            .chain(pointers.map(|it| &it.resource))
            .chain(&self.purge)
    }

    fn check_keys(&self) -> Result<(), String> {
        for key in self.labels.keys().chain(self.annotations.keys()) {
            Key::try_from(key.clone())?.check_is_free()?;
        }
        let checks_caller = self.lookups.values().any(|it| it.require_verb.is_some());
        let fault = match self.requested_by {
            _ if self.names.0.is_empty() => "names is empty",
            None if self.keep_while.is_some() => "keepWhile needs requestedBy",
            Some(_) if checks_caller => "with requestedBy there is no caller for requireVerb",
            Some(_) if self.selector.is_some() => {
                "with requestedBy the requester chooses the namespace, so it takes no selector"
            }
            _ => return Ok(()),
        };
        Err(fault.to_owned())
    }

    fn check_variables(&self) -> Result<(), String> {
        let mut known = vec!["namespace"];
        known.extend(self.requested_by.as_ref().map(|_| "requester"));
        for (name, lookup) in &self.lookups {
            let is_word = name.starts_with(|c: char| c.is_ascii_alphabetic())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            if !is_word || ["namespace", "requester"].contains(&name.as_str()) {
                return Err(format!("a template could not name the lookup {name:?}"));
            }
            lookup.equals.uses_only(&known)?;
        }
        known.extend(self.lookups.keys().map(String::as_str));
        (self.labels.values().chain(self.annotations.values()))
            .chain(self.objects.iter().flat_map(ObjectTemplate::templates))
            .try_for_each(|template| template.uses_only(&known))
    }
}
