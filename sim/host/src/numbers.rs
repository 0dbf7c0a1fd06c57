//! Hands out the numbers of a card's objects.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::errno::{ENOMEM, Result};

/// A range of numbers. Like the drivers, it goes round the whole range before it reuses one, so
/// that a stale number names nothing.
#[derive(Clone)]
pub struct Numbers(Arc<Mutex<State>>);

struct State {
    range: Range<u32>,
    next: u32,
    taken: HashSet<u32>,
}

/// A run of numbers, which is free again when this is dropped.
pub struct Lease {
    numbers: Numbers,
    run: Range<u32>,
}

impl Numbers {
    pub fn new(range: Range<u32>) -> Self {
        Self(Arc::new(Mutex::new(State { next: range.start, range, taken: HashSet::new() })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no panic while numbers change")
    }

    /// How many numbers there are in all.
    pub fn capacity(&self) -> u32 {
        self.state().range.len() as u32
    }

    pub fn take(&self) -> Result<Lease> {
        self.take_run(1, |_| true)
    }

    /// Takes `count` adjacent numbers whose first one `suits`.
    pub fn take_run(&self, count: u32, suits: impl Fn(u32) -> bool) -> Result<Lease> {
        let mut state = self.state();
        let Range { start, end } = state.range;
        let is_free = |first: u32| {
            first + count <= end && (first..first + count).all(|n| !state.taken.contains(&n))
        };
        let mut candidates = (state.next..end).chain(start..state.next);
        let first = candidates.find(|&first| suits(first) && is_free(first)).ok_or(ENOMEM)?;
        state.next = first + count;
        state.taken.extend(first..first + count);
        Ok(Lease { numbers: self.clone(), run: first..first + count })
    }
}

impl Lease {
    pub fn first(&self) -> u32 {
        self.run.start
    }

    pub fn count(&self) -> u32 {
        self.run.len() as u32
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.numbers.state();
        for number in self.run.clone() {
            state.taken.remove(&number);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reuses_a_number_only_after_going_round() {
        let numbers = Numbers::new(4..7);
        drop(numbers.take());
        let leases: Vec<_> = (0..3).map(|_| numbers.take().unwrap()).collect();
        assert_eq!(leases.iter().map(Lease::first).collect::<Vec<_>>(), [5, 6, 4]);
        assert_eq!(numbers.take().err(), Some(ENOMEM));
    }

    #[test]
    fn a_run_skips_what_is_taken() {
        let numbers = Numbers::new(1..16);
        let _held = numbers.take_run(1, |first| first == 5).unwrap();
        assert_eq!(numbers.take_run(4, |first| first % 4 == 0).unwrap().first(), 8);
    }
}
