//! Keeping a controller from making objects too early, or again and again.
//!
//! Every replica learns the same from its watch of the hidden objects, so any can answer.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use kubeveil_filters::initializers::{Marks, inherits_marks, is_revision};
use kubeveil_filters::profiles::Live;
use kubeveil_filters::{Manifest, Rules};
use moka::future::Cache;
use serde_json::{Value, json};

use crate::controllers::Result;
use crate::controllers::api::Api;
use crate::memory::expiring;
use crate::request::View;
use crate::telemetry::metrics::is_plain;
use crate::upstream::{Discovered, Upstream, UpstreamError, UpstreamRequest};

/// How long an owner's creates are refused after an initializer has refused one of its objects.
/// A controller backs off only from a create that fails, and forgets that at the first success.
pub const BACK_OFF: Duration = Duration::from_secs(30);
const KEEP_UIDS: Duration = Duration::from_secs(600);
/// A kind whose CRD is installed later is found after this long.
const KEEP_KINDS: Duration = Duration::from_secs(30);
const MAX_KEPT: u64 = 10_000;
const MAX_MESSAGE: usize = 512;

pub struct Owners {
    /// By the owner's uid and the refused object's resource, what the initializer said.
    refusals: Cache<(String, String), String>,
    seen_pending: Cache<String, ()>,
    /// A released object never becomes pending again.
    released: Cache<String, ()>,
    /// By `apiVersion` and `kind`.
    kinds: Cache<(String, String), Option<Arc<Discovered>>>,
}

impl Default for Owners {
    fn default() -> Self {
        let uids = || Cache::builder().max_capacity(MAX_KEPT);
        Self {
            refusals: expiring(MAX_KEPT, BACK_OFF),
            seen_pending: uids().time_to_idle(KEEP_UIDS).build(),
            released: uids().time_to_idle(KEEP_UIDS).build(),
            kinds: expiring(1024, KEEP_KINDS),
        }
    }
}

fn refusal_of(object: &Manifest, what: &str) -> Option<String> {
    let marks = Marks::of(object)?;
    let name = marks
        .pending
        .first()
        .map_or("an initializer".to_owned(), |it| {
            format!("the initializer {it:.253}")
        });
    Some(format!(
        "{name} refused {what}: {:.MAX_MESSAGE$}",
        marks.refusal()?.message
    ))
}

impl Owners {
    /// Takes note of a hidden object of `resource`.
    pub(super) async fn observe(&self, resource: &str, object: &Manifest) {
        self.seen_pending.insert(object.uid().to_owned(), ()).await;
        if let (Some(owner), Some(refusal)) =
            (object.controller(), refusal_of(object, "a dependent"))
        {
            self.refusals
                .entry((owner.uid.into_owned(), resource.to_owned()))
                .or_insert(refusal)
                .await;
        }
    }

    /// Why the owner of the new `object` of `resource` must back off, if it must.
    pub async fn recent_refusal(&self, resource: &str, object: &Manifest) -> Option<String> {
        self.refusals
            .get(&(object.controller()?.uid.into_owned(), resource.to_owned()))
            .await
    }

    /// Records why `object` was deleted. It is gone, so `kubectl describe` shows that on its owner.
    pub(super) async fn report_refusal(upstream: &Upstream, object: &Value) {
        let (refused, manifest) = (Live(object.clone()), Manifest::Json(object.clone()));
        let (about, what) = match manifest.controller() {
            Some(owner) => {
                let namespace = refused.meta("namespace");
                let owner = Live(json!({
                    "apiVersion": owner.api_version, "kind": owner.kind,
                    "metadata": {"namespace": namespace, "name": owner.name, "uid": owner.uid},
                }));
                (owner, "a dependent")
            }
            None => (refused, "it"),
        };
        if let Some(refusal) = refusal_of(&manifest, what) {
            (Api(upstream).record_event(&about, "InitializerRefused", &refusal, "")).await;
        }
    }

    /// Whether the new `dependent` was made from an owner that is pending, or was refused.
    pub async fn is_pending(
        &self,
        upstream: &Upstream,
        rules: &Rules,
        (resource, namespace): (&str, &str),
        dependent: &Manifest,
    ) -> Result<bool> {
        let Some(reference) = dependent.controller() else {
            return Ok(false);
        };
        let (api_version, kind) = (&*reference.api_version, &*reference.kind);
        let (name, uid) = (&*reference.name, &*reference.uid);
        let is_copied = is_revision(resource) && inherits_marks(dependent);
        if matches!(name, "" | "." | "..") || (!is_copied && self.released.get(uid).await.is_some())
        {
            return Ok(false);
        }
        let Some(found) = self.with_rule(upstream, rules, api_version, kind).await? else {
            return Ok(false);
        };
        // Read afresh: the owner's controller learns of it at the same moment as the watch here.
        let path = found
            .resource
            .path(if found.is_namespaced { namespace } else { "" }, name);
        let reply = upstream
            .fetch_own(UpstreamRequest::get(path).accept_view(View::Metadata))
            .await?;
        let stored = match reply.status {
            StatusCode::NOT_FOUND => Value::Null,
            _ => reply.success()?.json()?,
        };
        let owner = Manifest::Json(stored);
        // One that is deleted while pending is un-hidden, which does not release it.
        let is_going = owner.is_being_deleted() && (is_revision(resource) || resource == "pods");
        if uid.is_empty() || owner.uid() != uid || is_going {
            return Ok(self.seen_pending.contains_key(uid));
        }
        if Marks::of(&owner).is_some_and(|marks| marks.hide()) {
            return Ok(true);
        }
        if !owner.is_being_deleted() {
            self.released.insert(uid.to_owned(), ()).await;
        }
        // The controller has yet to see what the initializers changed.
        Ok(is_copied && !inherits_marks(&owner))
    }

    /// The resource of this kind, if it has a rule.
    async fn with_rule(
        &self,
        upstream: &Upstream,
        rules: &Rules,
        api_version: &str,
        kind: &str,
    ) -> Result<Option<Arc<Discovered>>> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let is_of_group =
            |name: &&str| *name == "*" || name.split_once('.').map_or("", |it| it.1) == group;
        if ![group, version, kind].into_iter().all(is_plain)
            || !rules.initialized_resources().iter().any(is_of_group)
        {
            return Ok(None);
        }
        let key = (api_version.to_owned(), kind.to_owned());
        let found = match self.kinds.get(&key).await {
            Some(known) => known,
            None => {
                let found = match upstream.discover_kind(api_version, kind).await {
                    Err(UpstreamError::NotServed(_)) => None,
                    found => Some(Arc::new(found?)),
                };
                self.kinds.insert(key, found.clone()).await;
                found
            }
        };
        Ok(found.filter(|it| rules.of(it.resource.name()).has_initializers()))
    }
}
