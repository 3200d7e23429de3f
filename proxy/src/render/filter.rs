//! Applying a plan to what the apiserver sent: an object, a list or a Table.

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, Response};
use kubeveil_cache::wire::proto::Envelope;
use kubeveil_cache::wire::{Document, Encoding, List, ListMeta, Malformed, Shape, json};
use kubeveil_cache::{Ingest, Object};
use kubeveil_filters::Plan;
use serde_json::Value;

use super::negotiate::{Negotiated, RowObject};
use super::{RenderError, Renderer, Result};
use crate::body::{self, Body};
use crate::namespaces::Namespaces;
use crate::request::Format;
use crate::upstream::Reply;

pub struct Filter {
    pub plan: Plan,
    negotiated: Negotiated,
    json: Ingest,
    protobuf: Ingest,
    renderer: Renderer,
    row_renderer: Renderer,
}

/// What a body that is no list holds.
pub enum Single<'a> {
    Object(Object, Option<Envelope<'a>>),
    Table(List<'a>),
    Status,
}

impl Filter {
    pub fn new(resource: &str, plan: &Plan, negotiated: Negotiated) -> Self {
        let ingest = |encoding| Ingest::new(encoding, Vec::new(), Some(plan.rules().clone()));
        let renderer = |cuts| Renderer::new(resource, plan, cuts, negotiated.drops_managed_fields);
        Self {
            plan: plan.clone(),
            json: ingest(Encoding::Json),
            protobuf: ingest(Encoding::Protobuf),
            renderer: renderer(negotiated.cuts_to_metadata),
            row_renderer: renderer(negotiated.row_object == RowObject::Metadata),
            negotiated,
        }
    }

    pub fn negotiated(&self) -> &Negotiated {
        &self.negotiated
    }

    /// An item with its labels derived, as a store would keep it.
    pub fn ingest(&self, encoding: Encoding, item: &[u8]) -> Result<Object, Malformed> {
        match encoding {
            Encoding::Json => self.json.object(item),
            Encoding::Protobuf => self.protobuf.object(item),
        }
    }

    pub fn keeps(&self, object: &Object, namespaces: &Namespaces) -> Result<bool> {
        Ok(self.is_in_shard(object) && self.plan.keeps(object, namespaces.of(object))?)
    }

    pub fn is_in_shard(&self, object: &Object) -> bool {
        (self.negotiated.shard.as_ref()).is_none_or(|it| it.contains(object))
    }

    /// Whether it leaves out objects that the apiserver sends.
    fn selects(&self) -> bool {
        self.plan.has_derived_terms() || self.negotiated.shard.is_some()
    }

    pub fn open<'a>(&self, encoding: Encoding, body: &'a [u8]) -> Result<Single<'a>> {
        let envelope = (encoding == Encoding::Protobuf).then(|| Envelope::parse(body));
        let (api_version, kind, item) = match envelope.transpose()? {
            Some(it) => (it.api_version.into(), it.kind.into(), it.raw),
            None => (
                json::string_member(body, "apiVersion")?,
                json::string_member(body, "kind")?,
                body,
            ),
        };
        Ok(match (&*api_version, &*kind) {
            ("v1", "Status") => Single::Status,
            ("meta.k8s.io/v1" | "meta.k8s.io/v1beta1", "Table") => {
                Single::Table(List::parse(encoding, body)?)
            }
            _ => Single::Object(self.ingest(encoding, item)?, Envelope::parse(body).ok()),
        })
    }

    /// `object` as a body of its own, in the envelope that it came in.
    pub fn close(
        &self,
        object: &Object,
        envelope: Option<Envelope<'_>>,
        namespaces: &Namespaces,
    ) -> Result<Vec<u8>> {
        let item = self.renderer.to_vec(object, namespaces)?;
        Ok(match envelope {
            None => item,
            Some(_) if self.negotiated.cuts_to_metadata => {
                Shape::metadata_only(Encoding::Protobuf).object(&item)
            }
            Some(envelope) => Envelope {
                raw: &item,
                ..envelope
            }
            .to_vec(),
        })
    }

    /// A bookmark, which gets no labels but must be of the type that the client watches.
    pub fn bookmark(&self, encoding: Encoding, object: &Bytes) -> Result<Bytes> {
        if !self.negotiated.cuts_to_metadata {
            return Ok(object.clone());
        }
        let item = Envelope::parse(object).map_or(&object[..], |envelope| envelope.raw);
        let mut metadata = Vec::new();
        Document::new(encoding, item).write_metadata_only(&mut metadata)?;
        Ok(match encoding {
            Encoding::Json => metadata.into(),
            Encoding::Protobuf => Shape::metadata_only(encoding).object(&metadata).into(),
        })
    }

    /// The object in a row of a Table, if the row has one.
    pub fn object_of_row(&self, row: &[u8]) -> Result<Option<Object>> {
        match json::member(row, "object")? {
            Some(object @ [b'{', ..]) => Ok(Some(self.json.object(object)?)),
            _ if self.selects() => Err(RenderError::RowsWithoutObjects),
            _ => Ok(None),
        }
    }

    /// `row` with as much of `object` as the client asked for.
    pub fn row(&self, row: &[u8], object: &Object, namespaces: &Namespaces) -> Result<Vec<u8>> {
        let shown = match self.negotiated.row_object {
            RowObject::None => b"null".to_vec(),
            _ => self.row_renderer.to_vec(object, namespaces)?,
        };
        Ok(json::with_member(row, "object", Some(&shown))?)
    }

    /// An item or a row as the client gets it, unless it is left out.
    pub fn item(
        &self,
        (encoding, is_row): (Encoding, bool),
        item: &[u8],
        namespaces: &Namespaces,
        is_wanted: &impl Fn(&Object) -> bool,
    ) -> Result<Option<Vec<u8>>> {
        let object = match is_row {
            true => self.object_of_row(item)?,
            false => Some(self.ingest(encoding, item)?),
        };
        Ok(match object {
            None => Some(item.to_vec()),
            Some(object) if !(is_wanted(&object) && self.keeps(&object, namespaces)?) => None,
            Some(object) if is_row => Some(self.row(item, &object, namespaces)?),
            Some(object) => Some(self.renderer.to_vec(&object, namespaces)?),
        })
    }

    /// The reply to a get or a write.
    pub fn object(&self, reply: &Reply, namespaces: &Namespaces) -> Result<Response<Body>> {
        let Ok(encoding) = reply.encoding() else {
            return Ok(reply.clone().into_response());
        };
        let body = match self.open(encoding, &reply.body)? {
            Single::Status => reply.body.to_vec(),
            Single::Table(_) => {
                return self.list(std::slice::from_ref(reply), namespaces, None, |_| true);
            }
            Single::Object(object, envelope) => self.close(&object, envelope, namespaces)?,
        };
        Ok(self.respond(reply, encoding, body))
    }

    /// One list from the items of all `replies`, with the paging of the first unless `meta` is given.
    pub fn list(
        &self,
        replies: &[Reply],
        namespaces: &Namespaces,
        meta: Option<ListMeta>,
        is_wanted: impl Fn(&Object) -> bool,
    ) -> Result<Response<Body>> {
        let first = replies.first().ok_or(Malformed("list"))?;
        let (encoding, envelope) = (first.encoding()?, first.list()?);
        if envelope.kind == "Status" {
            return Ok(self.respond(first, encoding, first.body.to_vec()));
        }
        let mut kept = Vec::new();
        let others = replies[1..].iter().map(Reply::list);
        for list in std::iter::once(Ok(envelope)).chain(others) {
            let list = list?;
            for item in &list.items {
                kept.extend(self.item(
                    (encoding, list.is_table()),
                    item,
                    namespaces,
                    &is_wanted,
                )?);
            }
        }
        self.list_of(first, meta, &kept)
    }

    /// The list of `reply` with `kept` in place of its items.
    pub fn list_of(
        &self,
        reply: &Reply,
        meta: Option<ListMeta>,
        kept: &[Vec<u8>],
    ) -> Result<Response<Body>> {
        Ok(self.respond(reply, reply.encoding()?, self.rebuild(reply, meta, kept)?))
    }

    pub fn rebuild(
        &self,
        reply: &Reply,
        meta: Option<ListMeta>,
        kept: &[Vec<u8>],
    ) -> Result<Vec<u8>> {
        let envelope = reply.list()?;
        let mut meta = meta.unwrap_or_else(|| envelope.meta.clone());
        meta.remaining.take_if(|_| self.selects());
        let is_whole = !(envelope.is_table() || self.negotiated.is_metadata_only);
        let shard = self.negotiated.shard.as_ref().filter(|_| is_whole);
        let shard = shard.map(ToString::to_string);
        Ok(match self.negotiated.cuts_to_metadata {
            true => Shape::metadata_only(reply.encoding()?).list(&meta, kept),
            false => envelope.rebuild_as_shard(&meta, shard.as_deref(), kept)?,
        })
    }

    /// A refusal of the apiserver, in the format that the client asked for.
    pub fn refusal(&self, reply: Reply) -> Response<Body> {
        match reply.encoding() {
            Ok(encoding) => self.respond(&reply, encoding, reply.body.to_vec()),
            Err(_) => reply.into_response(),
        }
    }

    fn respond(&self, reply: &Reply, encoding: Encoding, mut body: Vec<u8>) -> Response<Body> {
        let mut headers = reply.headers.clone();
        headers.remove(CONTENT_LENGTH);
        let mut format = Format::from(encoding);
        if encoding == Encoding::Json && self.negotiated.is_yaml {
            format = Format::Yaml;
            headers.insert(CONTENT_TYPE, HeaderValue::from_static(format.media_type()));
        } else if encoding == Encoding::Json
            && self.negotiated.is_pretty
            && let Ok(value) = serde_json::from_slice::<Value>(&body)
        {
            body = format!("{value:#}").into_bytes();
        }
        let mut response = Response::new(body::full(reply.replace_body(format.finish(body))));
        (*response.status_mut(), *response.headers_mut()) = (reply.status, headers);
        response
    }
}
