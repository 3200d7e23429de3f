//! The state that a read asks for, proven fresh if it must be.

use std::sync::Arc;

use kubeveil_cache::Snapshot;

use super::CachedRead;
use super::choose::{self, Freshness, Unbounded};
use super::store::CROWD;
use crate::cacher::{Method, NamespaceWatch, Namespaces, Proven, Seen, Selection};
use crate::handlers::read::Miss;
use crate::handlers::read::options::Version;
use crate::request::Verb;
use crate::telemetry::cache_status::{Bypass, Source};
use crate::upstream::Credentials;
use crate::upstream::high_water::Shown;

pub(super) struct State {
    /// Empty for a watch that resumes.
    pub snapshot: Arc<Snapshot>,
    /// If not, it holds only for the scope of this read.
    pub is_whole: bool,
    /// Empty unless labels derive from them.
    pub namespaces: Namespaces,
    pub namespace_watch: Option<Box<NamespaceWatch>>,
}

impl State {
    fn of(
        Proven { snapshot, is_whole }: Proven,
        namespace_watch: Option<Box<NamespaceWatch>>,
    ) -> Self {
        let namespaces = namespace_watch.as_ref().map(|it| it.namespaces().clone());
        Self {
            snapshot,
            is_whole,
            namespaces: namespaces.unwrap_or_default(),
            namespace_watch,
        }
    }
}

impl CachedRead<'_> {
    pub(super) async fn prove_fresh(
        &self,
        freshness: Freshness,
        source: &mut Source,
    ) -> Result<State, Miss> {
        let (read, version) = (self.read, self.parsed.paging.version);
        let verb = read.request.info.verb;
        if let (Verb::Watch, Version::Exactly(version)) = (verb, version) {
            return Box::pin(self.resume(version)).await;
        }
        let proven;
        (proven, *source) = self.objects(freshness).await?;
        if verb == Verb::List {
            (read.check_relist(Some((&proven.snapshot, &self.parsed.selector)))).await?;
            let is_exact = matches!(version, Version::Exactly(_));
            if !is_exact && read.check_rules_since(proven.snapshot.version()).is_err() {
                return Err(Bypass::Relabelled.into());
            }
        }
        let state = match read.plan.overlay().reads_namespaces() {
            true => Box::pin(self.with_namespaces(proven)).await?,
            false => State::of(proven, None),
        };
        if verb == Verb::List && read.plan.overlay().reads_namespaces() {
            read.on_listed(&state.namespaces)(state.snapshot.version());
        }
        self.cached.record_shown(match state.is_whole {
            true => Shown::State(&state.snapshot),
            false => Shown::Unknown,
        });
        Ok(state)
    }

    async fn objects(&self, freshness: Freshness) -> Result<(Proven, Source), Bypass> {
        let (cached, store) = (&self.cached, &self.cached.store);
        let method = match freshness {
            Freshness::Known(proven, source) => return Ok((proven, source)),
            Freshness::ByApi(method) => Some(method),
            Freshness::Undecided => None,
        };
        let hit = |snapshot| Ok((Proven::whole(snapshot), Source::Hit));
        match self.parsed.paging.version {
            Version::Fresh => self.prove(method).await,
            Version::AtLeast(version) => match cached.known_at(version) {
                Some(recent) => hit(recent),
                None => {
                    let proven = Box::pin(self.prove(method)).await?;
                    let is_reached = proven.0.snapshot.version() >= version;
                    is_reached.then_some(proven).ok_or(Bypass::History)
                }
            },
            Version::Exactly(version) => {
                if let Some(then) = store.snapshot_at(version) {
                    return hit(then);
                }
                if let Some(held) = cached.held(&self.parsed.selection(self.read).scope, version) {
                    return Ok((held, Source::Hit));
                }
                let recent = match cached.known_at(version) {
                    Some(recent) => Some(recent),
                    None => Box::pin(self.read.cacher().prove_by_etcd(cached)).await,
                };
                let then = recent.filter(|it| it.version() == version);
                hit((then.or_else(|| store.snapshot_at(version))).ok_or(Bypass::History)?)
            }
        }
    }

    /// By `method` if one has been chosen, and else by what costs least now.
    async fn prove(&self, method: Option<Method>) -> Result<(Proven, Source), Bypass> {
        let (read, cached) = (self.read, &self.cached);
        let mut known = cached.proven_since(read.arrived);
        if known.is_none() && method.is_none() {
            known = read.cacher().prove_by_etcd(cached).await;
        }
        match known {
            Some(snapshot) => Ok((Proven::whole(snapshot), Source::Hit)),
            None => Box::pin(self.prove_by_api(method)).await,
        }
    }

    async fn prove_by_api(&self, method: Option<Method>) -> Result<(Proven, Source), Bypass> {
        let (read, parsed, cached) = (self.read, &self.parsed, &self.cached);
        let method = match method {
            Some(method) => method,
            None => match choose::bounded(read, parsed, cached).await {
                Ok(state) => return Ok((state, Source::Bounded)),
                Err(_) if self.has_waited && choose::load(read, parsed).reads >= CROWD => {
                    Method::AFTER_FILL
                }
                Err(why) => {
                    choose::proof(read, parsed, cached, true, why == Unbounded::UntilProven)?
                }
            },
        };
        let selection = parsed.selection(read);
        match (read
            .cacher()
            .prove_by_api(cached, &selection, method, Credentials::OWN))
        .await
        {
            Some(proven) => Ok((proven, Source::Hit)),
            None if cached.is_live() => Err(Bypass::Unproven),
            None => Err(Bypass::FeedDown),
        }
    }

    async fn with_namespaces(&self, proven: Proven) -> Result<State, Miss> {
        let (read, asked) = (self.read, self.parsed.paging.version);
        let namespaces = match (read.request.info.verb, asked) {
            (Verb::Get, _) => {
                let info = &read.request.info;
                let object = proven.snapshot.get(&info.namespace, &info.name);
                let namespace = object.map_or("", |it| it.namespace());
                Namespaces::one(
                    read.cacher(),
                    &read.plan,
                    namespace,
                    asked == Version::Fresh,
                )
                .await?
            }
            (_, Version::Exactly(version)) => read.namespaces(Some(version)).await?,
            _ => {
                if asked == Version::Fresh {
                    read.namespaces(None).await?;
                }
                return self.past_relabels(proven).await;
            }
        };
        Ok(State {
            namespaces,
            ..State::of(proven, None)
        })
    }

    /// A state from whose version a watch is accepted. With an older one, the client would list and
    /// watch for ever. One proof of the whole store serves all who list again after a relabel.
    async fn past_relabels(&self, first: Proven) -> Result<State, Miss> {
        let (cacher, cached, selector) = (self.read.cacher(), &self.cached, &self.parsed.selector);
        let accept = async |proven: Proven| {
            let (scope, version) = (selector.namespaces.as_deref(), proven.snapshot.version());
            let mut watch = self
                .read
                .watch_namespaces(scope, Seen::State(version))
                .await?;
            let view = Some((&*proven.snapshot, selector));
            let is_accepted = watch.as_mut().is_none_or(|it| it.check(view).is_ok());
            Ok::<_, Miss>(is_accepted.then(|| State::of(proven, watch)))
        };
        let version = first.snapshot.version();
        if let Some(state) = accept(first).await? {
            return Ok(state);
        }
        let newest = cached.newest();
        if newest.version() > version
            && let Some(state) = accept(Proven::whole(newest)).await?
        {
            return Ok(state);
        }
        let proven = cacher.prove(cached, &Selection::default()).await;
        let proven = proven.ok_or(Bypass::Relabelled)?;
        Ok(accept(proven).await?.ok_or(Bypass::Relabelled)?)
    }

    async fn resume(&self, version: u64) -> Result<State, Miss> {
        let (read, cached, selector) = (self.read, &self.cached, &self.parsed.selector);
        read.check_rules_since(version)?;

        if cached.store_from(version).is_none()
            && (choose::needs_store(read)
                || cached.is_worth_catching_up(choose::load(read, &self.parsed).reads))
        {
            cached.catch_up(version, true).await;
        }
        if cached.store_from(version).is_none() {
            return Err(self.too_old(version, cached.store.position()));
        }
        let mut watch =
            (read.watch_namespaces(selector.namespaces.as_deref(), Seen::Resumed(version))).await?;
        if let Some(watch) = watch.as_mut().filter(|it| it.has_relabels()) {
            let state = read.cacher().state_at(cached, version).await;
            watch.check(state.as_deref().map(|it| (it, selector)))?;
        }
        let empty = Snapshot::default().at_version(version);
        Ok(State::of(Proven::whole(empty.into()), watch))
    }
}
