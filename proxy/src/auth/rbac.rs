//! Watching RBAC, to learn when a decision no longer holds.
//!
//! An event costs no parsing. Each grant is looked at again when it is next used.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use kubeveil_cache::Object;
use kubeveil_cache::selector::Selector;
use parking_lot::{Mutex, RwLock};

use super::grant::Grant;
use super::stores::{Reader, last_state};
use super::{Attributes, KEEP};
use crate::request::Resource;
use crate::resource::Registry;
use crate::upstream::{AUTHORIZER_LAG, Collection, Form};

/// The grant of one decision.
pub(super) struct CheckedGrant {
    pub grant: Grant,
    /// The binding and the role that it was last checked against, and whether it held.
    checked: Mutex<([Weak<Object>; 2], bool)>,
}

impl From<Grant> for CheckedGrant {
    fn from(grant: Grant) -> Self {
        let checked = Mutex::default();
        Self { grant, checked }
    }
}

pub(super) struct Rbac {
    registry: Arc<Registry>,
    /// Bindings and then roles, those of the cluster first.
    stores: [[Collection; 2]; 2],
    /// By namespace, when an object there was lately changed or deleted. Empty is the cluster.
    changes: RwLock<HashMap<String, Instant>>,
}

impl Rbac {
    pub fn new(registry: Arc<Registry>) -> Self {
        let store = |it| Collection::json(Resource::new("rbac.authorization.k8s.io", "v1", it));
        let plurals = [
            ["clusterrolebindings", "rolebindings"],
            ["clusterroles", "roles"],
        ];
        Self {
            registry,
            stores: plurals.map(|it| it.map(store)),
            changes: RwLock::default(),
        }
    }

    /// Whether a change would be noticed now.
    pub fn is_watched(&self) -> bool {
        let is_live = |key| {
            (self.registry.entry(key)).is_some_and(|it| it.view().live(Form::Whole).is_some())
        };
        self.stores.iter().flatten().all(is_live)
    }

    /// The last recent change that can have taken a right in `namespace`, or for `None` anywhere.
    pub fn last_change(&self, namespace: Option<&str>) -> Option<Instant> {
        let changes = self.changes.read();
        match namespace {
            Some(namespace) => changes.get("").max(changes.get(namespace)).copied(),
            None => changes.values().max().copied(),
        }
    }

    /// The store, the namespace and the name of its binding and of its role.
    fn objects<'a>(&'a self, grant: &'a Grant) -> [(&'a Collection, &'a str, &'a str); 2] {
        let ([bindings, roles], namespace) = (&self.stores, grant.namespace.as_str());
        let of_role = if grant.role.is_namespaced() {
            namespace
        } else {
            ""
        };
        [
            (
                &bindings[usize::from(!namespace.is_empty())],
                namespace,
                &grant.binding,
            ),
            (
                &roles[usize::from(!of_role.is_empty())],
                of_role,
                &grant.role.name,
            ),
        ]
    }

    /// The versions of its binding and its role, if these allow `asked`. That must be the same in
    /// every call for one grant.
    pub fn check(&self, grant: &CheckedGrant, asked: &Attributes<'_>) -> Option<[u64; 2]> {
        let find = |(store, namespace, name)| {
            let view = self.registry.entry(store)?.view();
            view.live(Form::Whole)?.state.get(namespace, name).cloned()
        };
        Self::judge(grant, asked, self.objects(&grant.grant).map(find))
    }

    /// Whether they allow it in stores that were proven within `max_age`. `None` without such stores.
    pub fn check_last(
        &self,
        grant: &CheckedGrant,
        asked: &Attributes<'_>,
        max_age: Duration,
    ) -> Option<bool> {
        let find = |(store, namespace, name)| {
            let state = last_state(&self.registry, store, Form::Whole, max_age)?;
            Some(state.get(namespace, name).cloned())
        };
        let [binding, role] = self.objects(&grant.grant).map(find);
        Some(Self::judge(grant, asked, [binding?, role?]).is_some())
    }

    fn judge(
        grant: &CheckedGrant,
        asked: &Attributes<'_>,
        [binding, role]: [Option<Arc<Object>>; 2],
    ) -> Option<[u64; 2]> {
        let (binding, role) = (binding?, role?);
        let (mut checked, objects) = (grant.checked.lock(), [&binding, &role]);
        if checked.0.each_ref().map(Weak::as_ptr) != objects.map(Arc::as_ptr) {
            let [binding, role] = objects.map(|it| it.item());
            *checked = (
                objects.map(Arc::downgrade),
                grant.grant.holds(binding.bytes(), role.bytes(), asked),
            );
        }
        checked.1.then(|| objects.map(|it| it.version()))
    }

    /// Whether the stores of its binding and its role have been proven current within [`KEEP`].
    pub async fn is_proven(&self, reader: Reader<'_>, grant: &Grant) -> bool {
        let [(bindings, ..), (roles, ..)] = self.objects(grant);
        reader.proven(bindings.clone(), Form::Whole).await.is_some()
            && reader.proven(roles.clone(), Form::Whole).await.is_some()
    }

    fn note_change(&self, namespace: &str) {
        let (mut changes, now) = (self.changes.write(), Instant::now());
        changes.retain(|_, at| now - *at < KEEP + AUTHORIZER_LAG);
        changes.insert(namespace.to_owned(), now);
    }

    /// Runs for ever.
    pub async fn watch(&self) {
        futures::future::join_all(self.stores.iter().flatten().map(|it| self.watch_one(it))).await;
    }

    async fn watch_one(&self, key: &Collection) {
        let upstream = &self.registry.services.upstream;
        let entry = self.registry.pin(key, Form::Whole);
        loop {
            let store = entry.filled().await;
            let watcher = store.watch(Selector::default(), store.snapshot().version());
            // Anything may have changed while there was no watch.
            self.note_change("");
            upstream.note_rbac_change();
            while let Ok(watcher) = &watcher
                && let Ok(notice) = watcher.next().await
            {
                upstream.note_rbac_change();
                if let Some(before) = &notice.event.before {
                    self.note_change(before.namespace());
                }
            }
            tokio::task::yield_now().await;
        }
    }
}
