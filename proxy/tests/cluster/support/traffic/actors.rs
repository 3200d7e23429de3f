//! The tasks of [`super::Traffic`]. Each runs until it is aborted, through any failure.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kubeveil_local::Watch;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::Ledger;
use super::steps::{self, Steps};
use crate::support::wire::protobuf_event;
use crate::support::{BOUNDED, Client, Hit, JSON, Namespace, Object, Request, decode, items};

const PAUSE: Duration = Duration::from_millis(30);
/// A request through the proxy is given up after this long, as it may be in a black hole.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Actor {
    pub direct: Client,
    pub writer: Client,
    pub proxied: Client,
    pub ns: Namespace,
    pub version: &'static str,
    pub(super) ledger: Arc<Mutex<Ledger>>,
}

impl Ledger {
    /// A read that began when `known` was, and that fits the steps from `first` to `last`.
    fn check(&mut self, what: &str, writer: usize, known: usize, (first, last): (usize, usize)) {
        let sent = self.sent[writer];
        if last < known {
            (self.tally.violations).push(format!("stale: {what} shows step {last} after {known}"));
        } else if first > sent {
            (self.tally.violations).push(format!("wrong: {what} shows step {first} of {sent}"));
        }
        self.known[writer] = self.known[writer].max(first);
    }

    fn count_hit(&mut self, source: &str) -> usize {
        self.tally.bounded += usize::from(source == BOUNDED);
        usize::from(source == BOUNDED || Hit.check(source).is_ok())
    }

    fn check_state(&mut self, source: &str, known: Steps, objects: &[Value]) -> Result<Steps> {
        self.tally.lists += 1;
        self.tally.list_hits += self.count_hit(source);
        let Some(steps) = steps::of_state(objects) else {
            (self.tally.violations).push(format!("wrong: [{source}] shows {objects:?}"));
            anyhow::bail!("no state");
        };
        for (writer, step) in steps.into_iter().enumerate() {
            self.check(
                &format!("a list [{source}]"),
                writer,
                known[writer],
                (step, step),
            );
        }
        Ok(steps)
    }
}

async fn next_event(watch: &mut Watch) -> Result<Option<(String, Value)>> {
    if watch.header("content-type").contains("protobuf") {
        return Ok(watch.next_frame().await?.map(protobuf_event));
    }
    let split = |mut it: Value| (it["type"].as_str().unwrap().to_owned(), it["object"].take());
    Ok(watch.next().await?.map(split))
}

/// Failures are quick, and so would crowd out the rest if they were repeated as often.
async fn pause_after<T>(outcome: &Result<T>) {
    sleep(if outcome.is_ok() { PAUSE } else { PAUSE * 5 }).await;
}

impl Actor {
    pub async fn write(self, writer: usize) {
        for step in steps::FIRST + 1.. {
            self.ledger.lock().sent[writer] = step;
            let (request, if_repeated) = steps::request(&self.ns, writer, step);
            while !(self.writer.send(&request).await)
                .is_ok_and(|reply| reply.status.is_success() || reply.status == if_repeated)
            {
                sleep(PAUSE * 5).await;
            }
            self.ledger.lock().known[writer] = step;
            sleep(PAUSE).await;
        }
    }

    pub fn tickets(&self) -> String {
        self.ns.path("secrets")
    }

    /// Each create is sent once, and would make a second object if the proxy sent it again.
    pub async fn create_tickets(self) {
        for ticket in 0_usize.. {
            let object = json!({"metadata": {"generateName": "ticket-"}});
            let create = Request::post(
                self.tickets(),
                &object.labelled("ticket", ticket.to_string()),
            );
            let reply = timeout(TIMEOUT, self.proxied.send(create)).await;
            if reply.is_ok_and(|reply| reply.is_ok_and(|reply| reply.status == 201)) {
                self.ledger.lock().tickets.insert(ticket);
            }
            sleep(PAUSE * 3).await;
        }
    }

    fn collection(&self, encoding: &str) -> Request {
        Request::get(self.ns.config_maps()).accept(encoding)
    }

    /// Returns the steps that the list shows, and its version.
    async fn list_once(&self, encoding: &str) -> Result<(Steps, String)> {
        let known = self.ledger.lock().known;
        let list = self.collection(encoding).at(self.version);
        let reply = timeout(TIMEOUT, self.proxied.send(list)).await??;
        ensure!(reply.status == 200);
        let source = reply.header("cache-status");
        let steps = (self.ledger.lock()).check_state(source, known, &items(&reply))?;
        Ok((steps, decode(&reply).version().to_owned()))
    }

    pub async fn list(self, encoding: &str, at_once: usize) {
        loop {
            let lists = (0..at_once).map(|_| self.list_once(encoding));
            pause_after(&futures::future::try_join_all(lists).await).await;
        }
    }

    async fn get_once(&self) -> Result<()> {
        let known = self.ledger.lock().known[0];
        let number = known / 3;
        let path = format!("{}/{}", self.ns.config_maps(), steps::name(0, number));
        let reply = timeout(
            TIMEOUT,
            self.proxied.send(Request::get(path).at(self.version)),
        )
        .await??;
        ensure!(reply.status == 200 || reply.status == 404);
        let found = (reply.status == 200).then(|| decode(&reply));
        let (source, mut ledger) = (reply.header("cache-status"), self.ledger.lock());
        ledger.tally.gets += 1;
        ledger.tally.get_hits += ledger.count_hit(source);
        let steps = steps::of_get(number, found.as_ref());
        ledger.check(&format!("a get [{source}]"), 0, known, steps);
        Ok(())
    }

    pub async fn get(self) {
        loop {
            pause_after(&self.get_once().await).await;
        }
    }

    async fn watch_list_once(&self) -> Result<()> {
        let known = self.ledger.lock().known;
        let request = self.collection(JSON).at(self.version).watch_list();
        let mut watch = self.proxied.watch(request).await?;
        ensure!(watch.status == 200, "this apiserver has no WatchList");
        let mut objects = Vec::new();
        loop {
            let (kind, object) = next_event(&mut watch).await?.context("it ended")?;
            match &*kind {
                "ADDED" => objects.push(object),
                _ if object.annotation("k8s.io/initial-events-end").is_some() => break,
                _ => anyhow::bail!("it failed"),
            }
        }
        objects.sort_by(|a, b| a.name().cmp(b.name()));
        let source = watch.header("cache-status");
        self.ledger
            .lock()
            .check_state(source, known, &objects)
            .map(drop)
    }

    pub async fn watch_list(self) {
        loop {
            let _ = timeout(TIMEOUT, self.watch_list_once()).await;
            sleep(PAUSE * 5).await;
        }
    }

    /// As an informer does: list, watch, resume when the watch ends, and list again after a 410.
    pub async fn watch(self, watcher: usize, encoding: &str) {
        loop {
            let listed = self.list_once(encoding).await;
            pause_after(&listed).await;
            let Ok((steps, mut version)) = listed else {
                continue;
            };
            self.ledger.lock().watched[watcher] = steps;
            while !self.follow(watcher, encoding, &mut version).await {
                sleep(PAUSE * 5).await;
            }
            self.ledger.lock().tally.relists += 1;
        }
    }

    /// Follows one watch, and returns whether it ended with 410.
    async fn follow(&self, watcher: usize, encoding: &str, version: &mut String) -> bool {
        let request = self.collection(encoding).at(&*version).watching();
        let opened = self
            .proxied
            .watch(request.query("allowWatchBookmarks", "true"));
        let mut watch = match timeout(TIMEOUT, opened).await {
            Ok(Ok(watch)) if watch.status == 200 => watch,
            refused => return matches!(refused, Ok(Ok(watch)) if watch.status == 410),
        };
        loop {
            let event = next_event(&mut watch).await;
            let ledger = &mut *self.ledger.lock();
            let (kind, object) = match event {
                Ok(Some((kind, object))) if kind != "ERROR" => (kind, object),
                Ok(Some((_, status))) if status["code"] == 410 => return true,
                ended => {
                    ledger.tally.resumes += 1;
                    ledger.tally.cuts += usize::from(!matches!(ended, Ok(None)));
                    return false;
                }
            };
            *version = object.version().to_owned();
            if kind != "BOOKMARK" {
                let (writer, step) = steps::of_event(&kind, &object);
                let last = std::mem::replace(&mut ledger.watched[watcher][writer], step);
                ledger.tally.events += 1;
                ledger.known[writer] = step.max(ledger.known[writer]);
                if step != last + 1 {
                    (ledger.tally.violations)
                        .push(format!("a watch went from step {last} to {step}"));
                }
            }
        }
    }
}
