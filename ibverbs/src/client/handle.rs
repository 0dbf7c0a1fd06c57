//! Ownership of C objects, and the error conventions of libibverbs.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use libc::c_int;

use crate::{ibv_context, verbs_context};

/// Something that must outlive an object.
pub(super) type Parent = Arc<dyn Send + Sync>;
type Destructor<T> = unsafe extern "C" fn(*mut T) -> c_int;

/// A live C object, destroyed on drop and before its parents.
pub(super) struct Handle<T> {
    raw: *mut T,
    destructor: Option<Destructor<T>>,
    _parents: Vec<Parent>,
}

// SAFETY: verbs objects are thread-safe. The constructors that waive this are `unsafe`.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes what `constructor` returns. A failure that sets no errno shows as error 0.
    pub fn new(
        constructor: impl FnOnce() -> *mut T,
        destructor: Destructor<T>,
        parents: Vec<Parent>,
    ) -> io::Result<Arc<Self>> {
        // SAFETY: the thread's errno is always writable.
        unsafe { *libc::__errno_location() = 0 };
        let raw = constructor();
        if raw.is_null() {
            return Err(io::Error::last_os_error());
        }
        Ok(Arc::new(Self { raw, destructor: Some(destructor), _parents: parents }))
    }

    pub fn raw(&self) -> *mut T {
        self.raw
    }

    pub fn destroy(self: Arc<Self>) -> io::Result<()> {
        let mut handle =
            Arc::into_inner(self).ok_or_else(|| io::Error::other("still referred to"))?;
        handle.release()
    }

    fn release(&mut self) -> io::Result<()> {
        if let Some(destructor) = self.destructor {
            // SAFETY: the object is live, and this is its last owner.
            check(unsafe { destructor(self.raw) })?;
        }
        self.destructor = None;
        Ok(())
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        if self.release().is_err() {
            // The object lives on, and the card may still use its memory.
            std::mem::forget(std::mem::take(&mut self._parents));
        }
    }
}

/// Declares a resource: a counted reference to one C object.
macro_rules! resource {
    ($(#[$doc:meta])* $name:ident($c:ty) $({ $($field:ident: $type:ty),* })?) => {
        $(#[$doc])*
        #[derive(Clone)]
        pub struct $name {
            pub(super) handle: std::sync::Arc<$crate::client::handle::Handle<$c>>,
            $($(pub(super) $field: $type,)*)?
        }

        impl $name {
            /// The C object, which stays in place while `self` lives.
            pub fn raw(&self) -> *mut $c {
                self.handle.raw()
            }

            /// Destroys the object like a drop, but reports a failure, after which it tries once
            /// more. No clone and no dependent resource may be left.
            pub fn destroy(self) -> std::io::Result<()> {
                self.handle.destroy()
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(out, "{}({:p})", stringify!($name), self.raw())
            }
        }
    };
}

/// A member of a resource's C object.
macro_rules! member {
    ($resource:expr, $($field:ident).+) => {{
        let raw = $resource.raw();
        // SAFETY: the resource keeps its object live.
        unsafe { (*raw).$($field).+ }
    }};
}

/// The function in a slot of a context's extended table, or EOPNOTSUPP.
macro_rules! extended {
    ($context:expr, $slot:ident) => {{
        let table = $crate::client::handle::extension($context);
        // SAFETY: since rdma-core 28 every context ends a table with all of these slots.
        unsafe { (*table).$slot }.ok_or_else($crate::client::handle::unsupported)
    }};
}

/// The function in a slot of the inline table of a resource's context.
macro_rules! operation {
    ($resource:expr, $slot:ident) => {{
        let context = $crate::client::handle::member!($resource, context);
        // SAFETY: the resource keeps its context live.
        unsafe { (*context).ops.$slot }.expect("libibverbs fills every slot")
    }};
}

pub(super) use {extended, member, operation, resource};

pub(super) fn extension(context: *mut ibv_context) -> *mut verbs_context {
    context.wrapping_byte_sub(std::mem::offset_of!(verbs_context, context)).cast()
}

pub(super) fn unsupported() -> io::Error {
    io::Error::from_raw_os_error(libc::EOPNOTSUPP)
}

/// Reads a result that is zero, an errno, or negative with errno set.
pub(super) fn check(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(result)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Whether `fd` has something to read within `limit`.
pub(super) fn readable(fd: c_int, limit: Duration) -> io::Result<bool> {
    let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    let milliseconds = c_int::try_from(limit.as_millis()).unwrap_or(c_int::MAX);
    loop {
        // SAFETY: one valid entry.
        let ready = unsafe { libc::poll(&mut entry, 1, milliseconds) };
        let error = io::Error::last_os_error();
        if ready >= 0 {
            return Ok(ready > 0);
        } else if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
}
