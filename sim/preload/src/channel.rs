//! Connections to the fabric. A thread borrows one for the length of a call.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::{mem, process, thread};

use gilboa_sim_wire::{Answer, Call, FileKind, Frame, SOCKET};
use zerocopy::{FromZeros, IntoBytes};

use crate::{descriptors, pages, paths, system};

/// Our descriptors stay clear of the low numbers, which shells and daemons assign by hand.
const FIRST_DESCRIPTOR: c_int = 700;
const F_SETSIG: c_int = 10;

/// A socket, which the program may close behind our back; its inode number tells.
struct Connection {
    busy: AtomicBool,
    descriptor: AtomicI32,
    inode: AtomicU32,
}

static POOL: [Connection; 16] = [const { Connection::closed() }; 16];
static LIFELINE: Connection = Connection::closed();
/// The process that the connections belong to. A child of `vfork` shares them and must not call.
static OWNER: AtomicU32 = AtomicU32::new(0);

impl Connection {
    const fn closed() -> Self {
        Self {
            busy: AtomicBool::new(false),
            descriptor: AtomicI32::new(-1),
            inode: AtomicU32::new(0),
        }
    }

    fn socket(&self) -> Option<c_int> {
        let descriptor = self.descriptor.load(Relaxed);
        let is_ours =
            descriptor >= 0 && system::socket_inode(descriptor)? == self.inode.load(Relaxed);
        is_ours.then_some(descriptor)
    }

    fn open(&self) -> Option<c_int> {
        let descriptor = connect()?;
        self.inode.store(system::socket_inode(descriptor)?, Relaxed);
        self.descriptor.store(descriptor, Relaxed);
        Some(descriptor)
    }

    fn close(&self) {
        if let Some(descriptor) = self.socket() {
            system::close(descriptor);
        }
        self.descriptor.store(-1, Relaxed);
    }
}

/// Drops what was inherited from a parent process.
pub fn adopt_process() {
    OWNER.store(process::id(), Relaxed);
    for connection in POOL.iter().chain([&LIFELINE]) {
        connection.close();
        connection.busy.store(false, Relaxed);
    }
}

/// Has the kernel kill this process when the fabric ends, or it would poll its CQs for ever.
pub fn tie_to_fabric() {
    if LIFELINE.busy.swap(true, Relaxed) {
        return;
    }
    if let Some(socket) = system::keeping_errno(|| LIFELINE.open()) {
        system::control(socket, libc::F_SETOWN, process::id() as c_int);
        system::control(socket, F_SETSIG, libc::SIGKILL);
        system::control(socket, libc::F_SETFL, libc::O_ASYNC);
    }
}

fn connect() -> Option<c_int> {
    // SAFETY: zeros are a valid address structure.
    let mut address: libc::sockaddr_un = unsafe { mem::zeroed() };
    address.sun_family = libc::AF_UNIX as libc::sa_family_t;
    paths::join(
        address.sun_path.as_mut_bytes(),
        &[paths::fabric_directory()?, b"/", SOCKET.as_bytes()],
    )?;
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut peer_size = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: each pointer comes with the size of what it points to.
    let socket = unsafe {
        let kind = libc::SOCK_STREAM | libc::SOCK_CLOEXEC;
        let socket = libc::syscall(libc::SYS_socket, libc::AF_UNIX, kind, 0) as c_int;
        if libc::syscall(libc::SYS_connect, socket, &raw const address, size_of_val(&address)) != 0
        {
            system::close(socket);
            return None;
        }
        let place = (&raw mut peer).cast();
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut peer_size);
        // Yama lets only ancestors at our memory, and what `sshd` starts is no descendant.
        libc::prctl(libc::PR_SET_PTRACER, peer.pid as libc::c_ulong);
        socket
    };
    match system::control(socket, libc::F_DUPFD_CLOEXEC, FIRST_DESCRIPTOR) {
        -1 => Some(socket),
        moved => {
            system::close(socket);
            Some(moved)
        }
    }
}

/// How a call ended.
pub enum Outcome {
    /// With a count or a negated errno.
    Done(i64),
    /// It must be made again once its file is readable.
    Wait,
}

/// Makes a call that never waits, and returns a count or a negated errno.
pub fn call(call: &Call) -> i64 {
    match attempt(call) {
        Outcome::Done(result) => result,
        Outcome::Wait => -i64::from(libc::EAGAIN),
    }
}

/// Makes a call. If the fabric cannot be reached, it fails with EIO, like a card that is gone.
pub fn attempt(call: &Call) -> Outcome {
    let outcome = system::keeping_errno(|| system::uninterrupted(|| on_a_connection(call)));
    outcome.unwrap_or(Outcome::Done(-i64::from(libc::EIO)))
}

fn on_a_connection(call: &Call) -> Option<Outcome> {
    if OWNER.load(Relaxed) != process::id() {
        return None;
    }
    loop {
        // A process that has dropped its privileges cannot connect again, but may share.
        let mut worth_waiting = false;
        for connection in &POOL {
            if connection.busy.swap(true, Acquire) {
                worth_waiting |= connection.descriptor.load(Relaxed) >= 0;
                continue;
            }
            let socket = connection.socket().or_else(|| connection.open());
            let outcome = socket.and_then(|socket| converse(socket, call));
            if outcome.is_none() {
                connection.close();
            }
            connection.busy.store(false, Release);
            if socket.is_some() {
                return outcome;
            }
        }
        if !worth_waiting {
            return None;
        }
        thread::yield_now();
    }
}

fn converse(socket: c_int, call: &Call) -> Option<Outcome> {
    let mut frame = call.encode();
    loop {
        if system::send(socket, frame.as_bytes()) != size_of::<Frame>() as isize {
            return None;
        }
        let attached = receive(socket, &mut frame)?;
        let (value, extra) = match Answer::decode(&frame)? {
            Answer::Done { result } => return Some(Outcome::Done(result as i64)),
            Answer::Wait {} => return Some(Outcome::Wait),
            request => oblige(request, attached),
        };
        frame = Call::Returned { value: value as u64, extra }.encode();
    }
}

/// Does what the fabric asks in the middle of a call.
fn oblige(request: Answer, attached: Option<c_int>) -> (i64, u64) {
    let failure = |errno: c_int| -i64::from(errno);
    let value = match request {
        Answer::Install { kind, device } => match (attached, FileKind::from_code(kind)) {
            (Some(descriptor), Some(kind))
                if descriptors::mark(descriptor, kind, device as u32) =>
            {
                descriptor.into()
            }
            _ => {
                attached.into_iter().for_each(system::close);
                failure(libc::EMFILE)
            }
        },
        Answer::Identify { descriptor } => match system::status(descriptor as c_int) {
            Some(status) => return ((status.st_ino & i64::MAX as u64) as i64, status.st_dev),
            None => failure(libc::EBADF),
        },
        Answer::Quieten { file } => descriptors::find(file).is_some_and(system::discard).into(),
        Answer::Pin { address, length, writable } => {
            match (address.try_into(), length.try_into()) {
                (Ok(address), Ok(length)) if pages::populate(address, length, writable != 0) => 0,
                _ => failure(libc::EFAULT),
            }
        }
        Answer::Watch { address, length } => {
            pages::watch(address as usize, length as usize);
            0
        }
        Answer::Unwatch { address, length } => {
            pages::unwatch(address as usize, length as usize);
            0
        }
        Answer::Done { .. } | Answer::Wait {} => 0,
    };
    (value, 0)
}

/// Reads one frame, and returns the descriptor that came with it, if any.
fn receive(socket: c_int, frame: &mut Frame) -> Option<Option<c_int>> {
    #[repr(C)]
    struct Rights {
        header: libc::cmsghdr,
        descriptor: c_int,
    }
    frame.zero();
    let length = size_of::<Frame>();
    let mut part = libc::iovec { iov_base: (&raw mut *frame).cast::<c_void>(), iov_len: length };
    // SAFETY: zeros are valid for both structures, and the header points at live buffers.
    unsafe {
        let mut rights: Rights = mem::zeroed();
        let mut message: libc::msghdr = mem::zeroed();
        message.msg_iov = &raw mut part;
        message.msg_iovlen = 1;
        message.msg_control = (&raw mut rights).cast();
        message.msg_controllen = size_of::<Rights>();
        let flags = libc::MSG_WAITALL | libc::MSG_CMSG_CLOEXEC;
        let count = libc::syscall(libc::SYS_recvmsg, socket, &raw mut message, flags);
        (count as usize == length)
            .then_some((message.msg_controllen > 0).then_some(rights.descriptor))
    }
}
