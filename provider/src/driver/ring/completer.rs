//! The completing half of a work queue: from a CQE to its request's id, and the slot back to the poster.

use std::sync::Arc;

use gilboa_doorbell::{Book, Entry, Lane, Ledger, Pages, Ring};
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
pub(super) struct Found<'a> {
    pub(super) id: u64,
    pub(super) slot: u32,
    /// It is an unsignalled send before the CQE's own, so the CQE is not used up.
    pub(super) implied: bool,
    /// How many requests will have left the queue with it.
    pub(super) passed: u32,
    book: Book<'a>,
    lane: &'a Option<Lane>,
    chain: &'a Option<Box<Ring<UNIT>>>,
}

/// The completing half of a work queue.
#[derive(Debug)]
#[repr(C)]
pub struct Completer {
    pub(super) number: u32,
    /// Tavor: the slot of the oldest send.
    oldest: u32,
    offset: u32,
    stride_log: u8,
    pub(super) traits: Traits,
    pub(super) is_send: bool,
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
            self.oldest = 0;
            self.ledger.book().retire(0);
        }
    }

    /// The slot that a receive CQE names: by index on ConnectX, else by offset.
    #[inline(always)]
    fn named_slot(&self, family: Family, wqe: u32) -> u32 {
        if family == Family::ConnectX { wqe } else { wqe >> self.stride_log }
    }

    /// Finds a send. One CQE also ends all unsignalled sends before it (C15); those whose ids own
    /// something come out one at a time, unless `only_oldest` leaves such a CQE alone.
    #[inline(always)]
    pub(super) fn find_send(
        &mut self,
        family: Family,
        ids: Ids,
        only_oldest: bool,
        wqe: u32,
    ) -> Option<Found<'_>> {
        let book = self.ledger.book();
        let (passed, last) = (book.retired(), book.last());
        let named = wqe.wrapping_sub(self.offset) >> self.stride_log;
        // Only Tavor's rings may have any depth (T15).
        let oldest = if family == Family::Tavor { self.oldest } else { passed & last };
        let is_oldest =
            if family == Family::ConnectX { wqe as u16 == passed as u16 } else { named == oldest };
        let (mut slot, mut skipped, mut implied) = (oldest, 0, false);
        if ids == Ids::Plain || !is_oldest {
            (slot, skipped) = match family {
                _ if only_oldest => return None,
                // X18
                Family::ConnectX => (wqe & last, wqe.wrapping_sub(passed) & 0xffff),
                Family::Arbel => (named, named.wrapping_sub(passed) & last),
                Family::Tavor if named >= oldest => (named, named - oldest),
                Family::Tavor => (named, named + book.slots() - oldest),
            };
            if if family == Family::ConnectX { skipped } else { named } >= book.slots() {
                return None;
            }
            if ids == Ids::Owned {
                let (mut earlier, mut step) = (oldest, 0);
                while step < skipped && book.entry(earlier)?.get() == 0 {
                    (earlier, step) = (after(book, earlier), step + 1);
                }
                (slot, implied, skipped) = (earlier, step < skipped, step);
            }
        }
        let entry = if family == Family::Tavor { book.entry(slot)? } else { book.wrapped(slot) };
        if family == Family::Tavor {
            self.oldest = after(book, slot);
        }
        let (id, passed) = (ids.read(entry), passed.wrapping_add(skipped + 1));
        Some(Found { id, slot, implied, passed, book, lane: &self.lane, chain: &self.chain })
    }

    /// How many requests have left its queue.
    #[inline(always)]
    pub(super) fn retired(&self) -> u32 {
        self.ledger.book().retired()
    }

    /// Finds a receive. The caller may know how many have [retired](Self::retired).
    #[inline(always)]
    pub(super) fn find_receive(
        &self,
        family: Family,
        ids: Ids,
        is_shared: bool,
        cqe: &Cqe<impl Source>,
        retired: Option<u32>,
    ) -> Option<Found<'_>> {
        let book = self.ledger.book();
        let passed = if is_shared { 0 } else { retired.unwrap_or_else(|| book.retired()) };
        let (slot, entry) = match self.named_slot(family, cqe.wqe()) {
            _ if family == Family::ConnectX && !is_shared => {
                (passed & book.last(), book.wrapped(passed))
            }
            slot => match book.entry(slot) {
                Some(entry) => (slot, entry),
                None => {
                    std::hint::cold_path();
                    // A9
                    let is_last = family != Family::ConnectX && !is_shared && cqe.wqe() == u32::MAX;
                    (book.last(), book.entry(book.last()).filter(|_| is_last)?)
                }
            },
        };
        let (id, passed) = (ids.read(entry), passed.wrapping_add(1));
        Some(Found { id, slot, implied: false, passed, book, lane: &self.lane, chain: &self.chain })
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

impl Found<'_> {
    /// Tavor: its WQE's link. The poster must not have the slot back yet.
    #[inline(always)]
    pub(super) fn link(&self) -> Option<Link> {
        Some(Link::decode(self.chain.as_ref()?.slot(self.slot).load_u64(0)))
    }

    /// Gives the poster its slot, and on a queue of its own those before. `is_shared` is the completer's.
    #[inline(always)]
    pub(super) fn free(&self, is_shared: bool) {
        if !is_shared {
            self.book.retire(self.passed);
        } else if let Some(lane) = self.lane {
            lane.give_back(self.slot);
        }
    }
}

#[inline(always)]
fn after(book: Book<'_>, slot: u32) -> u32 {
    if slot == book.last() { 0 } else { slot + 1 }
}

impl Ids {
    #[inline(always)]
    fn read(self, entry: Entry<'_>) -> u64 {
        if self == Self::Owned { entry.take() } else { entry.get() }
    }
}
