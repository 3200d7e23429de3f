//! Following the hidden objects of each resource that has a rule.
//!
//! That takes no store: the apiserver sends only the metadata of objects with the label. What is
//! known here may lag, since it only says which objects to look at.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashSet;
use jiff::Timestamp;
use kubeveil_cache::wire::{EventType, Malformed};
use kubeveil_filters::Rules;
use kubeveil_filters::initializers::PendingObject;
use serde_json::Value;
use tokio::time::{Instant, MissedTickBehavior};

use super::{ObjectRef, hidden_only, list_hidden, settle, watchable};
use crate::backoff::Backoff;
use crate::error::Result;
use crate::proxy::Proxy;
use crate::read::Events;
use crate::request::Resource;
use crate::stores;
use crate::upstream::{Credentials, UpstreamRequest};

/// How often to look for resources that were not served before.
const DISCOVERY: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_millis(250);
/// Each watch ends in a new list, which also bounds the harm of a connection that fell silent.
const WATCH: Duration = Duration::from_secs(300);
const RETRY: Duration = Duration::from_secs(5);
const AT_ONCE: usize = 16;

/// The names of the resources that are being followed.
#[derive(Default)]
pub struct Followed(DashSet<String>);

/// Runs for ever.
pub async fn keep_up(proxy: Arc<Proxy>) {
    let mut backoff = Backoff::up_to(DISCOVERY);
    loop {
        let rules = proxy.rules();
        let is_complete = follow_all(&proxy, &rules).await;
        tokio::select! {
            () = backoff.pause(), if !is_complete => {}
            () = tokio::time::sleep(DISCOVERY) => {}
            _ = proxy.rules_when(|now| !std::ptr::eq(now, &*rules)) => backoff.reset(),
        }
    }
}

/// Returns whether every resource with a rule was found.
async fn follow_all(proxy: &Arc<Proxy>, rules: &Rules) -> bool {
    let mut is_complete = true;
    for name in rules.initialized_resources() {
        let found = match name {
            "*" => (watchable(&proxy.upstream).await)
                .map(|(found, _)| found.into_iter().map(|it| it.resource).collect()),
            _ if proxy.followed.0.contains(name) => continue,
            _ => (stores::preferred(&proxy.upstream, name).await).map(|it| vec![it]),
        };
        match found {
            Ok(found) => (found.iter())
                .filter(|it| rules.of(it.name()).has_initializers())
                .for_each(|it| follow(proxy, it)),
            Err(error) => {
                is_complete = false;
                tracing::warn!(
                    "cannot find {name}, which has an initializer: {}",
                    error.status()
                );
            }
        }
    }
    is_complete
}

/// Makes sure that `resource` is followed.
pub fn follow(proxy: &Arc<Proxy>, resource: &Resource) {
    if proxy.followed.0.insert(resource.name().to_owned()) {
        let follower = Follower {
            proxy: proxy.clone(),
            resource: resource.clone(),
            hidden: HashMap::new(),
        };
        tokio::spawn(follower.run());
    }
}

struct Hidden {
    waiting: PendingObject,
    next_try: Instant,
}

/// A namespace and a name.
type Key = (String, String);

struct Follower {
    proxy: Arc<Proxy>,
    resource: Resource,
    hidden: HashMap<Key, Hidden>,
}

fn entry(
    resource: &Resource,
    object: &Value,
    waiting: Option<PendingObject>,
) -> (Key, Option<Hidden>) {
    let place = ObjectRef::of(resource, object);
    let next_try = Instant::now();
    (
        (place.namespace.to_owned(), place.name.to_owned()),
        waiting.map(|waiting| Hidden { waiting, next_try }),
    )
}

impl Follower {
    /// When a rule is removed, the objects that still wait are seen through to their end.
    fn is_needed(&self) -> bool {
        !self.hidden.is_empty()
            || self
                .proxy
                .rules()
                .of(self.resource.name())
                .has_initializers()
    }

    async fn run(mut self) {
        let mut backoff = Backoff::up_to(DISCOVERY);
        while self.is_needed() {
            let started = Instant::now();
            match self.list_and_watch().await.map_err(|error| error.status()) {
                // It is no longer served, in this version at least.
                Err(status) if matches!(status.code, 404 | 405) => break,
                Err(status) => {
                    self.proxy
                        .metrics
                        .count_filter("initializers", "upkeep-failed");
                    tracing::warn!("cannot follow pending {}: {status}", self.resource.name());
                }
                Ok(()) => {}
            }
            if started.elapsed() > DISCOVERY {
                backoff.reset();
            }
            backoff.pause().await;
        }
        (self.proxy.metrics.initializers).set_pending(self.resource.name(), None);
        self.proxy.followed.0.remove(self.resource.name());
    }

    async fn list_and_watch(&mut self) -> Result<()> {
        let proxy = self.proxy.clone();
        let mut hidden = HashMap::new();
        let version = list_hidden(
            &proxy.upstream,
            &self.resource,
            "",
            false,
            |object, waiting| {
                let (key, value) = entry(&self.resource, object, Some(waiting));
                hidden.extend(value.map(|value| (key, value)));
            },
        )
        .await?;
        self.hidden = hidden;

        let query = (hidden_only()
            .with("watch", "true")
            .with("resourceVersion", &version))
        .with("timeoutSeconds", &WATCH.as_secs().to_string());
        let ask = UpstreamRequest::get(query.on(&self.resource.path("", ""))).accept(
            "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json",
        );
        let mut events = Events::of(proxy.upstream.open(Credentials::OWN, ask).await?).await?;
        let end = Instant::now() + WATCH + RETRY;
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while self.is_needed() && Instant::now() < end {
            (proxy.metrics.initializers).set_pending(self.resource.name(), Some(self.hidden.len()));
            tokio::select! {
                _ = ticks.tick() => if self.settle_some().await {
                    ticks.reset_immediately();
                },
                event = events.next() => match event? {
                    Some(frame) if frame.kind != EventType::Error => self.note(frame.kind, &frame.object)?,
                    _ => break,
                },
            }
        }
        Ok(())
    }

    fn note(&mut self, kind: EventType, object: &[u8]) -> Result<()> {
        let object: Value = serde_json::from_slice(object).map_err(|_| Malformed("JSON"))?;
        let waiting = PendingObject::of(&object).filter(|_| kind != EventType::Deleted);
        match entry(&self.resource, &object, waiting) {
            (key, Some(hidden)) => self.hidden.insert(key, hidden),
            (key, None) => self.hidden.remove(&key),
        };
        Ok(())
    }

    /// Settles some of the objects that are due, and returns whether there may be more.
    async fn settle_some(&mut self) -> bool {
        let (rules, now, instant) = (self.proxy.rules(), Timestamp::now(), Instant::now());
        let resource = &self.resource;
        let mut work = Vec::new();
        for ((namespace, name), hidden) in &mut self.hidden {
            if work.len() < AT_ONCE
                && hidden.next_try <= instant
                && (hidden
                    .waiting
                    .next_action(rules.config(), resource.name(), now))
                .is_some()
            {
                hidden.next_try = instant + RETRY;
                let place = ObjectRef {
                    resource,
                    namespace,
                    name,
                };
                work.push(settle(&self.proxy, place));
            }
        }
        futures::future::join_all(work).await.len() == AT_ONCE
    }
}
