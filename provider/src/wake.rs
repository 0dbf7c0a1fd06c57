//! The descriptors that waits sleep on.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use gilboa_uverbs_abi::Plain;

use crate::Result;

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// # Safety
/// `result` is that of a call that opens a descriptor.
pub(crate) unsafe fn opened(result: libc::c_int) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    checked(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

pub(crate) fn set_nonblocking(fd: RawFd) -> io::Result<()> {
    // SAFETY: this form of `fcntl` takes no pointer.
    checked(unsafe { libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK) }).map(drop)
}

/// The next record of a non-blocking descriptor, if there is one. The end of the file is EIO.
pub(crate) fn read_record<T: Plain>(fd: RawFd) -> io::Result<Option<T>> {
    let mut record = T::new_zeroed();
    let bytes = record.as_mut_bytes();
    // SAFETY: the buffer is writable for its length.
    match checked(unsafe { libc::read(fd, bytes.as_mut_ptr().cast(), bytes.len()) } as libc::c_int)
    {
        Ok(0) => Err(io::Error::from_raw_os_error(libc::EIO)),
        Ok(_) => Ok(Some(record)),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(error),
    }
}

/// A descriptor that is readable from `raise` until `lower`.
#[derive(Debug)]
pub(crate) struct Flag(OwnedFd);

impl Flag {
    pub(crate) fn new() -> io::Result<Self> {
        // SAFETY: `eventfd` takes no pointer and opens a descriptor.
        unsafe { opened(libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK)) }.map(Self)
    }

    pub(crate) fn raise(&self) {
        // SAFETY: `eventfd_write` takes no pointer.
        unsafe { libc::eventfd_write(self.fd(), 1) };
    }

    pub(crate) fn lower(&self) {
        let _ = read_record::<u64>(self.fd());
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// A descriptor that is readable while any of `sources` is.
pub(crate) fn any_of(sources: &[RawFd]) -> io::Result<OwnedFd> {
    // SAFETY: `epoll_create1` takes no pointer and opens a descriptor.
    let set = unsafe { opened(libc::epoll_create1(libc::EPOLL_CLOEXEC)) }?;
    for &source in sources {
        let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
        // SAFETY: the event outlives the call.
        checked(unsafe {
            libc::epoll_ctl(set.as_raw_fd(), libc::EPOLL_CTL_ADD, source, &raw mut event)
        })?;
    }
    Ok(set)
}

/// Repeats `attempt` whenever one of `sources` is readable, until it gives something or time is up.
pub(crate) fn until<T, const N: usize>(
    sources: [RawFd; N],
    timeout: Duration,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        let (found, left) = (attempt()?, timeout.saturating_sub(start.elapsed()));
        if found.is_some() || left.is_zero() {
            return Ok(found);
        }
        let mut fds = sources.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
        let milliseconds = left.as_micros().div_ceil(1000).try_into().unwrap_or(libc::c_int::MAX);
        // SAFETY: the array outlives the call.
        match checked(unsafe { libc::poll(fds.as_mut_ptr(), N as libc::nfds_t, milliseconds) }) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error.into()),
            _ => {}
        }
    }
}
