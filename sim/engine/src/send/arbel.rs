//! Arbel counts its work. A doorbell describes the first WQE, and links describe the rest.

use super::{SendQueue, doorbell_header};
use crate::bus::Bus;
use crate::dma::RingReader;
use crate::host::Unreachable;
use crate::record::{self, RecordKind};
use crate::rule::Rule;
use crate::wqe::Link;

impl SendQueue {
    pub fn ring_arbel(&mut self, bus: &mut Bus, words: [u32; 2]) -> Result<(), Unreachable> {
        let (count, counter) = (words[0] >> 24, (words[0] >> 8) as u16);
        if count == 0 || counter != self.fetched as u16 {
            let stale = self.last.is_none() && count != 0 && u32::from(counter) != count;
            let expected = self.fetched as u16;
            let detail =
                format!("a doorbell has {count} WQEs from counter {counter}, not {expected}");
            bus.breach(self.subject, if stale { Rule::C14 } else { Rule::A3 }, detail);
            return Ok(());
        }
        self.check_record(bus, counter.wrapping_add(count as u16))?;
        let mut reader = RingReader::new(self.buffer);

        let before = self.ring.slot(self.fetched.wrapping_sub(1));
        let mut link = reader.bytes(&mut bus.dma, before, Link::SIZE)?.map(Link::of);
        for step in 0..count {
            let position = self.ring.slot(self.fetched);
            let slot = reader.bytes(&mut bus.dma, position, self.ring.stride as usize)?;
            let slot = slot.ok_or(Unreachable::Unmapped)?;
            let header =
                link.filter(|_| step > 0).map_or(doorbell_header(words), |link| link.header);
            if step > 0 && header.units == 0 {
                let detail =
                    format!("the link to WQE {position:#x}, in a doorbell's count, has no size");
                bus.breach(self.subject, Rule::T6, detail);
            }
            let wqe = self.decode(bus, position, header, slot);
            match link {
                Some(link) if step == 0 => self.compare_with_link(bus, &wqe, link),
                Some(Link { address, .. }) if address != position => {
                    let detail = format!("its predecessor links out of order, to {address:#x}");
                    bus.breach_in(self.subject, Rule::A1, detail, &wqe);
                }
                _ => {}
            }
            if self.unretired() >= self.ring.entries {
                self.report_overwritten(bus, &wqe);
                return Ok(());
            }
            link = Some(Link::of(slot));
            self.accept(wqe);
        }
        Ok(())
    }

    /// The record may be ahead of a doorbell, but not behind it (A2).
    fn check_record(&self, bus: &mut Bus, end: u16) -> Result<(), Unreachable> {
        let Some(record) = self.ring.record else { return Ok(()) };
        let counter = record::read(bus, self.subject, record, RecordKind::Send)? as u16;
        if u32::from(counter.wrapping_sub(end)) > self.ring.entries {
            let detail = format!("a doorbell posts up to WQE {end}, but the record says {counter}");
            bus.breach(self.subject, Rule::A2, detail);
        }
        Ok(())
    }
}
