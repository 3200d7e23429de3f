//! Choosing, for each object of a store, an earlier one to compress it against.
//!
//! That one, the dictionary, is kept whole, and for as long as any object needs it. Objects of one
//! workload are most alike, so each workload has its own. One that has none yet borrows the latest.
//!
//! Each use wears a dictionary by the square of the share that is left of the object. So one that
//! leaves a tenth serves a hundred objects, and one that leaves a third serves nine. Then the next
//! object is kept whole and takes its place, which is how dictionaries follow a change of shape.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::Object;

/// How far back LZ4 can refer, and so the largest object that a dictionary can help.
const WINDOW: usize = u16::MAX as usize;

/// Compresses the objects of one store.
#[derive(Debug, Default)]
pub struct Compressor(Mutex<Dictionaries>);

#[derive(Debug, Default)]
struct Dictionaries {
    /// By a hash of the workload. Two that share one are only compressed less well.
    by_workload: HashMap<u32, Dictionary>,
    latest: Dictionary,
    /// Kept, since one for each object would leave holes among the whole objects of its size.
    buffer: Vec<u8>,
}

#[derive(Clone, Debug, Default)]
struct Dictionary {
    object: Weak<Object>,
    wear: f32,
}

/// Controllers name their objects by a prefix, a dash and a suffix.
fn workload(key: &str) -> &str {
    key.rsplit_once('-').map_or(key, |(prefix, _)| prefix)
}

impl Dictionary {
    /// `None` if `object` might keep more memory alive than it saves: a much larger object, or a
    /// past version of itself that nothing else needs.
    fn for_object(&mut self, object: &Object) -> Option<(Arc<Object>, &mut f32)> {
        let whole = self.object.upgrade()?;
        let is_worth_keeping = whole.item_size() <= 2 * object.item_size()
            && (self.wear > 0.0 || whole.key() != object.key());
        is_worth_keeping.then_some((whole, &mut self.wear))
    }
}

impl Compressor {
    /// The same object, in the form in which a store keeps it.
    pub fn compress(&self, object: Object) -> Arc<Object> {
        if object.item_size() > WINDOW {
            return Arc::new(object);
        }
        let Dictionaries {
            by_workload,
            latest,
            buffer,
        } = &mut *self.0.lock();
        let hash = by_workload.hasher().hash_one(workload(object.key())) as u32;
        let own = (by_workload.get_mut(&hash)).and_then(|it| it.for_object(&object));
        if let Some((dictionary, wear)) = own.or_else(|| latest.for_object(&object)) {
            let compressed = dictionary.compress(object.item().bytes(), buffer);
            let share = compressed.len() as f32 / object.item_size() as f32;
            *wear += share * share;
            if share <= 0.5 && *wear <= 1.0 {
                return Arc::new(object.compressed(compressed, dictionary));
            }
        }
        let whole = Arc::new(object);
        *latest = Dictionary {
            object: Arc::downgrade(&whole),
            wear: 0.0,
        };
        // Before it would grow, and then with room to spare so that this is rare.
        if by_workload.len() == by_workload.capacity() {
            by_workload.retain(|_, it| it.object.strong_count() > 0);
            by_workload.reserve(by_workload.len() / 2);
        }
        by_workload.insert(hash, latest.clone());
        whole
    }
}
