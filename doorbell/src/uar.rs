//! The card's own registers: the doorbell page and the clock.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

use crate::span::store_whole;
use crate::{barrier, page_size};

/// The options that map the `index`th page of a uverbs device.
pub(crate) fn device_page(index: usize) -> MmapOptions {
    let mut options = MmapOptions::new();
    options.offset((index * page_size()) as u64).len(page_size());
    options
}

/// Puts ordinary memory in a device page's place. A mapping keeps the device file open, and with it
/// every kernel object that the program has not destroyed.
pub(crate) fn sever(map: &MmapRaw) {
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let rights = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the range is `map`'s own, and stays mapped with no fewer rights.
    unsafe { libc::mmap(map.as_mut_ptr().cast(), map.len(), rights, flags, -1, 0) };
}

/// The page of doorbell registers. It is only ever stored to, each doorbell in one store (C3).
#[derive(Clone, Debug)]
pub struct Uar {
    start: *mut u8,
    map: Arc<MmapRaw>,
}

// SAFETY: the pointer is into `map`, and the card takes whole doorbells from any thread.
unsafe impl Send for Uar {}
// SAFETY: as above.
unsafe impl Sync for Uar {}

impl Uar {
    /// Maps the first page of `device`.
    pub fn map(device: BorrowedFd<'_>) -> io::Result<Self> {
        let map = device_page(0).map_raw(device.as_raw_fd())?;
        Ok(Self { start: map.as_mut_ptr(), map: Arc::new(map) })
    }

    /// Lets go of the device although clones live on. Their doorbells then go nowhere.
    pub fn sever(&self) {
        sever(&self.map);
    }

    /// Rings the 32-bit doorbell at `OFFSET`, after all earlier stores (C1).
    #[inline(always)]
    pub fn ring_32<const OFFSET: usize>(&self, value: u32) {
        const { assert!(OFFSET < 4096 && OFFSET.is_multiple_of(4)) };
        barrier::stores_before_stores();
        // SAFETY: the register is aligned and within the page.
        unsafe { self.start.add(OFFSET).cast::<u32>().write_volatile(value) }
    }

    /// Rings the 64-bit doorbell at `OFFSET`, after all earlier stores (C1).
    #[inline(always)]
    pub fn ring_64<const OFFSET: usize>(&self, value: u64) {
        const { assert!(OFFSET < 4096 && OFFSET.is_multiple_of(8)) };
        barrier::stores_before_stores();
        // SAFETY: the register is aligned and within the page.
        unsafe { store_whole(self.start.add(OFFSET).cast(), value) }
    }
}

/// ConnectX's free-running counter.
#[derive(Debug)]
pub struct Clock {
    map: MmapRaw,
    offset: usize,
}

impl Clock {
    /// Maps the clock, which the kernel says is at `offset` in its page.
    pub fn map(device: BorrowedFd<'_>, offset: u64) -> io::Result<Self> {
        let offset = (offset % page_size() as u64) as usize;
        if !offset.is_multiple_of(4) || offset + 8 > page_size() {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        Ok(Self { map: device_page(3).map_raw_read_only(device.as_raw_fd())?, offset })
    }

    /// Lets go of the device, like [`Uar::sever`].
    pub fn sever(&self) {
        sever(&self.map);
    }

    /// The count of cycles. The halves are read high, low, high, so a carry cannot tear it (X30).
    pub fn cycles(&self) -> u64 {
        let half = |offset: usize| {
            // SAFETY: `map` checked that both halves are aligned and within the page.
            let word = unsafe { self.map.as_ptr().add(offset).cast::<u32>().read_volatile() };
            u64::from(u32::from_be(word))
        };
        let [high, low, high_again] = [0, 4, 0].map(|offset| half(self.offset + offset));
        if high == high_again { high << 32 | low } else { high_again << 32 | half(self.offset + 4) }
    }
}
