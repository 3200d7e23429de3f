//! The last step from an object to its bytes in a reply, on the cached and the forwarded path.

use kubeveil_cache::Object;
use kubeveil_cache::wire::{Document, Malformed};
use kubeveil_filters::Plan;
use kubeveil_filters::derived::Overlay;

use crate::cacher::Namespaces;

/// Its `Debug` form tells its outputs apart, for those that are kept compressed.
#[derive(Debug)]
pub struct Renderer {
    pub(super) overlay: Overlay,
    /// Whether whole objects are cut down to their metadata.
    pub(super) cuts_to_metadata: bool,
    drops_managed_fields: bool,
}

/// Room for items that are not served as they are kept.
#[derive(Default)]
pub struct Scratch {
    labelled: Vec<u8>,
    cut: Vec<u8>,
    dropped: Vec<u8>,
}

impl Renderer {
    pub fn new(plan: &Plan, cuts_to_metadata: bool, drops_managed_fields: bool) -> Self {
        let overlay = plan.overlay().clone();
        Self {
            overlay,
            cuts_to_metadata,
            drops_managed_fields,
        }
    }

    /// One that adds no labels.
    pub(super) fn bare(cuts_to_metadata: bool) -> Self {
        Self {
            overlay: Overlay::default(),
            cuts_to_metadata,
            drops_managed_fields: false,
        }
    }

    /// Whether items are the objects' own bytes.
    pub(super) fn is_verbatim(&self) -> bool {
        self.overlay.is_empty() && !self.cuts_to_metadata && !self.drops_managed_fields
    }

    pub(super) fn item<'a>(
        &self,
        object: &'a Object,
        namespaces: &Namespaces,
        scratch: &'a mut Scratch,
    ) -> Result<&'a [u8], Malformed> {
        let mut item = object.document();
        if !self.overlay.is_empty() {
            scratch.labelled.clear();
            (self.overlay).write(&mut scratch.labelled, object, namespaces.of(object))?;
            item = Document::new(item.encoding, &scratch.labelled);
        }
        if self.cuts_to_metadata {
            scratch.cut.clear();
            item.write_metadata_only(&mut scratch.cut)?;
            item = Document::new(item.encoding, &scratch.cut);
        }
        if self.drops_managed_fields {
            scratch.dropped.clear();
            item.write_without_managed_fields(&mut scratch.dropped)?;
            return Ok(&scratch.dropped);
        }
        Ok(item.bytes)
    }

    pub fn to_vec(&self, object: &Object, namespaces: &Namespaces) -> Result<Vec<u8>, Malformed> {
        let mut scratch = Scratch::default();
        Ok(self.item(object, namespaces, &mut scratch)?.to_vec())
    }
}
