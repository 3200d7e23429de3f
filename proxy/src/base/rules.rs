//! The rules in force, which a reload replaces.

use std::sync::Arc;

use dashmap::DashMap;
use kubeveil_filters::Rules;
use parking_lot::Mutex;
use tokio::sync::watch;

pub struct CurrentRules {
    rules: watch::Sender<Arc<Rules>>,
    /// By resource, the resourceVersion at which its derived labels last changed. A watch from
    /// before then has seen other labels.
    pub relabelled_at: DashMap<String, u64>,
    /// Why the configuration file is not in force, while it is not.
    pub rejection: Mutex<Option<String>>,
}

impl CurrentRules {
    pub fn new(rules: Rules) -> Arc<Self> {
        let (rules, relabelled_at) = (watch::Sender::new(Arc::new(rules)), DashMap::new());
        Arc::new(Self {
            rules,
            relabelled_at,
            rejection: Mutex::default(),
        })
    }

    /// A request takes the rules once, and keeps to them.
    pub fn get(&self) -> Arc<Rules> {
        self.rules.borrow().clone()
    }

    pub fn replace(&self, rules: Arc<Rules>) {
        self.rules.send_replace(rules);
    }

    /// Returns the rules in force once `holds` is true of them.
    pub async fn when(&self, holds: impl Fn(&Rules) -> bool) -> Arc<Rules> {
        // The sender is `self`'s, so waiting cannot fail.
        let _ = self.rules.subscribe().wait_for(|it| holds(it)).await;
        self.get()
    }
}
