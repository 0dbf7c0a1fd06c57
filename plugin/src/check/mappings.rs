//! Notices when registered memory loses its pages. The card keeps the pages that were pinned, so a
//! request that names the same addresses afterwards moves the wrong bytes, and succeeds.
//!
//! A `userfaultfd` reports `munmap` and `madvise` however they are called. The ranges are watched
//! in write-protect mode and never protected, so no page fault comes to it. It takes Linux 5.7.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};

use libc::{c_int, c_void};

use super::fallible::{Add, string};
use super::model::{Model, RegionKey};
use super::{is_checking, monitor, system};
use crate::boundary::contain;

/// To watch a region may cost the process two of its mappings, and it has some 65,000.
const MOST_WATCHED: usize = 2048;

// From <linux/userfaultfd.h>. Each request takes an array of 64-bit words.
const USER_MODE_ONLY: c_int = 1;
const API: u32 = 0xc018_aa3f;
const REGISTER: u32 = 0xc020_aa00;
const UNREGISTER: u32 = 0x8010_aa01;
const WRITE_PROTECT: u32 = 0xc018_aa06;
const VERSION: u64 = 0xaa;
const FEATURE_EVENT_REMOVE: u64 = 1 << 3;
const FEATURE_EVENT_UNMAP: u64 = 1 << 6;
const MODE_WRITE_PROTECT: u64 = 1 << 1;
const EVENT_REMOVE: u8 = 0x15;

#[derive(Clone, Copy)]
pub enum Change {
    Unmapped,
    Discarded,
}

/// The events on their way from the reader to the model. A thread that unmaps waits for the reader,
/// perhaps with the model or `malloc` locked, so the reader may take no lock.
struct Events {
    /// A start, and an end whose lowest bit is set for a discard.
    ranges: [[AtomicUsize; 2]; 1024],
    written: AtomicUsize,
    taken: AtomicUsize,
    /// The thread that unmapped goes on once its event is read, before that is stored here.
    is_reading: AtomicBool,
}

static EVENTS: Events = Events {
    ranges: [const { [const { AtomicUsize::new(0) }; 2] }; _],
    written: AtomicUsize::new(0),
    taken: AtomicUsize::new(0),
    is_reading: AtomicBool::new(false),
};
static DESCRIPTOR: AtomicI32 = AtomicI32::new(-1);
static HAS_READER: AtomicBool = AtomicBool::new(false);

pub struct Watch {
    has_tried: bool,
    watched: Vec<(RegionKey, Range<usize>)>,
    /// The regions that have lost pages, and are still to be judged for what peers may do to them.
    pub lost: VecDeque<RegionKey>,
    /// Whether the program has a registration cache, once that has mattered.
    pub has_cache: Option<bool>,
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> Option<Range<usize>> {
    Some(one.start.max(other.start)..one.end.min(other.end)).filter(|common| !common.is_empty())
}

/// Makes a request, and gives its errno.
fn request(code: u32, mut words: [u64; 4]) -> c_int {
    // SAFETY: none of our requests has more words, or holds a pointer that the kernel follows.
    match unsafe { libc::syscall(libc::SYS_ioctl, DESCRIPTOR.load(SeqCst), code, &raw mut words) } {
        0 => 0,
        _ => std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO),
    }
}

fn on_pages(code: u32, pages: &Range<usize>, mode: u64) -> c_int {
    request(code, [pages.start as u64, pages.len() as u64, mode, 0])
}

/// Whether the thread that reads the events is running.
pub(super) fn has_reader() -> bool {
    HAS_READER.load(SeqCst)
}

fn close() {
    // SAFETY: the descriptor is ours, or -1.
    unsafe { libc::syscall(libc::SYS_close, DESCRIPTOR.swap(-1, SeqCst)) };
}

/// A range can have one `userfaultfd`, and libfabric's registration cache may want it.
fn program_has_its_own() -> bool {
    let descriptors = system::status("FDSize", |size| size.parse().ok()).unwrap_or(0);
    (0..descriptors).any(|fd: u32| {
        let (path, mut target) = (string(text!("/proc/self/fd/{fd}\0")), [0_u8; 32]);
        // SAFETY: the path is a C string, and the buffer has that length.
        path.ends_with('\0')
            && unsafe { libc::readlink(path.as_ptr().cast(), target.as_mut_ptr().cast(), 32) } > 0
            && target.starts_with(b"anon_inode:[userfaultfd]")
    })
}

fn start() {
    let flags = libc::O_CLOEXEC | libc::O_NONBLOCK;
    // SAFETY: the call takes no pointer. Linux before 5.11 does not know the flag.
    let open = |flags: c_int| unsafe { libc::syscall(libc::SYS_userfaultfd, flags) } as c_int;
    let fd = Some(open(flags | USER_MODE_ONLY)).filter(|fd| *fd >= 0);
    DESCRIPTOR.store(fd.unwrap_or_else(|| open(flags)), SeqCst);
    let features = FEATURE_EVENT_REMOVE | FEATURE_EVENT_UNMAP;
    if request(API, [VERSION, features, 0, 0]) != 0
        || !system::spawn(c"gilboa-mappings", read_events)
    {
        close();
    }
}

extern "C" fn read_events(_: *mut c_void) -> *mut c_void {
    contain((), || {
        HAS_READER.store(true, SeqCst);
        let fd = DESCRIPTOR.load(SeqCst);
        while !monitor::is_ending() {
            if !system::is_readable(fd, 200) {
                // If the program has closed the descriptor, its number may soon be another file's.
                if request(UNREGISTER, [0; 4]) == libc::EINVAL {
                    continue;
                }
                DESCRIPTOR.store(-1, SeqCst);
                break;
            }
            EVENTS.is_reading.store(true, SeqCst);
            let mut message = [0_u64; 4];
            // SAFETY: the buffer has that length.
            let count = unsafe { libc::syscall(libc::SYS_read, fd, &raw mut message, 32_usize) };
            let written = EVENTS.written.load(SeqCst);
            if count == 32 && written.wrapping_sub(EVENTS.taken.load(SeqCst)) < EVENTS.ranges.len()
            {
                let [start, end] = &EVENTS.ranges[written % EVENTS.ranges.len()];
                let is_discard = message[0].to_ne_bytes()[0] == EVENT_REMOVE;
                start.store(message[1] as usize, SeqCst);
                end.store(message[2] as usize | usize::from(is_discard), SeqCst);
                EVENTS.written.store(written.wrapping_add(1), SeqCst);
            }
            EVENTS.is_reading.store(false, SeqCst);
        }
        close();
        HAS_READER.store(false, SeqCst);
    });
    ptr::null_mut()
}

impl Watch {
    pub const fn new() -> Self {
        Self { has_tried: false, watched: Vec::new(), lost: VecDeque::new(), has_cache: None }
    }

    pub fn forget(&mut self, key: RegionKey) {
        let Some(at) = self.watched.iter().rposition(|(other, _)| *other == key) else { return };
        let (_, pages) = self.watched.swap_remove(at);
        if self.watched.iter().any(|(_, other)| overlap(&pages, other).as_ref() == Some(&pages)) {
            return;
        }
        on_pages(UNREGISTER, &pages, 0);
        for shared in self.watched.iter().filter_map(|(_, other)| overlap(&pages, other)) {
            on_pages(REGISTER, &shared, MODE_WRITE_PROTECT);
        }
    }

    /// Stops watching these addresses, so that their mapping is whole again.
    pub fn release(&self, bytes: &Range<usize>) {
        on_pages(UNREGISTER, &system::pages_of(bytes), 0);
    }

    /// In the child of a `fork`, which has the descriptor but is not watched. It frees nothing.
    pub fn abandon(&mut self) {
        std::mem::forget(std::mem::replace(self, Self::new()));
        close();
        HAS_READER.store(false, SeqCst);
        EVENTS.is_reading.store(false, SeqCst);
        EVENTS.taken.store(EVENTS.written.load(SeqCst), SeqCst);
    }
}

impl Model {
    /// Watches a region that is about to enter the model.
    pub fn watch_region(&mut self, key: RegionKey, memory: &Range<usize>) {
        if is_checking() && !std::mem::replace(&mut self.watch.has_tried, true) {
            monitor::start();
            if monitor::is_running() && !program_has_its_own() {
                start();
            }
        }
        let pages = system::pages_of(memory);
        if DESCRIPTOR.load(SeqCst) < 0 || self.watch.watched.len() == MOST_WATCHED {
            return;
        }
        // Another thread may have unmapped these addresses before they were mapped again, and its
        // event must not count against this region. While one is unread, this gives EAGAIN.
        let first = pages.start..pages.start + system::page_size();
        while on_pages(WRITE_PROTECT, &first, 0) == libc::EAGAIN {
            system::pause();
        }
        self.note_lost_pages();
        if on_pages(REGISTER, &pages, MODE_WRITE_PROTECT) == 0 {
            self.watch.watched.add((key, pages));
        }
    }

    /// Marks the regions that have lost pages since the last call.
    pub fn note_lost_pages(&mut self) {
        while EVENTS.is_reading.load(SeqCst) {
            system::pause();
        }
        let (mut taken, written) = (EVENTS.taken.load(SeqCst), EVENTS.written.load(SeqCst));
        while taken != written {
            let [start, end] =
                EVENTS.ranges[taken % EVENTS.ranges.len()].each_ref().map(|it| it.load(SeqCst));
            let change = if end & 1 == 0 { Change::Unmapped } else { Change::Discarded };
            for (key, pages) in &self.watch.watched {
                if let Some(lost) = overlap(pages, &(start..end & !1))
                    && let Some(region) = self.regions.get_mut(key)
                {
                    if region.stale.is_none() {
                        self.watch.lost.add(*key);
                    }
                    region.stale = Some(match region.stale.take() {
                        Some((old, _)) if old.start <= lost.end && lost.start <= old.end => {
                            (old.start.min(lost.start)..old.end.max(lost.end), change)
                        }
                        _ => (lost, change),
                    });
                }
            }
            taken = taken.wrapping_add(1);
            EVENTS.taken.store(taken, SeqCst);
        }
    }
}
