//! A queue's lock, which a thread domain switches off.

use std::ops::{Deref, DerefMut};

use gilboa::driver::doorbell::{BiasedLock, Guard, Held, Visit};

/// A value that one thread at a time uses, by a lock or by the program's promise.
#[repr(C)]
pub(super) struct Exclusive<T> {
    promised: bool,
    lock: BiasedLock<T>,
}

/// Access to the value.
pub(super) struct Entered<'a, T> {
    value: &'a mut T,
    guard: Option<Guard<'a, T>>,
}

impl<T> Exclusive<T> {
    /// # Safety
    /// With `promised`, no two threads ever use the value at once, nor one thread twice.
    pub(super) unsafe fn new(value: T, promised: bool) -> Self {
        Self { promised, lock: BiasedLock::new(value) }
    }

    /// Enters if that takes no waiting and no call.
    #[inline(always)]
    pub(super) fn enter_at_once(&self) -> Option<Entered<'_, T>> {
        let guard = if self.promised { None } else { Some(self.lock.lock_if_biased()?) };
        Some(self.entered(guard))
    }

    #[inline(always)]
    pub(super) fn enter(&self) -> Entered<'_, T> {
        self.entered(if self.promised { None } else { Some(self.lock.lock()) })
    }

    #[inline(always)]
    fn entered<'a>(&'a self, guard: Option<Guard<'a, T>>) -> Entered<'a, T> {
        // SAFETY: the lock is held, or the promise stands in for it.
        Entered { value: unsafe { &mut *self.lock.unguarded() }, guard }
    }

    /// Enters for a control call, which leaves the bias alone.
    pub(super) fn visit(&self) -> Visit<'_, T> {
        self.lock.visit()
    }

    /// The value, between a [`Entered::hold`] and its release.
    ///
    /// # Safety
    /// This thread is in that stretch, and has no other reference to the value.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the lock that is held makes it unique")]
    pub(super) unsafe fn held(&self) -> &mut T {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.lock.unguarded() }
    }
}

impl<T> Entered<'_, T> {
    /// Stays inside after this call of the C interface has returned.
    #[inline(always)]
    pub(super) fn hold(self) -> Option<Held> {
        self.guard.map(Guard::hold)
    }
}

impl<T> Deref for Entered<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.value
    }
}

impl<T> DerefMut for Entered<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        self.value
    }
}
