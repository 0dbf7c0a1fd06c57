//! One running QEMU with its cards, which ends when this does.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Child;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use gilboa_sim_pci::Cards;
use rustix::io::FdFlags;
use rustix::process::Signal;

use super::channel::{Message, Sender};
use super::kernel::Kernel;
use super::qemu::{Accelerator, Qemu};

const MEMORY: &str = "2G";
const TICK: Duration = Duration::from_millis(100);
const LOG_LINES: usize = 100;

/// Any oops, warning or task stuck in the kernel becomes a panic, and a panic ends QEMU. The rest
/// keeps a guest whose host is busy from mistaking that for broken timers.
const KERNEL_OPTIONS: &str = "console=ttyS0 loglevel=5 panic=-1 oops=panic panic_on_warn=1 \
    sysctl.kernel.hung_task_panic=1 nosoftlockup no_timer_check tsc=reliable mitigations=off \
    cryptomgr.notests";

/// What a guest boots from.
pub struct Parts {
    pub qemu: Qemu,
    pub kernel: Kernel,
    pub initramfs: File,
}

/// A guest.
pub struct Machine<'a> {
    qemu: Child,
    cards: &'a Cards,
    port: UnixStream,
    /// The guest's console and QEMU's own messages.
    log: File,
    /// How long the guest may say nothing.
    patience: Duration,
}

impl<'a> Machine<'a> {
    /// Starts QEMU. It dies with the calling thread, even if this process is killed.
    pub fn start(parts: &Parts, accelerator: Accelerator, cards: &'a Cards) -> Result<Self> {
        let (port, guest_port) = UnixStream::pair()?;
        port.set_read_timeout(Some(TICK))?;
        let log = tempfile::tempfile()?;
        // Unnamed files and sockets, reached through descriptors, leave nothing to clean up.
        let mut inherited: Vec<OwnedFd> = Vec::new();
        let mut inherit = |file: BorrowedFd| {
            let copy = file.try_clone_to_owned()?;
            let number = copy.as_raw_fd();
            inherited.push(copy);
            io::Result::Ok(number)
        };

        let mut command = parts.qemu.command();
        command.args([
            "-nodefaults",
            "-no-user-config",
            "-no-reboot",
            "-display",
            "none",
            "-nic",
            "none",
        ]);
        command.args(["-accel", accelerator.name(), "-cpu", "max", "-smp", "2", "-m", MEMORY]);
        command.args([
            "-machine",
            "q35,memory-backend=ram,sata=off,smbus=off,i8042=off",
            "-object",
        ]);
        command.arg(format!("memory-backend-memfd,id=ram,size={MEMORY},share=on"));
        command.arg("-kernel").arg(parts.kernel.image()).args(["-append", KERNEL_OPTIONS]);
        command.args(["-initrd", &format!("/proc/self/fd/{}", inherit(parts.initramfs.as_fd())?)]);
        command.args(["-serial", "stdio", "-virtfs"]);
        command.arg("local,path=/,mount_tag=host,security_model=none,multidevs=remap");
        command.args(["-chardev", &format!("socket,id=agent,fd={}", inherit(guest_port.as_fd())?)]);
        command.args([
            "-device",
            "virtio-serial-pci,max_ports=2",
            "-device",
            "virtserialport,chardev=agent",
        ]);
        for socket in cards.sockets() {
            // Stores wait for the card, so that it sees a ring as it was when the doorbell rang.
            let device = serde_json::json!({
                "driver": "vfio-user-pci",
                "socket": { "type": "unix", "path": format!("/proc/self/fd/{}", inherit(socket)?) },
                "x-no-posted-writes": true,
                "x-msg-timeout": 600_000,
            });
            command.args(["-device", &device.to_string()]);
        }
        // In a group of its own, so that the terminal's signals go to the command instead.
        command
            .stdin(std::process::Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?)
            .process_group(0);
        let prepare = move || {
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
            Ok(inherited
                .iter()
                .try_for_each(|file| rustix::io::fcntl_setfd(file, FdFlags::empty()))?)
        };
        // SAFETY: between fork and exec the closure only makes system calls, and allocates nothing.
        let qemu = unsafe { command.pre_exec(prepare) }.spawn().context("cannot start QEMU")?;
        Ok(Self { qemu, cards, port, log, patience: Duration::ZERO })
    }

    /// A handle with which any thread can speak to the agent.
    pub fn sender(&self) -> Result<Sender> {
        Ok(Sender::new(self.port.try_clone()?))
    }

    /// The agent's next message. An error says what became of the guest, with the end of its log.
    pub fn receive(&mut self, patience: Duration) -> Result<Message> {
        self.patience = patience;
        Message::read(self).map_err(|error| {
            let log = self.log_text();
            let cause = match (self.cards.failure(), error.kind()) {
                (Some(failure), _) => format!("the card model died: {failure}"),
                (None, io::ErrorKind::TimedOut) => {
                    format!("the guest hung: no sign of life for {} s", patience.as_secs())
                }
                (None, io::ErrorKind::InvalidData) => format!("the guest sent {error}"),
                (None, _) => self.cause_of_end(&log),
            };
            anyhow!("{cause}\n--- the guest's log\n{}", last_lines(&log))
        })
    }

    fn cause_of_end(&mut self, log: &str) -> String {
        let signs = ["WARNING: ", "BUG: ", "Oops: ", "Kernel panic"];
        let complaint = log
            .lines()
            .find_map(|line| Some(&line[signs.iter().find_map(|sign| line.find(sign))?..]));
        match (complaint, self.end()) {
            (Some(complaint), _) => format!("the guest's kernel failed: {}", complaint.trim_end()),
            (None, Ok(status)) => format!("QEMU ended before the command did ({status})"),
            (None, Err(error)) => format!("QEMU was lost: {error}"),
        }
    }

    fn end(&mut self) -> io::Result<std::process::ExitStatus> {
        self.qemu.kill()?;
        self.qemu.wait()
    }

    fn log_text(&self) -> String {
        let size = self.log.metadata().map_or(0, |status| status.len());
        let mut tail = vec![0; size.min(1 << 20) as usize];
        let start = size - tail.len() as u64;
        match self.log.read_exact_at(&mut tail, start) {
            Ok(()) => String::from_utf8_lossy(&tail).into_owned(),
            Err(error) => format!("unreadable: {error}"),
        }
    }
}

impl Read for Machine<'_> {
    /// Counts ticks instead of reading a clock, so that time spent suspended is not held against
    /// the guest.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        for _ in 0..self.patience.as_millis() / TICK.as_millis() {
            if let Some(failure) = self.cards.failure() {
                return Err(io::Error::other(failure));
            }
            match self.port.read(buffer) {
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                    ) => {}
                outcome => return outcome,
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        // It fails only if QEMU has gone already.
        let _ = self.end();
    }
}

fn last_lines(log: &str) -> String {
    let lines: Vec<_> = log.lines().map(str::trim_end).collect();
    lines[lines.len().saturating_sub(LOG_LINES)..].join("\n")
}
