//! Event queues and their interrupts.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;

use gilboa_sim_engine::{AsyncEvent, Family, Place};

use super::Card;
use super::command::Status;
use super::queues::{CONNECTX_PAGES, LOG_SIZE, MTHCA_KEY};
use crate::layout::{Field, Layout};

const ENTRY_SIZE: usize = 32;
const OWNER_BIT: u8 = 0x80;
/// `ib_mthca` sets the bit above it to ask for MSI-X.
const VECTOR: Field = Field::bits(0x14, 0, 7);
/// Twice what the drivers ask for.
const LARGEST: u32 = 1 << 18;

type Entry = [u8; ENTRY_SIZE];
const TYPE: Field = Field::byte(0x01);
const SUBTYPE: Field = Field::byte(0x03);
const QUEUE: Field = Field::word(0x04);

/// A ring of events.
pub struct EventQueue {
    ring: Place,
    entries: u32,
    produced: u32,
    /// Only its remainder by `entries` counts, since that is all that Tavor's driver reports.
    consumed: u32,
    /// Events for which the ring has no room yet.
    waiting: VecDeque<Entry>,
    vector: u32,
    armed: bool,
}

impl EventQueue {
    fn unread(&self) -> u32 {
        self.produced.wrapping_sub(self.consumed) % self.entries
    }
}

fn entry(kind: u32, fields: &[(Field, u32)]) -> Entry {
    let mut entry = [0; ENTRY_SIZE];
    entry.set(TYPE, kind);
    entry.set_all(fields);
    entry
}

impl Card<'_> {
    /// Makes `line` the eventfd of an MSI-X vector.
    pub fn connect_vector(&mut self, vector: u32, line: File) {
        self.state.vectors.insert(vector, line);
    }

    /// Tells the driver that an armed CQ has a new entry.
    pub fn announce_completion(&mut self, cq: u32) {
        if let Some(&eq) = self.state.cqs.get(&cq) {
            self.enqueue(eq, entry(0x00, &[(QUEUE, cq)]));
        }
    }

    /// Tells the driver of an asynchronous event.
    pub fn announce(&mut self, event: AsyncEvent) {
        const OVERRUN: (Field, u32) = (Field::byte(0x0f), 1);
        let port_change = |port: u8, subtype| {
            entry(0x09, &[(SUBTYPE, subtype), (Field::bits(0x0c, 28, 4), port.into())])
        };
        self.route(match event {
            AsyncEvent::Established(qp) => entry(0x02, &[(QUEUE, qp)]),
            AsyncEvent::SqDrained(qp) => entry(0x03, &[(QUEUE, qp)]),
            AsyncEvent::CqError(cq) => entry(0x04, &[(QUEUE, cq), OVERRUN]),
            AsyncEvent::QpFatal(qp) => entry(0x05, &[(QUEUE, qp)]),
            AsyncEvent::DeviceFatal => entry(0x08, &[]),
            AsyncEvent::PortError(port) => port_change(port, 1),
            AsyncEvent::PortActive(port) => port_change(port, 4),
            AsyncEvent::QpRequestError(qp) => entry(0x10, &[(QUEUE, qp)]),
            AsyncEvent::QpAccessError(qp) => entry(0x11, &[(QUEUE, qp)]),
            AsyncEvent::LastWqeReached(qp) => entry(0x13, &[(QUEUE, qp)]),
            AsyncEvent::SrqLimit(srq) => entry(0x14, &[(QUEUE, srq)]),
        });
    }

    pub(super) fn announce_command(&mut self, token: u32, status: u32, output: u64) {
        let mut event = entry(0x0a, &[(Field::half(0x06), token), (Field::byte(0x0f), status)]);
        event.set_long(0x10, output);
        self.route(event);
    }

    pub(super) fn add_eq(&mut self, number: u32, context: &[u8]) -> Result<(), Status> {
        let entries = Some(1 << context.field(LOG_SIZE))
            .filter(|&entries| entries <= LARGEST)
            .ok_or(Status::BadParameter)?;
        let ring = if self.profile.family == Family::ConnectX {
            // Here it is the firmware that marks the entries as not yet written.
            let mut empty = [0; ENTRY_SIZE];
            empty[ENTRY_SIZE - 1] = OWNER_BIT;
            let ring = self.queue_buffer(context, CONNECTX_PAGES);
            self.deposit(ring, &empty.repeat(entries as usize))?;
            ring
        } else {
            self.region(context.field(MTHCA_KEY)).ok_or(Status::BadResource)?.place
        };
        let (waiting, vector) = (VecDeque::new(), context.field(VECTOR));
        self.state.eqs.insert(
            number,
            EventQueue { ring, entries, produced: 0, consumed: 0, waiting, vector, armed: true },
        );
        Ok(())
    }

    pub(super) fn remove_eq(&mut self, number: u32) -> Result<(), Status> {
        self.state.eqs.remove(&number).map(drop).ok_or(Status::BadResourceState)
    }

    /// Sends the types of event in `mask` to `eq` from now on, or nowhere.
    pub(super) fn route_events(&mut self, mask: u64, eq: Option<u32>) {
        for kind in (0..64).filter(|kind| mask >> kind & 1 != 0) {
            match eq {
                Some(eq) => self.state.event_routes.insert(kind, eq),
                None => self.state.event_routes.remove(&kind),
            };
        }
    }

    pub(super) fn set_eq_consumer(&mut self, number: u32, consumed: u32) {
        self.update_eq(number, |eq| eq.consumed = consumed);
    }

    pub(super) fn arm_eq(&mut self, number: u32) {
        self.update_eq(number, |eq| eq.armed = true);
    }

    fn route(&mut self, event: Entry) {
        if let Some(&eq) = self.state.event_routes.get(&(event.field(TYPE) as u8)) {
            self.enqueue(eq, event);
        }
    }

    fn enqueue(&mut self, number: u32, event: Entry) {
        self.update_eq(number, |eq| eq.waiting.push_back(event));
    }

    /// Applies `change`, writes the events that now fit, and interrupts if the driver asked.
    fn update_eq(&mut self, number: u32, change: impl FnOnce(&mut EventQueue)) {
        let Some(mut eq) = self.state.eqs.remove(&number) else { return };
        change(&mut eq);
        while eq.unread() < eq.entries - 1
            && let Some(mut event) = eq.waiting.pop_front()
        {
            // ConnectX marks an entry with its lap; the others clear the bit, and the driver sets it.
            if self.profile.family == Family::ConnectX && eq.produced & eq.entries != 0 {
                event[ENTRY_SIZE - 1] = OWNER_BIT;
            }
            let slot = eq.ring.plus(u64::from(eq.produced % eq.entries) * ENTRY_SIZE as u64);
            self.deposit(slot, &event).expect("the driver unmapped an EQ that the card owns");
            eq.produced = eq.produced.wrapping_add(1);
        }
        if eq.armed
            && eq.unread() > 0
            && let Some(mut line) = self.state.vectors.get(&eq.vector)
        {
            eq.armed = line.write_all(&1u64.to_ne_bytes()).is_err();
        }
        self.state.eqs.insert(number, eq);
    }
}
