//! BlueFlame: ConnectX takes a small WQE through write-combining memory, and need not fetch it.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use memmap2::MmapRaw;

use crate::uar::{device_page, sever};
use crate::{BiasedLock, Guard, Span, page_size};

const BLOCK: usize = 64;

/// One register of the page. Its two halves are used in turn.
#[derive(Debug)]
#[repr(align(64))]
pub struct BlueFlame {
    /// The address of the half to use next.
    next: BiasedLock<usize>,
    half: usize,
    map: Arc<MmapRaw>,
}

/// The blocks of a WQE, and a register that has room for them.
#[derive(Debug)]
pub struct Flame<'a> {
    register: &'a BlueFlame,
    /// At least one, and whole.
    blocks: Span<'a>,
}

impl BlueFlame {
    /// The first `bytes` of a WQE, if in whole blocks they fit its slot and half a register (X9).
    #[inline(always)]
    pub fn fit<'a>(&'a self, wqe: Span<'a>, bytes: u32) -> Option<Flame<'a>> {
        let last = (bytes as usize).checked_sub(1)? | (BLOCK - 1);
        (last < self.half).then_some(Flame { register: self, blocks: wqe.get(0, last + 1)? })
    }
}

impl Flame<'_> {
    /// Sends the WQE, which is complete in its ring (X10).
    #[inline(always)]
    pub fn send(self) {
        // SAFETY: no thread holds a register's lock outside this function.
        match unsafe { self.register.next.lock_if_biased() } {
            Some(next) => self.copy(next),
            None => Self::send_contended(self.register, self.blocks),
        }
    }

    #[cold]
    #[inline(never)]
    fn send_contended(register: &BlueFlame, blocks: Span<'_>) {
        Flame { register, blocks }.copy(register.next.lock());
    }

    /// X12: barrier, copy, flush and switch, all under the register's lock.
    #[inline(always)]
    fn copy(self, mut next: Guard<'_, usize>) {
        let to = std::ptr::with_exposed_provenance_mut(*next);
        // SAFETY: `fit` has checked the blocks, and that half a register holds them.
        unsafe { copy_fenced(self.blocks.start(), to, self.blocks.length()) };
        *next ^= self.register.half;
    }
}

/// Copies whole blocks in ascending word stores (X11), between two fences (X12). No simulator would
/// show what a compiler makes of that, so on x86-64 it has no say.
///
/// # Safety
/// Both ranges are aligned and valid for `bytes`, which is a multiple of a block and not 0.
#[inline(always)]
unsafe fn copy_fenced(from: *const u8, to: *mut u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller's promise. The offset counts up to 0, from the ranges' starts to their ends.
    unsafe {
        std::arch::asm!(
            "sfence",
            "2:",
            ".irp at, 0, 8, 16, 24, 32, 40, 48, 56",
            "mov {word}, [{from} + {offset} + \\at]",
            "mov [{to} + {offset} + \\at], {word}",
            ".endr",
            "add {offset}, 64",
            "jnz 2b",
            "sfence",
            from = in(reg) from.add(bytes),
            to = in(reg) to.add(bytes),
            offset = inout(reg) bytes.wrapping_neg() => _,
            word = out(reg) _,
            options(nostack),
        );
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        let (from, to) = (from.cast::<usize>(), to.cast::<usize>());
        crate::barrier::write_combining();
        for word in 0..bytes / size_of::<usize>() {
            // SAFETY: the caller's promise.
            unsafe { to.add(word).write_volatile(from.add(word).read_volatile()) };
        }
        crate::barrier::write_combining();
    }
}

/// The registers of a context.
#[derive(Debug, Default)]
pub struct BlueFlamePage(Vec<Arc<BlueFlame>>);

impl BlueFlamePage {
    /// Maps the second page of `device`, where the kernel reports `count` registers of `size`.
    pub fn map(device: BorrowedFd<'_>, size: usize, count: usize) -> io::Result<Self> {
        if !size.is_power_of_two() || !(2 * BLOCK..=page_size()).contains(&size) {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        let map = Arc::new(device_page(1).map_raw(device.as_raw_fd())?);
        let register = |index: usize| BlueFlame {
            next: BiasedLock::new(map.as_mut_ptr().expose_provenance() + index * size),
            half: size / 2,
            map: map.clone(),
        };
        Ok(Self((0..count.clamp(1, page_size() / size)).map(register).map(Arc::new).collect()))
    }

    /// Lets go of the device, like [`Uar::sever`](crate::Uar::sever).
    pub fn sever(&self) {
        self.0.iter().take(1).for_each(|register| sever(&register.map));
    }

    /// The register with the fewest users, for a QP to keep for life. `None` if there are none.
    pub fn least_used(&self) -> Option<Arc<BlueFlame>> {
        self.0.iter().min_by_key(|register| Arc::strong_count(register)).cloned()
    }
}
