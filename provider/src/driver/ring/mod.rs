//! The fast path: building WQEs and reading CQEs. It allocates nothing and makes no system call.
//!
//! A work queue has a posting half ([`SendQueue`], [`ReceiveQueue`], [`SharedQueue`]) and a
//! completing half ([`Completer`]), which belongs to its [`CompletionRing`]. Each has one owner.
//!
//! Methods take the queue's own [`Family`](gilboa_wqe::Family) as an argument and are inlined, so a
//! caller that has it as a constant gets that family's code alone. A wrong one corrupts the ring,
//! but no other memory.

mod completer;
mod completion;
mod payload;
mod receive;
mod refusal;
mod send;
mod shared;
mod sweep;
mod table;
#[cfg(test)]
mod tests;

pub use completer::{Completer, Key, Traits};
pub use completion::{Completed, CompletionRing, Ids, InRing, Outcome, Polled};
pub use receive::{ReceiveQueue, ReceiveRun, Receives, Scatter, Unchanged};
pub use refusal::Refusal;
pub use send::{Draft, Flags, Operation, Remote, Run, SendQueue};
pub use shared::{SharedHalf, SharedQueue};

use gilboa_doorbell::{Record, Uar};

/// How a queue gets the card's attention.
#[derive(Clone, Debug)]
pub struct Bell {
    /// The number by which the card knows the queue.
    pub number: u32,
    /// Its doorbell record.
    pub record: Record,
    /// Its context's registers.
    pub uar: Uar,
}
