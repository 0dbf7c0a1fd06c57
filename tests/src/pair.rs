//! Runs the server and the clients of a stock verbs program, from inside a simulated run.

use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crate::simulator::device_names;
use crate::{DEADLINE, finish};

/// Below the ports that the kernel gives to outgoing connections.
const PORTS: std::ops::Range<u16> = 10_000..32_000;
const LISTEN: &str = "0A";

/// A server on the first card, which is killed if it is dropped while it runs.
pub struct Server {
    /// Its process.
    pub child: Child,
    port: u16,
    output: fs::File,
}

impl Server {
    /// Starts `program` with `arguments` on a free TCP port, and waits until it listens.
    #[track_caller]
    pub fn start(program: impl AsRef<OsStr>, arguments: &str) -> Self {
        let mut last_words = String::new();
        for _ in 0..5 {
            let (port, output) = (fastrand::u16(PORTS), tempfile::NamedTempFile::new().unwrap());
            let mut command = end(program.as_ref(), 0, port, arguments);
            let stream = output.as_file().try_clone().unwrap();
            command.stdin(Stdio::null()).stdout(stream.try_clone().unwrap()).stderr(stream);
            let child = command.spawn().unwrap_or_else(|error| {
                panic!("{command:?}: {error}; install ibverbs-utils and perftest")
            });
            let mut server = Self { child, port, output: output.reopen().unwrap() };
            if server.wait_until(Self::listens) {
                return server;
            }
            // Most likely another program had the port.
            last_words = server.printed();
        }
        panic!("{} {arguments} never listened:\n{last_words}", program.as_ref().display());
    }

    /// The command for a client of this server, on the second card.
    pub fn client(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = end(program.as_ref(), 1, self.port, arguments);
        command.arg("127.0.0.1");
        command
    }

    /// Waits for the server's end, and returns whether it succeeded and what it printed.
    pub fn outcome(mut self) -> (bool, String) {
        self.wait_until(|_| false);
        (self.child.wait().unwrap().success(), self.printed())
    }

    /// Waits until `condition` holds, or else until the server has ended.
    fn wait_until(&mut self, condition: impl Fn(&Self) -> bool) -> bool {
        let start = Instant::now();
        while self.child.try_wait().unwrap().is_none() {
            if condition(self) {
                return true;
            }
            assert!(start.elapsed() < DEADLINE / 2, "the server hangs:\n{}", self.printed());
            // Ever more seldom, since looking is dear in an emulated guest.
            let pause = start.elapsed() / 4;
            thread::sleep(pause.clamp(Duration::from_millis(3), Duration::from_millis(100)));
        }
        false
    }

    fn listens(&self) -> bool {
        let descriptors =
            fs::read_dir(format!("/proc/{}/fd", self.child.id())).into_iter().flatten().flatten();
        let files: Vec<_> =
            descriptors.filter_map(|entry| fs::read_link(entry.path()).ok()).collect();
        let sockets = ["tcp", "tcp6"]
            .map(|table| fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default());
        sockets.concat().lines().any(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, _, _, LISTEN, _, _, _, _, _, inode, ..] => {
                files.contains(&format!("socket:[{inode}]").into())
            }
            _ => false,
        })
    }

    fn printed(&mut self) -> String {
        let mut bytes = Vec::new();
        self.output.read_to_end(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn end(program: &OsStr, card: usize, port: u16, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command
        .args(["-d", &device_names()[card], "-p", &port.to_string()])
        .args(arguments.split_whitespace());
    command
}

/// Runs a server and a client with the same arguments, and fails unless both succeed.
/// Returns what the client and then the server printed.
#[track_caller]
pub fn succeeds(server: impl AsRef<OsStr>, client: impl AsRef<OsStr>, arguments: &str) -> String {
    let server = Server::start(server, arguments);
    let client = finish(&mut server.client(client, arguments)).succeeded();
    let (has_succeeded, printed) = server.outcome();
    assert!(has_succeeded, "the server of {} failed:\n{printed}", client.command);
    [client.stdout, client.stderr, printed].concat()
}
