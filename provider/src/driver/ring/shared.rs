//! The posting half of a shared receive queue.
//!
//! The card follows a list through the ring. Only the poster writes it: posting fills the slot that
//! the list ends in, and links that to a free slot, which is the spare from then on (C9, C10, T9).

use std::collections::TryReserveError;
use std::sync::Arc;

use gilboa_doorbell::{Ledger, Pages, Release, Returns, Ring, Span, Supply, barrier};
use gilboa_wqe::geometry::Extent;
use gilboa_wqe::{Family, UNIT, receive};

use super::receive::clear_list;
use super::{Bell, ReceiveRun, Receives, Refusal, Scatter};

/// What a CQ needs in order to complete an SRQ's receives.
#[derive(Clone, Debug)]
pub struct SharedHalf {
    pub(super) ledger: Ledger,
    pub(super) returns: Arc<Returns>,
    pub(super) stride: u32,
}

/// The posting half of a shared receive queue.
#[derive(Debug)]
pub struct SharedQueue {
    ring: Ring<{ 2 * UNIT }>,
    spare: u32,
    latest: u32,
    posted: u32,
    entries: u32,
    supply: Supply,
    ledger: Ledger,
    bell: Bell,
    family: Family,
}

impl SharedQueue {
    /// Links a new ring. The card may look at it as soon as the SRQ exists.
    pub fn initialise(family: Family, pages: &Arc<Pages>, Extent { slots, stride, .. }: Extent) {
        let ring = Ring::<UNIT>::new(pages, 0, slots, stride);
        for slot in 0..slots {
            ring.slot(slot).store_u64(0, receive::shared_link(family, (slot + 1) % slots, stride));
            clear_list(ring.slot(slot));
        }
    }

    /// An empty queue in an [initialised](Self::initialise) ring.
    pub fn new(
        family: Family,
        (pages, Extent { slots, stride, .. }): (&Arc<Pages>, Extent),
        entries: u32,
        release: Option<Release>,
        bell: Bell,
    ) -> Result<Self, TryReserveError> {
        Ok(Self {
            ring: Ring::new(pages, 0, slots, stride),
            spare: 0,
            latest: slots - 1,
            posted: 0,
            entries,
            supply: Supply::new(slots)?,
            ledger: Ledger::new(slots, release)?,
            bell,
            family,
        })
    }

    /// The part that CQs use.
    pub fn half(&self) -> SharedHalf {
        let returns = self.supply.returns().clone();
        SharedHalf { ledger: self.ledger.clone(), returns, stride: self.ring.stride() }
    }

    /// The slot that the next receive goes to.
    pub fn next_slot(&self) -> u32 {
        self.spare
    }

    /// One slot's bytes.
    pub fn slot(&self, slot: u32) -> Option<Span<'_>> {
        (slot < self.ring.slots()).then(|| self.ring.slot(slot))
    }
}

impl Receives for SharedQueue {
    #[inline(always)]
    fn family(&self) -> Family {
        self.family
    }

    #[inline(always)]
    fn takes_entries(&self) -> bool {
        self.entries != 0
    }

    #[inline(always)]
    fn push(
        &mut self,
        family: Family,
        run: &mut ReceiveRun,
        id: u64,
        list: impl Scatter,
    ) -> Result<(), Refusal> {
        debug_assert_eq!(family, self.family);
        let (slot, stride) = (self.spare, self.ring.stride());
        let wqe = self.ring.slot(slot);
        list.write(wqe, UNIT, self.entries, true)?;
        let Some(next) = self.supply.take() else {
            std::hint::cold_path();
            return Err(Refusal::Full { capacity: self.ring.slots() - 1 });
        };
        wqe.store_u64(0, receive::shared_link(family, next, stride));
        self.ledger.enter(slot, id);
        self.spare = next;
        if family == Family::Tavor {
            barrier::stores_before_stores();
            self.ring.slot(self.latest).store_u32(receive::SIZE_OFFSET, receive::successor(0));
            self.latest = slot;
        } else {
            self.posted = self.posted.wrapping_add(1);
        }
        run.add(family, &self.bell, self.posted, slot.wrapping_mul(stride), 0);
        Ok(())
    }

    #[inline(always)]
    fn ring(&mut self, family: Family, run: ReceiveRun) {
        run.ring(family, &self.bell);
    }
}
