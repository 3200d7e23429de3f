//! Discovery, OpenAPI and `/version`: documents that are the same for all who may read them.
//!
//! They have no resourceVersion. They follow the CRDs and APIServices a moment later, so a copy is
//! current if it was confirmed well after the last change of those. Otherwise the apiserver is asked
//! again, by ETag where there is one.

use std::io::Write;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use http::header::{ACCEPT, ETAG, IF_NONE_MATCH};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use kubeveil_cache::wire::{FieldPath, Found};
use moka::future::Cache;
use parking_lot::Mutex;

use super::freshness::Batch;
use super::{CachedResource, Cacher, StoreKey, WaitPolicy, definitions};
use crate::base::request::Resource;
use crate::client::{Credentials, Reply, Result, UpstreamRequest};

/// How long the apiserver may take to bring its documents into line with a change.
const SETTLE: Duration = Duration::from_secs(5);
/// This bounds how long a change with no event goes unseen, such as an upgrade of the apiserver.
const MAX_AGE: Duration = Duration::from_secs(10);
const MAX_BYTES: u64 = 32 << 20;
/// The headers that are not about the document.
const OF_ONE_REPLY: [&str; 6] = [
    "audit-id",
    "content-length",
    "date",
    "warning",
    "x-kubernetes-pf-flowschema-uid",
    "x-kubernetes-pf-prioritylevel-uid",
];

/// All that a document depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct DocumentKey {
    /// The path, with the `hash` parameter if there is one.
    pub target: String,
    pub accept: Option<HeaderValue>,
    /// Set for plain `/api` alone, which names the server's address for that of the client.
    pub forwarded_for: Option<HeaderValue>,
}

pub struct Document {
    pub headers: HeaderMap,
    pub body: Bytes,
    gzipped: OnceLock<Bytes>,
    /// When the last request was sent that showed it to be current.
    confirmed: Mutex<Instant>,
    revalidations: Batch<(Arc<Document>, bool)>,
}

impl Document {
    /// Compresses it on first use, which can take a while.
    pub fn gzipped(&self) -> Bytes {
        let compress = || {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
            // Writing to a Vec cannot fail.
            let _ = encoder.write_all(&self.body);
            encoder.finish().unwrap_or_default().into()
        };
        self.gzipped.get_or_init(compress).clone()
    }
}

pub(super) struct Documents(Cache<DocumentKey, Arc<Document>>);

impl Default for Documents {
    fn default() -> Self {
        let weigh = |key: &DocumentKey, document: &Arc<Document>| {
            // With a quarter for its gzipped form.
            let size = document.body.len() * 5 / 4 + key.accept.as_ref().map_or(0, |it| it.len());
            u32::try_from(size + key.target.len() + 1024).unwrap_or(u32::MAX)
        };
        let cache = Cache::builder().weigher(weigh).max_capacity(MAX_BYTES);
        Self(cache.time_to_idle(Duration::from_secs(3600)).build())
    }
}

impl Cacher {
    fn sources(self: &Arc<Self>) -> [Option<Arc<CachedResource>>; 2] {
        let services = Resource::new("apiregistration.k8s.io", "v1", "apiservices");
        let keys = [StoreKey::metadata(definitions()), StoreKey::json(services)];
        keys.map(|key| self.pin(&key).serving().ok().filter(|it| it.is_live()))
    }

    /// Whether the apiserver itself serves the group and version of `resource`. An aggregated API
    /// may show each caller something else.
    pub fn is_local(self: &Arc<Self>, resource: &Resource) -> bool {
        let [_, Some(services)] = self.sources() else {
            return resource.is_built_in();
        };
        let name = format!("{}.{}", resource.version(), resource.group());
        let (snapshot, path) = (
            services.store.snapshot(),
            FieldPath::of(["spec", "service"]),
        );
        (snapshot.get("", &name)).is_some_and(|it| it.document().read(&path) == Ok(Found::Absent))
    }

    pub async fn document(&self, key: &DocumentKey) -> Option<Arc<Document>> {
        self.documents.0.get(key).await
    }

    /// Whether `document` can be served without asking the apiserver. If it `needs_proof`, a CRD
    /// that was established before this call must not be missing from it.
    pub async fn is_current(self: &Arc<Self>, document: &Document, needs_proof: bool) -> bool {
        let [Some(definitions), Some(services)] = &self.sources() else {
            return false;
        };
        let is_settled = || {
            let confirmed = *document.confirmed.lock();
            let changed = (*definitions.changed_at.lock()).max(*services.changed_at.lock());
            confirmed > changed + SETTLE && confirmed.elapsed() < MAX_AGE
        };
        if !needs_proof || !is_settled() {
            return is_settled();
        }
        let prove = async |cached| {
            self.has_etcd() && self.prove(cached, WaitPolicy::EtcdOnly).await.is_some()
        };
        tokio::join!(prove(definitions), prove(services)) == (true, true) && is_settled()
    }

    /// Gets the document with `credentials` and the headers in `audited`, which must not change it.
    /// Also returns whether it is `kept`, which the apiserver then did not send again. Any other
    /// answer is an error.
    pub async fn fetch_document(
        &self,
        key: &DocumentKey,
        kept: Option<Arc<Document>>,
        credentials: &Credentials,
        audited: HeaderMap,
    ) -> Result<(Arc<Document>, bool)> {
        let mut outgoing = UpstreamRequest::get(&key.target);
        outgoing.headers.extend(audited);
        outgoing.headers.remove(ACCEPT);
        let named = [
            (ACCEPT, key.accept.as_ref()),
            (
                HeaderName::from_static("x-forwarded-for"),
                key.forwarded_for.as_ref(),
            ),
            (
                IF_NONE_MATCH,
                kept.as_ref().and_then(|it| it.headers.get(ETAG)),
            ),
        ];
        let named = (named.into_iter()).filter_map(|(name, value)| Some((name, value?.clone())));
        outgoing.headers.extend(HeaderMap::from_iter(named));
        let sent = Instant::now();
        let Reply {
            mut headers, body, ..
        } = match (self.upstream.fetch(credentials, outgoing).await?, kept) {
            (reply, Some(kept)) if reply.status == StatusCode::NOT_MODIFIED => {
                let mut confirmed = kept.confirmed.lock();
                *confirmed = sent.max(*confirmed);
                drop(confirmed);
                return Ok((kept, true));
            }
            (reply, _) if reply.status == StatusCode::OK => reply,
            (reply, _) => {
                // It is gone or has moved. A caller who is refused says nothing about it.
                if reply.status == StatusCode::NOT_FOUND || reply.status.is_redirection() {
                    self.documents.0.invalidate(key).await;
                }
                return Err(reply.into());
            }
        };
        for name in OF_ONE_REPLY {
            headers.remove(name);
        }
        let document = Arc::new(Document {
            headers,
            body,
            gzipped: OnceLock::new(),
            confirmed: Mutex::new(sent),
            revalidations: Batch::default(),
        });
        self.documents.0.insert(key.clone(), document.clone()).await;
        Ok((document, false))
    }

    /// As [`fetch_document`](Self::fetch_document), by one request of the proxy's for all who wait.
    pub async fn revalidate(
        self: &Arc<Self>,
        key: &DocumentKey,
        kept: &Arc<Document>,
    ) -> Option<(Arc<Document>, bool)> {
        let shared = (self.clone(), key.clone(), kept.clone());
        let fetch = move || {
            let (cacher, key, kept) = shared.clone();
            async move {
                let fetched =
                    cacher.fetch_document(&key, Some(kept), Credentials::OWN, HeaderMap::new());
                fetched.await.ok()
            }
        };
        kept.revalidations.join(&self.tasks, fetch).await
    }
}
