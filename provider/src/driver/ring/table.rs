//! The send queues or the receive queues of one CQ, found by number in one probe as a rule.

use std::collections::TryReserveError;
use std::mem;

use gilboa_doorbell::Ledger;

use super::{Completer, Key};

/// No queue has this number.
const VACANT: u32 = u32::MAX;

/// An open-addressed table that holds the completers themselves, and is at most three quarters full.
#[derive(Debug)]
pub(super) struct Table {
    /// There are `2^(32 - shift)`.
    entries: Box<[Completer]>,
    shift: u32,
    used: usize,
    /// What vacant entries have for a ledger.
    nothing: Ledger,
}

impl Table {
    pub(super) fn new() -> Self {
        let nothing = Ledger::empty();
        Self {
            entries: Box::new([vacant(&nothing), vacant(&nothing)]),
            shift: 31,
            used: 0,
            nothing,
        }
    }

    /// Where `number` is, or else the vacant entry where it would go.
    #[inline(always)]
    fn position(&self, number: u32) -> Result<usize, usize> {
        // Fibonacci hashing spreads the evenly spaced numbers that the kernel gives out.
        let mut index = (number.wrapping_mul(0x9e37_79b1) >> self.shift) as usize;
        loop {
            // SAFETY: a hash has `32 - shift` bits, and `after` wraps round.
            let found = unsafe { self.entries.get_unchecked(index) }.number;
            if found == number {
                return Ok(index);
            }
            std::hint::cold_path();
            if found == VACANT {
                return Err(index);
            }
            index = self.after(index);
        }
    }

    #[inline(always)]
    fn after(&self, index: usize) -> usize {
        (index + 1) & (self.entries.len() - 1)
    }

    #[inline(always)]
    pub(super) fn get(&mut self, number: u32) -> Option<&mut Completer> {
        let index = self.position(number).ok()?;
        // SAFETY: `position` has just read that entry.
        Some(unsafe { self.entries.get_unchecked_mut(index) })
    }

    pub(super) fn insert(&mut self, completer: Completer) -> Result<(), TryReserveError> {
        if (self.used + 1) * 4 > self.entries.len() * 3 {
            let mut larger = Vec::new();
            larger.try_reserve_exact(self.entries.len() * 2)?;
            larger.resize_with(self.entries.len() * 2, || vacant(&self.nothing));
            let old = mem::replace(&mut self.entries, larger.into());
            (self.shift, self.used) = (self.shift - 1, 0);
            old.into_iter()
                .filter(|entry| entry.number != VACANT)
                .for_each(|entry| self.place(entry));
        }
        self.place(completer);
        Ok(())
    }

    fn place(&mut self, completer: Completer) {
        let position = self.position(completer.number);
        self.used += usize::from(position.is_err());
        self.entries[position.unwrap_or_else(|vacant| vacant)] = completer;
    }

    fn take(&mut self, index: usize) -> Completer {
        self.used -= 1;
        mem::replace(&mut self.entries[index], vacant(&self.nothing))
    }

    pub(super) fn remove(&mut self, number: u32) {
        let Ok(mut index) = self.position(number) else { return };
        self.take(index);
        // Whatever was pushed past the gap must be found from its home again.
        while {
            index = self.after(index);
            self.entries[index].number != VACANT
        } {
            let entry = self.take(index);
            self.place(entry);
        }
    }
}

fn vacant(nothing: &Ledger) -> Completer {
    Completer::plain(Key { is_send: false, number: VACANT }, 1, nothing.clone())
}
