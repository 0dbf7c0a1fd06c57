//! Reading a completion queue.

use std::collections::TryReserveError;
use std::ops::ControlFlow;
use std::sync::Arc;

use gilboa_doorbell::{Cursor, Pages, Ring, Span, barrier};
use gilboa_wqe::cqe::{self, Cqe, Meaning, OWNER, OWNER_OFFSET, Source};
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
    Sent(Meaning),
    /// A receive has, on a queue with these traits.
    Received(Meaning, Traits),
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

/// The next entry of a CQ.
#[derive(Debug)]
pub(super) struct Head {
    pub(super) cursor: Cursor<{ cqe::BYTES }>,
    /// ConnectX: the owner bit of a valid entry at the cursor (X15).
    parity: u8,
    pub(super) consumed: u32,
}

/// A CQ's ring, and the completing halves of its work queues.
#[derive(Debug)]
pub struct CompletionRing {
    pub(super) head: Head,
    pub(super) family: Family,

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
        let head = Head { cursor: Cursor::new(ring, 0), parity: 0, consumed: 0 };
        Self { head, family, reported: 0, tables: [Table::new(), Table::new()], bell }
    }

    /// The CQ's family.
    #[inline(always)]
    pub fn family(&self) -> Family {
        self.family
    }

    /// The number of slots, which is one more than the CQ holds.
    #[inline(always)]
    pub fn slots(&self) -> u32 {
        self.head.cursor.ring().slots()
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
        self.head.is_ready(family)
    }

    /// Hands the next finished request to `read`, as [`Self::drain`] does.
    #[inline(always)]
    pub fn next<T>(
        &mut self,
        family: Family,
        ids: Ids,
        read: impl FnMut(Completed<'_>) -> T,
    ) -> Polled<T> {
        let mut polled = Polled::Empty;
        let deliver = |value| {
            polled = Polled::Done(value);
            false
        };
        if self.drain(family, ids, read, deliver) { polled } else { Polled::Stray }
    }

    /// Shows each finished request to `read`, which must not panic. When its CQE has been consumed,
    /// `deliver` gets the result, and says whether to go on. [`Self::publish`] must follow before long.
    ///
    /// Returns false at an entry that is [stray](Polled::Stray).
    #[inline(always)]
    pub fn drain<T>(
        &mut self,
        family: Family,
        ids: Ids,
        read: impl FnMut(Completed<'_>) -> T,
        deliver: impl FnMut(T) -> bool,
    ) -> bool {
        debug_assert_eq!(family, self.family);
        let Self { head, tables: [receives, sends], .. } = self;
        let mut reader = Reader { family, ids, head, read, deliver };
        while reader.head.is_ready(family) {
            barrier::loads_before_loads();
            let cqe = reader.head.entry(family);
            // Each usual case gets a loop of its own.
            let flow = if cqe.is_error() {
                std::hint::cold_path();
                let is_send = cqe.is_send();
                let table = if is_send { &mut *sends } else { &mut *receives };
                let Some(completer) = table.get(Key::of(&cqe, is_send).number) else {
                    return false;
                };
                reader.streak(completer.is_shared(), Outcome::Failed { is_send }, completer)
            } else if cqe.is_send() {
                let Some(completer) = sends.get(cqe.qp_number()) else { return false };
                reader.streak(false, Outcome::Sent(cqe.sent()), completer)
            } else {
                let Some(completer) = receives.get(Key::of(&cqe, false).number) else {
                    return false;
                };
                let outcome = Outcome::Received(cqe.received(), completer.traits);
                match completer.is_shared() {
                    true => reader.streak(true, outcome, completer),
                    false => reader.streak(false, outcome, completer),
                }
            };
            if let ControlFlow::Break(is_sound) = flow {
                return is_sound;
            }
        }
        true
    }

    /// Consumes the next entry, whatever it says (C16).
    #[inline(always)]
    pub fn skip(&mut self, family: Family) {
        self.head.advance(family);
    }

    /// Tells the card which entries it may write again.
    #[inline(always)]
    pub fn publish(&mut self, family: Family) {
        barrier::accesses_before_stores();
        if family != Family::Tavor {
            self.bell
                .record
                .span()
                .store_u32(0, signal::consumer_record(family, self.head.consumed));
        } else if self.head.consumed != self.reported {
            // T12
            let count = self.head.consumed.wrapping_sub(self.reported);
            let doorbell = signal::tavor_consumed(self.bell.number, count);
            self.bell.uar.ring_64::<{ signal::CQ_REGISTER }>(doorbell);
            self.reported = self.head.consumed;
        }
    }

    /// Goes on in `ring`, at the entry `consumed`.
    pub(super) fn move_to(&mut self, ring: Ring<{ cqe::BYTES }>, consumed: u32) {
        let slots = ring.slots();
        let cursor = Cursor::new(ring, consumed & (slots - 1));
        self.head = Head { cursor, parity: lap_parity(consumed, slots), consumed };
        self.reported = consumed;
    }
}

impl Head {
    #[inline(always)]
    fn is_ready(&self, family: Family) -> bool {
        let valid = if family == Family::ConnectX { self.parity } else { 0 };
        (self.cursor.here().load_u8(OWNER_OFFSET) ^ valid) & OWNER == 0
    }

    #[inline(always)]
    fn entry(&self, family: Family) -> Cqe<InRing<'_>> {
        Cqe { family, source: InRing(self.cursor.here()) }
    }

    #[inline(always)]
    fn advance(&mut self, family: Family) {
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
}

/// The arguments of a drain.
struct Reader<'a, R, D> {
    family: Family,
    ids: Ids,
    head: &'a mut Head,
    read: R,
    deliver: D,
}

impl<T, R: FnMut(Completed<'_>) -> T, D: FnMut(T) -> bool> Reader<'_, R, D> {
    /// Takes the next entry, and those after it that have the same queue and opcode, for which nothing
    /// needs to be looked up or decoded again. Breaks with false at a stray entry.
    #[inline(always)]
    fn streak(
        &mut self,
        is_shared: bool,
        outcome: Outcome,
        completer: &mut Completer,
    ) -> ControlFlow<bool> {
        let (family, ids) = (self.family, self.ids);
        let is_send = matches!(outcome, Outcome::Sent(_) | Outcome::Failed { is_send: true });
        let is_error = matches!(outcome, Outcome::Failed { .. });
        let mut cqe = self.head.entry(family);
        let (signature, qp_number) = (cqe.signature(), cqe.qp_number());
        loop {
            let found = match is_send {
                true => completer.find_send(family, ids, cqe.wqe()),
                false => completer.find_receive(family, ids, is_shared, &cqe),
            };
            let Some(Found { id, slot, implied }) = found else {
                std::hint::cold_path();
                return ControlFlow::Break(false);
            };
            let is_chained = family == Family::Tavor && is_error && !implied;
            let link = if is_chained { completer.link(slot) } else { None };
            completer.free(is_shared, slot);
            let outcome = if is_error && implied { Outcome::Sent(cqe.sent()) } else { outcome };
            let value = (self.read)(Completed { id, qp_number, outcome, cqe });
            match link.and_then(|link| cqe.next_in_chain(link)) {
                // T10: the entry stays, as the flush of the next WQE.
                Some(rewritten) => cqe.source.0.copy_in(0, &rewritten),
                None if implied => {}
                None => self.head.advance(family),
            }
            if !(self.deliver)(value) {
                return ControlFlow::Break(true);
            }
            if is_error || !self.head.is_ready(family) {
                return ControlFlow::Continue(());
            }
            barrier::loads_before_loads();
            cqe = self.head.entry(family);
            // X23: one XRC target feeds many SRQs.
            let is_xrc = family == Family::ConnectX && is_shared && qp_number & cqe::XRC_QP != 0;
            if cqe.signature() != signature || is_xrc {
                return ControlFlow::Continue(());
            }
        }
    }
}

/// ConnectX: the owner bit of the entry `index` once it is valid (X15).
pub(super) fn lap_parity(index: u32, slots: u32) -> u8 {
    if index & slots == 0 { 0 } else { OWNER }
}
