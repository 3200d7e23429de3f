//! Making and removing the objects of a profile.

use kubeveil_filters::config::{Name, ObjectTemplate, Profile};
use kubeveil_filters::profiles::{
    Bindings, Live, MADE_BY, MADE_FOR, ManagedObject, ProfileStatus, REQUESTED_BY, State,
};
use serde_json::{Value, json};

use super::Controller;
use crate::controllers::api::{FIELD_MANAGER, digest};
use crate::controllers::initializers::CREATE_ONLY;
use crate::controllers::{ControllerError, Result};
use crate::request::{Query, Resource, name_selector};
use crate::upstream::Form;

/// Whoever changes or removes a field takes it from kubeveil's entry in `managedFields`. So this
/// shows drift without comparing values, which the apiserver defaults and rewrites.
fn fingerprint(wanted: &Live, live: &Live) -> String {
    let mut managers = live.0["metadata"]["managedFields"]
        .as_array()
        .into_iter()
        .flatten();
    let own = managers.find(|it| it["manager"] == FIELD_MANAGER && it["operation"] == "Apply");
    digest(&json!([
        wanted.0,
        live.meta("uid"),
        own.map(|it| &it["fieldsV1"])
    ]))
}

fn path_of(managed: &ManagedObject) -> String {
    let (plural, group) = (managed.resource.split_once('.')).unwrap_or((&managed.resource, ""));
    Resource::new(group, &managed.version, plural).path(&managed.namespace, &managed.name)
}

impl Controller<'_> {
    /// The object that `template` gives, and its record in the profile's status.
    pub(super) async fn locate(
        &self,
        template: &ObjectTemplate,
        bindings: &Bindings,
        profile: &Profile,
        entry: &ProfileStatus,
        namespace: &str,
    ) -> Result<(ManagedObject, Live)> {
        let object = bindings.object(template, profile, entry, namespace);
        let mut object = object.map_err(ControllerError::invalid)?;
        let found = (self.api.0).discover_kind(&template.api_version, &template.kind);
        let found = found.await?;
        let (resource, is_namespaced) = (found.resource, found.is_namespaced);
        let home = match object.meta("namespace") {
            _ if !is_namespaced => "",
            "" => namespace,
            chosen => chosen,
        };
        let managed =
            entry.managed_object(resource.name(), resource.version(), home, object.name());
        // The apiserver answers 400 for these, so their record could never be removed.
        if managed.name.contains(['/', '%'])
            || matches!(&*managed.name, "." | "..")
            || (is_namespaced && !Name::is_legal(home))
        {
            return Err(ControllerError::invalid(format!(
                "{managed} is no legal name"
            )));
        }
        if is_namespaced {
            object.0["metadata"]["namespace"] = managed.namespace.clone().into();
        }
        Ok((managed, object))
    }

    /// Creates the object or brings it into line. Returns false if it exists but is not this
    /// profile's to change.
    pub(super) async fn ensure(&self, managed: &mut ManagedObject, wanted: &Live) -> Result<bool> {
        let path = path_of(managed);
        let mut live = self.api.get(&path).await?;
        if let Some(live) = &live {
            let (profile, requester) = (wanted.label(MADE_BY), wanted.annotation(REQUESTED_BY));
            // An object whose name stays the same follows its requester to the new namespace.
            let follows = !requester.is_empty() && live.annotation(REQUESTED_BY) == requester;
            let namespace = if follows { live } else { wanted }.label(MADE_FOR);
            if !live.belongs_to(profile, namespace) {
                return Ok(false);
            }
            if live.is_deleting() {
                return Err(ControllerError::invalid(
                    "it is being deleted, and will be made again",
                ));
            }
            if fingerprint(wanted, live) == managed.applied {
                return Ok(true);
            }
        }
        // A binding's role cannot change, so it is made anew, as `kubectl auth reconcile` does.
        let is_binding = managed
            .resource
            .ends_with("rolebindings.rbac.authorization.k8s.io");
        let has_other_role = |live: &mut Live| {
            is_binding
                && ["kind", "name"]
                    .iter()
                    .any(|key| live.0["roleRef"][key] != wanted.0["roleRef"][key])
        };
        if let Some(old) = live.take_if(has_other_role) {
            self.api.delete(&path, &old).await?;
        }
        let mut object = wanted.0.clone();
        // So that it cannot take over an object that someone made since the read.
        let version = live
            .as_ref()
            .map_or(CREATE_ONLY, |it| it.meta("resourceVersion"));
        object["metadata"]["resourceVersion"] = version.into();
        managed.applied = fingerprint(wanted, &self.api.apply(&path, object).await?);
        self.services.metrics.count_filter("profiles", "applied");
        Ok(true)
    }

    /// Deletes the object if it still is this profile's, for this namespace. One that another
    /// namespace needs too is handed over instead.
    pub(super) async fn remove(
        &self,
        managed: &ManagedObject,
        profile: &str,
        namespace: &str,
    ) -> Result<()> {
        let _alone = self.removing.lock().await;
        let path = path_of(managed);
        let live = self.api.get(&path).await?;
        let Some(live) = live.filter(|it| it.belongs_to(profile, namespace) && !it.is_deleting())
        else {
            return Ok(());
        };
        match self.next_owner(managed, profile, namespace).await? {
            Some(labels) => {
                let metadata = json!({"labels": labels, "annotations": {REQUESTED_BY: null}});
                self.api.patch(&path, &live, metadata).await?;
            }
            None => {
                self.api.delete(&path, &live).await?;
                self.services.metrics.count_filter("profiles", "removed");
            }
        }
        Ok(())
    }

    /// The marks of another profile or namespace that lists the object.
    async fn next_owner(
        &self,
        managed: &ManagedObject,
        profile: &str,
        namespace: &str,
    ) -> Result<Option<Value>> {
        let mut query = Query::default();
        // Only an object outside its namespace is worth a list of them all.
        if managed.namespace == namespace {
            query = query.with_field_term(&name_selector(namespace));
        }
        let all = self
            .api
            .list(Resource::namespaces(), Form::Metadata, query)
            .await?;
        for other in all.iter().filter(|it| !it.is_deleting()) {
            for (name, entry) in other.metadata().statuses().unwrap_or_default() {
                if (&*name, other.name()) != (profile, namespace)
                    && entry.state != State::Retiring
                    && entry.objects.iter().any(|it| it.is(managed))
                {
                    return Ok(Some(json!({MADE_BY: name, MADE_FOR: other.name()})));
                }
            }
        }
        Ok(None)
    }
}
