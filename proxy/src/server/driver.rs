//! Running a connection and all its HTTP/2 streams in one task.
//!
//! hyper would give each stream a task. Every reply and every event then passes from one task to
//! another, which often wakes a second thread and costs more than a small reply does. In one task,
//! a chunk is also encrypted by the core that wrote it, and all that is ready leaves in one write.
//! So a connection uses one core at most, as its encryption would anyway.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures::future::{AbortHandle, AbortRegistration, Abortable, BoxFuture};
use futures::stream::FuturesUnordered;
use futures::task::AtomicWaker;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::mpsc;

/// After this many turns of the connection and its streams, other tasks get theirs.
const MAX_TURNS: usize = 16;

const CONNECTION: u8 = 1;
const STREAMS: u8 = 2;
const POLLING: u8 = 4;

/// Takes the streams that hyper starts.
#[derive(Clone)]
pub struct Executor {
    started: mpsc::UnboundedSender<BoxFuture<'static, ()>>,
    next_abort: Arc<Mutex<Option<AbortRegistration>>>,
}

impl Executor {
    /// What resets the next stream. hyper starts each right after it has called the service.
    pub fn abort_of_next_stream(&self) -> AbortHandle {
        let (abort, registration) = AbortHandle::new_pair();
        *self.next_abort.lock() = Some(registration);
        abort
    }
}

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, stream: F) {
        let stream: BoxFuture<'static, ()> = match self.next_abort.lock().take() {
            Some(registration) => Box::pin(Abortable::new(stream, registration).map(drop)),
            None => Box::pin(stream),
        };
        // It fails only once the connection is gone.
        let _ = self.started.send(stream);
    }
}

/// Which parts are due for a poll.
struct DueFlags {
    due: AtomicU8,
    task: AtomicWaker,
}

struct Part {
    flags: Arc<DueFlags>,
    flag: u8,
}

impl Wake for Part {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    /// With any flag set, the task is running and will look again, or has been woken already.
    fn wake_by_ref(self: &Arc<Self>) {
        if self.flags.due.fetch_or(self.flag, Ordering::AcqRel) == 0 {
            self.flags.task.wake();
        }
    }
}

pub struct Driver {
    flags: Arc<DueFlags>,
    of_connection: Waker,
    of_streams: Waker,
    /// Bounded by the limit on concurrent streams.
    started: mpsc::UnboundedReceiver<BoxFuture<'static, ()>>,
    streams: FuturesUnordered<BoxFuture<'static, ()>>,
}

impl Driver {
    pub fn new() -> (Self, Executor) {
        let flags = Arc::new(DueFlags {
            due: AtomicU8::new(CONNECTION),
            task: AtomicWaker::new(),
        });
        let [of_connection, of_streams] = [CONNECTION, STREAMS].map(|flag| {
            let flags = flags.clone();
            Waker::from(Arc::new(Part { flags, flag }))
        });
        let (sender, started) = mpsc::unbounded_channel();
        let driver = Self {
            flags,
            of_connection,
            of_streams,
            started,
            streams: FuturesUnordered::new(),
        };
        let (started, next_abort) = (sender, Arc::default());
        (
            driver,
            Executor {
                started,
                next_abort,
            },
        )
    }

    /// For a change to the connection that wakes nobody.
    pub fn wake_connection(&self) {
        self.of_connection.wake_by_ref();
    }

    /// Polls whatever is due until nothing is, and then calls `flush` with the connection's waker.
    /// Ready when the connection has ended, or `flush` returns false.
    pub fn poll(
        &mut self,
        cx: &Context<'_>,
        mut connection: Pin<&mut impl Future>,
        flush: impl FnOnce(&mut Context<'_>) -> bool,
    ) -> Poll<()> {
        self.flags.task.register(cx.waker());
        let connection_cx = &mut Context::from_waker(&self.of_connection);
        let streams_cx = &mut Context::from_waker(&self.of_streams);
        for _ in 0..MAX_TURNS {
            let mut due = self.flags.due.swap(POLLING, Ordering::AcqRel) & !POLLING;
            if due & CONNECTION != 0 && connection.as_mut().poll(connection_cx).is_ready() {
                return Poll::Ready(());
            }
            while let Ok(stream) = self.started.try_recv() {
                self.streams.push(stream);
                due |= STREAMS;
            }
            if due == 0 {
                break;
            }
            if due & STREAMS != 0 {
                while self.streams.poll_next_unpin(streams_cx) == Poll::Ready(Some(())) {}
            }
        }
        if !flush(connection_cx) {
            return Poll::Ready(());
        }
        if self.flags.due.fetch_and(!POLLING, Ordering::AcqRel) != POLLING {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, poll_fn};
    use std::pin::pin;

    use futures::task::ArcWake;
    use hyper::rt::Executor as _;
    use tokio::sync::oneshot;

    use super::*;

    #[derive(Default)]
    struct Wakes(AtomicU8);

    impl ArcWake for Wakes {
        fn wake_by_ref(wakes: &Arc<Self>) {
            wakes.0.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Polls once as the task whose wakes are counted.
    fn turn(driver: &mut Driver, connection: Pin<&mut impl Future>, wakes: &Arc<Wakes>) -> bool {
        let waker = futures::task::waker(wakes.clone());
        let polled = driver.poll(&Context::from_waker(&waker), connection, |_| true);
        polled.is_ready()
    }

    #[test]
    fn a_stream_reaches_its_connection_without_another_wake_of_the_task() {
        let ((mut driver, executor), wakes) = (Driver::new(), Arc::<Wakes>::default());
        let ((send_event, event), (send_frame, frame)) = (oneshot::channel(), oneshot::channel());
        executor.execute(async { send_frame.send(event.await.unwrap()).unwrap() });
        let mut connection = pin!(frame);

        assert!(!turn(&mut driver, connection.as_mut(), &wakes));
        assert_eq!(wakes.0.load(Ordering::Relaxed), 0);
        send_event.send("event").unwrap();
        assert_eq!(wakes.0.load(Ordering::Relaxed), 1);
        assert!(turn(&mut driver, connection, &wakes));
        assert_eq!(wakes.0.load(Ordering::Relaxed), 1);
    }

    #[test]
    fn a_stream_that_is_always_due_lets_other_tasks_run_and_is_polled_again() {
        let ((mut driver, executor), wakes) = (Driver::new(), Arc::<Wakes>::default());
        executor.execute(poll_fn(|cx| {
            cx.waker().wake_by_ref();
            Poll::Pending
        }));
        for turns in 1..3 {
            assert!(!turn(&mut driver, pin!(pending::<()>()), &wakes));
            assert_eq!(wakes.0.load(Ordering::Relaxed), turns);
        }
    }

    #[test]
    fn a_wake_during_the_flush_is_not_lost() {
        let ((mut driver, _executor), wakes) = (Driver::new(), Arc::<Wakes>::default());
        let waker = futures::task::waker(wakes.clone());
        let flush = |cx: &mut Context<'_>| {
            cx.waker().wake_by_ref();
            true
        };
        let polled = driver.poll(&Context::from_waker(&waker), pin!(pending::<()>()), flush);
        assert!(polled.is_pending());
        assert_eq!(wakes.0.load(Ordering::Relaxed), 1);
    }
}
