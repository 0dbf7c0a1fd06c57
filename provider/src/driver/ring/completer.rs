//! The completing half of a work queue: from a CQE to its request's id, and the slot back to the poster.

use std::sync::Arc;

use gilboa_doorbell::{Lane, Ledger, Pages, Ring};
use gilboa_wqe::cqe::{Cqe, Source, XRC_QP};
use gilboa_wqe::geometry::Extent;
use gilboa_wqe::send::Link;
use gilboa_wqe::{Family, UNIT};

use super::{Ids, Place, SharedHalf};

/// Names a work queue among those of one CQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(pub(super) u32);

impl Key {
    /// A QP's send queue.
    #[inline(always)]
    pub const fn send(qp_number: u32) -> Self {
        Self(qp_number & 0xff_ffff | 1 << 24)
    }

    /// A QP's receive queue, or its use of an SRQ.
    #[inline(always)]
    pub const fn receive(qp_number: u32) -> Self {
        Self(qp_number & 0xff_ffff)
    }

    /// An XRC SRQ.
    #[inline(always)]
    pub const fn xrc(srq_number: u32) -> Self {
        Self(srq_number & 0xff_ffff | 2 << 24)
    }

    /// The queue that a CQE belongs to.
    #[inline(always)]
    pub(super) fn of(cqe: &Cqe<impl Source>, is_send: bool) -> Self {
        let number = cqe.qp_number();
        if is_send {
            Self::send(number)
        } else if cqe.family == Family::ConnectX && number & XRC_QP != 0 {
            // X23
            Self::xrc(cqe.source_qp())
        } else {
            Self::receive(number)
        }
    }
}

/// What the reader of a receive CQE must know of its queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traits {
    /// The port is Ethernet (X25).
    pub ethernet: bool,
    /// The card checks IP checksums.
    pub checksums: bool,
    /// Each message has 40 bytes for a GRH in front.
    pub datagram: bool,
}

/// The request that a CQE stands for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Found {
    pub(super) id: u64,
    pub(super) slot: u32,
    /// It is an unsignalled send before the CQE's own, so the CQE is not used up.
    pub(super) implied: bool,
}

/// The completing half of a work queue.
#[derive(Debug)]
pub struct Completer {
    pub(super) key: Key,
    /// The oldest outstanding request.
    oldest: Place,
    offset: u32,
    stride_log: u8,
    pub(super) traits: Traits,
    ledger: Ledger,
    lane: Option<Lane>,
    /// Tavor: the ring whose links an error is followed along (T10).
    chain: Option<Box<Ring<UNIT>>>,
}

impl Completer {
    /// For a queue of a QP's own.
    pub fn new(
        family: Family,
        key: Key,
        (pages, Extent { offset, slots, stride }): (&Arc<Pages>, Extent),
        ledger: Ledger,
    ) -> Self {
        let chain = || Box::new(Ring::new(pages, offset, slots, stride));
        let chain = (family == Family::Tavor).then(chain);
        Self { offset, chain, ..Self::plain(key, stride, ledger) }
    }

    /// For an SRQ's receives on the CQ that `poller` stands for. They are never chained (T11).
    pub fn shared(key: Key, half: &SharedHalf, poller: usize) -> Self {
        let lane = Some(half.returns.lane(poller));
        Self { lane, ..Self::plain(key, half.stride, half.ledger.clone()) }
    }

    fn plain(key: Key, stride: u32, ledger: Ledger) -> Self {
        let (oldest, traits, stride_log) =
            (Place::default(), Traits::default(), stride.ilog2() as u8);
        Self { key, oldest, offset: 0, stride_log, traits, ledger, lane: None, chain: None }
    }

    /// Its name in its CQ.
    pub fn key(&self) -> Key {
        self.key
    }

    /// C14
    pub(super) fn reset(&mut self) {
        if self.lane.is_none() {
            self.oldest = Place::default();
            self.ledger.retire(0);
        }
    }

    #[inline(always)]
    fn id(&self, ids: Ids, slot: u32) -> Option<u64> {
        if ids == Ids::Owned { self.ledger.take(slot) } else { self.ledger.id(slot) }
    }

    /// The slot that a receive CQE names: by index on ConnectX, else by offset.
    #[inline(always)]
    fn named_slot(&self, family: Family, wqe: u32) -> u32 {
        if family == Family::ConnectX { wqe } else { wqe >> self.stride_log }
    }

    /// Finds a send and passes over it. One CQE also ends all unsignalled sends before it (C15);
    /// those whose ids own something come out one at a time.
    #[inline(always)]
    pub(super) fn find_send(&mut self, family: Family, ids: Ids, wqe: u32) -> Option<Found> {
        let slots = self.ledger.slots();
        let mut oldest = self.oldest.within(family, slots);
        let slot = wqe.wrapping_sub(self.offset) >> self.stride_log;
        let skipped = match family {
            // X18
            Family::ConnectX => wqe.wrapping_sub(oldest.counter) & 0xffff,
            _ if slot >= slots => return None,
            Family::Arbel => slot.wrapping_sub(oldest.slot) & (slots - 1),
            Family::Tavor if slot >= oldest.slot => slot - oldest.slot,
            Family::Tavor => slot + slots - oldest.slot,
        };
        if skipped >= slots {
            return None;
        }
        if ids == Ids::Owned {
            for _ in 0..skipped {
                let (id, slot) = (self.ledger.take(oldest.slot)?, oldest.slot);
                oldest = oldest.ahead(family, slots, 1);
                if id != 0 {
                    self.oldest.set(family, oldest);
                    return Some(Found { id, slot, implied: true });
                }
            }
        } else {
            oldest = oldest.ahead(family, slots, skipped);
        }
        self.oldest.set(family, oldest.ahead(family, slots, 1));
        Some(Found { id: self.id(ids, oldest.slot)?, slot: oldest.slot, implied: false })
    }

    /// Finds a receive and passes over it.
    #[inline(always)]
    pub(super) fn find_receive(&mut self, family: Family, ids: Ids, wqe: u32) -> Option<Found> {
        let slots = self.ledger.slots();
        let slot = if self.lane.is_some() {
            self.named_slot(family, wqe)
        } else if family == Family::ConnectX {
            self.oldest.within(family, slots).slot
        } else if (wqe as i32) < 0 {
            // A9
            std::hint::cold_path();
            slots.wrapping_sub(1)
        } else {
            self.named_slot(family, wqe)
        };
        let id = self.id(ids, slot)?;
        self.oldest.counter = self.oldest.counter.wrapping_add(1);
        Some(Found { id, slot, implied: false })
    }

    /// Tavor: the link of the WQE in `slot`, which the poster must not have back yet.
    pub(super) fn link(&self, slot: u32) -> Option<Link> {
        Some(Link::decode(self.chain.as_ref()?.slot(slot).load_u64(0)))
    }

    /// Gives the poster what has been passed over, which ends with `slot`.
    #[inline(always)]
    pub(super) fn free(&self, is_send: bool, slot: u32) {
        match &self.lane {
            Some(lane) if !is_send => lane.give_back(slot),
            _ => self.ledger.retire(self.oldest.counter),
        }
    }

    /// Forgets a CQE that is swept away. Only an SRQ's slot needs giving back (C12).
    pub(super) fn discard(&self, cqe: &Cqe<impl Source>) {
        if let Some(lane) = &self.lane {
            let slot = self.named_slot(cqe.family, cqe.wqe());
            self.ledger.discard(slot);
            lane.give_back(slot);
        }
    }
}
