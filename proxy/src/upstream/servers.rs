//! The apiservers of the cluster, and which of them answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Upstream;
use super::lending::Lending;

/// Together they bound how long a frozen server goes unnoticed.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const CHECK_TIMEOUT: Duration = Duration::from_millis(2500);
/// A slow etcd slows all of them alike, and is no reason to move.
const CHECK: &str = "/readyz?exclude=etcd&exclude=etcd-readiness";

/// The best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Readiness {
    Ready,
    /// It is starting or stopping. What it has begun, it finishes.
    Unready,
    Silent,
}

pub struct Server {
    /// Its URL, with its path prefix and without a closing slash.
    pub base: String,
    pub(super) lending: Lending,
    state: Mutex<(Readiness, CancellationToken)>,
    answered_at: Mutex<Instant>,
}

impl Server {
    pub fn readiness(&self) -> Readiness {
        self.state.lock().0
    }

    /// Is cancelled when the server is silent while another answers.
    pub fn given_up(&self) -> CancellationToken {
        self.state.lock().1.clone()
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
            state: Mutex::new((Readiness::Ready, CancellationToken::new())),
            answered_at: Mutex::new(Instant::now()),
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

    /// One of the healthiest. If none answers, that is any of them.
    pub fn choose(&self, is_own_work: bool) -> &Server {
        let best = self.all.iter().map(Server::readiness).min();
        let healthiest =
            || (0..self.all.len()).filter(|it| Some(self.all[*it].readiness()) <= best);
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

    pub fn set_readiness(&self, server: &Server, readiness: Readiness) {
        if self.all.len() == 1 {
            return;
        }
        let before = std::mem::replace(&mut server.state.lock().0, readiness);
        if before != readiness {
            tracing::warn!("the apiserver {} is {readiness:?}", server.base);
        }
        // With all of them overloaded, starting each read again would only add to that. They fall
        // silent and come back one by one, so only a recent answer shows that another does better.
        let does_better = |it: &Server| {
            it.readiness() != Readiness::Silent
                && it.answered_at.lock().elapsed() < 2 * CHECK_INTERVAL
        };
        if readiness != Readiness::Silent {
            *server.answered_at.lock() = Instant::now();
        } else if self.all.iter().any(does_better) {
            server.given_up().cancel();
        }
        let has_other = self
            .all
            .iter()
            .any(|it| it.readiness() != Readiness::Silent);
        for server in &self.all {
            let (readiness, given_up) = &mut *server.state.lock();
            if given_up.is_cancelled() && (*readiness != Readiness::Silent || !has_other) {
                *given_up = CancellationToken::new();
            }
        }
    }
}

impl Upstream {
    /// Runs for ever. A lone server is not checked, since there is nowhere else to go.
    pub async fn check_servers(self: Arc<Self>) {
        if self.servers.all.len() == 1 {
            return std::future::pending().await;
        }
        let this = &*self;
        let follow = |server| async move {
            loop {
                let readiness = match timeout(CHECK_TIMEOUT, this.check(server, CHECK)).await {
                    Ok(Ok(true)) => Readiness::Ready,
                    Ok(Ok(false)) => Readiness::Unready,
                    _ => Readiness::Silent,
                };
                this.servers.set_readiness(server, readiness);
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
    async fn a_server_is_given_up_if_it_stalls_alone_and_not_if_all_do() {
        let servers = Servers::new(&["a".to_owned(), "b".to_owned()]);
        let (a, b) = (&servers.all[0], &servers.all[1]);
        let tokens = [a.given_up(), b.given_up()];
        let cancelled = || tokens.each_ref().map(CancellationToken::is_cancelled);

        sleep(CHECK_TIMEOUT).await;
        for readiness in [Readiness::Silent, Readiness::Ready] {
            servers.set_readiness(a, readiness);
            servers.set_readiness(b, readiness);
        }
        assert_eq!(cancelled(), [false, false]);

        sleep(CHECK_TIMEOUT).await;
        servers.set_readiness(b, Readiness::Ready);
        servers.set_readiness(a, Readiness::Silent);
        assert_eq!(cancelled(), [true, false]);

        // With nowhere else to go, new requests may try it again.
        servers.set_readiness(b, Readiness::Silent);
        assert!(!a.given_up().is_cancelled());
    }
}
