//! Finds or downloads a QEMU that can attach the cards, and says how it may run the guest.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::cache;
use super::debian::Archive;

const PROGRAM: &str = "qemu-system-x86_64";
/// The oldest Debian suite whose QEMU has the vfio-user client, and the suite that it builds on.
const SUITES: [&str; 2] = ["trixie-backports", "trixie"];

/// A QEMU that has the device `vfio-user-pci`.
pub enum Qemu {
    /// The one on the search path.
    Installed,
    /// Debian's packages, unpacked in this folder with their own C library.
    Unpacked(PathBuf),
}

impl Qemu {
    /// Takes the host's QEMU if it will do, and otherwise Debian's.
    pub fn obtain(cache: &Path) -> Result<Self> {
        if Self::Installed.attaches_cards() {
            return Ok(Self::Installed);
        }
        let root = cache::entry(cache, "qemu", |root| {
            eprintln!("gilboa: downloading QEMU into {}, once", cache.display());
            Archive::open(root, &SUITES)?.unpack_with_dependencies(
                "qemu-system-x86",
                SUITES[0],
                root,
            )?;
            let works = Self::Unpacked(root.to_owned()).attaches_cards();
            ensure!(works, "the downloaded QEMU does not start, or lacks vfio-user-pci");
            Ok(())
        });
        root.map(Self::Unpacked).context(
            "--vm needs QEMU 10.1 or later: install it so that qemu-system-x86_64 is on the \
             search path (Debian: qemu-system-x86 from trixie-backports). Downloading it failed",
        )
    }

    /// A command that starts it, as yet with no machine.
    pub fn command(&self) -> Command {
        let Self::Unpacked(root) = self else { return Command::new(PROGRAM) };
        let libraries = root.join("usr/lib/x86_64-linux-gnu");
        let mut command = Command::new(libraries.join("ld-linux-x86-64.so.2"));
        command.arg("--library-path").arg(&libraries).arg(root.join("usr/bin").join(PROGRAM));
        command.arg("-L").arg(root.join("usr/share/qemu"));
        command.arg("-L").arg(root.join("usr/share/seabios"));
        command.env("QEMU_MODULE_DIR", libraries.join("qemu")).env_remove("LD_PRELOAD");
        command
    }

    fn attaches_cards(&self) -> bool {
        let listing = self.command().args(["-device", "help"]).stdin(Stdio::null()).output();
        listing
            .is_ok_and(|listing| String::from_utf8_lossy(&listing.stdout).contains("vfio-user-pci"))
    }
}

/// How QEMU runs the guest's instructions.
#[derive(Clone, Copy, PartialEq)]
pub enum Accelerator {
    /// On the processor.
    Kvm,
    /// By translation, which works everywhere.
    Tcg,
}

impl Accelerator {
    /// KVM if this user may open it and the processor backs it.
    ///
    /// A /dev/kvm without VMX or SVM (PVM's, for one) runs only kernels built for it; any other
    /// spins for ever.
    pub fn best() -> Self {
        let opens = File::options().read(true).write(true).open("/dev/kvm").is_ok();
        let backed =
            |cpu: String| cpu.split_whitespace().any(|flag| ["vmx", "svm"].contains(&flag));
        if opens && fs::read_to_string("/proc/cpuinfo").is_ok_and(backed) {
            Self::Kvm
        } else {
            Self::Tcg
        }
    }

    /// Its name on QEMU's command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Kvm => "kvm",
            Self::Tcg => "tcg",
        }
    }
}
