//! Equal slots in shared pages.

use std::hint::assert_unchecked;
use std::sync::Arc;

use crate::{Pages, Span, sync};

/// The parity of an odd lap, as the cards have it in their owner bytes.
pub(crate) const ODD_LAP: u8 = 0x80;

/// A ring whose slots have at least `LEAST` bytes, so that accesses below that need no check.
#[derive(Clone, Debug)]
#[repr(C)]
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
            let start = self.start.add(index.wrapping_mul(self.stride) as usize);
            Span::new(sync::folded(start), self.stride as usize)
        }
    }
}
