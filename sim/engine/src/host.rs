//! What the engine needs from a front end: memory and the time.

use std::any::Any;
use std::time::Duration;

/// A front end's name for a range of addresses: a process, or a run of translation entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Space(pub u64);

/// One byte of host memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Place {
    /// The space that `address` belongs to.
    pub space: Space,
    /// The address in it.
    pub address: u64,
}

impl Place {
    /// The place `bytes` further on.
    pub fn plus(self, bytes: u64) -> Self {
        Self { space: self.space, address: self.address.wrapping_add(bytes) }
    }
}

/// A range of host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Its first byte.
    pub start: Place,
    /// Its length in bytes.
    pub length: u64,
}

/// Why a DMA failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreachable {
    /// The whole space is gone. Its queues fall silent, as those of a host that lost power.
    #[error("the memory's owner is gone")]
    Gone,
    /// The space lives, but part of the range is not mapped in it.
    #[error("the memory is not mapped")]
    Unmapped,
}

/// The machine that the cards sit in.
///
/// One call is one batch, meant to cost one system call. Its parts must be accessed in the order
/// given: the engine reads a record before its WQE, and writes an owner byte after its CQE.
/// A batch has at most 256 parts, and none is empty.
pub trait Host: Any + Send {
    /// Fills each buffer from its address.
    fn read(&mut self, space: Space, parts: &mut [(u64, &mut [u8])]) -> Result<(), Unreachable>;

    /// Writes each buffer to its address.
    fn write(&mut self, space: Space, parts: &[(u64, &[u8])]) -> Result<(), Unreachable>;

    /// The time since any fixed moment. It never goes back.
    fn now(&self) -> Duration;
}
