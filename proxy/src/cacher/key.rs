//! What a store holds.

use kubeveil_cache::wire::Encoding;

use crate::request::{Offer, Query, Resource, View};
use crate::upstream::UpstreamRequest;

/// One resource in one representation.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StoreKey {
    pub resource: Resource,
    pub encoding: Encoding,
    pub form: Form,
    /// Empty for all. A store has one only where the proxy may not read the whole cluster.
    pub namespace: String,
}

/// How much of each object a store has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Form {
    Whole,
    Metadata,
    /// The whole object, and the cells of its row.
    Table,
}

impl Form {
    pub fn of(is_metadata_only: bool) -> Self {
        if is_metadata_only {
            Self::Metadata
        } else {
            Self::Whole
        }
    }
}

impl StoreKey {
    /// Whole objects in JSON.
    pub fn json(resource: Resource) -> Self {
        Self {
            resource,
            encoding: Encoding::Json,
            form: Form::Whole,
            namespace: String::new(),
        }
    }

    /// Metadata in JSON.
    pub fn metadata(resource: Resource) -> Self {
        Self {
            form: Form::Metadata,
            ..Self::json(resource)
        }
    }

    /// A list of `namespace` (empty for all that it holds), or a watch if `query` says so.
    pub fn request(&self, namespace: &str, query: &Query) -> UpstreamRequest {
        let namespace = if namespace.is_empty() {
            &self.namespace
        } else {
            namespace
        };
        let (path, is_list) = (
            self.resource.path(namespace, ""),
            query.get("watch").is_none(),
        );
        let (target, view) = match self.form {
            Form::Table => (query.with("includeObject", "Object").on(&path), View::Table),
            form => (query.on(&path), View::of(form == Form::Metadata, is_list)),
        };
        UpstreamRequest::get(target).accept(&Offer::new(self.encoding.into(), view).header())
    }

    /// Whether `cache.maxStaleness` applies. Two holders of one Lease must never both believe it.
    pub fn may_be_bounded(&self) -> bool {
        self.resource.name() != "leases.coordination.k8s.io"
    }

    pub fn representation(&self) -> &'static str {
        match (self.encoding, self.form) {
            (_, Form::Table) => "table",
            (Encoding::Json, Form::Whole) => "json",
            (Encoding::Json, Form::Metadata) => "json-metadata",
            (Encoding::Protobuf, Form::Whole) => "protobuf",
            (Encoding::Protobuf, Form::Metadata) => "protobuf-metadata",
        }
    }
}

impl std::fmt::Display for StoreKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (name, version) = (self.resource.name(), self.resource.version());
        write!(f, "{name}/{version} ({})", self.representation())?;
        match self.namespace.as_str() {
            "" => Ok(()),
            namespace => write!(f, " in {namespace}"),
        }
    }
}
