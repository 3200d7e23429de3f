//! The cached path: find the store, authorize, prove fresh, select, and stream shared bytes.

mod list;
mod table;
mod watch;
mod watch_stream;

use std::sync::Arc;
use std::time::Duration;

use http::Response;
use http::header::WARNING;
use kubeveil_cache::selector::{NAME_FIELD, NAMESPACE_FIELD, Selector, Term};
use kubeveil_cache::wire::{Encoding, Shape};
use kubeveil_cache::{ComputedValue, Snapshot};
use kubeveil_filters::{BadTerm, Status};

use super::options::{Options, Version};
use super::{Bypass, Miss, Namespaces, Read, Renderer, Source, compress};
use crate::body::{self, Body};
use crate::call::RequestContext;
use crate::error::ApiError;
use crate::freshness::{self, WaitPolicy};
use crate::request::{Format, Verb, View};
use crate::stores::{CachedResource, StoreKey};

/// A watch that is forwarded stays with the apiserver for minutes, so it is worth a short wait.
const WATCH_WAITS_FOR_FILL: Duration = Duration::from_secs(1);
/// Forwarding a derived selector costs as much as the fill itself.
const DERIVED_WAITS_FOR_FILL: Duration = Duration::from_secs(20);

/// How the objects of a store become the reply.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Output {
    AsStored,
    /// Their metadata alone.
    Cut,
    /// The apiserver renders the rows of the objects that the store selects.
    Table,
}

/// An authorized read, and the store that will answer it.
struct Hit<'a> {
    read: &'a Read<'a>,
    options: Options,
    selector: Selector,
    cached: Arc<CachedResource>,
    output: Output,
    /// The caller may read the namespaces that the selector lists, but not the whole cluster.
    is_per_namespace: bool,
}

pub(super) async fn serve(read: &Read<'_>, source: &mut Source) -> Result<Response<Body>, Miss> {
    let hit = Hit::find(read).await?;
    let Some(audit) = &read.call.proxy.audit else {
        return answer(&hit, source).await;
    };
    // What cannot be recorded here goes to the apiserver, and so to its audit log.
    let record = (Box::pin(audit.begin(read.call)).await).ok_or(Bypass::Audit)?;
    let mut answer = answer(&hit, source).await;
    match &mut answer {
        Ok(response) => record.served(response),
        Err(Miss::Refuse(error)) => record.refused(error),
        Err(Miss::Forward(_)) => {}
    }
    answer
}

async fn answer(hit: &Hit<'_>, source: &mut Source) -> Result<Response<Body>, Miss> {
    let read = hit.read;
    *source = match hit.output {
        Output::Table => Source::Forwarded(Bypass::Table),
        _ => Source::Hit,
    };
    let mut response = match read.call.target.verb {
        Verb::Watch => Box::pin(hit.watch(source)).await?,
        Verb::Get => compress(read.call, hit.get().await?),
        _ => compress(read.call, hit.list().await?),
    };
    for warning in hit
        .cached
        .warnings
        .iter()
        .filter(|_| hit.output != Output::Table)
    {
        response.headers_mut().append(WARNING, warning.clone());
    }
    Ok(response)
}

/// The store for the first media type that the apiserver could serve too.
fn choose_store(read: &Read<'_>, fields: &[Term]) -> Result<(StoreKey, Output), Bypass> {
    let (target, plan) = (&read.call.target, &read.plan);
    let is_identity = |term: &Term| term.key == NAME_FIELD || term.key == NAMESPACE_FIELD;
    let needs_whole = plan.needs_whole_object() || !fields.iter().all(is_identity);
    let metadata_view = match target.verb {
        Verb::List => View::MetadataList,
        _ => View::Metadata,
    };
    for offer in read.call.accept.certain() {
        let (is_metadata_only, output) = match offer.view {
            _ if offer.format == Format::Yaml || offer.is_pretty => break,
            View::Table if offer.format != Format::Json => break,
            View::Table if plan.has_derived_terms() => (!needs_whole, Output::Table),
            View::Table => return Err(Bypass::Table),
            View::Whole => (false, Output::AsStored),
            view if view != metadata_view || offer.is_beta => break,
            _ if needs_whole => (false, Output::Cut),
            _ => (true, Output::AsStored),
        };
        let encoding = offer.format.encoding();
        let exists =
            encoding == Encoding::Json || is_metadata_only || target.resource.is_built_in();
        if exists && plan.works_in(encoding) {
            let key = StoreKey {
                resource: target.resource.clone(),
                encoding,
                is_metadata_only,
            };
            return Ok((key, output));
        }
    }
    Err(Bypass::MediaType)
}

impl<'a> Hit<'a> {
    async fn find(read: &'a Read<'a>) -> Result<Self, Miss> {
        let (call, plan) = (read.call, &read.plan);
        let (proxy, target) = (&call.proxy, &call.target);
        let require = |holds: bool, reason: Bypass| holds.then_some(()).ok_or(reason);
        require(target.subresource.is_empty(), Bypass::Subresource)?;
        require(target.is_canonical, Bypass::Path)?;
        require(!call.is_upgrade(), Bypass::Upgrade)?;
        require(call.rules.may_cache(call.resource()), Bypass::Never)?;
        let mut options = Options::parse(target, &call.query)?;
        let (key, output) = choose_store(read, &options.fields)?;
        let is_fresh_get = target.verb == Verb::Get && options.version == Version::Fresh;
        require(!is_fresh_get || proxy.etcd.is_some(), Bypass::Unproven)?;
        let selector = plan.selector(&target.namespace, std::mem::take(&mut options.fields));

        // Before any store is opened, so that a stranger cannot make the proxy fill one.
        let is_per_namespace = authorize(read, &selector).await?;
        let is_table_watch = output == Output::Table && target.verb == Verb::Watch;
        require(!is_table_watch || is_per_namespace, Bypass::Table)?;
        let patience = match target.verb {
            _ if plan.has_derived_terms() => DERIVED_WAITS_FOR_FILL,
            Verb::Watch => WATCH_WAITS_FOR_FILL,
            _ => Duration::ZERO,
        };
        // A Table needs only names, which any store of the resource that has the labels can give.
        let filled = (output == Output::Table).then(|| {
            let mut stores = proxy.stores.representations(&target.resource);
            stores.find(|it| !it.key.is_metadata_only && plan.works_in(it.key.encoding))
        });
        let key = filled.flatten().map_or(key, |cached| cached.key.clone());
        let cached = proxy
            .stores
            .open(proxy, &key)?
            .serving_within(patience)
            .await?;
        require(cached.rules == *plan.rules(), Bypass::Filling)?;
        require(!cached.is_stale(), Bypass::FeedDown)?;

        let description = &cached.description;
        let fits_scope = match description.is_namespaced {
            true => !target.namespace.is_empty() || target.name.is_empty(),
            false => target.namespace.is_empty(),
        };
        require(fits_scope, Bypass::Path)?;
        let has_field = |term: &Term| match term.key.as_str() {
            NAME_FIELD => true,
            NAMESPACE_FIELD => description.selects_namespace,
            name => description.fields.iter().any(|field| field.name() == name),
        };
        require(selector.fields.iter().all(has_field), Bypass::Selector)?;
        require(
            !options.is_watch_list || description.has_watch_list,
            Bypass::Parameter,
        )?;
        if !selector.computed.is_empty() {
            Box::pin(index(&cached, &selector)).await?;
        }
        Ok(Self {
            read,
            options,
            selector,
            cached,
            output,
            is_per_namespace,
        })
    }

    fn patience(&self) -> WaitPolicy {
        let RequestContext { target, query, .. } = self.read.call;
        let narrows = |key| !query.text(key).is_empty();
        let is_narrow = || {
            !target.namespace.is_empty()
                || ["labelSelector", "fieldSelector", "limit"]
                    .into_iter()
                    .any(narrows)
        };
        match target.verb {
            Verb::Get => WaitPolicy::EtcdOnly,
            _ if self.read.plan.has_derived_terms() => WaitPolicy::Full,
            Verb::List if self.options.version == Version::Fresh && is_narrow() => {
                WaitPolicy::BriefUnlessFutile
            }
            _ => WaitPolicy::Brief,
        }
    }

    /// The state that the read asks for.
    async fn snapshot(&self) -> Result<Arc<Snapshot>, Bypass> {
        let (cached, store) = (&self.cached, &self.cached.store);
        let prove = async || {
            let proven = freshness::prove(&self.read.call.proxy, cached, self.patience()).await;
            proven.ok_or(if cached.is_live() {
                Bypass::Unproven
            } else {
                Bypass::FeedDown
            })
        };
        let (version, is_exact) = match self.options.version {
            Version::Fresh => return prove().await,
            Version::AtLeast(version) => (version, false),
            Version::Exactly(version) => (version, true),
        };
        if is_exact && let Some(then) = store.snapshot_at(version) {
            return Ok(then);
        }
        let recent = match cached.known_at(version) {
            Some(recent) => recent,
            None => prove().await?,
        };
        match is_exact {
            _ if recent.version() == version => Ok(recent),
            false if recent.version() > version => Ok(recent),
            _ => store.snapshot_at(version).ok_or(Bypass::History),
        }
    }

    fn renderer(&self) -> Renderer {
        Renderer::new(&self.read.plan, self.output == Output::Cut)
    }

    fn shape(&self) -> Arc<Shape> {
        match self.output {
            Output::Cut => Arc::new(Shape::metadata_only(self.cached.key.encoding)),
            _ => self.cached.shape.clone(),
        }
    }

    async fn get(&self) -> Result<Response<Body>, Miss> {
        let (call, plan) = (self.read.call, &self.read.plan);
        let (namespace, name) = (&call.target.namespace, &call.target.name);
        let snapshot = self.snapshot().await?;
        let object = snapshot.get(namespace, name);
        let object = object.ok_or_else(|| Status::not_found(call.resource(), name))?;
        let mut namespaces = Namespaces::default();
        if plan.overlay().reads_namespaces() {
            let is_fresh = self.options.version == Version::Fresh;
            namespaces = Box::pin(Namespaces::one(&call.proxy, plan, namespace, is_fresh)).await?;
        }
        let mut scratch = Default::default();
        let item = self.renderer().item(object, &namespaces, &mut scratch)?;
        let bytes = self.shape().object(item);
        Ok(body::ok(
            self.cached.key.encoding.media_type(),
            body::full(bytes),
        ))
    }
}

/// Whether the caller is allowed only namespace by namespace. A denial is left to the apiserver,
/// which words and audits it.
async fn authorize(read: &Read<'_>, selector: &Selector) -> Result<bool, Miss> {
    let call = read.call;
    if call.caller.is_anonymous() {
        return Err(Bypass::Unauthorized.into());
    }
    let name = selector.required_field(NAME_FIELD).unwrap_or("");
    // The apiserver takes as the name the first in sorted order, and only if it suits a path.
    let mut named = selector.fields.iter().filter(|term| term.key == NAME_FIELD);
    if call.target.name.is_empty()
        && (named.nth(1).is_some() || matches!(name, "." | "..") || name.contains(['/', '%']))
    {
        return Err(Bypass::Selector.into());
    }
    match read.is_allowed_in("", name).await {
        Ok(true) => return Ok(false),
        Ok(false) => {}
        Err(error @ ApiError::Upstream(_)) => return Err(error.into()),
        Err(_) => return Err(Bypass::Unauthorized.into()),
    }
    let chosen = read.chosen_namespaces().ok_or(Bypass::Unauthorized)?;
    Box::pin(read.require_in_each(chosen, name)).await?;
    Ok(true)
}

/// Indexes the selector's computed labels on their first use.
async fn index(cached: &CachedResource, selector: &Selector) -> Result<(), ApiError> {
    for (label, _) in &selector.computed {
        if !cached.store.uses_index(label.key()) {
            // One at a time: a herd then builds its index once, and takes one core at most.
            let _turn = cached.indexing.lock().await;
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
