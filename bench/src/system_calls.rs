//! Counts the system calls that a child would make on a real card, with `ptrace`.

use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::{mem, ptr};

use anyhow::{Context, Result, ensure};
use libc::{c_int, c_long, c_uint, pid_t};

/// A call that nothing else makes, with which the child turns the counting on and off.
const SWITCH: c_long = libc::SYS_getpgid;
#[cfg(target_arch = "x86")]
const FSTAT: c_long = libc::SYS_fstat64;
#[cfg(not(target_arch = "x86"))]
const FSTAT: c_long = libc::SYS_fstat;
const CALL_STOP: c_int = libc::SIGTRAP | 0x80;

/// In the child: has the calls of `work` counted.
pub(crate) fn counted<R>(work: impl FnOnce() -> R) -> R {
    // SAFETY: it only reads the process group.
    let switch = || unsafe { libc::syscall(SWITCH, 0) };
    switch();
    let outcome = work();
    switch();
    outcome
}

/// The simulator turns one call on a device file into many: it checks the descriptor with `fstat`,
/// and then talks to the fabric between two changes of the signal mask. All of that counts as one.
#[derive(Default)]
struct Tally {
    calls: u64,
    is_on: bool,
    is_in_simulator: bool,
    follows_fstat: bool,
}

impl Tally {
    fn note(&mut self, call: c_long) {
        match call {
            SWITCH => self.is_on = !self.is_on,
            _ if !self.is_on => {}
            libc::SYS_rt_sigprocmask => {
                self.is_in_simulator = !self.is_in_simulator;
                self.calls += u64::from(self.is_in_simulator && !self.follows_fstat);
            }
            _ => self.calls += u64::from(!self.is_in_simulator),
        }
        self.follows_fstat = call == FSTAT;
    }
}

/// Runs `command`, and returns its short output and how many calls its main thread had [`counted`].
pub(crate) fn trace(mut command: Command) -> Result<(String, u64)> {
    // SAFETY: `ptrace` is safe to call between `fork` and `exec`.
    unsafe { command.pre_exec(|| request(libc::PTRACE_TRACEME, 0, 0)) };
    let spawned = command.stdout(Stdio::piped()).spawn();
    let mut child = spawned.context("cannot trace a child, which counting system calls needs")?;
    let (pid, mut tally) = (child.id() as pid_t, Tally::default());

    // The first stop is that of `exec`.
    let (mut status, mut signal) = (next_status(pid)?, 0);
    let options = libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_EXITKILL;
    request(libc::PTRACE_SETOPTIONS, pid, options as usize)?;
    while status.stopped_signal().is_some() {
        request(libc::PTRACE_SYSCALL, pid, signal as usize)?;
        status = next_status(pid)?;
        signal = status.stopped_signal().unwrap_or(0);
        if signal == CALL_STOP {
            signal = 0;
            entered_call(pid)?.into_iter().for_each(|call| tally.note(call));
        }
    }
    ensure!(status.success(), "the process whose calls were counted failed ({status})");
    let mut output = String::new();
    child.stdout.take().context("no pipe")?.read_to_string(&mut output)?;
    Ok((output, tally.calls))
}

fn checked(result: c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn request(request: c_uint, pid: pid_t, value: usize) -> io::Result<()> {
    // SAFETY: the callers' requests take no pointer.
    checked(unsafe { libc::ptrace(request, pid, ptr::null_mut::<u8>(), value) })
}

fn next_status(pid: pid_t) -> io::Result<ExitStatus> {
    let mut status = 0;
    // SAFETY: the pointer is to a live integer.
    checked(unsafe { libc::waitpid(pid, &mut status, 0) }.into())?;
    Ok(ExitStatus::from_raw(status))
}

/// The call that `pid` is stopped at the start of, if it is not at the end of one.
fn entered_call(pid: pid_t) -> Result<Option<c_long>> {
    // SAFETY: zeros are valid for the structure, its size is passed, and `op` names its member.
    unsafe {
        let mut info: libc::ptrace_syscall_info = mem::zeroed();
        checked(libc::ptrace(
            libc::PTRACE_GET_SYSCALL_INFO,
            pid,
            size_of_val(&info),
            &raw mut info,
        ))
        .context("counting system calls needs Linux 5.3 or later")?;
        Ok((info.op == libc::PTRACE_SYSCALL_INFO_ENTRY).then_some(info.u.entry.nr as c_long))
    }
}

#[cfg(test)]
mod tests {
    use libc::{SYS_mmap, SYS_recvmsg, SYS_rt_sigprocmask as MASK, SYS_sendto};

    use super::*;

    #[test]
    fn a_simulated_command_counts_once_and_only_while_switched_on() {
        let command = [FSTAT, MASK, FSTAT, SYS_sendto, SYS_recvmsg, MASK];
        let calls =
            [&[SYS_mmap, SWITCH, SYS_mmap], &command[..], &command[1..], &[SWITCH], &command];
        let mut tally = Tally::default();
        calls.concat().into_iter().for_each(|call| tally.note(call));
        assert_eq!(tally.calls, 3);
    }
}
