//! What runs on a node: a keeper, which the runner starts, and a worker for each test.

pub mod keeper;
pub mod peers;
pub mod worker;
