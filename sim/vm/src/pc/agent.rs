//! The guest's process 1: runs the command, and relays its streams, signals and status.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{self, ChildStdin, Command, Stdio};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::{Gid, Pid, Resource, Rlimit, Signal, Uid, WaitOptions};
use rustix::pty::OpenptFlags;
use rustix::termios::{self, OptionalActions};
use rustix::thread::{CapabilitySet, CapabilitySets};

use super::channel::{CHUNK, Job, Message, Sender};

/// Serves the host that started this guest. It returns only with an error, since the host ends
/// the guest.
pub fn agent() -> Result<Infallible> {
    ensure!(process::id() == 1, "this command is only for the first process of a --vm guest");
    let mut port = open_port()?;
    let host = Sender::new(port.try_clone()?);
    let heart = host.clone();
    thread::spawn(move || {
        while heart.send(Message::Alive).is_ok() {
            thread::sleep(Duration::from_secs(1));
        }
    });
    let Message::Run(job) = Message::read(&mut port)? else { bail!("the host sent no command") };
    rustix::system::sethostname(&job.host_name)?;
    rustix::process::umask(Mode::from_raw_mode(job.umask));
    std::env::set_current_dir(&job.directory)
        .with_context(|| format!("the guest has no {}", job.directory.display()))?;

    let (output, output_relay) = relay(job.terminals[0], Message::Output, &host)?;
    let (errors, errors_relay) = relay(job.terminals[1], Message::Errors, &host)?;
    let started = command(&job)?.stdin(Stdio::piped()).stdout(output).stderr(errors).spawn();
    let status = match started {
        Ok(mut child) => {
            let (leader, input, host) = (Pid::from_child(&child), child.stdin.take(), host.clone());
            thread::spawn(move || obey(port, leader, input, host));
            wait_for_all(leader)?
        }
        Err(error) => {
            let text = format!("gilboa: cannot run {}: {error}\n", job.command[0].display());
            host.send(Message::Errors(text.into_bytes()))?;
            // The shell's codes for a missing command and for one that cannot be run.
            (if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }) << 8
        }
    };
    for relay in [output_relay, errors_relay] {
        relay.join().ok().context("a relay panicked")??;
    }
    rustix::fs::sync();
    host.send(Message::Ended(status))?;
    loop {
        thread::park();
    }
}

/// The port appears a moment after its driver has loaded.
fn open_port() -> Result<File> {
    for _ in 0..3000 {
        for entry in std::fs::read_dir("/dev")?.flatten() {
            if entry.file_name().as_bytes().starts_with(b"vport") {
                let port = File::options().read(true).write(true).open(entry.path())?;
                // Writing waits until the host is known to listen; reading would see an end.
                Sender::new(port.try_clone()?).send(Message::Alive)?;
                return Ok(port);
            }
        }
        thread::sleep(Duration::from_millis(10));
    }
    bail!("the guest has no port to the host")
}

/// Makes a pipe or terminal for the command to write to, and a thread that sends on what comes.
fn relay(
    terminal: bool,
    message: fn(Vec<u8>) -> Message,
    host: &Sender,
) -> Result<(OwnedFd, JoinHandle<io::Result<()>>)> {
    let (reader, writer): (OwnedFd, OwnedFd) = if terminal {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&master)?;
        let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
        // The host's terminal does the translation of line ends.
        let mut settings = termios::tcgetattr(&slave)?;
        settings.make_raw();
        termios::tcsetattr(&slave, OptionalActions::Now, &settings)?;
        (master, slave)
    } else {
        io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?
    };
    // The command may open it again as /dev/stdout, under its own user.
    rustix::fs::fchmod(&writer, Mode::from_raw_mode(0o666))?;
    let (mut reader, host) = (File::from(reader), host.clone());
    let thread = thread::spawn(move || {
        let mut chunk = vec![0; CHUNK];
        // A terminal reports its end as an error.
        while let Ok(length @ 1..) = reader.read(&mut chunk) {
            host.send(message(chunk[..length].to_vec()))?;
        }
        Ok(())
    });
    Ok((writer, thread))
}

fn command(job: &Job) -> Result<Command> {
    let (program, arguments) = job.command.split_first().context("the command is empty")?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(job.environment.iter().cloned()).process_group(0);

    rustix::process::setrlimit(
        Resource::Memlock,
        Rlimit { current: job.memlock, maximum: job.memlock },
    )?;
    let mut withheld = Vec::new();
    withheld.extend(job.unprivileged.then_some(CapabilitySet::NET_RAW));
    withheld.extend(job.memlock.map(|_| CapabilitySet::IPC_LOCK));
    let groups: Vec<_> = job.groups.iter().copied().map(Gid::from_raw).collect();
    let (user, group, raw) = (Uid::from_raw(job.user), Gid::from_raw(job.group), !job.unprivileged);
    let become_user = move || {
        withheld
            .iter()
            .copied()
            .try_for_each(rustix::thread::remove_capability_from_bounding_set)?;
        rustix::thread::set_keep_capabilities(true)?;
        rustix::thread::set_thread_groups(&groups)?;
        rustix::thread::set_thread_gid(group)?;
        rustix::thread::set_thread_uid(user)?;
        if raw {
            let kept = CapabilitySet::NET_RAW;
            let sets = rustix::thread::capabilities(None)?;
            rustix::thread::set_capabilities(None, CapabilitySets { inheritable: kept, ..sets })?;
            rustix::thread::configure_capability_in_ambient_set(kept, true)?;
        }
        Ok(())
    };
    // SAFETY: between fork and exec the closure only makes system calls, and allocates nothing.
    unsafe { command.pre_exec(become_user) };
    Ok(command)
}

/// Passes the host's input and signals on to the command.
fn obey(mut port: File, leader: Pid, input: Option<ChildStdin>, host: Sender) {
    // A thread of its own, so that a command that does not read still gets its signals.
    let (chunks, arrivals) = mpsc::channel::<Vec<u8>>();
    thread::spawn(move || {
        let mut input = input?;
        loop {
            host.send(Message::WantInput).ok()?;
            let chunk = arrivals.recv().ok().filter(|chunk| !chunk.is_empty());
            let Some(chunk) = chunk else { return Some(()) };
            input.write_all(&chunk).ok()?;
        }
    });
    // Either fails only once the command has gone.
    while let Ok(message) = Message::read(&mut port) {
        match message {
            Message::Input(chunk) => drop(chunks.send(chunk)),
            Message::Signal(number) => {
                if let Some(signal) = Signal::from_named_raw(number) {
                    let _ = rustix::process::kill_process_group(leader, signal);
                }
            }
            _ => {}
        }
    }
}

/// Returns the wait status of `leader`, once the processes that outlived it have been ended too:
/// the drivers clean up after them, and a fault in that must still fail the run.
fn wait_for_all(leader: Pid) -> Result<i32> {
    let mut outcome = None;
    loop {
        match rustix::process::wait(WaitOptions::empty()) {
            Ok(Some((process, status))) if process == leader => outcome = Some(status.as_raw()),
            Ok(_) | Err(Errno::INTR) => {}
            Err(Errno::CHILD) => return outcome.context("the command was lost"),
            Err(error) => return Err(error.into()),
        }
        if outcome.is_some() {
            // To the kernel, "group 1" is every process of the guest but this one; there may be none.
            let _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
        }
    }
}
