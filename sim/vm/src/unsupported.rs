//! What builds for other processors have in place of the guest.

use std::convert::Infallible;
use std::env::consts::ARCH;

use anyhow::{Result, bail};
use gilboa_sim_engine::Event;

use crate::{Outcome, Request};

/// Says why this build has no guest.
pub fn run(_: &Request, _: impl FnMut(Event) + Clone + Send + 'static) -> Result<Outcome> {
    agent().map(|never| match never {})
}

/// Says why this build has no guest.
pub fn agent() -> Result<Infallible> {
    bail!(
        "--vm needs an x86-64 gilboa, and this one is for {ARCH}: the guest is a 64-bit PC that \
         runs the host's own programs, 32-bit ones included"
    )
}
