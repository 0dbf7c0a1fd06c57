//! Small pieces of shared pages: doorbell records and Tavor's address vectors.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::{ForkGuard, Pages, Span};

/// The bytes of a page that are given out. Arbel's table has pages of this size on any host (A6).
pub const CELL_PAGE: usize = 4096;
const LINE: usize = 64;

/// A page of cells, which goes with the last of them. `T` is what its owner keeps with it.
#[derive(Debug)]
pub struct CellPage<T> {
    /// Dropped before the memory.
    pub label: T,
    pages: Pages,
    free: Mutex<Vec<u16>>,
}

/// Gives out cells of one size.
#[derive(Debug)]
pub struct Cells<T> {
    size: usize,
    fork: ForkGuard,
    pages: Mutex<Vec<Weak<CellPage<T>>>>,
}

/// A zeroed piece of a page. Dropping it zeroes it again (A5) and frees it for reuse.
#[derive(Debug)]
pub struct Cell<T> {
    page: Arc<CellPage<T>>,
    offset: u16,
    size: u16,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T> Cells<T> {
    /// Cells of `size` bytes: 8, 16, 32 or 64.
    pub fn new(size: usize, fork: ForkGuard) -> Self {
        assert!(size >= 8 && LINE.is_multiple_of(size));
        Self { size, fork, pages: Mutex::default() }
    }

    /// A free cell. If that needs a new page, `label` is asked for what goes with it.
    pub fn take<E: From<io::Error>>(
        &self,
        label: impl FnOnce(Span<'_>) -> Result<T, E>,
    ) -> Result<Cell<T>, E> {
        let mut pages = locked(&self.pages);
        let from = |page: Arc<CellPage<T>>| {
            let offset = locked(&page.free).pop()?;
            Some(Cell { page, offset, size: self.size as u16 })
        };
        if let Some(cell) = pages.iter().rev().filter_map(Weak::upgrade).find_map(from) {
            return Ok(cell);
        }
        let memory = Pages::new(CELL_PAGE, self.fork)?;
        // Neighbours in time get different cache lines, so that two threads' queues seldom share one.
        let offsets = (0..LINE).step_by(self.size).flat_map(|at| (at..CELL_PAGE).step_by(LINE));
        let mut free = Vec::new();
        let room = free.try_reserve_exact(CELL_PAGE / self.size).and(pages.try_reserve(1));
        room.map_err(|_| io::Error::from_raw_os_error(libc::ENOMEM))?;
        free.extend(offsets.skip(1).map(|offset| offset as u16));
        free.reverse();
        let label = label(memory.span())?;
        let page = Arc::new(CellPage { label, pages: memory, free: Mutex::new(free) });
        pages.retain(|page| page.strong_count() > 0);
        pages.push(Arc::downgrade(&page));
        Ok(Cell { page, offset: 0, size: self.size as u16 })
    }
}

impl<T> Cell<T> {
    /// Its page.
    pub fn page(&self) -> &Arc<CellPage<T>> {
        &self.page
    }

    /// Where it lies in its page.
    pub fn offset(&self) -> usize {
        self.offset.into()
    }

    /// Its bytes.
    pub fn span(&self) -> Span<'_> {
        self.page.pages.span().part(self.offset(), self.size.into())
    }
}

impl<T> Drop for Cell<T> {
    fn drop(&mut self) {
        for offset in (0..self.size.into()).step_by(8) {
            self.span().store_u64(offset, 0);
        }
        locked(&self.page.free).push(self.offset);
    }
}
