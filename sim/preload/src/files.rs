//! Operations on the fabric's open files.

use std::ffi::{c_int, c_long, c_ulong, c_void};

use gilboa_sim_wire::{Bytes, Call, FileKind, PageKind};
use libc::{off_t, off64_t, size_t, ssize_t};

use crate::channel::{self, Outcome};
use crate::descriptors::{self, File, fabric_file};
use crate::pages::{self, Page};
use crate::system::{self, PAGE, to_libc};
use crate::{fault, signals};

unsafe extern "C-unwind" {
    /// Declared here since cancelling the thread unwinds out of it.
    fn recv(socket: c_int, buffer: *mut c_void, length: size_t, flags: c_int) -> ssize_t;
    fn pause() -> c_int;
}

/// Opens the file `name` of `/dev/infiniband`.
pub fn open_device(name: &[u8], flags: c_int) -> c_int {
    let probe = name.as_ptr() as u64;
    let call = Call::Open { user: system::user(), probe, name: Bytes::new(name) };
    let result = channel::call(&call);
    if result == -i64::from(libc::EIO) {
        system::complain("cannot reach the simulated cards: their run is over, or another user's");
    }
    let descriptor = to_libc(result) as c_int;
    if descriptor >= 0 {
        channel::tie_to_fabric();
        system::control(descriptor, libc::F_SETFL, flags & libc::O_NONBLOCK);
        system::control(descriptor, libc::F_SETFD, c_int::from(flags & libc::O_CLOEXEC != 0));
    }
    descriptor
}

/// Sleeps until the fabric makes the file readable. The socket gives this the manners of a real
/// read: `O_NONBLOCK`, `SA_RESTART` and thread cancellation all work.
fn await_readable(descriptor: c_int) -> bool {
    let mut byte = 0u8;
    // SAFETY: the buffer holds the one byte asked for.
    match unsafe { recv(descriptor, (&raw mut byte).cast(), 1, libc::MSG_PEEK) } {
        0 => to_libc(-i64::from(libc::EIO)) >= 0,
        count => count > 0,
    }
}

fn blocking(descriptor: c_int, call: &Call) -> ssize_t {
    fault::flush_combined_stores();
    loop {
        match channel::attempt(call) {
            Outcome::Done(result) => return to_libc(result),
            Outcome::Wait if await_readable(descriptor) => {}
            // Another thread has closed the file since this call began. In Linux the call would
            // hold on to it, and wait for an event that cannot come.
            Outcome::Wait
                if std::io::Error::last_os_error().raw_os_error() == Some(libc::EBADF) =>
            {
                // SAFETY: it takes no argument.
                return unsafe { pause() } as ssize_t;
            }
            Outcome::Wait => return -1,
        }
    }
}

fn read_file(descriptor: c_int, file: File, buffer: *mut c_void, length: size_t) -> ssize_t {
    if file.kind == FileKind::Events && !await_readable(descriptor) {
        return -1;
    }
    blocking(
        descriptor,
        &Call::Read { file: file.id, address: buffer as u64, length: length as u64 },
    )
}

/// Maps a page of a card. `anonymous` makes a mapping with the access that it is given.
fn map_file(
    file: File,
    length: size_t,
    protection: c_int,
    offset: i64,
    anonymous: impl FnOnce(c_int) -> *mut c_void,
) -> *mut c_void {
    let length = length.next_multiple_of(PAGE) as u64;
    let call =
        Call::Map { file: file.id, offset: offset as u64, length, protection: protection as u64 };
    let Some(kind) = PageKind::from_code(to_libc(channel::call(&call)) as u64) else {
        return libc::MAP_FAILED;
    };
    let page = anonymous(match kind {
        PageKind::Passive => libc::PROT_READ | libc::PROT_WRITE,
        PageKind::Doorbells | PageKind::BlueFlame => libc::PROT_READ,
        PageKind::Clock => libc::PROT_NONE,
    });
    if page != libc::MAP_FAILED && kind != PageKind::Passive {
        signals::catch_faults();
        pages::set(page as usize, Page::Card { file: file.id, kind });
    }
    page
}

/// Makes the status of a device file's socket look like that of a character device.
macro_rules! disguise {
    ($result:expr, $descriptor:expr, $status:expr) => {{
        let result = $result;
        if let (0, Some(file @ File { kind: FileKind::Device, .. })) =
            (result, fabric_file($descriptor))
        {
            (*$status).st_mode = libc::S_IFCHR | 0o666;
            (*$status).st_rdev = file.device.into();
        }
        result
    }};
}

/// Generic ioctls such as `FIONBIO`, which the socket serves as well as a device would.
const fn is_generic(request: c_ulong) -> bool {
    request >> 8 == b'T' as c_ulong
}

interpose! {
    fn read(descriptor: c_int, buffer: *mut c_void, length: size_t) -> ssize_t = |next| {
        match fabric_file(descriptor) {
            Some(file) => read_file(descriptor, file, buffer, length),
            None => next(descriptor, buffer, length),
        }
    };
    fn __read_chk(descriptor: c_int, buffer: *mut c_void, length: size_t, room: size_t) -> ssize_t = |next| {
        match fabric_file(descriptor) {
            Some(file) if length <= room => read_file(descriptor, file, buffer, length),
            _ => next(descriptor, buffer, length, room),
        }
    };
    fn write(descriptor: c_int, buffer: *const c_void, length: size_t) -> ssize_t = |next| {
        let Some(file) = fabric_file(descriptor) else { return next(descriptor, buffer, length) };
        let (address, length) = (buffer as u64, length as u64);
        blocking(descriptor, &Call::Write { file: file.id, address, length, user: system::user() })
    };
    fn ioctl(descriptor: c_int, request: c_ulong, argument: *mut c_void) -> c_int = |next| {
        match fabric_file(descriptor) {
            Some(file) if !is_generic(request) => {
                let (request, argument) = (u64::from(request as u32), argument as u64);
                blocking(descriptor, &Call::Ioctl { file: file.id, request, argument }) as c_int
            }
            _ => next(descriptor, request, argument),
        }
    };
    fn close(descriptor: c_int) -> c_int = |next| {
        let file = fabric_file(descriptor);
        let result = next(descriptor);
        if let Some(file) = file {
            channel::call(&Call::Closed { file: file.id });
        }
        result
    };

    fn dup(original: c_int) -> c_int = |next| descriptors::duplicated(original, next(original));
    fn dup2(original: c_int, copy: c_int) -> c_int = |next| {
        descriptors::duplicated(original, next(original, copy))
    };
    fn dup3(original: c_int, copy: c_int, flags: c_int) -> c_int = |next| {
        descriptors::duplicated(original, next(original, copy, flags))
    };
    fn fcntl | fcntl64(descriptor: c_int, command: c_int, argument: c_long) -> c_int = |next| {
        let result = next(descriptor, command, argument);
        match command {
            libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => descriptors::duplicated(descriptor, result),
            _ => result,
        }
    };

    fn fstat(descriptor: c_int, status: *mut libc::stat) -> c_int = |next| {
        disguise!(next(descriptor, status), descriptor, status)
    };
    fn fstat64(descriptor: c_int, status: *mut libc::stat64) -> c_int = |next| {
        disguise!(next(descriptor, status), descriptor, status)
    };
    fn __fxstat(version: c_int, descriptor: c_int, status: *mut libc::stat) -> c_int = |next| {
        disguise!(next(version, descriptor, status), descriptor, status)
    };
    fn __fxstat64(version: c_int, descriptor: c_int, status: *mut libc::stat64) -> c_int = |next| {
        disguise!(next(version, descriptor, status), descriptor, status)
    };

    fn munmap(address: *mut c_void, length: size_t) -> c_int = |next| {
        pages::forget(address as usize, length);
        next(address, length)
    };
}

macro_rules! interpose_mmap {
    ($name:ident, $offset:ty) => {
        interpose! {
            fn $name(
                address: *mut c_void, length: size_t, access: c_int, flags: c_int, descriptor: c_int, offset: $offset
            ) -> *mut c_void = |next| {
                match fabric_file(descriptor).filter(|_| flags & libc::MAP_ANONYMOUS == 0) {
                    Some(file) => map_file(file, length, access, i64::from(offset), |access| {
                        next(address, length, access, flags | libc::MAP_ANONYMOUS, -1, 0)
                    }),
                    None => next(address, length, access, flags, descriptor, offset),
                }
            };
        }
    };
}
interpose_mmap!(mmap, off_t);
interpose_mmap!(mmap64, off64_t);

// UCX overwrites the code of the first `mmap` and `munmap` that it finds, which may be ours, and
// then makes those calls through `syscall`.
#[cfg(target_arch = "x86_64")]
interpose! {
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long = |next| {
        let maps_a_file = number == libc::SYS_mmap && d as c_int & libc::MAP_ANONYMOUS == 0;
        if let Some(file) = maps_a_file.then(|| fabric_file(e as c_int)).flatten() {
            let flags = d | libc::MAP_ANONYMOUS as usize;
            let anonymous = |access| next(number, a, b, access as usize, flags, usize::MAX, 0) as _;
            return map_file(file, b, c as c_int, f as i64, anonymous) as c_long;
        }
        if number == libc::SYS_munmap {
            pages::forget(a, b);
        }
        next(number, a, b, c, d, e, f)
    };
}
