//! User-space driver for Mellanox Tavor, Arbel and ConnectX-1/2/3 InfiniBand cards.

#[doc(hidden)]
pub mod driver;
mod error;

pub use error::{Error, Result};
