//! Reading the stores that a shared decision rests on.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kubeveil_cache::Snapshot;
use kubeveil_cache::wire::Encoding;

use super::{Caller, KEEP};
use crate::resource::{Forwarded, Lookup, MAX_WAIT, Need, Registry};
use crate::upstream::{Collection, Form};

#[derive(Clone, Copy)]
pub(super) struct Reader<'a> {
    pub registry: &'a Arc<Registry>,
    pub caller: &'a Caller,
    /// What it would cost to do without. A review is like the get of an object.
    pub otherwise: Forwarded,
}

/// `store` in the encoding that clients read, so that no second one is filled.
pub(super) fn in_use(registry: &Registry, store: &Collection) -> Collection {
    let encoded = [Encoding::Protobuf, Encoding::Json].map(|it| store.encoded(it));
    let widest = encoded.into_iter().max_by_key(|key| {
        let view = registry.entry(key)?.view();
        Some((view.serving.is_some(), view.wanted?))
    });
    widest.unwrap_or_else(|| store.clone())
}

/// What `store` holds in any health, if it was proven within `max_age`.
pub(super) fn last_state(
    registry: &Registry,
    store: &Collection,
    form: Form,
    max_age: Duration,
) -> Option<Arc<Snapshot>> {
    let view = registry.entry(store)?.view();
    Some(
        view.proven_within(form, max_age, Instant::now())?
            .state
            .clone(),
    )
}

impl Reader<'_> {
    /// A state with every write that finished over [`KEEP`] ago. `None` if there is none, or a
    /// proof would cost the apiserver more than it saves.
    pub async fn proven(&self, store: Collection, form: Form) -> Option<Arc<Snapshot>> {
        let rules = self.registry.services.rules.get();
        // RBAC is held whatever `cache.never` says.
        let is_held = || (self.registry.entry(&store)).is_some_and(|it| it.pinned().is_some());
        if !rules.may_cache(store.resource.name()) && !is_held() {
            return None;
        }
        let (key, need) = ((store, form), Need::Recent(KEEP));
        let lookup = Lookup::new(self.registry, key, "", need, self.otherwise);
        let mut lookup = lookup.by(self.caller.fingerprint);
        let served = match lookup.plan() {
            // A known caller does not wait for a fill that new ones have caused.
            Ok(()) if lookup.description().is_none() && !self.caller.is_new => {
                lookup.answer(Duration::ZERO).await.ok()
            }
            Ok(()) => lookup.answer(MAX_WAIT).await.ok(),
            Err(_) => None,
        };
        if served.is_none() {
            lookup.count_forwarded();
        }
        Some(served?.state)
    }
}
