//! Memory that is shared, with the card or between the threads that drive it.
//!
//! This crate holds the fast path's `unsafe`, behind types that check their bounds. It knows no
//! WQE format. Ids such as C1 name the rules in `docs/rules.md`.

pub mod barrier;
mod blueflame;
mod cells;
mod cursor;
mod ledger;
mod lock;
mod pages;
mod producer;
mod record;
mod returns;
mod ring;
mod shared;
mod span;
mod sync;
mod uar;
mod words;

pub use blueflame::{BlueFlame, BlueFlamePage, Flame};
pub use cells::{CELL_PAGE, Cell, CellPage, Cells};
pub use cursor::{Cursor, Steps, Walk};
pub use ledger::{Book, Entry, Ledger, Release};
pub use lock::{BiasedLock, Guard, Held, Visit};
pub use pages::{ForkGuard, Pages, page_size};
pub use producer::{Lead, Mark, Producer, Vacancy};
pub use record::Record;
pub use returns::{Giver, Lane, Returns, Supply};
pub use ring::Ring;
pub use shared::{Claim, SharedProducer};
pub use span::Span;
pub use sync::prepare_biased_locks;
pub use uar::{Clock, Uar};
