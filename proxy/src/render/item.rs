//! The last step from an object to its bytes in a reply, on the cached and the forwarded path.

use kubeveil_cache::Object;
use kubeveil_cache::wire::{Document, Malformed};
use kubeveil_filters::Plan;
use kubeveil_filters::derived::Overlay;
use memchr::memmem;

use crate::namespaces::Namespaces;

/// Its `Debug` form tells its outputs apart, for those that are kept compressed.
#[derive(Debug, Default)]
pub struct Renderer {
    pub(super) overlay: Overlay,
    /// Whether whole objects are cut down to their metadata.
    pub(super) cuts_to_metadata: bool,
    drops_managed_fields: bool,
    added_by_conversion: &'static [&'static str],
}

/// The annotations that conversion adds to a whole object. The apiserver takes its metadata before that.
fn added_by_conversion(resource: &str) -> &'static [&'static str] {
    match resource {
        "daemonsets.apps" => &["deprecated.daemonset.template.generation"],
        "deployments.apps" => &["deprecated.deployment.rollback.to"],
        "horizontalpodautoscalers.autoscaling" => &[
            "autoscaling.alpha.kubernetes.io/behavior",
            "autoscaling.alpha.kubernetes.io/conditions",
            "autoscaling.alpha.kubernetes.io/current-metrics",
            "autoscaling.alpha.kubernetes.io/metrics",
        ],
        _ => &[],
    }
}

/// Room for items that are not served as they are kept.
#[derive(Default)]
pub struct Scratch {
    decompressed: Vec<u8>,
    labelled: Vec<u8>,
    cut: Vec<u8>,
    unconverted: Vec<u8>,
    dropped: Vec<u8>,
}

impl Renderer {
    pub fn new(
        resource: &str,
        plan: &Plan,
        cuts_to_metadata: bool,
        drops_managed_fields: bool,
    ) -> Self {
        Self {
            overlay: plan.overlay().clone(),
            cuts_to_metadata,
            drops_managed_fields,
            added_by_conversion: added_by_conversion(resource),
        }
    }

    /// One that adds no labels.
    pub(super) fn bare(cuts_to_metadata: bool) -> Self {
        Self {
            cuts_to_metadata,
            ..Self::default()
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
        let mut item = object.document(&mut scratch.decompressed);
        if !self.overlay.is_empty() {
            scratch.labelled.clear();
            (self.overlay).write(&mut scratch.labelled, (object, item), namespaces.of(object))?;
            item = Document::new(item.encoding, &scratch.labelled);
        }
        if self.cuts_to_metadata {
            scratch.cut.clear();
            item.write_metadata_only(&mut scratch.cut)?;
            item = Document::new(item.encoding, &scratch.cut);
            let keys = self.added_by_conversion;
            if (keys.iter()).any(|key| memmem::find(item.bytes, key.as_bytes()).is_some()) {
                scratch.unconverted.clear();
                item.write_without_annotations(&mut scratch.unconverted, keys)?;
                item = Document::new(item.encoding, &scratch.unconverted);
            }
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
