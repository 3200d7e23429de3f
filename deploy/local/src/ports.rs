//! Loopback ports that stay free until their server binds them, and across its restarts.
//!
//! Ports come from below the kernel's ephemeral range, so no outgoing connection takes one.
//! A process claims a block of them by listening on the block's first port for as long as it lives.

use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::net::TcpSocket;

const FIRST_PORT: u16 = 12_000;
const BLOCK_SIZE: u16 = 50;
const BLOCKS: u16 = 400;

struct Claims {
    held: Vec<TcpListener>,
    unused: Range<u16>,
}

static CLAIMS: Mutex<Claims> = Mutex::new(Claims {
    held: Vec::new(),
    unused: 0..0,
});

/// A port on 127.0.0.1 that nothing listens on, and that no other caller in any process is given.
pub fn free_port() -> Result<u16> {
    let mut claims = CLAIMS.lock();
    loop {
        if let Some(port) = claims.unused.find(|port| is_free(*port)) {
            return Ok(port);
        }
        // A block that was just given up may still have dying servers on it, so start anywhere.
        let start = fastrand::u16(..BLOCKS);
        let (first, listener) = (0..BLOCKS)
            .map(|step| FIRST_PORT + (start + step) % BLOCKS * BLOCK_SIZE)
            .find_map(|port| Some((port, TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok()?)))
            .context("no loopback port is free")?;
        claims.held.push(listener);
        claims.unused = first + 1..first + BLOCK_SIZE;
    }
}

/// Binds without listening: a child that is being spawned briefly shares our sockets, and a
/// shared listener would keep the server out.
fn is_free(port: u16) -> bool {
    let bind = || {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, port).into())
    };
    bind().is_ok()
}
