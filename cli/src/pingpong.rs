//! The `pingpong` command: where its two ends run.

mod end;

use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, anyhow};
use gilboa::Device;
use gilboa_sim_wire::CARD_VARIABLE;

use end::{Game, Side};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    game: Game,
    /// The card to use [default: the first with an active port]
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// Run one end only, and wait for the other at this TCP address
    #[arg(long, value_name = "ADDRESS:PORT", conflicts_with = "connect")]
    listen: Option<String>,
    /// Run one end only, against the one that listens at this TCP address
    #[arg(long, value_name = "HOST:PORT")]
    connect: Option<String>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let (names, simulated) = (Device::names()?, env::var(CARD_VARIABLE).ok());
    let alone = args.listen.is_none() && args.connect.is_none();
    if names.is_empty() && alone && args.device.is_none() && simulated.is_none() {
        return simulate();
    }
    let first = match &args.device {
        Some(name) => Device::open(name)?,
        None => first_active(&names)?,
    };
    let (place, elapsed) = if let Some(address) = &args.listen {
        let listener =
            TcpListener::bind(address).with_context(|| format!("cannot listen at {address}"))?;
        let (stream, peer) = listener.accept()?;
        (format!("{} and {peer}", first.name()), args.game.play(&first, stream, Side::Answering)?)
    } else if let Some(address) = &args.connect {
        let stream =
            TcpStream::connect(address).with_context(|| format!("cannot reach {address}"))?;
        (format!("{} and {address}", first.name()), args.game.play(&first, stream, Side::Serving)?)
    } else {
        // Simulated cards are cabled together. Two real ones may be on different fabrics.
        let other = names.iter().find(|name| *name != first.name() && simulated.is_some());
        let second = Device::open(other.map_or(first.name(), String::as_str))?;
        (format!("{} and {}", first.name(), second.name()), play_both(&args.game, &first, &second)?)
    };
    let Game { transport, iterations, size, .. } = args.game;
    println!(
        "{transport} between {place}: {iterations} round trips of {size} bytes, every payload verified"
    );
    let microseconds = elapsed.as_secs_f64() * 1e6 / f64::from(iterations);
    match simulated {
        Some(card) => println!(
            "{microseconds:.1} µs each, on a simulated {card}: this says nothing of a real card"
        ),
        None => println!("{microseconds:.2} µs each, with filling and verifying"),
    }
    Ok(ExitCode::SUCCESS)
}

fn simulate() -> Result<ExitCode> {
    eprintln!(
        "This host has no mlx4 or mthca card, so both ends run on simulated ConnectX-3 cards."
    );
    let gilboa = env::current_exe()?;
    let mut command = Command::new(&gilboa);
    command.args(["run", "--sim", "connectx3", "--"]).arg(&gilboa).args(env::args_os().skip(1));
    Err(command.exec()).context("cannot start the simulator")
}

/// Falls back on the first card, whose queue pair then says what is wrong with it.
fn first_active(names: &[String]) -> Result<Device> {
    let is_active =
        |device: &Device| device.ports().is_ok_and(|ports| ports.iter().any(|port| port.active));
    let active = names.iter().filter_map(|name| Device::open(name).ok()).find(is_active);
    Ok(active.map_or_else(Device::open_first, Ok)?)
}

fn play_both(game: &Game, first: &Device, second: &Device) -> Result<Duration> {
    let (near, far) = UnixStream::pair()?;
    thread::scope(|scope| {
        let answering = scope.spawn(|| game.play(second, far, Side::Answering));
        let served = game.play(first, near, Side::Serving);
        match (served, answering.join().map_err(|_| anyhow!("the answering end panicked"))?) {
            (Err(near), Err(far)) if near.to_string() != far.to_string() => {
                Err(anyhow!("{near:#}\n  at the other end: {far:#}"))
            }
            (served, answered) => answered.and(served),
        }
    })
}
