//! The poster's place in a ring.

use std::hint::assert_unchecked;
use std::ops::Range;
use std::ptr::NonNull;

use crate::ring::ODD_LAP;
use crate::{Entry, Ledger, Ring, Span};

/// Gives out the slots of a ring in turn, as the poller frees them.
///
/// One comparison stands for all checks: `stop` is where the ring ends or, if that is sooner, where
/// its free part ended when we last [looked](Self::look_ahead) at the poller's count.
#[derive(Debug)]
#[repr(C)]
pub struct Producer<const LEAST: usize> {
    next: usize,
    stop: usize,
    /// Where the next [link](Self::link_to) goes.
    latest: Lead,
    /// How many requests came before this lap's first.
    lap: u32,
    parity: u8,
    ring: Ring<LEAST>,
    ledger: Ledger,
    capacity: u32,
}

/// A free slot.
#[derive(Clone, Copy, Debug)]
pub struct Vacancy<const LEAST: usize> {
    lead: Lead,
    index: usize,
    stride: u32,
}

/// The first word of a slot, which hands it or its successor to the card.
#[derive(Clone, Copy, Debug)]
pub struct Lead(NonNull<u8>);

/// A producer's place at some time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    next: u32,
    lap: u32,
}

// SAFETY: it points into a ring or a ledger, which any thread may use.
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

    /// The next slot, if it is known to be free.
    ///
    /// # Safety
    /// The vacancy, and each [`Lead`] that comes of it, is used only with this producer and while it lives.
    #[inline(always)]
    pub unsafe fn vacancy(&self) -> Option<Vacancy<LEAST>> {
        // SAFETY: the caller's promise.
        unsafe { self.vacancy_at(self.next) }
    }

    /// The next slot's index.
    #[inline(always)]
    pub fn next(&self) -> usize {
        self.next
    }

    /// Like [`Self::vacancy`], for a caller that has [that index](Self::next) in a register.
    ///
    /// # Safety
    /// As for [`Self::vacancy`].
    #[inline(always)]
    pub unsafe fn vacancy_at(&self, index: usize) -> Option<Vacancy<LEAST>> {
        if index >= self.stop {
            std::hint::cold_path();
            return None;
        }
        // SAFETY: the index is below `stop`, which is at most the number of slots.
        let lead = Lead::of(unsafe { self.ring.slot_unchecked(index as u32) });
        Some(Vacancy { lead, index, stride: self.ring.stride() })
    }

    /// Learns which of the next slots are free, up to `most`. Only completions free slots (C15).
    #[inline(always)]
    pub fn look_ahead(&mut self, most: u32) -> Range<u32> {
        let slots = self.ring.slots();
        if self.next >= slots as usize {
            (self.next, self.lap) = (0, self.lap.wrapping_add(slots));
            self.parity ^= ODD_LAP;
        }
        let next = self.next as u32;
        let free_until =
            self.ledger.book().retired().wrapping_add(self.capacity).wrapping_sub(self.lap);
        let stop =
            (free_until as i32).max(0).cast_unsigned().min(slots).min(next.saturating_add(most));
        self.stop = stop as usize;
        next..stop
    }

    /// Gives the latest vacancy to the request `id`.
    #[inline(always)]
    pub fn fill(&mut self, vacancy: &Vacancy<LEAST>, id: u64) {
        // SAFETY: it is one of our slots, by the promise that `vacancy` asked for.
        unsafe { self.ledger.book().entry_unchecked(vacancy.index) }.set(id);
        self.next = vacancy.successor();
    }

    /// Notes where the next link goes, and returns where this one does.
    #[inline(always)]
    pub fn link_to(&mut self, lead: Lead) -> Lead {
        std::mem::replace(&mut self.latest, lead)
    }

    /// A word for a link that the card is not to see yet.
    ///
    /// # Safety
    /// As for [`Self::vacancy`].
    #[inline(always)]
    pub unsafe fn hidden_lead(&self) -> Lead {
        // SAFETY: the ledger keeps the word alive, and only the poster uses it.
        Lead::of(unsafe { Span::new(self.ledger.book().spare_word().cast(), 8) })
    }

    /// The slot that was filled last at `mark`.
    #[inline(always)]
    pub fn before(&self, mark: Mark) -> Span<'_> {
        self.ring.slot(mark.next.wrapping_sub(1))
    }

    /// The ids of the requests since `mark`, from the latest back.
    #[inline(always)]
    pub fn ids_since(&self, mark: Mark) -> impl Iterator<Item = u64> {
        let (book, mut slot) = (self.ledger.book(), self.next as u32);
        (0..self.mark().counter().wrapping_sub(mark.counter())).map_while(move |_| {
            slot = slot.checked_sub(1).unwrap_or(book.last());
            book.entry(slot).map(Entry::get)
        })
    }

    /// How many requests came before the latest vacancy's.
    #[inline(always)]
    pub fn counter_of(&self, vacancy: &Vacancy<LEAST>) -> u32 {
        self.lap.wrapping_add(vacancy.index())
    }

    /// The top bit of a byte, if the latest vacancy is on an odd lap; else 0. The ring's depth must be
    /// a power of two.
    #[inline(always)]
    pub fn parity(&self) -> u8 {
        self.parity
    }

    /// The parity of the request after the first `counter`.
    pub fn parity_at(&self, counter: u32) -> u8 {
        if counter & self.ring.slots() == 0 { 0 } else { ODD_LAP }
    }

    /// The present place.
    #[inline(always)]
    pub fn mark(&self) -> Mark {
        Mark { next: self.next as u32, lap: self.lap }
    }

    /// Goes back to an earlier place, if the card has been shown nothing since.
    pub fn rewind(&mut self, Mark { next, lap }: Mark) {
        (self.next, self.stop, self.lap) = (next as usize, 0, lap);
        self.parity = self.parity_at(lap);
        self.latest = Lead::of(self.before(self.mark()));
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
    #[inline(always)]
    pub fn outstanding(&self) -> u32 {
        // A faulty card can retire more than there were.
        (self.mark().counter().wrapping_sub(self.ledger.book().retired()) as i32).max(0) as u32
    }

    /// The index and the bytes of the slot that was filled `age` requests before the latest.
    pub fn filled(&self, age: u32) -> Option<(u32, Span<'_>)> {
        let slots = self.ring.slots();
        let index = (self.next as u32 + slots.checked_sub(age.checked_add(1)?)?) % slots;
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

    /// The slot's first word.
    #[inline(always)]
    pub fn lead(&self) -> Lead {
        self.lead
    }

    /// The index after the slot's.
    #[inline(always)]
    pub fn successor(&self) -> usize {
        self.index + 1
    }

    /// The slot's index.
    #[inline(always)]
    pub fn index(&self) -> u32 {
        self.index as u32
    }

    /// The slot's offset in its ring.
    #[inline(always)]
    pub fn offset(&self) -> u32 {
        self.index().wrapping_mul(self.stride)
    }
}

impl Lead {
    #[inline(always)]
    fn of(slot: Span<'_>) -> Self {
        // SAFETY: no span is at address 0.
        Self(unsafe { NonNull::new_unchecked(slot.part(0, 8).start()) })
    }

    /// Its bytes.
    #[inline(always)]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: `of` checked the length, and the memory lives by the promise that `vacancy` asked for.
        unsafe { Span::new(self.0.as_ptr(), 8) }
    }
}

impl Mark {
    /// How many requests came before.
    #[inline(always)]
    pub fn counter(self) -> u32 {
        self.lap.wrapping_add(self.next)
    }
}
