//! All that the posting half and the completing half of a work queue share.

use std::collections::TryReserveError;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release as Publish};

use crate::sync::AtomicU64;
use crate::words::Words;

/// Frees what an id stands for, when its queue goes with the request unfinished. 0 stands for nothing.
pub type Release = fn(u64);

#[derive(Debug)]
struct Shared {
    /// The count, at least one id, and a spare word that is the poster's own.
    words: Box<[AtomicU64]>,
    release: Option<Release>,
}

/// The id of the request in each slot, and the count of requests that have left the queue.
///
/// The poster writes a slot's id only while the slot is free, and the poller reads it only after the
/// card has completed it, so the card orders that direction. The count orders the other.
#[derive(Clone, Debug)]
pub struct Ledger {
    book: Book<'static>,
    shared: Arc<Shared>,
}

/// An open [`Ledger`], which can stay in registers.
#[derive(Clone, Copy, Debug)]
pub struct Book<'a> {
    words: *const AtomicU64,
    slots: u32,
    last: u32,
    ledger: PhantomData<&'a Ledger>,
}

/// One slot's id.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    words: *const AtomicU64,
    slot: usize,
    ledger: PhantomData<&'a Ledger>,
}

// SAFETY: the pointer is to atomics that a ledger owns.
unsafe impl Send for Book<'_> {}
// SAFETY: as above.
unsafe impl Sync for Book<'_> {}

impl Ledger {
    /// A ledger of `slots` ids, all 0.
    pub fn new(slots: u32, release: Option<Release>) -> Result<Self, TryReserveError> {
        let mut words = Vec::new();
        words.try_reserve_exact(2 + slots.max(1) as usize)?;
        Ok(Self::within(words, slots, release))
    }

    /// A ledger of no slots.
    pub fn empty() -> Self {
        Self::within(Vec::new(), 0, None)
    }

    fn within(mut words: Vec<AtomicU64>, slots: u32, release: Option<Release>) -> Self {
        let last = slots.max(1) - 1;
        words.resize_with(3 + last as usize, || AtomicU64::new(0));
        let shared = Arc::new(Shared { words: words.into(), release });
        let book = Book { words: shared.words.as_ptr(), slots, last, ledger: PhantomData };
        Self { book, shared }
    }

    /// Opens it.
    #[inline(always)]
    pub fn book(&self) -> Book<'_> {
        self.book
    }

    /// Poller: frees what the id in `slot` stands for, since its completion is thrown away.
    pub fn discard(&self, slot: u32) {
        if let (Some(release), Some(entry)) = (self.shared.release, self.book().entry(slot)) {
            release(entry.take());
        }
    }
}

impl<'a> Book<'a> {
    /// The number of slots.
    #[inline(always)]
    pub fn slots(self) -> u32 {
        self.slots
    }

    /// The last slot, or 0 if there is none.
    #[inline(always)]
    pub fn last(self) -> u32 {
        self.last
    }

    /// The entry of a slot that the card named, if there is such a slot.
    #[inline(always)]
    pub fn entry(self, slot: u32) -> Option<Entry<'a>> {
        if slot >= self.slots {
            std::hint::cold_path();
            return None;
        }
        // SAFETY: a slot below `slots` is at most `last`.
        Some(unsafe { self.entry_unchecked(slot as usize) })
    }

    /// The entry that `counter` comes to, where the number of slots is a power of two.
    #[inline(always)]
    pub fn wrapped(self, counter: u32) -> Entry<'a> {
        // SAFETY: the slot is at most `last`, whatever their number.
        unsafe { self.entry_unchecked((counter & self.last) as usize) }
    }

    /// # Safety
    /// `slot` is at most `last`.
    #[inline(always)]
    pub(crate) unsafe fn entry_unchecked(self, slot: usize) -> Entry<'a> {
        Entry { words: self.words, slot, ledger: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn spare_word(self) -> *mut AtomicU64 {
        self.words.wrapping_add(2 + self.last as usize).cast_mut()
    }

    /// Poller: frees the slots of the first `count` requests. It has read their ids.
    #[inline(always)]
    pub fn retire(self, count: u32) {
        // SAFETY: the ledger keeps its words alive.
        unsafe { Words::set_count(self.words, count.into(), Publish) }
    }

    /// How many requests have left the queue in all.
    #[inline(always)]
    pub fn retired(self) -> u32 {
        // SAFETY: the ledger keeps its words alive.
        unsafe { Words::count(self.words, Acquire) as u32 }
    }
}

impl Entry<'_> {
    /// Poster: notes the request in a free slot.
    #[inline(always)]
    pub fn set(self, id: u64) {
        // SAFETY: an entry is made only for a slot that a live ledger has.
        unsafe { Words::set(self.words, self.slot, id) }
    }

    /// Poller: the id.
    #[inline(always)]
    pub fn get(self) -> u64 {
        // SAFETY: as in `set`.
        unsafe { Words::get(self.words, self.slot) }
    }

    /// Poller: like [`Self::get`], and leaves 0, so that an id that owns something has one owner.
    #[inline(always)]
    pub fn take(self) -> u64 {
        let id = self.get();
        self.set(0);
        id
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            self.words[1..self.words.len() - 1].iter().for_each(|id| release(id.load(Relaxed)));
        }
    }
}
