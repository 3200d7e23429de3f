//! How labels that an object is not stored with come about.

use std::fmt::Debug;
use std::sync::Arc;

use crate::Pairs;
use crate::wire::{Document, FieldPath, Found};

/// Changes how objects look on read. It runs once per change of an object.
pub trait Derive: Debug + Send + Sync {
    /// The paths whose values [`derive`](Self::derive) gets, in the same order.
    fn paths(&self) -> Vec<&FieldPath>;

    /// The changes for one object, whose stored labels are `labels`.
    fn derive<'a>(&'a self, found: &[Found<'_>], labels: &Pairs, object: Document<'_>) -> Edit<'a>;
}

/// What a [`Derive`] changes.
#[derive(Debug, Default)]
pub struct Edit<'a> {
    /// Labels to set, or with `None` to drop. Sorted by key.
    pub labels: Vec<(&'a str, Option<String>)>,
    /// A member to add to the metadata of a JSON object: its name, and its value as JSON.
    pub json_member: Option<(&'static str, String)>,
}

/// A label that is worked out from an object only when a request names it.
pub trait Computed: Debug + Send + Sync {
    /// The label's key. Equal keys must compute equal values.
    fn key(&self) -> &Arc<str>;

    /// The label's value for one object.
    fn compute(&self, object: Document<'_>) -> ComputedValue;
}

/// The result of a [`Computed`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ComputedValue {
    /// The object has no such label.
    Absent,
    /// A legal label value.
    Label(Arc<str>),
    /// The source is a map or a list, which no label can stand for.
    Composite,
}

impl ComputedValue {
    /// The label's value, if there is one.
    pub fn label(&self) -> Option<&str> {
        match self {
            Self::Label(value) => Some(value),
            Self::Absent | Self::Composite => None,
        }
    }
}
