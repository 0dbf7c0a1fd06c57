//! Lets a program under `gilboa run --sim` steer and inspect the fabric.
//!
//! Each request has its own connection: one [`Call`], then the reply's bytes until the end.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Bytes, Call, DIRECTORY_VARIABLE, SOCKET};

/// Where one of the caller's rings lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Ring {
    /// The cookie that the provider gave the kernel: the address of its `ibv_cq`, `ibv_qp` or `ibv_srq`.
    pub user_handle: u64,
    /// The address of the first entry.
    pub address: u64,
    /// How far that entry lies from the start of the queue's buffer.
    pub offset: u32,
    /// [`Ring::COMPLETION`], [`Ring::SEND`], [`Ring::RECEIVE`] or [`Ring::SHARED_RECEIVE`].
    pub kind: u32,
    /// The CQ, QP or SRQ number.
    pub number: u32,
    /// How many entries it has.
    pub entries: u32,
    /// Bytes from one entry to the next.
    pub stride: u32,
    /// Which card it is on, from 0.
    pub card: u32,
}

impl Ring {
    /// A CQ's ring.
    pub const COMPLETION: u32 = 0;
    /// A QP's send ring.
    pub const SEND: u32 = 1;
    /// A QP's receive ring.
    pub const RECEIVE: u32 = 2;
    /// An SRQ's ring.
    pub const SHARED_RECEIVE: u32 = 3;
}

/// Injects a fault, written as for `gilboa run --fault`. It is in force when this returns.
pub fn inject(fault: &str) -> io::Result<()> {
    if fault.len() > Bytes::CAPACITY {
        let limit = Bytes::CAPACITY;
        return Err(io::Error::other(format!("a fault is written in at most {limit} bytes")));
    }
    let complaint = ask(Call::Fault { text: Bytes::new(fault.as_bytes()) })?;
    match complaint.is_empty() {
        true => Ok(()),
        false => Err(io::Error::other(String::from_utf8_lossy(&complaint))),
    }
}

/// The JSON that `gilboa run --report` would write if the run ended now.
pub fn report() -> io::Result<String> {
    String::from_utf8(ask(Call::Report {})?).map_err(io::Error::other)
}

/// The rings of this process's queues.
pub fn rings() -> io::Result<Vec<Ring>> {
    let bytes = ask(Call::Rings {})?;
    Ok(bytes.chunks_exact(size_of::<Ring>()).flat_map(Ring::read_from_bytes).collect())
}

fn ask(call: Call) -> io::Result<Vec<u8>> {
    let directory = std::env::var_os(DIRECTORY_VARIABLE)
        .ok_or_else(|| io::Error::other("this works only under `gilboa run --sim`"))?;
    let mut socket = UnixStream::connect(Path::new(&directory).join(SOCKET))?;
    socket.write_all(call.encode().as_bytes())?;
    let mut reply = Vec::new();
    socket.read_to_end(&mut reply)?;
    Ok(reply)
}
