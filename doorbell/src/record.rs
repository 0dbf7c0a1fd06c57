//! Doorbell records: counters in ordinary memory that the card reads when it pleases.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crate::{Cell, Span, barrier};

/// Eight bytes of a record page, whose label is its place in Arbel's table.
#[derive(Clone, Debug)]
pub struct Record {
    start: *mut u8,
    cell: Option<Arc<Cell<u32>>>,
}

// SAFETY: the pointer is into `cell` or a static, and the memory is never behind a reference.
unsafe impl Send for Record {}
// SAFETY: as above.
unsafe impl Sync for Record {}

impl Record {
    /// The record in `cell`.
    pub fn new(cell: Cell<u32>) -> Self {
        Self { start: cell.span().part(0, 8).start(), cell: Some(Arc::new(cell)) }
    }

    /// Stands in where a queue has no record, so that the fast path need not ask. Nobody reads it.
    pub fn absent() -> Self {
        static NOWHERE: AtomicU64 = AtomicU64::new(0);
        Self { start: NOWHERE.as_ptr().cast(), cell: None }
    }

    /// Its cell, unless it is [`Self::absent`].
    pub fn cell(&self) -> Option<&Cell<u32>> {
        self.cell.as_deref()
    }

    /// Its bytes.
    #[inline(always)]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: both constructors point at eight aligned bytes that outlive `self`.
        unsafe { Span::new(self.start, 8) }
    }

    /// Stores the counter, after the WQEs that it announces (C1).
    #[inline(always)]
    pub fn announce(&self, counter: u32) {
        barrier::stores_before_stores();
        self.span().store_u32(0, counter);
    }
}
