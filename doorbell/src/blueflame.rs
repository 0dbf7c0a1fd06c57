//! BlueFlame: ConnectX takes a small WQE through write-combining memory, and need not fetch it.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use memmap2::MmapRaw;

use crate::uar::{device_page, sever};
use crate::{BiasedLock, Span, barrier, page_size};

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

impl BlueFlame {
    /// The largest WQE that it takes, in bytes (X9).
    pub fn capacity(&self) -> usize {
        self.half
    }

    /// Sends the first `bytes` of a WQE that is complete in its ring (X10).
    ///
    /// # Panics
    /// If they exceed the register or, in whole blocks, the WQE's slot.
    #[inline(always)]
    pub fn send(&self, wqe: Span<'_>, bytes: usize) {
        let bytes = (bytes + BLOCK - 1) & !(BLOCK - 1);
        let from = wqe.part(0, bytes).start().cast::<usize>();
        if bytes > self.half {
            crate::span::out_of_bounds();
        }
        // X12: barrier, copy, flush and switch, all under the register's lock.
        let mut next = self.next.lock();
        let to = std::ptr::with_exposed_provenance_mut::<usize>(*next);
        barrier::write_combining();
        // X11: whole blocks, in ascending word stores.
        const WORDS: usize = BLOCK / size_of::<usize>();
        let (mut from, mut to, end) = (from, to, from.wrapping_byte_add(bytes));
        while from != end {
            for word in 0..WORDS {
                // SAFETY: both ranges hold `bytes`, as checked above, and are aligned.
                unsafe { to.add(word).write_volatile(from.add(word).read_volatile()) };
            }
            (from, to) = (from.wrapping_add(WORDS), to.wrapping_add(WORDS));
        }
        barrier::write_combining();
        *next ^= self.half;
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
