//! ConnectX may fetch any 64-byte chunk of a send WQE early, and keeps it unless it is stamped. So
//! a chunk must be whole from the moment that its stamp goes (X4, X5, X7).

use std::collections::HashMap;

use super::exposure::Change;
use crate::bytes::be32;
use crate::context::Ring;
use crate::rule::Rule;
use crate::wqe::{CHUNK, INLINE, STAMP};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// Filled under its stamp, which then went.
    Whole,
    /// Part of a WQE that the card was given.
    Used,
    /// Changed while it had no stamp.
    Torn(Rule),
}

/// The chunks that have no stamp, by offset. A WQE's first chunk has the owner bit instead.
#[derive(Default)]
pub(super) struct Chunks(HashMap<usize, State>);

impl Chunks {
    pub fn follow(&mut self, ring: &Ring, buffer: &[u8], change: &Change) {
        let start = ring.offset as usize;
        let slots = start..start + (ring.entries * ring.stride) as usize;
        let mut chunks: Vec<_> = change
            .offsets()
            .filter(|at| slots.contains(at))
            .map(|at| at - (at - start) % CHUNK)
            .collect();
        chunks.dedup();
        for chunk in
            chunks.into_iter().filter(|chunk| !(chunk - start).is_multiple_of(ring.stride as usize))
        {
            let first = be32(buffer, chunk);
            let early = State::Torn(if first & INLINE == 0 { Rule::X5 } else { Rule::X7 });
            let state = match self.0.get(&chunk) {
                _ if first == STAMP => {
                    self.0.remove(&chunk);
                    continue;
                }
                None if change.touches(chunk + 8..chunk + CHUNK) => early,
                None => State::Whole,
                Some(State::Whole) => early,
                Some(State::Used) => State::Torn(Rule::X4),
                Some(&torn) => torn,
            };
            self.0.insert(chunk, state);
        }
    }

    /// Marks the chunks of a WQE as given to the card, and returns the first that it may have
    /// fetched half-written.
    pub fn expose(&mut self, start: usize, size: usize) -> Option<(Rule, String)> {
        let mut flaw = None;
        for at in (CHUNK..size).step_by(CHUNK) {
            let (rule, what) = match self.0.insert(start + at, State::Used) {
                Some(State::Torn(Rule::X4)) => {
                    (Rule::X4, "was rewritten without having been stamped")
                }
                Some(State::Torn(rule)) => {
                    (rule, "lost its stamp before the rest of it was written")
                }
                None => (Rule::X1, "still has its stamp when the owner bit is set"),
                Some(State::Whole | State::Used) => continue,
            };
            flaw.get_or_insert_with(|| (rule, format!("the chunk at offset {at} {what}")));
        }
        flaw
    }
}
