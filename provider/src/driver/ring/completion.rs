//! Reading a completion queue.

use std::collections::TryReserveError;
use std::sync::Arc;

use gilboa_doorbell::{Cursor, Pages, Ring, Span, barrier};
use gilboa_wqe::cqe::{self, Cqe, OWNER, OWNER_OFFSET, Source};
use gilboa_wqe::{Family, signal};

use super::completer::Found;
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

/// How a request has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A send queue's has succeeded. If it was unsignalled, the CQE is a later request's.
    Sent,
    /// A receive has, on a queue with these traits.
    Received(Traits),
    /// It has failed.
    Failed {
        /// It was on a send queue.
        is_send: bool,
    },
}

/// A finished request.
#[derive(Clone, Copy, Debug)]
pub struct Completed<'a> {
    /// What it was posted with.
    pub id: u64,
    /// Its queue pair.
    pub qp_number: u32,
    /// How it has ended.
    pub outcome: Outcome,
    /// Its CQE.
    pub cqe: Cqe<InRing<'a>>,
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
    /// For receives, and for sends.
    tables: [Table; 2],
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
        Self {
            cursor,
            parity: 0,
            family,
            consumed: 0,
            reported: 0,
            tables: [Table::new(), Table::new()],
            bell,
        }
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
        self.table(completer.is_send).insert(completer)
    }

    #[inline(always)]
    pub(super) fn table(&mut self, is_send: bool) -> &mut Table {
        &mut self.tables[usize::from(is_send)]
    }

    /// Notes what a queue's receive CQEs mean, now that its port is known.
    pub fn set_traits(&mut self, key: Key, traits: Traits) {
        if let Some(completer) = self.table(key.is_send).get(key.number) {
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
        let cqe = Cqe { family, source: InRing(self.cursor.here()) };
        // Each usual case gets straight code of its own.
        let finished = if cqe.is_error() {
            std::hint::cold_path();
            finish(&mut self.tables, cqe, ids, cqe.is_send(), true, read)
        } else if cqe.is_send() {
            finish(&mut self.tables, cqe, ids, true, false, read)
        } else {
            finish(&mut self.tables, cqe, ids, false, false, read)
        };
        let Some((value, is_used_up)) = finished else {
            std::hint::cold_path();
            return Polled::Stray;
        };
        if is_used_up {
            self.skip(family);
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

/// Hands a CQE's request to `read`, and says whether the CQE stands for no other.
#[inline(always)]
fn finish<T>(
    tables: &mut [Table; 2],
    cqe: Cqe<InRing<'_>>,
    ids: Ids,
    is_send: bool,
    is_error: bool,
    read: impl FnOnce(Completed<'_>) -> T,
) -> Option<(T, bool)> {
    let (family, qp_number) = (cqe.family, cqe.qp_number());
    let completer = tables[usize::from(is_send)].get(Key::of(&cqe, is_send).number)?;
    let Found { id, slot, implied } = match is_send {
        true => completer.find_send(family, ids, cqe.wqe()),
        false => completer.find_receive(family, ids, &cqe),
    }?;
    let (is_error, traits) = (is_error && !implied, completer.traits);
    let link = if family == Family::Tavor && is_error { completer.link(slot) } else { None };
    completer.free(is_send, slot);
    let outcome = match (is_error, is_send) {
        (true, _) => Outcome::Failed { is_send },
        (false, true) => Outcome::Sent,
        (false, false) => Outcome::Received(traits),
    };
    let value = read(Completed { id, qp_number, outcome, cqe });
    // T10: the entry stays, as the flush of the next WQE.
    let rewritten = link.and_then(|link| cqe.next_in_chain(link));
    rewritten.inspect(|entry| cqe.source.0.copy_in(0, entry));
    Some((value, !implied && rewritten.is_none()))
}

/// ConnectX: the owner bit of the entry `index` once it is valid (X15).
pub(super) fn lap_parity(index: u32, slots: u32) -> u8 {
    if index & slots == 0 { 0 } else { OWNER }
}
