//! What the lock and the hand-over need of the CPU and the kernel. The loom tests put a model in
//! this module's place.

use std::arch::asm;
use std::sync::OnceLock;
pub(crate) use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::atomic::{Ordering, compiler_fence};

const PRIVATE_EXPEDITED: libc::c_int = 1 << 3;
const REGISTER_PRIVATE_EXPEDITED: libc::c_int = 1 << 4;

/// How often one thread takes a lock in a row before a revoked bias is first granted again.
pub(crate) const FIRST_PATIENCE: u32 = 1 << 12;

static REGISTERED: OnceLock<bool> = OnceLock::new();

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: `membarrier` takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Registers the process for `membarrier`, which can take milliseconds. Until it has, and where the
/// kernel refuses, a [`BiasedLock`](crate::BiasedLock) is an ordinary one.
pub fn prepare_biased_locks() {
    REGISTERED.get_or_init(|| membarrier(REGISTER_PRIVATE_EXPEDITED));
}

pub(crate) fn bias_available() -> bool {
    REGISTERED.get() == Some(&true)
}

/// With [`heavy_fence`] on the other side, this acts as a full fence.
#[inline(always)]
pub(crate) fn light_fence() {
    compiler_fence(Ordering::SeqCst);
}

/// Makes every running thread of the process pass a full fence.
pub(crate) fn heavy_fence() {
    if !membarrier(PRIVATE_EXPEDITED) {
        // A sandbox that came later has taken the call away. A store waits in a CPU's buffer for
        // microseconds at most, and a timer tick or a switch of threads empties it.
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}

/// The thread pointer. `thread_local!` would call the loader from a shared library.
#[inline(always)]
pub(crate) fn thread_identity() -> usize {
    let pointer;
    // SAFETY: the ELF TLS ABI keeps the thread pointer there, unchanged for a thread's life.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, fs:0", out(reg) pointer, options(nostack, preserves_flags, nomem, pure));
        #[cfg(target_arch = "x86")]
        asm!("mov {}, gs:0", out(reg) pointer, options(nostack, preserves_flags, nomem, pure));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, preserves_flags, nomem, pure));
    }
    pointer
}

/// Waits a little, and longer as `round` grows; at last it lets a descheduled holder run.
pub(crate) fn back_off(round: u32) {
    if round < 10 {
        (0..1 << round.min(6)).for_each(|_| std::hint::spin_loop());
    } else {
        std::thread::yield_now();
    }
}

/// Hides from the compiler how `pointer` was computed, or else it keeps all the parts in registers.
#[inline(always)]
pub(crate) fn folded<T>(mut pointer: *mut T) -> *mut T {
    // SAFETY: it does nothing.
    #[expect(clippy::pointers_in_nomem_asm_block, reason = "nothing is read through it")]
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) pointer, options(nostack, preserves_flags, nomem, pure));
    }
    pointer
}
