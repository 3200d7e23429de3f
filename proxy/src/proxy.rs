//! What all requests and background tasks share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use dashmap::DashMap;
use kubeveil_filters::Rules;
use kubeveil_filters::config::Config;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::admin::Metrics;
use crate::audit::Audit;
use crate::freshness::Etcd;
use crate::identity::{OwnToken, Reviews};
use crate::initializers::Followed;
use crate::limits::Users;
use crate::stores::Stores;
use crate::upstream::Upstream;
use crate::write::RecentDeletes;

pub struct Proxy {
    pub upstream: Upstream,
    pub etcd: Option<Arc<Etcd>>,
    pub own_token: Option<OwnToken>,
    pub audit: Option<Audit>,
    pub rules: watch::Sender<Arc<Rules>>,
    /// By resource, the version at which its derived labels last changed. A watch from before
    /// then has seen other labels.
    pub relabelled_at: DashMap<String, u64>,
    /// The apiserver's minor version; 0 until it has answered.
    pub upstream_minor: AtomicU32,
    pub stores: Stores,
    pub reviews: Reviews,
    pub users: Users,
    pub deleted_namespaces: RecentDeletes,
    pub followed: Followed,
    pub metrics: Metrics,
    /// Cancelled when the proxy is told to stop, and turns unready.
    pub stopping: CancellationToken,
    /// Cancelled when it takes no more requests, and watches begin to end.
    pub draining: CancellationToken,
    /// How long open requests then have.
    pub grace: Duration,
}

impl Proxy {
    pub fn new(
        upstream: Upstream,
        config: Config,
        etcd: Option<Arc<Etcd>>,
        own_token: Option<OwnToken>,
        audit: Option<Audit>,
        grace: Duration,
    ) -> Arc<Self> {
        Arc::new(Self {
            upstream,
            etcd,
            own_token,
            audit,
            rules: watch::Sender::new(Arc::new(Rules::new(Arc::new(config), false))),
            relabelled_at: DashMap::new(),
            upstream_minor: AtomicU32::new(0),
            stores: Stores::default(),
            reviews: Reviews::new(),
            users: Users::default(),
            deleted_namespaces: RecentDeletes::new(),
            followed: Followed::default(),
            metrics: Metrics::new(),
            stopping: CancellationToken::new(),
            draining: CancellationToken::new(),
            grace,
        })
    }

    /// The rules in force. A request takes them once, and keeps to them.
    pub fn rules(&self) -> Arc<Rules> {
        self.rules.borrow().clone()
    }

    /// Returns once `is_outdated` holds for the rules in force, with those rules.
    pub async fn rules_when(&self, is_outdated: impl Fn(&Rules) -> bool) -> Arc<Rules> {
        // The sender is `self`'s, so waiting cannot fail.
        let _ = self.rules.subscribe().wait_for(|it| is_outdated(it)).await;
        self.rules()
    }

    pub fn lacks_namespace_names(&self) -> bool {
        (1..21).contains(&self.upstream_minor.load(Ordering::Relaxed))
    }

    /// How long a watch may go on once draining has begun. Each gets its own time, so that their
    /// clients do not all come back at once.
    pub fn drain_delay(&self) -> Duration {
        let spread = Duration::from_millis(10).saturating_mul(self.users.open_watches());
        spread.min(self.grace / 2).mul_f64(fastrand::f64())
    }
}
