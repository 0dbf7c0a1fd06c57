//! A lock that costs its usual user no atomic instruction.
//!
//! The thread with the *bias* enters by setting a flag and then checking that it still has the bias,
//! with plain stores and loads. Any other thread takes an ordinary spin lock, withdraws the bias,
//! makes all threads pass a fence, and waits for the flag to clear.
//!
//! A thread that has lost the bias may still set and clear its flag once, arbitrarily late. So each
//! flag is a *seat* that belongs to one thread for ever, and the bias names both thread and seat.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::{self, AtomicU8, AtomicU32, AtomicUsize};

/// Thread pointers are aligned, which leaves their low bits for the seat.
const SEATS: usize = 4;
/// The flag after the seats' is the spin lock.
const LOCKED: usize = SEATS;
const NOBODY: usize = 0;
const MAX_PATIENCE: u32 = 1 << 20;

/// A lock that is biased to the thread that keeps using it.
#[derive(Debug)]
#[repr(C)]
pub struct BiasedLock<T> {
    history: History,
    bias: AtomicUsize,
    flags: [AtomicU8; SEATS + 1],
    /// The user has promised that no lock is needed, so any thread may simply take the bias.
    waived: bool,
    value: UnsafeCell<T>,
}

/// Used only under the spin lock.
#[derive(Debug, Default)]
struct History {
    seated: [AtomicUsize; SEATS],
    last_thread: AtomicUsize,
    streak: AtomicU32,
    /// The streak that earns the bias. It doubles with each revocation, which bounds their cost.
    patience: AtomicU32,
}

// SAFETY: the lock gives one thread at a time access to the value.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

/// Access to a locked value.
pub struct Guard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// Which of its flags is ours. As an index it costs no instruction of its own.
    flag: usize,
}

/// Access to a locked value that leaves the bias as it found it.
pub struct Visit<'a, T> {
    guard: Guard<'a, T>,
    found: usize,
}

/// A lock that stays held between two calls of a C interface.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Held(NonNull<AtomicU8>);

// SAFETY: it is only an address; using it is unsafe.
unsafe impl Send for Held {}

impl<T> BiasedLock<T> {
    /// A lock that will be biased to the first thread to take it.
    pub fn new(value: T) -> Self {
        Self {
            history: History::default(),
            bias: AtomicUsize::new(NOBODY),
            flags: Default::default(),
            waived: false,
            value: UnsafeCell::new(value),
        }
    }

    /// Like [`Self::new`], but with `waived` no thread ever waits, fences or uses an atomic
    /// instruction, except among visits.
    ///
    /// # Safety
    /// With `waived`, no two guards ever exist at once.
    pub unsafe fn unless(waived: bool, value: T) -> Self {
        Self { waived, ..Self::new(value) }
    }

    /// Takes the lock. A thread that holds it already waits for ever.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.try_seat(true).unwrap_or_else(|| self.guard(self.contend()))
    }

    /// Takes the lock if this thread has the bias. It makes no call.
    ///
    /// # Safety
    /// This thread does not hold it already.
    #[inline(always)]
    pub unsafe fn lock_if_biased(&self) -> Option<Guard<'_, T>> {
        // Most locks only ever know one thread, and the first seat's flag needs no index.
        let me = sync::thread_identity();
        if self.bias.load(Relaxed) == me
            && let Some(guard) = self.sit(0, me)
        {
            return Some(guard);
        }
        std::hint::cold_path();
        self.try_seat(false)
    }

    #[inline(always)]
    fn try_seat(&self, may_be_held: bool) -> Option<Guard<'_, T>> {
        let bias = self.bias.load(Relaxed);
        let seat = bias ^ sync::thread_identity();
        if seat >= SEATS || may_be_held && self.flags[seat].load(Relaxed) != 0 {
            std::hint::cold_path();
            return None;
        }
        self.sit(seat, bias)
    }

    /// Enters by this thread's `seat`, if the `bias` that it has just seen is still there.
    #[inline(always)]
    fn sit(&self, seat: usize, bias: usize) -> Option<Guard<'_, T>> {
        self.flags[seat].store(1, Relaxed);
        sync::light_fence();
        if self.bias.load(Acquire) != bias {
            std::hint::cold_path();
            self.flags[seat].store(0, Release);
            return None;
        }
        Some(self.guard(seat))
    }

    /// Takes the lock for a control call, which neither earns the bias nor takes it away for good.
    pub fn visit(&self) -> Visit<'_, T> {
        self.spin();
        let found = if self.waived { self.bias.load(Relaxed) } else { self.withdraw_bias() };
        Visit { guard: self.guard(LOCKED), found }
    }

    /// The value, for a caller that has [kept the lock held](Guard::hold).
    #[inline(always)]
    pub fn unguarded(&self) -> *mut T {
        self.value.get()
    }

    #[inline(always)]
    fn guard(&self, flag: usize) -> Guard<'_, T> {
        Guard { lock: self, flag }
    }

    /// Takes the lock the ordinary way, and returns the flag that leaves it.
    #[inline(never)]
    fn contend(&self) -> usize {
        let me = sync::thread_identity();
        if self.waived {
            self.bias.store(me, Relaxed);
            return 0;
        }
        self.spin();
        let History { last_thread, streak, patience, .. } = &self.history;
        if self.withdraw_bias() != NOBODY {
            let doubled = patience.load(Relaxed) * 2;
            patience.store(doubled.clamp(sync::FIRST_PATIENCE, MAX_PATIENCE), Relaxed);
        }
        let run = if last_thread.load(Relaxed) == me { streak.load(Relaxed) + 1 } else { 0 };
        let earned = run >= patience.load(Relaxed);
        last_thread.store(me, Relaxed);
        streak.store(if earned { 0 } else { run }, Relaxed);
        if earned { self.grant(me) } else { LOCKED }
    }

    #[inline]
    fn spin(&self) {
        let mut round = 0u32;
        while self.flags[LOCKED].compare_exchange(0, 1, Acquire, Relaxed).is_err() {
            while {
                sync::back_off(round);
                round = round.saturating_add(1);
                self.flags[LOCKED].load(Relaxed) != 0
            } {}
        }
    }

    /// Returns the bias that there was, once its holder is outside.
    #[inline]
    fn withdraw_bias(&self) -> usize {
        let bias = self.bias.load(Relaxed);
        if bias != NOBODY {
            std::hint::cold_path();
            self.bias.store(NOBODY, Relaxed);
            if bias ^ sync::thread_identity() >= SEATS {
                sync::heavy_fence();
            }
            let mut round = 0u32;
            while self.flags[bias % SEATS].load(Acquire) != 0 {
                sync::back_off(round);
                round = round.saturating_add(1);
            }
        }
        bias
    }

    /// Trades the spin lock for the bias, unless other threads have taken all the seats.
    #[cold]
    fn grant(&self, me: usize) -> usize {
        let seated = &self.history.seated;
        let seat = seated.iter().position(|thread| [me, NOBODY].contains(&thread.load(Relaxed)));
        let Some(seat) = seat.filter(|_| me.is_multiple_of(SEATS) && sync::bias_available()) else {
            return LOCKED;
        };
        seated[seat].store(me, Relaxed);
        self.flags[seat].store(1, Relaxed);
        self.bias.store(me | seat, Relaxed);
        self.flags[LOCKED].store(0, Release);
        seat
    }
}

impl<T> Guard<'_, T> {
    #[inline(always)]
    fn flag(&self) -> &AtomicU8 {
        // SAFETY: a guard is made only with a seat or with `LOCKED`.
        unsafe { self.lock.flags.get_unchecked(self.flag) }
    }

    /// Keeps the lock held until [`Held::release`].
    #[inline(always)]
    pub fn hold(self) -> Held {
        let guard = std::mem::ManuallyDrop::new(self);
        // Or else the flag's address is computed before it is needed, also where it is not.
        let flags = sync::folded(guard.lock.flags.as_ptr().cast_mut());
        // SAFETY: it is one of the flags, as in `flag`.
        Held(unsafe { NonNull::new_unchecked(flags.add(guard.flag)) })
    }
}

impl Held {
    /// Leaves the lock.
    ///
    /// # Safety
    /// The lock still exists, this is the only release, and the value is not used afterwards.
    #[inline(always)]
    pub unsafe fn release(self) {
        // SAFETY: the flag is part of the lock.
        unsafe { self.0.as_ref() }.store(0, Release);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the lock is held.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held, by this guard alone.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.flag().store(0, Release);
    }
}

impl<T> Deref for Visit<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Visit<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

impl<T> Drop for Visit<'_, T> {
    fn drop(&mut self) {
        self.guard.lock.bias.store(self.found, Release);
    }
}
