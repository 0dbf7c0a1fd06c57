//! Doorbells and doorbell records: the words that tell the card to look at a ring.

use crate::send::{FENCE, Shape};
use crate::{Family, middle_half, pair};

/// Tavor and Arbel: the UAR offset of the send doorbell.
pub const SEND_REGISTER: usize = 0x10;
/// ConnectX: the UAR offset of the send doorbell, which has 32 bits (X1).
pub const CONNECTX_SEND_REGISTER: usize = 0x14;
/// Tavor: the UAR offset of the receive doorbell.
pub const RECEIVE_REGISTER: usize = 0x18;
/// The UAR offset of the CQ doorbell.
pub const CQ_REGISTER: usize = 0x20;
/// Arbel: the most WQEs that one send doorbell covers (A3).
pub const MAX_PER_SEND_DOORBELL: u32 = 255;

/// A queue's number, placed as in its doorbells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Named(pub(crate) u64);

impl Named {
    /// A work queue's, which has 24 bits.
    pub const fn new(number: u32) -> Self {
        Self(pair(0, number << 8))
    }

    /// Tavor: a CQ's, with the command that consumes entries (T12).
    pub const fn for_consuming(cq_number: u32) -> Self {
        Self(pair(1 << 24 | cq_number, 0))
    }
}

/// ConnectX: look at this send queue (X1).
#[inline(always)]
pub const fn connectx_send(Named(qp): Named) -> u32 {
    let [_, _, _, _, second @ ..] = qp.to_ne_bytes();
    u32::from_ne_bytes(second)
}

/// The doorbell repeats the first WQE's opcode, size and fence, the last at bit 5 (T7).
#[inline(always)]
const fn mthca_send(Shape(first): Shape, Named(qp): Named) -> u64 {
    let fence = if first & pair(0, FENCE) != 0 { pair(FENCE >> 1, 0) } else { 0 };
    first & !pair(0, FENCE) | fence | qp
}

/// Tavor: a chain of sends starts where this [link](crate::send::link) leads (T5).
#[inline(always)]
pub const fn tavor_send(link: u64, first: Shape, qp: Named) -> u64 {
    link & pair(u32::MAX, 0) | mthca_send(first, qp)
}

/// Arbel: `count` sends follow the first `before` (A3).
#[inline(always)]
pub const fn arbel_send(before: u32, count: u32, first: Shape, qp: Named) -> u64 {
    middle_half(before) | pair(count << 24, 0) | mthca_send(first, qp)
}

/// Tavor: `count` receives start at `offset`; 256 is written as 0 (T3). An SRQ gives no size.
#[inline(always)]
pub const fn tavor_receive(offset: u32, units: u32, Named(queue): Named, count: u32) -> u64 {
    pair(offset, 0) | pair(units, count & 0xff) | queue
}

/// The record of a work queue to which `posted` WQEs have gone in all (A2, A4).
#[inline(always)]
pub const fn queue_record(posted: u32) -> u32 {
    (posted & 0xffff).to_be()
}

/// The record of a CQ from which `consumed` entries have been taken in all (X18).
#[inline(always)]
pub const fn consumer_record(family: Family, consumed: u32) -> u32 {
    if matches!(family, Family::ConnectX) { consumed & 0xff_ffff } else { consumed }.to_be()
}

/// Tavor: `count` more entries of a CQ are consumed (T12).
#[inline(always)]
pub const fn tavor_consumed(Named(cq): Named, count: u32) -> u64 {
    cq | pair(0, count.wrapping_sub(1))
}

/// Arbel: what a doorbell record is for (A5).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordKind {
    /// A CQ's consumer index.
    Consumer = 1,
    /// A CQ's request for an event.
    Arm = 2,
    /// A send queue's counter.
    Send = 3,
    /// A receive queue's counter.
    Receive = 4,
    /// An SRQ's counter.
    Shared = 5,
}

impl RecordKind {
    /// Whether such records fill the table from its front (A6).
    pub const fn at_front(self) -> bool {
        matches!(self, Self::Arm | Self::Send)
    }

    /// The record's second word, in memory order.
    pub const fn identity(self, queue_number: u32) -> u32 {
        (queue_number << 8 | (self as u32) << 5).to_be()
    }
}

/// A request for a CQ's next event (C17).
#[derive(Clone, Copy, Debug)]
pub struct Arm {
    /// The CQ.
    pub cq_number: u32,
    /// The index in its consumer record.
    pub consumed: u32,
    /// One more than the number of events read.
    pub sequence: u32,
    /// Only solicited and failed completions count.
    pub solicited_only: bool,
}

impl Arm {
    const fn command(&self) -> u32 {
        if self.solicited_only { 1 } else { 2 }
    }

    const fn request(&self) -> u32 {
        (self.sequence & 3) << 28 | self.command() << 24
    }

    /// ConnectX: the second word of the CQ's record.
    pub const fn connectx_record(&self) -> u32 {
        (self.request() | self.consumed).to_be()
    }

    /// Arbel: the whole arm record (A7).
    pub const fn arbel_record(&self) -> u64 {
        let identity = u32::from_be(RecordKind::Arm.identity(self.cq_number));
        pair(self.consumed, identity | (self.sequence & 3) << 3 | self.command())
    }

    /// The doorbell.
    pub const fn doorbell(&self, family: Family) -> u64 {
        match family {
            Family::Tavor => pair((2 + self.solicited_only as u32) << 24 | self.cq_number, !0),
            _ => pair(self.request() | self.cq_number, self.consumed),
        }
    }
}
