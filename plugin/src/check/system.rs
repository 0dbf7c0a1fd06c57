//! The clock, threads, signals and kernel files, as code inside another program may use them.

use std::ffi::CStr;
use std::fmt::Display;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::time::Duration;
use std::{iter, mem, ptr, thread};

use libc::{c_int, c_void};

use super::fallible::string;
use super::process;

/// The time since boot, to a few milliseconds. Reading it takes no system call.
pub(super) fn now() -> Duration {
    // SAFETY: zeroes are a valid time, and the call gets a live one.
    let time = unsafe {
        let mut time: libc::timespec = mem::zeroed();
        libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time);
        time
    };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Lets another thread go on, for which the caller waits.
pub(super) fn pause() {
    thread::sleep(Duration::from_micros(20));
}

/// Never 0.
pub(super) fn this_thread() -> usize {
    // SAFETY: it takes no argument, and cannot fail.
    unsafe { libc::pthread_self() as usize }
}

pub(super) fn page_size() -> usize {
    // SAFETY: it takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The whole pages that hold `bytes`.
pub(super) fn pages_of(bytes: &Range<usize>) -> Range<usize> {
    let mask = page_size() - 1;
    bytes.start & !mask..bytes.end.saturating_add(mask) & !mask
}

pub(super) fn without_signals<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: zeroes are a valid set, and each call gets live ones.
    let before = unsafe {
        let (mut all, mut before) = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        before
    };
    let result = body();
    // SAFETY: the set is live.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut()) };
    result
}

/// Starts a thread that takes none of the program's signals, and says whether that worked.
pub(super) fn spawn(name: &CStr, run: extern "C" fn(*mut c_void) -> *mut c_void) -> bool {
    // SAFETY: the thread's id is used only once it is set, and before it is detached.
    without_signals(|| unsafe {
        let mut thread = mem::zeroed();
        let has_started = libc::pthread_create(&mut thread, ptr::null(), run, ptr::null_mut()) == 0;
        if has_started {
            libc::pthread_setname_np(thread, name.as_ptr());
            libc::pthread_detach(thread);
        }
        has_started
    })
}

/// Whether something waits to be read from `fd`, or comes within `milliseconds`.
pub(super) fn is_readable(fd: c_int, milliseconds: u8) -> bool {
    let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    let mut limit =
        libc::timespec { tv_sec: 0, tv_nsec: libc::c_long::from(milliseconds) * 1_000_000 };
    // SAFETY: there is one entry. The watcher would take libc's `poll` for a sleep of the program.
    unsafe { libc::syscall(libc::SYS_ppoll, &raw mut entry, 1, &raw mut limit, 0_usize, 0_usize) };
    entry.revents & libc::POLLIN != 0
}

/// The first result that `read` gives for a line of a file. Long lines are cut.
pub(super) fn find_line<T>(
    path: impl Display,
    mut read: impl FnMut(&str) -> Option<T>,
) -> Option<T> {
    let path = string(text!("{path}\0"));
    let path = CStr::from_bytes_with_nul(path.as_bytes()).ok()?;
    // SAFETY: the path is a C string.
    let file = unsafe { libc::open(path.as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC) };
    let (mut block, mut line, mut length, mut found) = ([0_u8; 1024], [0_u8; 256], 0, None);
    while found.is_none() {
        // SAFETY: the block has that length.
        let count = unsafe { libc::read(file, block.as_mut_ptr().cast(), block.len()) };
        let Ok(count @ 1..) = usize::try_from(count) else { break };
        found = block[..count].iter().find_map(|&byte| {
            if byte == b'\n' {
                let whole = &line[..mem::take(&mut length)];
                return read(whole.utf8_chunks().next().map_or("", |chunk| chunk.valid()));
            }
            if let Some(place) = line.get_mut(length) {
                (*place, length) = (byte, length + 1);
            }
            None
        });
    }
    // SAFETY: the descriptor is ours, or -1.
    unsafe { libc::close(file) };
    found
}

pub(super) fn each_line(path: impl Display, mut read: impl FnMut(&str)) {
    find_line(path, |line| -> Option<()> {
        read(line);
        None
    });
}

/// A line of `/proc/self/status`, as `parse` reads its first word.
pub(super) fn status<T>(key: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    find_line("/proc/self/status", |line| {
        parse(line.strip_prefix(key)?.strip_prefix(':')?.split_whitespace().next()?)
    })
}

/// The addresses and the rights at the start of a line of `/proc/self/maps`.
pub(super) fn mapping_of(line: &str) -> Option<(Range<usize>, &str)> {
    let mut words = line.split(' ');
    let (start, end) = words.next()?.split_once('-')?;
    let [start, end] = [start, end].map(|bound| usize::from_str_radix(bound, 16).ok());
    Some((start?..end?, words.next()?))
}

/// The soft limit on a resource, unless there is none.
pub(super) fn limit(resource: libc::__rlimit_resource_t) -> Option<u64> {
    let mut limit = libc::rlimit64 { rlim_cur: libc::RLIM64_INFINITY, rlim_max: 0 };
    // SAFETY: the structure is live.
    unsafe { libc::getrlimit64(resource, &mut limit) };
    (limit.rlim_cur != libc::RLIM64_INFINITY).then_some(limit.rlim_cur)
}

/// Copies pieces of the program's memory, given as starts and lengths, and says whether that filled
/// `into`. The kernel does it, since they may be unmapped or in use.
pub(super) fn read_memory<const N: usize>(pieces: [(usize, usize); N], into: &mut [u8]) -> bool {
    let from = pieces
        .map(|(at, iov_len)| libc::iovec { iov_base: ptr::without_provenance_mut(at), iov_len });
    let to = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    // SAFETY: `to` is the caller's buffer, and the kernel checks the other addresses.
    let count = unsafe { libc::process_vm_readv(process::id(), &to, 1, from.as_ptr(), N as _, 0) };
    count == into.len() as isize
}

pub(super) fn read_word(at: usize) -> Option<usize> {
    let mut word = [0; size_of::<usize>()];
    read_memory([(at, word.len())], &mut word).then(|| usize::from_ne_bytes(word))
}

/// Whether `is_wanted` takes one of this host's IPv4 addresses.
pub(super) fn has_address(is_wanted: impl Fn(Ipv4Addr) -> bool) -> bool {
    let mut first = ptr::null_mut();
    // SAFETY: the list is libc's until it is freed, and an address has the type of its family.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return false;
        }
        let entries = iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref());
        let is_found = entries.map(|entry| entry.ifa_addr).any(|address| {
            address.as_ref().is_some_and(|address| c_int::from(address.sa_family) == libc::AF_INET)
                && is_wanted(
                    (*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes().into(),
                )
        });
        libc::freeifaddrs(first);
        is_found
    }
}
