//! Defining functions in front of libc's.

use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// The definition that comes after ours in the loader's order.
pub struct Next {
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Next {
    /// `name` ends with a zero byte.
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    pub fn address(&self) -> *mut c_void {
        let mut address = self.address.load(Relaxed);
        if address.is_null() {
            // SAFETY: the name ends with a zero byte.
            address = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr().cast::<c_char>()) };
            self.address.store(address, Relaxed);
        }
        address
    }
}

/// Exports each function under all of its names. The body is unsafe code that may rely on the C
/// function's contract, and calls the hidden definition as `next`.
///
/// The ABI lets unwinding through, since that is how a thread blocked in `read` is cancelled. A
/// variadic function is declared with its optional argument, which x86 passes the same way.
macro_rules! interpose {
    ($(fn $($name:ident)|+ ($($parameters:tt)*) -> $result:ty = |$next:ident| $body:expr;)*) => {
        $(interpose!(@each [$($name)+] ($($parameters)*) $result, $next, $body);)*
    };
    (@each [$($name:ident)+] $parameters:tt $result:ty, $next:ident, $body:expr) => {
        $(interpose!(@one $name $parameters $result, $next, $body);)+
    };
    (@one $name:ident ($($parameter:ident: $type:ty),*) $result:ty, $next:ident, $body:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($parameter: $type),*) -> $result {
            type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
            static NEXT: $crate::interpose::Next =
                $crate::interpose::Next::new(concat!(stringify!($name), "\0"));
            // SAFETY: the symbol has this signature, and the caller keeps the function's contract.
            unsafe {
                match std::mem::transmute::<*mut std::ffi::c_void, Option<Function>>(NEXT.address()) {
                    Some($next) => $body,
                    None => $crate::system::die(concat!("libc has no ", stringify!($name))),
                }
            }
        }
    };
}
