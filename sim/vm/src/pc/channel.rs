//! What the host and the agent in the guest say to each other, over one virtio serial port.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

/// The most bytes of a stream that one message carries.
pub const CHUNK: usize = 32 << 10;
/// Far above the kernel's limit on a command line and environment, as JSON.
const LARGEST: usize = 64 << 20;

/// The command, and what it inherits.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub command: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub directory: OsString,
    pub host_name: Vec<u8>,
    pub user: u32,
    pub group: u32,
    pub groups: Vec<u32>,
    pub umask: u32,
    /// Whether standard output and standard error are terminals.
    pub terminals: [bool; 2],
    pub unprivileged: bool,
    pub memlock: Option<u64>,
}

/// One message. Each says who sends it.
#[derive(Debug, PartialEq)]
pub enum Message {
    /// Agent: the guest still runs. The first one says that it has started.
    Alive,
    /// Host: run this.
    Run(Box<Job>),
    /// Agent: the command's standard input has room.
    WantInput,
    /// Host: bytes of standard input, or none at its end.
    Input(Vec<u8>),
    /// Host: pass this signal on.
    Signal(i32),
    /// Agent: bytes of standard output.
    Output(Vec<u8>),
    /// Agent: bytes of standard error.
    Errors(Vec<u8>),
    /// Agent: the command's wait status. Its output and its files have reached the host.
    Ended(i32),
}

impl Message {
    /// Reads the next message.
    pub fn read(source: &mut impl Read) -> io::Result<Self> {
        let mut header = [0; 5];
        source.read_exact(&mut header)?;
        let [kind, length @ ..] = header;
        let length = u32::from_le_bytes(length) as usize;
        let garbled = || io::Error::new(io::ErrorKind::InvalidData, "a garbled message");
        if length > LARGEST {
            return Err(garbled());
        }
        let mut body = vec![0; length];
        source.read_exact(&mut body)?;
        let number = |body: Vec<u8>| body.try_into().map(i32::from_le_bytes).map_err(|_| garbled());
        Ok(match kind {
            b'a' => Self::Alive,
            b'r' => Self::Run(serde_json::from_slice(&body)?),
            b'w' => Self::WantInput,
            b'i' => Self::Input(body),
            b's' => Self::Signal(number(body)?),
            b'o' => Self::Output(body),
            b'e' => Self::Errors(body),
            b'x' => Self::Ended(number(body)?),
            _ => return Err(garbled()),
        })
    }

    fn encode(self) -> io::Result<Vec<u8>> {
        let (kind, body) = match self {
            Self::Alive => (b'a', Vec::new()),
            Self::Run(job) => (b'r', serde_json::to_vec(&job)?),
            Self::WantInput => (b'w', Vec::new()),
            Self::Input(bytes) => (b'i', bytes),
            Self::Signal(signal) => (b's', signal.to_le_bytes().into()),
            Self::Output(bytes) => (b'o', bytes),
            Self::Errors(bytes) => (b'e', bytes),
            Self::Ended(status) => (b'x', status.to_le_bytes().into()),
        };
        Ok([&[kind][..], &(body.len() as u32).to_le_bytes(), &body].concat())
    }
}

/// The sending end, which threads share.
#[derive(Clone)]
pub struct Sender(Arc<Mutex<dyn Write + Send>>);

impl Sender {
    pub fn new(sink: impl Write + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(sink)))
    }

    /// Sends `message` in one piece.
    pub fn send(&self, message: Message) -> io::Result<()> {
        let bytes = message.encode()?;
        self.0.lock().unwrap_or_else(PoisonError::into_inner).write_all(&bytes)
    }
}
