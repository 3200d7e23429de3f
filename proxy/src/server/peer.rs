//! One client connection: its certificate, and whether it is making progress.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use std::sync::Arc;

use std::time::Duration;

use futures::future::AbortHandle;
use http::HeaderValue;

use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::Tls;
use crate::auth::{ClientCertificate, Fingerprint, fingerprint};
use crate::memory::Stream;

/// A connection outlives certificates and CAs, so its chain is verified again this often.
const REVERIFY: Duration = Duration::from_secs(1);
/// An idle connection is kept this many client time-outs: by default longer than Go's 90 s, so
/// that it is the client who closes it.
const IDLE_TIMEOUTS: u32 = 4;

struct Progress {
    requests_begun: u64,
    requests_open: usize,
    idle_since: Instant,
    /// By request: since when a chunk of its reply has waited for the client.
    unread_since: BTreeMap<u64, (Instant, Option<AbortHandle>)>,
}

pub struct Peer {
    pub address: SocketAddr,
    pub address_header: HeaderValue,
    /// Stands for its IP address in the limits.
    pub account: Fingerprint,
    /// Cancelling it cuts the connection.
    pub cut: CancellationToken,
    /// Cancelling it has the client send its next request on a new connection.
    pub go_away: CancellationToken,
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
            cut: CancellationToken::new(),
            go_away: CancellationToken::new(),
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

    /// In HTTP/2, `abort` resets the request's stream.
    pub fn begin_request(self: &Arc<Self>, abort: Option<AbortHandle>) -> Activity {
        let mut progress = self.progress.lock();
        progress.requests_begun += 1;
        progress.requests_open += 1;
        Activity {
            peer: self.clone(),
            id: progress.requests_begun,
            abort,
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

    /// Resets each stream whose client does not read it. Returns once the connection itself has
    /// stalled: in sending a request's head, or with nothing but replies that cannot be reset.
    pub(super) async fn stalled(&self, time_limit: Duration, on_reset: impl Fn()) {
        let has_stalled = |it: &Progress| {
            let allowed = if it.requests_begun == 0 {
                1
            } else {
                IDLE_TIMEOUTS + 2
            };
            let mut stuck = 0;
            for (_, abort) in (it.unread_since.values()).filter(|it| it.0.elapsed() > time_limit) {
                match abort {
                    None => return true,
                    // Its last bytes are with h2, which gives no way to take them back.
                    Some(abort) if abort.is_aborted() => stuck += 1,
                    Some(abort) => {
                        abort.abort();
                        on_reset();
                    }
                }
            }
            it.is_idle_for(time_limit * allowed) || (stuck > 0 && stuck == it.requests_open)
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
    abort: Option<AbortHandle>,
    pub must_keep_reading: bool,
}

impl Activity {
    pub fn stream(&self) -> Stream {
        Stream {
            abort: self.abort.clone(),
            close_connection: self.peer.cut.clone(),
        }
    }

    pub fn waits_for_client(&self, waits: bool) {
        if self.must_keep_reading {
            let unread = &mut self.peer.progress.lock().unread_since;
            match waits {
                true => unread.insert(self.id, (Instant::now(), self.abort.clone())),
                false => unread.remove(&self.id),
            };
        }
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        let mut progress = self.peer.progress.lock();
        progress.requests_open -= 1;
        progress.idle_since = Instant::now();
        progress.unread_since.remove(&self.id);
    }
}
