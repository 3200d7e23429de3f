//! The rules in force, which a reload replaces.

use std::sync::Arc;

use dashmap::{DashMap, DashSet};
use kubeveil_filters::Rules;
use parking_lot::Mutex;
use tokio::sync::watch;

/// No watch may resume until it is known from which version on that is safe.
const UNDATED: u64 = u64::MAX;

pub struct CurrentRules {
    rules: watch::Sender<Arc<Rules>>,
    /// By resource, the resourceVersion since which it has its derived labels. A watch from before
    /// then has seen other labels.
    labelled_since: DashMap<String, u64>,
    /// The resources for which the replicas that replace this one derive other labels.
    pub superseded: DashSet<String>,
    /// Why the configuration file is not in force, while it is not.
    pub rejection: Mutex<Option<String>>,
    /// Why each rule that applies to nothing does so.
    pub unmatched: Mutex<Vec<String>>,
}

impl CurrentRules {
    pub fn new(rules: Rules) -> Self {
        let undated = rules
            .labelled_resources()
            .map(|it| (it.to_owned(), UNDATED));
        Self {
            labelled_since: undated.collect(),
            rules: watch::Sender::new(Arc::new(rules)),
            superseded: DashSet::new(),
            rejection: Mutex::default(),
            unmatched: Mutex::default(),
        }
    }

    /// A request takes the rules once, and keeps to them.
    pub fn get(&self) -> Arc<Rules> {
        self.rules.borrow().clone()
    }

    /// Puts in force what `make` gives for the present rules.
    pub fn replace(&self, make: impl FnOnce(&Rules) -> Rules) {
        self.rules.send_modify(|rules| {
            let new = make(rules);
            for resource in new.relabelled_since(rules) {
                self.labelled_since.insert(resource.to_owned(), UNDATED);
            }
            *rules = Arc::new(new);
        });
    }

    /// Returns the rules in force once `holds` is true of them.
    pub async fn when(&self, holds: impl Fn(&Rules) -> bool) -> Arc<Rules> {
        // The sender is `self`'s, so waiting cannot fail.
        let _ = self.rules.subscribe().wait_for(|it| holds(it)).await;
        self.get()
    }

    /// Returns once `old` is no longer in force.
    pub async fn replaced(&self, old: &Rules) {
        self.when(|now| !std::ptr::eq(now, old)).await;
    }

    /// Whether a client that has seen `resource` up to `version` may have seen other labels.
    pub fn have_changed_since(&self, resource: &str, version: u64) -> bool {
        (self.labelled_since.get(resource)).is_some_and(|since| version < *since)
    }

    /// The resources whose labels have changed at a version that is not known yet.
    pub fn undated(&self) -> Vec<String> {
        let undated = self.labelled_since.iter().filter(|it| **it == UNDATED);
        undated.map(|it| it.key().clone()).collect()
    }

    /// Records that `resource` has had the labels of `rules` since `version` at the latest.
    pub fn date(&self, rules: &Arc<Rules>, resource: &str, version: u64) {
        // No reload can come in between while this is borrowed.
        let current = self.rules.borrow();
        if Arc::ptr_eq(&current, rules) {
            let mut since = self
                .labelled_since
                .entry(resource.to_owned())
                .or_insert(version);
            *since = version.min(*since);
        }
    }
}
