//! Electing one replica by a Lease.
//!
//! No two machines' clocks are compared: a Lease has run out when this replica has seen it
//! unchanged for its duration. The holder stops a third of that earlier.
//!
//! No crate does that for this version of kube: kube-lease-manager compares `renewTime` with its own
//! wall clock, so a skewed clock would give two holders.

use std::time::Duration;

use kubeveil_filters::config::Controller;
use kubeveil_filters::profiles::Live;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout_at};

use crate::controllers::Result;
use crate::controllers::api::Api;
use crate::request::Resource;
use crate::upstream::Upstream;

pub struct Lease<'a> {
    api: Api<'a>,
    namespace: &'a str,
    name: &'a str,
    duration: Duration,
    identity: String,
    /// The version last read, and since when it has stood.
    seen: Option<(String, Instant)>,
    /// When the work must stop, unless the Lease is renewed.
    held_until: Instant,
}

impl<'a> Lease<'a> {
    pub fn new(upstream: &'a Upstream, settings: &'a Controller) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "kubeveil".to_owned());
        Self {
            api: Api(upstream),
            namespace: (settings.lease_namespace.as_deref()).unwrap_or(&upstream.default_namespace),
            name: &settings.lease_name,
            duration: *settings.lease_duration,
            identity: format!("{host}_{:016x}", fastrand::u64(..)),
            seen: None,
            held_until: Instant::now(),
        }
    }

    fn path(&self, name: &str) -> String {
        Resource::new("coordination.k8s.io", "v1", "leases").path(self.namespace, name)
    }

    fn retry_period(&self) -> Duration {
        self.duration / 8
    }

    /// Returns once this replica holds it.
    pub async fn acquire(&mut self) {
        let mut last_error = String::new();
        loop {
            match self.claim().await {
                Ok(true) if Instant::now() < self.held_until => return,
                Err(error) if !error.is_conflict() && error.to_string() != last_error => {
                    let (namespace, name) = (self.namespace, self.name);
                    tracing::warn!("profiles wait for the Lease {namespace}/{name}: {error}");
                    last_error = error.to_string();
                }
                _ => {}
            }
            sleep(self.retry_period()).await;
        }
    }

    /// Renews it, and returns when this replica can no longer be sure to hold it.
    pub async fn keep(&mut self) {
        loop {
            let deadline = self.held_until;
            let renewal = async {
                sleep(self.retry_period()).await;
                self.claim().await
            };
            if matches!(timeout_at(deadline, renewal).await, Err(_) | Ok(Ok(false))) {
                return;
            }
        }
    }

    /// Lets another replica take over at once, if this one holds it.
    pub async fn release(&self) -> Result<()> {
        let path = self.path(self.name);
        let is_own = |lease: &Live| holder(lease) == self.identity;
        while let Some(mut lease) = self.api.get(&path).await?.filter(is_own) {
            lease.0["spec"]["holderIdentity"] = "".into();
            match self.api.put(&path, &lease.0).await {
                // A renewal that was under way may have landed since the read.
                Err(error) if error.is_conflict() => {}
                outcome => return outcome.map(drop),
            }
        }
        Ok(())
    }

    /// Takes or renews it, unless another replica holds it.
    async fn claim(&mut self) -> Result<bool> {
        let (started, path) = (Instant::now(), self.path(self.name));
        let now = format!("{:.6}", jiff::Timestamp::now());
        let mut spec = json!({
            "holderIdentity": self.identity,
            "leaseDurationSeconds": self.duration.as_secs_f64().ceil() as u64,
            "acquireTime": now,
            "renewTime": now,
        });
        match self.api.get(&path).await? {
            None => {
                let lease = json!({"metadata": {"name": self.name}, "spec": spec});
                self.api.create(&self.path(""), &lease).await?;
            }
            Some(mut lease) => {
                if holder(&lease) == self.identity {
                    spec["acquireTime"] = lease.0["spec"]["acquireTime"].clone();
                } else if !holder(&lease).is_empty() && !self.has_run_out(&lease) {
                    return Ok(false);
                }
                lease.0["spec"] = spec;
                self.api.put(&path, &lease.0).await?;
            }
        }
        self.held_until = started + self.duration * 2 / 3;
        Ok(true)
    }

    fn has_run_out(&mut self, lease: &Live) -> bool {
        let version = lease.meta("resourceVersion");
        self.seen.take_if(|seen| seen.0 != version);
        let (_, since) = (self.seen).get_or_insert_with(|| (version.to_owned(), Instant::now()));
        let stated = lease.0["spec"]["leaseDurationSeconds"].as_u64();
        since.elapsed() > stated.map_or(self.duration, Duration::from_secs)
    }
}

fn holder(lease: &Live) -> &str {
    lease.0["spec"]["holderIdentity"].as_str().unwrap_or("")
}
