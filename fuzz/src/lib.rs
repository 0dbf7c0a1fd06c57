//! What the fuzz targets share with the seeded tests.

#[path = "../../sim/engine/tests/model/arbitrary.rs"]
pub mod arbitrary;
#[path = "../../sim/engine/tests/model/rig/mod.rs"]
pub mod rig;
