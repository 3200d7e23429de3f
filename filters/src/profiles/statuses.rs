//! The controller's record of a namespace, kept in an annotation of that namespace.
//!
//! It is written ahead: an object is listed before it is created, and removed from the list after
//! it is deleted. It never suffices to delete anything, since the object must carry the marks too.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The fields of a later release. They are written back as they were read.
type Unknown = Map<String, Value>;

/// By the name of the profile.
pub type ProfileStatuses = BTreeMap<String, ProfileStatus>;

/// How one profile stands with one namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProfileStatus {
    /// How far it has come.
    pub state: State,
    /// What is wrong, if the last attempt failed.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub error: String,
    /// What else a person should know, such as what is being waited for.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub note: String,
    /// The object that asked for the namespace, as `resource/[namespace/]name`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub requester: String,
    /// Whether the namespace was created for that requester.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub created: bool,
    /// What each lookup found.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub lookups: BTreeMap<String, LookupResult>,
    /// The objects that the profile may have made.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub objects: Vec<ManagedObject>,
    /// The profile's `purge`, which must outlast the profile.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub purge: Vec<String>,
    #[serde(flatten)]
    unknown: Unknown,
}

/// The steps of a profile in a namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// Some of its objects may be missing.
    #[default]
    Provisioning,
    /// All of them exist.
    Ready,
    /// It is no longer requested, but keeps its objects as they are.
    Kept,
    /// Its objects are being removed.
    Retiring,
    /// They are gone.
    Retired,
}

/// The match of a lookup. It stands until the namespace asks for another, so that neither a
/// rename nor a later object of the same name moves the namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LookupResult {
    /// What was looked for.
    pub equals: String,
    /// What was found, as `[namespace/]name`.
    pub found: String,
    #[serde(flatten)]
    unknown: Unknown,
}

impl LookupResult {
    /// A search for `equals` gave `found`.
    pub fn new(equals: String, found: String) -> Self {
        Self {
            equals,
            found,
            unknown: Unknown::new(),
        }
    }
}

/// An object of a profile.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ManagedObject {
    /// `plural` or `plural.group`.
    pub resource: String,
    /// The version of that group.
    pub version: String,
    /// Empty if it is cluster-scoped.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// A digest of what was last applied, and of the fields that kubeveil then owned.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub applied: String,
    #[serde(flatten)]
    unknown: Unknown,
}

impl ManagedObject {
    /// Whether both are one object.
    pub fn is(&self, other: &Self) -> bool {
        (&self.resource, &self.namespace, &self.name)
            == (&other.resource, &other.namespace, &other.name)
    }
}

impl std::fmt::Display for ManagedObject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        let (resource, namespace, name) = (&self.resource, &self.namespace, &self.name);
        write!(f, "{resource} {namespace}{slash}{name}")
    }
}

impl ProfileStatus {
    /// The status of a namespace that is being created for `requester`.
    pub fn created_for(requester: String) -> Self {
        Self {
            requester,
            created: true,
            ..Self::default()
        }
    }

    /// The record of an object: the one in `objects`, or else a new one.
    pub fn managed_object(
        &self,
        resource: &str,
        version: &str,
        namespace: &str,
        name: &str,
    ) -> ManagedObject {
        let new = ManagedObject {
            resource: resource.to_owned(),
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            ..ManagedObject::default()
        };
        let known = self.objects.iter().find(|it| it.is(&new));
        ManagedObject {
            version: version.to_owned(),
            ..known.cloned().unwrap_or(new)
        }
    }

    /// The objects that do not go with `namespace` when it is deleted.
    pub fn outside<'a>(
        &'a self,
        namespace: &'a str,
    ) -> impl DoubleEndedIterator<Item = &'a ManagedObject> {
        self.objects
            .iter()
            .filter(move |it| it.namespace != namespace)
    }

    /// Whether deleting `namespace` leaves something for the controller to do.
    pub fn needs_finalizer(&self, namespace: &str) -> bool {
        !self.purge.is_empty() || self.outside(namespace).next().is_some()
    }

    /// One word for how it stands, and the details.
    pub fn summary(&self) -> (String, &str) {
        match self.error.as_str() {
            "" => (format!("{:?}", self.state), &self.note),
            error => ("Failed".to_owned(), error),
        }
    }
}
