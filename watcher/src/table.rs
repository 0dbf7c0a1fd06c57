//! The notes that the plugin reads, and the three functions through which it does.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use libc::{c_int, c_void};

/// Channels with a higher descriptor, and waiting threads past this number, go unnoticed.
const DESCRIPTORS: usize = 1 << 16;
const THREADS: usize = 1024;

static HAS_CHANNELS: AtomicBool = AtomicBool::new(false);
static CHANNELS: [AtomicBool; DESCRIPTORS] = [const { AtomicBool::new(false) }; _];
/// Zero, or a thread id (32 bits), a kind of wait (2 bits) and a descriptor (30 bits).
static NOTES: [AtomicU64; THREADS] = [const { AtomicU64::new(0) }; _];
static ON_MLX5_QUERY: OnceLock<extern "C" fn(*mut c_void)> = OnceLock::new();

#[derive(Clone, Copy)]
pub(crate) enum Wait {
    /// Nothing but this channel can end the wait.
    Only(c_int),
    /// Other descriptors can end it too.
    Among(c_int),
    /// On whatever this epoll set holds.
    Epoll(c_int),
}

pub(crate) fn has_channels() -> bool {
    HAS_CHANNELS.load(Relaxed)
}

pub(crate) fn is_channel(fd: c_int) -> bool {
    CHANNELS.get(fd as usize).is_some_and(|flag| flag.load(Relaxed))
}

pub(crate) fn enter(wait: Wait) -> Option<&'static AtomicU64> {
    let (kind, fd) = match wait {
        Wait::Only(fd) => (0, fd),
        Wait::Among(fd) => (1, fd),
        Wait::Epoll(fd) => (2, fd),
    };
    // SAFETY: `gettid` takes no argument, and cannot fail.
    let thread = unsafe { libc::syscall(libc::SYS_gettid) } as u64;
    let note = thread << 32 | kind << 30 | fd as u64 & 0x3fff_ffff;
    NOTES.iter().find(|slot| slot.compare_exchange(0, note, Relaxed, Relaxed).is_ok())
}

pub(crate) fn leave(note: &AtomicU64) {
    note.store(0, Relaxed);
}

pub(crate) fn tell_of_mlx5_query(context: *mut c_void) {
    if let Some(tell) = ON_MLX5_QUERY.get() {
        tell(context);
    }
}

/// Says whether `fd` is a completion channel.
#[unsafe(no_mangle)]
extern "C" fn gilboa_watcher_set_channel(fd: c_int, is_channel: bool) {
    if let Some(flag) = CHANNELS.get(fd as usize) {
        flag.store(is_channel, Relaxed);
        HAS_CHANNELS.store(true, Relaxed);
    }
}

/// Calls `visit` with `state` and the thread, kind and descriptor of each wait. It returns whether
/// the thread lives: one that was cancelled, or left behind by `fork`, never takes its note back.
#[unsafe(no_mangle)]
extern "C" fn gilboa_watcher_each_wait(
    visit: extern "C" fn(*mut c_void, c_int, u32, c_int) -> bool,
    state: *mut c_void,
) {
    for slot in &NOTES {
        let note = slot.load(Relaxed);
        let (thread, kind, fd) = (note >> 32, note as u32 >> 30, note & 0x3fff_ffff);
        if note != 0 && !visit(state, thread as c_int, kind, fd as c_int) {
            _ = slot.compare_exchange(note, 0, Relaxed, Relaxed);
        }
    }
}

/// Has `tell` called with each context that `mlx5dv_query_device` refuses.
#[unsafe(no_mangle)]
extern "C" fn gilboa_watcher_on_mlx5_query(tell: extern "C" fn(*mut c_void)) {
    ON_MLX5_QUERY.get_or_init(|| tell);
}
