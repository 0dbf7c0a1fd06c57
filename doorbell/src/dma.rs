//! A checked view of memory that the card may touch: a pointer and a length, never a reference.

use std::marker::PhantomData;
use std::ptr;

use crate::barrier;

/// Bytes that start on an 8-byte boundary, and that only this thread and the card can reach: like a
/// `&Cell`, a slice can be copied but not sent. An access that leaves the bytes, or is misaligned,
/// panics; with constant offsets those checks cost nothing.
#[derive(Clone, Copy, Debug)]
pub struct DmaSlice<'a> {
    start: *mut u8,
    length: usize,
    memory: PhantomData<&'a ()>,
}

impl DmaSlice<'_> {
    /// The `length` bytes at `start`.
    ///
    /// # Safety
    /// `start` is aligned to 8. For the slice's lifetime the bytes stay writable, no reference
    /// covers them, and no other thread writes them.
    #[inline(always)]
    pub unsafe fn new(start: *mut u8, length: usize) -> Self {
        Self { start, length, memory: PhantomData }
    }

    /// The first byte.
    #[inline(always)]
    pub fn start(self) -> *mut u8 {
        self.start
    }

    /// The first byte's address, as the kernel takes it.
    #[inline(always)]
    pub fn address(self) -> u64 {
        self.start as usize as u64
    }

    /// The number of bytes.
    #[inline(always)]
    pub fn length(self) -> usize {
        self.length
    }

    /// The `length` bytes from `offset` on.
    #[inline(always)]
    pub fn part(self, offset: usize, length: usize) -> Self {
        Self { start: self.range(offset, length, 8), length, ..self }
    }

    /// Like [`Self::part`], but `None` in place of a panic.
    #[inline(always)]
    pub fn get(self, offset: usize, length: usize) -> Option<Self> {
        if offset.checked_add(length)? > self.length || !offset.is_multiple_of(8) {
            std::hint::cold_path();
            return None;
        }
        Some(Self { start: self.start.wrapping_add(offset), length, ..self })
    }

    #[inline(always)]
    fn range(self, offset: usize, length: usize, alignment: usize) -> *mut u8 {
        match offset.checked_add(length) {
            Some(end) if end <= self.length && offset.is_multiple_of(alignment) => {
                self.start.wrapping_add(offset)
            }
            _ => out_of_bounds(),
        }
    }

    #[inline(always)]
    fn field<T>(self, offset: usize) -> *mut T {
        self.range(offset, size_of::<T>(), size_of::<T>()).cast()
    }

    /// One load of a byte that the card may be writing.
    #[inline(always)]
    pub fn load_u8(self, offset: usize) -> u8 {
        // SAFETY: `field` checked the bounds.
        unsafe { self.field::<u8>(offset).read_volatile() }
    }

    /// One load of eight bytes, in memory order.
    #[inline(always)]
    pub fn load_u64(self, offset: usize) -> u64 {
        // SAFETY: `field` checked bounds and alignment.
        unsafe { load_whole(self.field(offset)) }
    }

    /// Reads bytes that the card has handed over and no longer writes. Unlike a `load`, it costs
    /// nothing if the result goes unused.
    #[inline(always)]
    pub fn read<const N: usize>(self, offset: usize) -> [u8; N] {
        // SAFETY: `range` checked the bounds, and bytes need no alignment.
        unsafe { self.range(offset, N, 1).cast::<[u8; N]>().read() }
    }

    /// One store of a byte.
    #[inline(always)]
    pub fn store_u8(self, offset: usize, value: u8) {
        // SAFETY: `field` checked the bounds.
        unsafe { self.field::<u8>(offset).write_volatile(value) }
    }

    /// One store of four bytes, in memory order.
    #[inline(always)]
    pub fn store_u32(self, offset: usize, value: u32) {
        // SAFETY: `field` checked bounds and alignment.
        unsafe { self.field::<u32>(offset).write_volatile(value) }
    }

    /// One store of eight bytes, in memory order, on a 32-bit CPU too.
    #[inline(always)]
    pub fn store_u64(self, offset: usize, value: u64) {
        // SAFETY: `field` checked bounds and alignment.
        unsafe { store_whole(self.field(offset), value) }
    }

    /// Stores the word that makes all earlier stores the card's to read (C1).
    #[inline(always)]
    pub fn hand_over(self, offset: usize, value: u64) {
        barrier::stores_before_stores();
        self.store_u64(offset, value);
    }

    /// Writes words that the card does not look at yet, in any order and width.
    #[inline(always)]
    pub fn write<const N: usize>(self, offset: usize, words: [u64; N]) {
        // SAFETY: `range` checked bounds and alignment.
        unsafe { self.range(offset, N * 8, 8).cast::<[u64; N]>().write(words) }
    }

    /// Copies bytes that the card does not look at yet, if they fit. Up to 128 go without a call,
    /// in moves that may overlap each other but touch nothing outside the range.
    #[inline(always)]
    #[must_use = "nothing is copied if the bytes do not fit"]
    pub fn copy_in(self, offset: usize, bytes: &[u8]) -> Option<()> {
        let (from, length) = (bytes.as_ptr(), bytes.len());
        if offset.checked_add(length)? > self.length {
            std::hint::cold_path();
            return None;
        }
        // SAFETY: the destination lies in this slice, which no reference covers, and each arm stays
        // within `length`.
        unsafe {
            let to = self.start.add(offset);
            if length >= 16 {
                if length <= 32 {
                    move_both_ends::<16>(from, to, length);
                } else if length <= 64 {
                    move_both_ends::<32>(from, to, length);
                } else if length <= 128 {
                    move_both_ends::<64>(from, to, length);
                } else {
                    ptr::copy(from, to, length);
                }
            } else if length >= 8 {
                move_both_ends::<8>(from, to, length);
            } else if length >= 4 {
                move_both_ends::<4>(from, to, length);
            } else if length >= 2 {
                move_both_ends::<2>(from, to, length);
            } else if length == 1 {
                to.write(from.read());
            }
        }
        Some(())
    }
}

/// # Safety
/// Both ranges are apart, and valid for `length` bytes, which is from `N` to `2 * N`.
#[inline(always)]
unsafe fn move_both_ends<const N: usize>(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the first and the last `N` bytes lie within the ranges.
    unsafe {
        let last = length - N;
        ptr::copy_nonoverlapping(from, to, N);
        ptr::copy_nonoverlapping(from.add(last), to.add(last), N);
    }
}

/// Stores eight bytes at once, so that the card never sees a half (C3, A7).
///
/// # Safety
/// `place` is aligned and writable.
#[inline(always)]
pub(crate) unsafe fn store_whole(place: *mut u64, value: u64) {
    // SAFETY: the place is aligned and writable.
    unsafe {
        #[cfg(target_arch = "x86")]
        std::arch::asm!(
            "movq qword ptr [{}], {}",
            in(reg) place,
            in(xmm_reg) value,
            options(nostack, preserves_flags),
        );
        #[cfg(not(target_arch = "x86"))]
        place.write_volatile(value);
    }
}

/// # Safety
/// `place` is aligned and readable.
#[inline(always)]
unsafe fn load_whole(place: *const u64) -> u64 {
    let value;
    // SAFETY: the place is aligned and readable.
    unsafe {
        #[cfg(target_arch = "x86")]
        std::arch::asm!(
            "movq {}, qword ptr [{}]",
            out(xmm_reg) value,
            in(reg) place,
            options(nostack, preserves_flags, readonly),
        );
        #[cfg(not(target_arch = "x86"))]
        {
            value = place.read_volatile();
        }
    }
    value
}

#[cold]
#[inline(never)]
fn out_of_bounds() -> ! {
    panic!("an access left the memory that is shared with the card")
}
