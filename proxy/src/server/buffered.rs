//! Fewer, larger writes to the socket for HTTP/2.
//!
//! h2 flushes after every frame, which is 16 KiB for most clients and one event for a watch. That
//! is a system call each, and they cost as much as the encryption.

use std::io::{self, IoSlice, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

/// What rustls may hold before it has to write.
const MAX_UNSENT: usize = crate::body::CHUNK;

/// A connection that ignores h2's flushes. Whoever polls it must [`send`](Self::send) afterwards,
/// through a clone. HTTP/1.1 flushes as usual: its writes are large already, and an upgrade takes
/// the connection away to another task.
#[derive(Clone)]
pub struct BufferedSocket {
    socket: Arc<Mutex<Socket>>,
    is_http2: bool,
}

struct Socket {
    tls: TlsStream<TcpStream>,
    unsent: usize,
}

impl Socket {
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.tls).poll_flush(cx))?;
        self.unsent = 0;
        Poll::Ready(Ok(()))
    }
}

impl BufferedSocket {
    pub fn new(mut tls: TlsStream<TcpStream>) -> Self {
        let session = tls.get_mut().1;
        let is_http2 = session.alpn_protocol() == Some(b"h2");
        session.set_buffer_limit((!is_http2).then_some(MAX_UNSENT));
        let socket = Arc::new(Mutex::new(Socket { tls, unsent: 0 }));
        Self { socket, is_http2 }
    }

    /// Writes what has been gathered, or wakes `cx` when there is room. False if the client is gone.
    pub fn send(&self, cx: &mut Context<'_>) -> bool {
        let mut socket = self.socket.lock();
        socket.unsent == 0 || !matches!(socket.poll_send(cx), Poll::Ready(Err(_)))
    }
}

impl AsyncRead for BufferedSocket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket.lock().tls).poll_read(cx, buffer)
    }
}

impl AsyncWrite for BufferedSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut socket = self.socket.lock();
        if !self.is_http2 {
            return Pin::new(&mut socket.tls).poll_write_vectored(cx, slices);
        }
        if socket.unsent >= MAX_UNSENT {
            ready!(socket.poll_send(cx))?;
        }
        let written = socket.tls.get_mut().1.writer().write_vectored(slices)?;
        socket.unsent += written;
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self.is_http2 {
            true => Poll::Ready(Ok(())),
            false => self.socket.lock().poll_send(cx),
        }
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket.lock().tls).poll_shutdown(cx)
    }
}
