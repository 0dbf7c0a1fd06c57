//! The public structs of libibverbs, and a client that loads it at run time.
//!
//! Types, members and constants have their C names and the shape of rdma-core 44; the manual pages
//! of libibverbs document them. A C enum is an integer alias, since C code may store any value.
//! Every struct's `Default` is all zeroes.
#![allow(non_camel_case_types, non_snake_case, missing_docs)]

mod address;
#[cfg(feature = "client")]
pub mod client;
mod completion;
mod context;
mod device;
pub mod layout;
mod memory;
mod queue_pair;
mod receive_queue;
mod request;

pub use address::*;
pub use completion::*;
pub use context::*;
pub use device::*;
pub use memory::*;
pub use queue_pair::*;
pub use receive_queue::*;
pub use request::*;

/// A slot of an operation table that neither gilboa nor its client calls.
pub type Unused = Option<unsafe extern "C" fn()>;
