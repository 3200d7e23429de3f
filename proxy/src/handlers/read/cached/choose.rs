//! Choosing the store for a read, or finding that none is sure to answer as the apiserver would.

use std::time::Duration;

use kubeveil_cache::ComputedValue;
use kubeveil_cache::selector::{NAME_FIELD, NAMESPACE_FIELD, Selector, Term};
use kubeveil_cache::wire::Encoding;
use kubeveil_filters::BadTerm;

use super::{CachedRead, Output};
use crate::base::cache_status::Bypass;
use crate::base::request::{Format, Verb, View};
use crate::cacher::{CachedResource, Form, StoreKey};
use crate::handlers::ApiError;
use crate::handlers::read::options::{Options, Version, VersionAndPaging};
use crate::handlers::read::{Miss, Read};
use crate::render::RowObject;

/// A watch that is forwarded stays with the apiserver for minutes, so it is worth a short wait.
const WATCH_WAITS_FOR_FILL: Duration = Duration::from_secs(1);
/// Forwarding a derived selector costs as much as the fill itself.
const DERIVED_WAITS_FOR_FILL: Duration = Duration::from_secs(20);

/// A read in a form that a store could answer.
pub(super) struct Parsed<'a> {
    pub selector: Selector,
    paging: &'a VersionAndPaging,
    options: Options,
    key: StoreKey,
    output: Output,
}

fn require(holds: bool, otherwise: Bypass) -> Result<(), Bypass> {
    holds.then_some(()).ok_or(otherwise)
}

pub(super) fn parse<'a>(read: &'a Read<'_>) -> Result<Parsed<'a>, Bypass> {
    let (request, info) = (read.request, &read.request.info);
    require(info.subresource.is_empty(), Bypass::Subresource)?;
    require(info.is_canonical, Bypass::Path)?;
    require(!request.is_upgrade(), Bypass::Upgrade)?;
    require(request.rules.may_cache(request.resource()), Bypass::Never)?;
    let mut options = Options::parse(info, &request.query)?;
    let paging = read.paging.as_ref().ok_or(Bypass::Parameter)?;
    let (key, output) = store_for(read, &options.fields)?;
    let is_fresh_get = info.verb == Verb::Get && paging.version == Version::Fresh;
    require(!is_fresh_get || read.cacher().has_etcd(), Bypass::Unproven)?;
    let selector = (read.plan).selector(&info.namespace, std::mem::take(&mut options.fields));
    Ok(Parsed {
        selector,
        paging,
        options,
        key,
        output,
    })
}

/// The store for the first media type that the apiserver could serve too.
fn store_for(read: &Read<'_>, fields: &[Term]) -> Result<(StoreKey, Output), Bypass> {
    let (info, plan) = (&read.request.info, &read.plan);
    let is_identity = |term: &Term| term.key == NAME_FIELD || term.key == NAMESPACE_FIELD;
    let needs_whole = plan.needs_whole_object() || !fields.iter().all(is_identity);
    let metadata_view = View::of(true, info.verb == Verb::List);
    for offer in read.request.accept.certain() {
        let row_object = RowObject::of(&read.request.query);
        let (form, cuts_to_metadata) = match offer.view {
            _ if offer.format == Format::Yaml || offer.is_pretty => break,
            View::Table if offer.format != Format::Json => break,
            View::Table if offer.is_beta => return Err(Bypass::Table),
            View::Table => (
                Form::Table,
                row_object.ok_or(Bypass::Parameter)? != RowObject::Whole,
            ),
            View::Whole => (Form::Whole, false),
            view if view != metadata_view || offer.is_beta => break,
            _ => (Form::of(!needs_whole), needs_whole),
        };
        let encoding = offer.format.encoding();
        let exists =
            encoding == Encoding::Json || form == Form::Metadata || info.resource.is_built_in();
        if exists && plan.works_in(encoding) {
            let resource = info.resource.clone();
            let output = Output {
                cuts_to_metadata,
                drops_managed_fields: offer.drops_managed_fields,
                row_object: row_object.unwrap_or(RowObject::Metadata),
            };
            return Ok((
                StoreKey {
                    resource,
                    encoding,
                    form,
                },
                output,
            ));
        }
    }
    Err(Bypass::MediaType)
}

pub(super) async fn store<'a>(
    read: &'a Read<'a>,
    parsed: Parsed<'a>,
    is_per_namespace: bool,
) -> Result<CachedRead<'a>, Miss> {
    let Parsed {
        selector,
        paging,
        options,
        key,
        output,
    } = parsed;
    let (cacher, plan, info) = (read.cacher(), &read.plan, &read.request.info);

    let wait = match info.verb {
        _ if plan.has_derived_terms() => DERIVED_WAITS_FOR_FILL,
        Verb::Watch => WATCH_WAITS_FOR_FILL,
        _ => Duration::ZERO,
    };

    let cached = cacher.open(&key)?.serving_within(wait).await?;
    require(cached.rules == *plan.rules(), Bypass::Filling)?;
    require(!cached.is_stale(), Bypass::FeedDown)?;

    let description = &cached.description;
    let fits_scope = match description.is_namespaced {
        true => !info.namespace.is_empty() || info.name.is_empty(),
        false => info.namespace.is_empty(),
    };
    require(fits_scope, Bypass::Path)?;
    let has_field = |term: &Term| match term.key.as_str() {
        NAME_FIELD => true,
        NAMESPACE_FIELD => description.selects_namespace,
        name => description.fields.iter().any(|field| field.name() == name),
    };
    require(selector.fields.iter().all(has_field), Bypass::Selector)?;
    let is_supported = !options.is_watch_list || description.has_watch_list;
    require(is_supported, Bypass::Parameter)?;
    // A bookmark is a row too, which only the apiserver can show.
    let lacks_bookmark = (cached.table.as_ref()).is_some_and(|it| it.bookmark.is_none());
    require(!(lacks_bookmark && options.wants_bookmarks), Bypass::Table)?;
    if !selector.computed.is_empty() {
        Box::pin(index(&cached, &selector)).await?;
    }
    Ok(CachedRead {
        read,
        paging,
        options,
        selector,
        cached,
        output,
        is_per_namespace,
    })
}

/// Indexes the selector's computed labels on their first use.
async fn index(cached: &CachedResource, selector: &Selector) -> Result<(), ApiError> {
    for (label, _) in &selector.computed {
        if !cached.store.uses_index(label.key()) {
            // One at a time: concurrent readers then build their index once, and take one core at most.
            let _permit = cached.indexing.lock().await;
            if !cached.store.uses_index(label.key()) {
                let (store, label) = (cached.store.clone(), label.clone());
                // Without the index, the query scans.
                let _ = tokio::task::spawn_blocking(move || store.index(&label)).await;
            }
        }
        // Objects that the caller may not read must neither fail the query nor show through it.
        let snapshot = cached.store.snapshot();
        if snapshot.names_composite(label.key()) == Some(true) {
            let readable = Selector {
                computed: Vec::new(),
                ..selector.clone()
            };
            let objects = snapshot.select(&readable, None, None).objects;
            if (objects.iter()).any(|it| matches!(it.computed(&**label), ComputedValue::Composite))
            {
                return Err(BadTerm::Composite(label.key().to_string()).into());
            }
        }
    }
    Ok(())
}
