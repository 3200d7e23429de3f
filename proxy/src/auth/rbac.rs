//! Watching RBAC, to learn which rights each change takes from whom.
//!
//! Nothing is allowed here. A revocation only ends kept decisions, so it may cover too much but
//! must not cover too little.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::rbac::v1::{PolicyRule, RoleRef, Subject};
use kubeveil_cache::selector::Selector;
use kubeveil_cache::{Event, Object};
use parking_lot::{Mutex, RwLock};
use serde::Deserialize;

use super::Attributes;
use super::authorizer::KEEP;
use crate::request::Resource;
use crate::resource::Registry;
use crate::upstream::{AUTHORIZER_LAG, Collection, Form};

/// Beyond this many, one revocation of everything stands for them all.
const MAX_REVOCATIONS: usize = 256;
const ROLES: usize = 0;
const CLUSTER_ROLES: usize = 1;
const BINDINGS: usize = 2;
const CLUSTER_BINDINGS: usize = 3;
const PLURALS: [&str; 4] = [
    "roles",
    "clusterroles",
    "rolebindings",
    "clusterrolebindings",
];

#[derive(Deserialize)]
pub(super) struct User {
    pub username: String,
    #[serde(default)]
    pub groups: Vec<String>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Grantee {
    User(String),
    Group(String),
}

/// Rights that a change took away. `None` stands for all.
pub(super) struct Revocation {
    pub at: Instant,
    namespace: Option<String>,
    grantees: Option<HashSet<Grantee>>,
    rules: Option<Vec<PolicyRule>>,
}

impl Revocation {
    fn of_everything() -> Self {
        Self {
            at: Instant::now(),
            namespace: None,
            grantees: None,
            rules: None,
        }
    }

    pub fn concerns(&self, attributes: &Attributes<'_>) -> bool {
        (self.namespace.as_ref()).is_none_or(|it| it == attributes.namespace)
            && (self.rules.as_ref())
                .is_none_or(|all| all.iter().any(|it| may_grant(it, attributes)))
    }

    pub fn is_for_everyone(&self) -> bool {
        self.grantees.is_none()
    }

    pub fn is_for(&self, user: &User) -> bool {
        let groups = user.groups.iter().cloned().map(Grantee::Group);
        let mut names = groups.chain([Grantee::User(user.username.clone())]);
        (self.grantees.as_ref()).is_none_or(|all| names.any(|it| all.contains(&it)))
    }
}

fn may_grant(rule: &PolicyRule, attributes: &Attributes<'_>) -> bool {
    let has = |list: &[String], value: &str| list.iter().any(|it| it == "*" || it == value);
    let list = |list: &Option<Vec<String>>| list.clone().unwrap_or_default();
    if !attributes.path.is_empty() {
        return !list(&rule.non_resource_urls).is_empty();
    }
    // A wide decision about gets rests on the right to list too.
    let is_wide_get = attributes.verb == "get" && attributes.name.is_empty();
    let mut resources = rule.resources.iter().flatten();
    let names = list(&rule.resource_names);
    (has(&rule.verbs, attributes.verb) || (is_wide_get && has(&rule.verbs, "list")))
        && has(&list(&rule.api_groups), attributes.group)
        && resources
            .any(|it| it.starts_with('*') || it.split('/').next() == Some(attributes.resource))
        && (names.is_empty() || names.iter().any(|it| it == attributes.name))
}

/// A role or a binding.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    rules: Option<Vec<PolicyRule>>,
    subjects: Option<Vec<Subject>>,
    role_ref: RoleRef,
}

impl Spec {
    fn of(object: &Object) -> Option<Self> {
        serde_json::from_slice(object.document().bytes).ok()
    }

    fn rules_beyond(&self, other: &Self) -> Vec<PolicyRule> {
        let is_shared = |rule: &PolicyRule| other.rules.iter().flatten().any(|it| it == rule);
        let rules = self.rules.iter().flatten();
        rules.filter(|it| !is_shared(it)).cloned().collect()
    }

    fn grantees_beyond(&self, other: &Self, namespace: &str) -> HashSet<Grantee> {
        let shared = (other.role_ref == self.role_ref).then(|| other.grantees(namespace));
        &self.grantees(namespace) - &shared.unwrap_or_default()
    }

    /// `namespace` is the binding's.
    fn grantees(&self, namespace: &str) -> HashSet<Grantee> {
        let grantee = |it: &Subject| match it.kind.as_str() {
            "Group" => Grantee::Group(it.name.clone()),
            "ServiceAccount" => {
                let home = it.namespace.as_deref().filter(|it| !it.is_empty());
                Grantee::User(format!(
                    "system:serviceaccount:{}:{}",
                    home.unwrap_or(namespace),
                    it.name
                ))
            }
            _ => Grantee::User(it.name.clone()),
        };
        self.subjects.iter().flatten().map(grantee).collect()
    }
}

/// The objects of the four resources, as of the events that have been judged. The stores run
/// ahead, and a role and its binding that go together would each find the other gone there.
#[derive(Default)]
struct Objects {
    by_kind: [BTreeMap<Arc<str>, Arc<Object>>; 4],
    /// The versions at which a role last lost a rule, and a binding a subject.
    last_role_loss: u64,
    last_binding_loss: u64,
}

impl Objects {
    /// Applies a change, and returns what it revokes.
    ///
    /// Each resource has its own feed, so a grant can arrive after a later loss that was judged
    /// without it. What such a grant gives may be gone already, and counts as revoked.
    fn apply(&mut self, kind: usize, event: &Event) -> Option<Revocation> {
        let object = event.after.as_ref().or(event.before.as_ref())?;
        let before = match &event.after {
            Some(after) => self.by_kind[kind].insert(after.key().clone(), after.clone()),
            None => self.by_kind[kind].remove(object.key()),
        };
        let spec = |it: Option<&Object>| it.map_or(Some(Spec::default()), Spec::of);
        let (Some(old), Some(new)) = (spec(before.as_deref()), spec(event.after.as_deref())) else {
            return Some(Revocation::of_everything());
        };
        let namespace = object.namespace();
        let (grantees, rules) = if kind == ROLES || kind == CLUSTER_ROLES {
            let (mut lost, gained) = (old.rules_beyond(&new), new.rules_beyond(&old));
            if !lost.is_empty() {
                self.last_role_loss = self.last_role_loss.max(event.version);
            }
            if event.version < self.last_binding_loss && !gained.is_empty() {
                lost.extend(gained);
                (None, Some(lost))
            } else {
                lost.first()?;
                (Some(self.bound_to(object)), Some(lost))
            }
        } else {
            let lost = old.grantees_beyond(&new, namespace);
            let gained = new.grantees_beyond(&old, namespace);
            if !lost.is_empty() {
                self.last_binding_loss = self.last_binding_loss.max(event.version);
            }
            if event.version < self.last_role_loss && !gained.is_empty() {
                (Some(&lost | &gained), None)
            } else {
                lost.iter().next()?;
                (Some(lost), self.rules_of(&old.role_ref, namespace))
            }
        };
        let is_for_anyone = grantees.as_ref().is_none_or(|it| !it.is_empty());
        is_for_anyone.then(|| Revocation {
            at: Instant::now(),
            namespace: (!namespace.is_empty()).then(|| namespace.to_owned()),
            grantees,
            rules,
        })
    }

    /// `None` if the role is not known, which may be only because its event is still to come.
    fn rules_of(&self, role: &RoleRef, namespace: &str) -> Option<Vec<PolicyRule>> {
        let role = match role.kind.as_str() {
            "Role" => self.by_kind[ROLES].get(&*format!("{namespace}/{}", role.name)),
            _ => self.by_kind[CLUSTER_ROLES].get(&*role.name),
        };
        Some(Spec::of(role?)?.rules.unwrap_or_default())
    }

    fn bound_to(&self, role: &Object) -> HashSet<Grantee> {
        let is_cluster_role = role.namespace().is_empty();
        let all = self.by_kind[BINDINGS]
            .values()
            .chain(self.by_kind[CLUSTER_BINDINGS].values());
        let in_scope = all.filter(|it| is_cluster_role || it.namespace() == role.namespace());
        let grantees = in_scope.filter_map(|binding| {
            let spec = Spec::of(binding).filter(|it| it.role_ref.name == role.name())?;
            ((spec.role_ref.kind == "Role") != is_cluster_role)
                .then(|| spec.grantees(binding.namespace()))
        });
        grantees.flatten().collect()
    }
}

pub struct Rbac {
    registry: Arc<Registry>,
    keys: [Collection; 4],
    objects: Mutex<Objects>,
    /// Oldest first.
    revocations: RwLock<VecDeque<Arc<Revocation>>>,
}

impl Rbac {
    pub fn new(registry: Arc<Registry>) -> Arc<Self> {
        let key =
            |plural| Collection::json(Resource::new("rbac.authorization.k8s.io", "v1", plural));
        let (keys, (objects, revocations)) = (PLURALS.map(key), Default::default());
        Arc::new(Self {
            registry,
            keys,
            objects,
            revocations,
        })
    }

    /// Whether a change would be noticed now.
    pub(super) fn is_watched(&self) -> bool {
        let is_live = |key| {
            (self.registry.entry(key)).is_some_and(|it| it.view().live(Form::Whole).is_some())
        };
        self.keys.iter().all(is_live)
    }

    /// Those that the apiserver's authorizer may not have known of at `time`.
    pub(super) fn revocations_that_may_postdate(&self, time: Instant) -> Vec<Arc<Revocation>> {
        let revocations = self.revocations.read();
        let newest_first = revocations.iter().rev();
        (newest_first
            .take_while(|it| it.at + AUTHORIZER_LAG >= time)
            .cloned())
        .collect()
    }

    fn revoke(&self, mut revocation: Revocation) {
        let mut revocations = self.revocations.write();
        revocations.retain(|it| it.at.elapsed() < KEEP + AUTHORIZER_LAG);
        if revocations.len() == MAX_REVOCATIONS {
            (*revocations, revocation) = (VecDeque::new(), Revocation::of_everything());
        }
        revocation.at = Instant::now();
        revocations.push_back(Arc::new(revocation));
    }

    /// Runs for ever.
    pub async fn watch(self: Arc<Self>) {
        let kinds = [ROLES, CLUSTER_ROLES, BINDINGS, CLUSTER_BINDINGS];
        futures::future::join_all(kinds.map(|kind| self.watch_kind(kind))).await;
    }

    async fn watch_kind(&self, kind: usize) {
        let upstream = &self.registry.services.upstream;
        let entry = self.registry.pin(&self.keys[kind], Form::Whole);
        loop {
            let store = entry.filled().await;
            let snapshot = store.snapshot();
            let watcher = store.watch(Selector::default(), snapshot.version());
            self.objects.lock().by_kind[kind] =
                (snapshot.iter().map(|it| (it.key().clone(), it.clone()))).collect();
            drop(snapshot);
            // Anything may have changed while there was no watch.
            self.revoke(Revocation::of_everything());
            upstream.note_rbac_change();
            while let Ok(watcher) = &watcher
                && let Ok(notice) = watcher.next().await
            {
                upstream.note_rbac_change();
                let revocation = self.objects.lock().apply(kind, &notice.event);
                revocation.into_iter().for_each(|it| self.revoke(it));
            }
            tokio::task::yield_now().await;
        }
    }
}
