//! One read's way to its answer: planning it, asking the store's owner for what it lacks, and
//! planning it again with each new view.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kubeveil_cache::{Snapshot, Store};
use tokio::time::timeout_at;

use super::demand::{CallerId, Demand, InFlight, Visit};
use super::machine::FeedInput;
use super::plan::{Forwarded, Load, Need, Plan, Read, Wait, plan};
use super::{Description, Registry, StoreEntry, View};
use crate::telemetry::cache_status::Bypass;
use crate::upstream::high_water::Shown;
use crate::upstream::{Collection, Form};

/// Three quarters of the apiserver's time-out. The rest is left for forwarding the read.
pub const MAX_WAIT: Duration = Duration::from_secs(45);
/// Whoever asks for such a proof has another way.
const MAX_ETCD_WAIT: Duration = Duration::from_secs(3);

/// A store, and the state of it that answers a read.
pub struct Served {
    pub entry: Arc<StoreEntry>,
    pub store: Arc<Store>,
    pub description: Arc<Description>,
    pub state: Arc<Snapshot>,
    pub is_bounded: bool,
    /// When its last proof began.
    pub proven_at: Instant,
    /// No object of `state` has a wider form.
    pub widest: Form,
}

pub struct Lookup<'a> {
    registry: &'a Arc<Registry>,
    key: Collection,
    namespace: &'a str,
    caller: CallerId,
    read: Read<'a>,
    entry: Option<Arc<StoreEntry>>,
    view: Arc<View>,
    demand: Option<Arc<Demand>>,
    /// Set once it has found no answer at hand.
    in_flight: Option<InFlight>,
    is_counted: bool,
    planned: Option<Plan>,
}

impl<'a> Lookup<'a> {
    /// For a read of `namespace` (empty for all) that has just arrived.
    pub fn new(
        registry: &'a Arc<Registry>,
        (key, form): (Collection, Form),
        namespace: &'a str,
        need: Need<'a>,
        forwarded: Forwarded,
    ) -> Self {
        let read = Read {
            form,
            need,
            forwarded,
            arrived: Instant::now(),
            has_waited: false,
            has_etcd: false,
            load: Load::default(),
            shown: None,
            is_kept_for_outage: false,
            stale_if_error: None,
        };
        Self {
            registry,
            key,
            namespace,
            caller: CallerId::default(),
            read,
            entry: None,
            view: Arc::default(),
            demand: None,
            in_flight: None,
            is_counted: false,
            planned: None,
        }
    }

    /// For the proxy's own work, on a store that it has pinned.
    pub fn own(
        registry: &'a Arc<Registry>,
        entry: &StoreEntry,
        need: Need<'a>,
        forwarded: Forwarded,
    ) -> Self {
        let form = entry.pinned().unwrap_or(Form::Metadata);
        Self::new(registry, (entry.key.clone(), form), "", need, forwarded)
    }

    pub fn by(self, caller: CallerId) -> Self {
        Self { caller, ..self }
    }

    /// With a `max_age`, it takes the last state if that was proven so recently, and waits for nothing.
    pub fn stale(mut self, max_age: Option<Duration>) -> Self {
        self.read.stale_if_error = max_age;
        self
    }

    /// Has this one read open its store, so that the next can be answered in an outage.
    pub fn keep_for_outage(&mut self) {
        self.read.is_kept_for_outage = true;
    }

    /// That of the store, if it had one in the wanted form when the read was last planned.
    pub fn description(&self) -> Option<&Description> {
        (self.view.serving(self.read.form)).map(|it| &*it.description)
    }

    /// Fails with the reason to forward the read. This costs the apiserver nothing, and starts nothing.
    pub fn plan(&mut self) -> Result<(), Bypass> {
        self.entry = self.registry.find(&mut self.key, self.namespace);
        let planned = self.plan_again(self.entry.as_ref().map(|it| it.view()));
        if let Plan::Forward(reason) = planned {
            return Err(reason);
        }
        self.planned = Some(planned);
        Ok(())
    }

    fn visit(&self) -> Visit {
        Visit {
            caller: self.caller,
            arrived: self.read.arrived,
            max_staleness: self.read.need.max_staleness(),
            proof: self.view.live(self.read.form).map(|it| it.proof.began),
        }
    }

    fn plan_again(&mut self, view: Option<Arc<View>>) -> Plan {
        let (registry, entry) = (self.registry, self.entry.as_deref());
        self.read.has_etcd = registry.has_etcd(&self.key, entry);
        let to_open = registry.reads_to_open(&self.key, view.as_deref(), &self.read);
        let demand = entry.map_or_else(|| registry.demand(&self.key), |it| it.demand.clone());
        self.view = view.unwrap_or_default();
        let in_flight = demand.in_flight() + usize::from(self.in_flight.is_none());
        let load = (demand.reads.lock()).load(&self.visit(), in_flight, to_open);
        // What is shown to others while it waits does not concern it.
        if let Some(entry) = entry.filter(|_| self.read.shown.is_none())
            && matches!(self.read.need, Need::Fresh { .. })
        {
            let mark = registry.mark(entry, self.read.need.max_staleness());
            self.read.shown = mark.map(|it| it.level.lock().clone());
        }
        self.read.load = load;
        let planned = match plan(&self.read, &self.view, Instant::now()) {
            Plan::Forward(Bypass::Filling) if entry.is_none() && !self.key.namespace.is_empty() => {
                Plan::Forward(Bypass::ProxyForbidden)
            }
            Plan::Forward(Bypass::Filling) if entry.is_none() && registry.is_full() => {
                Plan::Forward(Bypass::MaxStores)
            }
            planned => planned,
        };
        if !matches!(planned, Plan::Serve(_)) {
            self.in_flight.get_or_insert_with(|| InFlight::of(&demand));
        }
        self.demand = Some(demand);
        planned
    }

    /// From now on it is forwarded only if no store can answer it.
    pub fn insist(&mut self) {
        self.read.forwarded = Forwarded::Unfiltered;
    }

    /// The answer to a read that is authorized, unless it takes longer than `time_limit`.
    pub async fn answer(&mut self, time_limit: Duration) -> Result<Served, Bypass> {
        if self.planned.is_none() {
            self.plan()?;
        }
        self.count();
        let answer = match self.planned.take() {
            Some(Plan::Serve(answer)) => answer,
            _ => Box::pin(self.wait(self.read.arrived + time_limit)).await?,
        };
        let (Some(entry), Some(serving)) = (&self.entry, &self.view.serving) else {
            return Err(Bypass::Filling);
        };
        if let Some(want) = answer.renewal.filter(|_| serving.unproven_since.is_none()) {
            entry.tell(FeedInput::Prove(want));
        }
        Ok(Served {
            entry: entry.clone(),
            store: serving.store.clone(),
            description: serving.description.clone(),
            state: answer.state,
            is_bounded: answer.is_bounded,
            proven_at: serving.proof.began,
            widest: serving.history.widest,
        })
    }

    async fn wait(&mut self, deadline: Instant) -> Result<super::plan::Answer, Bypass> {
        let (mut asked, mut proving_since) = (None, None);
        let outcome = loop {
            self.entry = self.registry.find(&mut self.key, self.namespace);
            let mut views = self.entry.as_ref().map(|it| it.views().subscribe());
            let view = views.as_mut().map(|it| it.borrow_and_update().clone());
            let wait = match self.plan_again(view) {
                Plan::Serve(answer) => break Ok(answer),
                Plan::Forward(reason) => break Err(reason),
                Plan::Await(wait) => wait,
            };
            // The event of a write is worth a moment to a read for which a proof is not.
            self.read.has_waited |= !matches!(wait, Wait::Event(_));
            let (is_new, mut until) = (asked.replace(wait) != Some(wait), deadline);
            match (wait, &self.entry) {
                (Wait::Fill, _) if self.view.wanted < Some(self.read.form) => {
                    self.registry.open(&self.key, self.read.form)?;
                }
                (Wait::History(version), Some(entry)) if is_new => {
                    entry.tell(FeedInput::Resume(version));
                }
                (Wait::Proof(want), Some(entry)) if is_new => {
                    proving_since.get_or_insert_with(Instant::now);
                    entry.tell(FeedInput::Prove(want));
                }
                (Wait::Event(time), _) => until = until.min(time),
                _ => {}
            }
            if let Some(mut views) = views
                && timeout_at(until.into(), views.changed()).await.is_err()
                && until == deadline
            {
                break Err(wait.reason());
            }
        };
        if let Some(since) = proving_since {
            let serving = self.view.serving.as_ref().filter(|_| outcome.is_ok());
            let proof = serving.map_or("none", |it| it.proof.method.name());
            self.registry
                .services
                .metrics
                .count_proof(proof, since.elapsed());
        }
        outcome
    }

    /// Only an authorized read keeps a store from going idle, or makes a proof worth while.
    fn count(&mut self) {
        if let Some(demand) = (self.demand.as_ref()).filter(|_| !self.is_counted) {
            demand.reads.lock().count(&self.visit());
            self.is_counted = true;
        }
    }

    /// The apiserver has allowed and answered the read instead. Returns whether a store may answer
    /// the next such read.
    pub fn count_forwarded(&mut self) -> bool {
        self.count();
        let is_missing = self.view.serving(self.read.form).is_none();
        if let Some(demand) = self.demand.as_ref().filter(|_| is_missing)
            && self.read.may_open_store()
        {
            self.registry.count_miss(&self.key, &self.read, demand);
        }
        self.entry.is_some() || self.read.may_open_store()
    }

    /// What counts it among the reads in flight, for one that outlasts this lookup.
    pub fn take_in_flight(&mut self) -> Option<InFlight> {
        self.in_flight.take()
    }
}

impl Registry {
    /// A state with every write that finished before this call, if etcd is there to prove that.
    pub async fn prove_by_etcd(self: &Arc<Self>, entry: &StoreEntry) -> Option<Arc<Snapshot>> {
        let is_live = entry.view().live(entry.pinned()?).is_some();
        (is_live && self.has_etcd(&entry.key, Some(entry))).then_some(())?;
        let mut lookup = Lookup::own(self, entry, Need::LINEARIZABLE, Forwarded::Object);
        Some(Box::pin(lookup.answer(MAX_ETCD_WAIT)).await.ok()?.state)
    }

    /// The state of `store` at `version`, or a later one if its position has not got there.
    pub async fn state_at(
        self: &Arc<Self>,
        (key, store): (&Collection, &Arc<Store>),
        version: u64,
    ) -> Option<Arc<Snapshot>> {
        if version <= store.position() {
            return store.snapshot_at(version);
        }
        let (need, key) = (Need::AtLeast(version), (key.clone(), Form::Metadata));
        let mut lookup = Lookup::new(self, key, "", need, Forwarded::Unfiltered);
        let later = Box::pin(lookup.answer(MAX_WAIT)).await.ok()?;
        Arc::ptr_eq(&later.store, store).then(|| store.snapshot_at(version).unwrap_or(later.state))
    }

    /// Raises the resource's high-water mark by the state that a client is about to be shown.
    pub fn record_shown(&self, served: &Served) {
        let (key, shown) = (&served.entry.key, Shown::State(served.state.watermark()));
        (self.services.upstream.marks).record(key.resource.name(), &key.namespace, shown);
    }
}
