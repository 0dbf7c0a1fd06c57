//! How large rings are, and where they lie. The kernel repeats these sums and must get the same.

use crate::address::DATAGRAM_UNITS;
use crate::segment::INLINE_HEADER;
use crate::send::MAX_UNITS;
use crate::{CHUNK, Family, Transport, UNIT};

const UNIT_BYTES: u32 = UNIT as u32;
const CHUNK_BYTES: u32 = CHUNK as u32;
const HEADER_BYTES: u32 = INLINE_HEADER as u32;

/// The most requests that a work queue may be asked to hold (C20).
pub const MAX_REQUESTS: u32 = 1 << 16;
/// The most entries that a request may be asked to hold (C20).
pub const MAX_ENTRIES: u32 = 64;
/// The most inline bytes that a request may be asked to hold (C20).
pub const MAX_INLINE: u32 = 1024;

/// The most entries that a CQ may be asked to hold (C20).
pub const fn max_completions(family: Family) -> u32 {
    if matches!(family, Family::ConnectX) { 0x3f_ffff } else { 1 << 17 }
}

/// The slots of a CQ that holds `entries` (C16).
pub const fn completion_slots(entries: u32) -> u32 {
    (entries + 1).next_power_of_two()
}

/// What a queue pair is asked to hold, or does hold. It has the layout of `ibv_qp_cap`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Capacity {
    /// Outstanding sends.
    pub sends: u32,
    /// Outstanding receives.
    pub receives: u32,
    /// Gather entries of one send.
    pub send_entries: u32,
    /// Scatter entries of one receive.
    pub receive_entries: u32,
    /// Inline bytes of one send.
    pub inline: u32,
}

/// A ring within its buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// Bytes before the first slot.
    pub offset: u32,
    /// The number of slots.
    pub slots: u32,
    /// Bytes from one slot to the next: a power of two.
    pub stride: u32,
}

impl Extent {
    /// The offset of the first byte after the ring.
    pub const fn end(&self) -> u32 {
        self.offset + self.slots * self.stride
    }

    /// An SRQ's ring, with its spare WQE (C9). Only Tavor's depth is not rounded (T15).
    pub fn shared(family: Family, requests: u32, entries: u32) -> Self {
        let least = if family == Family::ConnectX { 32 } else { CHUNK_BYTES };
        let stride = stride_for(1 + entries, least);
        Self { offset: 0, slots: depth(family, requests + 1), stride }
    }
}

/// The two rings of a queue pair, which share a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpLayout {
    /// The send queue.
    pub send: Extent,
    /// The receive queue; it may have no slots.
    pub receive: Extent,
}

impl QpLayout {
    /// The layout for `wanted`, which is within the limits above. `extra` bytes are added to each
    /// ConnectX send WQE. A ConnectX QP with no receive queue asks for no receive entries (X13).
    pub fn new(family: Family, transport: Transport, wanted: &Capacity, extra: u32) -> Self {
        let before = units_before_data(family, transport);
        let inline = inline_units(family, before, wanted.inline);
        // The 64 bytes of the smallest stride also hold an atomic or a bind.
        let units = before + inline.max(wanted.send_entries) + extra.div_ceil(UNIT_BYTES);
        let stride = stride_for(units, CHUNK_BYTES);
        let slots = depth(family, wanted.sends + headroom(family, stride));
        Self::around(
            family,
            Extent { offset: 0, slots, stride },
            wanted.receives,
            wanted.receive_entries,
        )
    }

    /// The layout of a ConnectX work queue, for which the kernel assumes one send WQE.
    pub fn receive_only(receives: u32, entries: u32) -> Self {
        let send = Extent { offset: 0, slots: 1, stride: CHUNK_BYTES };
        Self::around(Family::ConnectX, send, receives, entries)
    }

    fn around(family: Family, mut send: Extent, receives: u32, entries: u32) -> Self {
        let stride = match family {
            Family::ConnectX => stride_for(entries, UNIT_BYTES),
            _ => stride_for(1 + entries, CHUNK_BYTES),
        };
        let mut receive = Extent { offset: 0, slots: depth(family, receives), stride };
        // X14
        if family == Family::ConnectX && receive.stride <= send.stride {
            receive.offset = send.end();
        } else {
            send.offset = receive.end().next_multiple_of(send.stride);
        }
        Self { send, receive }
    }

    /// The buffer's size.
    pub fn bytes(&self) -> usize {
        self.send.end().max(self.receive.end()) as usize
    }

    /// The most that these rings hold. Asking for it gives the same layout again (C21), and no
    /// request within it overflows the size field (C8, D6).
    pub fn capacity(&self, family: Family, transport: Transport) -> Capacity {
        let units = |extent: &Extent| (extent.stride / UNIT_BYTES).min(MAX_UNITS);
        let before = units_before_data(family, transport);
        let send_entries = units(&self.send) - before;
        let headers = match family {
            Family::ConnectX => (units(&self.send) * UNIT_BYTES).div_ceil(CHUNK_BYTES) - before / 4,
            _ => 1,
        };
        Capacity {
            sends: self.send.slots - headroom(family, self.send.stride),
            receives: self.receive.slots,
            send_entries,
            receive_entries: match family {
                Family::ConnectX => self.receive.stride / UNIT_BYTES,
                _ => units(&self.receive) - 1,
            },
            inline: send_entries * UNIT_BYTES - headers * HEADER_BYTES,
        }
    }
}

/// The WQEs past the producer that must stay invalid, since the card prefetches them (X3).
pub const fn headroom(family: Family, stride: u32) -> u32 {
    if matches!(family, Family::ConnectX) { 2048 / stride + 1 } else { 0 }
}

/// The units before the data of a transport's largest request that can have any.
fn units_before_data(family: Family, transport: Transport) -> u32 {
    match transport {
        Transport::Ud => 1 + DATAGRAM_UNITS,
        Transport::Raw if family == Family::ConnectX => 1,
        _ => 2,
    }
}

/// The units that `bytes` of inline data take. ConnectX starts a new piece in each chunk (X6).
fn inline_units(family: Family, units_before: u32, bytes: u32) -> u32 {
    let headers = match family {
        Family::ConnectX => {
            (bytes + units_before * UNIT_BYTES % CHUNK_BYTES).div_ceil(CHUNK_BYTES - HEADER_BYTES)
        }
        _ => 1,
    };
    (bytes + headers * HEADER_BYTES).div_ceil(UNIT_BYTES)
}

fn stride_for(units: u32, least: u32) -> u32 {
    (units * UNIT_BYTES).next_power_of_two().max(least)
}

fn depth(family: Family, requests: u32) -> u32 {
    if family == Family::Tavor || requests == 0 { requests } else { requests.next_power_of_two() }
}
