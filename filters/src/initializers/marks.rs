//! The state of an uninitialized object, in its stored form and in its original shape.

use jiff::Timestamp;
use kubeveil_cache::Pairs;
use kubeveil_cache::selector::is_label_key;
use kubeveil_cache::wire::{Document, Encoding};
use serde_json::{Map, Value, json};

use super::{FAILURE, PENDING, SINCE, UNINITIALIZED, gate};
use crate::manifest::child;
use crate::{BadManifest, Manifest, Status};

/// Who an object still waits for. The default is that of a released object.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    /// The initializers still to come, in order.
    pub pending: Vec<String>,
    /// Why one of them refused the object, as written.
    pub failure: Option<String>,
    pub(super) since: Option<Timestamp>,
}

impl Marks {
    /// The marks of `object`, if it is hidden. A write that bypasses the proxy can store
    /// anything, so nothing is refused here.
    pub fn of(object: &Manifest) -> Option<Self> {
        object.labels().get(UNINITIALIZED)?;
        let annotations = object.annotations();
        Some(Self::read(|key| annotations.get(key).copied()))
    }

    fn read<'a>(annotation: impl Fn(&str) -> Option<&'a str>) -> Self {
        let names = split(annotation(PENDING).unwrap_or(""));
        Self {
            pending: names.into_iter().filter(|it| !it.is_empty()).collect(),
            failure: annotation(FAILURE).map(str::to_owned),
            since: annotation(SINCE).and_then(|text| text.parse().ok()),
        }
    }

    /// Whether they keep the object hidden. A refused one stays so until it is deleted.
    pub fn hide(&self) -> bool {
        !self.pending.is_empty() || self.failure.is_some()
    }

    /// The marks with another list. The clock starts again if another name comes first.
    #[must_use]
    pub fn with_pending(&self, pending: Vec<String>, now: Timestamp) -> Self {
        let since = match pending.first() {
            None => None,
            first if first == self.pending.first() => self.since,
            Some(_) => Some(now),
        };
        Self {
            pending,
            failure: self.failure.clone(),
            since,
        }
    }

    /// The marks once the initializer `name` is done.
    #[must_use]
    pub fn without(&self, name: &str, now: Timestamp) -> Self {
        let others = self.pending.iter().filter(|it| *it != name);
        self.with_pending(others.cloned().collect(), now)
    }

    /// The marks of an object that is refused: `failure` is a message, or a Status as JSON.
    #[must_use]
    pub fn failed(&self, failure: String) -> Self {
        Self {
            failure: Some(failure),
            ..self.clone()
        }
    }

    /// What the creator of a refused object is told.
    pub fn refusal(&self) -> Option<Status> {
        self.failure.as_deref().map(status_of)
    }

    /// `stored` with these marks as `metadata.initializers`, as a client is shown it.
    pub(crate) fn shown_on(&self, stored: &Value) -> Result<Value, BadManifest> {
        let mut shown = stored.clone();
        *child(child(&mut shown, "metadata")?, "initializers")? = self.shape();
        Ok(shown)
    }

    /// `metadata.initializers`.
    pub(super) fn shape(&self) -> Value {
        let pending: Vec<_> = self.pending.iter().map(|it| json!({"name": it})).collect();
        let mut shape = json!({"pending": pending});
        if let Some(status) = self.refusal() {
            let body = status.to_body(Encoding::Json);
            shape["result"] = serde_json::from_slice(&body).unwrap_or_default();
        }
        shape
    }

    pub(super) fn labels(&self) -> [(&'static str, Option<String>); 1] {
        [(UNINITIALIZED, self.hide().then(|| "true".to_owned()))]
    }

    pub(super) fn annotations(&self) -> [(&'static str, Option<String>); 3] {
        [
            (PENDING, self.hide().then(|| self.pending.join(","))),
            (FAILURE, self.failure.clone()),
            (SINCE, self.since.map(|time| format!("{time:.3}"))),
        ]
    }

    /// The merge patch that gives `object` these marks, provided that it has not changed, or for
    /// want of a version that it has not been replaced. It never
    /// takes a failure away, so a refused object that is un-hidden still says why it is going.
    pub fn patch(&self, object: &Value) -> Value {
        fn map(
            entries: impl Iterator<Item = (&'static str, Option<String>)>,
        ) -> Map<String, Value> {
            (entries.map(|(key, value)| (key.to_owned(), value.into()))).collect()
        }
        let annotations = self.annotations().into_iter();
        let precondition = if object["metadata"]["resourceVersion"].is_null() {
            "uid"
        } else {
            "resourceVersion"
        };
        let mut patch = json!({"metadata": {
            precondition: object["metadata"][precondition],
            "labels": map(self.labels().into_iter()),
            "annotations": map(annotations.filter(|(key, it)| *key != FAILURE || it.is_some())),
        }});

        if !self.hide() && gate::holds(object) {
            patch["spec"] = json!({"schedulingGates": gate::others(object)});
        }
        patch
    }
}

/// The entries of the pending annotation, empty ones included.
pub(super) fn split(list: &str) -> Vec<String> {
    match list.trim() {
        "" => Vec::new(),
        list => list.split(',').map(|it| it.trim().to_owned()).collect(),
    }
}

pub(super) fn status_of(failure: &str) -> Status {
    let members = serde_json::from_str::<Map<_, _>>(failure).ok();
    match members.and_then(|it| serde_json::from_value::<Status>(it.into()).ok()) {
        Some(status) if (400..600).contains(&status.code) => status,
        Some(status) => Status {
            code: 500,
            ..status
        },
        None => Status::new(403, "Forbidden", failure),
    }
}

/// Fails with the reason unless `name` can be an initializer's.
pub(crate) fn check_name(name: &str) -> Result<(), &'static str> {
    if name.split('.').count() < 3 {
        Err("should be a domain with at least three segments separated by dots")
    } else if !is_label_key(&format!("{name}/x")) {
        Err("should be a domain of lower case letters, digits and '-', at most 253 characters long")
    } else {
        Ok(())
    }
}

/// `metadata.initializers` as JSON, for an object that is pending.
pub(crate) fn original_shape(labels: &Pairs, object: Document<'_>) -> Option<String> {
    labels.get(UNINITIALIZED)?;
    let annotations = object.annotations().ok()?;
    Some(Marks::read(|key| annotations.get(key)).shape().to_string())
}
