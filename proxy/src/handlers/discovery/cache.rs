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
use http::header::{ACCEPT, CONTENT_LENGTH, ETAG};
use http::{HeaderMap, HeaderValue, StatusCode};
use moka::future::Cache;
use moka::policy::EvictionPolicy;
use parking_lot::Mutex;

use crate::resource::{Registry, StoreEntry};
use crate::tasks::batch::Batch;
use crate::upstream::{Credentials, Form, Result, UpstreamRequest};

/// How long the apiserver may take to bring its documents into line with a change.
pub(super) const SETTLE: Duration = Duration::from_secs(5);
/// This bounds how long a change with no event goes unseen, such as an upgrade of the apiserver.
const MAX_AGE: Duration = Duration::from_secs(10);
const MAX_BYTES: u64 = 32 << 20;
/// The headers that are about the document. Any other may be meant for one caller alone.
const SHARED_HEADERS: [&str; 6] = [
    "cache-control",
    "content-type",
    "etag",
    "expires",
    "last-modified",
    "vary",
];

/// All that a document depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct DiscoveryKey {
    /// The path, with the `hash` parameter if there is one.
    pub target: String,
    pub accept: Option<HeaderValue>,
    /// Set for plain `/api` alone, whose `serverAddressByClientCIDRs` depends on the client's IP.
    pub forwarded_for: Option<HeaderValue>,
}

pub struct DiscoveryDocument {
    pub headers: HeaderMap,
    pub body: Bytes,
    /// If so it has no body here, and only says that requests for it are to be forwarded.
    pub is_too_large: bool,
    gzipped: OnceLock<Bytes>,
    /// When the last request was sent that showed it to be current.
    pub(super) confirmed: Mutex<Instant>,
    revalidations: Batch<Result<Fetched>>,
}

#[derive(Clone)]
pub struct Fetched {
    pub document: Arc<DiscoveryDocument>,
    /// Whether the apiserver only confirmed the kept copy.
    pub is_unchanged: bool,
    /// The rest of the reply's headers, such as `Audit-Id`.
    pub own_headers: HeaderMap,
}

impl DiscoveryDocument {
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

pub struct DiscoveryCache {
    pub(super) registry: Arc<Registry>,
    documents: Cache<DiscoveryKey, Arc<DiscoveryDocument>>,
}

impl DiscoveryCache {
    pub fn new(registry: Arc<Registry>) -> Arc<Self> {
        let weigh = |key: &DiscoveryKey, document: &Arc<DiscoveryDocument>| {
            // With a quarter for its gzipped form.
            let size = document.body.len() * 5 / 4 + key.accept.as_ref().map_or(0, |it| it.len());
            u32::try_from(size + key.target.len() + 1024).unwrap_or(u32::MAX)
        };
        let cache = Cache::builder().weigher(weigh).max_capacity(MAX_BYTES);
        let documents = cache.eviction_policy(EvictionPolicy::lru()).build();
        Arc::new(Self {
            registry,
            documents,
        })
    }

    pub async fn document(&self, key: &DiscoveryKey) -> Option<Arc<DiscoveryDocument>> {
        self.documents.get(key).await
    }

    /// Whether `document` can be served without asking the apiserver. If it `needs_proof`, a CRD
    /// that was established before this call must not be missing from it.
    pub async fn is_current(
        self: &Arc<Self>,
        document: &DiscoveryDocument,
        needs_proof: bool,
    ) -> bool {
        let (definitions, services) = (self.registry.definitions(), self.registry.api_services());
        let changed_at = |entry: &StoreEntry| Some(entry.view().live(Form::Metadata)?.changed_at);
        let is_settled = || {
            let confirmed = *document.confirmed.lock();
            let changes = [&definitions, &services].map(|it| changed_at(it));
            (changes.iter()).all(|it| it.is_some_and(|it| confirmed > it + SETTLE))
                && confirmed.elapsed() < MAX_AGE
        };
        if !needs_proof || !is_settled() {
            return is_settled();
        }
        let prove = async |entry| self.registry.prove_by_etcd(entry).await.is_some();
        tokio::join!(prove(&definitions), prove(&services)) == (true, true) && is_settled()
    }

    /// Gets the document with `credentials` and the headers in `audited`, which must not change it.
    /// Any answer but the document, or a 304 for the `kept` one, is an error.
    pub async fn fetch_document(
        &self,
        key: &DiscoveryKey,
        kept: Option<Arc<DiscoveryDocument>>,
        credentials: &Credentials,
        audited: HeaderMap,
    ) -> Result<Fetched> {
        let mut outgoing = UpstreamRequest::get(&key.target);
        outgoing.headers.extend(audited);
        outgoing.headers.remove(ACCEPT);
        let tag = kept.as_ref().and_then(|it| it.headers.get(ETAG));
        for (name, value) in [
            ("accept", key.accept.as_ref()),
            ("x-forwarded-for", key.forwarded_for.as_ref()),
            ("if-none-match", tag),
        ] {
            value.and_then(|it| outgoing.headers.insert(name, it.clone()));
        }
        let sent = Instant::now();
        let reply = self
            .registry
            .services
            .upstream
            .fetch(credentials, outgoing)
            .await?;
        let (mut shared, mut own_headers) = (HeaderMap::new(), HeaderMap::new());
        for (name, value) in reply.headers.iter().filter(|it| it.0 != CONTENT_LENGTH) {
            match SHARED_HEADERS.contains(&name.as_str()) {
                true => shared.append(name, value.clone()),
                false => own_headers.append(name, value.clone()),
            };
        }
        let new = |body, is_too_large| {
            Arc::new(DiscoveryDocument {
                headers: shared.clone(),
                body,
                is_too_large,
                gzipped: OnceLock::new(),
                confirmed: Mutex::new(sent),
                revalidations: Batch::default(),
            })
        };
        let (document, is_unchanged) = match (reply.status, kept) {
            (StatusCode::NOT_MODIFIED, Some(kept)) => {
                let mut confirmed = kept.confirmed.lock();
                *confirmed = sent.max(*confirmed);
                (kept.clone(), true)
            }
            (StatusCode::OK, _) => {
                let (document, kept) = if reply.body.len() as u64 > MAX_BYTES / 2 {
                    (new(reply.body.clone(), false), new(Bytes::new(), true))
                } else {
                    let document = new(reply.body_to_keep(), false);
                    (document.clone(), document)
                };
                self.documents.insert(key.clone(), kept).await;
                (document, false)
            }
            (status, _) => {
                // It is gone or has moved. A caller who is refused says nothing about it.
                if status == StatusCode::NOT_FOUND || status.is_redirection() {
                    self.documents.invalidate(key).await;
                }
                return Err(reply.into());
            }
        };
        Ok(Fetched {
            document,
            is_unchanged,
            own_headers,
        })
    }

    /// As [`fetch_document`](Self::fetch_document), by one request of the proxy's for all who wait.
    pub async fn revalidate(
        self: &Arc<Self>,
        key: &DiscoveryKey,
        kept: &Arc<DiscoveryDocument>,
    ) -> Option<Result<Fetched>> {
        let shared = (self.clone(), key.clone(), kept.clone());
        let fetch = move || {
            let (cache, key, kept) = shared.clone();
            async move {
                let fetched =
                    cache.fetch_document(&key, Some(kept), Credentials::OWN, HeaderMap::new());
                let own_headers = HeaderMap::new();
                Some(fetched.await.map(|it| Fetched { own_headers, ..it }))
            }
        };
        kept.revalidations
            .join(&self.registry.services.tasks, fetch)
            .await
    }
}
