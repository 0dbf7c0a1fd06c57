//! The poller's place in a ring.

use crate::ring::ODD_LAP;
use crate::{Ring, Span};

/// A place that walks round a ring whose depth and stride are powers of two, with no sum or check
/// to make on looking at it. It shows the last `BYTES` of each slot.
#[derive(Debug)]
pub struct Cursor<const BYTES: usize> {
    here: *mut u8,
    end: *mut u8,
    stride: usize,
    passed: u32,
    parity: u8,
    stride_log: u8,
    ring: Ring<BYTES>,
}

/// How far a [`Walk`] may go. It fills a word: padding would be copied in overlapping pieces, each of
/// which waits for all earlier stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
pub enum Steps {
    /// The step is counted as it is made.
    One,
    /// They are measured at the end.
    Many,
}

/// A cursor in use, whose place stays in a register until this is dropped.
#[derive(Debug)]
pub struct Walk<'a, const BYTES: usize> {
    here: *mut u8,
    end: *mut u8,
    stride: usize,
    steps: Steps,
    cursor: &'a mut Cursor<BYTES>,
}

// SAFETY: the pointers are into the ring, which may be sent.
unsafe impl<const BYTES: usize> Send for Cursor<BYTES> {}

impl<const BYTES: usize> Cursor<BYTES> {
    /// Starts as if it had passed that many slots.
    pub fn new(ring: Ring<BYTES>, passed: u32) -> Self {
        let stride = ring.stride() as usize;
        let here = Self::tail(&ring, passed).start();
        let end = ring.slot(u32::MAX).start().wrapping_add(2 * stride - BYTES);
        let mut cursor =
            Self { here, end, stride, passed, parity: 0, stride_log: stride.ilog2() as u8, ring };
        cursor.parity = cursor.parity_at(passed);
        cursor
    }

    #[inline(always)]
    fn tail(ring: &Ring<BYTES>, counter: u32) -> Span<'_> {
        const { assert!(BYTES.is_multiple_of(8)) };
        // SAFETY: a slot has at least `BYTES`, and its stride is a multiple of 8 too.
        unsafe {
            Span::new(ring.wrapped(counter).start().add(ring.stride() as usize - BYTES), BYTES)
        }
    }

    /// The number of slots.
    #[inline(always)]
    pub fn slots(&self) -> u32 {
        self.ring.slots()
    }

    /// How many it has passed.
    #[inline(always)]
    pub fn passed(&self) -> u32 {
        self.passed
    }

    /// What it shows when it has passed `counter` slots.
    #[inline]
    pub fn at(&self, counter: u32) -> Span<'_> {
        Self::tail(&self.ring, counter)
    }

    /// Its [parity](Self::parity) then.
    #[inline]
    pub fn parity_at(&self, counter: u32) -> u8 {
        if counter & self.slots() == 0 { 0 } else { ODD_LAP }
    }

    /// The top bit of a byte on an odd lap, else 0.
    #[inline(always)]
    pub fn parity(&self) -> u8 {
        self.parity
    }

    /// The present slot.
    #[inline(always)]
    pub fn here(&self) -> Span<'_> {
        // SAFETY: `here` starts as a slot's tail and only ever moves to another's.
        unsafe { Span::new(self.here, BYTES) }
    }

    /// The next slot, unless that is on the next lap.
    #[inline(always)]
    pub fn ahead(&self) -> Option<Span<'_>> {
        let next = self.here.wrapping_add(self.stride);
        // SAFETY: before the end, it is another slot's tail.
        (next != self.end).then(|| unsafe { Span::new(next, BYTES) })
    }

    /// Gets ready to move.
    #[inline(always)]
    pub fn walk(&mut self, steps: Steps) -> Walk<'_, BYTES> {
        Walk { here: self.here, end: self.end, stride: self.stride, steps, cursor: self }
    }
}

impl<const BYTES: usize> Walk<'_, BYTES> {
    /// The present slot.
    #[inline(always)]
    pub fn here(&self) -> Span<'_> {
        // SAFETY: it is the cursor's own place.
        unsafe { Span::new(self.here, BYTES) }
    }

    /// The cursor's [parity](Cursor::parity).
    #[inline(always)]
    pub fn parity(&self) -> u8 {
        self.cursor.parity
    }

    /// Moves to the next slot, and says whether that is the ring's first.
    #[inline(always)]
    pub fn advance(&mut self) -> bool {
        // One step is better off without copies, which take registers.
        let Cursor { stride, end, .. } = *self.cursor;
        let is_short = self.steps == Steps::One;
        let (stride, end) = if is_short { (stride, end) } else { (self.stride, self.end) };
        self.here = self.here.wrapping_add(stride);
        if is_short {
            self.cursor.passed = self.cursor.passed.wrapping_add(1);
        }
        if self.here != end {
            return false;
        }
        std::hint::cold_path();
        self.settle();
        let cursor = &mut *self.cursor;
        self.here = cursor.ring.wrapped(0).start().wrapping_add(cursor.stride - BYTES);
        (cursor.here, cursor.parity) = (self.here, cursor.parity ^ ODD_LAP);
        true
    }

    #[inline(always)]
    fn settle(&mut self) {
        let cursor = &mut *self.cursor;
        if self.steps == Steps::Many {
            let steps = (self.here.addr() - cursor.here.addr()) >> cursor.stride_log;
            cursor.passed = cursor.passed.wrapping_add(steps as u32);
        }
        cursor.here = self.here;
    }
}

impl<const BYTES: usize> Drop for Walk<'_, BYTES> {
    #[inline(always)]
    fn drop(&mut self) {
        self.settle();
    }
}
