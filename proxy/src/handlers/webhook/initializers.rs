//! `/initializers`: a create that bypassed the proxy gets the marks too.
//!
//! One that came through the proxy looks the same, so the outcome depends only on the object and
//! on its creator's rights, and a second review changes nothing.

use http::Method;
use kubeveil_filters::initializers::{
    carries_marks, drop_inherited_marks, mark_new, own_list, record_opt_out, take_opt_out,
};
use kubeveil_filters::{Manifest, Rules, Status, profiles};
use serde_json::{Value, json};

use super::{AdmissionRequest, Result, Verdict, WebhookHandler};
use crate::auth::Caller;
use crate::controllers::FIELD_MANAGER;
use crate::handlers::{ApiError, new_object};
use crate::upstream::{Flow, JSON, SUBJECT_REVIEWS, UpstreamRequest};

const SEE_EVENTS: &str = "an initializer refused one; see the owner's Events";

fn refuse<T>(status: Status) -> Result<T> {
    Err(ApiError::Denied("initializers", status))
}

impl WebhookHandler {
    pub(super) async fn initialize(&self, request: &AdmissionRequest) -> Result<Verdict> {
        let mut object = Manifest::Json(request.object.clone());
        let _seat = self.services.upstream.queue.enter(Flow::Admission).await;
        if self.is_own(request).await {
            return Ok(Verdict::Unchanged);
        }
        match (self.admit(request, &mut object).await, object) {
            (Ok(()), Manifest::Json(object)) => Ok(Verdict::Changed(object, Vec::new())),
            (Err(ApiError::Denied(filter, status)), _) => {
                self.services.metrics.count_filter(filter, "refused");
                Ok(Verdict::Refused(status))
            }
            (outcome, _) => outcome.map(|()| Verdict::Unchanged),
        }
    }

    async fn admit(&self, request: &AdmissionRequest, object: &mut Manifest) -> Result<()> {
        let (rules, resource, owners) = (
            self.services.rules.get(),
            request.resource(),
            &self.initializers.owners,
        );
        let resource = resource.name();
        let place = (resource, request.namespace.as_str());
        new_object::check_owner(&self.initializers, &rules, place, object).await?;
        if !request.creates() || !rules.of(resource).has_initializers() {
            return Ok(());
        }
        drop_inherited_marks(resource, object)?;
        let was_marked = carries_marks(object);
        let pending = self.list_of(request, &rules, object).await?;
        if !pending.is_empty() {
            if owners.recent_refusal(resource, object).await.is_some() {
                return refuse(new_object::back_off(resource, object, SEE_EVENTS));
            }
            if !was_marked {
                self.services.metrics.count_filter("initializers", "marked");
            }
        }
        Ok(mark_new(object, pending, resource == "pods")?)
    }

    /// The initializers that `object` is to wait for.
    async fn list_of(
        &self,
        request: &AdmissionRequest,
        rules: &Rules,
        object: &mut Manifest,
    ) -> Result<Vec<String>> {
        let resource = request.resource();
        let (resource, is_namespace) = (resource.name(), resource.name() == "namespaces");
        // A review gives a Namespace as its own namespace.
        let namespace = if is_namespace { "" } else { &request.namespace };
        let mut by_rules =
            match new_object::by_cached_rules(&self.registry, rules, resource, namespace, object) {
                Some(list) => list,
                None => {
                    new_object::by_rules(&self.registry, rules, resource, namespace, object).await?
                }
            };
        let is_noted = take_opt_out(object)?;
        let own = match carries_marks(object).then(|| own_list(object)).transpose() {
            Ok(own) => own.flatten(),
            Err(cause) => return refuse(Status::invalid(object.kind(), object.name(), cause)),
        };
        let has_profiles = is_namespace && !rules.config().namespaces.profiles.is_empty();
        let first = own.iter().flatten().next();
        if has_profiles && first.is_some_and(|it| it == profiles::INITIALIZER) {
            by_rules.insert(0, profiles::INITIALIZER.to_owned());
        }
        let is_brought = own.is_some();
        let Some(own) = own.or(is_noted.then(Vec::new)) else {
            return Ok(by_rules);
        };
        if own != by_rules
            && !self
                .may_initialize(request, namespace, object.name())
                .await?
        {
            // The proxy made another list from the rules if an earlier webhook has changed a label since.
            let is_from_rules = !own.is_empty()
                && own
                    .iter()
                    .all(|it| rules.has_initializer(it) || by_rules.contains(it));
            return match is_brought && !is_from_rules {
                true => refuse(new_object::needs_initialize(
                    resource,
                    "",
                    "create with initializers",
                )),
                false => Ok(by_rules),
            };
        }
        if own.is_empty() {
            record_opt_out(object)?;
        }
        Ok(own)
    }

    async fn may_initialize(
        &self,
        request: &AdmissionRequest,
        namespace: &str,
        name: &str,
    ) -> Result<bool> {
        let (user, resource) = (&request.user_info, &request.resource);
        if user.username.as_ref().is_none_or(String::is_empty) {
            return Ok(false);
        }
        let review = json!({"spec": {
            "user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra,
            "resourceAttributes": {
                "verb": "initialize", "group": resource.group, "version": resource.version,
                "resource": resource.resource, "namespace": namespace, "name": name,
            },
        }});
        self.services.metrics.reviews.inc();
        let outgoing =
            UpstreamRequest::new(Method::POST, SUBJECT_REVIEWS).body(JSON, review.to_string());
        let answer: Value = self
            .services
            .upstream
            .fetch_own(outgoing)
            .await?
            .success()?
            .json()?;
        Ok(answer["status"]["allowed"] == true)
    }

    /// Whether the proxy made this object for itself. Others may share its identity, as on a laptop.
    async fn is_own(&self, request: &AdmissionRequest) -> bool {
        let mut managers = request.object["metadata"]["managedFields"]
            .as_array()
            .into_iter()
            .flatten();
        managers.any(|it| it["manager"] == FIELD_MANAGER)
            && (self.authorizer.authenticator.name(&Caller::own()).await)
                .is_some_and(|own| Some(own) == request.user_info.username)
    }
}
