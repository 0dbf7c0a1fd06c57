//! When the destructors of the program's own memory run.
//!
//! Queues drop buffers under locks, and half way through cleaning a CQ. Such a destructor may take
//! the same locks, or panic and leave CQEs for the next queue pair of that number (C13).

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop};
use std::panic::{self, AssertUnwindSafe};

// Neither has a destructor, so both still work in those of other thread-local values.
thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static WAITING: RefCell<ManuallyDrop<Vec<Box<dyn Send>>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// Postpones this thread's destructors until the last of these is dropped.
pub(crate) struct Postponed(PhantomData<*const ()>);

impl Postponed {
    pub(crate) fn new() -> Self {
        DEPTH.set(DEPTH.get() + 1);
        Self(PhantomData)
    }
}

impl Drop for Postponed {
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
        if DEPTH.get() == 0 {
            for owner in WAITING.with_borrow_mut(|waiting| mem::take(&mut **waiting)) {
                contain_panic(|| drop(owner));
            }
        }
    }
}

/// Runs the program's code on the event thread or in another task's call, which must outlive its
/// panic. The hook has reported that.
pub(crate) fn contain_panic(action: impl FnOnce()) {
    let _ = panic::catch_unwind(AssertUnwindSafe(action)).map_err(mem::forget);
}

/// Drops `owner` now, unless that is [`Postponed`].
pub(crate) fn run(owner: Box<dyn Send>) {
    if DEPTH.get() > 0 {
        WAITING.with_borrow_mut(|waiting| waiting.push(owner));
    }
}
