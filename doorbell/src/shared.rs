//! The poster's place in a ring whose slots come back in any order.

use std::collections::TryReserveError;
use std::sync::Arc;

use crate::{Ledger, Release, Returns, Ring, Span, Supply};

/// A ring with a ledger and a supply of as many slots, so that no index needs a check.
#[derive(Debug)]
pub struct SharedProducer<const LEAST: usize> {
    ring: Ring<LEAST>,
    supply: Supply,
    ledger: Ledger,
    /// The slot that was last [linked to](Claim::link).
    latest: *mut u8,
}

// SAFETY: the pointer is into the ring, which may be sent.
unsafe impl<const LEAST: usize> Send for SharedProducer<LEAST> {}

/// A slot that has been given to a request.
#[derive(Debug)]
pub struct Claim<'a, const LEAST: usize> {
    /// Its index.
    pub slot: u32,
    /// The slot that the next request will get.
    pub successor: u32,
    /// How many requests there have been in all.
    pub posted: u32,
    start: *mut u8,
    producer: &'a mut SharedProducer<LEAST>,
}

impl<const LEAST: usize> SharedProducer<LEAST> {
    /// Starts with all slots of `ring` free.
    pub fn new(ring: Ring<LEAST>, release: Option<Release>) -> Result<Self, TryReserveError> {
        let (supply, ledger) = (Supply::new(ring.slots())?, Ledger::new(ring.slots(), release)?);
        Ok(Self { latest: ring.slot(u32::MAX).start(), ring, supply, ledger })
    }

    /// The ring.
    #[inline(always)]
    pub fn ring(&self) -> &Ring<LEAST> {
        &self.ring
    }

    /// What pollers need.
    pub fn other_half(&self) -> (Ledger, Arc<Returns>) {
        (self.ledger.clone(), self.supply.returns().clone())
    }

    /// The slot that the next request gets.
    pub fn spare(&self) -> u32 {
        self.supply.spare()
    }

    /// Gives the spare slot to the request `id`, if there is a new spare.
    #[inline(always)]
    pub fn claim(&mut self, id: &u64) -> Option<Claim<'_, LEAST>> {
        let (slot, successor) = (self.supply.spare(), self.supply.advance()?);
        let posted = self.supply.used();
        // SAFETY: the supply names only slots that the ring and the ledger have.
        let start = unsafe {
            self.ledger.book().entry_unchecked(slot as usize).set(*id);
            self.ring.slot_unchecked(slot).start()
        };
        Some(Claim { slot, successor, posted, start, producer: self })
    }
}

impl<const LEAST: usize> Claim<'_, LEAST> {
    /// The slot's bytes.
    #[inline(always)]
    pub fn span(&self) -> Span<'_> {
        let stride = self.producer.ring.stride() as usize;
        // SAFETY: it is a slot of the ring, whose stride `Ring::new` has checked.
        unsafe {
            std::hint::assert_unchecked(stride >= LEAST);
            Span::new(self.start, stride)
        }
    }

    /// The start of the slot before it, for a ring in which each claim asks for that.
    #[inline(always)]
    pub fn link(&mut self) -> Span<'_> {
        // SAFETY: `latest` is always a slot of the ring.
        unsafe { Span::new(std::mem::replace(&mut self.producer.latest, self.start), LEAST) }
    }
}
