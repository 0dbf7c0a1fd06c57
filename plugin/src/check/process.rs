//! What the checker does when the program forks or exits.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{MutexGuard, Once};
use std::{fs, mem, ptr};

use libc::{c_int, c_void};

use super::model::{Model, model};
use super::monitor;
use super::report::{Diagnosis, Reports, reports};
use crate::boundary::contain;

unsafe extern "C" {
    /// glibc's `atexit` that is told the exit status.
    fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

type Locks = (MutexGuard<'static, Model>, MutexGuard<'static, Reports>);

/// Both locks are held across `fork`, so that the child does not inherit one that is taken.
struct Held(Cell<Option<Locks>>);

// SAFETY: it is filled only by a thread that holds both locks, and emptied by that same thread.
unsafe impl Sync for Held {}

static HELD: Held = Held(Cell::new(None));

pub(super) fn install_handlers() {
    static INSTALLED: Once = Once::new();
    // SAFETY: libibverbs never unloads a provider, so the handlers stay.
    INSTALLED.call_once(|| unsafe {
        on_exit(exiting, ptr::null_mut());
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
}

extern "C" fn exiting(status: c_int, _: *mut c_void) {
    contain((), || reports().finish(status != 0));
}

extern "C" fn before_fork() {
    contain((), || {
        let model = model();
        if super::is_checking() {
            contain((), || warn_of_shared_pages(&model));
        }
        HELD.0.set(Some((model, reports())));
    });
}

extern "C" fn in_parent() {
    drop(HELD.0.take());
}

/// This must not touch the heap, which may share pages with regions that the child does not get.
extern "C" fn in_child() {
    if let Some((mut model, mut reports)) = HELD.0.take() {
        mem::forget(mem::take(&mut model.sessions));
        model.control_calls = 0;
        model.forks += 1;
        reports.abandon();
    }
    monitor::IS_RUNNING.store(false, Ordering::Relaxed);
}

/// Fork safety withholds whole pages from the child, with whatever else is on them (C19).
fn warn_of_shared_pages(model: &Model) {
    // SAFETY: `sysconf` takes no pointer.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let regions = model.regions.values().map(|region| &region.memory);
    let mut partial = regions.filter(|memory| (memory.start | memory.end) % page != 0).peekable();
    if partial.peek().is_none() {
        return;
    }
    let withheld = withheld_from_children();
    if let Some(memory) =
        partial.find(|memory| withheld.iter().any(|at| at.contains(&memory.start)))
    {
        let (start, length) = (memory.start, memory.len());
        let what = format!("fork: the region of {length} bytes at {start:#x} shares its pages");
        let cause = "with ibv_fork_init the child gets none of a registered page, and crashes if \
                     it touches other data on it, as malloc may";
        let fix =
            "register whole pages: allocate with posix_memalign or mmap, and round the size up";
        Diagnosis::new(what, (cause.to_owned(), fix)).report();
    }
}

fn withheld_from_children() -> Vec<Range<usize>> {
    let mappings = fs::read_to_string("/proc/self/smaps").unwrap_or_default();
    let range_of = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    let (mut current, mut withheld) = (None, Vec::new());
    for line in mappings.lines() {
        current = range_of(line).or(current);
        if line.starts_with("VmFlags:") && line.split(' ').any(|flag| flag == "dc") {
            withheld.extend(current.take());
        }
    }
    withheld
}
