//! A model apiserver, which answers a machine's requests in simulated time and has faults.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kubeveil_cache::wire::Encoding;
use kubeveil_cache::{Change, Digest, Watermark};
use kubeveil_filters::Status;

use super::cluster::{Cluster, description, object, objects_of};
use crate::freshness::Revision;
use crate::resource::Description;
use crate::resource::describe::FillError;
use crate::resource::machine::{End, FeedInput, Input, Loss, Request, Slot, index};
use crate::resource::view::Method;
use crate::upstream::{EndOfPage, Form, UpstreamError};

/// After so long, a request that gets no answer fails, and so do the pings of a dead connection.
pub const TIMEOUT: Duration = Duration::from_secs(15);
const PAGE: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Up,
    Down,
    /// Its watches stay open and silent, and consistent reads hang. Another apiserver takes writes.
    WithoutEtcd,
    /// Lists work, and each watch gets 200 and then an ERROR event.
    FailingWatches,
    /// Lists work, and watches deliver nothing.
    Stalled,
}

struct Watch {
    description: Arc<Description>,
    position: u64,
    bookmark_at: Option<Instant>,
    ends_at: Instant,
}

enum Exchange {
    /// On its way to the apiserver.
    Sent(Instant, Request),
    /// The inputs that are on their way back, the last first.
    Answered(Vec<(Instant, Input)>),
    Watching(Watch),
}

pub struct Apiserver {
    pub cluster: Cluster,
    pub condition: Condition,
    /// How late its watches deliver.
    pub lag: Duration,
    /// How long each page of a list takes.
    pub page_time: Duration,
    pub sends_bookmarks: bool,
    /// It has no changes, and no lists, from before this version.
    pub oldest: u64,
    /// Where the proxy's watch of etcd began.
    pub etcd_start: u64,
    /// For each feed whose connection is open and dead, when its pings fail.
    dead_until: [Option<Instant>; 2],
    exchanges: BTreeMap<Slot, Exchange>,
    pub requests: usize,
    pub lists: usize,
}

fn latency() -> Duration {
    Duration::from_millis(fastrand::u64(1..20))
}

fn failure(slot: Slot, request: &Request) -> Option<Input> {
    let unreachable = FillError::Failed(UpstreamError::TIMEOUT);
    Some(match (slot, request) {
        (Slot::List(it), _) => Input::Feed(it, FeedInput::ListFailed(unreachable)),
        (Slot::Watch(it), _) => Input::Feed(it, FeedInput::Ended(End::Failed(Duration::ZERO))),
        (Slot::Check(it), _) => Input::Feed(it, FeedInput::Checked),
        (Slot::Definition(_), _) => return None,
        (_, Request::Etcd) => Input::Revision(None),
        (Slot::Question, _) => Input::Listed(Method::Probe, None),
        (Slot::Comparison, _) => Input::Listed(Method::Comparison, None),
    })
}

impl Apiserver {
    pub fn new(now: Instant) -> Self {
        Self {
            cluster: Cluster::new(now),
            condition: Condition::Up,
            lag: Duration::ZERO,
            page_time: Duration::ZERO,
            sends_bookmarks: true,
            oldest: 0,
            etcd_start: 1,
            dead_until: [None; 2],
            exchanges: BTreeMap::new(),
            requests: 0,
            lists: 0,
        }
    }

    pub fn send(&mut self, slot: Slot, request: Request, now: Instant) {
        match (slot, &request) {
            (Slot::Definition(_), _) => return,
            (_, Request::Etcd) => {}
            (Slot::List(_), Request::List(..)) | (Slot::Comparison, _) => {
                (self.requests, self.lists) = (self.requests + 1, self.lists + 1);
            }
            _ => self.requests += 1,
        }
        let mut exchange = Exchange::Sent(now + latency(), request);
        if let (Slot::Watch(encoding), Exchange::Sent(_, request)) = (slot, &exchange) {
            let dead_until = &mut self.dead_until[index(encoding)];
            let is_same = matches!(
                request,
                Request::Watch {
                    is_on_same_connection: true,
                    ..
                }
            );
            dead_until.take_if(|_| !is_same);
            if let Some(time) = *dead_until {
                exchange = Exchange::Answered(Vec::from_iter(
                    failure(slot, request).map(|it| (time.max(now), it)),
                ));
            }
        }
        self.exchanges.insert(slot, exchange);
    }

    pub fn cancel(&mut self, slot: Slot) {
        self.exchanges.remove(&slot);
    }

    /// Whether the feed has a watch that it cannot tell from one that works.
    pub fn seems_to_watch(&self, encoding: Encoding, now: Instant) -> bool {
        matches!(
            self.exchanges.get(&Slot::Watch(encoding)),
            Some(Exchange::Watching(_))
        ) || self.dead_until[index(encoding)] >= Some(now)
    }

    pub fn is_listing(&self, encoding: Encoding) -> bool {
        self.exchanges.contains_key(&Slot::List(encoding))
    }

    /// Ends the watch of a feed. With `None`, it stays open and dead until its pings fail.
    pub fn end_watch(&mut self, encoding: Encoding, end: Option<End>, now: Instant) {
        let Some(exchange) = self.exchanges.get_mut(&Slot::Watch(encoding)) else {
            return;
        };
        let dead_until = &mut self.dead_until[index(encoding)];
        if dead_until.is_none() {
            *dead_until = end.is_none().then_some(now + TIMEOUT);
            let ended = FeedInput::Ended(end.unwrap_or(End::Failed(Duration::ZERO)));
            let time = dead_until.unwrap_or(now);
            *exchange = Exchange::Answered(vec![(time, Input::Feed(encoding, ended))]);
        }
    }

    /// When it next has something to do, and for which request.
    pub fn next(&self) -> Option<(Instant, Slot)> {
        let due = |exchange: &Exchange| match exchange {
            Exchange::Sent(time, _) => Some(*time),
            Exchange::Answered(inputs) => Some(inputs.last()?.0),
            Exchange::Watching(watch) if self.condition == Condition::Up => {
                let next = self.cluster.after(watch.position).first();
                let times = next.map(|it| it.at + self.lag).into_iter();
                times.chain(watch.bookmark_at).chain([watch.ends_at]).min()
            }
            Exchange::Watching(watch) => Some(watch.ends_at),
        };
        let times = self.exchanges.iter();
        times.filter_map(|(slot, it)| Some((due(it)?, *slot))).min()
    }

    /// Does what is due for `slot`, and returns the input that has reached the machine, if any.
    pub fn advance(&mut self, slot: Slot, now: Instant) -> Option<Input> {
        let (input, rest) = match (self.exchanges.remove(&slot)?, slot) {
            (Exchange::Sent(_, request), _) => self.answer(slot, request, now),
            (Exchange::Answered(mut inputs), _) => {
                let input = inputs.pop().map(|it| it.1);
                (
                    input,
                    (!inputs.is_empty()).then_some(Exchange::Answered(inputs)),
                )
            }
            (Exchange::Watching(mut watch), Slot::Watch(encoding)) => {
                let input = self.deliver(&mut watch, now);
                let goes_on = !matches!(input, Some(FeedInput::Ended(_)));
                let input = input.map(|it| Input::Feed(encoding, it));
                (input, goes_on.then_some(Exchange::Watching(watch)))
            }
            (Exchange::Watching(_), _) => unreachable!(),
        };
        self.exchanges.extend(rest.map(|it| (slot, it)));
        input
    }

    fn deliver(&self, watch: &mut Watch, now: Instant) -> Option<FeedInput> {
        if now >= watch.ends_at {
            return Some(FeedInput::Ended(End::Clean));
        }
        let (due, later) = {
            let writes = self.cluster.after(watch.position);
            writes.split_at(writes.partition_point(|it| it.at + self.lag <= now))
        };
        let mut changes = Vec::new();
        for write in due {
            let object = object(
                &watch.description,
                write.name,
                (write.version, write.serial),
            );
            watch.position = write.version;
            changes.push(match write.is_deletion {
                true => Change::Delete(object.into()),
                false => Change::Put(watch.description.compressor.compress(object)),
            });
        }
        let reached = later
            .first()
            .map_or(self.cluster.revision, |it| it.version - 1);
        if watch.bookmark_at.take_if(|it| *it <= now).is_some() && reached > watch.position {
            watch.position = reached;
            changes.push(Change::Progress(reached));
        }
        (!changes.is_empty()).then_some(FeedInput::Events(changes))
    }

    fn answer(
        &self,
        slot: Slot,
        request: Request,
        now: Instant,
    ) -> (Option<Input>, Option<Exchange>) {
        let after = |time, input: Option<Input>| {
            let inputs = Vec::from_iter(input.map(|it| (now + time, it)));
            (None, Some(Exchange::Answered(inputs)))
        };
        let (cluster, is_consistent) = (
            &self.cluster,
            !matches!(
                request,
                Request::Watch { .. } | Request::Etcd | Request::Describe(..)
            ),
        );
        match self.condition {
            Condition::Down => return after(latency(), failure(slot, &request)),
            Condition::WithoutEtcd if is_consistent => {
                return after(TIMEOUT, failure(slot, &request));
            }
            _ => {}
        }
        let (version, mut time) = (cluster.revision, latency());
        let input = match request {
            Request::Describe(encoding, form) => {
                Input::Feed(encoding, FeedInput::Described(description(encoding, form)))
            }
            Request::List(description, exact) => {
                return (None, Some(self.list(&description, exact, now)));
            }
            Request::Watch {
                description,
                after,
                length,
                ..
            } => return self.watch(description, after, length, now),
            Request::Check(description, sample) => {
                let held = sample.iter().flat_map(|it| objects_of(it));
                let differs = held.into_iter().any(|(name, held)| {
                    (cluster.objects.get(&name)).is_some_and(|it| it.0 == held.0 && *it != held)
                });
                let input = match differs {
                    true => FeedInput::Lose(Loss::Diverged),
                    false => FeedInput::Checked,
                };
                Input::Feed(description.key.encoding, input)
            }
            Request::AwaitRedefinition(_) => unreachable!(),
            Request::Probe(_) => {
                let digest = None;
                Input::Listed(Method::Probe, Some(Watermark { version, digest }))
            }
            Request::Compare => {
                let (description, mut digest) = (
                    description(Encoding::Json, Form::Metadata),
                    Digest::default(),
                );
                for (name, it) in &cluster.objects {
                    digest.toggle(&object(&description, *name, *it));
                }
                time += self.page_time;
                let digest = Some(digest);
                Input::Listed(Method::Comparison, Some(Watermark { version, digest }))
            }
            Request::Etcd => {
                let changed = cluster.after(self.etcd_start).last();
                Input::Revision(Some(Revision {
                    current: version,
                    seen: version,
                    unchanged_since: changed.map_or(self.etcd_start, |it| it.version),
                    has_changed: changed.is_some(),
                }))
            }
        };
        after(time, Some(input))
    }

    fn list(&self, description: &Description, exact: Option<u64>, now: Instant) -> Exchange {
        let input = |it| Input::Feed(description.key.encoding, it);
        let (version, mut time) = (exact.unwrap_or(self.cluster.revision), now + latency());
        // etcd remembers longer than the apiserver's watches do.
        if version < self.oldest / 2 || version > self.cluster.revision {
            let error = UpstreamError::Watch(Status::expired("too old")).into();
            return Exchange::Answered(vec![(time, input(FeedInput::ListFailed(error)))]);
        }
        let (objects, mut inputs) = (Vec::from_iter(self.cluster.at(version)), Vec::new());
        for start in (0..objects.len().max(1)).step_by(PAGE) {
            let page = objects.iter().skip(start).take(PAGE);
            let items = page.map(|(name, it)| object(description, *name, *it));
            let remaining = objects.len().saturating_sub(start + PAGE);
            let end = EndOfPage {
                version,
                remaining,
                is_last: remaining == 0,
            };
            inputs.push((time, input(FeedInput::Items(items.collect()))));
            inputs.push((time, input(FeedInput::EndOfPage(end))));
            time += latency() + self.page_time;
        }
        inputs.reverse();
        Exchange::Answered(inputs)
    }

    fn watch(
        &self,
        description: Arc<Description>,
        position: u64,
        length: Duration,
        now: Instant,
    ) -> (Option<Input>, Option<Exchange>) {
        let encoding = description.key.encoding;
        let refused = |end| {
            let input = Input::Feed(encoding, FeedInput::Ended(end));
            Exchange::Answered(vec![(now + latency(), input)])
        };
        let tick = Duration::from_millis(fastrand::u64(..1250));
        let bookmark_at =
            now + (length - Duration::from_secs(2)).min(Duration::from_secs(60)) + tick;
        let exchange = match self.condition {
            Condition::FailingWatches => refused(End::Failed(Duration::ZERO)),
            _ if position < self.oldest => refused(End::Expired(Some(self.oldest))),
            _ => Exchange::Watching(Watch {
                description,
                position,
                bookmark_at: self.sends_bookmarks.then_some(bookmark_at),
                ends_at: now + length,
            }),
        };
        (
            Some(Input::Feed(encoding, FeedInput::Opened)),
            Some(exchange),
        )
    }
}
