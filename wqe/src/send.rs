//! The first unit of a send WQE.
//!
//! | bytes | ConnectX                              | Tavor and Arbel                          |
//! |-------|---------------------------------------|------------------------------------------|
//! | 0-3   | owner bit, BlueFlame index, opcode    | the *next* WQE's offset and opcode       |
//! | 4-7   | BlueFlame QP number, fence, size      | the *next* WQE's DBD bit, fence and size |
//! | 8-11  | flags, and the remote SRQ number      | flags                                    |
//! | 12-15 | immediate data                        | immediate data                           |

use crate::signal::Named;
use crate::{Family, Transport, middle_half, pair};

/// The largest WQE, in units (C8).
pub const MAX_UNITS: u32 = 63;
/// Beside the size: wait for earlier reads and atomics.
pub const FENCE: u32 = 1 << 6;
/// Beside the size in a link: the next WQE counts as a doorbell (T2, T5).
pub const DBD: u32 = 1 << 7;
/// ConnectX: the owner bit, in a WQE's first byte (X1).
pub const OWNER: u8 = 0x80;
/// Marks a chunk as not yet written (X4).
pub const STAMP: u32 = u32::MAX;
/// The most entries that a ConnectX RDMA read takes (X29).
pub const MAX_READ_ENTRIES: usize = 30;

/// Flag: wake a receiver that waits for solicited events; on raw frames, add no ICRC (X27).
pub const SOLICIT: u32 = 1 << 1;
/// Flag: fill in the IP and the TCP or UDP checksum (ConnectX).
pub const CHECKSUMS: u32 = 3 << 4;
/// Flag: start only when all earlier requests are done (X28).
pub const STRONG_ORDER: u32 = 1 << 7;

/// What a send WQE does, by the card's own numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[expect(missing_docs, reason = "the names are those of the InfiniBand specification")]
pub enum Opcode {
    SendWithInvalidate = 0x01,
    Write = 0x08,
    WriteWithImmediate = 0x09,
    Send = 0x0a,
    SendWithImmediate = 0x0b,
    Read = 0x10,
    CompareSwap = 0x11,
    FetchAdd = 0x12,
    Bind = 0x18,
    LocalInvalidate = 0x1b,
}

impl Opcode {
    /// Whether a queue pair of this transport, on this family, can carry the operation.
    #[inline(always)]
    pub const fn suits(self, family: Family, transport: Transport) -> bool {
        let reliable = matches!(transport, Transport::Rc | Transport::Xrc);
        let connected = reliable || matches!(transport, Transport::Uc);
        let windows = matches!(family, Family::ConnectX);
        match self {
            Self::Send => true,
            Self::SendWithImmediate => !matches!(transport, Transport::Raw),
            Self::Write | Self::WriteWithImmediate => connected,
            Self::Read | Self::CompareSwap | Self::FetchAdd => reliable,
            Self::SendWithInvalidate | Self::Bind | Self::LocalInvalidate => connected && windows,
        }
    }

    /// Whether the request's own memory is what travels, so that it may be inline.
    #[inline(always)]
    pub const fn carries_payload(self) -> bool {
        (self as u8) < Self::Read as u8
    }
}

/// The flags that every send WQE of a queue has.
#[inline(always)]
const fn standing_flags(family: Family, transport: Transport) -> u32 {
    match (family, transport) {
        (Family::ConnectX, Transport::Raw) => SOLICIT,
        (Family::ConnectX, _) => 0,
        _ => 1,
    }
}

/// The flags of a send WQE, but for checksums and ordering.
#[inline(always)]
pub const fn flags(family: Family, transport: Transport, signalled: bool, solicited: bool) -> u32 {
    standing_flags(family, transport)
        | (signalled as u32 * completion_flag(family))
        | (solicited as u32 * SOLICIT)
}

/// The flag that asks for a completion.
#[inline(always)]
pub const fn completion_flag(family: Family) -> u32 {
    if matches!(family, Family::ConnectX) { 3 << 2 } else { 1 << 3 }
}

/// The flag bits that name the remote SRQ of an XRC request (X22).
#[inline(always)]
pub const fn remote_srq(number: u32) -> u32 {
    number << 8
}

/// A WQE's opcode, fence and size, placed as in the word that hands it over. That word and the doorbells
/// are this ORed with other parts, so that it stays one constant in the compiled code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape(pub u64);

impl Shape {
    /// One that has no size yet.
    #[inline(always)]
    pub const fn new(opcode: Opcode) -> Self {
        Self(pair(opcode as u32, 0))
    }

    /// Adds the [`FENCE`], if that is wanted.
    #[inline(always)]
    pub const fn fenced(self, wanted: bool) -> Self {
        Self(self.0 | pair(0, wanted as u32 * FENCE))
    }

    /// Gives it its size, which is at most [`MAX_UNITS`].
    #[inline(always)]
    pub const fn sized(self, units: u32) -> Self {
        Self(self.0 | pair(0, units))
    }

    /// The shape in a word that hands a WQE over.
    #[inline(always)]
    pub const fn within(word: u64) -> Self {
        Self(word & pair(0x1f, FENCE | MAX_UNITS))
    }

    /// The size.
    #[inline(always)]
    pub const fn units(self) -> u32 {
        u64::from_be(self.0) as u32 & MAX_UNITS
    }
}

/// ConnectX: the word that hands a WQE to the card. `parity` is [`OWNER`] on an odd lap, else 0 (X1).
#[inline(always)]
pub const fn ownership(parity: u8, Shape(shape): Shape) -> u64 {
    shape | u64::from_ne_bytes([parity, 0, 0, 0, 0, 0, 0, 0])
}

/// ConnectX: the first word of a WQE that the card must not take on the first lap (X2).
pub const NOT_POSTED: u64 = pair(1 << 31, 0);

/// ConnectX: what BlueFlame adds to the [`ownership`] word (X10).
#[inline(always)]
pub const fn blueflame_identity(counter: u32, Named(qp): Named) -> u64 {
    middle_half(counter) | qp
}

/// Tavor and Arbel: the link to the WQE at `offset`, which lives in its predecessor (T6).
#[inline(always)]
pub const fn link(offset: u32, Shape(shape): Shape) -> u64 {
    pair(offset, 0) | shape
}

/// What a [`link`] has if its WQE counts as a doorbell (T5).
pub const AS_DOORBELL: u64 = pair(0, DBD);

/// Tavor: what a link says about the rest of the chain, when an error ends it (T10).
#[derive(Clone, Copy, Debug)]
pub struct Link {
    /// The next WQE's offset and size, as a CQE names them; `None` at the end of the chain.
    pub next: Option<u32>,
    /// The next WQE counts as a doorbell.
    pub doorbell: bool,
}

impl Link {
    /// Reads the first word of a send or receive WQE.
    #[inline(always)]
    pub const fn decode(word: u64) -> Self {
        let word = u64::from_be(word);
        let (offset, size) = ((word >> 32) as u32 & !MAX_UNITS, word as u32 & MAX_UNITS);
        let next = if size == 0 { None } else { Some(offset | size) };
        Self { next, doorbell: word as u32 & DBD != 0 }
    }
}
