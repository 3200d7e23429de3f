//! A connection to the apiserver, with what hyper does not tell about one.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::{Connected, Connection};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

pub type LastHeard = Arc<Mutex<Instant>>;

pub struct Socket<T> {
    pub io: T,
    /// Set by every read, and so by the answer to a ping.
    pub last_heard: Option<LastHeard>,
    /// Its share of the limit on open files, until it is closed.
    pub _descriptor: Option<OwnedSemaphorePermit>,
}

impl<T: Read + Unpin> Read for Socket<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.io).poll_read(cx, buffer);
        // An orderly end comes after all that the peer has sent, even without TLS's own notice.
        let is_heard = match &read {
            Poll::Ready(Err(error)) => error.kind() == io::ErrorKind::UnexpectedEof,
            read => read.is_ready(),
        };
        if is_heard && let Some(last_heard) = &self.last_heard {
            *last_heard.lock() = Instant::now();
        }
        read
    }
}

impl<T: Write + Unpin> Write for Socket<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.get_mut().io).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.get_mut().io).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().io).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().io).poll_shutdown(cx)
    }
}

impl<T: Connection> Connection for Socket<T> {
    fn connected(&self) -> Connected {
        self.io.connected()
    }
}
