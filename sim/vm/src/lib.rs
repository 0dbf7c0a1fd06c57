//! Runs a command in a guest whose real kernel drives the simulated cards.
//!
//! [`run`] boots Linux in QEMU with the host's files as its root. The guest's first process is this
//! very program, started with [`AGENT_ARGUMENT`]; it must answer that by calling [`agent`].

mod agent;
mod cache;
mod channel;
mod debian;
mod initramfs;
mod kernel;
mod machine;
mod qemu;
mod session;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gilboa_sim_engine::{CARDS, Config, Counters, Event, Family};
use gilboa_sim_pci::Cards;

pub use crate::agent::agent;
use crate::kernel::Kernel;
use crate::machine::{Machine, Parts};
use crate::qemu::{Accelerator, Qemu};

/// The only argument with which the guest starts this program.
pub const AGENT_ARGUMENT: &str = "vm-agent";

/// A command, and the cards to run it on.
pub struct Request<'a> {
    /// The cards.
    pub cards: Config,
    /// The program and its arguments.
    pub command: &'a [OsString],
    /// What to add to this process's environment.
    pub environment: Vec<(OsString, OsString)>,
    /// Whether to withhold CAP_NET_RAW.
    pub unprivileged: bool,
    /// The limit on locked memory, in bytes.
    pub memlock: Option<u64>,
    /// A folder for downloads, which only this user can change.
    pub cache: &'a Path,
}

/// How a command ended.
pub struct Outcome {
    /// Its status.
    pub status: ExitStatus,
    /// What each card did.
    pub counters: [Counters; CARDS],
}

/// Runs the command with this process's streams. `report` gets each breach and finding of the cards.
///
/// A kernel oops or warning, a dead model and a hung guest are errors, with the guest's log in the
/// message. No process is left, however this one ends.
pub fn run(
    request: &Request,
    report: impl FnMut(Event) + Clone + Send + 'static,
) -> Result<Outcome> {
    let profile = request.cards.model.profile();
    ensure!(
        cfg!(target_arch = "x86_64"),
        "--vm needs an x86-64 build of gilboa: the guest is an x86-64 PC with 2 GiB of shared memory"
    );
    ensure!(!profile.ethernet, "--vm has no Ethernet ports: use connectx3, or leave out --vm");
    ensure!(!request.cards.strict, "--strict cannot watch the stores of a guest: leave out --vm");
    let job = session::job(request)?;
    let qemu = Qemu::obtain(request.cache)?;
    let kernel = Kernel::obtain(request.cache)?;
    let driver = if profile.family == Family::ConnectX { kernel::MLX4 } else { kernel::MTHCA };
    let initramfs = initramfs::build(request.cache, &kernel, driver)?;
    let parts = Parts { qemu, kernel, initramfs };

    let mut accelerator = Accelerator::best();
    loop {
        let cards =
            Cards::start(request.cards, report.clone()).context("cannot serve the cards")?;
        let mut machine = Machine::start(&parts, accelerator, &cards)?;
        // Many times what a start takes.
        let patience = Duration::from_secs(if accelerator == Accelerator::Kvm { 20 } else { 180 });
        match machine.receive(patience) {
            Ok(_) => {
                let status = session::run(&mut machine, job)?;
                return Ok(Outcome { status, counters: cards.counters() });
            }
            // If the fault was not KVM's, the second start fails too and shows it.
            Err(_) if accelerator == Accelerator::Kvm && cards.failure().is_none() => {
                eprintln!("gilboa: the guest did not start under KVM; emulating its processor");
                accelerator = Accelerator::Tcg;
            }
            Err(error) => return Err(error),
        }
    }
}
