//! Why a card refuses a command.

use crate::host::Unreachable;

/// A refused command. The card is as it was before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The card has no such port, key, queue, group or rule.
    #[error("no such {0}")]
    Unknown(&'static str),
    /// The number is in use.
    #[error("the {0} exists already")]
    Exists(&'static str),
    /// A field of the context is out of range.
    #[error("invalid {0}")]
    Invalid(&'static str),
    /// The QP cannot go from its state to the one asked for.
    #[error("the QP's state does not allow this transition")]
    Transition,
    /// A window is still bound to the region.
    #[error("a window is bound to the region")]
    WindowBound,
    /// The CQ holds more entries than the new ring would.
    #[error("the CQ holds more entries than the new size")]
    TooSmall,
    /// A table is full.
    #[error("no room for another {0}")]
    Full(&'static str),
    /// A ring or record cannot be read or written.
    #[error(transparent)]
    Memory(#[from] Unreachable),
}
