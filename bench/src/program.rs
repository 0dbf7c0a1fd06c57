//! The program that every contender runs: its loops, and the books that check their results.

use std::collections::VecDeque;
use std::mem::{self, ManuallyDrop};
use std::vec::Drain;

use anyhow::{Context, Result, ensure};

use crate::card::{Card, Work};
use crate::interface::{BATCH, Finished, Interface, MESSAGE};

/// A piece of work that can be timed again and again.
pub(crate) trait Trial: Send {
    /// Gets ready for `requests` requests or completions, which make whole calls.
    fn prepare(&mut self, requests: usize) -> Result<()>;
    /// The part that is measured.
    fn run(&mut self) -> Result<()>;
    /// Plays the card, and checks what was done.
    fn settle(&mut self) -> Result<()>;
}

/// Empties `ready`. With nothing to do on an early exit, which ends the run anyway, the iterator
/// stays in registers and adds next to nothing to a timed loop.
#[inline(always)]
pub(crate) fn take_all<B>(ready: &mut Vec<B>) -> ManuallyDrop<Drain<'_, B>> {
    ManuallyDrop::new(ready.drain(..))
}

/// Posts each of the `ready` buffers by a call of its own.
#[inline(always)]
pub(crate) fn post_each<B>(
    ready: &mut Vec<B>,
    mut post: impl FnMut(B) -> Result<()>,
) -> Result<()> {
    for buffer in &mut *take_all(ready) {
        post(buffer)?;
    }
    Ok(())
}

#[inline(never)]
pub(crate) fn send<I: Interface>(
    api: &mut I,
    sender: &mut I::Sender,
    ready: &mut Vec<I::Buffer>,
) -> Result<()> {
    post_each(ready, |buffer| api.send(sender, buffer))
}

/// Writes `count` messages, tagged from `*next_tag` on.
#[inline(never)]
pub(crate) fn write_inline<I: Interface>(
    api: &mut I,
    sender: &mut I::Sender,
    next_tag: &mut u32,
    count: usize,
) -> Result<()> {
    let first = mem::replace(next_tag, next_tag.wrapping_add(count as u32));
    (0..count as u32).try_for_each(|index| api.write_inline(sender, first.wrapping_add(index)))
}

/// What polls have brought since the books were last checked.
pub(crate) struct Harvest<I: Interface> {
    buffers: Vec<I::Buffer>,
    /// The sum of the tags and of the received lengths.
    sum: u32,
    completions: usize,
}

impl<I: Interface> Harvest<I> {
    pub(crate) fn with_room(buffers: usize) -> Self {
        Self { buffers: Vec::with_capacity(buffers), sum: 0, completions: 0 }
    }

    /// Polls `calls` times, for up to `MOST` completions each.
    #[inline(never)]
    pub(crate) fn poll<const MOST: usize>(&mut self, cq: &mut I::Cq, calls: usize) -> Result<()> {
        // `Vec::push` would put a call into the loop, and with it the loop's state onto the stack.
        let capacity = self.buffers.capacity();
        let mut room = self.buffers.spare_capacity_mut().iter_mut();
        let (mut sum, mut completions) = (self.sum, self.completions);
        for _ in 0..calls {
            completions += I::poll::<MOST>(
                cq,
                #[inline(always)]
                |finished| {
                    let (buffer, length) = match finished {
                        Finished::Tagged(tag) => return sum = sum.wrapping_add(tag),
                        Finished::Sent(buffer) => (buffer, 0),
                        Finished::Received(buffer, length) => (buffer, length),
                    };
                    sum = sum.wrapping_add(length);
                    match room.next() {
                        Some(place) => _ = place.write(buffer),
                        // There are more completions than requests, which `collect` will say.
                        None => mem::forget(buffer),
                    }
                },
            )?;
        }
        let filled = capacity - room.len();
        // SAFETY: every place that `room` has given out was written.
        unsafe { self.buffers.set_len(filled) };
        (self.sum, self.completions) = (sum, completions);
        Ok(())
    }
}

/// The buffers of one kind of work, on their way from the program to the card and back.
pub(crate) struct Books<I: Interface> {
    pub(crate) card: Card,
    work: Work,
    idle: VecDeque<I::Buffer>,
    /// The addresses of those that the card has yet to see, and of those that it has seen.
    posted: VecDeque<u64>,
    executed: VecDeque<u64>,
    next_tag: u32,
}

impl<I: Interface> Books<I> {
    pub(crate) fn new(card: Card, work: Work, buffers: Vec<I::Buffer>) -> Self {
        let (posted, executed) = Default::default();
        Self { card, work, idle: buffers.into(), posted, executed, next_tag: 0 }
    }

    /// Hands out the buffers for `count` requests.
    pub(crate) fn stage(&mut self, count: usize, ready: &mut Vec<I::Buffer>) {
        if self.work != Work::Inline {
            ready.extend(self.idle.drain(..count));
            self.posted.extend(ready.iter().map(I::address));
        }
    }

    /// Has the card execute the next request of `qp`, which must name the next staged buffer.
    pub(crate) fn execute_on(&mut self, qp: u32) -> Result<()> {
        let (found, wanted) = (self.card.execute(qp, self.work)?, self.posted.pop_front());
        ensure!(found == wanted, "a WQE names the buffer {found:x?}, not {wanted:x?}");
        self.executed.extend(found);
        Ok(())
    }

    pub(crate) fn execute(&mut self, count: usize) -> Result<()> {
        (0..count).try_for_each(|_| self.execute_on(self.card.qp))
    }

    /// Has the card execute all staged requests, which two threads have posted in any order.
    pub(crate) fn execute_interleaved(&mut self) -> Result<()> {
        let mut wanted = Vec::from(mem::take(&mut self.posted));
        let mut found = Vec::with_capacity(wanted.len());
        for _ in &wanted {
            found.extend(self.card.execute(self.card.qp, self.work)?);
        }
        self.executed.extend(&found);
        wanted.sort_unstable();
        found.sort_unstable();
        ensure!(found == wanted, "the WQEs do not name each posted buffer once");
        Ok(())
    }

    /// Checks that `harvest` is the outcome of the oldest `count` requests, and empties it.
    pub(crate) fn collect(&mut self, count: usize, harvest: &mut Harvest<I>) -> Result<()> {
        // A program that keeps its own books on a list gets one completion for all of it.
        let covers = if self.work == Work::List && I::recover(0).is_some() { BATCH } else { 1 };
        let (found, wanted) = (mem::take(&mut harvest.completions), count / covers);
        ensure!(found == wanted, "{found} completions came, not {wanted}");

        let (sum, first_tag) = (mem::take(&mut harvest.sum), self.next_tag);
        self.next_tag = first_tag.wrapping_add(count as u32);
        let wanted = match self.work {
            Work::Inline => (0..count as u32)
                .fold(0, |sum: u32, index| sum.wrapping_add(first_tag).wrapping_add(index)),
            Work::Receive | Work::SharedReceive => (count * MESSAGE) as u32,
            _ => 0,
        };
        ensure!(sum == wanted || !I::KEEPS_IDS, "tags and lengths add up to {sum}, not {wanted}");

        let mut returned = harvest.buffers.drain(..);
        let buffers = if self.work == Work::Inline { 0 } else { count };
        for (index, address) in self.executed.drain(..buffers).enumerate() {
            let is_named = I::KEEPS_IDS && (index + 1).is_multiple_of(covers);
            let buffer = if is_named { returned.next() } else { I::recover(address) };
            let buffer = buffer.filter(|buffer| I::address(buffer) == address);
            self.idle.push_back(buffer.context("a completion came with the wrong buffer")?);
        }
        Ok(())
    }
}
