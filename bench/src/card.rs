//! What a passive card leaves to the benchmark: reading WQEs and writing CQEs, outside the clock.
//!
//! It shares no code with the provider, so that it can vouch for each contender's work.

use std::collections::HashMap;
use std::{ptr, slice};

use anyhow::{Context, Result, ensure};
use gilboa::Family;
use gilboa_sim_wire::control::Ring;

use crate::interface::{BATCH, MESSAGE, PAYLOAD, QKEY, REMOTE_ADDRESS, REMOTE_KEY};
use crate::ring::{self, Entry};

pub(crate) const WRITE: u32 = 0x08;
pub(crate) const WRITE_IMMEDIATE: u32 = 0x09;
pub(crate) const SEND: u32 = 0x0a;
pub(crate) const SIGNALLED: u32 = 0x08;
pub(crate) const INLINE: u32 = 1 << 31;
pub(crate) const OWNER: u8 = 0x80;
pub(crate) const CQE_SIZE: usize = 32;

/// A kind of request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    Send,
    Inline,
    List,
    Datagram,
    Receive,
    SharedReceive,
}

/// A ring, how many of its entries have been used, and the slot of the next.
struct Cursor {
    ring: Ring,
    counter: u32,
    slot: u32,
}

impl Cursor {
    fn bytes(&self, slot: u32) -> &[u8] {
        let start = ptr::with_exposed_provenance(Entry::at(&self.ring, slot).0);
        assert!(slot < self.ring.entries, "slot {slot} is outside {:?}", self.ring);
        // SAFETY: by the promise of `Card::new`, the ring is there and at rest.
        unsafe { slice::from_raw_parts(start, self.ring.stride as usize) }
    }

    /// How a CQE names the next WQE.
    fn position(&self, family: Family) -> u32 {
        match family {
            Family::ConnectX if self.ring.kind == Ring::SHARED_RECEIVE => self.slot << 16,
            Family::ConnectX => self.counter << 16,
            _ => self.ring.offset + self.slot * self.ring.stride,
        }
    }

    fn is_odd_lap(&self) -> bool {
        self.counter & self.ring.entries != 0
    }

    fn advance(&mut self) {
        self.counter = self.counter.wrapping_add(1);
        self.slot = if self.slot + 1 == self.ring.entries { 0 } else { self.slot + 1 };
    }
}

/// One CQ, with its send rings and one ring to receive from.
pub(crate) struct Card {
    family: Family,
    completions: Cursor,
    sends: HashMap<u32, Cursor>,
    receives: Cursor,
    /// The number of the QP, where there is only one.
    pub(crate) qp: u32,
    unreported: Vec<[u8; CQE_SIZE]>,
}

impl Card {
    /// # Safety
    /// The queues of `rings` are live whenever the card is used, and are not used at the same time.
    pub(crate) unsafe fn new(family: Family, rings: &[Ring]) -> Result<Self> {
        // SAFETY: the caller's promise.
        rings.iter().for_each(|ring| unsafe { ring::pin(ring) });
        let cursor = |ring| Cursor { ring, counter: 0, slot: 0 };
        let sends = rings.iter().filter(|ring| ring.kind == Ring::SEND);
        let shared = ring::of_kind(rings, Ring::SHARED_RECEIVE);
        Ok(Self {
            family,
            completions: cursor(ring::of_kind(rings, Ring::COMPLETION)?),
            sends: sends.map(|ring| (ring.number, cursor(*ring))).collect(),
            receives: cursor(shared.or_else(|_| ring::of_kind(rings, Ring::RECEIVE))?),
            qp: ring::of_kind(rings, Ring::SEND)?.number,
            unreported: Vec::new(),
        })
    }

    /// Checks that the next WQE of `qp` is `work`, and returns its buffer's address, if it has one.
    pub(crate) fn execute(&mut self, qp: u32, work: Work) -> Result<Option<u64>> {
        match work {
            Work::Receive | Work::SharedReceive => self.receive(qp).map(Some),
            _ => self.send(qp, work),
        }
    }

    fn send(&mut self, qp: u32, work: Work) -> Result<Option<u64>> {
        let (family, queue) = (self.family, self.sends.get_mut(&qp).context("an unknown QP")?);
        let (wqe, counter) = (queue.bytes(queue.slot), queue.counter);
        let (opcode, data) = match work {
            Work::Inline => (WRITE_IMMEDIATE, 32),
            Work::List => (WRITE, 32),
            Work::Datagram => (SEND, 64),
            _ => (SEND, 16),
        };
        let units = data as u32 / 16 + if work == Work::Inline { 3 } else { 1 };
        // T6: on mthca the predecessor announces a WQE. In a full ring, the last post has cleared
        // the link to the first, so that one cannot be checked.
        let previous = queue.slot.checked_sub(1).unwrap_or(queue.ring.entries - 1);
        let header = if family == Family::ConnectX { wqe } else { queue.bytes(previous) };
        let announced = (word(header, 0) & 0x1f, word(header, 4) & 0x3f);
        let is_cleared = family != Family::ConnectX && queue.slot == 0 && announced.1 == 0;
        let is_owned = family != Family::ConnectX || (wqe[0] & OWNER != 0) == queue.is_odd_lap();

        let place = if work == Work::List { counter as usize % BATCH } else { 0 };
        let is_signalled = work != Work::List || place == BATCH - 1;
        let is_addressed = match work {
            Work::Inline | Work::List => {
                let remote = REMOTE_ADDRESS + (place * MESSAGE) as u64;
                (long(wqe, 16), word(wqe, 24)) == (remote, REMOTE_KEY)
            }
            Work::Datagram => (word(wqe, 48), word(wqe, 52)) == (qp, QKEY),
            _ => true,
        };
        let has_payload = match work {
            Work::Inline => word(wqe, 12) == counter && carries_payload(family, &wqe[data..]),
            _ => word(wqe, data) == MESSAGE as u32,
        };
        ensure!(
            is_owned
                && (is_cleared || announced == (opcode, units))
                && (word(wqe, 8) & SIGNALLED != 0) == is_signalled
                && is_addressed
                && has_payload,
            "WQE {counter} of QP {qp:#x} is not the {work:?} that was posted: {wqe:02x?}"
        );

        let address = (work != Work::Inline).then(|| long(wqe, data + 8));
        if is_signalled {
            let mut cqe = cqe(qp, queue.position(family));
            match family {
                Family::ConnectX => cqe[31] = 0x40 | opcode as u8,
                _ => (cqe[28], cqe[29]) = (opcode as u8, 0x80),
            }
            self.unreported.push(cqe);
        }
        queue.advance();
        Ok(address)
    }

    fn receive(&mut self, qp: u32) -> Result<u64> {
        let (family, queue) = (self.family, &mut self.receives);
        let (wqe, is_shared) = (queue.bytes(queue.slot), queue.ring.kind == Ring::SHARED_RECEIVE);
        let data = if family == Family::ConnectX && !is_shared { 0 } else { 16 };
        ensure!(
            word(wqe, data) == MESSAGE as u32,
            "receive {} is not the one that was posted: {wqe:02x?}",
            queue.counter
        );
        let (address, link) = (long(wqe, data + 8), word(wqe, 0));
        let mut cqe = cqe(qp, queue.position(family));
        match family {
            Family::ConnectX => cqe[31] = 0x01,
            _ => cqe[28] = 0x04,
        }
        self.unreported.push(cqe);
        queue.advance();
        if is_shared {
            queue.slot =
                if family == Family::ConnectX { link & 0xffff } else { link / queue.ring.stride };
        }
        Ok(address)
    }

    /// Writes the CQEs of all that has been executed.
    pub(crate) fn report(&mut self) -> Result<()> {
        let queue = &mut self.completions;
        // X17: a wide entry is its second half.
        let start = queue.ring.stride as usize - CQE_SIZE;
        for mut cqe in self.unreported.drain(..) {
            if self.family == Family::ConnectX {
                cqe[31] |= if queue.is_odd_lap() { OWNER } else { 0 };
            } else {
                let is_free = queue.bytes(queue.slot)[31] & OWNER != 0;
                ensure!(is_free, "CQE {} was never handed back (T14)", queue.slot);
            }
            let entry = Entry::at(&queue.ring, queue.slot);
            for (index, bytes) in cqe.as_chunks().0.iter().enumerate() {
                // SAFETY: by the promise of `Card::new`, the ring is there and at rest.
                unsafe { entry.store(start + 8 * index, u64::from_ne_bytes(*bytes)) };
            }
            queue.advance();
        }
        Ok(())
    }
}

fn cqe(qp: u32, position: u32) -> [u8; CQE_SIZE] {
    let mut cqe = [0; CQE_SIZE];
    for (offset, value) in [(0, qp), (20, MESSAGE as u32), (24, position)] {
        cqe[offset..offset + 4].copy_from_slice(&value.to_be_bytes());
    }
    cqe
}

/// X6: ConnectX splits inline data at the end of the WQE's first 64 bytes.
fn carries_payload(family: Family, mut segments: &[u8]) -> bool {
    let first = if family == Family::ConnectX { 28 } else { PAYLOAD.len() };
    PAYLOAD.chunks(first).all(|piece| {
        let (segment, rest) = segments.split_at(4 + piece.len());
        segments = rest;
        word(segment, 0) == INLINE | piece.len() as u32 && segment[4..] == *piece
    })
}

fn word(bytes: &[u8], offset: usize) -> u32 {
    u32::from_be_bytes(*bytes[offset..].first_chunk().expect("a field within the entry"))
}

fn long(bytes: &[u8], offset: usize) -> u64 {
    u64::from(word(bytes, offset)) << 32 | u64::from(word(bytes, offset + 4))
}

#[cfg(test)]
mod tests {
    use super::*;

    const QP: u32 = 0x48;

    /// A card with three zeroed rings of four entries, and their memory.
    fn card(family: Family) -> (Card, Entry, Vec<u64>) {
        let mut memory = vec![0_u64; 3 * 64];
        let start = memory.as_mut_ptr().expose_provenance();
        let rings = [Ring::SEND, Ring::RECEIVE, Ring::COMPLETION].into_iter().zip(0..);
        let rings = rings.map(|(kind, index)| {
            let (address, number) = (start as u64 + 512 * index, QP);
            Ring {
                user_handle: 0,
                address,
                offset: 0,
                kind,
                number,
                entries: 4,
                stride: 128,
                card: 0,
            }
        });
        // SAFETY: the caller keeps the memory.
        (unsafe { Card::new(family, &rings.collect::<Vec<_>>()) }.unwrap(), Entry(start), memory)
    }

    fn execute_send(words: [u32; 8]) -> Result<Option<u64>> {
        let (mut card, wqe, _memory) = card(Family::ConnectX);
        // SAFETY: the first WQE is within the memory.
        unsafe { wqe.store(0, words.map(u32::to_be)) };
        card.execute(QP, Work::Send)
    }

    #[test]
    fn a_request_that_was_never_written_is_noticed() {
        use Work::*;
        for family in [Family::Tavor, Family::Arbel, Family::ConnectX] {
            for work in [Send, Inline, List, Datagram, Receive] {
                let (mut card, _, _memory) = card(family);
                assert!(card.execute(QP, work).is_err(), "{family:?}, {work:?}");
            }
        }
    }

    #[test]
    fn a_send_with_one_wrong_field_is_noticed() {
        let right = [SEND, 2, 0x0c, 0, MESSAGE as u32, 7, 0x12, 0x3400];
        assert_eq!(execute_send(right).unwrap(), Some(0x12_0000_3400));
        for (index, wrong) in [(0, 1 << 31 | SEND), (0, WRITE), (1, 3), (2, 0), (4, 63)] {
            let mut words = right;
            words[index] = wrong;
            assert!(execute_send(words).is_err(), "word {index} as {wrong:#x}");
        }
    }
}
