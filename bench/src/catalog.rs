//! What is measured, and who takes part.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// A way to drive the card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Contender {
    /// The C provider, through libibverbs.
    Stock,
    /// gilboa's plugin, through libibverbs.
    Plugin,
    /// The plugin's `ibv_wr_*` interface.
    Wr,
    /// The safe Rust API, compiled for the card's family.
    Rust,
    /// The safe Rust API, compiled for any family.
    RustAny,
    /// Only the stores, loads and fences that the card needs.
    Floor,
}

impl Contender {
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Stock => "stock",
            Self::Plugin => "plugin",
            Self::Wr => "ibv_wr_*",
            Self::Rust => "Rust API",
            Self::RustAny => "Rust, Any",
            Self::Floor => "floor",
        }
    }

    pub(crate) fn has(self, operation: Operation) -> bool {
        use Operation::{Inline, List, Send, UdSend};
        self != Self::Wr || matches!(operation, Send | Inline | List | UdSend)
    }
}

/// One call on the fast path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Operation {
    /// A send with one SGE.
    Send,
    /// An inline write of 32 bytes, with immediate data.
    Inline,
    /// A list of 16 writes.
    List,
    /// A UD send.
    UdSend,
    /// A receive.
    Recv,
    /// A receive on an SRQ.
    SrqRecv,
    /// Polling one send completion.
    PollOne,
    /// Polling 16 receive completions.
    PollBatch,
    /// Polling 16 receive completions from an SRQ.
    PollSrq,
    /// Polling an empty CQ.
    PollEmpty,
}

impl Operation {
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Send => "send, one SGE",
            Self::Inline => "inline write, 32 bytes",
            Self::List => "list of 16 writes",
            Self::UdSend => "UD send",
            Self::Recv => "receive",
            Self::SrqRecv => "SRQ receive",
            Self::PollOne => "poll 1",
            Self::PollBatch => "poll 16",
            Self::PollSrq => "poll 16, SRQ",
            Self::PollEmpty => "poll an empty CQ",
        }
    }

    /// How many requests or completions one call handles.
    pub(crate) fn width(self) -> usize {
        match self {
            Self::List | Self::PollBatch | Self::PollSrq => crate::interface::BATCH,
            _ => 1,
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.title())
    }
}

/// Many queues or several threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Scenario {
    /// Sends on thousands of QPs, polled from one CQ.
    ManyQps,
    /// Two threads send and poll, each on its own QP and CQ of one context.
    OwnQps,
    /// The same with inline writes, which go by BlueFlame where there is one.
    OwnQpsInline,
    /// Two threads send on one QP.
    SharedQp,
    /// One thread sends while another polls.
    PostAndPoll,
}

impl Scenario {
    pub(crate) fn title(self, queue_pairs: usize) -> String {
        match self {
            Self::ManyQps => return format!("{queue_pairs} QPs on one CQ"),
            Self::OwnQps => "two threads, own QPs, sends",
            Self::OwnQpsInline => "two threads, own QPs, inline",
            Self::SharedQp => "two threads, one QP",
            Self::PostAndPoll => "one posts, one polls",
        }
        .into()
    }
}
