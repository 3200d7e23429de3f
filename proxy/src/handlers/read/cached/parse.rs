//! Reading a request as one that a store could answer, and checking that a store is sure to answer
//! it as the apiserver would.

use kubeveil_cache::selector::{NAME_FIELD, NAMESPACE_FIELD, Selector, Term};
use kubeveil_cache::wire::Encoding;

use crate::handlers::read::cacheable;
use crate::handlers::read::options::{Options, Version, VersionAndPaging};
use crate::handlers::read::{Read, stale_if_error};
use crate::render::RowObject;
use crate::request::{Format, Offer, Verb, View};
use crate::resource::{Description, Forwarded, Lookup, Need, PAGE};
use crate::telemetry::cache_status::{Bypass, require};
use crate::upstream::{Collection, Form};

/// A read in a form that a store could answer.
pub struct Parsed<'a> {
    pub selector: Selector,
    pub paging: &'a VersionAndPaging,
    pub options: Options,
    pub key: Collection,
    /// The least that the store must have of each object.
    pub form: Form,
    /// Whether the reply has only the metadata of its objects.
    pub(super) shows_metadata: bool,
    pub(super) drops_managed_fields: bool,
    /// What the rows carry, if it is a Table.
    pub(super) row_object: RowObject,
}

pub fn parse<'a>(read: &'a Read<'_>) -> Result<Parsed<'a>, Bypass> {
    let (request, info) = (read.request, &read.request.info);
    let mut options = cacheable::options(info, &request.query, &request.rules)?;
    require(!request.is_upgrade(), Bypass::Upgrade)?;
    let paging = read.paging.as_ref().ok_or(Bypass::Parameter)?;
    let (offer, form) = negotiate(read, &options.fields)?;
    let row_object = match form {
        Form::Table => RowObject::of(&request.query).ok_or(Bypass::Parameter)?,
        _ => RowObject::Metadata,
    };
    require(!request.caller.is_anonymous(), Bypass::Unauthorized)?;
    Ok(Parsed {
        selector: (read.plan).selector(&info.namespace, std::mem::take(&mut options.fields)),
        paging,
        options,
        key: Collection {
            encoding: offer.format.encoding(),
            ..Collection::json(info.resource.clone())
        },
        form,
        shows_metadata: offer.view != View::Whole && row_object != RowObject::Whole,
        drops_managed_fields: offer.drops_managed_fields,
        row_object,
    })
}

/// The first media type that the apiserver could serve too, and the form that it takes.
fn negotiate(read: &Read<'_>, fields: &[Term]) -> Result<(Offer, Form), Bypass> {
    let (info, plan) = (&read.request.info, &read.plan);
    let is_identity = |term: &Term| term.key == NAME_FIELD || term.key == NAMESPACE_FIELD;
    let needs_whole = plan.needs_whole_object() || !fields.iter().all(is_identity);
    let metadata_view = View::of(true, info.verb == Verb::List);
    for offer in read.request.accept.certain() {
        let form = match offer.view {
            _ if offer.format == Format::Yaml || offer.is_pretty => break,
            View::Table if offer.format != Format::Json => break,
            View::Table if offer.is_beta => return Err(Bypass::Table),
            View::Table => Form::Table,
            View::Whole => Form::Whole,
            view if view != metadata_view || offer.is_beta => break,
            _ => Form::of(!needs_whole),
        };
        let encoding = offer.format.encoding();
        let exists =
            encoding == Encoding::Json || form == Form::Metadata || info.resource.is_built_in();
        if exists && plan.works_in(encoding) {
            return Ok((offer, form));
        }
    }
    Err(Bypass::MediaType)
}

impl Parsed<'_> {
    /// The name that the apiserver takes a list or a watch to be about. It is the first in sorted
    /// order, and only one that suits a path.
    pub fn authorized_name(&self, read: &Read<'_>) -> Result<&str, Bypass> {
        let name = self.selector.required_field(NAME_FIELD).unwrap_or("");
        let mut named = (self.selector.fields.iter()).filter(|term| term.key == NAME_FIELD);
        let is_odd =
            named.nth(1).is_some() || matches!(name, "." | "..") || name.contains(['/', '%']);
        let is_plain = !is_odd || !read.request.info.name.is_empty();
        is_plain.then_some(name).ok_or(Bypass::Selector)
    }

    pub fn lookup<'a>(&self, read: &'a Read<'_>) -> Lookup<'a> {
        let (request, info) = (read.request, &read.request.info);
        let need = match self.paging.version {
            Version::Exactly(version) if info.verb == Verb::Watch => Need::ChangesAfter(version),
            Version::Exactly(version) => Need::Exactly(version),
            Version::AtLeast(version) => Need::AtLeast(version),
            Version::Fresh => Need::Fresh {
                max_staleness: read.max_staleness(request.resource()),
                object: (info.verb == Verb::Get).then_some((&info.namespace, &info.name)),
            },
        };
        let (store, forwarded) = ((self.key.clone(), self.form), self.forwarded(read));
        let mut lookup = Lookup::new(read.registry(), store, &info.namespace, need, forwarded);
        if stale_if_error(request).is_some() {
            lookup.keep_for_outage();
            // A forwarded watch would end with the apiserver.
            if info.verb == Verb::Watch {
                lookup.insist();
            }
        }
        (lookup.by(request.caller.fingerprint)).stale(request.caller.stale_if_error)
    }

    fn forwarded(&self, read: &Read<'_>) -> Forwarded {
        let (info, plan, paging) = (&read.request.info, &read.plan, self.paging);
        let is_watch = info.verb == Verb::Watch;
        // A client that asks for pages this large is taken to read them all.
        let reads_all = info.namespace.is_empty()
            && ["labelSelector", "fieldSelector"]
                .iter()
                .all(|it| read.request.query.text(it).is_empty())
            && paging.limit.is_none_or(|it| it >= PAGE)
            && !matches!(paging.version, Version::Exactly(_));
        match info.verb {
            Verb::Get => Forwarded::Object,
            // A forwarded watch cannot tell which relabels concern it.
            _ if is_watch && plan.overlay().reads_namespaces() => Forwarded::Unfiltered,
            _ if plan.has_derived_terms() => match is_watch || info.namespace.is_empty() {
                true => Forwarded::Unfiltered,
                false => Forwarded::UnfilteredNamespace,
            },
            _ if reads_all && info.name.is_empty() => Forwarded::Everything,
            _ => Forwarded::Selection,
        }
    }

    pub(super) fn check_fit(
        &self,
        read: &Read<'_>,
        description: &Description,
    ) -> Result<(), Bypass> {
        let info = &read.request.info;
        require(description.rules == *read.plan.rules(), Bypass::Filling)?;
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
        let lacks_bookmark =
            self.form == Form::Table && (description.table.iter()).any(|it| it.bookmark.is_none());
        require(
            !(lacks_bookmark && self.options.wants_bookmarks),
            Bypass::Table,
        )
    }
}
