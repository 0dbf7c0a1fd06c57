//! Reading a completion queue.

use std::collections::TryReserveError;
use std::sync::Arc;

use gilboa_doorbell::{Cursor, Pages, Ring, Span, barrier};
use gilboa_wqe::cqe::{self, Cqe, OWNER, OWNER_OFFSET, Source};
use gilboa_wqe::{Family, signal};

use super::table::Table;
use super::{Bell, Completer, Key, Traits};

/// What request ids are to the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ids {
    /// Numbers, as in verbs. Unsignalled sends are passed over.
    Plain,
    /// Each but 0 owns something, so it comes out exactly once, also that of an unsignalled send.
    Owned,
}

/// A CQE that is read where it lies.
#[derive(Clone, Copy, Debug)]
pub struct InRing<'a>(pub(super) Span<'a>);

impl Source for InRing<'_> {
    #[inline(always)]
    fn bytes<const N: usize>(&self, offset: usize) -> [u8; N] {
        self.0.read(offset)
    }
}

/// A finished request.
#[derive(Clone, Copy, Debug)]
pub struct Completed<'a> {
    /// What it was posted with.
    pub id: u64,
    /// Its CQE, or with `implied` a later request's.
    pub cqe: Cqe<InRing<'a>>,
    /// It was on a send queue.
    pub is_send: bool,
    /// It failed.
    pub is_error: bool,
    /// It is an unsignalled send, which a later completion shows to have succeeded.
    pub implied: bool,
    /// Its queue's traits.
    pub traits: Traits,
}

/// The outcome of looking at a CQ's next entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled<T> {
    /// The card has written none.
    Empty,
    /// A request has finished.
    Done(T),
    /// It names a queue or a WQE that does not exist. It stays until it is [skipped](CompletionRing::skip).
    Stray,
}

/// A CQ's ring, and the completing halves of its work queues.
#[derive(Debug)]
pub struct CompletionRing {
    pub(super) cursor: Cursor<{ cqe::BYTES }>,
    /// ConnectX: the owner bit of a valid entry at the cursor (X15).
    parity: u8,
    pub(super) family: Family,
    pub(super) consumed: u32,
    /// Tavor: how much of that the card knows.
    pub(super) reported: u32,
    pub(super) table: Table,
    bell: Bell,
}

impl CompletionRing {
    /// Marks a new ring as empty. On ConnectX the kernel or the firmware does so (T14, X15).
    pub fn initialise(
        family: Family,
        pages: &Arc<Pages>,
        slots: u32,
        stride: u32,
    ) -> Ring<{ cqe::BYTES }> {
        let ring = Ring::new(pages, 0, slots, stride);
        if family != Family::ConnectX {
            (0..slots).for_each(|slot| ring.slot(slot).store_u8(OWNER_OFFSET, OWNER));
        }
        ring
    }

    /// An empty CQ in an [initialised](Self::initialise) ring.
    pub fn new(family: Family, ring: Ring<{ cqe::BYTES }>, bell: Bell) -> Self {
        let cursor = Cursor::new(ring, 0);
        Self { cursor, parity: 0, family, consumed: 0, reported: 0, table: Table::new(), bell }
    }

    /// The CQ's family.
    #[inline(always)]
    pub fn family(&self) -> Family {
        self.family
    }

    /// The number of slots, which is one more than the CQ holds.
    #[inline(always)]
    pub fn slots(&self) -> u32 {
        self.cursor.ring().slots()
    }

    /// Makes a work queue's completions known.
    pub fn attach(&mut self, completer: Completer) -> Result<(), TryReserveError> {
        self.table.insert(completer)
    }

    /// Notes what a queue's receive CQEs mean, now that its port is known.
    pub fn set_traits(&mut self, key: Key, traits: Traits) {
        if let Some(completer) = self.table.get(key) {
            completer.traits = traits;
        }
    }

    /// Whether the card has written the next entry. Its owner byte is loaded alone (C2).
    #[inline(always)]
    pub fn is_ready(&self, family: Family) -> bool {
        debug_assert_eq!(family, self.family);
        let valid = if family == Family::ConnectX { self.parity } else { 0 };
        (self.cursor.here().load_u8(OWNER_OFFSET) ^ valid) & OWNER == 0
    }

    /// Hands the next finished request to `read`. [`Self::publish`] must follow before long.
    #[inline(always)]
    pub fn next<T>(
        &mut self,
        family: Family,
        ids: Ids,
        read: impl FnOnce(Completed<'_>) -> T,
    ) -> Polled<T> {
        if !self.is_ready(family) {
            return Polled::Empty;
        }
        barrier::loads_before_loads();
        let entry = self.cursor.here();
        let cqe = Cqe { family, source: InRing(entry) };
        let (is_send, is_error) = (cqe.is_send(), cqe.is_error());
        let Some(completer) = self.table.get(Key::of(&cqe, is_send)) else {
            std::hint::cold_path();
            return Polled::Stray;
        };
        let found = match is_send {
            true => completer.find_send(family, ids, cqe.wqe()),
            false => completer.find_receive(family, ids, cqe.wqe()),
        };
        let Some(found) = found else {
            std::hint::cold_path();
            return Polled::Stray;
        };
        let (implied, is_error) = (found.implied, is_error && !found.implied);
        let chained = family == Family::Tavor && is_error;
        let link = if chained { completer.link(found.slot) } else { None };
        completer.free(is_send, found.slot);
        let traits = completer.traits;
        let value = read(Completed { id: found.id, cqe, is_send, is_error, implied, traits });
        match link.and_then(|link| cqe.next_in_chain(link)) {
            // T10: the entry stays, as the flush of the next WQE.
            Some(rewritten) => entry.copy_in(0, &rewritten),
            None if implied => {}
            None => self.skip(family),
        }
        Polled::Done(value)
    }

    /// Consumes the next entry, whatever it says (C16).
    #[inline(always)]
    pub fn skip(&mut self, family: Family) {
        if family != Family::ConnectX {
            // T14
            barrier::accesses_before_stores();
            self.cursor.here().store_u8(OWNER_OFFSET, OWNER);
        }
        self.consumed = self.consumed.wrapping_add(1);
        if self.cursor.advance() {
            self.parity ^= OWNER;
        }
    }

    /// Tells the card which entries it may write again.
    #[inline(always)]
    pub fn publish(&mut self, family: Family) {
        barrier::accesses_before_stores();
        if family != Family::Tavor {
            self.bell.record.span().store_u32(0, signal::consumer_record(family, self.consumed));
        } else if self.consumed != self.reported {
            // T12
            let count = self.consumed.wrapping_sub(self.reported);
            let doorbell = signal::tavor_consumed(self.bell.number, count);
            self.bell.uar.ring_64::<{ signal::CQ_REGISTER }>(doorbell);
            self.reported = self.consumed;
        }
    }

    /// Goes on in `ring`, at the entry `consumed`.
    pub(super) fn move_to(&mut self, ring: Ring<{ cqe::BYTES }>, consumed: u32) {
        let slots = ring.slots();
        self.cursor = Cursor::new(ring, consumed & (slots - 1));
        (self.consumed, self.reported) = (consumed, consumed);
        self.parity = lap_parity(consumed, slots);
    }
}

/// ConnectX: the owner bit of the entry `index` once it is valid (X15).
pub(super) fn lap_parity(index: u32, slots: u32) -> u8 {
    if index & slots == 0 { 0 } else { OWNER }
}
