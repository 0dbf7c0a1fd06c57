//! `--strict`: keeps rings and doorbell records write-protected, and makes each store to them.

use gilboa_sim_engine::Span;
use gilboa_sim_wire::{Answer, PAGE};

use crate::caller::Caller;
use crate::errno::Result;
use crate::kernel::Kernel;

fn pages(span: &Span) -> impl Iterator<Item = (u32, u64)> + use<> {
    let (process, start) = (span.start.space.0 as u32, span.start.address);
    (start / PAGE..start.saturating_add(span.length).div_ceil(PAGE))
        .map(move |page| (process, page * PAGE))
}

impl Kernel {
    /// Protects the pages of `spans`, which lie in the caller.
    pub(crate) fn watch(&mut self, spans: &[Span], caller: &mut dyn Caller) {
        for span in spans {
            let mut fresh = pages(span).filter(|&page| {
                let users = self.watched.entry(page).or_insert(0);
                *users += 1;
                *users == 1
            });
            if let Some((_, address)) = fresh.next() {
                let length = fresh.last().map_or(address, |(_, last)| last) + PAGE - address;
                let _ = caller.ask(Answer::Watch { address, length }, None);
            }
        }
    }

    /// Undoes [`Self::watch`]. Only the process that has the pages can give them their access back.
    pub(crate) fn unwatch(&mut self, spans: &[Span], caller: &mut dyn Caller) {
        for page @ (process, address) in spans.iter().flat_map(pages) {
            let Some(users) = self.watched.get_mut(&page) else { continue };
            *users -= 1;
            if *users == 0 {
                self.watched.remove(&page);
                if process == caller.process() {
                    let _ = caller.ask(Answer::Unwatch { address, length: PAGE }, None);
                }
            }
        }
    }

    /// Makes the store here, under the lock, so that no card sees it before it is checked.
    pub(crate) fn store(
        &mut self,
        address: u64,
        bytes: &[u8],
        caller: &mut dyn Caller,
    ) -> Result<u64> {
        caller.overwrite(address, bytes)?;
        self.fabric.stored(Span { start: caller.place(address), length: bytes.len() as u64 });
        Ok(0)
    }
}
