//! A TCP balancer on loopback.

use std::net::Ipv4Addr;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

/// Gives each connection to the next server that accepts it.
pub struct Balancer {
    endpoint: Endpoint,
    _accepting: AbortOnDropHandle<()>,
}

impl Balancer {
    pub async fn over(servers: &[&Endpoint]) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let endpoint = servers[0].via(listener.local_addr().unwrap());
        let addresses: Vec<_> = servers.iter().map(|it| it.address).collect();
        let accepting = tokio::spawn(async move {
            let (mut turns, mut connections) = (addresses.iter().cycle(), JoinSet::new());
            while let Ok((mut client, _)) = listener.accept().await {
                for address in turns.by_ref().take(addresses.len()) {
                    if let Ok(mut server) = TcpStream::connect(address).await {
                        connections.spawn(async move {
                            tokio::io::copy_bidirectional(&mut client, &mut server).await
                        });
                        break;
                    }
                }
            }
        });
        Self {
            endpoint,
            _accepting: AbortOnDropHandle::new(accepting),
        }
    }

    /// A client with a connection of its own, and so with the next server.
    pub fn connect(&self, credential: &Credential) -> Api {
        Api::new(&self.endpoint, credential)
    }
}
