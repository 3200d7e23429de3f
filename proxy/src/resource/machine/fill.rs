//! Filling a store from one consistent list, and giving a store's objects a wider form from one.

use std::sync::Arc;
use std::time::Instant;

use kubeveil_cache::{Change, Digest, Object, Snapshot, Store, Watermark};

use super::feed::{Feed, Listing, Phase};
use super::store::{ServingStore, Trail};
use super::{Context, Effect, Loss, Request, Slot};
use crate::resource::Description;
use crate::resource::describe::FillError;
use crate::resource::view::{Method, Proof};
use crate::upstream::{EndOfPage, Form};

pub(super) struct Fill {
    pub description: Arc<Description>,
    began: Instant,
    state: Snapshot,
    /// The watch begins with the first page, since the apiserver may forget sooner than a list ends.
    changes: Vec<Change>,
    /// Known from the first page on.
    pub position: Option<u64>,
    pub has_broken: bool,
    /// The bytes that it does not share with the store which it replaces.
    pub added: usize,
    pub expected: Estimate,
}

/// The watch moves to the wider form first, and the list then replaces the objects that have not
/// changed since. So the store's watchers notice nothing, and no second watch is needed.
pub(super) struct Widening {
    pub description: Arc<Description>,
    pub trail: Trail,
    digest: Digest,
    pub expected: Estimate,
    listed: Option<Watermark>,
}

/// Puts `object` into `state`, or the same one from `known`, so that two states of a resource share
/// their memory. Returns its size, and how much of that is not shared.
fn insert_sharing(
    (state, description): (&mut Snapshot, &Description),
    object: Object,
    known: &Snapshot,
) -> (usize, usize) {
    let same = (known.by_key(object.key())).filter(|it| it.is_same_as(&object));
    let object = (same.cloned()).unwrap_or_else(|| description.compressor.compress(object));
    let size = object.size();
    state.insert(object);
    (size, if same.is_some() { 0 } else { size })
}

/// How much memory a whole list will take, going by its pages so far.
#[derive(Default)]
pub(super) struct Estimate {
    read: usize,
    smallest: Option<usize>,
    remaining: usize,
}

impl Estimate {
    fn add(&mut self, size: usize) {
        self.read += size;
        self.smallest = Some(self.smallest.map_or(size, |it| it.min(size)));
        self.remaining = self.remaining.saturating_sub(1);
    }

    /// A list begins with the first namespace, whose large objects must not keep all others out. So
    /// those yet to come are taken to be as small as the smallest so far, and at most 8 KiB.
    pub fn bytes(&self) -> usize {
        let each = self.smallest.unwrap_or(0).min(8 << 10);
        (self.read).saturating_add(each.saturating_mul(self.remaining))
    }
}

impl Fill {
    pub fn keep(&mut self, changes: Vec<Change>) {
        for change in &changes {
            self.position = self.position.max(Some(change.version()));
            if let Change::Put(object) | Change::Delete(object) = change {
                self.added += object.size();
            }
        }
        self.changes.extend(changes);
    }
}

impl Feed {
    pub(super) fn list(&mut self, description: Arc<Description>, cx: &mut Context) {
        let request = Request::List(description.clone(), None);
        cx.send(Slot::List(self.encoding), request);
        self.listing = Some(match self.serving() {
            Some(serving) if !serving.description.is_defined_as(&description) => {
                return self.lose(Loss::DefinitionChanged, cx);
            }
            Some(serving) => {
                serving.widest = serving.widest.max(description.form);
                Listing::Widening(Widening {
                    description,
                    trail: Trail::of(&serving.store, cx.now),
                    digest: Digest::default(),
                    expected: Estimate::default(),
                    listed: None,
                })
            }
            None => Listing::Fill(Box::new(Fill {
                description,
                began: cx.now,
                state: Snapshot::default(),
                changes: Vec::new(),
                position: None,
                has_broken: false,
                added: 0,
                expected: Estimate::default(),
            })),
        });
        self.restart_watch(cx);
    }

    pub(super) fn take_items(&mut self, objects: Vec<Object>, room: usize, cx: &mut Context) {
        let known = (self.phase.store()).map_or_else(Arc::default, |it| it.store.snapshot());
        match (&mut self.listing, &self.phase) {
            (Some(Listing::Fill(fill)), _) => {
                // Objects that were derived in another way have other labels and fields.
                let is_alike = matches!(&self.phase, Phase::Lost(old, ..) if old.description.is_read_as(&fill.description));
                let known = if is_alike { known } else { Arc::default() };
                for object in objects {
                    let list = (&mut fill.state, &*fill.description);
                    let (size, added) = insert_sharing(list, object, &known);
                    fill.expected.add(size);
                    fill.added += added;
                }
            }
            (Some(Listing::Widening(widening)), Phase::Serving(serving)) => {
                let compressor = &widening.description.compressor;
                let objects = Vec::from_iter(objects.into_iter().map(|it| compressor.compress(it)));
                for object in &objects {
                    widening.digest.toggle(object);
                    widening.expected.add(object.size());
                }
                serving.store.replace(objects);
            }
            (Some(Listing::Rewind(rewind)), Phase::Serving(serving)) => {
                for object in objects {
                    let list = (&mut rewind.state, &*serving.description);
                    rewind.added += insert_sharing(list, object, &known).1;
                }
            }
            _ => {}
        }
        self.make_room(room, cx);
    }

    /// The store that is being replaced gives way first, and then the list itself.
    pub(super) fn make_room(&mut self, room: usize, cx: &mut Context) {
        if let (Phase::Lost(old, ..), Some(Listing::Fill(fill))) = (&self.phase, &self.listing) {
            let excess = (old.store.stats().bytes + fill.added).saturating_sub(room);
            old.store.shorten_history(excess);
            if old.store.snapshot().bytes() + fill.added > room {
                self.close_store();
            }
        }
        let is_pinned = |description: &Description| self.pinned >= Some(description.form);
        let may_overflow = match (&mut self.listing, &self.phase) {
            (Some(Listing::Fill(fill)), phase) => {
                if let Phase::Empty = phase {
                    fill.added = fill.added.max(fill.state.bytes());
                }
                is_pinned(&fill.description)
            }
            (Some(Listing::Widening(widening)), _) => is_pinned(&widening.description),
            _ => false,
        };
        if self.bytes() > room && !may_overflow {
            self.fail(FillError::OverMemory(self.bytes()), cx);
        }
    }

    pub(super) fn end_page(&mut self, page: EndOfPage, room: usize, cx: &mut Context) {
        match &mut self.listing {
            Some(Listing::Fill(fill)) => {
                fill.expected.remaining = page.remaining;
                fill.position = fill.position.or(Some(page.version));
            }
            Some(Listing::Widening(widening)) => {
                widening.expected.remaining = page.remaining;
                widening.listed = page.is_last.then_some(Watermark {
                    version: page.version,
                    digest: Some(widening.digest),
                });
            }
            Some(Listing::Rewind(rewind)) if page.is_last => {
                let state = std::mem::take(&mut rewind.state);
                rewind.past = Some(Store::new(state.at_version(page.version)));
                self.restart_watch(cx);
            }
            _ => {}
        }
        self.make_room(room, cx);
        // From now on readers may wait for it, although an earlier attempt failed.
        if let Some(form) = self.listing.as_ref().and_then(Listing::form) {
            self.refusal.take_if(|it| it.shown.form <= form);
        }
        if page.is_last
            && let Some(Listing::Fill(fill)) =
                self.listing.take_if(|it| matches!(it, Listing::Fill(_)))
        {
            self.finish_fill(*fill, page.version, cx);
        }
    }

    fn finish_fill(&mut self, fill: Fill, version: u64, cx: &mut Context) {
        let (state, description) = (fill.state.at_version(version), fill.description);
        let proof = Proof {
            began: fill.began,
            watermark: state.watermark(),
            method: Method::Comparison,
        };
        let (kept, is_newly_defined) = match &self.phase {
            Phase::Lost(old, loss, _) => {
                let goes_on = matches!(loss, Loss::Expired | Loss::Diverged)
                    && old.description.is_read_as(&description)
                    && old.store.relist(state.clone()).is_ok();
                let is_redefined = old.description.definition != description.definition;
                (goes_on.then_some(old), is_redefined)
            }
            _ => (None, false),
        };
        let store = kept.map_or_else(|| Store::new(state), |old| old.store.clone());
        let mut serving = ServingStore::new(store, description.clone(), proof, cx.now);
        serving.is_newly_defined = is_newly_defined;
        match kept {
            Some(old) => {
                (serving.complete_since, serving.widest) = (old.complete_since, old.widest)
            }
            // Only now, so that its watchers come back to the new store and not to the apiserver.
            None => self.close_store(),
        }
        if fill.has_broken {
            serving.doubt(cx);
        }
        let applied = serving.apply(fill.changes, None, cx.now);
        self.phase = Phase::Serving(Box::new(serving));
        cx.effects.push(Effect::DistrustEtcd);
        let request = Request::AwaitRedefinition(description);
        cx.send(Slot::Definition(self.encoding), request);
        if applied.is_err() {
            self.lose(Loss::Diverged, cx);
        }
    }

    /// An object that the list did not replace has changed since, so once the store agrees with the
    /// list, each has come in the wider form.
    pub(super) fn finish_widening(&mut self, cx: &mut Context) {
        let (Some(Listing::Widening(widening)), Phase::Serving(serving)) =
            (&self.listing, &mut self.phase)
        else {
            return;
        };
        let state = serving.store.snapshot();
        match (widening.listed).and_then(|listed| widening.trail.agrees(listed, &state)) {
            None => {}
            Some(false) => self.lose(Loss::Diverged, cx),
            Some(true) => {
                let added = serving.description.form as usize + 1..;
                serving.complete_since[added].fill(state.version());
                serving.description = widening.description.clone();
                let request = Request::AwaitRedefinition(serving.description.clone());
                cx.send(Slot::Definition(self.encoding), request);
                self.listing = None;
            }
        }
    }
}

impl Listing {
    /// The form that it will give the store.
    fn form(&self) -> Option<Form> {
        match self {
            Self::Fill(fill) => Some(fill.description.form),
            Self::Widening(widening) => Some(widening.description.form),
            Self::Describing(_) | Self::Rewind(_) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_first_page_shows_many_objects_but_large_ones_count_only_for_themselves() {
        let estimate = |sizes: [usize; 2], remaining| {
            let mut estimate = Estimate::default();
            (sizes.repeat(100).into_iter()).for_each(|size| estimate.add(size));
            estimate.remaining = remaining;
            estimate.bytes()
        };
        assert_eq!(estimate([6000; 2], 999_800), 6_000_000_000);
        assert_eq!(estimate([6000, 1000], 999_800), 1_000_500_000);
        assert!(estimate([100_000; 2], 19_800) < 200 << 20);
    }
}
