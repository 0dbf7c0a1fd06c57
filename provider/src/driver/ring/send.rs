//! The posting half of a send queue.
//!
//! Posting is build, then publish. A [`Draft`] is a WQE whose body is in its slot, and whose first
//! unit is still in registers; until that is published the card cannot take it.

use std::sync::Arc;

use gilboa_doorbell::{BlueFlame, Ledger, Pages, Producer, Ring, Span, Vacancy};
use gilboa_wqe::address::{AddressVector, DATAGRAM_UNITS};
use gilboa_wqe::geometry::{Capacity, Extent, headroom};
use gilboa_wqe::segment::{self, Bind};
use gilboa_wqe::send::{self, DBD, FENCE, MAX_UNITS, Opcode};
use gilboa_wqe::{CHUNK, Family, Transport, UNIT, join, pair, signal};

use super::{Bell, Refusal};

/// How a request is to be carried out, by the bits of `ibv_send_flags`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags(pub u32);

impl Flags {
    /// Wait for earlier reads and atomics.
    pub const FENCE: u32 = 1;
    /// Write a completion.
    pub const SIGNALLED: u32 = 2;
    /// Wake a receiver that waits for solicited events.
    pub const SOLICITED: u32 = 4;
    /// Fill in IP and TCP or UDP checksums.
    pub const CHECKSUMS: u32 = 16;
}

/// Memory at the peer.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    /// Its first byte.
    pub address: u64,
    /// Its region's remote key.
    pub key: u32,
}

/// What a request does. Immediate data is in memory order.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the names are those of the InfiniBand specification")]
pub enum Operation {
    Send,
    SendWithImmediate(u32),
    SendWithInvalidate(u32),
    Write(Remote),
    WriteWithImmediate(Remote, u32),
    Read(Remote),
    CompareSwap { remote: Remote, compare: u64, swap: u64 },
    FetchAdd { remote: Remote, add: u64 },
    Bind(Bind),
    LocalInvalidate(u32),
}

impl Operation {
    /// The card's opcode for it.
    #[inline(always)]
    pub fn opcode(&self) -> Opcode {
        match self {
            Self::Send => Opcode::Send,
            Self::SendWithImmediate(_) => Opcode::SendWithImmediate,
            Self::SendWithInvalidate(_) => Opcode::SendWithInvalidate,
            Self::Write(_) => Opcode::Write,
            Self::WriteWithImmediate(..) => Opcode::WriteWithImmediate,
            Self::Read(_) => Opcode::Read,
            Self::CompareSwap { .. } => Opcode::CompareSwap,
            Self::FetchAdd { .. } => Opcode::FetchAdd,
            Self::Bind(_) => Opcode::Bind,
            Self::LocalInvalidate(_) => Opcode::LocalInvalidate,
        }
    }
}

/// A WQE that is being built.
#[derive(Clone, Copy, Debug)]
pub struct Draft {
    pub(super) slot: Vacancy<CHUNK>,
    pub(super) opcode: Opcode,
    pub(super) units: u32,
    /// The card needs nothing more from memory to start it, so BlueFlame saves it a fetch (X9).
    pub(super) self_contained: bool,
    /// The WQE that it brings within the card's reach has been stamped already.
    headroom_kept: bool,
    fence: u32,
    /// The flags and the immediate word, in memory order.
    flags: u32,
    immediate: u32,
}

impl Draft {
    /// The index of its slot.
    #[inline(always)]
    pub fn index(&self) -> u32 {
        self.slot.index()
    }

    /// Gives a datagram its destination.
    #[inline(always)]
    pub fn address(&mut self, vector: &AddressVector, qp_number: u32, qkey: u32) {
        self.slot.span().write(UNIT, vector.route);
        self.slot.span().write(3 * UNIT, [pair(qp_number, qkey), vector.ethernet]);
    }

    /// Asks for a completion after all.
    #[inline(always)]
    pub fn signal(&mut self, family: Family) {
        self.flags |= send::completion_flag(family).to_be();
    }

    /// Names the SRQ that receives an XRC request (X22).
    #[inline(always)]
    pub fn set_remote_srq(&mut self, number: u32) {
        self.flags = self.flags & 0xffu32.to_be() | send::remote_srq(number).to_be();
    }

    /// Repeats a raw frame's destination in the control segment, for loopback (X27).
    #[inline(always)]
    pub fn set_destination_mac(&mut self, [a, b, rest @ ..]: [u8; 6]) {
        self.flags = self.flags & 0xffffu32.to_be() | u32::from_ne_bytes([a, b, 0, 0]);
        self.immediate = u32::from_ne_bytes(rest);
    }

    #[inline(always)]
    fn size(&self) -> u32 {
        self.units | self.fence
    }
}

/// Published WQEs for which the doorbell is still to be rung. It describes the first of them.
#[derive(Clone, Copy, Debug)]
#[must_use = "the card does not look at a run until it is rung"]
pub struct Run {
    /// Its offset on Tavor, and on Arbel the count of requests before it.
    place: u32,
    opcode: Opcode,
    size: u32,
    count: u32,
}

impl Run {
    /// A run of no WQEs.
    pub const EMPTY: Self = Self { place: 0, opcode: Opcode::Send, size: 0, count: 0 };

    /// Whether it has none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }
}

/// The posting half of a send queue.
#[derive(Debug)]
pub struct SendQueue {
    producer: Producer<CHUNK>,
    /// The flags word for each combination of signalled and solicited, in memory order.
    flags: [u32; 4],
    pub(super) limits: Limits,
    offset: u32,
    headroom: u32,
    bell: Bell,
    blueflame: Option<Arc<BlueFlame>>,
    family: Family,
    checksums: bool,
}

/// The most that one queue takes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    requests: u32,
    pub(super) entries: u32,
    pub(super) inline: u32,
    /// 0 without BlueFlame.
    blueflame_units: u32,
}

impl SendQueue {
    /// A queue in an [initialised](Self::initialise) ring. It takes no request yet.
    pub fn new(
        (family, transport): (Family, Transport),
        (pages, extent): (&Arc<Pages>, Extent),
        capacity: &Capacity,
        signal_all: bool,
        ledger: Ledger,
        bell: Bell,
        blueflame: Option<Arc<BlueFlame>>,
    ) -> Self {
        let flags = [0, 1, 2, 3].map(|choice| {
            let signal = u32::from(signal_all || choice & 1 != 0) * send::completion_flag(family);
            let solicit = (choice >> 1) * send::SOLICIT;
            (send::standing_flags(family, transport) | signal | solicit).to_be()
        });
        let blueflame_units = blueflame.as_ref().map_or(0, |register| register.capacity() / UNIT);
        Self {
            producer: Producer::new(
                Ring::new(pages, extent.offset, extent.slots, extent.stride),
                ledger,
                0,
            ),
            flags,
            limits: Limits {
                requests: capacity.sends,
                entries: capacity.send_entries,
                inline: capacity.inline,
                blueflame_units: blueflame_units as u32,
            },
            offset: extent.offset,
            headroom: headroom(family, extent.stride),
            bell,
            blueflame,
            family,
            checksums: false,
        }
    }

    /// Prepares a new ring. The card may look at it as soon as the QP exists.
    pub fn initialise(family: Family, (pages, extent): (&Arc<Pages>, Extent)) {
        let Extent { offset, slots, stride } = extent;
        Self::clear(family, &Ring::new(pages, offset, slots, stride), offset);
    }

    fn clear(family: Family, ring: &Ring<CHUNK>, offset: u32) {
        for slot in 0..ring.slots() {
            let (wqe, next) = (ring.slot(slot), (slot + 1) % ring.slots());
            match family {
                Family::Tavor => {}
                // A1
                Family::Arbel => wqe.store_u64(0, pair(offset + next * ring.stride(), 0)),
                // X2
                Family::ConnectX => {
                    wqe.store_u64(0, send::NOT_POSTED);
                    stamp(wqe, wqe.length());
                }
            }
        }
    }

    /// Empties the queue of a QP that has gone to RESET (C14, X2).
    pub fn reset(&mut self) {
        self.producer.reset();
        self.producer.set_capacity(0);
        self.bell.record.announce(0);
        Self::clear(self.family, self.producer.ring(), self.offset);
    }

    /// Lets the queue take requests: its QP has reached RTS, or an error state that flushes them.
    pub fn open(&mut self) {
        self.producer.set_capacity(self.limits.requests);
    }

    /// Says whether the QP's port can fill in checksums.
    pub fn allow_checksums(&mut self, allowed: bool) {
        self.checksums = allowed;
    }

    /// The queue's family.
    #[inline(always)]
    pub fn family(&self) -> Family {
        self.family
    }

    /// How many requests have been posted and not yet retired.
    pub fn outstanding(&self) -> u32 {
        self.producer.outstanding()
    }

    /// The slot of the request that was posted `age` requests before the latest.
    pub fn posted(&self, age: u32) -> Option<(u32, Span<'_>)> {
        self.producer.filled(age)
    }

    /// Starts a WQE in the next free slot. It gets that slot by [`Self::accept`].
    ///
    /// # Safety
    /// The draft is used only while this queue lives.
    #[inline(always)]
    pub unsafe fn begin(
        &mut self,
        (family, transport): (Family, Transport),
        operation: Operation,
        Flags(flags): Flags,
    ) -> Result<Draft, Refusal> {
        debug_assert_eq!(family, self.family);

        let opcode = operation.opcode();
        if !opcode.suits(family, transport) {
            std::hint::cold_path();
            return Err(Refusal::Unsuitable { opcode });
        }
        // SAFETY: the caller's promise.
        let Some(slot) = (unsafe { self.producer.vacancy() }) else {
            std::hint::cold_path();
            let capacity = self.limits.requests;
            let open = self.producer.capacity() == capacity;
            return Err(if open { Refusal::Full { capacity } } else { Refusal::NotReady });
        };
        let mut draft = Draft {
            slot,
            opcode,
            units: if transport == Transport::Ud { 1 + DATAGRAM_UNITS } else { 1 },
            self_contained: false,
            headroom_kept: false,
            fence: (flags & Flags::FENCE) * FENCE,
            flags: self.flags[(flags >> 1 & 3) as usize],
            immediate: 0,
        };
        let offloads = matches!(transport, Transport::Ud | Transport::Raw);
        if offloads && family == Family::ConnectX && flags & Flags::CHECKSUMS != 0 {
            std::hint::cold_path();
            if !self.checksums {
                return Err(Refusal::NoChecksums);
            }
            draft.flags |= send::CHECKSUMS.to_be();
        }
        Self::describe(&mut draft, operation);
        Ok(draft)
    }

    /// Writes the segments that come before the data. All lie in the first chunk.
    #[inline(always)]
    fn describe(draft: &mut Draft, operation: Operation) {
        let slot = draft.slot;
        let wqe = slot.span();
        let remote = |remote: Remote| segment::remote(remote.address, remote.key);
        let mut append = |segment| {
            wqe.write(draft.units as usize * UNIT, segment);
            draft.units += 1;
        };
        match operation {
            Operation::Send => {}
            Operation::SendWithImmediate(immediate) => draft.immediate = immediate,
            Operation::SendWithInvalidate(key) => draft.immediate = key.to_be(),
            Operation::Write(target) | Operation::Read(target) => append(remote(target)),
            Operation::WriteWithImmediate(target, immediate) => {
                append(remote(target));
                draft.immediate = immediate;
            }
            Operation::CompareSwap { remote: target, compare, swap } => {
                append(remote(target));
                append(segment::atomic(swap, compare));
            }
            Operation::FetchAdd { remote: target, add } => {
                append(remote(target));
                append(segment::atomic(add, 0));
            }
            // X28
            Operation::Bind(bind) => {
                for segment in bind.segments() {
                    append(segment);
                }
                draft.flags |= send::STRONG_ORDER.to_be();
            }
            Operation::LocalInvalidate(key) => {
                for segment in segment::invalidate(key) {
                    append(segment);
                }
                draft.flags |= send::STRONG_ORDER.to_be();
            }
        }
    }

    /// Gives the latest draft its slot, and its completion the `id`. It must then be published, in
    /// turn, or abandoned.
    #[inline(always)]
    pub fn accept(&mut self, draft: &Draft, id: u64) {
        self.producer.fill(&draft.slot, id);
    }

    /// Must be called for a draft that waits while more than one other is built after it. Those may
    /// reach the slot that it has to stamp, so it does that now.
    #[inline(always)]
    pub fn hold_back(&self, family: Family, draft: &mut Draft) {
        self.keep_headroom(family, draft);
        draft.headroom_kept = true;
    }

    /// Takes back the latest drafts, none of which is published. Their chunks must look unwritten
    /// again (X4).
    pub fn abandon(&mut self, drafts: &[Draft]) {
        drafts.iter().take(1).for_each(|first| self.producer.rewind(&first.slot));
        for draft in drafts.iter().filter(|_| self.family == Family::ConnectX) {
            stamp(draft.slot.span(), usize::MAX);
        }
    }

    /// Publishes a draft and rings for it alone, through BlueFlame if that helps.
    #[inline(always)]
    pub fn post(&mut self, family: Family, draft: Draft) {
        if family == Family::ConnectX
            && draft.self_contained
            && draft.units <= self.limits.blueflame_units
        {
            let identity = send::blueflame_identity(draft.slot.counter(), self.bell.number);
            self.publish(family, &draft, 0, identity);
            if let Some(register) = &self.blueflame {
                register.send(draft.slot.span(), draft.units as usize * UNIT);
            }
        } else {
            let run = self.run_of(family, &draft);
            self.publish(family, &draft, DBD, 0);
            self.ring(family, run);
        }
        self.keep_headroom(family, &draft);
    }

    /// Publishes a draft as the next of a run.
    #[inline(always)]
    pub fn extend(&mut self, family: Family, run: &mut Run, draft: Draft) {
        if family == Family::Arbel && run.count == signal::MAX_PER_SEND_DOORBELL {
            // A3
            std::hint::cold_path();
            self.ring(family, std::mem::replace(run, Run::EMPTY));
        }
        // T5: only Arbel counts every WQE as a doorbell.
        let mut doorbell_bit = if family == Family::Arbel { DBD } else { 0 };
        if family == Family::ConnectX || run.is_empty() {
            (*run, doorbell_bit) = (self.run_of(family, &draft), DBD);
        } else {
            run.count += 1;
        }
        self.publish(family, &draft, doorbell_bit, 0);
        self.keep_headroom(family, &draft);
    }

    /// Rings the doorbell for a run, unless it is empty.
    #[inline(always)]
    pub fn ring(&mut self, family: Family, Run { place, opcode, size, count }: Run) {
        if count == 0 {
            return;
        }

        let Bell { number, record, uar } = &self.bell;
        let doorbell = match family {
            Family::ConnectX => {
                let doorbell = signal::connectx_send(*number);
                return uar.ring_32::<{ signal::CONNECTX_SEND_REGISTER }>(doorbell);
            }
            Family::Tavor => signal::tavor_send(place, opcode, size, *number),
            // A2
            Family::Arbel => {
                record.announce(signal::queue_record(place.wrapping_add(count)));
                signal::arbel_send(place, count, opcode, size, *number)
            }
        };
        uar.ring_64::<{ signal::SEND_REGISTER }>(doorbell);
    }

    #[inline(always)]
    fn run_of(&self, family: Family, first: &Draft) -> Run {
        let place = if family == Family::Tavor {
            self.offset + first.slot.offset()
        } else {
            first.slot.counter()
        };
        Run { place, opcode: first.opcode, size: first.size(), count: 1 }
    }

    /// Completes a WQE's first unit, and hands the WQE over in one store: its owner word on ConnectX
    /// (X1), its predecessor's link on the others (T6).
    #[inline(always)]
    fn publish(&self, family: Family, draft: &Draft, doorbell_bit: u32, identity: u64) {
        let (Draft { slot, opcode, .. }, ring) = (*draft, self.producer.ring());
        let wqe = slot.span();
        if family == Family::ConnectX {
            let ownership = send::ownership(slot.lap() & ring.slots() != 0, opcode, draft.size());
            wqe.write(8, [join(draft.flags, draft.immediate)]);
            return wqe.hand_over(0, ownership | identity);
        }
        let link = send::link(self.offset + slot.offset(), opcode, draft.size() | doorbell_bit);
        let previous = ring.slot(slot.index().wrapping_sub(1));
        wqe.write(8, [join(draft.flags, draft.immediate)]);
        if family == Family::Tavor {
            // T5
            wqe.store_u64(0, 0);
        }
        previous.hand_over(0, link);
    }

    /// Stamps the WQE that this one brings within the card's reach (X3). A WQE of one chunk has
    /// nothing to stamp, and a longer one only the chunks that it used last time (X4).
    #[inline(always)]
    fn keep_headroom(&self, family: Family, draft: &Draft) {
        if family == Family::ConnectX && !draft.headroom_kept {
            let ring = self.producer.ring();
            if ring.stride() as usize >= 2 * CHUNK {
                let wqe = ring.wrapped(draft.slot.index() + self.headroom);
                wqe.store_u32(CHUNK, send::STAMP);
                if wqe.length() > 2 * CHUNK {
                    stamp(wqe, (u32::from(wqe.load_u8(7)) & MAX_UNITS) as usize * UNIT);
                }
            }
        }
    }
}

/// Marks the chunks after the first, within the first `used` bytes, as unwritten (X4).
#[inline(always)]
fn stamp(wqe: Span<'_>, used: usize) {
    let mut chunk = CHUNK;
    while chunk < used
        && let Some(word) = wqe.get(chunk, 4)
    {
        word.store_u32(0, send::STAMP);
        chunk += CHUNK;
    }
}
