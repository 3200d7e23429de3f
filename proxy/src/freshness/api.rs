//! Learning a resource's present state from the API alone.

use std::time::Duration;

use futures::TryStreamExt;
use kubeveil_cache::wire::{Encoding, Malformed};
use kubeveil_cache::{Digest, Ingest, Watermark};
use tokio::time::timeout;

use crate::request::{Query, Resource, name_selector};
use crate::upstream::{Collection, Form, Part, Result, Upstream, UpstreamError, UpstreamRequest};

/// A name, and a namespace, that reach one key of etcd at most.
pub const PROBE_NAME: &str = "kubeveil-probe";
/// Metadata is small, and each further page is one more request.
pub const COMPARISON_PAGE: usize = 5000;
/// Reads wait for these answers, and an apiserver without etcd would take a minute to fail.
const TIMEOUT: Duration = Duration::from_secs(10);

async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    (timeout(TIMEOUT, work).await).unwrap_or(Err(UpstreamError::TIMEOUT))
}

pub fn probe_query() -> Query {
    Query::default().with_field_term(&name_selector(PROBE_NAME))
}

/// The version of the resource's storage now, from a consistent list of one key. `namespace` is
/// where the proxy may list, if it may not everywhere.
pub async fn probe(
    upstream: &Upstream,
    resource: &Resource,
    is_namespaced: bool,
    namespace: &str,
) -> Result<u64> {
    let is_open = is_namespaced && namespace.is_empty();
    let path = resource.path(if is_open { PROBE_NAME } else { namespace }, "");
    let reply = in_time(upstream.fetch_own(UpstreamRequest::get(probe_query().on(&path)))).await?;
    Ok(reply.success()?.list()?.meta.version)
}

/// The version and the digest of a consistent list of metadata. No object is kept.
pub async fn list_digest(upstream: &Upstream, collection: &Collection) -> Result<Watermark> {
    let encoding = Encoding::Protobuf;
    let metadata = (collection.encoded(encoding), Form::Metadata);
    let mut pages = upstream.pages(metadata, Query::default(), Some(COMPARISON_PAGE));
    let (ingest, mut digest) = (Ingest::new(encoding, Vec::new(), None), Digest::default());
    loop {
        match in_time(pages.try_next()).await?.ok_or(Malformed("list"))? {
            Part::Items(items) => {
                for item in items {
                    digest.toggle(&ingest.object(&item)?);
                }
            }
            Part::EndOfPage(page, _) if page.is_last => {
                let (version, digest) = (page.version, Some(digest));
                return Ok(Watermark { version, digest });
            }
            Part::EndOfPage(..) => {}
        }
    }
}
