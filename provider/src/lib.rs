//! A user-space driver for Mellanox Tavor, Arbel and ConnectX-1/2/3 InfiniBand cards, with an
//! interface that needs no `unsafe` and no libibverbs.
//!
//! ```no_run
//! use std::time::Duration;
//! use gilboa::{Completion, Device, Options, Request, transport::Rc};
//!
//! # fn main() -> gilboa::Result<()> {
//! let device = Device::open_first()?;
//! let mut cq = device.completion_queue(16)?;
//! let mut pool = device.pool(1, 4096)?;
//!
//! // A queue pair that is connected to itself. Real peers exchange `endpoint().to_bytes()`.
//! let (qp, mut receiver) = device.queue_pair::<Rc>(&mut cq, &Options::new())?;
//! let endpoint = qp.endpoint();
//! let mut sender = qp.connect(&endpoint)?;
//!
//! receiver.post(pool.take()?)?;
//! sender.post(Request::send(b"hello"))?;
//! if let Completion::Received(message) = cq.wait(Duration::from_secs(1))? {
//!     assert_eq!(message.bytes(), b"hello");
//! }
//! # Ok(())
//! # }
//! ```
//!
//! - **Buffers move.** Posting a [`Buffer`] gives it to the queue, and its [`Completion`] gives it
//!   back. Memory that peers reach is a [`SharedMemory`], which gives out no slice.
//! - **Each queue has one owner.** [`Sender`], [`Receiver`] and [`CompletionQueue`] take `&mut self`
//!   and no lock, and can live on different threads. Anything can be dropped in any order.
//! - **The transport is a type**, so a request that it cannot carry does not compile.
//! - **The card's family can be a type too**: see [`Device::for_family`].
//!
//! [`Device::listen`] and [`Device::connect`] make a [`Connection`] by IP address, whose requests are
//! awaited one by one. Any executor will do; with the feature `tokio`, the kernel wakes that runtime
//! directly and not through the device's thread.

mod address;
mod attachment;
mod awaitable;
mod buffer;
mod channel;
mod completion;
mod completion_queue;
mod connection;
mod copy;
mod datagram;
mod descriptor;
mod destructors;
mod device;
mod endpoint;
mod error;
mod events;
mod expiring;
pub mod family;
mod handshake;
mod lifecycle;
mod listener;
mod memory;
mod options;
mod pair;
mod payload;
mod pending;
mod pool;
mod port;
mod process;
mod queue_pair;
pub mod raw;
mod receiver;
mod registration;
mod remote;
pub mod request;
mod sender;
mod source;
mod srq_number;
mod store;
pub mod transport;
mod waiting;
mod watched;
mod window;
mod wire;
mod xrc;

pub use address::NotConnected;
pub use buffer::Buffer;
pub use completion::{Completion, Done, Failure, Message, Status};
pub use completion_queue::{CompletionQueue, Cqs};
pub use connection::{Connection, Posted};
pub use device::Device;
pub use endpoint::Endpoint;
pub use error::Refused;
pub use events::Event;
pub use gilboa_driver::{Error, Result};
pub use gilboa_wqe::Family;
pub use listener::{Incoming, Listener};
pub use memory::SharedMemory;
pub use options::Options;
pub use pending::Pending;
pub use pool::Pool;
pub use port::Port;
pub use queue_pair::Unconnected;
pub use receiver::{Receiver, SharedReceiver};
pub use registration::NotRegistered;
pub use remote::{Access, RemoteRegion};
pub use request::Request;
pub use sender::{Batch, Sender};
pub use source::Source;
pub use srq_number::SrqNumber;
pub use transport::Destination;
pub use window::Window;
pub use xrc::{XrcDomain, XrcTarget};

/// The manual's programs must compile.
#[cfg(doctest)]
#[doc = include_str!("../../docs/rust-api.md")]
struct Manual;

/// Keeps other crates from implementing this one's traits.
mod sealed {
    pub trait Sealed {}
}
