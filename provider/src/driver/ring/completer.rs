//! The completing half of a work queue: from a CQE to its request's id, and the slot back to the poster.

use std::sync::Arc;

use gilboa_doorbell::{Lane, Ledger, Pages, Ring};
use gilboa_wqe::cqe::{Cqe, GRH_BYTES, Source, XRC_QP};
use gilboa_wqe::geometry::Extent;
use gilboa_wqe::send::Link;
use gilboa_wqe::{Family, UNIT};

use super::{Ids, SharedHalf};

/// Names a work queue among those of one CQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    pub(super) is_send: bool,
    pub(super) number: u32,
}

impl Key {
    /// A QP's send queue.
    #[inline(always)]
    pub const fn send(qp_number: u32) -> Self {
        Self { is_send: true, number: qp_number & 0xff_ffff }
    }

    /// A QP's receive queue, or its use of an SRQ.
    #[inline(always)]
    pub const fn receive(qp_number: u32) -> Self {
        Self { is_send: false, number: qp_number & 0xff_ffff }
    }

    /// An XRC SRQ.
    #[inline(always)]
    pub const fn xrc(srq_number: u32) -> Self {
        Self { is_send: false, number: srq_number & 0xff_ffff | 1 << 24 }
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
pub struct Traits(u8);

impl Traits {
    /// The port is `ethernet` (X25); the card checks IP `checksums`; each message is a `datagram`,
    /// with 40 bytes for a GRH in front.
    pub const fn new(ethernet: bool, checksums: bool, datagram: bool) -> Self {
        Self(ethernet as u8 | (checksums as u8) << 1 | (datagram as u8 * GRH_BYTES as u8))
    }

    /// Whether the port is Ethernet.
    #[inline(always)]
    pub const fn ethernet(self) -> bool {
        self.0 & 1 != 0
    }

    /// Whether the card checks IP checksums.
    #[inline(always)]
    pub const fn checksums(self) -> bool {
        self.0 & 2 != 0
    }

    /// The bytes in front of each message: 40 or none.
    #[inline(always)]
    pub const fn header_bytes(self) -> u32 {
        self.0 as u32 & GRH_BYTES
    }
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
    pub(super) number: u32,
    pub(super) is_send: bool,
    /// How many requests have been passed over, and on Tavor the slot of the next.
    passed: u32,
    oldest: u32,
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

    pub(super) fn plain(Key { is_send, number }: Key, stride: u32, ledger: Ledger) -> Self {
        let (traits, stride_log) = (Traits::default(), stride.ilog2() as u8);
        Self {
            number,
            is_send,
            passed: 0,
            oldest: 0,
            offset: 0,
            stride_log,
            traits,
            ledger,
            lane: None,
            chain: None,
        }
    }

    /// C14
    pub(super) fn reset(&mut self) {
        if self.lane.is_none() {
            (self.passed, self.oldest) = (0, 0);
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
        let (slots, passed) = (self.ledger.slots(), self.passed);
        let last = slots.wrapping_sub(1);
        let named = wqe.wrapping_sub(self.offset) >> self.stride_log;
        // Only Tavor's rings may have any depth (T15).
        let oldest = if family == Family::Tavor { self.oldest } else { passed & last };
        let (mut slot, mut skipped) = match family {
            // X18
            Family::ConnectX => (wqe & last, wqe.wrapping_sub(passed) & 0xffff),
            Family::Arbel => (named, named.wrapping_sub(passed) & last),
            Family::Tavor => {
                let lap = if named < oldest { slots } else { 0 };
                (named, named.wrapping_sub(oldest).wrapping_add(lap))
            }
        };
        if if family == Family::ConnectX { skipped } else { named } >= slots {
            return None;
        }
        let mut implied = false;
        if ids == Ids::Owned && skipped != 0 {
            std::hint::cold_path();
            let (mut earlier, mut step) = (oldest, 0);
            while step < skipped && self.ledger.id(earlier)? == 0 {
                (earlier, step) = (if earlier == last { 0 } else { earlier + 1 }, step + 1);
            }
            (slot, implied, skipped) = (earlier, step < skipped, step);
        }

        let id = self.id(ids, slot)?;
        self.passed = passed.wrapping_add(skipped + 1);
        if family == Family::Tavor {
            self.oldest = if slot == last { 0 } else { slot + 1 };
        }
        Some(Found { id, slot, implied })
    }

    /// Finds a receive and passes over it.
    #[inline(always)]
    pub(super) fn find_receive(
        &mut self,
        family: Family,
        ids: Ids,
        is_shared: bool,
        cqe: &Cqe<impl Source>,
    ) -> Option<Found> {
        let last = self.ledger.slots().wrapping_sub(1);
        let mut slot = match family {
            Family::ConnectX if !is_shared => self.passed & last,
            _ => self.named_slot(family, cqe.wqe()),
        };
        // A9
        if family != Family::ConnectX && !is_shared && slot >= self.ledger.slots() {
            std::hint::cold_path();
            slot = if cqe.wqe() == u32::MAX { last } else { slot };
        }
        let id = self.id(ids, slot)?;
        self.passed = self.passed.wrapping_add(u32::from(!is_shared));
        Some(Found { id, slot, implied: false })
    }

    /// Tavor: the link of the WQE in `slot`, which the poster must not have back yet.
    #[inline(always)]
    pub(super) fn link(&self, slot: u32) -> Option<Link> {
        Some(Link::decode(self.chain.as_ref()?.slot(slot).load_u64(0)))
    }

    /// Gives the poster what has been passed over, which ends with `slot`.
    #[inline(always)]
    pub(super) fn free(&self, is_shared: bool, slot: u32) {
        if !is_shared {
            self.ledger.retire(self.passed);
        } else if let Some(lane) = &self.lane {
            lane.give_back(slot);
        }
    }

    /// Whether its receives come from an SRQ.
    #[inline(always)]
    pub(super) fn is_shared(&self) -> bool {
        self.lane.is_some()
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
