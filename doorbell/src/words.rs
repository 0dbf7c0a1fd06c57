//! Loads and stores in an array of atomics whose first element is a count.
//!
//! LLVM assumes that any atomic access, even a relaxed one, changes all memory, so a loop that posts
//! would load its queue's every field anew each time. On x86-64 a plain `mov` already acquires and
//! releases, and written in assembly it is known not to touch what the caller has borrowed.

use std::sync::atomic::Ordering;

use crate::sync::{AtomicU32, AtomicU64};

/// For all methods, `first` must point to a live array that has the element in question.
pub(crate) trait Words {
    type Value;

    unsafe fn count(first: *const Self, order: Ordering) -> Self::Value;
    unsafe fn set_count(first: *const Self, value: Self::Value, order: Ordering);
    /// The relaxed load of the element `1 + index`.
    unsafe fn get(first: *const Self, index: usize) -> Self::Value;
    /// The relaxed store to the element `1 + index`.
    unsafe fn set(first: *const Self, index: usize, value: Self::Value);
}

/// Evaluates `$atomic`, or on x86-64 the instruction that stands for it, which gives `$result`. The
/// loom tests compile this file themselves, and need the atomics.
macro_rules! access {
    ($atomic:expr, [$($text:expr),+], ($($operands:tt)*) $(=> $result:ident)?) => {{
        #[cfg(all(target_arch = "x86_64", not(test)))]
        // SAFETY: the caller's promise, and an aligned `mov` is atomic.
        unsafe {
            $(let $result;)?
            std::arch::asm!(
                concat!($($text),+),
                $($operands)*,
                $($result = lateout(reg) $result,)?
                options(nostack, preserves_flags),
            );
            $($result)?
        }
        #[cfg(not(all(target_arch = "x86_64", not(test))))]
        // SAFETY: the caller's promise.
        unsafe {
            $atomic
        }
    }};
}

macro_rules! words {
    ($atomic:ident, $value:ident, $width:literal, $size:literal) => {
        impl Words for $atomic {
            type Value = $value;

            #[inline(always)]
            unsafe fn count(first: *const Self, _order: Ordering) -> $value {
                access!(
                    (*first).load(_order),
                    ["mov {value:", $width, "}, [{0}]"],
                    (in(reg) first) => value
                )
            }

            #[inline(always)]
            unsafe fn set_count(first: *const Self, value: $value, _order: Ordering) {
                access!(
                    (*first).store(value, _order),
                    ["mov [{0}], {1:", $width, "}"],
                    (in(reg) first, in(reg) value)
                )
            }

            #[inline(always)]
            unsafe fn get(first: *const Self, index: usize) -> $value {
                access!(
                    (*first.add(1 + index)).load(Ordering::Relaxed),
                    ["mov {value:", $width, "}, [{0} + {1} * ", $size, " + ", $size, "]"],
                    (in(reg) first, in(reg) index) => value
                )
            }

            #[inline(always)]
            unsafe fn set(first: *const Self, index: usize, value: $value) {
                access!(
                    (*first.add(1 + index)).store(value, Ordering::Relaxed),
                    ["mov [{0} + {1} * ", $size, " + ", $size, "], {2:", $width, "}"],
                    (in(reg) first, in(reg) index, in(reg) value)
                )
            }
        }
    };
}

words!(AtomicU32, u32, "e", 4);
words!(AtomicU64, u64, "r", 8);
