//! Keeping derived labels out of etcd.

use std::sync::Arc;

use kubeveil_cache::selector::{Operator, Term};
use kubeveil_cache::wire::{Document, Encoding};
use kubeveil_cache::{Ingest, Object};
use kubeveil_filters::derived::{DerivedKeys, Labels, PodTemplate};
use kubeveil_filters::{Cause, Manifest, Payload, Plan, Status};

use super::WriteRequest;
use super::errors::invalid;
use crate::auth::Attributes;
use crate::handlers::context::RequestContext;
use crate::handlers::error::Result;
use crate::namespaces::Namespaces;
use crate::render::Renderer;
use crate::request::Verb;
use crate::resource::{Need, Registry};
use crate::upstream::{Collection, Form};

const FILTER: &str = "derived-labels";
const MAX_WARNINGS: usize = 16;

pub(super) async fn admit(write: &mut WriteRequest<'_>) -> Result<()> {
    let request = write.request;
    if !matches!(request.info.verb, Verb::Create | Verb::Update | Verb::Patch)
        || !request.info.carries_object()
    {
        return Ok(());
    }
    let names_built_in = DerivedKeys::may_occur_in(write.original_body());
    let keys = DerivedKeys(request.resource_rules());
    if keys.are_configured() || names_built_in {
        strip(write, keys).await?;
    }
    let pod_keys = DerivedKeys(request.rules.of("pods"));
    match PodTemplate::of(request.resource()).filter(|_| request.info.subresource.is_empty()) {
        Some(template) if pod_keys.are_configured() || names_built_in => {
            check_template(write, template, pod_keys).await
        }
        _ => Ok(()),
    }
}

async fn strip(write: &mut WriteRequest<'_>, keys: DerivedKeys<'_>) -> Result<()> {
    let (request, registry) = (write.request, &write.handler.registry);
    let payload = write.payload()?;
    if !keys.are_touched_by(payload) {
        return Ok(());
    }
    let set = payload
        .manifest()
        .map(|it| keys.set_by(it))
        .unwrap_or_default();
    let is_whole = matches!(payload, Payload::Object(_) | Payload::Apply(_));
    let current = match cached_version(registry, request, payload) {
        _ if request.info.verb == Verb::Create => None,
        // Built-in keys may need more of the object than a store has.
        Some(cached) if set.keys().all(|key| keys.is_configured(key)) => Some(cached),
        _ => (write.stored().await?.map(|it| ingest(request, &it.json))).transpose()?,
    };
    let Some(current) = current else {
        return match is_whole {
            true => strip_create(write, keys, set).await,
            // The apiserver's 404. Sent on, the patch might meet an object that was just made.
            false => Err(Status::not_found(request.resource(), &request.info.name).into()),
        };
    };
    let built_in = comparable_built_ins(request, &set, &current).await?;
    let (shown, shown_labels) = show(registry, request, &current, &built_in).await?;
    if let Payload::Operations(patch) = write.payload()?.clone() {
        let stored = write.stored().await?;
        let Some(Manifest::Json(stored)) = stored.as_ref().map(|it| &it.manifest) else {
            return Ok(());
        };
        let shown = serde_json::from_slice(&shown).unwrap_or_default();
        let (patch, intended) = keys.resolve(&patch, &shown, stored)?;
        *write.payload_mut()? = Payload::Operations(patch);
        write.added_precondition = true;
        warn_of_changes(write, &keys.set_by(&intended), Some(&shown_labels));
        return Ok(());
    }
    // A whole object may just repeat what it was shown; a patch names only what it means to set.
    warn_of_changes(write, &set, is_whole.then_some(&shown_labels));
    let served = current.labels().iter().map(|(key, _)| key);
    let stored = served
        .chain(keys.0.derived_keys())
        .filter_map(|key| Some((key.to_owned(), current.stored_label(key)?.to_owned())));
    let stored: Labels = stored.collect();
    if !is_whole || !set.is_empty() || stored.keys().any(|key| keys.contains(key)) {
        keys.restore(write.payload_mut()?, &stored)?;
    }
    Ok(())
}

/// The built-in labels among `set` whose value may be compared with the one that derives.
async fn comparable_built_ins(
    request: &RequestContext,
    set: &Labels,
    current: &Object,
) -> Result<Labels> {
    let keys = DerivedKeys(request.resource_rules());
    let mut labels = set.clone();
    // What is stored under a built-in key is shown as it is, and may be written back.
    labels
        .retain(|key, value| !keys.is_configured(key) && current.stored_label(key) != Some(value));
    // Otherwise the warning would confirm a guess at any field, to someone who may only write.
    let get = Attributes {
        verb: "get",
        ..Attributes::to(&request.info)
    };
    if !labels.is_empty() && !request.may(&get).await? {
        labels.clear();
    }
    Ok(labels)
}

fn warn_of_changes(write: &mut WriteRequest<'_>, set: &Labels, shown: Option<&Labels>) {
    let is_new =
        |(key, value): &(&String, &String)| shown.is_none_or(|it| it.get(*key) != Some(value));
    for (key, _) in set.iter().filter(is_new).take(MAX_WARNINGS) {
        write
            .handler
            .services
            .metrics
            .count_filter(FILTER, "warned");
        write.warn(format!(
            "the label {key} is derived by kubeveil, so its value was not stored"
        ));
    }
}

/// The object at the very version that a PUT replaces, if a store has it. That spares a read.
fn cached_version(
    registry: &Registry,
    request: &RequestContext,
    payload: &Payload,
) -> Option<Arc<Object>> {
    let Payload::Object(manifest) = payload else {
        return None;
    };
    let version: u64 = manifest.resource_version().parse().ok()?;
    let (info, rules) = (&request.info, request.resource_rules());
    let plan = Plan::unselective(rules);
    [Encoding::Protobuf, Encoding::Json]
        .into_iter()
        .find_map(|encoding| {
            let key = Collection {
                encoding,
                ..Collection::json(info.resource.clone())
            };
            let view = registry
                .entry(&key)
                .filter(|_| plan.works_in(encoding))?
                .view();
            let serving = view.serving(Form::of(!plan.needs_whole_object()))?;
            let object = serving.state.get(&info.namespace, &info.name)?;
            (serving.description.rules == *rules && object.version() == version)
                .then(|| object.clone())
        })
}

fn ingest(request: &RequestContext, json: &[u8]) -> Result<Arc<Object>> {
    let ingest = Ingest::new(
        Encoding::Json,
        Vec::new(),
        Some(request.resource_rules().clone()),
    );
    Ok(Arc::new(ingest.object(json)?))
}

/// `object` as a read that names the keys of `named` would show it, and its labels there.
async fn show(
    registry: &Arc<Registry>,
    request: &RequestContext,
    object: &Object,
    named: &Labels,
) -> Result<(Vec<u8>, Labels)> {
    let term = |key: &String| Term {
        key: key.clone(),
        operator: Operator::Exists,
    };
    let plan = Plan::new(
        request.resource_rules(),
        request.resource(),
        named.keys().map(term).collect(),
    )?;
    // Otherwise a refusal or a warning would confirm a guess at a namespace's label.
    let plan =
        match plan.names_namespace_labels() && !request.may(&Attributes::LIST_NAMESPACES).await? {
            true => Plan::unselective(request.resource_rules()),
            false => plan,
        };
    let namespaces =
        Namespaces::one(registry, &plan, &request.info.namespace, Need::LINEARIZABLE).await?;
    let shown =
        Renderer::new(request.resource(), &plan, false, false).to_vec(object, &namespaces)?;
    let labels = Document::new(object.encoding(), &shown).labels()?;
    let labels = labels
        .iter()
        .map(|(key, value)| (key.into(), value.into()))
        .collect();
    Ok((shown, labels))
}

/// A controller that made an object with one value, and then read another, would make it again. A
/// copy only repeats what was shown of its original, and may not have that value yet.
async fn strip_create(
    write: &mut WriteRequest<'_>,
    keys: DerivedKeys<'_>,
    set: Labels,
) -> Result<()> {
    if set.is_empty() {
        return Ok(());
    }
    let manifest = write.payload()?.manifest();
    let (is_copy, has_controller) = (
        manifest.is_some_and(Manifest::is_copy),
        manifest.is_some_and(Manifest::has_controller),
    );
    keys.restore(write.payload_mut()?, &Labels::new())?;
    // Values derive from the object as it would be stored, defaults and webhooks included.
    let admitted = write.dry_run().await?.success()?;
    let (_, derived) = show(
        &write.handler.registry,
        write.request,
        &*ingest(write.request, &admitted.body)?,
        &set,
    )
    .await?;
    let wrong = set.iter().find(|(key, value)| match derived.get(*key) {
        Some(derived) => derived != *value,
        // Its field may be filled in later, as a pod's node is.
        None => has_controller || !keys.is_configured(key),
    });
    let Some((key, value)) = wrong.filter(|_| !is_copy) else {
        warn_of_changes(write, &set, Some(&derived));
        return Ok(());
    };
    let why = format!("the label {key} is derived by kubeveil, and would have another value");
    let cause = Cause::invalid_value("metadata.labels", value, &why);
    let admitted = Manifest::Json(admitted.json()?);
    Err(invalid(write.request, FILTER, &admitted, cause))
}

async fn check_template(
    write: &mut WriteRequest<'_>,
    template: PodTemplate,
    pod_keys: DerivedKeys<'_>,
) -> Result<()> {
    let request = write.request;
    let result = match write.payload()? {
        Payload::Operations(patch) if template.may_be_changed_by(patch) => {
            write.spell_out().await?;
            let reply = write.dry_run().await?.success()?;
            Manifest::Json(reply.json()?)
        }
        payload => match payload.manifest() {
            Some(manifest) if !template.derived_labels(manifest, pod_keys).is_empty() => {
                manifest.clone()
            }
            _ => return Ok(()),
        },
    };
    let mut labels = template.derived_labels(&result, pod_keys);
    if labels.is_empty() {
        return Ok(());
    }
    // A workload from before the rule can still be scaled, mended and deleted.
    let stored = write.stored().await?;
    if let Some(stored) = &stored {
        let old = template.derived_labels(&stored.manifest, pod_keys);
        labels.retain(|label| !old.contains(label));
    }
    let Some(label) = labels.pop() else {
        return Ok(());
    };

    let why = format!(
        "the label {} is derived for pods by kubeveil, so a template may not set it",
        label.key
    );
    let workload = stored.as_ref().map_or(&result, |it| &it.manifest);
    let cause = Cause::invalid_value(label.field, &label.value, &why);
    Err(invalid(request, FILTER, workload, cause))
}
