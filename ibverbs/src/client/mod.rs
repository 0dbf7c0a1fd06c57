//! A small client of libibverbs, with which tests and benchmarks drive any provider.
//!
//! Each resource is a counted reference that keeps what it depends on alive, so they may be dropped
//! in any order. Arguments reach the provider unchecked, and `raw` gives the C object.
//!
//! ```no_run
//! use gilboa_ibverbs::client::{ALL_ACCESS, Context, Link, Qp, Request};
//! use gilboa_ibverbs::{IBV_QPT_RC, IBV_WC_SUCCESS};
//! # fn main() -> std::io::Result<()> {
//! let context = Context::open("mlx4_0")?;
//! let (pd, cq) = (context.alloc_pd()?, context.create_cq(16, None)?);
//! let memory = pd.register(4096, ALL_ACCESS)?;
//! let qp = Qp::builder(IBV_QPT_RC, &pd, &cq).create()?;
//! qp.connect(&Link::to(context.address(1)?, qp.number(), 1))?;
//! qp.post_send(&[Request::write(&[memory.sge(0, 8)], memory.remote(64))])?;
//! assert_eq!(cq.wait(1, std::time::Duration::from_secs(1))?[0].status, IBV_WC_SUCCESS);
//! # Ok(()) }
//! ```
#![warn(missing_docs)]

mod completion;
mod device;
mod handle;
mod library;
mod link;
mod memory;
mod queue_pair;
mod receive;
mod request;

pub use completion::{Channel, Cq, Stamped};
pub use device::{Context, Event, device_names, fork_init};
pub use library::{Library, library};
pub use link::{Address, Link, QKEY};
pub use memory::{ALL_ACCESS, Ah, Mr, Mw, Pd, Td, Xrcd};
pub use queue_pair::{Batch, Flow, Qp, QpBuilder};
pub use receive::{IndirectionTable, Srq, Wq};
pub use request::{Receive, Refused, Remote, Request, Sge};
