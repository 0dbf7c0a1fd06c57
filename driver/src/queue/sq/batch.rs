//! Sends that share one doorbell. A lone send is a batch of one.
//!
//! No WQE may change once it is valid, so the latest is withheld until the next is pushed or the batch
//! is committed: until then it can still be amended, signalled, or marked for BlueFlame. An abortable
//! batch also holds back each store that would let the card reach a WQE, and does them on commit.

use std::hint::{assert_unchecked, cold_path};
use std::marker::PhantomData;

use gilboa_doorbell::{DmaSlice, Ring, barrier};
use gilboa_wqe::send::{ControlFlags, OpcodeSize};
use gilboa_wqe::{CHUNK, Family};

use super::builder::Wqe;
use super::connectx::InlinePieces;
use super::{Flags, Operation, SendQueue, WqeBuilder, arbel, connectx, tavor};
use crate::family::{QpType, Select};
use crate::queue::PostError;
use crate::queue::head::FreeSlot;

/// How far ahead in the ring a post prefetches: a few slots of the usual sizes.
const PREFETCH_AHEAD: usize = 512;

/// The WQEs that no doorbell has covered yet.
#[derive(Clone, Copy, Debug)]
pub struct Unrung {
    count: usize,
    /// The first one's link, which a doorbell of Tavor or Arbel repeats.
    first: OpcodeSize,
    /// Always lies in a slot of the ring, and means something unless `count` is 0.
    latest: Wqe,
}

// SAFETY: it only names a slot; reaching that takes its queue.
unsafe impl Send for Unrung {}

impl Unrung {
    #[inline(always)]
    pub(super) fn new(ring: &Ring<CHUNK>) -> Self {
        Self {
            count: 0,
            first: OpcodeSize(0),
            latest: Wqe { start: ring.slot(0).start(), word: OpcodeSize(0) },
        }
    }
}

/// What an abortable batch has held back, because it would make a WQE or a chunk valid.
#[derive(Debug, Default)]
pub(super) struct Deferred {
    /// Words of the ring, and their values in memory order.
    pub(super) words: Vec<(*mut u8, u64)>,
    /// ConnectX: inline data of more than one chunk, which lacks its byte counts.
    pub(super) inline: Vec<InlinePieces>,
}

/// Adds to one of those, in which [`SendQueue::allow_aborts`] has made room for a full queue.
#[inline(always)]
pub(super) fn defer<T>(list: &mut Vec<T>, item: T) {
    if list.len() == list.capacity() {
        return cold_path();
    }
    list.push(item);
}

/// Sends on a queue of the family `F` and the transport `T`.
#[derive(Debug)]
#[must_use = "the card is not told of a batch until it is committed"]
pub struct DoorbellBatch<'q, F, T, const ABORTABLE: bool = false> {
    pub(super) queue: &'q mut SendQueue,
    /// Unused if `ABORTABLE`: the queue then has it.
    unrung: Unrung,
    types: PhantomData<(F, T)>,
}

impl SendQueue {
    /// Starts a batch whose requests the card may take before it is committed.
    #[inline(always)]
    pub fn batch<F: Select, T: QpType>(&mut self) -> DoorbellBatch<'_, F, T> {
        DoorbellBatch { unrung: Unrung::new(self.head.ring()), queue: self, types: PhantomData }
    }

    /// Goes on with a [suspended](DoorbellBatch::suspend) batch.
    ///
    /// # Safety
    /// `unrung` came of this queue.
    #[inline(always)]
    pub unsafe fn resume<F: Select, T: QpType>(
        &mut self,
        unrung: Unrung,
    ) -> DoorbellBatch<'_, F, T> {
        DoorbellBatch { unrung, queue: self, types: PhantomData }
    }

    /// Starts or goes on with the queue's abortable batch. The queue must have been
    /// [created](crate::QpSpec) for that, or the card will find some of its WQEs unfinished.
    #[inline(always)]
    pub fn abortable_batch<F: Select, T: QpType>(&mut self) -> DoorbellBatch<'_, F, T, true> {
        DoorbellBatch { unrung: Unrung::new(self.head.ring()), queue: self, types: PhantomData }
    }

    /// Takes back the abortable batch, of which the card has seen nothing.
    pub fn abort(&mut self) {
        self.head.rewind(std::mem::take(&mut self.abortable.count) as u32);
        self.deferred.words.clear();
        self.deferred.inline.clear();
    }
}

impl<F, T> DoorbellBatch<'_, F, T> {
    /// Ends the borrow of the queue, which takes nothing else until the batch is [resumed](SendQueue::resume).
    #[inline(always)]
    pub fn suspend(self) -> Unrung {
        self.unrung
    }
}

impl<'q, F: Select, T: QpType, const ABORTABLE: bool> DoorbellBatch<'q, F, T, ABORTABLE> {
    /// Whether [`Self::push`] will make no call.
    #[inline(always)]
    pub fn has_known_room(&self) -> bool {
        self.queue.has_known_room()
    }

    /// How many requests wait for its doorbell.
    #[inline(always)]
    pub fn count(&self) -> u32 {
        self.unrung_count() as u32
    }

    #[inline(always)]
    fn unrung_count(&self) -> usize {
        if ABORTABLE { self.queue.abortable.count } else { self.unrung.count }
    }

    /// Whether it has no request.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    /// Whether it has one request, and holds back no inline data.
    #[inline(always)]
    pub fn is_single(&self) -> bool {
        self.unrung_count() == 1
            && (self.family() != Family::ConnectX || self.queue.deferred.inline.is_empty())
    }

    #[inline(always)]
    pub(super) fn family(&self) -> Family {
        F::or(self.queue.family)
    }

    #[inline(always)]
    fn unrung(&mut self) -> &mut Unrung {
        if ABORTABLE { &mut self.queue.abortable } else { &mut self.unrung }
    }

    /// Whether the queue takes another request.
    #[inline(always)]
    pub fn has_room(&mut self) -> bool {
        self.free_slot().is_some()
    }

    #[inline(always)]
    fn free_slot(&mut self) -> Option<FreeSlot> {
        if let Some(slot) = self.queue.head.free_slot() {
            return Some(slot);
        }
        cold_path();
        self.queue.look_ahead();
        self.queue.head.free_slot()
    }

    /// Adds a request. `build` gives it its destination and its data, and returns the id that its
    /// completion will carry. Stamps go with the data, so `build` must not fail after that.
    #[inline(always)]
    pub fn push(
        &mut self,
        operation: Operation,
        flags: Flags,
        build: impl FnOnce(&mut WqeBuilder<'_, 'q, F, T, ABORTABLE>) -> Result<u64, PostError>,
    ) -> Result<(), PostError> {
        let Some(slot) = self.free_slot() else { return Err(self.queue.why_full()) };
        let (queue, mut word) = (&*self.queue, OpcodeSize(0));
        match self.family() {
            Family::ConnectX => word.set_owner(queue.head.is_odd_lap()),
            _ => {
                let offset = queue.offset + slot.index() * queue.head.ring().stride();
                // SAFETY: `SendQueue::new` has checked both the ring's offset and its stride.
                unsafe { assert_unchecked(offset.is_multiple_of(CHUNK as u32)) };
                word = OpcodeSize::at(offset);
            }
        }
        // SAFETY: the slot is of this queue's head.
        let start = unsafe { queue.head.bytes(slot) }.start();
        // Stores leave in order, so one that misses the cache holds up the doorbell and all after it.
        barrier::prefetch(start.wrapping_add(PREFETCH_AHEAD));
        let mut builder = WqeBuilder { wqe: Wqe { start, word }, batch: self };
        builder.describe(operation, flags)?;
        let (id, wqe) = (build(&mut builder)?, builder.wqe);
        // SAFETY: as above.
        unsafe { self.queue.head.fill(slot, id) };
        self.succeed_latest(wqe);
        Ok(())
    }

    /// Goes on building the latest request.
    #[inline(always)]
    pub fn amend(
        &mut self,
        build: impl FnOnce(&mut WqeBuilder<'_, 'q, F, T, ABORTABLE>) -> Result<(), PostError>,
    ) -> Result<(), PostError> {
        if self.is_empty() {
            cold_path();
            return Err(PostError::OutOfTurn);
        }
        let mut builder = WqeBuilder { wqe: self.unrung().latest, batch: self };
        build(&mut builder)?;
        let word = builder.wqe.word;
        self.unrung().latest.word = word;
        Ok(())
    }

    /// Asks for a completion of the latest request, if there is one.
    #[inline(always)]
    pub fn signal_latest(&mut self) {
        if !self.is_empty() {
            let signal = ControlFlags::signal(self.family());
            let mut builder = WqeBuilder { wqe: self.unrung().latest, batch: self };
            builder.change_flags(|flags| flags.0 |= signal.0);
        }
    }

    /// Makes `wqe` the latest, and hands over the one before.
    #[inline(always)]
    fn succeed_latest(&mut self, wqe: Wqe) {
        let count = self.unrung().count;
        if ABORTABLE && count != 0 {
            // Each request has calls of its own here, and most batches have just one.
            cold_path();
            self.pass_on_latest(count);
        } else if !ABORTABLE {
            self.pass_on_latest(count);
        }
        let unrung = self.unrung();
        (unrung.count, unrung.latest) = (count + 1, wqe);
    }

    /// Hands over the latest of `count`, if any, as far as the batch allows.
    #[inline(always)]
    fn pass_on_latest(&mut self, count: usize) {
        let (latest, is_connectx) = (self.unrung().latest, self.family() == Family::ConnectX);
        if count != 0 && is_connectx && ABORTABLE {
            connectx::withhold(self.queue, &latest);
        } else if count > 1 || count == 1 && is_connectx {
            // Tavor and Arbel reach it only by the first one's link.
            self.hand_over(&latest, false, false);
        } else if count == 1 {
            self.unrung().first = latest.word;
            self.hand_over(&latest, true, ABORTABLE);
        }
    }

    /// Hands all to the card and rings. The batch is then empty, and can be used again.
    #[inline(always)]
    pub fn commit(&mut self) {
        let Unrung { count, first, latest } = *self.unrung();
        self.unrung().count = 0;
        // Most batches have one request, for which the same steps come out much shorter.
        match count {
            0 => cold_path(),
            1 => self.hand_over_and_ring(latest.word, &latest, 1),
            _ => self.hand_over_and_ring(first, &latest, count as u32),
        }
    }

    #[inline(always)]
    fn hand_over_and_ring(&mut self, first: OpcodeSize, latest: &Wqe, count: u32) {
        let family = self.family();
        if ABORTABLE && (count > 1 || family == Family::ConnectX) {
            self.store_deferred();
        }
        let before = self.queue.count().wrapping_sub(count);
        if ABORTABLE && family == Family::ConnectX {
            connectx::release(self.queue, before, count - 1);
        }
        match family {
            Family::Tavor => {
                self.hand_over(latest, count == 1, false);
                tavor::ring(self.queue, first);
            }
            Family::Arbel => {
                self.hand_over(latest, count == 1, false);
                arbel::ring(self.queue, first, before, count);
            }
            Family::ConnectX => connectx::hand_over_and_ring(self.queue, latest, before, count),
        }
    }

    #[inline(always)]
    fn store_deferred(&mut self) {
        let is_connectx = self.family() == Family::ConnectX;
        let SendQueue { deferred: Deferred { words, inline }, headroom, .. } = self.queue;
        if is_connectx && !inline.is_empty() {
            // SAFETY: they are of this queue's ring.
            inline.iter().for_each(|pieces| unsafe { pieces.write_counts() });
            inline.clear();
            headroom.note_long_wqe();
        }
        if !words.is_empty() {
            cold_path();
            for &(place, word) in &*words {
                // SAFETY: `make_valid` was given this word of the ring.
                unsafe { DmaSlice::new(place, 8) }.hand_over(0, word);
            }
            words.clear();
            if is_connectx {
                headroom.note_long_wqe();
            }
        }
    }

    #[inline(always)]
    fn hand_over(&mut self, wqe: &Wqe, is_first: bool, is_deferred: bool) {
        let (place, word) = match self.family() {
            Family::Tavor => tavor::link(self.queue, wqe, is_first),
            Family::Arbel => arbel::link(self.queue, wqe),
            Family::ConnectX => connectx::ownership(wqe),
        };
        // SAFETY: each family names the first word of a slot.
        unsafe { self.make_valid(place, word.0.to_be(), is_deferred) }
    }

    /// Stores a word that makes a WQE or a chunk valid, after all that was written before (C1).
    ///
    /// # Safety
    /// `place` is an aligned word of the queue's ring.
    #[inline(always)]
    pub(super) unsafe fn make_valid(&mut self, place: *mut u8, word: u64, is_deferred: bool) {
        if is_deferred {
            cold_path();
            return defer(&mut self.queue.deferred.words, (place, word));
        }
        // SAFETY: the word lies in the ring, which this thread has to itself.
        unsafe { DmaSlice::new(place, 8) }.hand_over(0, word);
    }
}
