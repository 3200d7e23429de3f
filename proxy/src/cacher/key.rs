//! What a store holds.

use kubeveil_cache::wire::Encoding;

use crate::base::request::{Offer, Resource, View};

/// One resource in one representation.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StoreKey {
    pub resource: Resource,
    pub encoding: Encoding,
    pub is_metadata_only: bool,
}

impl StoreKey {
    /// Whole objects in JSON.
    pub fn json(resource: Resource) -> Self {
        Self {
            resource,
            encoding: Encoding::Json,
            is_metadata_only: false,
        }
    }

    /// Metadata in JSON.
    pub fn metadata(resource: Resource) -> Self {
        Self {
            is_metadata_only: true,
            ..Self::json(resource)
        }
    }

    /// The `Accept` of a list, or else of a watch, in this representation.
    pub fn accept(&self, is_list: bool) -> String {
        let view = View::of(self.is_metadata_only, is_list);
        Offer::new(self.encoding.into(), view).header()
    }

    pub fn representation(&self) -> &'static str {
        match (self.encoding, self.is_metadata_only) {
            (Encoding::Json, false) => "json",
            (Encoding::Json, true) => "json-metadata",
            (Encoding::Protobuf, false) => "protobuf",
            (Encoding::Protobuf, true) => "protobuf-metadata",
        }
    }
}

impl std::fmt::Display for StoreKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (name, version) = (self.resource.name(), self.resource.version());
        write!(f, "{name}/{version} ({})", self.representation())
    }
}
