//! What the write path and the webhook both do to a new object.

use std::sync::Arc;

use kubeveil_cache::Object;
use kubeveil_filters::initializers::{NewObject, selects_namespaces};
use kubeveil_filters::{Manifest, Rules, Status};

use super::error::{ApiError, Result};
use crate::controllers::initializers::{BACK_OFF, InitializerController};
use crate::namespaces;
use crate::resource::Registry;

/// The initializers that the rules make `object` wait for.
pub async fn by_rules(
    registry: &Registry,
    rules: &Rules,
    resource: &str,
    namespace: &str,
    object: &Manifest,
) -> Result<Vec<String>> {
    // Read afresh: a namespace is often labelled just before its first object is made.
    let found = match selects_namespaces(rules.config(), resource) && !namespace.is_empty() {
        true => namespaces::fetch(registry, namespace).await?,
        false => None,
    };
    Ok(in_namespace(
        rules,
        resource,
        (namespace, found.as_deref()),
        object,
    ))
}

/// The same by the store of Namespaces, if that shows that `object` waits for any. The apiserver
/// too goes by a cache of them when it decides whether to call a webhook.
pub fn by_cached_rules(
    registry: &Arc<Registry>,
    rules: &Rules,
    resource: &str,
    namespace: &str,
    object: &Manifest,
) -> Option<Vec<String>> {
    let snapshot = selects_namespaces(rules.config(), resource)
        .then(|| namespaces::if_live(&namespaces::entry(registry)))??;
    let found = snapshot.get("", namespace)?;
    Some(in_namespace(
        rules,
        resource,
        (namespace, Some(found)),
        object,
    ))
    .filter(|it| !it.is_empty())
}

fn in_namespace(
    rules: &Rules,
    resource: &str,
    (namespace, found): (&str, Option<&Object>),
    object: &Manifest,
) -> Vec<String> {
    let new = NewObject {
        resource,
        namespace,
        namespace_labels: found.map(Object::labels),
        object,
    };
    new.initializers(rules.config())
}

/// Refuses a new or newly adopted `object` whose controlling owner is pending.
pub async fn check_owner(
    initializers: &InitializerController,
    rules: &Rules,
    (resource, namespace): (&str, &str),
    object: &Manifest,
) -> Result<()> {
    let (owners, upstream) = (&initializers.owners, &initializers.services.upstream);
    let is_pending = (owners.is_pending(upstream, rules, (resource, namespace), object)).await?;
    let Some(owner) = object.controller().filter(|_| is_pending) else {
        return Ok(());
    };
    let why = format!(
        "its owner, the {} {:?}, is not initialized",
        owner.kind, owner.name
    );
    let refusal = Status::forbidden(resource, object.name(), &why);
    Err(ApiError::Denied("initializers", refusal))
}

pub fn needs_initialize(resource: &str, name: &str, what: &str) -> Status {
    Status::forbidden(
        resource,
        name,
        &format!("{what} denied: it needs the verb \"initialize\""),
    )
}

/// The refusal that makes a controller back off.
pub fn back_off(resource: &str, object: &Manifest, cause: &str) -> Status {
    let why = format!("its owner may create no more for up to {BACK_OFF:?}, because {cause}");
    Status::forbidden(resource, object.name(), &why)
}
