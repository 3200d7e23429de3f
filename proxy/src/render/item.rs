//! The last step from an object to the bytes of a reply, on the cached and the forwarded path.

use kubeveil_cache::Object;
use kubeveil_cache::wire::{Document, Malformed};
use kubeveil_filters::Plan;
use kubeveil_filters::derived::Overlay;

use crate::cacher::Namespaces;

pub struct Renderer {
    overlay: Overlay,
    /// Whether whole objects are cut down to their metadata.
    cuts: bool,
}

/// Room for items that are not served as they are kept.
#[derive(Default)]
pub struct Scratch {
    labelled: Vec<u8>,
    cut: Vec<u8>,
}

impl Renderer {
    pub fn new(plan: &Plan, cuts: bool) -> Self {
        let overlay = plan.overlay().clone();
        Self { overlay, cuts }
    }

    /// Whether items are the objects' own bytes.
    pub fn is_verbatim(&self) -> bool {
        self.overlay.is_empty() && !self.cuts
    }

    pub fn item<'a>(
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
        if !self.cuts {
            return Ok(item.bytes);
        }
        scratch.cut.clear();
        item.write_metadata_only(&mut scratch.cut)?;
        Ok(&scratch.cut)
    }

    pub fn to_vec(&self, object: &Object, namespaces: &Namespaces) -> Result<Vec<u8>, Malformed> {
        Ok(self
            .item(object, namespaces, &mut Scratch::default())?
            .to_vec())
    }
}
