//! Labels that are spliced into objects as a reply is written.
//!
//! Two kinds cannot be kept in the store's bytes: those that only some requests name, and those
//! from the namespace, which change while the object does not.

use std::sync::Arc;

use kubeveil_cache::wire::{Document, Malformed};
use kubeveil_cache::{Computed, ComputedValue, Object};

use super::{NamespaceLabel, ObjectLabel};

/// The labels to add to the objects of one reply.
#[derive(Clone, Debug, Default)]
pub struct Overlay {
    pub(crate) of_object: Vec<Arc<ObjectLabel>>,
    pub(crate) of_namespace: Vec<NamespaceLabel>,
}

impl Overlay {
    /// Whether it changes nothing.
    pub fn is_empty(&self) -> bool {
        self.of_object.is_empty() && self.of_namespace.is_empty()
    }

    /// Whether it needs each object's namespace.
    pub fn reads_namespaces(&self) -> bool {
        !self.of_namespace.is_empty()
    }

    /// Whether the objects of a namespace look different after it changed like this.
    pub fn differs(&self, before: &Object, after: &Object) -> bool {
        (self.of_namespace.iter())
            .any(|label| label.value(Some(before)) != label.value(Some(after)))
    }

    /// Writes the `item` of `object`, which lives in `namespace`, with these labels in place of stored ones.
    pub fn write(
        &self,
        out: &mut Vec<u8>,
        (object, item): (&Object, Document<'_>),
        namespace: Option<&Object>,
    ) -> Result<(), Malformed> {
        let own = (self.of_object.iter()).map(|label| (&**label.key(), object.computed(&**label)));
        let inherited = (self.of_namespace.iter()).map(|it| (it.key(), it.value(namespace)));
        let mut values: Vec<(&str, ComputedValue)> = own.chain(inherited).collect();
        values.retain(|(key, value)| object.labels().get(key) != value.label());
        if values.is_empty() {
            out.extend_from_slice(item.bytes);
            return Ok(());
        }
        values.sort_unstable_by_key(|(key, _)| *key);
        let changes = values.iter().map(|(key, value)| (*key, value.label()));
        item.write_with_labels(out, object.labels().changed(changes))
    }
}
