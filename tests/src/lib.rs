//! What the end-to-end tests share. This file finds the command and runs things with a deadline;
//! tests of verbs start at [`rig`]. See docs/testing.md.

pub mod checked;
pub mod guest;
pub mod headers;
pub mod i686;
pub mod pair;
pub mod programs;
pub mod rig;
pub mod simulator;
pub mod tree;

use std::env;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

/// Every InfiniBand card of the simulator.
pub const CARDS: [&str; 6] = ["tavor", "arbel-compat", "arbel", "sinai", "connectx2", "connectx3"];
/// One card of each family.
pub const FAMILIES: [&str; 3] = ["tavor", "arbel", "connectx3"];
/// Long enough for any test on a loaded machine; it only turns a hang into a failure.
pub const DEADLINE: Duration = Duration::from_secs(240);

const INNER_CASE: &str = "GILBOA_TEST_CASE";

/// The `gilboa` executable: `$GILBOA`, or the one built in the same profile as this test.
pub fn gilboa_path() -> PathBuf {
    if let Some(path) = env::var_os("GILBOA") {
        return path.into();
    }
    let test = env::current_exe().expect("the test's own path");
    let path = test.ancestors().nth(2).expect("a target directory").join("gilboa");
    assert!(path.exists(), "{} is missing: run `cargo build` first", path.display());
    path
}

/// A command that starts `gilboa`.
pub fn gilboa() -> Command {
    Command::new(gilboa_path())
}

/// The root of the checkout.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the tests are in a workspace")
}

/// What a finished command left.
#[derive(Debug)]
pub struct Finished {
    /// The command line, for messages.
    pub command: String,
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Finished {
    /// Fails the test, showing both streams, unless the command succeeded.
    #[track_caller]
    pub fn succeeded(self) -> Self {
        let Self { command, status, stdout, stderr } = &self;
        assert!(status.success(), "{command}: {status}\n--- stdout\n{stdout}--- stderr\n{stderr}");
        self
    }
}

/// Runs `command` to its end, within [`DEADLINE`].
#[track_caller]
pub fn finish(command: &mut Command) -> Finished {
    finish_within(command, DEADLINE)
}

/// Runs `command` to its end. Past `limit`, kills its process group and fails the test.
#[track_caller]
pub fn finish_within(command: &mut Command, limit: Duration) -> Finished {
    let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().expect("a temporary file"));
    let share = |file: &File| file.try_clone().expect("a second descriptor");
    command.stdin(Stdio::null()).stdout(share(&stdout)).stderr(share(&stderr)).process_group(0);
    // Ctrl-C does not reach a group of its own. This costs a `fork`, which a copy must not make
    // unasked, since it may have memory registered.
    if !guest::is_copy() {
        // SAFETY: `prctl` takes no pointer here, and may be called between `fork` and `exec`.
        let end_with_the_test = || unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM) };
        // SAFETY: the closure makes that one call.
        unsafe {
            command.pre_exec(move || {
                end_with_the_test();
                Ok(())
            })
        };
    }
    let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let start = Instant::now();
    while child.try_wait().expect("a child").is_none() && start.elapsed() < limit {
        thread::sleep(Duration::from_millis(5));
    }
    let hung = child.try_wait().expect("a child").is_none();
    if hung {
        // SAFETY: `kill` takes no pointer, and the unreaped child still leads this group.
        unsafe { libc::kill(-(child.id() as i32), libc::SIGKILL) };
    }
    let status = child.wait().expect("a child");
    let [stdout, stderr] = [stdout, stderr].map(text_of);
    assert!(!hung, "{command:?} hung for {limit:?}\n--- stdout\n{stdout}--- stderr\n{stderr}");
    Finished { command: format!("{command:?}"), status, stdout, stderr }
}

fn text_of(mut file: File) -> String {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).expect("captured output");
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Runs `body` in a copy of the calling test, started as `gilboa run OPTIONS -- <this test>`.
///
/// The outer test gets what the copy left. Inside a copy the result is `None`, and `body` runs only
/// if the copy was started for these `options`, so one test may call this with several.
#[track_caller]
pub fn rerun_under(options: &[&str], body: impl FnOnce()) -> Option<Finished> {
    // A command that hangs in the copy should meet its own deadline first, and show its output.
    rerun_within(options, DEADLINE + DEADLINE / 4, body)
}

/// Like [`rerun_under`], for a copy that may take up to `limit`.
#[track_caller]
pub fn rerun_within(options: &[&str], limit: Duration, body: impl FnOnce()) -> Option<Finished> {
    let case = options.join(" ");
    if let Ok(wanted) = env::var(INNER_CASE) {
        if wanted == case {
            body();
        }
        return None;
    }
    let name = thread::current().name().expect("called on the test's own thread").to_owned();
    let mut command = gilboa();
    command.arg("run").args(options).arg("--").arg(env::current_exe().expect("the test's path"));
    command.args(["--exact", &name, "--include-ignored", "--nocapture"]).env(INNER_CASE, case);
    let finished = finish_within(&mut command, limit);
    let missed = finished.status.success() && !finished.stdout.contains("running 1 test");
    assert!(!missed, "the copy did not run {name}: {finished:?}");
    Some(finished)
}

/// Like [`rerun_under`], and fails the test unless the copy passes.
#[track_caller]
pub fn passes_under(options: &[&str], body: impl FnOnce()) {
    rerun_under(options, body).map(Finished::succeeded);
}
