//! The pages whose faults are ours, in a table that a signal handler can read without a lock.

use std::process;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use gilboa_sim_wire::PageKind;

use crate::signals;
use crate::system::{self, PAGE};

/// Each leaf covers 1 GiB.
const LEAF_PAGES: usize = 1 << 18;
const LEAVES: usize = if cfg!(target_pointer_width = "64") { 1 << 17 } else { 4 };

static ROOT: [AtomicPtr<AtomicU64>; LEAVES] = [const { AtomicPtr::new(ptr::null_mut()) }; LEAVES];

#[derive(Clone, Copy, PartialEq)]
pub enum Page {
    /// None of our business.
    Foreign,
    /// A page of the card behind `file`.
    Card { file: u64, kind: PageKind },
    /// Part of a ring or of the doorbell records of the process `owner`, under `--strict`.
    Watched { owner: u32 },
    /// Watched until lately: a fault on it may still be on its way.
    Released,
}

impl Page {
    const WATCHED: u64 = 0x10;
    const RELEASED: u64 = 0x11;

    fn encode(self) -> u64 {
        match self {
            Self::Foreign => 0,
            Self::Card { file, kind } => file << 8 | kind as u64,
            Self::Watched { owner } => u64::from(owner) << 8 | Self::WATCHED,
            Self::Released => Self::RELEASED,
        }
    }

    fn decode(entry: u64) -> Self {
        match entry & 0xff {
            Self::WATCHED => Self::Watched { owner: (entry >> 8) as u32 },
            Self::RELEASED => Self::Released,
            code => PageKind::from_code(code)
                .map_or(Self::Foreign, |kind| Self::Card { file: entry >> 8, kind }),
        }
    }
}

fn entry(address: usize) -> Option<&'static AtomicU64> {
    let number = address / PAGE;
    let leaf = ROOT.get(number / LEAF_PAGES)?.load(Acquire);
    // SAFETY: a leaf has `LEAF_PAGES` entries and lives for ever.
    (!leaf.is_null()).then(|| unsafe { &*leaf.add(number % LEAF_PAGES) })
}

pub fn get(address: usize) -> Page {
    entry(address).map_or(Page::Foreign, |entry| Page::decode(entry.load(Acquire)))
}

pub fn set(address: usize, page: Page) {
    if let Some(root) =
        ROOT.get(address / PAGE / LEAF_PAGES).filter(|root| root.load(Acquire).is_null())
    {
        // The loser of a race leaves an untouched mapping behind, which costs no memory.
        let leaf = system::allocate(LEAF_PAGES * size_of::<AtomicU64>()).cast();
        let _ = root.compare_exchange(ptr::null_mut(), leaf, AcqRel, Acquire);
    }
    if let Some(entry) = entry(address) {
        entry.store(page.encode(), Release);
    }
}

fn each(address: usize, length: usize) -> impl Iterator<Item = usize> {
    (address..address.saturating_add(length)).step_by(PAGE)
}

/// Notes that a range is about to be unmapped.
pub fn forget(address: usize, length: usize) {
    let end = address.saturating_add(length);
    let mut next = address;
    while next < end && next / PAGE / LEAF_PAGES < LEAVES {
        let step = match entry(next) {
            Some(entry) if entry.load(Acquire) != 0 => {
                entry.store(Page::Foreign.encode(), Release);
                PAGE
            }
            Some(_) => PAGE,
            None => LEAF_PAGES * PAGE - next % (LEAF_PAGES * PAGE),
        };
        next = next.saturating_add(step);
    }
}

pub fn watch(address: usize, length: usize) {
    signals::catch_faults();
    let watched = Page::Watched { owner: process::id() };
    each(address, length).for_each(|page| set(page, watched));
    system::protect(address, length, libc::PROT_READ);
}

/// Gives write access back, except to pages that have been unmapped since.
pub fn unwatch(address: usize, length: usize) {
    for page in each(address, length).filter(|&page| matches!(get(page), Page::Watched { .. })) {
        system::protect(page, PAGE, libc::PROT_READ | libc::PROT_WRITE);
        set(page, Page::Released);
    }
}

/// Faults whole pages in, as pinning them would, and tells whether they allow the access.
pub fn populate(address: usize, length: usize, writable: bool) -> bool {
    // SAFETY: no advice used here changes what the memory holds.
    let advise = |length: usize, advice: libc::c_int| unsafe {
        libc::syscall(libc::SYS_madvise, address, length, advice) == 0
    };
    let is_watched = matches!(get(address), Page::Watched { .. });
    let advice =
        if writable && !is_watched { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // Before Linux 5.14 that advice is unknown, and we can tell only whether the pages are mapped.
    let is_known = advise(0, advice);
    if is_known && advise(length, advice) {
        return true;
    }
    // Linux 6.1 forces a pin that is only for reading past the pages' protection.
    let is_forced =
        !writable && std::io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL);
    (is_forced || !is_known) && advise(length, libc::MADV_NORMAL)
}
