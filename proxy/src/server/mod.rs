//! Accepting clients, within the limits on connections.

mod connection;
mod driver;
mod gathered;
mod peer;
mod self_signed;
mod tls;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use kubeveil_filters::Status;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::TaskTracker;

pub use peer::{ClientCertificate, Peer, TrackedBody};
pub use self_signed::write_private;
pub use tls::{Tls, TlsArgs, crypto_provider};

use crate::error::ApiError;
use crate::limits::{Kind, Seat};
use crate::proxy::Proxy;

/// Past the limit on connections, this many more are accepted just to be told so.
const REFUSED_CONNECTIONS: usize = 64;

/// Listens with a backlog that takes a herd.
pub fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4(),
            SocketAddr::V6(_) => TcpSocket::new_v6(),
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4096)
    };
    listen().with_context(|| format!("cannot listen on {address}"))
}

/// The next connection. Failures pass, such as running out of descriptors.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) => tracing::warn!("cannot accept a connection: {error}"),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Serves until the proxy drains and its requests have ended, or their grace period has.
pub async fn serve(proxy: Arc<Proxy>, tls: Arc<Tls>, listener: TcpListener) {
    let connections = TaskTracker::new();
    let errors = Arc::new(Semaphore::new(REFUSED_CONNECTIONS));
    while let Some((stream, from)) = proxy.draining.run_until_cancelled(accept(&listener)).await {
        let admission = match admit(&proxy, from, connections.len()) {
            Ok(seat) => Admission::Seated { _seat: seat },
            Err(error) => match errors.clone().try_acquire_owned() {
                Ok(_turn) => Admission::Refused {
                    status: Box::new(error.status()),
                    _turn,
                },
                Err(_) => continue,
            },
        };
        let served = connection::serve(proxy.clone(), tls.clone(), stream, from, admission);
        connections.spawn(served);
    }
    drop(listener);
    connections.close();
    if (tokio::time::timeout(proxy.grace, connections.wait()).await).is_err() {
        tracing::warn!(
            "cutting {} connections after the grace period",
            connections.len()
        );
    }
}

enum Admission {
    Seated {
        _seat: Seat,
    },
    /// The connection's first request gets `status`, and then it is closed.
    Refused {
        status: Box<Status>,
        _turn: OwnedSemaphorePermit,
    },
}

fn admit(proxy: &Arc<Proxy>, from: SocketAddr, open: usize) -> Result<Seat, ApiError> {
    let rules = proxy.rules();
    let limits = &rules.config().limits;
    if open >= limits.connections.get() {
        return Err(ApiError::Limit("connections", limits.connections.get()));
    }
    Seat::take(proxy, limits, peer::account_of(from), Kind::Connection, 0)
}
