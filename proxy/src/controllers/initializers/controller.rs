//! The controller that keeps pending objects from being stranded: it enforces time-outs, deletes
//! what was refused, and un-hides what is finished.
//!
//! Each resource with a rule has a kube-runtime controller on the metadata of its hidden objects.
//! That may lag, since it only says which objects to read afresh.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashSet;
use futures::StreamExt;
use jiff::{SignedDuration, Timestamp};
use kube_client::api::DynamicObject;
use kube_runtime::controller::{self, Action, Controller};
use kube_runtime::reflector::store::Writer;
use kube_runtime::{WatchStreamExt, watcher};
use kubeveil_filters::initializers::{Marks, PendingObject, ReconcileAction, UNINITIALIZED};
use kubeveil_filters::profiles::Live;
use kubeveil_filters::{Manifest, Rules};
use serde_json::{Value, json};

use super::birth::{Birth, Births};
use super::owners::Owners;
use super::{MAX_ROUNDS, ObjectRef, contended};
use crate::controllers::Result;
use crate::controllers::api::Api;
use crate::request::Resource;
use crate::services::Services;
use crate::tasks::backoff::Backoff;
use crate::upstream::{api_resource, refusal_code};

/// How often to look for resources that were not served before.
const DISCOVERY: Duration = Duration::from_secs(30);
const GAUGE_INTERVAL: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(5);
/// The history of an object that is pending at this age is looked into, before etcd compacts it.
const CHECK_BIRTH_AT: SignedDuration = SignedDuration::from_secs(30);
const WORKERS: u16 = 16;

pub struct InitializerController {
    pub services: Arc<Services>,
    /// The names of the resources that are being watched.
    pub watched: DashSet<String>,
    pub births: Births,
    pub owners: Owners,
}

impl InitializerController {
    /// Watches every resource that has a rule. Runs for ever.
    pub async fn run(self: Arc<Self>) {
        let mut backoff = Backoff::up_to(DISCOVERY);
        loop {
            let rules = self.services.rules.get();
            let is_complete = self.watch_all(&rules).await;
            tokio::select! {
                () = backoff.pause(), if !is_complete => {}
                () = tokio::time::sleep(DISCOVERY) => {}
                () = self.services.rules.replaced(&rules) => backoff.reset(),
            }
        }
    }

    /// Returns whether every resource with a rule was found.
    async fn watch_all(self: &Arc<Self>, rules: &Rules) -> bool {
        let mut is_complete = true;
        for name in rules.initialized_resources() {
            let found = match name {
                "*" => (self.services.upstream.watchable(|_| true).await)
                    .map(|(found, _)| found.into_iter().map(|it| it.resource).collect()),
                _ if self.watched.contains(name) => continue,
                _ => self
                    .services
                    .upstream
                    .preferred(name)
                    .await
                    .map(|it| vec![it]),
            };
            match found {
                Ok(found) => (found.iter())
                    .filter(|it| rules.of(it.name()).has_initializers())
                    .for_each(|it| self.watch(it)),
                Err(error) => {
                    is_complete = false;
                    tracing::warn!("cannot find {name}, which has an initializer: {error}");
                }
            }
        }
        is_complete
    }

    /// Makes sure that `resource` is watched.
    pub fn watch(self: &Arc<Self>, resource: &Resource) {
        if self.watched.insert(resource.name().to_owned()) {
            let parts = (self.clone(), resource.clone());
            (self.services.tasks).run_to_end("pending-objects", parts, |it| it.0.control(it.1));
        }
    }

    async fn control(self: Arc<Self>, resource: Resource) {
        let name = resource.name();
        let rule_changes = futures::stream::unfold(self.services.clone(), async |services| {
            services.rules.replaced(&services.rules.get()).await;
            Some(((), services))
        });
        let api = self.services.upstream.kube_api(&resource, true);
        let config = watcher::Config::default().labels(UNINITIALIZED);
        let context = Arc::new((self.clone(), resource.clone()));
        // Each event is looked at: a refused object may be gone before its turn to be reconciled.
        let observer = context.clone();
        let events =
            watcher(api, config.any_semantic()).then(move |event| observe(observer.clone(), event));
        let writer = Writer::new(api_resource(&resource));
        let hidden = writer.as_reader();
        let objects = events.reflect(writer).applied_objects();
        let controller =
            Controller::for_stream_with(objects, hidden.clone(), api_resource(&resource))
                .with_config(controller::Config::default().concurrency(WORKERS))
                .trigger_backoff(Backoff::up_to(DISCOVERY))
                .reconcile_all_on(rule_changes);

        let mut outcomes =
            (controller.run(reconcile, |_, error, _| match *error {}, context)).boxed();
        // When a rule is removed, the objects that still wait are seen through to their end.
        while !hidden.is_empty() || self.services.rules.get().of(name).has_initializers() {
            let outcome = tokio::time::timeout(GAUGE_INTERVAL, outcomes.next()).await;
            self.services
                .metrics
                .initializers
                .set_pending(name, Some(hidden.len()));
            match outcome {
                Ok(Some(Err(controller::Error::QueueError(error)))) => match refusal_code(&error) {
                    // It is no longer served, in this version at least.
                    Some(404 | 405) => break,
                    Some(410) => {}
                    _ => self.report(format!("cannot watch pending {name}: {error}")),
                },
                Ok(None) => break,
                _ => {}
            }
        }
        self.services.metrics.initializers.set_pending(name, None);
        self.watched.remove(name);
    }

    fn report(&self, failure: String) {
        self.services
            .metrics
            .count_filter("initializers", "upkeep-failed");
        tracing::warn!("{failure}");
    }

    /// Does all that is due for one object. A failure is only logged: it is tried again later.
    pub async fn settle(&self, object_ref: ObjectRef<'_>) {
        if let Err(error) = self.act_until_done(object_ref).await {
            self.report(format!("cannot reconcile {}: {error}", object_ref.path()));
        }
    }

    async fn report_not_deleted(&self, object: &Value, outcome: &str) {
        let message = format!(
            "{outcome}; kubeveil does not delete it, since its history no longer shows that it was created pending"
        );
        let object = Live(object.clone());
        (Api(&self.services.upstream).record_event(&object, "InitializerFailed", &message, ""))
            .await;
    }

    async fn is_birth_check_due(&self, object: &Value) -> bool {
        let created = object["metadata"]["creationTimestamp"]
            .as_str()
            .and_then(|it| it.parse().ok());
        let age = Timestamp::now().duration_since(created.unwrap_or_default());
        age >= CHECK_BIRTH_AT
            && !matches!(
                self.births.known(object).await,
                Some(Birth::Pending | Birth::Unknown)
            )
    }

    async fn act_until_done(&self, object_ref: ObjectRef<'_>) -> Result<()> {
        let (upstream, resource) = (&*self.services.upstream, object_ref.resource.name());
        for _ in 0..MAX_ROUNDS {
            let Some((mut object, pending)) = object_ref.read(upstream).await? else {
                return Ok(());
            };
            let rules = self.services.rules.get();
            let mut action = pending.next_action(rules.config(), resource, Timestamp::now());
            let birth = match &action {
                Some(ReconcileAction::Unhide) => None,
                None if !self.is_birth_check_due(&object).await => return Ok(()),
                _ => Some(self.births.find(upstream, object_ref, &object).await?),
            };
            match (birth, &mut action) {
                (Some(Birth::Released), action) => {
                    let path = object_ref.path();
                    tracing::warn!("{path} was marked after its creation, and is un-hidden");
                    // Whoever marked it must not keep it hidden by writing to it again and again.
                    object["metadata"]["resourceVersion"].take();
                    *action = Some(ReconcileAction::Unhide);
                }
                // Neither a failure nor a release can be undone, so it waits on.
                (Some(Birth::Unknown), Some(ReconcileAction::TimeOut(name, marks)))
                    if marks.failure.is_some() =>
                {
                    let outcome =
                        format!("it still waits for the initializer {name}, which takes too long");
                    self.report_not_deleted(&object, &outcome).await;
                    return Ok(());
                }
                (Some(Birth::Unknown), Some(ReconcileAction::Delete)) => {
                    let outcome = "it was refused, and stays hidden until you delete it";
                    self.report_not_deleted(&object, outcome).await;
                    return Ok(());
                }
                _ => {}
            }
            match action {
                None => return Ok(()),
                Some(ReconcileAction::Unhide) => {
                    if object_ref
                        .mark(upstream, &object, &Marks::default())
                        .await?
                    {
                        self.services
                            .metrics
                            .count_filter("initializers", "unhidden");
                    }
                }
                Some(ReconcileAction::Delete) => {
                    // Before the owner's controller can learn of the delete.
                    let refused = Manifest::Json(object.clone());
                    self.owners.observe(resource, &refused).await;
                    if object_ref.delete(upstream, &object).await? {
                        self.services
                            .metrics
                            .count_filter("initializers", "deleted");
                        Owners::report_refusal(upstream, &object).await;
                    }
                }
                Some(ReconcileAction::TimeOut(name, marks)) => {
                    if object_ref.mark(upstream, &object, &marks).await? {
                        tracing::warn!("the initializer {name} timed out on {}", object_ref.path());
                        let is_fatal = marks.failure.is_some();
                        (self.services.metrics.initializers).count_timeout(&rules, &name, is_fatal);
                    }
                }
            }
        }
        Err(contended(object_ref))
    }
}

type WatchEvent = watcher::Result<watcher::Event<DynamicObject>>;

async fn observe(
    context: Arc<(Arc<InitializerController>, Resource)>,
    event: WatchEvent,
) -> WatchEvent {
    if let Ok(watcher::Event::Apply(object) | watcher::Event::InitApply(object)) = &event {
        let object = Manifest::Json(json!({"metadata": object.metadata}));
        context.0.owners.observe(context.1.name(), &object).await;
    }
    event
}

async fn reconcile(
    object: Arc<DynamicObject>,
    context: Arc<(Arc<InitializerController>, Resource)>,
) -> Result<Action, std::convert::Infallible> {
    let ((controller, resource), object) = (&*context, json!({"metadata": object.metadata}));
    let Some(pending) = PendingObject::of(&object) else {
        return Ok(Action::await_change());
    };
    let (rules, name, now) = (
        controller.services.rules.get(),
        resource.name(),
        Timestamp::now(),
    );
    if pending.next_action(rules.config(), name, now).is_some()
        || controller.is_birth_check_due(&object).await
    {
        controller.settle(ObjectRef::of(resource, &object)).await;
        // It may stay for good.
        let is_unknown = controller.births.known(&object).await == Some(Birth::Unknown);
        return Ok(Action::requeue(if is_unknown { DISCOVERY } else { RETRY }));
    }
    // Capped, since the deadline is by the wall clock, which may jump.
    let left = pending.time_left(rules.config(), name, now);
    Ok(Action::requeue(left.unwrap_or(DISCOVERY).min(DISCOVERY)))
}
