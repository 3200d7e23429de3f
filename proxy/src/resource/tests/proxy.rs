//! A machine with its readers, in front of the model apiserver. Each answer is checked as it is given.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kubeveil_cache::selector::Selector;
use kubeveil_cache::wire::{Encoding, EventType};
use kubeveil_cache::{Store, Watcher};

use super::apiserver::Apiserver;
use super::cluster::{Objects, Write, entry_of, form_of, objects_of};
use crate::resource::demand::{Reads, Visit};
use crate::resource::lookup::MAX_WAIT;
use crate::resource::machine::{
    Context, ENCODINGS, Effect, FeedInput, Input, Loss, Machine, Want, index,
};
use crate::resource::plan::{Answer, Forwarded, Load, Need, Plan, Read, Wait, plan};
use crate::resource::view::{Method, View};
use crate::upstream::high_water::{Level, Shown};
use crate::upstream::{Availability, Form};

const VERIFY_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub max_staleness: Duration,
    pub has_etcd: bool,
    /// Proofs are made as for a store of many objects.
    pub is_large: bool,
    pub room: usize,
    /// A fault to be caught: a feed whose connection is alive is taken to be current.
    pub trusts_pings: bool,
}

struct Reader {
    encoding: Encoding,
    read: Read<'static>,
    /// The oldest state of the cluster that it may be shown.
    floor: usize,
    /// The objects that a watch which resumes has.
    resumed: Option<Objects>,
    watches: bool,
    asked: Option<Wait>,
    restores: u32,
}

struct Watch {
    watcher: Watcher,
    store: Weak<Store>,
    form: Form,
    objects: Objects,
    version: u64,
}

#[derive(Debug, Default)]
pub struct Tally {
    pub reads: usize,
    pub proven: usize,
    pub bounded: usize,
    pub resumed_from_past: usize,
    pub events: usize,
    pub relists: usize,
    pub widenings: usize,
}

pub struct Proxy {
    pub now: Instant,
    pub apiserver: Apiserver,
    pub setup: Setup,
    pub tally: Tally,
    pub availability: Availability,
    machine: Machine,
    wake_at: Option<Instant>,
    views: [View; 2],
    reads: [Reads; 2],
    pub shown: Level,
    /// The newest state of the cluster that this replica has acknowledged or shown.
    pub floor: usize,
    /// Those that it has acknowledged. Their replies have no version, and so show no state.
    pub deletions: Vec<Write>,
    readers: Vec<Reader>,
    watches: Vec<Watch>,
    /// When each feed last had a watch or a list.
    followed_at: [Instant; 2],
    /// The store that each fill replaces, and the bytes of the fill that differ from it.
    fills: [(Weak<Store>, usize); 2],
}

impl Proxy {
    pub fn new(setup: Setup, now: Instant) -> Self {
        Self {
            now,
            apiserver: Apiserver::new(now),
            setup,
            tally: Tally::default(),
            availability: Availability::default(),
            machine: Machine::new(now),
            wake_at: None,
            views: Default::default(),
            reads: [(); 2].map(|()| Reads::new(now)),
            shown: Level::new(now),
            floor: 0,
            deletions: Vec::new(),
            readers: Vec::new(),
            watches: Vec::new(),
            followed_at: [now; 2],
            fills: Default::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.readers.is_empty()
    }

    pub fn pass(&mut self, time: Duration) -> Result<()> {
        let end = self.now + time;
        loop {
            let answer = self.apiserver.next();
            let deadlines = self.readers.iter().map(|it| match it.asked {
                Some(Wait::Event(time)) => time,
                _ => it.read.arrived + MAX_WAIT,
            });
            let times = deadlines.chain(self.wake_at).chain(answer.map(|it| it.0));
            self.now = times.fold(end, Instant::min).max(self.now);
            for encoding in ENCODINGS {
                if self.apiserver.seems_to_watch(encoding, self.now) {
                    self.followed_at[index(encoding)] = self.now;
                }
            }
            let input = match answer {
                Some((time, slot)) if time <= self.now => self.apiserver.advance(slot, self.now),
                _ if self.wake_at.take_if(|it| *it <= self.now).is_some() => Some(Input::Tick),
                _ if self.now == end => return self.serve(),
                _ => None,
            };
            input.map_or(Ok(()), |it| self.step(it))?;
            self.serve()?;
        }
    }

    pub fn step(&mut self, input: Input) -> Result<()> {
        let listed = self.note(&input);
        let mut cx = Context::new(self.now, self.setup.room, VERIFY_INTERVAL);
        cx.availability = self.availability;
        self.machine.step(input, &mut cx);
        self.wake_at = self.wake_at.into_iter().chain(cx.wake_at).min();
        for effect in cx.effects {
            match effect {
                Effect::Send(slot, request) => self.apiserver.send(slot, request, self.now),
                Effect::Cancel(slot) => self.apiserver.cancel(slot),
                _ => {}
            }
        }
        for encoding in ENCODINGS {
            self.publish(encoding);
            let view = &self.views[index(encoding)];
            let form = view.serving.as_ref().map(|it| it.description.form);
            ensure!(view.wanted >= form, "a store serves that counts as closed");
        }
        if let Some(encoding) = listed.filter(|it| self.apiserver.is_listing(*it)) {
            let (old, added) = &self.fills[index(encoding)];
            let held = added + old.upgrade().map_or(0, |it| it.snapshot().bytes());
            ensure!(held <= self.setup.room, "a fill holds {held} bytes");
        }
        self.check_events()
    }

    /// Does what the driver does before a step. Returns the feed, if `input` adds to its fill.
    fn note(&mut self, input: &Input) -> Option<Encoding> {
        let Input::Feed(encoding, input) = input else {
            return None;
        };
        let (old, added) = &mut self.fills[index(*encoding)];
        match input {
            FeedInput::Events(changes) => {
                let changed = changes
                    .iter()
                    .filter(|it| !matches!(it, kubeveil_cache::Change::Progress(_)));
                changed.for_each(|it| {
                    self.shown
                        .record("", Shown::Version(it.version()), self.now)
                });
            }
            FeedInput::Described(_) => *added = 0,
            FeedInput::Items(objects)
                if (self.views[index(*encoding)].serving.as_ref())
                    .is_none_or(|it| it.is_expired) =>
            {
                let known = old.upgrade().map(|it| objects_of(&it.snapshot()));
                let is_new = |(name, it)| known.as_ref().and_then(|it| it.get(&name)) != Some(&it);
                let new = objects.iter().filter(|it| is_new(entry_of(it)));
                // The least that they take, however well they are compressed.
                *added += new.map(|it| it.size() - it.item_size()).sum::<usize>();
                self.followed_at[index(*encoding)] = self.now;
                return Some(*encoding);
            }
            _ => {}
        }
        None
    }

    fn publish(&mut self, encoding: Encoding) {
        let view = self.machine.view(encoding, self.now);
        let before = std::mem::replace(&mut self.views[index(encoding)], view);
        let Some(serving) = &self.views[index(encoding)].serving else {
            return;
        };
        let old = &mut self.fills[index(encoding)].0;
        match before.serving.as_ref().filter(|it| !it.is_expired) {
            None if serving.is_expired => {}
            None => self.tally.relists += usize::from(old.as_ptr() == Arc::as_ptr(&serving.store)),
            Some(it) => {
                self.tally.widenings += usize::from(it.description.form < serving.description.form)
            }
        }
        *old = Arc::downgrade(&serving.store);
        if before.serving.is_none_or(|it| it.proof != serving.proof) {
            (self.shown).note_proof(serving.proof.watermark, serving.proof.began, self.now);
        }
    }

    /// Gives up the larger store if both have outgrown the room, as the registry does.
    pub fn fit(&mut self) -> Result<()> {
        let bytes = |it: &Encoding| {
            self.views[index(*it)]
                .serving
                .as_ref()
                .map_or(0, |it| it.state.bytes())
        };
        let largest = ENCODINGS.into_iter().max_by_key(bytes);
        match largest.filter(|_| ENCODINGS.iter().map(bytes).sum::<usize>() > self.setup.room) {
            Some(encoding) => self.step(Input::Feed(encoding, FeedInput::Lose(Loss::OverMemory))),
            None => Ok(()),
        }
    }

    pub fn read(
        &mut self,
        (encoding, form): (Encoding, Form),
        need: Need<'static>,
        forwarded: Forwarded,
        watches: bool,
    ) -> Result<()> {
        let cluster = &self.apiserver.cluster;
        let floor = match need {
            Need::Fresh { max_staleness, .. } => {
                self.floor.max(cluster.state_at(self.now - max_staleness))
            }
            _ => 0,
        };
        let read = Read {
            form,
            need,
            forwarded,
            arrived: self.now,
            has_waited: false,
            has_etcd: self.setup.has_etcd,
            load: Load::default(),
            shown: None,
            is_kept_for_outage: false,
            stale_if_error: None,
        };
        self.tally.reads += 1;
        self.readers.push(Reader {
            encoding,
            read,
            floor,
            resumed: match need {
                Need::ChangesAfter(version) => Some(cluster.at(version)),
                _ => None,
            },
            watches,
            asked: None,
            restores: cluster.restores,
        });
        self.serve()
    }

    /// Plans each read that waits, and does what a lookup does.
    fn serve(&mut self) -> Result<()> {
        let (readers, mut inputs) = (std::mem::take(&mut self.readers), Vec::new());
        let in_flight = readers.len();
        for mut reader in readers {
            let (read, feed) = (&mut reader.read, index(reader.encoding));
            let mut view = self.views[feed].clone();
            if let Some(serving) = view.serving.as_mut().filter(|_| self.setup.trusts_pings)
                && self.apiserver.seems_to_watch(reader.encoding, self.now)
            {
                serving.proof.began = serving
                    .proof
                    .began
                    .max(read.arrived - Duration::from_nanos(1));
            }
            let visit = Visit {
                caller: [0; 32],
                arrived: read.arrived,
                max_staleness: read.need.max_staleness(),
                proof: view.live(read.form).map(|it| it.proof.began),
            };
            read.load = self.reads[feed].load(&visit, in_flight, 1);
            read.shown = (!visit.max_staleness.is_zero()).then(|| self.shown.clone());
            if reader.asked.is_none() {
                self.reads[feed].count(&visit);
            }
            let open = FeedInput::Open {
                form: read.form,
                is_pinned: false,
            };
            let prove = |want: Want| match want.method {
                Method::Comparison if self.setup.is_large => FeedInput::Prove(Want {
                    method: Method::Probe,
                    may_compare: in_flight > 2,
                    ..want
                }),
                _ => FeedInput::Prove(want),
            };
            let encoding = reader.encoding;
            let input = match plan(read, &view, self.now) {
                Plan::Serve(answer) => {
                    let renewal = answer.renewal.map(prove);
                    self.check_answer(reader, &view, &answer)?;
                    renewal
                }
                Plan::Await(wait) if self.now < read.arrived + MAX_WAIT => {
                    read.has_waited |= !matches!(wait, Wait::Event(_));
                    let (is_new, form) = (reader.asked.replace(wait) != Some(wait), read.form);
                    self.readers.push(reader);
                    match wait {
                        Wait::Fill if view.wanted < Some(form) => Some(open),
                        Wait::History(version) if is_new => Some(FeedInput::Resume(version)),
                        Wait::Proof(want) if is_new => Some(prove(want)),
                        _ => None,
                    }
                }
                _ => {
                    if let Need::Fresh { .. } = read.need {
                        self.shown.record("", Shown::Unknown, self.now);
                        self.floor = self.apiserver.cluster.states.len() - 1;
                    }
                    view.serving(read.form).is_none().then_some(open)
                }
            };
            inputs.extend(input.map(|it| Input::Feed(encoding, it)));
        }
        inputs.into_iter().try_for_each(|it| self.step(it))
    }

    fn check_answer(&mut self, reader: Reader, view: &View, answer: &Answer) -> Result<()> {
        let (cluster, read) = (&self.apiserver.cluster, &reader.read);
        let store = &view.serving.as_ref().unwrap().store;
        let mut state = answer.state.clone();
        match read.need {
            Need::Fresh { .. } => {
                let objects = objects_of(&state);
                let shown = (reader.floor..cluster.states.len())
                    .find(|it| cluster.states[*it].1 == objects);
                ensure!(
                    shown.is_some(),
                    "a stale answer: {objects:?} for {:?}",
                    read.need
                );
                let has = |it: &Write| objects.get(&it.name).is_some_and(|held| held.1 < it.serial);
                let deleted = self
                    .deletions
                    .iter()
                    .find(|it| it.at < read.arrived && has(it));
                ensure!(
                    deleted.is_none() || cluster.restores > 0,
                    "a stale answer, with a deleted object"
                );
                self.floor = self.floor.max(shown.unwrap_or(0));
                self.tally.bounded += usize::from(answer.is_bounded);
                self.tally.proven += usize::from(!answer.is_bounded);
            }
            Need::Exactly(version) if version != state.version() => {
                match store.snapshot_at(version) {
                    Some(then) => state = then,
                    None => return Ok(()),
                }
            }
            _ => {
                let unfollowed = self.now - self.followed_at[index(reader.encoding)];
                ensure!(
                    unfollowed.as_secs() <= 15,
                    "served {unfollowed:?} after its last watch"
                );
            }
        }
        let (version, objects) = match (read.need, reader.resumed) {
            (Need::ChangesAfter(version), Some(objects)) => (version, objects),
            _ => {
                let (version, objects) = (state.version(), objects_of(&state));
                ensure!(
                    cluster.restores > 0 || objects == cluster.at(version),
                    "not the state at {version}"
                );
                ensure!(
                    state.iter().all(|it| form_of(it) >= read.form),
                    "an object is not {:?}",
                    read.form
                );
                (self.shown).record("", Shown::State(answer.state.watermark()), self.now);
                (version, objects)
            }
        };
        // No server can help a client whose version is from before a restore.
        if reader.watches
            && reader.restores == cluster.restores
            && let Ok(watcher) = store.watch(Selector::default(), version)
        {
            if version <= store.position() || version == answer.state.version() {
                watcher.mark_in_step();
            }
            self.tally.resumed_from_past +=
                usize::from(matches!(reader.asked, Some(Wait::History(_))));
            self.watches.push(Watch {
                watcher,
                store: Arc::downgrade(store),
                form: read.form,
                objects,
                version,
            });
        }
        self.check_events()
    }

    fn check_events(&mut self) -> Result<()> {
        let cluster = &self.apiserver.cluster;
        for watch in &mut self.watches {
            while let Some(notice) = watch.watcher.try_next() {
                let (object, version) = (notice.object()?, notice.event.version);
                let (name, entry) = entry_of(object);
                let before = match notice.kind {
                    EventType::Deleted => watch.objects.remove(&name),
                    _ => watch.objects.insert(name, entry),
                };
                self.tally.events += 1;
                ensure!(
                    form_of(object) >= watch.form,
                    "an event is not {:?}",
                    watch.form
                );
                ensure!(version > watch.version, "the event at {version} came again");
                // Until a comparison has shown a restore, the events after it reach the old state.
                if cluster.restores == 0 {
                    ensure!(
                        watch.objects == cluster.at(version),
                        "a gap before {version}"
                    );
                    ensure!(
                        before.is_none() == (notice.kind == EventType::Added),
                        "a wrong event"
                    );
                    // Only where the apiserver has lost the events may an object come and go unseen.
                    let next = cluster.after(watch.version).first().map(|it| it.version);
                    ensure!(
                        next == Some(version) || self.apiserver.oldest > 0,
                        "{next:?} is missing"
                    );
                }
                watch.version = version;
            }
        }
        self.watches.retain(|it| !it.watcher.has_ended());
        Ok(())
    }

    /// A restored cluster gives their versions out again, and then no server can tell what they lack.
    pub fn forget_watches_ahead_of_their_store(&mut self) {
        (self.watches).retain(|it| {
            it.store
                .upgrade()
                .is_some_and(|store| store.position() >= it.version)
        });
    }

    /// To be called once all has been well for some time.
    pub fn check_watches_are_current(&self) -> Result<()> {
        for Watch { objects, .. } in &self.watches {
            ensure!(
                *objects == self.apiserver.cluster.objects,
                "a watch has stayed at {objects:?}"
            );
        }
        Ok(())
    }
}
