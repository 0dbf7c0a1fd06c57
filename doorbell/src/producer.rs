//! The poster's place in a ring.

use std::hint::assert_unchecked;

use crate::sync::AtomicU64;
use crate::{Ledger, Ring, Span};

/// Gives out the slots of a ring in turn, as the poller frees them.
///
/// One comparison stands for all checks: `stop` is where the ring ends or, if that is sooner, where
/// its free part ended when we last looked at the poller's count.
#[derive(Debug)]
pub struct Producer<const LEAST: usize> {
    next: u32,
    stop: u32,
    /// How many requests came before this lap's first.
    lap: u32,
    capacity: u32,
    ring: Ring<LEAST>,
    ledger: Ledger,
}

/// A free slot, with all that posting needs to know of it, so that nothing is loaded twice.
#[derive(Clone, Copy, Debug)]
pub struct Vacancy<const LEAST: usize> {
    start: *mut u8,
    id: *const AtomicU64,
    stride: u32,
    index: u32,
    lap: u32,
}

// SAFETY: it points into a ring and a ledger, which any thread may use.
unsafe impl<const LEAST: usize> Send for Vacancy<LEAST> {}

impl<const LEAST: usize> Producer<LEAST> {
    /// Up to `capacity` requests can be outstanding.
    ///
    /// # Panics
    /// Unless the ledger has an id for each slot.
    pub fn new(ring: Ring<LEAST>, ledger: Ledger, capacity: u32) -> Self {
        assert_eq!(ring.slots(), ledger.slots());
        Self { next: 0, stop: 0, lap: 0, capacity, ring, ledger }
    }

    /// The ring.
    #[inline(always)]
    pub fn ring(&self) -> &Ring<LEAST> {
        &self.ring
    }

    /// The next slot, if it is free. Only completions free slots (C15).
    ///
    /// # Safety
    /// The vacancy is used only while this producer lives.
    #[inline(always)]
    pub unsafe fn vacancy(&mut self) -> Option<Vacancy<LEAST>> {
        let mut index = self.next;
        if index >= self.stop {
            std::hint::cold_path();
            let slots = self.ring.slots();
            if index >= slots {
                (index, self.next, self.lap) = (0, 0, self.lap.wrapping_add(slots));
            }
            let free_until =
                self.ledger.retired().wrapping_add(self.capacity).wrapping_sub(self.lap);
            if free_until as i32 <= index as i32 || slots == 0 {
                self.stop = 0;
                return None;
            }
            self.stop = free_until.min(slots);
        }
        // SAFETY: the index is below `stop`, which is at most the number of slots and of ids.
        let (start, id) =
            unsafe { (self.ring.slot_unchecked(index).start(), self.ledger.place(index)) };
        Some(Vacancy { start, id, stride: self.ring.stride(), index, lap: self.lap })
    }

    /// Gives the latest vacancy to the request `id`.
    #[inline(always)]
    pub fn fill(&mut self, vacancy: &Vacancy<LEAST>, id: u64) {
        self.next = vacancy.index + 1;
        // SAFETY: the promise that `vacancy` asked for.
        unsafe { &*vacancy.id }.store(id, std::sync::atomic::Ordering::Relaxed);
    }

    /// Goes back to a slot that was filled and never shown to the card.
    pub fn rewind(&mut self, vacancy: &Vacancy<LEAST>) {
        (self.next, self.stop, self.lap) = (vacancy.index, 0, vacancy.lap);
    }

    /// Goes back to the start (C14).
    pub fn reset(&mut self) {
        (self.next, self.stop, self.lap) = (0, 0, 0);
    }

    /// How many requests can be outstanding.
    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// Changes that.
    pub fn set_capacity(&mut self, capacity: u32) {
        (self.capacity, self.stop) = (capacity, 0);
    }

    /// How many requests have been posted and not yet retired.
    #[inline]
    pub fn outstanding(&self) -> u32 {
        self.lap.wrapping_add(self.next).wrapping_sub(self.ledger.retired())
    }

    /// The index and the bytes of the slot that was filled `age` requests before the latest.
    pub fn filled(&self, age: u32) -> Option<(u32, Span<'_>)> {
        let slots = self.ring.slots();
        let index = (self.next + slots.checked_sub(age.checked_add(1)?)?) % slots;
        Some((index, self.ring.slot(index)))
    }
}

impl<const LEAST: usize> Vacancy<LEAST> {
    /// The slot's bytes.
    #[inline(always)]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: it is a slot of a `Ring<LEAST>`, which lives by the promise that `vacancy` asked for.
        unsafe {
            assert_unchecked(self.stride as usize >= LEAST);
            Span::new(self.start, self.stride as usize)
        }
    }

    /// The slot's index.
    #[inline(always)]
    pub fn index(&self) -> u32 {
        self.index
    }

    /// The slot's offset in its ring.
    #[inline(always)]
    pub fn offset(&self) -> u32 {
        self.index * self.stride
    }

    /// How many requests came before.
    #[inline(always)]
    pub fn counter(&self) -> u32 {
        self.lap.wrapping_add(self.index)
    }

    /// How many came before this lap's first.
    #[inline(always)]
    pub fn lap(&self) -> u32 {
        self.lap
    }
}
