//! The poster's view of which slots of a ring are free.

use gilboa_doorbell::Ledger;
use gilboa_wqe::Family;

/// A request's position in its queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// How many requests came before it.
    pub counter: u32,
    /// Its slot.
    pub slot: u32,
}

impl Place {
    /// The place of the request `counter` in a ring of `slots`. Only Tavor, whose rings may have any
    /// depth (T15), has to keep count of the slot as well.
    #[inline(always)]
    pub(super) fn within(self, family: Family, slots: u32) -> Self {
        match family {
            Family::Tavor => self,
            _ => Self { slot: self.counter & slots.wrapping_sub(1), ..self },
        }
    }

    /// The place `steps` further on, which is at most one lap.
    #[inline(always)]
    pub(super) fn ahead(self, family: Family, slots: u32, steps: u32) -> Self {
        let slot = self.slot.wrapping_add(steps);
        let slot = if slot >= slots { slot - slots } else { slot };
        Self { counter: self.counter.wrapping_add(steps), slot }.within(family, slots)
    }

    /// Stores what [`Self::within`] cannot work out.
    #[inline(always)]
    pub(super) fn set(&mut self, family: Family, place: Self) {
        self.counter = place.counter;
        if family == Family::Tavor {
            self.slot = place.slot;
        }
    }

    /// The slot before this one; the first request links from the ring's last (T6).
    #[inline(always)]
    pub(super) fn previous_slot(self, slots: u32) -> u32 {
        if self.slot == 0 { slots } else { self.slot }.wrapping_sub(1)
    }
}

/// The free part of a ring.
#[derive(Debug)]
pub(super) struct Window {
    pub(super) head: Place,
    /// The first counter that had no room when we last looked at the poller's count.
    limit: u32,
    capacity: u32,
    pub(super) ledger: Ledger,
}

impl Window {
    pub(super) fn new(ledger: Ledger, capacity: u32) -> Self {
        Self { head: Place::default(), limit: capacity, capacity, ledger }
    }

    /// Whether the request `counter` has a free slot. Only completions free them (C15).
    #[inline(always)]
    pub(super) fn has_room(&mut self, counter: u32) -> bool {
        if self.limit.wrapping_sub(counter) as i32 > 0 {
            return true;
        }
        self.limit = self.ledger.retired().wrapping_add(self.capacity);
        self.limit.wrapping_sub(counter) as i32 > 0
    }

    pub(super) fn capacity(&self) -> u32 {
        self.capacity
    }

    pub(super) fn set_capacity(&mut self, capacity: u32) {
        (self.capacity, self.limit) = (capacity, self.head.counter);
    }

    pub(super) fn outstanding(&self) -> u32 {
        self.head.counter.wrapping_sub(self.ledger.retired())
    }

    /// C14
    pub(super) fn reset(&mut self) {
        (self.head, self.limit) = (Place::default(), 0);
    }
}
