//! The host's side of one command: its streams, signals and status.

use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, bail};
use rustix::fs::Mode;
use rustix::process;
use signal_hook::consts::{SIGALRM, SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use super::channel::{CHUNK, Job, Message, Sender};
use super::machine::Machine;
use crate::Request;

/// The agent speaks every second, so a guest that is silent for this long has hung.
const PATIENCE: Duration = Duration::from_secs(60);

/// Describes the command of `request` as this process would start it.
pub fn job(request: &Request) -> Result<Job> {
    let umask = process::umask(Mode::empty());
    process::umask(umask);
    let own_limit = process::getrlimit(process::Resource::Memlock).current;
    Ok(Job {
        command: request.command.to_vec(),
        environment: env::vars_os().chain(request.environment.iter().cloned()).collect(),
        directory: env::current_dir().context("cannot find the working directory")?.into(),
        host_name: rustix::system::uname().nodename().to_bytes().to_vec(),
        user: process::geteuid().as_raw(),
        group: process::getegid().as_raw(),
        groups: process::getgroups()?.iter().map(|group| group.as_raw()).collect(),
        umask: umask.as_raw_mode(),
        terminals: [io::stdout().is_terminal(), io::stderr().is_terminal()],
        unprivileged: request.unprivileged,
        memlock: request.memlock.or(own_limit.filter(|_| request.unprivileged)),
    })
}

/// Runs `job` in a guest that has started.
pub fn run(machine: &mut Machine, job: Job) -> Result<ExitStatus> {
    let agent = machine.sender()?;
    let mut signals = Signals::new(signals_to_pass_on())?;
    let (wanted, requests) = mpsc::channel();
    // If the guest has gone, sending fails, and `receive` says why. Sending has a thread of its
    // own because a hung guest would block it.
    let sender = agent.clone();
    thread::spawn(move || {
        sender.send(Message::Run(Box::new(job)))?;
        signals.forever().try_for_each(|signal| sender.send(Message::Signal(signal)))
    });
    let sender = agent.clone();
    thread::spawn(move || requests.iter().try_for_each(|()| sender.send(Message::Input(input()))));
    loop {
        match machine.receive(PATIENCE)? {
            Message::Alive => {}
            Message::WantInput => drop(wanted.send(())),
            Message::Output(bytes) => pass_on(io::stdout(), &bytes, &agent)?,
            Message::Errors(bytes) => pass_on(io::stderr(), &bytes, &agent)?,
            Message::Ended(status) => return Ok(ExitStatus::from_raw(status)),
            other => bail!("the guest sent {other:?}"),
        }
    }
}

/// A signal that this process was told to ignore, as by `nohup`, must not reach the command.
fn signals_to_pass_on() -> impl Iterator<Item = i32> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
    let signals = [SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2].into_iter();
    signals.filter(move |signal| ignored >> (signal - 1) & 1 == 0)
}

/// The next bytes of standard input; none at its end.
fn input() -> Vec<u8> {
    // Reading the terminal from the background would stop this process, whether or not the
    // command wants input.
    while rustix::termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group != process::getpgrp()) {
        thread::sleep(Duration::from_millis(200));
    }
    let mut chunk = vec![0; CHUNK];
    let length = io::stdin().read(&mut chunk).unwrap_or(0);
    chunk.truncate(length);
    chunk
}

fn pass_on(mut stream: impl Write, bytes: &[u8], agent: &Sender) -> Result<()> {
    match stream.write_all(bytes).and_then(|()| stream.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            Ok(agent.send(Message::Signal(SIGPIPE))?)
        }
        outcome => outcome.context("cannot pass on the command's output"),
    }
}
