//! The lock and the hand-over between poster and poller, in every interleaving that loom can model.
//!
//! The crate's own source files are compiled here against a `sync` module of loom's types. Loom has
//! no `membarrier`, so the asymmetric pair of fences is modelled as the two full fences that it stands
//! for; the card is modelled as a release and an acquire.

#![cfg(target_arch = "x86_64")]
#![expect(dead_code, reason = "the models use only part of each file")]

#[path = "../src/ledger.rs"]
mod ledger;
#[path = "../src/lock.rs"]
mod lock;
#[path = "../src/returns.rs"]
mod returns;
#[path = "../src/words.rs"]
mod words;

mod sync {
    pub use loom::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
    use loom::sync::atomic::{Ordering::SeqCst, fence};

    pub const FIRST_PATIENCE: u32 = 1;

    pub fn bias_available() -> bool {
        true
    }

    pub fn light_fence() {
        fence(SeqCst);
    }

    pub fn heavy_fence() {
        fence(SeqCst);
    }

    pub fn thread_identity() -> usize {
        loom::thread_local!(static PLACE: Box<u64> = Box::new(0));
        PLACE.with(|place| std::ptr::from_ref::<u64>(place).addr())
    }

    pub fn folded<T>(pointer: *mut T) -> *mut T {
        pointer
    }

    pub fn back_off(_: u32) {
        loom::thread::yield_now();
    }
}

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use loom::cell::Cell;
use loom::thread;

use ledger::Ledger;
use lock::{BiasedLock, Guard};
use returns::Supply;

fn model(body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(body);
}

/// Loom fails the model if two accesses to the cell are not ordered.
fn bump(count: &Cell<u32>) {
    count.set(count.get() + 1);
}

/// As the usual verbs enter.
fn lock_quickly<T>(lock: &BiasedLock<T>) -> Guard<'_, T> {
    // SAFETY: no model holds a guard while it asks for another.
    unsafe { lock.lock_if_biased() }.unwrap_or_else(|| lock.lock())
}

#[test]
fn the_lock_excludes_while_its_bias_is_revoked_and_granted_again() {
    for enter in [BiasedLock::lock, lock_quickly] {
        model(move || {
            let lock = Arc::new(BiasedLock::new(Cell::new(0)));
            bump(&enter(&lock));
            let other = lock.clone();
            let other = thread::spawn(move || (0..3).for_each(|_| bump(&enter(&other))));
            (0..2).for_each(|_| bump(&enter(&lock)));
            other.join().unwrap();
            assert_eq!(lock.lock().get(), 6);
        });
    }
}

#[test]
fn the_lock_excludes_while_a_visit_borrows_its_bias() {
    model(|| {
        let lock = Arc::new(BiasedLock::new(Cell::new(0)));
        bump(&lock.lock());
        let other = lock.clone();
        let other = thread::spawn(move || bump(&other.visit()));
        (0..2).for_each(|_| bump(&lock.lock()));
        other.join().unwrap();
        assert_eq!(lock.lock().get(), 4);
    });
}

#[test]
fn a_poster_reuses_a_slot_only_after_the_poller_has_taken_its_id() {
    model(|| {
        let (ledger, card) = (Ledger::new(1, None).unwrap(), Arc::new(sync::AtomicU32::new(0)));
        let (ids, completed) = (ledger.clone(), card.clone());
        let poller = thread::spawn(move || {
            for count in 1..=2 {
                while completed.load(Acquire) < count {
                    thread::yield_now();
                }
                assert_eq!(ids.book().wrapped(0).take(), count.into());
                ids.book().retire(count);
            }
        });
        for count in 1..=2 {
            while ledger.book().retired() < count - 1 {
                thread::yield_now();
            }
            ledger.book().wrapped(0).set(count.into());
            card.store(count, Release);
        }
        poller.join().unwrap();
    });
}

#[test]
fn slots_from_three_pollers_reach_the_poster_once_each() {
    model(|| {
        let mut supply = Supply::new(5).unwrap();
        assert_eq!(std::iter::from_fn(|| supply.advance()).collect::<Vec<_>>(), [1, 2, 3, 4]);
        let pollers = [(1, vec![0, 1]), (2, vec![2]), (3, vec![3])].map(|(poller, slots)| {
            let lane = supply.returns().lane(poller);
            thread::spawn(move || slots.into_iter().for_each(|slot| lane.giver().give_back(slot)))
        });
        let mut slots: Vec<_> = supply.advance().into_iter().collect();
        pollers.into_iter().for_each(|poller| poller.join().unwrap());
        slots.extend(std::iter::from_fn(|| supply.advance()));
        slots.sort_unstable();
        assert_eq!(slots, [0, 1, 2, 3]);
    });
}
