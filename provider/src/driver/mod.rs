//! The driver under both the safe API and the libibverbs plugin: kernel commands, resources and
//! rings, as verbs know them. It is not part of this crate's stable interface.

mod address;
mod context;
mod cq;
pub mod discovery;
mod domain;
mod handle;
pub mod neighbour;
mod qp;
mod records;
pub mod ring;
mod srq;
mod uverbs;
mod wq;

pub use address::Ah;
pub use context::{Context, PortKind};
pub use cq::{Cq, CqSpec};
pub use domain::{Mr, Pd, Xrcd};
pub use gilboa_doorbell as doorbell;
pub use gilboa_wqe as wqe;
pub use handle::{Events, Handle, Kind};
pub use qp::{Change, Qp, QpHalves, QpSpec};
pub use srq::{Srq, SrqSpec};
pub use uverbs::Uverbs;
pub use wq::Wq;
