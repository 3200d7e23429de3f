//! The objects of a resource, as the proxy asks for them.

use kubeveil_cache::wire::Encoding;

use super::UpstreamRequest;
use crate::request::{Offer, Query, Resource, View};

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Collection {
    pub resource: Resource,
    /// Empty for all.
    pub namespace: String,
    pub encoding: Encoding,
}

/// How much of each object is sent. Each form holds those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Form {
    Metadata,
    Whole,
    /// The whole object, and the cells of its row.
    Table,
}

impl Form {
    pub fn of(is_metadata_only: bool) -> Self {
        match is_metadata_only {
            true => Self::Metadata,
            false => Self::Whole,
        }
    }
}

impl Collection {
    pub fn json(resource: Resource) -> Self {
        Self {
            resource,
            namespace: String::new(),
            encoding: Encoding::Json,
        }
    }

    pub fn encoded(&self, encoding: Encoding) -> Self {
        let same = self.clone();
        Self { encoding, ..same }
    }

    /// A list, or a watch if `query` says so.
    pub fn request(&self, form: Form, query: &Query) -> UpstreamRequest {
        let path = self.resource.path(&self.namespace, "");
        let is_list = query.get("watch").is_none();
        let (target, view) = match form {
            Form::Table => (query.with("includeObject", "Object").on(&path), View::Table),
            form => (query.on(&path), View::of(form == Form::Metadata, is_list)),
        };
        UpstreamRequest::get(target).accept(&Offer::new(self.encoding.into(), view).header())
    }

    pub fn representation(&self, form: Form) -> &'static str {
        match (self.encoding, form) {
            (_, Form::Table) => "table",
            (Encoding::Json, Form::Whole) => "json",
            (Encoding::Json, Form::Metadata) => "json-metadata",
            (Encoding::Protobuf, Form::Whole) => "protobuf",
            (Encoding::Protobuf, Form::Metadata) => "protobuf-metadata",
        }
    }
}

impl std::fmt::Display for Collection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (name, version) = (self.resource.name(), self.resource.version());
        write!(f, "{name}/{version} ({})", self.representation(Form::Whole))?;
        match self.namespace.as_str() {
            "" => Ok(()),
            namespace => write!(f, " in {namespace}"),
        }
    }
}
