//! The work queues of one CQ, found by key in one probe as a rule.

use std::collections::TryReserveError;

use super::{Completer, Key};

/// An open-addressed table that holds the completers themselves, and is at most three quarters full.
#[derive(Debug)]
pub(super) struct Table {
    entries: Box<[Option<Completer>]>,
    shift: u32,
    used: usize,
}

impl Table {
    pub(super) fn new() -> Self {
        Self { entries: Box::new([None, None, None, None]), shift: 30, used: 0 }
    }

    /// Fibonacci hashing spreads the evenly spaced numbers that the kernel gives out.
    #[inline(always)]
    fn home(&self, key: Key) -> usize {
        (key.0.wrapping_mul(0x9e37_79b1) >> self.shift) as usize
    }

    #[inline(always)]
    fn next(&self, index: usize) -> usize {
        (index + 1) & (self.entries.len() - 1)
    }

    /// Where `key` is, or else the vacant entry where it would go.
    #[inline(always)]
    fn position(&self, key: Key) -> usize {
        let mut index = self.home(key);
        while self.entries[index].as_ref().is_some_and(|entry| entry.key != key) {
            index = self.next(index);
        }
        index
    }

    #[inline(always)]
    pub(super) fn get(&mut self, key: Key) -> Option<&mut Completer> {
        let index = self.position(key);
        self.entries[index].as_mut()
    }

    pub(super) fn insert(&mut self, completer: Completer) -> Result<(), TryReserveError> {
        if (self.used + 1) * 4 > self.entries.len() * 3 {
            let mut larger = Vec::new();
            larger.try_reserve_exact(self.entries.len() * 2)?;
            larger.resize_with(self.entries.len() * 2, || None);
            let old = std::mem::replace(&mut self.entries, larger.into());
            (self.shift, self.used) = (self.shift - 1, 0);
            old.into_iter().flatten().for_each(|entry| self.place(entry));
        }
        self.place(completer);
        Ok(())
    }

    fn place(&mut self, completer: Completer) {
        let index = self.position(completer.key);
        self.used += usize::from(self.entries[index].replace(completer).is_none());
    }

    pub(super) fn remove(&mut self, key: Key) {
        let mut index = self.position(key);
        if self.entries[index].take().is_none() {
            return;
        }
        self.used -= 1;
        // Whatever was pushed past the gap must be found from its home again.
        while let Some(entry) = {
            index = self.next(index);
            self.entries[index].take()
        } {
            self.used -= 1;
            self.place(entry);
        }
    }
}
