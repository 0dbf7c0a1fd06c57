//! The poster's place in a ring.

use std::hint::assert_unchecked;
use std::ptr::NonNull;

use crate::ring::ODD_LAP;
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
    parity: u8,
    capacity: u32,
    /// The slot that was last [linked to](Self::link_to).
    latest: Lead,
    ring: Ring<LEAST>,
    ledger: Ledger,
}

/// A free slot.
#[derive(Clone, Copy, Debug)]
pub struct Vacancy<const LEAST: usize> {
    lead: Lead,
    stride: u32,
    index: u32,
}

/// The first 16 bytes of a slot, which hold the words that hand it or its successor to the card.
#[derive(Clone, Copy, Debug)]
pub struct Lead(NonNull<u8>);

/// A producer's place at some time.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    next: u32,
    lap: u32,
}

// SAFETY: it points into a ring, which any thread may use.
unsafe impl Send for Lead {}

impl<const LEAST: usize> Producer<LEAST> {
    /// Up to `capacity` requests can be outstanding.
    ///
    /// # Panics
    /// Unless the ledger has an id for each slot.
    pub fn new(ring: Ring<LEAST>, ledger: Ledger, capacity: u32) -> Self {
        assert_eq!(ring.slots(), ledger.book().slots());
        let latest = Lead::of(ring.slot(u32::MAX));
        Self { next: 0, stop: 0, lap: 0, parity: 0, capacity, latest, ring, ledger }
    }

    /// The ring.
    #[inline(always)]
    pub fn ring(&self) -> &Ring<LEAST> {
        &self.ring
    }

    /// The next slot, if it is free. Only completions free slots (C15).
    ///
    /// # Safety
    /// The vacancy, and each [`Lead`] that comes of it, is used only with this producer and while it lives.
    #[inline(always)]
    pub unsafe fn vacancy(&mut self) -> Option<Vacancy<LEAST>> {
        let mut index = self.next;
        if index >= self.stop {
            std::hint::cold_path();
            self.look_ahead()?;
            index = self.next;
        }
        // SAFETY: the index is below `stop`, which is at most the number of slots.
        let lead = Lead::of(unsafe { self.ring.slot_unchecked(index) });
        Some(Vacancy { lead, stride: self.ring.stride(), index })
    }

    /// Moves `stop` past `next`, if the poller's count allows that.
    #[inline(always)]
    fn look_ahead(&mut self) -> Option<()> {
        let slots = self.ring.slots();
        if self.next >= slots {
            (self.next, self.lap) = (0, self.lap.wrapping_add(slots));
            self.parity ^= ODD_LAP;
        }
        let free_until =
            self.ledger.book().retired().wrapping_add(self.capacity).wrapping_sub(self.lap);
        self.stop = (free_until as i32).max(0).cast_unsigned().min(slots);
        (self.next < self.stop).then_some(())
    }

    /// Gives the latest vacancy to the request `id`.
    #[inline(always)]
    pub fn fill(&mut self, vacancy: &Vacancy<LEAST>, id: u64) {
        // SAFETY: it is one of our slots, by the promise that `vacancy` asked for.
        unsafe { self.ledger.book().entry_unchecked(vacancy.index) }.set(id);
        self.next = vacancy.index + 1;
    }

    /// The slot before `vacancy`, for a ring in which each slot is asked for in turn.
    #[inline(always)]
    pub fn link_to(&mut self, vacancy: &Vacancy<LEAST>) -> Lead {
        std::mem::replace(&mut self.latest, vacancy.lead)
    }

    /// How many requests came before the latest vacancy's.
    #[inline(always)]
    pub fn counter_of(&self, vacancy: &Vacancy<LEAST>) -> u32 {
        self.lap.wrapping_add(vacancy.index)
    }

    /// The top bit of a byte, if the latest vacancy is on an odd lap; else 0. The ring's depth must be
    /// a power of two.
    #[inline(always)]
    pub fn parity(&self) -> u8 {
        self.parity
    }

    /// The present place.
    #[inline(always)]
    pub fn mark(&self) -> Mark {
        Mark { next: self.next, lap: self.lap }
    }

    /// Goes back to an earlier place, if the card has been shown nothing since.
    pub fn rewind(&mut self, Mark { next, lap }: Mark) {
        self.parity = if lap & self.ring.slots() == 0 { 0 } else { ODD_LAP };
        (self.next, self.stop, self.lap) = (next, 0, lap);
        self.latest = Lead::of(self.ring.slot(next.wrapping_sub(1)));
    }

    /// Goes back to the start (C14).
    pub fn reset(&mut self) {
        self.rewind(Mark::START);
    }

    /// How many requests can be outstanding.
    #[inline(always)]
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
        self.mark().counter().wrapping_sub(self.ledger.book().retired())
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
            Span::new(self.lead.0.as_ptr(), self.stride as usize)
        }
    }

    /// The slot's start.
    #[inline(always)]
    pub fn lead(&self) -> Lead {
        self.lead
    }

    /// The slot's index.
    #[inline(always)]
    pub fn index(&self) -> u32 {
        self.index
    }

    /// The slot's offset in its ring.
    #[inline(always)]
    pub fn offset(&self) -> u32 {
        self.index.wrapping_mul(self.stride)
    }
}

impl Lead {
    const BYTES: usize = 16;

    #[inline(always)]
    fn of(slot: Span<'_>) -> Self {
        // SAFETY: no span is at address 0.
        Self(unsafe { NonNull::new_unchecked(slot.part(0, Self::BYTES).start()) })
    }

    /// Its bytes.
    #[inline(always)]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: `of` checked the length, and the ring lives by the promise that `vacancy` asked for.
        unsafe { Span::new(self.0.as_ptr(), Self::BYTES) }
    }
}

impl Mark {
    /// Before the first request.
    pub const START: Self = Self { next: 0, lap: 0 };

    /// How many requests came before.
    #[inline(always)]
    pub fn counter(self) -> u32 {
        self.lap.wrapping_add(self.next)
    }
}
