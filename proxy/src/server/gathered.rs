//! Fewer, larger writes to the socket for HTTP/2.
//!
//! h2 flushes after every frame, which is 16 KiB for most clients and one event for a watch. That
//! is a system call each, and they cost as much as the encryption.

use std::io::{self, IoSlice, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

/// What rustls may hold before it has to write.
const MAX_UNSENT: usize = crate::body::CHUNK;

/// Puts off a flush for as long as more is written before the next one.
///
/// That loses nothing with h2, which flushes whenever it is polled, since [`Owed`] polls it again.
/// HTTP/1.1 makes no such promise, and its writes are large already.
pub struct Gathered {
    tls: TlsStream<TcpStream>,
    is_http2: bool,
    unsent: usize,
    wrote_since_flush: bool,
    owed: Owed,
}

/// Whether a flush has been put off.
#[derive(Clone, Default)]
pub struct Owed(Arc<AtomicBool>);

impl Owed {
    /// Polls the connection until it owes no flush. Waking its task instead would often wake
    /// another thread too, which costs more than a small reply does.
    pub fn settle<F: Future>(
        &self,
        mut connection: Pin<&mut F>,
        cx: &mut Context<'_>,
    ) -> Poll<F::Output> {
        loop {
            let polled = connection.as_mut().poll(cx);
            if polled.is_ready() || !self.0.swap(false, Ordering::Relaxed) {
                return polled;
            }
        }
    }
}

impl Gathered {
    pub fn new(mut tls: TlsStream<TcpStream>, owed: Owed) -> Self {
        let session = tls.get_mut().1;
        let is_http2 = session.alpn_protocol() == Some(b"h2");
        session.set_buffer_limit((!is_http2).then_some(MAX_UNSENT));
        Self {
            tls,
            is_http2,
            unsent: 0,
            wrote_since_flush: false,
            owed,
        }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.tls).poll_flush(cx))?;
        self.unsent = 0;
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Gathered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tls).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Gathered {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if !self.is_http2 {
            return Pin::new(&mut self.tls).poll_write_vectored(cx, slices);
        }
        if self.unsent >= MAX_UNSENT {
            ready!(self.poll_send(cx))?;
        }
        let written = self.tls.get_mut().1.writer().write_vectored(slices)?;
        self.unsent += written;
        self.wrote_since_flush = true;
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let puts_off = std::mem::take(&mut self.wrote_since_flush);
        self.owed.0.store(puts_off, Ordering::Relaxed);
        if puts_off {
            return Poll::Ready(Ok(()));
        }
        self.poll_send(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tls).poll_shutdown(cx)
    }
}
