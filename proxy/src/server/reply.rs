//! A reply on its way to the client: whether it is being read, and what it holds until then.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use hyper::body::{Body as _, Frame, SizeHint};

use super::callers::Row;
use super::limits::Seat;
use super::peer::Activity;
use crate::body::{Body, BoxError, CHUNK};
use crate::memory::{Charge, SMALL, Share};

/// The most of a reply that hyper gets at once, and so the least that a client must read in one
/// client time-out.
const MAX_PIECE: usize = 4 * CHUNK;
/// A larger frame is a whole reply of the apiserver, which has been charged as it arrived.
const MAX_CHARGED: usize = 4 << 20;

type Next = Option<Result<Frame<Bytes>, BoxError>>;

/// A reply's body. hyper asks it for more only while the client reads, which reveals a stall at
/// the socket and one in HTTP/2 flow control alike.
pub struct TrackedBody {
    body: Body,
    /// What is left of a large frame.
    rest: Bytes,
    /// What the body gave in place of data, before hyper asked.
    early: Option<Next>,
    open: Arc<Open>,
    row: Option<Arc<Row>>,
}

struct Open {
    activity: Activity,
    _seat: Option<Seat>,
    share: Option<Arc<Share>>,
}

/// hyper drops a body as soon as it has its last bytes. These keep the request open, and count
/// against the budget, until they are written. So unread replies cannot pile up outside the limits.
struct Unwritten {
    bytes: Bytes,
    _open: Arc<Open>,
    _charge: Option<Charge>,
}

impl AsRef<[u8]> for Unwritten {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl TrackedBody {
    pub fn new(
        body: Body,
        activity: Activity,
        seat: Option<Seat>,
        share: Option<Arc<Share>>,
    ) -> Self {
        share.iter().for_each(|it| it.begin_reply());
        activity.waits_for_client(true);
        let open = Arc::new(Open {
            activity,
            _seat: seat,
            share,
        });
        let (rest, early) = (Bytes::new(), None);
        let mut tracked = Self {
            body,
            rest,
            early,
            open,
            row: None,
        };
        // hyper asks for nothing while the client's window is shut, but a whole body is there already.
        if tracked.body.size_hint().exact() > Some(SMALL as u64)
            && let Poll::Ready(frame) = tracked.poll_body(&mut Context::from_waker(Waker::noop()))
        {
            tracked.early = Some(frame).filter(|_| tracked.rest.is_empty());
        }
        tracked
    }

    /// Adds what is sent to the bytes of its caller.
    pub(super) fn counted_in(self, row: Option<Arc<Row>>) -> Self {
        Self { row, ..self }
    }

    /// Puts the next data in `rest`, and returns anything else.
    fn poll_body(&mut self, cx: &mut Context<'_>) -> Poll<Next> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)?);
        let bytes = match frame.map(Frame::into_data) {
            Some(Ok(data)) => data,
            other => return Poll::Ready(other.and_then(Result::err).map(Ok)),
        };
        let share =
            (self.open.share.as_ref()).filter(|it| bytes.len() > SMALL / 4 || it.is_listed());
        // As much again waits behind it, in a buffer or in the upstream's window.
        let _charge = share.map(|it| it.count(2 * bytes.len().min(MAX_CHARGED)));
        self.rest = match _charge.is_some() || self.body.is_end_stream() {
            true if !bytes.is_empty() => Bytes::from_owner(Unwritten {
                bytes,
                _open: self.open.clone(),
                _charge,
            }),
            _ => bytes,
        };
        Poll::Ready(Some(Ok(Frame::data(Bytes::new()))))
    }

    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Next> {
        if let Some(frame) = self.early.take() {
            return Poll::Ready(frame);
        }
        if self.rest.is_empty() {
            let frame = ready!(self.poll_body(cx));
            if self.rest.is_empty() {
                return Poll::Ready(frame);
            }
        }
        let piece = match self.rest.len() > MAX_PIECE {
            true => self.rest.split_to(MAX_PIECE),
            false => std::mem::take(&mut self.rest),
        };
        self.row.iter().for_each(|row| row.add_bytes(piece.len()));
        Poll::Ready(Some(Ok(Frame::data(piece))))
    }
}

impl hyper::body::Body for TrackedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = self.poll_piece(cx);
        self.open.activity.waits_for_client(frame.is_ready());
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.early.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let exact = self.body.size_hint().exact();
        exact.map_or_else(SizeHint::new, |size| {
            SizeHint::with_exact(size + self.rest.len() as u64)
        })
    }
}
