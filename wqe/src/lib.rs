//! WQE and CQE formats and ring geometry of Tavor, Arbel and ConnectX. No I/O and no memory access:
//! everything here turns numbers into words, or words into numbers.
//!
//! Words are returned in *memory order*: storing one natively gives the big-endian bytes that the
//! card reads. Functions take the [`Family`] as a value and are inlined, so a caller that knows it
//! at compile time pays for no branch. Ids such as X3 name the rules in `docs/rules.md`.

#![no_std]
#![forbid(unsafe_code)]

pub mod address;
pub mod cqe;
pub mod geometry;
pub mod receive;
pub mod segment;
pub mod send;
pub mod signal;

/// The three generations of ring format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    /// InfiniHost, and InfiniHost III in Tavor mode.
    Tavor,
    /// Mem-free InfiniHost III: Arbel and Sinai.
    Arbel,
    /// ConnectX-1, -2 and -3.
    ConnectX,
}

/// What a queue pair carries, as far as its send WQEs differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Reliable connection.
    Rc,
    /// Unreliable connection.
    Uc,
    /// Unreliable datagram.
    Ud,
    /// The sending end of an extended reliable connection.
    Xrc,
    /// Raw Ethernet frames.
    Raw,
}

/// WQE sizes are counted in units of this many bytes (C8).
pub const UNIT: usize = 16;
/// ConnectX prefetches send WQEs in chunks of this many bytes (X4).
pub const CHUNK: usize = 64;

/// Two 32-bit fields as one word in memory order, `first` at the lower address.
#[inline(always)]
pub const fn pair(first: u32, second: u32) -> u64 {
    ((first as u64) << 32 | second as u64).to_be()
}

/// Like [`pair`], for fields that are in memory order already.
#[inline(always)]
pub const fn join(first: u32, second: u32) -> u64 {
    if cfg!(target_endian = "little") {
        (second as u64) << 32 | first as u64
    } else {
        (first as u64) << 32 | second as u64
    }
}

/// A word whose second and third bytes are the low half of `counter`.
#[inline(always)]
const fn middle_half(counter: u32) -> u64 {
    let half = (counter as u16).to_be() as u64;
    if cfg!(target_endian = "little") { half << 8 } else { half << 40 }
}
