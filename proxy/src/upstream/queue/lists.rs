//! The seats of a forwarded list, which go by what its user's last lists of that resource cost.

use std::hash::BuildHasher;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::CONTENT_ENCODING;
use http::{Method, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{Account, Flow, Queue, Seats};
use crate::body::{Body, BoxError};
use crate::memory::Share;
use crate::request::{Query, RequestInfo, Verb};
use crate::upstream::{Result, UpstreamError};

/// The seats of a list that has a mebibyte, or whose reply takes a second to begin.
pub(super) const COSTLY: u32 = 16;
const BYTES_PER_SEAT: usize = (1 << 20) / COSTLY as usize;
const TIME_PER_SEAT: Duration = Duration::from_millis(1000 / COSTLY as u64);
/// All that a user has for one resource, after a 429 or a time-out.
const OVERLOADED: u32 = 2 * COSTLY;
/// About how much larger objects are than their gzip.
const GZIP_RATIO: usize = 8;
/// A cheaper list does not lower an estimate that is younger than this.
const HOLD: Duration = Duration::from_secs(10);
/// A list that hangs, or is read slowly, counts only against its own user after this long.
const MAX_SHARED: Duration = Duration::from_secs(5);
/// The apiserver's own.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
struct Estimate {
    seats: u32,
    since: Instant,
}

impl Estimate {
    fn then(self, next: Self) -> Self {
        match next.seats < self.seats && next.since < self.since + HOLD {
            true => self,
            false => next,
        }
    }
}

/// By user and resource.
#[derive(Clone)]
pub(super) struct Estimates(Cache<(Account, u64), Estimate>);

impl Default for Estimates {
    fn default() -> Self {
        let cache = Cache::builder().eviction_policy(EvictionPolicy::lru());
        let cache = cache.time_to_idle(Duration::from_secs(300));
        Self(cache.max_capacity(10_000).build())
    }
}

/// The seats that a list turned out to need. `status` is `None` if it ended with no reply.
fn seats_for(status: Option<StatusCode>, waited: Duration, bytes: usize) -> u32 {
    let seats = waited.div_duration_f32(TIME_PER_SEAT) as usize;
    let seats = seats.max(bytes / BYTES_PER_SEAT).clamp(1, COSTLY as usize) as u32;
    match status {
        Some(StatusCode::TOO_MANY_REQUESTS | StatusCode::GATEWAY_TIMEOUT) => OVERLOADED,
        None if seats == COSTLY => OVERLOADED,
        _ => seats,
    }
}

/// A client's request that goes through the queue.
pub struct List {
    resource: String,
    max_wait: Duration,
}

impl List {
    /// `None` for what is no list, for one of a single name, and for one of Leases.
    pub fn parse(method: &Method, target: &str) -> Option<Self> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let query = Query::new(query);
        let info = RequestInfo::parse(method, path, &query)?;
        let fields = query.text("fieldSelector");
        let is_named = (fields.split(',')).any(|it| it.starts_with("metadata.name="));
        let resource = info.resource.name();
        if !matches!(info.verb, Verb::List | Verb::DeleteCollection)
            || (is_named && !info.namespace.is_empty())
            || resource == "leases.coordination.k8s.io"
        {
            return None;
        }
        let seconds = query
            .text("timeoutSeconds")
            .parse()
            .map(Duration::from_secs);
        let timeouts = query.timeout().into_iter().chain(seconds);
        let timeout = timeouts
            .filter(|it| !it.is_zero())
            .fold(DEFAULT_TIMEOUT, Ord::min);
        Some(Self {
            resource: resource.to_owned(),
            // The rest is left for the apiserver, or for the 429 to arrive.
            max_wait: timeout.mul_f64(0.75),
        })
    }
}

/// A list on its way. Dropping it frees its seats, and records what it cost.
pub struct SeatedList {
    estimates: Estimates,
    key: (Account, u64),
    share: Arc<Share>,
    sent: Instant,
    /// With the time until it began.
    reply: Option<(StatusCode, Duration)>,
    is_gzipped: bool,
    bytes: usize,
    _own: [Seats; 2],
    _shared: Option<AbortOnDropHandle<()>>,
}

impl Queue {
    /// Waits for the seats of `list`, within its time-out.
    pub(in crate::upstream) async fn seat(
        &self,
        list: List,
        share: &Arc<Share>,
    ) -> Result<SeatedList> {
        let key = (share.account, self.flows.hasher().hash_one(&list.resource));
        let seated = async {
            // Its seats are counted at the last moment, since those before it show what it costs.
            let _next = self.enter(Flow::NextList(key.0, key.1)).await;
            let flow = Flow::ListsOf(key.0, key.1);
            let seats = match self.estimates.0.get(&key) {
                Some(estimate) => estimate.seats,
                // A controller that starts lists each of many resources once.
                None if !self.flows.contains_key(&flow) => 1,
                None => COSTLY,
            };
            let own = [
                self.take(flow, seats).await,
                self.take(Flow::Lists(Some(key.0)), seats).await,
            ];
            // A small list never waits for another user.
            let shared = match seats {
                1 => None,
                _ => Some(self.take(Flow::Lists(None), seats).await),
            };
            (own, shared)
        };
        let seated = timeout(list.max_wait, seated).await;
        let (_own, shared) = seated.map_err(|_| UpstreamError::Queued)?;
        let hold = |seats| async move {
            sleep(MAX_SHARED).await;
            drop(seats);
        };
        if self.estimates.0.get(&key).is_some_and(|it| it.seats > 1) {
            share.note_costly();
        }
        Ok(SeatedList {
            estimates: self.estimates.clone(),
            key,
            share: share.clone(),
            sent: Instant::now(),
            reply: None,
            is_gzipped: false,
            bytes: 0,
            _own,
            _shared: shared.map(|it| AbortOnDropHandle::new(tokio::spawn(hold(it)))),
        })
    }
}

impl SeatedList {
    /// The apiserver encodes a list as it is read, so a success keeps its seats until it ends.
    pub fn answered(mut self, response: Response<Body>) -> Response<Body> {
        self.reply = Some((response.status(), self.sent.elapsed()));
        self.is_gzipped = response.headers().contains_key(CONTENT_ENCODING);
        if self.seats() == COSTLY {
            self.share.note_costly();
        }
        match response.status().is_success() {
            true => response.map(|body| SeatedBody(body, Some(self)).boxed_unsync()),
            false => response,
        }
    }

    fn seats(&self) -> u32 {
        let (status, waited) = self.reply.unzip();
        let bytes = self
            .bytes
            .saturating_mul(if self.is_gzipped { GZIP_RATIO } else { 1 });
        seats_for(status, waited.unwrap_or_else(|| self.sent.elapsed()), bytes)
    }
}

impl Drop for SeatedList {
    fn drop(&mut self) {
        let (seats, since) = (self.seats(), Instant::now());
        // A list that failed at once shows nothing of what one costs.
        if seats > 1 || self.reply.is_some_and(|it| it.0.is_success()) {
            let (next, entry) = (Estimate { seats, since }, self.estimates.0.entry(self.key));
            entry.and_upsert_with(|last| last.map_or(next, |it| it.value().then(next)));
        }
    }
}

struct SeatedBody(Body, Option<SeatedList>);

impl hyper::body::Body for SeatedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = ready!(Pin::new(&mut self.0).poll_frame(cx));
        match (&frame, &mut self.1) {
            (Some(Ok(frame)), Some(list)) => list.bytes += frame.data_ref().map_or(0, Bytes::len),
            _ => self.1 = None,
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lists_wait_and_for_less_than_their_time_out() {
        let secrets = "/api/v1/namespaces/a/secrets";
        for (target, seconds) in [
            (secrets.to_owned(), Some(45)),
            (format!("{secrets}?timeout=8s&timeoutSeconds=20"), Some(6)),
            (format!("{secrets}?timeout=0s&timeoutSeconds=4"), Some(3)),
            (format!("{secrets}?timeoutSeconds={}", u64::MAX), Some(45)),
            (
                "/api/v1/secrets?fieldSelector=metadata.name%3Db".into(),
                Some(45),
            ),
            (format!("{secrets}?fieldSelector=metadata.name%3Db"), None),
            (format!("{secrets}?watch=1"), None),
            (format!("{secrets}/b"), None),
            ("/apis/coordination.k8s.io/v1/leases".into(), None),
        ] {
            let list = List::parse(&Method::GET, &target);
            assert_eq!(list.map(|it| it.max_wait.as_secs()), seconds, "{target}");
        }
    }

    #[test]
    fn a_list_takes_seats_by_its_size_or_its_time_and_all_after_a_refusal() {
        for (status, millis, bytes, seats) in [
            (Some(200), 30, 4 << 10, 1),
            (Some(200), 30, 256 << 10, 4),
            (Some(200), 30, 1 << 30, COSTLY),
            (Some(200), 9000, 100, COSTLY),
            (Some(429), 1, 0, OVERLOADED),
            (Some(504), 1, 0, OVERLOADED),
            (None, 2000, 0, OVERLOADED),
            (None, 5, 0, 1),
        ] {
            let status = status.map(|it| StatusCode::from_u16(it).unwrap());
            let found = seats_for(status, Duration::from_millis(millis), bytes);
            assert_eq!(found, seats, "{status:?} {millis} {bytes}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn small_and_first_lists_go_together_and_costly_ones_are_few() {
        let queue = Queue::default();
        // How many of these lists are seated at once, each by its user and its resource.
        let seated = async |lists: Vec<(u8, usize)>, estimate: Option<u32>| {
            let seat = async |(user, resource): (u8, usize)| {
                let (resource, max_wait) = (resource.to_string(), Duration::from_secs(1));
                let key = ([user; 32], queue.flows.hasher().hash_one(&resource));
                if let Some(seats) = estimate {
                    let since = Instant::now();
                    queue.estimates.0.insert(key, Estimate { seats, since });
                }
                let stream = crate::memory::Stream {
                    abort: None,
                    close_connection: Default::default(),
                };
                (queue
                    .seat(List { resource, max_wait }, &Share::new(key.0, stream))
                    .await)
                    .ok()
            };
            let all = futures::future::join_all(lists.into_iter().map(seat)).await;
            all.iter().flatten().count()
        };
        let of_many_resources = |user| Vec::from_iter((0..60).map(|it| (user, it)));
        assert_eq!(seated(of_many_resources(1), None).await, 60);
        assert_eq!(seated(of_many_resources(2), Some(COSTLY)).await, 4);
        assert_eq!(seated(vec![(3, 0); 40], None).await, 2);
        assert_eq!(seated(vec![(4, 0); 40], Some(1)).await, 32);
        assert_eq!(seated(vec![(5, 0); 40], Some(OVERLOADED)).await, 1);
        let floods = (10..20).flat_map(|user| [(user, 0); 40]).collect();
        assert_eq!(seated(floods, Some(COSTLY)).await, 8);
    }

    #[test]
    fn an_estimate_rises_at_once_and_falls_only_after_a_while() {
        let start = Instant::now();
        let at = |seconds, seats| Estimate {
            seats,
            since: start + Duration::from_secs(seconds),
        };
        assert_eq!(at(0, 1).then(at(1, COSTLY)).seats, COSTLY);
        assert_eq!(at(0, COSTLY).then(at(9, 1)).seats, COSTLY);
        assert_eq!(at(0, COSTLY).then(at(9, 1)).then(at(11, 1)).seats, 1);
    }
}
