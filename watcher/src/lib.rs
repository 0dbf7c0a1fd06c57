//! Preloaded library that notices hopeless waits for `gilboa run --check`.
//!
//! A program that waits for a completion blocks in libc, where no provider sees it. This library
//! notes which thread waits on which completion channel, and passes every call on unchanged. The
//! plugin names the channels, reads the notes from a thread of its own, and does the judging.
//!
//! The calls here may come from signal handlers and may be cancelled, so they take no lock,
//! allocate nothing and hold nothing that needs dropping.

mod table;

use std::ffi::CStr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{mem, ptr, slice};

use libc::{c_int, c_void, epoll_event, fd_set, nfds_t, pollfd, size_t, ssize_t};

use table::{Wait, is_channel};

/// Defines C functions that note a wait, if they are given one, around the next definition.
macro_rules! interpose {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $wait:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            static NEXT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
            type Next = unsafe extern "C-unwind" fn($($type),*) -> $result;
            // SAFETY: libc defines this name with this type, and the arguments are the caller's.
            unsafe {
                let name = concat!(stringify!($name), "\0").as_bytes();
                let next = next_definition(&NEXT, CStr::from_bytes_with_nul_unchecked(name));
                let note = if table::has_channels() { $wait.and_then(table::enter) } else { None };
                let result = mem::transmute::<*mut c_void, Next>(next)($($argument),*);
                if let Some(note) = note {
                    table::leave(note);
                }
                result
            }
        }
    )*};
}

type Opaque = *mut c_void;

interpose! {
    read(fd: c_int, buffer: Opaque, count: size_t) -> ssize_t = among([fd].into_iter());
    __read_chk(fd: c_int, buffer: Opaque, count: size_t, room: size_t) -> ssize_t
        = among([fd].into_iter());
    poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int = polled(fds, count);
    __poll_chk(fds: *mut pollfd, count: nfds_t, timeout: c_int, room: size_t) -> c_int
        = polled(fds, count);
    ppoll(fds: *mut pollfd, count: nfds_t, timeout: Opaque, signals: Opaque) -> c_int
        = polled(fds, count);
    select(count: c_int, read: *mut fd_set, write: Opaque, except: Opaque, timeout: Opaque) -> c_int
        = selected(read, count, write);
    pselect(
        count: c_int, read: *mut fd_set, write: Opaque, except: Opaque, timeout: Opaque,
        signals: Opaque
    ) -> c_int = selected(read, count, write);
    epoll_wait(set: c_int, events: *mut epoll_event, count: c_int, timeout: c_int) -> c_int
        = (timeout != 0).then_some(Wait::Epoll(set));
    epoll_pwait(
        set: c_int, events: *mut epoll_event, count: c_int, timeout: c_int, signals: Opaque
    ) -> c_int = (timeout != 0).then_some(Wait::Epoll(set));
}

fn next_definition(cache: &AtomicPtr<c_void>, name: &CStr) -> *mut c_void {
    if cache.load(Ordering::Relaxed).is_null() {
        // SAFETY: the name is a C string.
        cache.store(unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }, Ordering::Relaxed);
    }
    cache.load(Ordering::Relaxed)
}

/// The wait on these descriptors, if one of them is a completion channel.
fn among(mut fds: impl Iterator<Item = c_int> + Clone) -> Option<Wait> {
    let channel = fds.clone().find(|fd| is_channel(*fd))?;
    Some(if fds.all(|fd| fd == channel) { Wait::Only(channel) } else { Wait::Among(channel) })
}

/// # Safety
/// `fds` is null or has `count` entries.
unsafe fn polled(fds: *const pollfd, count: nfds_t) -> Option<Wait> {
    // SAFETY: the caller's promise.
    let fds = (!fds.is_null()).then(|| unsafe { slice::from_raw_parts(fds, count as usize) })?;
    among(fds.iter().map(|entry| entry.fd).filter(|fd| *fd >= 0))
}

/// # Safety
/// `read` is null or has `count` bits.
unsafe fn selected(read: *const fd_set, count: c_int, write: Opaque) -> Option<Wait> {
    let count = if read.is_null() { 0 } else { count.min(libc::FD_SETSIZE as c_int) };
    // SAFETY: the caller's promise.
    match among((0..count).filter(|fd| unsafe { libc::FD_ISSET(*fd, read) }))? {
        Wait::Only(channel) if !write.is_null() => Some(Wait::Among(channel)),
        wait => Some(wait),
    }
}

/// libmlx5 refuses other cards without asking their provider, so only this library can tell.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_query_device(context: Opaque, attributes: Opaque) -> c_int {
    type Query = unsafe extern "C" fn(Opaque, Opaque) -> c_int;
    // SAFETY: the names are C strings, and the function has this type. A handle also finds a
    // library that was loaded privately.
    let result = unsafe {
        let library = libc::dlopen(c"libmlx5.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let library = if library.is_null() { libc::RTLD_NEXT } else { library };
        let query = libc::dlsym(library, c"mlx5dv_query_device".as_ptr());
        mem::transmute::<Opaque, Option<Query>>(query)
            .map_or(libc::EOPNOTSUPP, |query| query(context, attributes))
    };
    if result != 0 {
        table::tell_of_mlx5_query(context);
    }
    result
}
