//! Reading a request as one that a store could answer, and checking that a store is sure to answer
//! it as the apiserver would.

use std::time::Duration;

use http::header::CACHE_CONTROL;
use kubeveil_cache::selector::{NAME_FIELD, NAMESPACE_FIELD, Selector, Term};
use kubeveil_cache::wire::Encoding;

use super::Output;
use crate::cacher::{CachedResource, Form, Selection, StoreKey};
use crate::handlers::read::Read;
use crate::handlers::read::options::{Options, Version, VersionAndPaging};
use crate::render::RowObject;
use crate::request::{Format, Verb, View};
use crate::telemetry::cache_status::Bypass;

/// A read in a form that a store could answer.
pub struct Parsed<'a> {
    pub selector: Selector,
    pub paging: &'a VersionAndPaging,
    pub options: Options,
    pub key: StoreKey,
    pub(super) output: Output,
}

pub(super) fn require(holds: bool, otherwise: Bypass) -> Result<(), Bypass> {
    holds.then_some(()).ok_or(otherwise)
}

pub(in crate::handlers::read) fn parse<'a>(read: &'a Read<'_>) -> Result<Parsed<'a>, Bypass> {
    let (request, info) = (read.request, &read.request.info);
    require(info.subresource.is_empty(), Bypass::Subresource)?;
    require(info.is_canonical, Bypass::Path)?;
    require(!request.is_upgrade(), Bypass::Upgrade)?;
    require(request.rules.may_cache(request.resource()), Bypass::Never)?;
    let mut options = Options::parse(info, &request.query)?;
    let paging = read.paging.as_ref().ok_or(Bypass::Parameter)?;
    let (key, output) = store_for(read, &options.fields)?;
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
            let output = Output {
                cuts_to_metadata,
                drops_managed_fields: offer.drops_managed_fields,
                row_object: row_object.unwrap_or(RowObject::Metadata),
            };
            return Ok((
                StoreKey {
                    encoding,
                    form,
                    ..StoreKey::json(info.resource.clone())
                },
                output,
            ));
        }
    }
    Err(Bypass::MediaType)
}

impl Parsed<'_> {
    /// The name that the apiserver takes a list or a watch to be about. It is the first in sorted
    /// order, and only one that suits a path.
    pub(in crate::handlers::read) fn authorized_name(
        &self,
        read: &Read<'_>,
    ) -> Result<&str, Bypass> {
        let name = self.selector.required_field(NAME_FIELD).unwrap_or("");
        let mut named = (self.selector.fields.iter()).filter(|term| term.key == NAME_FIELD);
        let is_odd =
            named.nth(1).is_some() || matches!(name, "." | "..") || name.contains(['/', '%']);
        require(
            !is_odd || !read.request.info.name.is_empty(),
            Bypass::Selector,
        )?;
        Ok(name)
    }

    /// What the apiserver would have to select for it.
    pub(super) fn selection(&self, read: &Read<'_>) -> Selection {
        let info = &read.request.info;
        if read.plan.has_derived_terms() || !info.name.is_empty() {
            return Selection::of(&info.namespace, &info.name);
        }
        let (mut selection, (labels, fields)) =
            (Selection::of(&info.namespace, ""), read.selectors());
        (selection.scope.labels, selection.scope.fields) = (labels, fields.into_owned());
        selection.selector = self.selector.clone();
        selection
    }

    /// Zero if it must be linearizable.
    pub(super) fn max_staleness(&self, read: &Read<'_>) -> Duration {
        let request = read.request;
        let allowed = *request.rules.config().cache.max_staleness;
        let wants_proof = || {
            let values = request.head.headers.get_all(CACHE_CONTROL).iter();
            let mut directives = values.flat_map(|it| it.to_str().unwrap_or("").split(','));
            directives.any(|it| it.trim().eq_ignore_ascii_case("no-cache"))
        };
        match allowed.is_zero()
            || !self.key.may_be_bounded()
            || self.paging.version != Version::Fresh
            || wants_proof()
            || (request.upstream.marks).is_in_doubt(&request.caller.credentials, request.resource())
        {
            true => Duration::ZERO,
            false => allowed,
        }
    }

    /// False for a get whose every proof costs as much as forwarding it. That starts no fill.
    pub(in crate::handlers::read) fn can_hit_alone(&self, read: &Read<'_>) -> bool {
        let is_fresh_get =
            read.request.info.verb == Verb::Get && self.paging.version == Version::Fresh;
        !is_fresh_get || read.cacher().has_etcd() || !self.max_staleness(read).is_zero()
    }

    pub(super) fn check_fit(&self, read: &Read<'_>, cached: &CachedResource) -> Result<(), Bypass> {
        let (info, description) = (&read.request.info, &cached.description);
        require(cached.rules == *read.plan.rules(), Bypass::Filling)?;
        require(!cached.is_stale(), Bypass::FeedDown)?;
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
        require(self.selector.fields.iter().all(has_field), Bypass::Selector)?;
        let is_supported = !self.options.is_watch_list || description.has_watch_list;
        require(is_supported, Bypass::Parameter)?;
        // A bookmark is a row too, which only the apiserver can show.
        let lacks_bookmark = (cached.table.as_ref()).is_some_and(|it| it.bookmark.is_none());
        require(
            !(lacks_bookmark && self.options.wants_bookmarks),
            Bypass::Table,
        )
    }
}
