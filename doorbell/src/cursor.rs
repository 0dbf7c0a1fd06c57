//! The poller's place in a ring.

use crate::ring::ODD_LAP;
use crate::{Ring, Span};

/// A place that walks round a ring whose depth is a power of two, with no sum or check to make on
/// looking at it. It shows the last `BYTES` of each slot.
#[derive(Debug)]
pub struct Cursor<const BYTES: usize> {
    here: *mut u8,
    end: *mut u8,
    stride: usize,
    passed: u32,
    parity: u8,
    ring: Ring<BYTES>,
}

/// A cursor in use, whose place can stay in a register. The cursor is always up to date.
#[derive(Debug)]
pub struct Walk<'a, const BYTES: usize> {
    here: *mut u8,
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
        let mut cursor = Self { here, end, stride, passed, parity: 0, ring };
        cursor.parity = cursor.parity_at(passed);
        cursor
    }

    #[inline(always)]
    fn tail(ring: &Ring<BYTES>, counter: u32) -> Span<'_> {
        ring.wrapped(counter).part(ring.stride() as usize - BYTES, BYTES)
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
    pub fn at(&self, counter: u32) -> Span<'_> {
        Self::tail(&self.ring, counter)
    }

    /// Its [parity](Self::parity) then.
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
    pub fn walk(&mut self) -> Walk<'_, BYTES> {
        Walk { here: self.here, cursor: self }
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
        let cursor = &mut *self.cursor;
        self.here = self.here.wrapping_add(cursor.stride);
        let wrapped = self.here == cursor.end;
        if wrapped {
            std::hint::cold_path();
            self.here = cursor.ring.wrapped(0).start().wrapping_add(cursor.stride - BYTES);
            cursor.parity ^= ODD_LAP;
        }
        (cursor.here, cursor.passed) = (self.here, cursor.passed.wrapping_add(1));
        wrapped
    }
}
