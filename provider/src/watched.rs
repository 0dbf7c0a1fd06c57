//! State behind a lock, whose changes futures wait for.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};
use std::{future, mem};

use crate::destructors::{Postponed, contain_panic};

/// Locks a mutex. No panic can leave the state behind those of this crate half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Calls the program's waker, with no lock held.
pub(crate) fn wake(waker: Waker) {
    contain_panic(|| waker.wake());
}

/// A mutex and a condition variable, for futures. All waiters are woken, so one that has been
/// dropped or forgotten cannot take another's turn.
#[derive(Debug, Default)]
pub(crate) struct Watched<T>(Mutex<Inner<T>>);

#[derive(Debug, Default)]
struct Inner<T> {
    value: T,
    waiters: BTreeMap<u64, Waker>,
    last_ticket: u64,
}

/// The locked state.
pub(crate) struct Guard<'a, T> {
    // Fields are dropped in this order, and a destructor or a waker may take the lock.
    inner: MutexGuard<'a, Inner<T>>,
    _postponed: Postponed,
    due: Due,
}

struct Due(Vec<Waker>);

/// A waiter's place, which it gives up when it is dropped.
struct Ticket<'a, T>(&'a Watched<T>, Option<u64>);

impl<T> Watched<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Mutex::new(Inner { value, waiters: BTreeMap::new(), last_ticket: 0 }))
    }

    pub(crate) fn lock(&self) -> Guard<'_, T> {
        Guard { inner: lock(&self.0), _postponed: Postponed::new(), due: Due(Vec::new()) }
    }

    /// Changes the state, and wakes all who wait for it.
    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut guard = self.lock();
        guard.notify();
        change(&mut guard)
    }

    /// Repeats `attempt` after each change, until it gives something.
    pub(crate) async fn until<R>(
        &self,
        mut attempt: impl FnMut(&mut Guard<'_, T>) -> Option<R>,
    ) -> R {
        let mut ticket = Ticket(self, None);
        future::poll_fn(move |context| {
            let Ticket(watched, number) = &mut ticket;
            let mut guard = watched.lock();
            if let Some(found) = attempt(&mut guard) {
                return Poll::Ready(found);
            }
            let Inner { waiters, last_ticket, .. } = &mut *guard.inner;
            let number = number.get_or_insert_with(|| {
                *last_ticket += 1;
                *last_ticket
            });
            waiters.insert(*number, context.waker().clone());
            Poll::Pending
        })
        .await
    }
}

impl<T> Guard<'_, T> {
    /// Wakes all who wait, once the lock is released.
    pub(crate) fn notify(&mut self) {
        self.due.0.extend(mem::take(&mut self.inner.waiters).into_values());
    }

    /// Wakes `waker`, once the lock is released.
    pub(crate) fn wake(&mut self, waker: Option<Waker>) {
        self.due.0.extend(waker);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner.value
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner.value
    }
}

impl Drop for Due {
    fn drop(&mut self) {
        self.0.drain(..).for_each(wake);
    }
}

impl<T> Drop for Ticket<'_, T> {
    fn drop(&mut self) {
        let _waker = self.1.and_then(|number| lock(&self.0.0).waiters.remove(&number));
    }
}
