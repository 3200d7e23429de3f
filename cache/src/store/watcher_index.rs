//! Finds the watchers that an event may concern, without asking each.
//!
//! Watchers are sharded by namespace, and within it by the values that one of their terms lists.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use itertools::Itertools;

use super::watcher::Subscriber;
use super::{Event, IndexKey};
use crate::Object;
use crate::object::MAX_WATCHED;
use crate::selector::{NAME_FIELD, Selector, Subject, Term};

type Bucket = BTreeMap<u64, Arc<Subscriber>>;

/// The watchers that route on one label or field.
#[derive(Debug)]
struct Route {
    on: IndexKey,
    by_value: HashMap<String, Bucket>,
}

impl Route {
    fn bucket(&self, object: &Object) -> Option<&Bucket> {
        (self.on.subject).with_value(object, &self.on.key, |value| self.by_value.get(value?))
    }
}

#[derive(Debug, Default)]
struct Routes {
    unrouted: Bucket,
    routes: Vec<Route>,
    /// How many terms of its watchers name each computed label.
    computed: HashMap<Arc<str>, usize>,
}

#[derive(Debug, Default)]
pub(super) struct WatcherIndex {
    /// By namespace; those who watch several are at ``.
    shards: HashMap<String, Routes>,
    pub everyone: Bucket,
}

fn shard_name(selector: &Selector) -> &str {
    match selector.namespaces.as_deref() {
        Some([only]) => only,
        _ => "",
    }
}

/// The term to route on, with its values. A name is the most selective there is.
fn routing(selector: &Selector) -> Option<(Subject, &Term, &[String])> {
    let listing = (selector.terms()).filter_map(|(subject, it)| Some((subject, it, it.allowed()?)));
    listing.min_by_key(|(subject, term, _)| {
        !(matches!(subject, Subject::Field) && term.key == NAME_FIELD)
    })
}

impl WatcherIndex {
    pub fn has_room_for(&self, selector: &Selector) -> bool {
        let known = self.shards.get(shard_name(selector)).into_iter();
        let wanted = selector.computed.iter().map(|(label, _)| label.key());
        known
            .flat_map(|shard| shard.computed.keys())
            .chain(wanted)
            .unique()
            .count()
            <= MAX_WATCHED
    }

    pub fn add(&mut self, subscriber: &Arc<Subscriber>) {
        let join = |bucket: &mut Bucket| drop(bucket.insert(subscriber.id, subscriber.clone()));
        join(&mut self.everyone);
        let name = shard_name(&subscriber.selector).to_owned();
        let shard = self.shards.entry(name).or_default();
        for (label, _) in &subscriber.selector.computed {
            *shard.computed.entry(label.key().clone()).or_default() += 1;
        }
        let Some((subject, term, values)) = routing(&subscriber.selector) else {
            return join(&mut shard.unrouted);
        };
        let known = shard
            .routes
            .iter()
            .position(|route| route.on.is_of(&subject, term));
        let position = known.unwrap_or_else(|| {
            let (on, by_value) = (IndexKey::of(&subject, term), HashMap::new());
            shard.routes.push(Route { on, by_value });
            shard.routes.len() - 1
        });
        let by_value = &mut shard.routes[position].by_value;
        for value in values {
            join(by_value.entry(value.clone()).or_default());
        }
    }

    pub fn remove(&mut self, subscriber: &Subscriber) {
        if self.everyone.remove(&subscriber.id).is_none() {
            return;
        }
        let name = shard_name(&subscriber.selector);
        let Some(shard) = self.shards.get_mut(name) else {
            return;
        };
        for (label, _) in &subscriber.selector.computed {
            (shard.computed.entry(label.key().clone())).and_modify(|terms| *terms -= 1);
        }
        shard.computed.retain(|_, terms| *terms > 0);
        shard.unrouted.remove(&subscriber.id);
        if let Some((subject, term, values)) = routing(&subscriber.selector)
            && let Some(route) = shard.routes.iter_mut().find(|r| r.on.is_of(&subject, term))
        {
            for value in values {
                if let Some(bucket) = route.by_value.get_mut(value) {
                    bucket.remove(&subscriber.id);
                    if bucket.is_empty() {
                        route.by_value.remove(value);
                    }
                }
            }
            shard.routes.retain(|route| !route.by_value.is_empty());
        }
        if shard.unrouted.is_empty() && shard.routes.is_empty() {
            self.shards.remove(name);
        }
    }

    /// Shows `visit` at least the watchers that `event` concerns, some perhaps twice.
    pub fn for_each_concerned(&self, event: &Event, mut visit: impl FnMut(&Arc<Subscriber>)) {
        let namespace = event.sides().next().map_or("", |object| object.namespace());
        let own = (!namespace.is_empty()).then_some(namespace);
        for shard in own.iter().chain(&[""]).filter_map(|n| self.shards.get(*n)) {
            let mut visit_all = |bucket: &Bucket| bucket.values().for_each(&mut visit);
            visit_all(&shard.unrouted);
            for route in &shard.routes {
                let buckets = event.sides().filter_map(|object| route.bucket(object));
                (buckets.dedup_by(|a, b| std::ptr::eq(*a, *b))).for_each(&mut visit_all);
            }
        }
    }
}
