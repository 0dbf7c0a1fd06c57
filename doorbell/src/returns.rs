//! How an SRQ's slots come back to its poster, in any order and from any number of CQs (C10).
//!
//! The first CQ has a queue of slot numbers to itself, in which nobody needs an atomic instruction.
//! Others push on a stack, and publish its top together with a running count. The poster never pops:
//! from the count it knows how many slots are new, and walks down that far.

use std::collections::TryReserveError;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::{AtomicU32, AtomicU64, AtomicUsize};
use crate::words::Words;

/// The returned slots. Every slot that it names exists.
#[derive(Debug)]
pub struct Returns {
    /// How many slots have joined the queue in all, and then its places, a power of two of them.
    queue: Box<[AtomicU32]>,
    /// The count in the high half, the top slot in the low one.
    top: AtomicU64,
    below: Box<[AtomicU32]>,
    first_poller: AtomicUsize,
}

/// [`Returns`], with a short way to its queue.
#[derive(Clone, Debug)]
struct Open {
    queue: *const AtomicU32,
    last: u32,
    returns: Arc<Returns>,
}

// SAFETY: the pointer is to atomics that `returns` owns.
unsafe impl Send for Open {}
// SAFETY: as above.
unsafe impl Sync for Open {}

/// A poller's way back to the poster.
#[derive(Clone, Debug)]
pub struct Lane {
    open: Open,
    /// The number of slots if the queue is this poller's, else 0.
    own_slots: u32,
}

/// The poster's free slots. One of them, the spare, is the next to be used.
#[derive(Debug)]
pub struct Supply {
    open: Open,
    spare: u32,
    /// How many it has taken from the queue, and how many had joined when it last looked.
    dequeued: u32,
    joined: u32,
    /// The same for the stack, and the next one to take from there.
    unstacked: u32,
    stacked: u32,
    next_stacked: u32,
}

impl Returns {
    /// The lane for the CQ that `poller`, which is not 0, stands for. All lanes given for one value
    /// must be used by one thread at a time.
    pub fn lane(self: &Arc<Self>, poller: usize) -> Lane {
        let first = self.first_poller.compare_exchange(0, poller, Relaxed, Relaxed);
        let is_first = first.is_ok() || first == Err(poller);
        Lane { open: self.open(), own_slots: if is_first { self.below.len() as u32 } else { 0 } }
    }

    fn open(self: &Arc<Self>) -> Open {
        Open {
            queue: self.queue.as_ptr(),
            last: self.queue.len() as u32 - 2,
            returns: self.clone(),
        }
    }
}

impl Open {
    #[inline(always)]
    fn joined(&self) -> u32 {
        // SAFETY: `returns` keeps the queue alive.
        unsafe { Words::count(self.queue, Acquire) }
    }

    /// The slot that joined after `counter` others.
    #[inline(always)]
    fn get(&self, counter: u32) -> u32 {
        // SAFETY: there are `last + 1` places after the count.
        unsafe { Words::get(self.queue, (counter & self.last) as usize) }
    }
}

/// A [`Lane`] in use, which can stay in registers. There is one at a time.
#[derive(Debug)]
pub struct Giver<'a> {
    queue: *const AtomicU32,
    last: u32,
    own_slots: u32,
    /// How many slots have joined the queue.
    joined: u32,
    returns: &'a Returns,
}

impl Lane {
    /// Gets ready to give slots back.
    #[inline(always)]
    pub fn giver(&self) -> Giver<'_> {
        let Self { open: open @ Open { queue, last, returns }, own_slots } = self;
        Giver { queue: *queue, last: *last, own_slots: *own_slots, joined: open.joined(), returns }
    }
}

impl Giver<'_> {
    /// [Adds](Self::add) a slot, and publishes it.
    #[inline(always)]
    pub fn give_back(&mut self, slot: u32) {
        self.add(slot);
        self.publish();
    }

    /// Lets the poster see all slots that have been added.
    #[inline(always)]
    pub fn publish(&self) {
        if self.own_slots != 0 {
            // SAFETY: `returns` keeps the queue alive.
            unsafe { Words::set_count(self.queue, self.joined, Release) }
        }
    }

    /// Gives back a slot whose id has been read. One that does not exist is ignored.
    #[inline(always)]
    pub fn add(&mut self, slot: u32) {
        if slot < self.own_slots {
            // SAFETY: `returns` keeps the queue alive, which has `last + 1` places after the count.
            unsafe { Words::set(self.queue, (self.joined & self.last) as usize, slot) };
            self.joined = self.joined.wrapping_add(1);
            return;
        }
        std::hint::cold_path();
        if let Some(below) = self.returns.below.get(slot as usize) {
            let _always = self.returns.top.fetch_update(Release, Relaxed, |top| {
                below.store(top as u32, Relaxed);
                // The carry out of the low half adds one to the count.
                Some((top | u64::from(u32::MAX)).wrapping_add(1 + u64::from(slot)))
            });
        }
    }
}

impl Supply {
    /// Starts with all of `slots` free, in order.
    ///
    /// # Panics
    /// If there are none.
    pub fn new(slots: u32) -> Result<Self, TryReserveError> {
        assert!(slots > 0);
        let (mut queue, mut below, places) = (Vec::new(), Vec::new(), slots.next_power_of_two());
        queue.try_reserve_exact(1 + places as usize)?;
        below.try_reserve_exact(slots as usize)?;
        queue.push(AtomicU32::new(slots - 1));
        queue.extend((1..=places).map(|slot| AtomicU32::new(slot % slots)));
        below.resize_with(slots as usize, || AtomicU32::new(0));
        let (queue, below) = (queue.into(), below.into());
        let open = Arc::new(Returns { queue, top: 0.into(), below, first_poller: 0.into() }).open();
        Ok(Self {
            open,
            spare: 0,
            dequeued: 0,
            joined: 0,
            unstacked: 0,
            stacked: 0,
            next_stacked: 0,
        })
    }

    /// Where pollers get their lanes.
    pub fn returns(&self) -> &Arc<Returns> {
        &self.open.returns
    }

    /// The spare slot, which is below the number of slots.
    #[inline(always)]
    pub fn spare(&self) -> u32 {
        self.spare
    }

    /// How many slots have been used in all.
    #[inline(always)]
    pub fn used(&self) -> u32 {
        self.dequeued.wrapping_add(self.unstacked)
    }

    /// Uses up the spare, if there is another to take its place (C9), and returns that one.
    #[inline(always)]
    pub fn advance(&mut self) -> Option<u32> {
        let dequeued = self.dequeued;
        if dequeued == self.joined {
            std::hint::cold_path();
            self.joined = self.open.joined();
            if dequeued == self.joined {
                return self.unstack();
            }
        }
        self.spare = self.open.get(dequeued);
        self.dequeued = dequeued.wrapping_add(1);
        Some(self.spare)
    }

    #[inline(always)]
    fn unstack(&mut self) -> Option<u32> {
        let Returns { top, below, .. } = &*self.open.returns;
        if self.unstacked == self.stacked {
            // SAFETY: it is an array of one.
            let top = unsafe { Words::count(top, Acquire) };
            (self.stacked, self.next_stacked) = ((top >> 32) as u32, top as u32);
        }
        let slot = Some(self.next_stacked).filter(|_| self.unstacked != self.stacked)?;
        // SAFETY: as above.
        self.next_stacked = unsafe { Words::count(below.get(slot as usize)?, Relaxed) };
        (self.spare, self.unstacked) = (slot, self.unstacked.wrapping_add(1));
        Some(slot)
    }
}
