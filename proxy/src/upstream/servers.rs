//! The apiservers of the cluster, and which of them answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::lending::Lending;
use super::{Reply, Upstream};

/// Together they bound how long a frozen server goes unnoticed.
pub(super) const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const CHECK_TIMEOUT: Duration = Duration::from_millis(2500);
/// How often a lone server is checked while no request to it fails or is slow.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(60);

/// The best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Readiness {
    Ready,
    /// It is starting or stopping. What it has begun, it finishes.
    Unready,
    /// It is silent, or has lost etcd. Its watches may stay open all the same.
    Down,
}

impl Readiness {
    /// By the reply to `/readyz`, which a gateway may not pass on.
    pub fn of(reply: &Reply) -> Self {
        let says = |text: &str| memchr::memmem::find(&reply.body, text.as_bytes()).is_some();
        match reply.status.as_u16() {
            200 | 404 => Self::Ready,
            // An error that names no failed check comes from a gateway.
            500.. if says("[-]etcd ") || says("[-]etcd-readiness ") || !says("[-]") => Self::Down,
            _ => Self::Unready,
        }
    }
}

struct Checks {
    readiness: Readiness,
    /// When the last one began.
    last: Instant,
    /// When the first one ended of those that found it up, with none in between that did not.
    up_since: Instant,
    given_up: CancellationToken,
}

pub struct Server {
    /// Its URL, with its path prefix and without a closing slash.
    pub base: String,
    pub(super) lending: Lending,
    checks: Mutex<Checks>,
}

impl Server {
    pub fn readiness(&self) -> Readiness {
        self.checks.lock().readiness
    }

    /// Is cancelled when the server is down while another is up.
    pub fn given_up(&self) -> CancellationToken {
        self.checks.lock().given_up.clone()
    }
}

pub struct Servers {
    all: Vec<Server>,
    next: AtomicUsize,
    /// The proxy's own requests keep to one server, whose cache its probes and feeds then share.
    home: AtomicUsize,
}

impl Servers {
    pub fn new(bases: &[String]) -> Self {
        let server = |base: &String| Server {
            base: base.clone(),
            lending: Lending::default(),
            checks: Mutex::new(Checks {
                readiness: Readiness::Ready,
                last: Instant::now(),
                up_since: Instant::now(),
                given_up: CancellationToken::new(),
            }),
        };
        Self {
            all: bases.iter().map(server).collect(),
            next: AtomicUsize::new(0),
            home: AtomicUsize::new(fastrand::usize(..bases.len())),
        }
    }

    pub fn all(&self) -> &[Server] {
        &self.all
    }

    fn best(&self) -> Readiness {
        (self.all.iter().map(Server::readiness).min()).unwrap_or(Readiness::Down)
    }

    /// One of the healthiest. If none answers, that is any of them.
    pub fn choose(&self, is_own_work: bool) -> &Server {
        let best = self.best();
        let healthiest = || (0..self.all.len()).filter(|it| self.all[*it].readiness() <= best);
        let home = self.home.load(Relaxed);
        if is_own_work && healthiest().any(|it| it == home) {
            return &self.all[home];
        }
        let turn = self.next.fetch_add(1, Relaxed) % healthiest().count().max(1);
        let chosen = healthiest().nth(turn).unwrap_or(home);
        if is_own_work {
            self.home.store(chosen, Relaxed);
        }
        &self.all[chosen]
    }

    /// Records what a check found that `began` then.
    pub fn set_readiness(&self, server: &Server, readiness: Readiness, began: Instant) {
        let mut all: Vec<_> = self.all.iter().map(|it| it.checks.lock()).collect();
        for (_, checks) in (self.all.iter().zip(&mut all)).filter(|it| std::ptr::eq(it.0, server)) {
            if checks.readiness != readiness {
                tracing::warn!("the apiserver {} is {readiness:?}", server.base);
            }
            if checks.readiness == Readiness::Down {
                checks.up_since = Instant::now();
            }
            (checks.readiness, checks.last) = (readiness, began);
        }
        // When all are overloaded or etcd is slow, starting each read again would only add to that.
        // They go down and come back one by one, so another must have been up all through a failed check.
        let up = all.iter().filter(|it| it.readiness != Readiness::Down);
        let up: Vec<_> = up.map(|it| it.up_since..=it.last).collect();
        for checks in &mut all {
            if checks.readiness != Readiness::Down || up.is_empty() {
                if checks.given_up.is_cancelled() {
                    checks.given_up = CancellationToken::new();
                }
            } else if up.iter().any(|it| it.contains(&checks.last)) {
                checks.given_up.cancel();
            }
        }
    }
}

impl Upstream {
    /// Runs for ever.
    pub async fn check_servers(self: Arc<Self>) {
        let this = &*self;
        let follow = |server| async move {
            loop {
                // With nowhere else to go, a request that is slow or fails shows an outage soon enough.
                if this.servers.all.len() == 1 && !this.outage.is_on() {
                    drop(timeout(IDLE_CHECK_INTERVAL, this.outage.suspicion.notified()).await);
                }
                let began = Instant::now();
                let checked = timeout(CHECK_TIMEOUT, this.check(server)).await;
                let readiness = checked.unwrap_or(Readiness::Down);
                this.servers.set_readiness(server, readiness, began);
                (this.outage).note_check(this.servers.best(), began.into_std());
                sleep(CHECK_INTERVAL).await;
            }
        };
        let checks: Vec<_> = self.servers.all.iter().map(follow).collect();
        futures::future::join_all(checks).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_server_is_given_up_if_it_fails_alone_and_not_if_all_do() {
        use Readiness::{Down, Ready};
        let servers = Servers::new(&["a".to_owned(), "b".to_owned()]);
        let (a, b) = (&servers.all[0], &servers.all[1]);
        let tokens = [a.given_up(), b.given_up()];
        let check = async |results: &[(&Server, Readiness)]| {
            for (server, readiness) in results {
                let began = Instant::now();
                sleep(CHECK_INTERVAL).await;
                servers.set_readiness(server, *readiness, began);
            }
            tokens.each_ref().map(CancellationToken::is_cancelled)
        };

        let together = [(b, Ready), (a, Down), (b, Down), (a, Down), (b, Ready)];
        assert_eq!(check(&together).await, [false, false]);
        assert_eq!(check(&[(b, Ready), (a, Ready)]).await, [false, false]);
        assert_eq!(check(&[(a, Down), (b, Ready)]).await, [true, false]);

        // With nowhere else to go, new requests may try it again.
        check(&[(b, Down)]).await;
        assert!(!a.given_up().is_cancelled());
    }
}
