//! A TCP relay on loopback that delays, holds, cuts and loses traffic.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::BytesMut;
use kubeveil_local::Endpoint;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::WriteHalf;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::io::InspectReader;
use tokio_util::task::AbortOnDropHandle;

const CHUNK: usize = 64 << 10;
const CHUNKS_IN_FLIGHT: usize = 256;

#[derive(Clone, Copy, Default)]
struct Faults {
    delay: Duration,
    held: bool,
    down: bool,
    redirected: Option<SocketAddr>,
    /// A connection is hit by every cut and black hole that is counted after it opened.
    cuts: u64,
    black_holes: u64,
}

/// A relay to one server. It runs on the test's runtime, and closes everything when dropped.
pub struct Relay {
    endpoint: Endpoint,
    faults: watch::Sender<Faults>,
    received: Arc<AtomicUsize>,
    accepted: Arc<AtomicUsize>,
    _accepting: AbortOnDropHandle<()>,
}

impl Relay {
    /// Starts relaying to `target`.
    pub async fn to(target: &Endpoint) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let endpoint = target.via(listener.local_addr().unwrap());
        let (faults, current) = watch::channel(Faults::default());
        let target = target.address;
        let received = Arc::new(AtomicUsize::new(0));
        let (counter, accepted) = (received.clone(), Arc::new(AtomicUsize::new(0)));
        let count = accepted.clone();
        let accepting = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (client, _) = listener.accept().await.unwrap();
                count.fetch_add(1, Ordering::Relaxed);
                while connections.try_join_next().is_some() {}
                let (faults, at_open) = (current.clone(), *current.borrow());
                let target = at_open.redirected.unwrap_or(target);
                if !at_open.down {
                    let counter = counter.clone();
                    connections.spawn(async move {
                        let server = TcpStream::connect(target).await?;
                        relay(client, server, faults, at_open, &counter).await
                    });
                }
            }
        });
        Self {
            endpoint,
            faults,
            received,
            accepted,
            _accepting: AbortOnDropHandle::new(accepting),
        }
    }

    /// The target, as reached through the relay.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// How many connections have been made to it.
    pub fn connections(&self) -> usize {
        self.accepted.load(Ordering::Relaxed)
    }

    /// How many bytes the target has sent so far.
    pub fn bytes_received(&self) -> usize {
        self.received.load(Ordering::Relaxed)
    }

    /// Delivers what the target sends this much later. Requests are not delayed.
    pub fn delay(&self, delay: Duration) {
        self.faults.send_modify(|faults| faults.delay = delay);
    }

    /// Keeps back all bytes, on new connections too, until [`Self::heal`] delivers them.
    pub fn hold(&self) {
        self.faults.send_modify(|faults| faults.held = true);
    }

    /// Closes the open connections. New ones work.
    pub fn cut(&self) {
        self.faults.send_modify(|faults| faults.cuts += 1);
    }

    /// Closes the open connections, and every new one until [`Self::heal`].
    pub fn down(&self) {
        self.faults.send_modify(|faults| faults.down = true);
        self.cut();
    }

    /// Leaves the open connections open and silent for good. New ones work.
    pub fn black_hole(&self) {
        self.faults.send_modify(|faults| faults.black_holes += 1);
    }

    /// Sends new connections to another server, as a balancer would.
    pub fn redirect(&self, target: &Endpoint) {
        (self.faults).send_modify(|faults| faults.redirected = Some(target.address));
    }

    /// Ends a delay, a hold and an outage.
    pub fn heal(&self) {
        self.faults.send_modify(|faults| {
            (faults.delay, faults.held, faults.down) = (Duration::ZERO, false, false)
        });
    }
}

async fn relay(
    mut client: TcpStream,
    mut server: TcpStream,
    faults: watch::Receiver<Faults>,
    at_open: Faults,
    received: &AtomicUsize,
) -> io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let flowing = |now: &Faults| !now.held && now.black_holes == at_open.black_holes;
    let requests = carry(from_client, to_server, &faults, flowing, |_| Duration::ZERO);
    let from_server = InspectReader::new(from_server, |chunk| {
        received.fetch_add(chunk.len(), Ordering::Relaxed);
    });
    let replies = carry(from_server, to_client, &faults, flowing, |now| now.delay);
    let mut changes = faults.clone();
    tokio::select! {
        biased;
        _ = changes.wait_for(|now| now.cuts != at_open.cuts) => Ok(()),
        result = futures::future::try_join(requests, replies) => result.map(drop),
    }
}

/// Carries one direction. The end of the stream is queued as an empty chunk, so faults hold it too.
async fn carry(
    mut from: impl AsyncRead + Unpin,
    mut to: WriteHalf<'_>,
    faults: &watch::Receiver<Faults>,
    flowing: impl Fn(&Faults) -> bool,
    delay: fn(&Faults) -> Duration,
) -> io::Result<()> {
    let (sender, mut queue) = mpsc::channel(CHUNKS_IN_FLIGHT);
    let read = async move {
        loop {
            let mut chunk = BytesMut::with_capacity(CHUNK);
            let ended = from.read_buf(&mut chunk).await.unwrap_or(0) == 0;
            let due = Instant::now() + delay(&faults.borrow());
            if sender.send((due, chunk)).await.is_err() || ended {
                return Ok(());
            }
        }
    };
    let mut faults = faults.clone();
    let write = async move {
        while let Some((due, chunk)) = queue.recv().await {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            faults
                .wait_for(&flowing)
                .await
                .map(drop)
                .map_err(io::Error::other)?;
            to.write_all(&chunk).await?;
        }
        to.shutdown().await
    };
    tokio::try_join!(read, write).map(drop)
}
