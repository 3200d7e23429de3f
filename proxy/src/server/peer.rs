//! One client connection: its certificate, and whether it is making progress.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderValue;
use hyper::body::{Body as _, Frame, SizeHint};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use tokio::time::{Instant, sleep};

use super::Tls;
use crate::auth::{ClientCertificate, Fingerprint, fingerprint};
use crate::base::body::{Body, BoxError, CHUNK};
use crate::server::limits::Seat;

/// A connection outlives certificates and CAs, so its chain is verified again this often.
const REVERIFY: Duration = Duration::from_secs(1);
/// An idle connection is kept this many client time-outs: by default longer than Go's 90 s, so
/// that it is the client who closes it.
const IDLE_TIMEOUTS: u32 = 4;
/// The most of a reply that hyper gets at once, and so the least that a client must read in one
/// client time-out.
const MAX_PIECE: usize = 4 * CHUNK;

struct Progress {
    requests_begun: u64,
    requests_open: usize,
    idle_since: Instant,
    /// By request: since when a chunk of its reply has waited for the client.
    unread_since: BTreeMap<u64, Instant>,
}

pub struct Peer {
    pub address: SocketAddr,
    pub address_header: HeaderValue,
    /// Stands for its IP address in the limits.
    pub account: Fingerprint,
    tls: Arc<Tls>,
    chain: Vec<CertificateDer<'static>>,
    verified: Mutex<Option<(Instant, ClientCertificate)>>,
    progress: Mutex<Progress>,
}

pub(super) fn account_of(address: SocketAddr) -> Fingerprint {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    fingerprint([&b"address"[..], &ip.octets()])
}

impl Peer {
    pub(super) fn new(
        address: SocketAddr,
        tls: Arc<Tls>,
        chain: Vec<CertificateDer<'static>>,
    ) -> Self {
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        let header = HeaderValue::try_from(address.ip().to_string());
        Self {
            address,
            account: account_of(address),
            address_header: header.unwrap_or(HeaderValue::from_static("unknown")),
            tls,
            chain,
            verified: Mutex::new(None),
            progress: Mutex::new(Progress {
                requests_begun: 0,
                requests_open: 0,
                idle_since: Instant::now(),
                unread_since: BTreeMap::new(),
            }),
        }
    }

    pub fn certificate(&self) -> ClientCertificate {
        if self.chain.is_empty() {
            return ClientCertificate::Absent;
        }
        let mut verified = self.verified.lock();
        verified.take_if(|(at, _)| at.elapsed() > REVERIFY);
        let verify = || (Instant::now(), self.tls.verify(&self.chain));
        verified.get_or_insert_with(verify).1.clone()
    }

    pub fn begin_request(self: &Arc<Self>) -> Activity {
        let mut progress = self.progress.lock();
        progress.requests_begun += 1;
        progress.requests_open += 1;
        Activity {
            peer: self.clone(),
            id: progress.requests_begun,
            must_keep_reading: true,
        }
    }

    async fn until(&self, interval: Duration, holds: impl Fn(&Progress) -> bool) {
        while !holds(&self.progress.lock()) {
            sleep(interval).await;
        }
    }

    pub(super) async fn has_sent_request(&self) {
        (self.until(Duration::from_millis(50), |it| it.requests_begun > 0)).await;
    }

    /// Returns once the connection should be closed politely for lack of use.
    pub(super) async fn idle(&self, time_limit: Duration) {
        (self.until(time_limit, |it| it.is_idle_for(time_limit * IDLE_TIMEOUTS))).await;
    }

    /// Returns once the client has spent too long sending a request's head or not reading a reply.
    pub(super) async fn stalled(&self, time_limit: Duration) {
        let has_stalled = |it: &Progress| {
            let allowed = if it.requests_begun == 0 {
                1
            } else {
                IDLE_TIMEOUTS + 2
            };
            it.is_idle_for(time_limit * allowed)
                || (it.unread_since.values()).any(|since| since.elapsed() > time_limit)
        };
        self.until(time_limit / 4, has_stalled).await;
    }
}

impl Progress {
    fn is_idle_for(&self, time: Duration) -> bool {
        self.requests_open == 0 && self.idle_since.elapsed() >= time
    }
}

/// A request that is open on a connection.
pub struct Activity {
    peer: Arc<Peer>,
    id: u64,
    pub must_keep_reading: bool,
}

impl Drop for Activity {
    fn drop(&mut self) {
        let mut progress = self.peer.progress.lock();
        progress.requests_open -= 1;
        progress.idle_since = Instant::now();
        progress.unread_since.remove(&self.id);
    }
}

/// A reply's body. hyper asks it for more only while the client reads, which reveals a stall at
/// the socket and one in HTTP/2 flow control alike.
pub struct TrackedBody {
    body: Body,
    /// What is left of a large frame.
    rest: Bytes,
    open: Arc<Open>,
}

struct Open {
    activity: Activity,
    _seat: Option<Seat>,
}

/// hyper drops a body as soon as it has its last bytes. These keep the request open until they
/// are written, so that unread replies cannot pile up outside the limits.
struct LastBytes {
    bytes: Bytes,
    _open: Arc<Open>,
}

impl AsRef<[u8]> for LastBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl TrackedBody {
    pub fn new(body: Body, activity: Activity, seat: Option<Seat>) -> Self {
        let open = Arc::new(Open {
            activity,
            _seat: seat,
        });
        let rest = Bytes::new();
        let tracked = Self { body, rest, open };
        tracked.waits_for_client(true);
        tracked
    }

    fn waits_for_client(&self, waits: bool) {
        let activity = &self.open.activity;
        if activity.must_keep_reading {
            let unread = &mut activity.peer.progress.lock().unread_since;
            match waits {
                true => unread.insert(activity.id, Instant::now()),
                false => unread.remove(&activity.id),
            };
        }
    }

    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.rest.is_empty() {
            let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)?);
            match frame.map(Frame::into_data) {
                Some(Ok(data)) => self.rest = data,
                other => return Poll::Ready(other.and_then(Result::err).map(Ok)),
            }
        }
        let mut bytes = self.rest.split_to(self.rest.len().min(MAX_PIECE));
        if self.is_end_stream() {
            let _open = self.open.clone();
            bytes = Bytes::from_owner(LastBytes { bytes, _open });
        }
        Poll::Ready(Some(Ok(Frame::data(bytes))))
    }
}

impl hyper::body::Body for TrackedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = self.poll_piece(cx);
        self.waits_for_client(frame.is_ready());
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let exact = self.body.size_hint().exact();
        exact.map_or_else(SizeHint::new, |size| {
            SizeHint::with_exact(size + self.rest.len() as u64)
        })
    }
}
