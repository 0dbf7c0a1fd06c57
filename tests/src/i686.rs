//! 32-bit programs for the tests: gilboa itself, and Debian's verbs programs.
//!
//! `scripts/cross` builds or unpacks each on first use.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use crate::{checkout, finish, finish_within, gilboa};

/// Room for a download and a build on a loaded machine.
const BUILD_DEADLINE: Duration = Duration::from_secs(1800);

fn cross(arguments: &[&str]) -> String {
    let mut command = Command::new(checkout().join("scripts/cross"));
    command.args(arguments).current_dir(checkout());
    finish_within(&mut command, BUILD_DEADLINE).succeeded().stdout
}

/// The 32-bit `gilboa` executable: `$GILBOA_I686`, or one built now.
pub fn gilboa_path() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
        env::var_os("GILBOA_I686").map(PathBuf::from).unwrap_or_else(|| {
            let messages = cross(&["i686", "build", "--message-format=json-render-diagnostics"]);
            let executable = |line| {
                let message: serde_json::Value = serde_json::from_str(line).ok()?;
                message["executable"].as_str().map(PathBuf::from)
            };
            messages.lines().rev().find_map(executable).expect("Cargo names the executable")
        })
    });
    &PATH
}

/// Like [`gilboa`], and fails the test unless that 64-bit command also serves 32-bit programs.
#[track_caller]
pub fn gilboa_for_both_widths() -> Command {
    let exports = finish(gilboa().arg("env")).succeeded().stdout;
    assert!(
        !exports.contains("-programs-only"),
        "this gilboa has no 32-bit libraries: run `eval \"$(scripts/cross env)\"; cargo build`"
    );
    gilboa()
}

/// The tree of Debian's 32-bit libibverbs, stock providers, librdmacm, ibv tools and perftest.
pub fn verbs_root() -> &'static Path {
    static ROOT: LazyLock<PathBuf> = LazyLock::new(|| cross(&["i686-verbs"]).trim_end().into());
    &ROOT
}

/// A script that starts the 32-bit stock program `name` with its libraries.
///
/// The one called `env` starts any other 32-bit program so.
#[track_caller]
pub fn program(name: &str) -> PathBuf {
    let path = verbs_root().join("launchers").join(name);
    assert!(path.exists(), "Debian's 32-bit packages have no {name}");
    path
}

/// What `gcc` needs, in place of `-libverbs`, to build a 32-bit verbs program.
///
/// Start the result through `program("env")`.
pub fn gcc_arguments() -> Vec<OsString> {
    let libraries = verbs_root().join("usr/lib/i386-linux-gnu");
    let libibverbs = libraries.join("libibverbs.so.1");
    vec!["-m32".into(), libibverbs.into(), "-Wl,--allow-shlib-undefined".into()]
}
