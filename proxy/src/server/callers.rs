//! Who sends which requests, and what they cost.
//!
//! Naming a caller can take a review. So that counting adds nothing to the apiserver's load, the
//! credential is kept, and the review is made only when a report would show that caller.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use http::header::USER_AGENT;
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::auth::{Authorizer, Caller, Fingerprint};
use crate::base::cache_status::{Bypass, Source};
use crate::base::request::Verb;

/// At this many, the cheaper half is forgotten.
const MAX_ROWS: usize = 8192;
const MAX_AGENT_LENGTH: usize = 64;
const ROOM_FOR_CREDENTIALS: usize = 2 << 20;
const FORGET_AFTER: Duration = Duration::from_secs(3600);
const NAMED_PER_REPORT: usize = 100;
const NAMING_TIME: Duration = Duration::from_secs(3);

/// The forwarded reads of one caller, for `kubeveil status`.
#[derive(Serialize, Deserialize)]
pub struct CallerReads {
    /// `None` if the apiserver did not say.
    pub user: Option<String>,
    /// The first word of `User-Agent`.
    pub agent: String,
    /// Where its last read came from.
    pub address: Option<IpAddr>,
    pub resource: String,
    pub reason: String,
    pub reads: u64,
}

/// All requests of one kind, for `kubeveil top`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CallerLoad {
    pub user: Option<String>,
    pub agent: String,
    pub verb: String,
    pub resource: String,
    pub hits: u64,
    pub forwarded: u64,
    /// Of the replies, as they were sent.
    pub bytes: u64,
    /// Until the apiserver's replies began, those to reviews included.
    pub upstream_seconds: f64,
    /// The forwarded reads, by their reason.
    pub reasons: BTreeMap<String, u64>,
}

impl CallerLoad {
    pub fn key(&self) -> (Option<String>, [String; 3]) {
        (
            self.user.clone(),
            [&self.agent, &self.verb, &self.resource].map(String::clone),
        )
    }

    /// Adds up the rows of one user, who may have many tokens. The costliest come first.
    pub fn merge(rows: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut merged = BTreeMap::new();
        for row in rows {
            let Some(sum): Option<&mut Self> = merged.get_mut(&row.key()) else {
                merged.insert(row.key(), row);
                continue;
            };
            sum.hits += row.hits;
            sum.forwarded += row.forwarded;
            sum.bytes += row.bytes;
            sum.upstream_seconds += row.upstream_seconds;
            for (reason, reads) in row.reasons {
                *sum.reasons.entry(reason).or_default() += reads;
            }
        }
        let mut rows: Vec<_> = merged.into_values().collect();
        rows.sort_by(|a, b| {
            b.upstream_seconds
                .total_cmp(&a.upstream_seconds)
                .then((b.forwarded, b.bytes).cmp(&(a.forwarded, a.bytes)))
        });
        rows
    }
}

/// How one request was answered.
pub struct Answer {
    /// `None` if it is not for a resource.
    pub verb: Option<Verb>,
    pub resource: &'static str,
    /// `None` unless it is a read.
    pub source: Option<Source>,
    pub status: StatusCode,
    pub address: IpAddr,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    identity: Fingerprint,
    agent: u64,
    verb: &'static str,
    resource: &'static str,
}

#[derive(Default)]
struct Name {
    user: OnceLock<String>,
    /// What it takes to ask for the name.
    credential: Mutex<Option<(Caller, OwnedSemaphorePermit)>>,
}

pub struct Row {
    name: Arc<Name>,
    agent: String,
    bytes: AtomicU64,
    counts: Mutex<Counts>,
}

#[derive(Clone, Default)]
struct Counts {
    hits: u64,
    forwarded: u64,
    upstream: Duration,
    reasons: HashMap<Bypass, u64>,
    last: Option<(Instant, IpAddr)>,
}

impl Row {
    pub fn add_bytes(&self, bytes: usize) {
        self.bytes.fetch_add(bytes as u64, Relaxed);
    }

    fn cost(&self) -> (Duration, u64) {
        let counts = self.counts.lock();
        (counts.upstream, counts.hits)
    }
}

pub struct Callers {
    authorizer: Arc<Authorizer>,
    rows: DashMap<Key, Arc<Row>>,
    names: DashMap<Fingerprint, Weak<Name>>,
    room: Arc<Semaphore>,
}

impl Callers {
    pub fn new(authorizer: Arc<Authorizer>) -> Self {
        let (rows, names) = Default::default();
        Self {
            authorizer,
            rows,
            names,
            room: Semaphore::new(ROOM_FOR_CREDENTIALS).into(),
        }
    }

    /// Returns the row to which the bytes of the reply belong.
    pub fn count(&self, caller: &Caller, headers: &HeaderMap, answer: Answer) -> Option<Arc<Row>> {
        // Anyone can make up a token, and claim any name in it.
        let is_accepted =
            answer.status.as_u16() < 400 || matches!(answer.status.as_u16(), 403 | 404 | 409 | 422);
        if answer.status == StatusCode::UNAUTHORIZED || (caller.is_unverified && !is_accepted) {
            return None;
        }
        let agent = headers
            .get(USER_AGENT)
            .and_then(|it| it.to_str().ok()?.split(' ').next())
            .unwrap_or("");
        let agent = agent.get(..MAX_AGENT_LENGTH).unwrap_or(agent);
        let (verb, resource) = match (answer.verb, answer.source) {
            (Some(verb), _) => (verb.name(), answer.resource),
            (None, Some(_)) => ("get", "discovery"),
            (None, None) => ("other", "other"),
        };
        let key = Key {
            identity: caller.identity,
            agent: self.rows.hasher().hash_one(agent),
            verb,
            resource,
        };
        let known = self.rows.get(&key).map(|row| row.clone());
        let row = known.unwrap_or_else(|| self.add_row(key, caller, agent));
        if row.name.user.get().is_none() {
            self.keep_credential(&row.name, caller);
        }

        let waited =
            (caller.credentials.share.as_ref()).map_or(0, |it| it.upstream_time.load(Relaxed));
        let mut counts = row.counts.lock();
        counts.upstream += Duration::from_micros(waited);
        counts.last = Some((Instant::now(), answer.address));
        match answer.source {
            Some(Source::Hit | Source::Bounded) => counts.hits += 1,
            _ => counts.forwarded += 1,
        }
        if let Some(Source::Forwarded(reason)) = answer.source {
            *counts.reasons.entry(reason).or_default() += 1;
        }
        drop(counts);
        Some(row)
    }

    fn add_row(&self, key: Key, caller: &Caller, agent: &str) -> Arc<Row> {
        if self.rows.len() >= MAX_ROWS {
            for (key, _) in self.costliest().iter().skip(MAX_ROWS / 2) {
                self.rows.remove(key);
            }
            self.names.retain(|_, name| name.strong_count() > 0);
        }
        let mut shared = self.names.entry(caller.identity).or_default();
        let name = shared.upgrade().unwrap_or_else(|| {
            let user = caller
                .stated_name()
                .map(|it| format!("{it:.400}"))
                .map_or_else(OnceLock::new, OnceLock::from);
            Arc::new(Name {
                user,
                ..Name::default()
            })
        });
        *shared = Arc::downgrade(&name);
        drop(shared);
        let (bytes, counts) = Default::default();
        let row = Row {
            name,
            agent: agent.to_owned(),
            bytes,
            counts,
        };
        self.rows.entry(key).or_insert(row.into()).clone()
    }

    fn keep_credential(&self, name: &Name, caller: &Caller) {
        let mut kept = name.credential.lock();
        if kept.is_none() {
            let size: usize = caller
                .credentials
                .headers
                .iter()
                .map(|it| it.1.len() + 64)
                .sum();
            let room = self.room.clone().try_acquire_many_owned(size as u32);
            *kept = room.ok().map(|room| (caller.detached(), room));
        }
    }

    fn costliest(&self) -> Vec<(Key, Arc<Row>)> {
        let mut rows: Vec<_> = self.rows.iter().map(|it| (*it.key(), it.clone())).collect();
        rows.sort_by_cached_key(|(_, row)| Reverse(row.cost()));
        rows
    }

    /// Runs for ever.
    pub async fn forget_idle(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(60)).await;
            let is_recent = |row: &Row| {
                row.counts
                    .lock()
                    .last
                    .is_some_and(|it| it.0.elapsed() < FORGET_AFTER)
            };
            // An open watch holds its row.
            self.rows
                .retain(|_, row| Arc::strong_count(row) > 1 || is_recent(row));
            self.names.retain(|_, name| name.strong_count() > 0);
        }
    }

    /// Asks the apiserver who the costliest callers without a name are.
    pub async fn name_costliest(self: Arc<Self>, only_forwarded_reads: bool) {
        let mut rows = self.costliest();
        rows.retain(|(_, row)| !only_forwarded_reads || !row.counts.lock().reasons.is_empty());
        let unnamed = rows
            .iter()
            .filter_map(|(_, row)| Some((&row.name, row.name.credential.lock().take()?.0)));
        let ask = async |(name, caller): (&Arc<Name>, Caller)| {
            if let Some(user) = self.authorizer.user_name(&caller).await {
                name.user.get_or_init(|| user);
                name.credential.lock().take();
            }
        };
        let mut asked = Vec::new();
        for one in unnamed.take(NAMED_PER_REPORT) {
            asked.push(ask(one));
        }
        drop(tokio::time::timeout(NAMING_TIME, futures::future::join_all(asked)).await);
    }

    pub fn load(&self) -> Vec<CallerLoad> {
        CallerLoad::merge(self.rows.iter().map(|row| {
            let counts = row.counts.lock();
            CallerLoad {
                user: row.name.user.get().cloned(),
                agent: row.agent.clone(),
                verb: row.key().verb.to_owned(),
                resource: row.key().resource.to_owned(),
                hits: counts.hits,
                forwarded: counts.forwarded,
                bytes: row.bytes.load(Relaxed),
                upstream_seconds: counts.upstream.as_secs_f64(),
                reasons: counts
                    .reasons
                    .iter()
                    .map(|(reason, reads)| (reason.name().to_owned(), *reads))
                    .collect(),
            }
        }))
    }

    pub fn forwarded_reads(&self) -> Vec<CallerReads> {
        let mut merged = HashMap::new();
        for row in &self.rows {
            let counts = row.counts.lock();
            for (reason, reads) in &counts.reasons {
                let sum = merged
                    .entry((
                        Key {
                            verb: "",
                            ..*row.key()
                        },
                        *reason,
                    ))
                    .or_insert_with(|| CallerReads {
                        user: row.name.user.get().cloned(),
                        agent: row.agent.clone(),
                        address: counts.last.map(|it| it.1),
                        resource: row.key().resource.to_owned(),
                        reason: reason.name().to_owned(),
                        reads: 0,
                    });
                sum.reads += reads;
            }
        }
        merged.into_values().collect()
    }
}
