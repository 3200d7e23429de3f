//! Writers, readers and watchers that run through a test, and check every answer.
//!
//! Each writer takes numbered [`steps`], so any state or event
//! tells how far it had come. That makes it a register with one writer and rising values. Reads of
//! such a register are linearizable exactly if none returns less than a write or a read that had
//! finished before it began, and none returns more than has been sent.
//!
//! Writers go straight to the apiserver. With `cache.maxStaleness` they go through the proxy, and the
//! same rule is then read-your-writes and monotonic reads.

mod actors;
mod steps;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::{Api, JSON, Namespace, Object, PROTOBUF, eventually, items, same};
use actors::Actor;
use steps::{Steps, WRITERS};

const WATCHERS: [&str; 2] = [JSON, PROTOBUF];

/// What has happened so far.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// Lists and initial states that were checked.
    pub lists: usize,
    /// Those of them that the cache served.
    pub list_hits: usize,
    /// Gets and lists that the cache served within `cache.maxStaleness`.
    pub bounded: usize,
    /// Gets that were checked.
    pub gets: usize,
    /// Those of them that the cache served.
    pub get_hits: usize,
    /// Events that were checked.
    pub events: usize,
    /// Watches that ended, or were cut, without a 410.
    pub resumes: usize,
    /// Those of them that were cut.
    pub cuts: usize,
    /// Watches that got 410.
    pub relists: usize,
    /// Answers that broke the rules.
    pub violations: Vec<String>,
}

#[derive(Default)]
struct Ledger {
    tally: Tally,
    /// The last step that was sent.
    sent: Steps,
    /// The last step that a finished write or read has shown.
    known: Steps,
    watched: [Steps; WATCHERS.len()],
    /// The creates through the proxy that succeeded.
    tickets: BTreeSet<usize>,
}

/// Running traffic on ConfigMaps in a namespace of its own.
pub struct Traffic {
    actor: Actor,
    tasks: JoinSet<()>,
}

impl Traffic {
    /// Starts once the cache holds ConfigMaps. Reads must be fresh.
    pub async fn start(direct: &Api, proxied: &Api) -> Self {
        Self::start_with(direct, direct, proxied, "").await
    }

    /// The same with writers that go through the proxy.
    pub async fn writing_through(direct: &Api, proxied: &Api) -> Self {
        Self::start_with(direct, proxied, proxied, "").await
    }

    /// The same with any writer, and reads that name this resourceVersion.
    pub async fn start_with(
        direct: &Api,
        writer: &Api,
        proxied: &Api,
        version: &'static str,
    ) -> Self {
        let name = super::named(&super::unique("traffic"));
        let ns = Namespace::named(direct.create("/api/v1/namespaces", name).await.name());
        for writer in 0..WRITERS {
            direct.create(ns.config_maps(), steps::first(writer)).await;
        }
        for encoding in WATCHERS {
            let list = super::Request::get(ns.config_maps())
                .at("0")
                .accept(encoding);
            eventually("the first objects", async || {
                same(items(&proxied.warm(&list).await).len(), WRITERS)
            })
            .await;
        }
        let ledger = Ledger {
            sent: [steps::FIRST; WRITERS],
            known: [steps::FIRST; WRITERS],
            ..Ledger::default()
        };
        let actor = Actor {
            direct: direct.client.clone(),
            writer: writer.client.clone(),
            proxied: proxied.client.clone(),
            ns,
            version,
            ledger: Arc::new(Mutex::new(ledger)),
        };
        let mut tasks = JoinSet::new();
        for writer in 0..WRITERS {
            tasks.spawn(actor.clone().write(writer));
        }
        for (watcher, encoding) in WATCHERS.into_iter().enumerate() {
            tasks.spawn(actor.clone().watch(watcher, encoding));
        }
        // Concurrent readers and a lone one take different paths through the proof from the API.
        for (encoding, at_once) in [(JSON, 4), (JSON, 4), (PROTOBUF, 1)] {
            tasks.spawn(actor.clone().list(encoding, at_once));
        }
        tasks.spawn(actor.clone().get());
        tasks.spawn(actor.clone().watch_list());
        tasks.spawn(actor.clone().create_tickets());
        Self { actor, tasks }
    }

    /// What has happened so far.
    pub fn tally(&self) -> Tally {
        self.actor.ledger.lock().tally.clone()
    }

    /// Waits until `count` has risen by `more`. Any violation fails the test.
    pub async fn until(&self, what: &str, more: usize, count: fn(&Tally) -> usize) {
        let goal = count(&self.tally()) + more;
        self.wait(what, |ledger| count(&ledger.tally) >= goal).await;
    }

    /// Waits until new steps are written and reach every watcher, the cache serves fresh lists, and
    /// a write gets through the proxy.
    pub async fn flows(&self) {
        let (sent, tickets) = {
            let ledger = self.actor.ledger.lock();
            (ledger.sent, ledger.tickets.len())
        };
        let has_passed = |steps: &Steps| steps.iter().zip(sent).all(|(now, then)| *now > then + 3);
        (self.wait("events", |it| it.watched.iter().all(has_passed))).await;
        (self.wait("a write", |it| it.tickets.len() > tickets)).await;
        self.until("hits", 20, |it| it.list_hits).await;
    }

    async fn wait(&self, what: &str, is_done: impl Fn(&Ledger) -> bool) {
        eventually(what, async || {
            let ledger = self.actor.ledger.lock();
            assert_eq!(ledger.tally.violations, [""; 0]);
            is_done(&ledger).then_some(()).ok_or(ledger.tally.clone())
        })
        .await;
    }

    /// Stops, and asserts that no rule was broken and that no write was made twice.
    pub async fn finish(mut self) -> Tally {
        self.flows().await;
        self.tasks.abort_all();
        while let Some(ended) = self.tasks.join_next().await {
            assert!(ended.is_err_and(|error| error.is_cancelled()));
        }
        let stored = self.actor.direct.send(self.actor.tickets()).await.unwrap();
        let mut copies = HashMap::<usize, usize>::new();
        for object in items(&stored) {
            let ticket = object.label("ticket").unwrap().parse().unwrap();
            *copies.entry(ticket).or_default() += 1;
        }
        copies.retain(|ticket, copies| {
            self.actor.ledger.lock().tickets.remove(ticket);
            *copies > 1
        });
        assert_eq!(copies, HashMap::new(), "writes that were made twice");
        let ledger = self.actor.ledger.lock();
        assert_eq!(ledger.tickets, BTreeSet::new(), "writes that were lost");
        assert_eq!(ledger.tally.violations, [""; 0]);
        eprintln!("{:?}", ledger.tally);
        ledger.tally.clone()
    }
}
