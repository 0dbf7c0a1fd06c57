//! The system calls that the standard library lacks.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// Waits until one of `descriptors` can be read, a signal arrives or `limit` passes.
/// Negative descriptors are ignored.
pub fn wait_readable(descriptors: impl IntoIterator<Item = RawFd>, limit: Duration) -> bool {
    let watch = |fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    let mut watched: Vec<_> = descriptors.into_iter().map(watch).collect();
    // SAFETY: the pointer and the length are those of one live vector.
    unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as _, limit.as_millis() as _) > 0 }
}

/// The reading end of a pipe, and what has arrived on it.
pub struct Inbox {
    pipe: Option<File>,
    /// What has arrived and is not yet taken.
    pub bytes: Vec<u8>,
}

impl Inbox {
    pub fn new(pipe: impl Into<OwnedFd>) -> Self {
        Self { pipe: Some(pipe.into().into()), bytes: Vec::new() }
    }

    /// For [`wait_readable`].
    pub fn descriptor(&self) -> RawFd {
        self.pipe.as_ref().map_or(-1, File::as_raw_fd)
    }

    pub fn is_closed(&self) -> bool {
        self.pipe.is_none()
    }

    /// Takes in a pipe's worth of what has arrived, without waiting.
    pub fn fill(&mut self) {
        let Some(pipe) = &mut self.pipe else { return };
        if wait_readable([pipe.as_raw_fd()], Duration::ZERO) {
            let mut chunk = [0; 1 << 16];
            match pipe.read(&mut chunk) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Ok(0) | Err(_) => self.pipe = None,
                Ok(length) => self.bytes.extend(&chunk[..length]),
            }
        }
    }
}

/// Has the kernel kill what `command` starts when the starting thread ends, however it ends.
pub fn dies_with_parent(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes one system call, which takes no pointer and is safe after a fork.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            Ok(())
        })
    }
}

/// Makes this process the parent of its orphaned descendants, so that [`end_group`] sees them go.
pub fn adopt_orphans() {
    // SAFETY: this `prctl` takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1 as libc::c_ulong) };
}

/// Whether `child` has exited. It is not reaped, so its id still names its process group.
pub fn has_exited(child: &Child) -> bool {
    // SAFETY: all zeros is a valid `siginfo_t`, `waitid` writes only that, and `si_pid` is the
    // field that it sets or leaves 0.
    unsafe {
        let mut info = std::mem::zeroed::<libc::siginfo_t>();
        let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
        libc::waitid(libc::P_PID, child.id(), &mut info, options) != 0 || info.si_pid() != 0
    }
}

/// Kills the process group of `leader`, which is not yet reaped, and waits for its members.
pub fn end_group(leader: &mut Child) -> io::Result<ExitStatus> {
    let group = -(leader.id() as libc::pid_t);
    // SAFETY: `kill` takes no pointer, and the unreaped leader keeps the group's id from reuse.
    unsafe { libc::kill(group, libc::SIGKILL) };
    let status = leader.wait();
    // SAFETY: `waitpid` accepts a null status.
    while unsafe { libc::waitpid(group, std::ptr::null_mut(), 0) } > 0 {}
    status
}

/// "exited with status 3" or "was killed by signal 9 (SIGKILL)".
pub fn describe(status: ExitStatus) -> String {
    match status.signal() {
        Some(_) => format!("was killed by {}", status.to_string().replace(':', "")),
        None => format!("exited with status {}", status.code().unwrap_or_default()),
    }
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Turns Ctrl-C, a hang-up and a scheduler's SIGTERM into [`interrupted`], unless they are ignored.
pub fn catch_interrupts() {
    extern "C" fn note(_: libc::c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler only stores to an atomic.
        unsafe {
            if libc::signal(signal, note as *const () as libc::sighandler_t) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

/// Lifts the limit on open files as far as allowed: each end costs the runner three.
pub fn allow_many_files() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a live `rlimit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}

/// This host's name and its kernel's release.
pub fn host_and_kernel() -> (String, String) {
    // SAFETY: all zeros is a valid `utsname`, and `uname` leaves each field NUL-terminated.
    unsafe {
        let mut names = std::mem::zeroed::<libc::utsname>();
        libc::uname(&mut names);
        let text = |field: *const _| CStr::from_ptr(field).to_string_lossy().into_owned();
        (text(names.nodename.as_ptr()), text(names.release.as_ptr()))
    }
}
