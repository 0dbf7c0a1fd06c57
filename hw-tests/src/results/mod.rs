//! What a run found: its record, the history of records, and what is concluded from them.

pub mod history;
pub mod plausible;
pub mod record;
pub mod trend;
