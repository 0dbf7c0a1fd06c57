//! The posting half of a receive queue, and what it has in common with an SRQ's.

use std::sync::Arc;

use gilboa_doorbell::{Ledger, Pages, Producer, Ring, Span, barrier};
use gilboa_wqe::geometry::Extent;
use gilboa_wqe::receive::{self, MAX_PER_DOORBELL, list_offset};
use gilboa_wqe::segment::{END_OF_LIST, MAX_ENTRY_BYTES, Segment, Sge};
use gilboa_wqe::{Family, UNIT, signal};

use super::refusal::shown;

use super::{Bell, Refusal};

/// Where a message is to be put.
pub trait Scatter: Copy {
    /// Writes at most `most` segments from `offset` on, and says how many. With `terminated`, a
    /// shorter list gets its end marked (C6).
    fn write(
        self,
        wqe: Span<'_>,
        offset: usize,
        most: u32,
        terminated: bool,
    ) -> Result<u32, Refusal>;
}

impl Scatter for &[Sge] {
    #[inline(always)]
    fn write(
        self,
        wqe: Span<'_>,
        offset: usize,
        most: u32,
        terminated: bool,
    ) -> Result<u32, Refusal> {
        if self.len() > most as usize {
            std::hint::cold_path();
            return Err(Refusal::TooManyEntries { given: shown(self.len()), most });
        }
        let mut count = 0;
        for entry in self {
            if !entry.is_ordinary() {
                std::hint::cold_path();
                match entry.length {
                    // C4
                    0 => continue,
                    MAX_ENTRY_BYTES => {}
                    length => return Err(Refusal::EntryTooLong { length }),
                }
            }
            wqe.write(offset + count as usize * UNIT, entry.segment());
            count += 1;
        }
        if terminated && count < most {
            wqe.write(offset + count as usize * UNIT, END_OF_LIST);
        }
        Ok(count)
    }
}

const NO_ROOM: Refusal = Refusal::TooManyEntries { given: 1, most: 0 };

/// One pointer segment, ready made.
impl Scatter for Segment {
    #[inline(always)]
    fn write(self, wqe: Span<'_>, offset: usize, _: u32, terminated: bool) -> Result<u32, Refusal> {
        let Some(first) = wqe.get(offset, UNIT) else { return Err(NO_ROOM) };
        first.write(0, self);
        if terminated && let Some(end) = wqe.get(offset + UNIT, UNIT) {
            end.write(0, END_OF_LIST);
        }
        Ok(1)
    }
}

/// One pointer segment that the slot may hold from its last use. It is then not written again, which
/// leaves the cache line clean, and shared with the card.
#[derive(Clone, Copy, Debug)]
pub struct Unchanged(pub Segment);

impl Scatter for Unchanged {
    #[inline(always)]
    fn write(self, wqe: Span<'_>, offset: usize, _: u32, terminated: bool) -> Result<u32, Refusal> {
        let Some(first) = wqe.get(offset, UNIT) else { return Err(NO_ROOM) };
        if first.load_u64(8) != self.0[1] || first.load_u64(0) != self.0[0] {
            first.write(0, self.0);
        }
        if terminated
            && let Some(end) = wqe.get(offset + UNIT, UNIT)
            && end.load_u64(0) != END_OF_LIST[0]
        {
            end.write(0, END_OF_LIST);
        }
        Ok(1)
    }
}

/// Receives that the card has not been told of.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReceiveRun {
    count: u32,
    /// Tavor: the first one's offset and size. Else: how many receives there have been in all.
    place: u32,
    units: u32,
}

impl ReceiveRun {
    /// Counts a WQE, which is the queue's `posted`th. Tavor is rung as soon as a doorbell is full,
    /// and then no more (T3, T4).
    #[inline(always)]
    pub(super) fn add(
        &mut self,
        family: Family,
        bell: &Bell,
        posted: u32,
        offset: u32,
        units: u32,
    ) {
        if family != Family::Tavor {
            (self.count, self.place) = (1, posted);
            return;
        }
        if self.count == 0 {
            (self.place, self.units) = (offset, units);
        }
        self.count += 1;
        if self.count == MAX_PER_DOORBELL {
            std::hint::cold_path();
            std::mem::take(self).ring(family, bell);
        }
    }

    #[inline(always)]
    pub(super) fn ring(self, family: Family, bell: &Bell) {
        if self.count == 0 {
            return;
        }
        if family == Family::Tavor {
            let doorbell = signal::tavor_receive(self.place, self.units, bell.number, self.count);
            bell.uar.ring_64::<{ signal::RECEIVE_REGISTER }>(doorbell);
        } else {
            // A4
            bell.record.announce(signal::queue_record(self.place));
        }
    }
}

/// A queue that takes receives.
pub trait Receives {
    /// The queue's family.
    fn family(&self) -> Family;

    /// Whether a receive may have any scatter entry. Only an SRQ can be created without.
    #[inline(always)]
    fn takes_entries(&self) -> bool {
        true
    }

    /// Adds a receive to a run.
    fn push(
        &mut self,
        family: Family,
        run: &mut ReceiveRun,
        id: u64,
        list: impl Scatter,
    ) -> Result<(), Refusal>;

    /// Tells the card of a run, unless it is empty.
    fn ring(&mut self, family: Family, run: ReceiveRun);

    /// Posts one receive.
    #[inline(always)]
    fn post(&mut self, family: Family, id: u64, list: impl Scatter) -> Result<(), Refusal> {
        let mut run = ReceiveRun::default();
        self.push(family, &mut run, id, list)?;
        self.ring(family, run);
        Ok(())
    }
}

/// Marks every scatter slot of a new WQE as unused (C7).
pub(super) fn clear_list(wqe: Span<'_>) {
    (UNIT..wqe.length()).step_by(UNIT).for_each(|offset| wqe.write(offset, END_OF_LIST));
}

/// The posting half of a receive queue.
#[derive(Debug)]
pub struct ReceiveQueue {
    producer: Producer<UNIT>,
    entries: u32,
    bell: Bell,
    family: Family,
}

impl ReceiveQueue {
    /// Links a new ring, for good (T1, A1). The card may look at it as soon as the QP exists.
    pub fn initialise(family: Family, (pages, extent): (&Arc<Pages>, Extent), entries: u32) {
        let Extent { offset, slots, stride } = extent;
        let ring = Ring::<UNIT>::new(pages, offset, slots, stride);
        for slot in (0..slots).filter(|_| family != Family::ConnectX) {
            let wqe = ring.slot(slot);
            wqe.store_u64(0, receive::prelink(family, (slot + 1) % slots * stride, entries));
            match family {
                Family::Tavor => wqe.store_u64(8, receive::TAVOR_FLAGS),
                _ => clear_list(wqe),
            }
        }
    }

    /// An empty queue, in a ring that was [initialised](Self::initialise) for as many `entries`.
    pub fn new(
        family: Family,
        (pages, Extent { offset, slots, stride }): (&Arc<Pages>, Extent),
        entries: u32,
        ledger: Ledger,
        bell: Bell,
    ) -> Self {
        let ring = Ring::new(pages, offset, slots, stride);
        Self { producer: Producer::new(ring, ledger, slots), entries, bell, family }
    }

    /// Empties the queue of a QP that has gone to RESET (C14).
    pub fn reset(&mut self) {
        self.producer.reset();
        self.bell.record.announce(0);
    }

    /// How many receives have been posted and not yet completed.
    pub fn outstanding(&self) -> u32 {
        self.producer.outstanding()
    }

    /// The slot of the receive that was posted `age` receives before the latest.
    pub fn posted(&self, age: u32) -> Option<(u32, Span<'_>)> {
        self.producer.filled(age)
    }
}

impl Receives for ReceiveQueue {
    #[inline(always)]
    fn family(&self) -> Family {
        self.family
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
        // SAFETY: the slot does not leave this method.
        let Some(slot) = (unsafe { self.producer.vacancy() }) else {
            return Err(Refusal::Full { capacity: self.producer.capacity() });
        };
        // T2: Tavor's list ends by its size.
        let sized = family == Family::Tavor;
        let previous = self.producer.ring().slot(slot.index().wrapping_sub(1));
        let units = 1 + list.write(slot.span(), list_offset(family), self.entries, !sized)?;
        if sized {
            slot.span().store_u32(receive::SIZE_OFFSET, receive::successor(0));
            barrier::stores_before_stores();
            previous.store_u32(receive::SIZE_OFFSET, receive::successor(units));
        }
        self.producer.fill(&slot, id);
        run.add(family, &self.bell, slot.counter().wrapping_add(1), slot.offset(), units);
        Ok(())
    }

    #[inline(always)]
    fn ring(&mut self, family: Family, run: ReceiveRun) {
        run.ring(family, &self.bell);
    }
}
