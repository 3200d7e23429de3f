//! Counting the memory that objects and indexes take, and freeing much of it without a pause.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Freeing so many objects takes a few milliseconds.
const MAX_FREED_AT_ONCE: usize = 10_000;

/// About how much memory all objects and indexes take, whoever holds them: a store, a fill or a
/// slow reader.
pub fn live_bytes() -> usize {
    LIVE_BYTES.load(Ordering::Relaxed)
}

/// A part of [`live_bytes`], for as long as it lasts.
#[derive(Debug, Default)]
pub(crate) struct Counted(usize);

impl Counted {
    pub fn get(&self) -> usize {
        self.0
    }

    pub fn set(&mut self, bytes: usize) {
        if bytes != self.0 {
            LIVE_BYTES.fetch_add(bytes.wrapping_sub(self.0), Ordering::Relaxed);
            self.0 = bytes;
        }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// Does `work` that frees `count` objects, on a thread of its own if they are many.
pub(crate) fn free(count: usize, work: impl FnOnce() + Send + 'static) {
    if count <= MAX_FREED_AT_ONCE {
        return work();
    }
    // If there is no thread to be had, what `work` owns is dropped here.
    let _ = std::thread::Builder::new().spawn(work);
}

/// Held by every clone of a persistent tree. The last one to go frees all that they shared.
#[derive(Clone, Debug)]
pub(crate) struct Clones(Option<Arc<()>>);

impl Default for Clones {
    fn default() -> Self {
        Self(Some(Arc::default()))
    }
}

impl Clones {
    /// Whether both go back to the same tree.
    pub fn is_same_tree(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }

    /// To be called as a clone is dropped. Returns whether it was the last.
    pub fn leave(&mut self) -> bool {
        self.0.take().and_then(Arc::into_inner).is_some()
    }
}
