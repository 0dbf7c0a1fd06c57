//! All that the posting half and the completing half of a work queue share.

use std::collections::TryReserveError;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release as Publish};

use crate::sync::{AtomicU32, AtomicU64};

/// Frees what an id stands for, when its queue goes with the request unfinished. 0 stands for nothing.
pub type Release = fn(u64);

#[derive(Debug)]
struct Shared {
    retired: AtomicU32,
    ids: Box<[AtomicU64]>,
    release: Option<Release>,
}

/// The id of the request in each slot, and the count of requests that have left the queue.
///
/// The poster writes a slot's id only while the slot is free, and the poller reads it only after the
/// card has completed it, so the card orders that direction. The count orders the other.
#[derive(Clone, Debug)]
pub struct Ledger {
    /// A copy of `shared.ids`, which spares the poster the cache line that the poller writes.
    ids: *const [AtomicU64],
    shared: Arc<Shared>,
}

// SAFETY: the pointer is to atomics that `shared` owns.
unsafe impl Send for Ledger {}
// SAFETY: as above.
unsafe impl Sync for Ledger {}

impl Ledger {
    /// A ledger of `slots` ids, all 0.
    pub fn new(slots: u32, release: Option<Release>) -> Result<Self, TryReserveError> {
        let mut ids = Vec::new();
        ids.try_reserve_exact(slots as usize)?;
        ids.resize_with(slots as usize, || AtomicU64::new(0));
        Ok(Self::of(ids, release))
    }

    /// A ledger of no slots.
    pub fn empty() -> Self {
        Self::of(Vec::new(), None)
    }

    fn of(ids: Vec<AtomicU64>, release: Option<Release>) -> Self {
        let shared = Arc::new(Shared { retired: AtomicU32::new(0), ids: ids.into(), release });
        Self { ids: &raw const *shared.ids, shared }
    }

    #[inline(always)]
    fn ids(&self) -> &[AtomicU64] {
        // SAFETY: `shared` keeps them alive.
        unsafe { &*self.ids }
    }

    /// The number of slots.
    #[inline(always)]
    pub fn slots(&self) -> u32 {
        self.ids().len() as u32
    }

    /// Poster: notes the request in a free slot.
    #[inline(always)]
    pub fn enter(&self, slot: u32, id: u64) {
        let (ids, slot) = (self.ids(), slot as usize);
        if slot < ids.len() {
            ids[slot].store(id, Relaxed);
        }
    }

    /// # Safety
    /// There is such a slot.
    #[inline(always)]
    pub(crate) unsafe fn place(&self, slot: u32) -> *const AtomicU64 {
        // SAFETY: the caller's promise.
        unsafe { self.ids.cast::<AtomicU64>().add(slot as usize) }
    }

    /// Poller: the request in a slot that the card named; `None` if there is no such slot.
    #[inline(always)]
    pub fn id(&self, slot: u32) -> Option<u64> {
        let (ids, slot) = (self.ids(), slot as usize);
        if slot < ids.len() { Some(ids[slot].load(Relaxed)) } else { None }
    }

    /// Poller: like [`Self::id`], and leaves 0, so that an id that owns something has one owner.
    #[inline(always)]
    pub fn take(&self, slot: u32) -> Option<u64> {
        let id = self.id(slot)?;
        self.enter(slot, 0);

        Some(id)
    }

    /// Poller: frees what the id in `slot` stands for, since its completion is thrown away.
    pub fn discard(&self, slot: u32) {
        if let (Some(release), Some(id)) = (self.shared.release, self.take(slot)) {
            release(id);
        }
    }

    /// Poller: frees the slots of the first `count` requests. It has read their ids.
    #[inline(always)]
    pub fn retire(&self, count: u32) {
        self.shared.retired.store(count, Publish);
    }

    /// Poster: how many requests have left the queue in all.
    #[inline(always)]
    pub fn retired(&self) -> u32 {
        self.shared.retired.load(Acquire)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            self.ids.iter().for_each(|id| release(id.load(Relaxed)));
        }
    }
}
