//! Comparing a store, or a part of it, with a consistent list of metadata.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use kubeveil_cache::selector::{NAME_FIELD, Selector, Term};
use kubeveil_cache::wire::Encoding;
use kubeveil_cache::{Ingest, Object, Snapshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::pages::{Pages, Part};
use super::resource::Health;
use super::{CachedResource, Cacher, Form, StoreKey};
use crate::memory::Charge;
use crate::request::{Query, name_selector};
use crate::upstream::{Credentials, Reply, UpstreamError};

/// How long the feed has to deliver what the list showed.
const CATCH_UP: Duration = Duration::from_secs(3);
/// A store whose feed delivers nothing through this many comparisons that it fails is wrong.
const MAX_STUCK: u32 = 3;
/// Metadata is small, and each further page is one more request.
const PAGE: usize = 5000;
/// How many objects are compared byte by byte.
const SAMPLE: &str = "20";
/// The memory of a key and its version in a map.
const PER_LISTED: usize = 112;

/// A part of a resource that the apiserver can select. By default all of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scope {
    pub namespace: String,
    pub labels: String,
    pub fields: String,
}

/// A scope, and the selector that picks the same objects from a store.
#[derive(Clone, Default)]
pub struct Selection {
    pub scope: Scope,
    pub selector: Selector,
}

impl Selection {
    /// The objects of `namespace` (empty for all), or the one of them that has `name`.
    pub fn of(namespace: &str, name: &str) -> Self {
        let mut selection = Self::default();
        if !namespace.is_empty() {
            selection.scope.namespace = namespace.to_owned();
            selection.selector.namespaces = Some(vec![namespace.to_owned()]);
        }
        if !name.is_empty() {
            selection.scope.fields = name_selector(name);
            selection.selector.fields = vec![Term::equals(NAME_FIELD, name)];
        }
        selection
    }
}

impl Scope {
    pub fn is_all_of(&self, key: &StoreKey) -> bool {
        (self.namespace.is_empty() || self.namespace == key.namespace)
            && self.labels.is_empty()
            && self.fields.is_empty()
    }

    fn query(&self) -> Query {
        let terms = [
            ("labelSelector", &self.labels),
            ("fieldSelector", &self.fields),
        ];
        let terms = terms.into_iter().filter(|(_, text)| !text.is_empty());
        terms.fold(Query::default(), |query, (key, text)| query.with(key, text))
    }
}

/// The apiserver's state at a version no older than the start of its proof.
#[derive(Clone)]
pub struct Proven {
    pub snapshot: Arc<Snapshot>,
    /// If not, it holds only for the scope that was compared, and must serve no other.
    pub is_whole: bool,
}

impl Proven {
    pub fn whole(snapshot: Arc<Snapshot>) -> Self {
        let is_whole = true;
        Self { snapshot, is_whole }
    }
}

pub enum Verdict {
    /// The store's position must not move to it: an object may have come and gone in between.
    Same(Proven),
    Different,
    /// The list shows changes that the feed has not delivered.
    Lagging,
    Unknown,
}

/// Lists as `caller`, or else as the proxy.
pub async fn verify(
    cached: &CachedResource,
    Selection { scope, selector }: &Selection,
    caller: Option<&Credentials>,
) -> Verdict {
    let (store, is_whole) = (&cached.store, scope.is_all_of(&cached.key));
    let position_before = store.position();
    let key = StoreKey {
        encoding: Encoding::Protobuf,
        form: Form::Metadata,
        ..cached.key.clone()
    };
    let ingest = Ingest::new(key.encoding, Vec::new(), None);
    let (mut listed, mut charge) = (HashMap::new(), Charge::default());
    let on_page = |part: Part<'_>| {
        if let Part::Item(item) = part {
            charge.add(PER_LISTED);
            let object = ingest.object(item)?;
            listed.insert(object.key().clone(), object.version());
        }
        Ok::<_, UpstreamError>(())
    };
    let pages = Pages {
        caller,
        namespace: &scope.namespace,
        query: scope.query(),
        size: PAGE,
        ..Pages::of(&cached.upstream, &key)
    };
    let Ok(version) = pages.read(on_page).await else {
        return Verdict::Unknown;
    };
    if version < position_before {
        return Verdict::Different;
    }
    let agrees = |snapshot: &Snapshot| {
        let selected = snapshot.select(selector, None, None).objects;
        selected.len() == listed.len()
            && (selected.iter()).all(|it| listed.get(it.key()) == Some(&it.version()))
    };
    let deadline = Instant::now() + CATCH_UP;
    loop {
        let current = store.snapshot();
        if current.version() >= version {
            return match store.snapshot_at(version) {
                Some(then) if agrees(&then) => Verdict::Same(Proven::whole(then)),
                Some(_) => Verdict::Different,
                None => Verdict::Unknown,
            };
        }
        if agrees(&current) {
            let snapshot = Arc::new(Snapshot::clone(&current).at_version(version));
            if is_whole {
                cached.compared.store(Some(snapshot.clone()));
            }
            return Verdict::Same(Proven { snapshot, is_whole });
        }
        // No event that is still to come can put right a change that the position has passed.
        let is_missed = |(key, version): (&Arc<str>, &u64)| {
            *version <= current.version()
                && current.by_key(key).map(|it| it.version()) != Some(*version)
        };
        if listed.iter().any(is_missed) {
            return Verdict::Different;
        }
        if (timeout_at(deadline, store.reached(current.version() + 1)).await).is_err() {
            cached.report_lag();
            return Verdict::Lagging;
        }
    }
}

/// Whether the apiserver now shows one of the first objects differently, at the same version. Other
/// feature gates give other defaults, and a feed that moves between apiservers sees no 410.
async fn has_other_defaults(cached: &CachedResource) -> bool {
    // A Table shows the clock, and metadata has no defaults.
    if matches!(cached.key.form, Form::Table | Form::Metadata) {
        return false;
    }
    let outgoing = cached
        .key
        .request("", &Query::default().with("limit", SAMPLE));
    let Ok(reply) = cached
        .upstream
        .fetch_own(outgoing)
        .await
        .and_then(Reply::success)
    else {
        return false;
    };
    let snapshot = cached.store.snapshot();
    let differs = |listed: Object| {
        let held = snapshot
            .by_key(listed.key())
            .filter(|it| it.version() == listed.version());
        held.is_some_and(|it| it.document().bytes != listed.document().bytes)
    };
    let items = reply.list().map(|it| it.items).unwrap_or_default();
    items
        .into_iter()
        .flat_map(|it| cached.object(it))
        .any(differs)
}

/// Compares the store with the apiserver now and then, and whenever it is unverified. Returns when
/// they differ.
pub(super) async fn until_different(cacher: &Cacher, cached: &CachedResource) {
    let (mut stuck, all) = (0, Selection::default());
    loop {
        let interval = *cacher.rules.get().config().cache.verify_interval;
        let unverified = async {
            while !matches!(cached.health(), Health::Unverified(_)) {
                cached.should_verify.notified().await;
            }
        };
        let _ = timeout(interval.mul_f64(0.75 + fastrand::f64() / 2.0), unverified).await;
        let (health, position) = (cached.health(), cached.store.position());
        if matches!(health, Health::Broken(_)) {
            continue;
        }
        if cached.unless_feed_breaks(has_other_defaults(cached)).await == Some(true) {
            return;
        }
        let began = std::time::Instant::now();
        let verdict = cached.unless_feed_breaks(verify(cached, &all, None));
        match verdict.await.unwrap_or(Verdict::Unknown) {
            Verdict::Same(proven) => {
                stuck = 0;
                cached.confirm(&proven.snapshot, began);
                cached.mark_verified(health);
            }
            Verdict::Different => return,
            Verdict::Lagging => {
                stuck = if cached.store.position() == position {
                    stuck + 1
                } else {
                    0
                };
                if stuck == MAX_STUCK {
                    return;
                }
                cached.mark_unverified();
            }
            Verdict::Unknown => sleep(Duration::from_secs(1)).await,
        }
    }
}
