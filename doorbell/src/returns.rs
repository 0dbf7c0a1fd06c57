//! How an SRQ's slots come back to its poster, in any order and from any number of CQs (C10).
//!
//! A poller pushes a slot on a stack and publishes the top together with a running count. The poster
//! never writes to the stack: from the count it knows how many slots are new, and walks down that
//! far. So the first CQ has a lane in which nobody needs an atomic instruction; others share a second.

use std::collections::TryReserveError;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::{AtomicU32, AtomicU64, AtomicUsize};

/// The stacks of returned slots.
#[derive(Debug)]
pub struct Returns {
    /// The count in the high half, the top slot in the low one.
    tops: [AtomicU64; 2],
    below: Box<[AtomicU32]>,
    first_poller: AtomicUsize,
}

/// A poller's way back to the poster.
#[derive(Clone, Debug)]
pub struct Lane {
    returns: Arc<Returns>,
    exclusive: bool,
}

/// The poster's free slots.
#[derive(Debug)]
pub struct Supply {
    returns: Arc<Returns>,
    next: u32,
    left: u32,
    seen: [u32; 2],
}

impl Returns {
    /// The lane for the CQ that `poller`, which is not 0, stands for. All lanes given for one value
    /// must be used by one thread at a time.
    pub fn lane(self: &Arc<Self>, poller: usize) -> Lane {
        let first = self.first_poller.compare_exchange(0, poller, Relaxed, Relaxed);
        Lane { returns: self.clone(), exclusive: first.is_ok() || first == Err(poller) }
    }
}

impl Lane {
    /// Gives back a slot whose id has been read. One that does not exist is ignored.
    #[inline(always)]
    pub fn give_back(&self, slot: u32) {
        let Some(below) = self.returns.below.get(slot as usize) else { return };
        let push = |top: u64| {
            below.store(top as u32, Relaxed);
            // The carry out of the low half adds one to the count.
            (top | u64::from(u32::MAX)).wrapping_add(1 + u64::from(slot))
        };
        let [own, shared] = &self.returns.tops;
        if self.exclusive {
            own.store(push(own.load(Relaxed)), Release);
        } else {
            std::hint::cold_path();
            let _always = shared.fetch_update(Release, Relaxed, |top| Some(push(top)));
        }
    }
}

impl Supply {
    /// Starts with the slots from 1 up to `slots` free, in that order.
    pub fn new(slots: u32) -> Result<Self, TryReserveError> {
        let mut below = Vec::new();
        below.try_reserve_exact(slots as usize)?;
        below.extend((1..=slots).map(AtomicU32::new));
        let returns =
            Returns { tops: Default::default(), below: below.into(), first_poller: 0.into() };
        Ok(Self { returns: Arc::new(returns), next: 1, left: slots.max(1) - 1, seen: [0; 2] })
    }

    /// Where pollers get their lanes.
    pub fn returns(&self) -> &Arc<Returns> {
        &self.returns
    }

    /// A free slot, if there is one.
    #[inline(always)]
    pub fn take(&mut self) -> Option<u32> {
        if self.left == 0 && !self.collect(0) && !self.collect(1) {
            return None;
        }
        let slot = self.next;
        self.left -= 1;
        self.next = self.returns.below.get(slot as usize)?.load(Relaxed);
        Some(slot)
    }

    #[inline(always)]
    fn collect(&mut self, lane: usize) -> bool {
        let top = self.returns.tops[lane].load(Acquire);
        let count = (top >> 32) as u32;
        (self.next, self.left) = (top as u32, count.wrapping_sub(self.seen[lane]));
        self.seen[lane] = count;
        self.left != 0
    }
}
