//! Other processes on the same simulated cards.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::{env, io, process};

use gilboa_tests::DEADLINE;

const INDEX: &str = "GILBOA_TEST_PEER";

/// Carries numbers between a test and a peer.
pub struct Line(UnixStream);

impl Line {
    pub fn say(&self, value: impl Into<u64>) {
        (&self.0).write_all(&value.into().to_le_bytes()).unwrap();
    }

    #[track_caller]
    pub fn hear<T: TryFrom<u64, Error: std::fmt::Debug>>(&self) -> T {
        let mut bytes = [0; 8];
        (&self.0).read_exact(&mut bytes).expect("the other process is alive");
        u64::from_le_bytes(bytes).try_into().unwrap()
    }

    /// Returns once the other end has called this too.
    #[track_caller]
    pub fn meet(&self) {
        self.say(0_u8);
        assert_eq!(self.hear::<u64>(), 0);
    }
}

/// A copy of the running test, which is killed if it outlives this value.
pub struct Peer {
    pub line: Line,
    process: Child,
}

impl Peer {
    /// Starts `N` copies of the test. Each runs up to this call, then only `body` with its index.
    pub fn start<const N: usize>(body: impl FnOnce(usize, Line)) -> [Self; N] {
        if let Ok(index) = env::var(INDEX) {
            body(
                index.parse().unwrap(),
                Line(io::stdin().as_fd().try_clone_to_owned().unwrap().into()),
            );
            process::exit(0);
        }
        std::array::from_fn(|index| {
            let (near, far) = UnixStream::pair().unwrap();
            near.set_read_timeout(Some(DEADLINE)).unwrap();
            let mut command = Command::new(env::current_exe().unwrap());
            command.args(env::args_os().skip(1)).env(INDEX, index.to_string());
            Self { line: Line(near), process: command.stdin(OwnedFd::from(far)).spawn().unwrap() }
        })
    }

    /// Waits for it to pass.
    #[track_caller]
    pub fn join(mut self) {
        let status = self.process.wait().unwrap();
        assert!(status.success(), "a peer ended with {status}");
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}
