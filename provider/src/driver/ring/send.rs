//! The posting half of a send queue.
//!
//! Posting is build, then publish. A [`Draft`] is built, accepted and sealed. It is then [`Ready`]: one
//! store hands it to the card, which cannot take it before.

use std::sync::Arc;

use gilboa_doorbell::{BlueFlame, Lead, Ledger, Mark, Pages, Producer, Ring, Span, Vacancy};
use gilboa_wqe::address::DATAGRAM_UNITS;
use gilboa_wqe::geometry::{Capacity, Extent, headroom};
use gilboa_wqe::send::{self, AS_DOORBELL, MAX_UNITS, Shape};
use gilboa_wqe::{CHUNK, Family, Transport, UNIT, pair, signal};

use super::{Bell, Draft, Flags, Operation, Refusal};

/// A WQE that lacks only the word that hands it over.
#[derive(Clone, Copy, Debug)]
#[must_use = "the card does not see it until it is published"]
pub struct Ready {
    own: Lead,
    /// The word goes into the WQE itself on ConnectX (X1), else into this, its predecessor (T6).
    previous: Lead,
    word: u64,
    /// No `bool`, so that an `Option` of this is told by `own`, which costs no further register.
    self_contained: u8,
}

impl Ready {
    /// Asks for a completion after all.
    #[inline(always)]
    pub fn signal(&self, family: Family) {
        let unit = self.own.span();
        unit.store_u32(8, unit.load_u32(8) | send::completion_flag(family).to_be());
    }

    #[inline(always)]
    fn publish(self, family: Family, extra: u64) {
        if family == Family::Tavor {
            // T5
            self.own.span().store_u64(0, 0);
        }
        let holder = if family == Family::ConnectX { self.own } else { self.previous };
        holder.span().hand_over(0, self.word | extra);
    }
}

/// The WQEs from some place on, for which the doorbell is still to be rung.
#[derive(Clone, Copy, Debug)]
#[must_use = "the card does not look at a run until it is rung"]
pub struct Run {
    start: Mark,
    /// Tavor: the link to the first of them, or 0.
    first: u64,
}

impl Run {
    /// A run that is never used.
    pub const NONE: Self = Self { start: Mark::START, first: 0 };

    /// How many requests came before it.
    #[inline(always)]
    pub fn start(&self) -> u32 {
        self.start.counter()
    }

    /// Publishes the next of its WQEs.
    #[inline(always)]
    pub fn publish(&mut self, family: Family, ready: Ready) {
        // T5: only Arbel counts every WQE as a doorbell.
        if family == Family::Tavor && self.first == 0 {
            self.first = ready.word;
            return ready.publish(family, AS_DOORBELL);
        }
        ready.publish(family, if family == Family::Arbel { AS_DOORBELL } else { 0 });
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
    /// ConnectX: for how many more posts a WQE that enters the headroom may have used a second chunk.
    unstamped: u32,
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
            },
            offset: extent.offset,
            headroom: headroom(family, extent.stride),
            unstamped: 0,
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

    /// The next slot, if it is free.
    ///
    /// # Safety
    /// The slot, and what comes of it, is used only with this queue and while it lives.
    #[inline(always)]
    pub unsafe fn vacancy(&mut self) -> Option<Vacancy<CHUNK>> {
        // SAFETY: the caller's promise.
        unsafe { self.producer.vacancy() }
    }

    /// Why there is no [vacancy](Self::vacancy).
    #[inline(always)]
    pub fn why_full(&self) -> Refusal {
        let capacity = self.limits.requests;
        if self.producer.capacity() == capacity {
            Refusal::Full { capacity }
        } else {
            Refusal::NotReady
        }
    }

    /// Checks a request, and [starts](Self::start) it in the next slot.
    ///
    /// # Safety
    /// As for [`Self::vacancy`].
    #[inline(always)]
    pub unsafe fn begin(
        &mut self,
        (family, transport): (Family, Transport),
        operation: Operation,
        Flags(flags): Flags,
    ) -> Result<Draft, Refusal> {
        let opcode = operation.opcode();
        if !opcode.suits(family, transport) {
            std::hint::cold_path();
            return Err(Refusal::Unsuitable { opcode });
        }
        // SAFETY: the caller's promise.
        let Some(slot) = (unsafe { self.vacancy() }) else { return Err(self.why_full()) };
        let offloads =
            family == Family::ConnectX && matches!(transport, Transport::Ud | Transport::Raw);
        let checksums = offloads && flags & Flags::CHECKSUMS != 0;
        if checksums && !self.checksums {
            return Err(Refusal::NoChecksums);
        }
        let mut draft = self.start(slot, transport, operation, Flags(flags));
        draft.flags |= u32::from(checksums) * send::CHECKSUMS.to_be();
        Ok(draft)
    }

    /// Starts a WQE for an operation that [suits](gilboa_wqe::send::Opcode::suits) the queue. It gets
    /// its slot by [`Self::accept`].
    #[inline(always)]
    pub fn start(
        &self,
        slot: Vacancy<CHUNK>,
        transport: Transport,
        operation: Operation,
        Flags(flags): Flags,
    ) -> Draft {
        let mut draft = Draft {
            slot,
            opcode: operation.opcode(),
            units: if transport == Transport::Ud { 1 + DATAGRAM_UNITS } else { 1 },
            self_contained: false,
            fence: flags & Flags::FENCE != 0,
            is_datagram: transport == Transport::Ud,
            flags: self.flags[(flags >> 1 & 3) as usize],
            immediate: 0,
        };
        draft.describe(operation);
        draft
    }

    /// Gives the latest draft its slot, and its completion the `id`. Before the next is begun, it must
    /// be [posted](Self::post), [sealed](Self::seal) or [abandoned](Self::abandon).
    #[inline(always)]
    pub fn accept(&mut self, draft: &Draft, id: u64) {
        self.producer.fill(&draft.slot, id);
    }

    /// How many requests it has accepted in all.
    #[inline(always)]
    pub fn accepted(&self) -> u32 {
        self.producer.mark().counter()
    }

    /// Publishes the latest draft and rings for it alone, through BlueFlame if that helps.
    #[inline(always)]
    pub fn post(&mut self, family: Family, draft: Draft) {
        let ready = self.prepare(family, &draft);
        self.send_alone(
            family,
            ready,
            (draft.shape(), draft.units),
            draft.slot.span(),
            self.producer.counter_of(&draft.slot),
        );
        self.keep_headroom(family, &draft);
    }

    /// Starts a run, to which all drafts belong until it is [rung](Self::ring) or abandoned.
    #[inline(always)]
    pub fn run(&self) -> Run {
        Run { start: self.producer.mark(), first: 0 }
    }

    /// Completes the latest draft, for its run to [publish](Run::publish) in turn.
    #[inline(always)]
    pub fn seal(&mut self, family: Family, draft: Draft) -> Ready {
        let ready = self.prepare(family, &draft);
        self.keep_headroom(family, &draft);
        ready
    }

    /// Like [`Self::post`], for the latest draft once it is sealed, if it is all of its run.
    #[inline(always)]
    pub fn post_sealed(&self, family: Family, ready: Ready) {
        let counter = self.accepted().wrapping_sub(1);
        let wqe = self.producer.ring().wrapped(counter);
        let shape = Shape::within(ready.word);
        self.send_alone(family, ready, (shape, shape.units()), wqe, counter);
    }

    /// Rings the doorbell for a run whose WQEs are all published, unless it has none.
    #[inline(always)]
    pub fn ring(&self, family: Family, run: Run) {
        let (mut before, end) = (run.start(), self.accepted());
        while before != end {
            let mut count = end.wrapping_sub(before);
            let mut first = run.first;
            if family == Family::Arbel {
                // A3
                count = count.min(signal::MAX_PER_SEND_DOORBELL);
                first = self.producer.ring().wrapped(before.wrapping_sub(1)).load_u64(0);
            }
            self.ring_for(family, first, Shape::within(first), before, count);
            before = before.wrapping_add(count);
        }
    }

    /// Takes back a run of which nothing is published. Its chunks must look unwritten again (X4).
    pub fn abandon(&mut self, run: Run) {
        if self.family == Family::ConnectX {
            let (ring, count) = (self.producer.ring(), self.accepted().wrapping_sub(run.start()));
            (0..count)
                .for_each(|step| stamp(ring.wrapped(run.start().wrapping_add(step)), usize::MAX));
            self.unstamped = ring.slots();
        }
        self.producer.rewind(run.start);
    }

    #[inline(always)]
    fn prepare(&mut self, family: Family, draft: &Draft) -> Ready {
        draft.write_flags();
        let own = draft.slot.lead();
        let (previous, word) = match family {
            Family::ConnectX => (own, send::ownership(self.producer.parity(), draft.shape())),
            _ => {
                let link = send::link(self.offset + draft.slot.offset(), draft.shape());
                (self.producer.link_to(&draft.slot), link)
            }
        };
        Ready { own, previous, word, self_contained: draft.self_contained.into() }
    }

    #[inline(always)]
    fn send_alone(
        &self,
        family: Family,
        ready: Ready,
        (shape, units): (Shape, u32),
        wqe: Span<'_>,
        counter: u32,
    ) {
        let bytes = units * UNIT as u32;
        if family != Family::ConnectX {
            ready.publish(family, AS_DOORBELL);
        } else if ready.self_contained != 0
            && let Some(register) = &self.blueflame
            && let Some(flame) = register.fit(wqe, bytes)
        {
            ready.publish(family, send::blueflame_identity(counter, self.bell.named));
            return flame.send();
        } else {
            ready.publish(family, 0);
        }
        self.ring_for(family, ready.word, shape, counter, 1);
    }

    /// Rings for `count` WQEs after the first `before`. `link` and `shape` are the first one's.
    #[inline(always)]
    fn ring_for(&self, family: Family, link: u64, shape: Shape, before: u32, count: u32) {
        let Bell { named, record, uar, .. } = &self.bell;
        let doorbell = match family {
            Family::ConnectX => {
                let doorbell = signal::connectx_send(*named);
                return uar.ring_32::<{ signal::CONNECTX_SEND_REGISTER }>(doorbell);
            }
            Family::Tavor => signal::tavor_send(link, shape, *named),
            // A2
            Family::Arbel => {
                record.announce(signal::queue_record(before.wrapping_add(count)));
                signal::arbel_send(before, count, shape, *named)
            }
        };
        uar.ring_64::<{ signal::SEND_REGISTER }>(doorbell);
    }

    /// Stamps the WQE that this one brings within the card's reach (X3). Only the chunks that it used
    /// last time need that (X4), so after a lap of short WQEs its memory is not even touched.
    #[inline(always)]
    fn keep_headroom(&mut self, family: Family, draft: &Draft) {
        if family != Family::ConnectX {
            return;
        }
        let ring = self.producer.ring();
        match (draft.is_datagram, draft.units as usize * UNIT > CHUNK) {
            (true, _) => {}
            (_, true) => self.unstamped = ring.slots(),
            _ if self.unstamped != 0 => {
                std::hint::cold_path();
                self.unstamped -= 1;
            }
            _ => return,
        }
        let wqe = ring.wrapped(draft.slot.index() + self.headroom);
        if wqe.length() == 2 * CHUNK {
            wqe.store_u32(CHUNK, send::STAMP);
        } else {
            std::hint::cold_path();
            stamp(wqe, (u32::from(wqe.load_u8(7)) & MAX_UNITS) as usize * UNIT);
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
