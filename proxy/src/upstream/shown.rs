//! What the apiserver's replies tell of a resource, for its high-water mark.

use std::sync::LazyLock;

use http::{Method, StatusCode};
use kubeveil_cache::wire::{Document, Encoding, FieldPath, Shape};
use kubeveil_filters::Manifest;

use super::{Credentials, Reply, UpstreamRequest};
use crate::request::{Query, RequestInfo, Verb};
use crate::upstream::high_water::{HighWaterMarks, Shown};

/// The resourceVersion of an object or a Table, as a get or an event carries it.
pub fn version_of(encoding: Encoding, object: &[u8]) -> Option<u64> {
    static PATH: LazyLock<FieldPath> =
        LazyLock::new(|| FieldPath::of(["metadata", "resourceVersion"]));
    let item = match encoding {
        Encoding::Json => object.into(),
        Encoding::Protobuf => Shape::metadata_only(encoding).item(object).ok()?,
    };
    let found = Document::new(encoding, &item).read(&PATH).ok()?;
    found.scalar()?.parse().ok()
}

/// A write on its way. If it is dropped without a reply, it may still happen.
pub(super) struct PendingWrite<'a> {
    marks: &'a HighWaterMarks,
    writer: &'a Credentials,
    info: Option<RequestInfo>,
}

impl<'a> PendingWrite<'a> {
    pub fn of(
        marks: &'a HighWaterMarks,
        writer: &'a Credentials,
        outgoing: &UpstreamRequest,
    ) -> Self {
        let parse = || {
            let (path, query) = (outgoing.path.split_once('?')).unwrap_or((&outgoing.path, ""));
            let query = Query::new(query);
            RequestInfo::parse(&outgoing.method, path, &query)
                .filter(|_| query.get("dryRun").is_none())
        };
        let info = (outgoing.method != Method::GET).then(parse).flatten();
        Self {
            marks,
            writer,
            info,
        }
    }

    pub fn answered(mut self, reply: &Reply) {
        if let Some(info) = self.info.take_if(|it| !is_in_doubt(it, reply))
            && self.marks.is_tracked(info.resource.name())
        {
            // An object that waits for its finalizers is at that version, and may be new to a store.
            let of_delete = (info.verb == Verb::Delete && reply.status.is_success())
                .then(|| version_of(reply.encoding().ok()?, &reply.body).map(Shown::Version));
            for shown in shown_by_write(&info, reply)
                .into_iter()
                .chain(of_delete.flatten())
            {
                (self.marks).record(info.resource.name(), &info.namespace, shown);
            }
        }
    }
}

impl Drop for PendingWrite<'_> {
    fn drop(&mut self) {
        if let Some(info) = &self.info {
            self.marks.record_doubt(self.writer, info.resource.name());
        }
    }
}

/// Whether the write may have changed something, or may yet, although it failed.
fn is_in_doubt(info: &RequestInfo, reply: &Reply) -> bool {
    match info.verb {
        // It may have deleted a part first.
        Verb::DeleteCollection => !reply.status.is_success(),
        // A gateway, the apiserver or etcd gave up waiting. But admission comes before storage,
        // and a broken webhook can fail writes for hours.
        _ => {
            reply.status.is_server_error()
                && !reply.failure().message.contains("failed calling webhook")
        }
    }
}

fn shown_by_write<'a>(info: &'a RequestInfo, reply: &Reply) -> Option<Shown<'a>> {
    Some(match reply.status {
        _ if info.verb == Verb::DeleteCollection => Shown::Unknown,
        StatusCode::NOT_FOUND if !info.name.is_empty() => Shown::Gone(&info.name),
        // Its client reads again, and must find what it lost to.
        StatusCode::CONFLICT => Shown::Unknown,
        status if !status.is_success() => return None,
        // The reply is a Status, or an object that may have its version from before.
        _ if info.verb == Verb::Delete => Shown::Gone(&info.name),
        _ if info.subresource == "token" => return None,
        _ => {
            let object = reply.encoding().ok().filter(|_| info.carries_object());
            let object = object.and_then(|it| Manifest::parse(it, &reply.body).ok());
            // A Table or a Status has no name. An update that takes the last finalizer off deletes
            // the object, and returns its old version.
            let object = object.filter(|it| !it.name().is_empty() && !it.is_being_deleted());
            let version = object.and_then(|it| it.resource_version().parse().ok());
            version.map_or(Shown::Unknown, Shown::Version)
        }
    })
}
