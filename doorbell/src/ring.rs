//! Equal slots in shared pages.

use std::hint::assert_unchecked;
use std::sync::Arc;

use crate::{Pages, Span};

/// A ring whose slots have at least `LEAST` bytes, so that accesses below that need no check.
#[derive(Clone, Debug)]
pub struct Ring<const LEAST: usize> {
    start: *mut u8,
    slots: u32,
    last: u32,
    stride: u32,
    _pages: Arc<Pages>,
}

// SAFETY: the pointer is into `_pages`, which any thread may use and release.
unsafe impl<const LEAST: usize> Send for Ring<LEAST> {}
// SAFETY: as above; the memory is never behind a reference.
unsafe impl<const LEAST: usize> Sync for Ring<LEAST> {}

impl<const LEAST: usize> Ring<LEAST> {
    /// A ring of `slots` from `offset` on. One with no slots has the pages' start for its slot 0.
    ///
    /// # Panics
    /// If it does not fit `pages`, or the stride is below `LEAST` or no multiple of 8.
    pub fn new(pages: &Arc<Pages>, offset: u32, slots: u32, stride: u32) -> Self {
        assert!(stride as usize >= LEAST && stride.is_multiple_of(8));
        let bytes = slots.max(1).checked_mul(stride).expect("a ring of less than 4 GiB");
        let start =
            pages.span().part(if slots == 0 { 0 } else { offset as usize }, bytes as usize).start();
        Self { start, slots, last: slots.max(1) - 1, stride, _pages: pages.clone() }
    }

    /// The number of slots.
    #[inline(always)]
    pub fn slots(&self) -> u32 {
        self.slots
    }

    /// The size of a slot.
    #[inline(always)]
    pub fn stride(&self) -> u32 {
        self.stride
    }

    /// One slot. An index past the end gives the last, so the one before 0 is simply -1 (T6).
    #[inline(always)]
    pub fn slot(&self, index: u32) -> Span<'_> {
        // SAFETY: the index is at most `last`.
        unsafe { self.slot_unchecked(index.min(self.last)) }
    }

    /// The slot that `counter` comes to, in a ring whose depth is a power of two.
    #[inline(always)]
    pub fn wrapped(&self, counter: u32) -> Span<'_> {
        // SAFETY: the index is at most `last`, whatever the depth.
        unsafe { self.slot_unchecked(counter & self.last) }
    }

    /// # Safety
    /// `index` is at most `last`.
    #[inline(always)]
    pub(crate) unsafe fn slot_unchecked(&self, index: u32) -> Span<'_> {
        // SAFETY: `new` checked the stride, and that all slots up to `last` lie in the pages.
        unsafe {
            assert_unchecked(self.stride as usize >= LEAST);
            Span::new(
                self.start.add(index.unchecked_mul(self.stride) as usize),
                self.stride as usize,
            )
        }
    }
}

/// A place that walks round a ring, with no sum or check to make on looking at it. It shows the last
/// `BYTES` of each slot.
#[derive(Debug)]
pub struct Cursor<const BYTES: usize> {
    here: *mut u8,
    end: *mut u8,
    ring: Ring<BYTES>,
}

// SAFETY: the pointers are into the ring, which may be sent.
unsafe impl<const BYTES: usize> Send for Cursor<BYTES> {}

impl<const BYTES: usize> Cursor<BYTES> {
    /// Starts at the slot `index`.
    pub fn new(ring: Ring<BYTES>, index: u32) -> Self {
        let here = Self::tail(&ring, index).start();
        let end = Self::tail(&ring, ring.last).start().wrapping_add(ring.stride as usize);
        Self { here, end, ring }
    }

    fn tail(ring: &Ring<BYTES>, index: u32) -> Span<'_> {
        ring.slot(index).part(ring.stride as usize - BYTES, BYTES)
    }

    /// The ring.
    #[inline(always)]
    pub fn ring(&self) -> &Ring<BYTES> {
        &self.ring
    }

    /// What the cursor would show at the slot `index`.
    pub fn at(&self, index: u32) -> Span<'_> {
        Self::tail(&self.ring, index)
    }

    /// The present slot.
    #[inline(always)]
    pub fn here(&self) -> Span<'_> {
        // SAFETY: `here` starts as a slot's tail and only ever moves to another's.
        unsafe { Span::new(self.here, BYTES) }
    }

    /// Moves to the next slot, and says whether that is the ring's first.
    #[inline(always)]
    pub fn advance(&mut self) -> bool {
        self.here = self.here.wrapping_add(self.ring.stride as usize);
        let wrapped = self.here == self.end;
        if wrapped {
            std::hint::cold_path();
            self.here = self.ring.start.wrapping_add(self.ring.stride as usize - BYTES);
        }
        wrapped
    }
}
