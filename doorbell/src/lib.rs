//! Memory that is shared, with the card or between the threads that drive it.
//!
//! This crate holds the fast path's `unsafe`, behind types that check their bounds. It knows no
//! WQE format. Ids such as C1 name the rules in `docs/rules.md`.

pub mod barrier;
mod blueflame;
mod cells;
mod ledger;
mod lock;
mod pages;
mod producer;
mod record;
mod returns;
mod ring;
mod span;
mod sync;
mod uar;

pub use blueflame::{BlueFlame, BlueFlamePage};
pub use cells::{CELL_PAGE, Cell, CellPage, Cells};
pub use ledger::{Ledger, Release};
pub use lock::{BiasedLock, Guard, Held, Visit};
pub use pages::{ForkGuard, Pages, page_size};
pub use producer::{Producer, Vacancy};
pub use record::Record;
pub use returns::{Lane, Returns, Supply};
pub use ring::{Cursor, Ring};
pub use span::Span;
pub use sync::prepare_biased_locks;
pub use uar::{Clock, Uar};
