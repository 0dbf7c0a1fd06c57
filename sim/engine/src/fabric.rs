//! Two cards and the subnet between them.
#![allow(unused_variables)]

use std::any::Any;
use std::time::Duration;

use crate::*;

/// How many cards a fabric has. Calls name them by index, and panic on any other.
pub const CARDS: usize = 2;

/// What to simulate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// The kind of both cards.
    pub model: Model,
    /// Whether a ConnectX has BlueFlame registers.
    pub blueflame: bool,
    /// Whether the front end reports every store to watched memory ([`Fabric::stored`]).
    pub strict: bool,
    /// Whether to explain failures ([`Event::Finding`]).
    pub findings: bool,
    /// Whether software runs on before the card has seen its doorbell. That turns off the checks
    /// that compare a doorbell with memory that software may since have changed.
    pub posted_stores: bool,
}

impl Config {
    /// Plain cards of this model.
    pub fn new(model: Model) -> Self {
        Self { model, blueflame: true, strict: false, findings: false, posted_stores: false }
    }
}

/// A page of a card that software stores to, by the index of its UAR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Page {
    /// The doorbells.
    Doorbell(u32),
    /// The BlueFlame registers.
    BlueFlame(u32),
}

/// Something that goes wrong on purpose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A port's link goes down, or comes up again.
    Link {
        /// The card.
        card: usize,
        /// The port.
        port: u8,
        /// The link's new state.
        up: bool,
    },
    /// From now on, messages are lost at random.
    Loss {
        /// One in this many is lost; 0 ends the loss.
        one_in: u32,
        /// The seed of the choice.
        seed: u64,
    },
    /// The card with this index fails: it raises its last event, and touches memory no more.
    Fatal(usize),
}

/// Two cards and the subnet between them.
pub struct Fabric { host: Box<dyn Host>, profile: Profile, ports: [Vec<Port>; CARDS] }

impl Fabric {
    /// Two idle cards with every link up.
    pub fn new(config: Config, host: impl Host) -> Self {
        let mut profile = config.model.profile();
        if !config.blueflame { profile.blueflame_size = 0; }
        let ports = [0, 1].map(|card| (1..=profile.ports).map(|n| Port::new(&profile, card, n)).collect());
        Self { host: Box::new(host), profile, ports }
    }
    /// The host that was given to [`Fabric::new`]. Panics if `H` is another type.
    pub fn host_mut<H: Host>(&mut self) -> &mut H { (&mut *self.host as &mut dyn Any).downcast_mut().expect("the host's type") }
    /// The cards' facts, with BlueFlame as configured.
    pub fn profile(&self) -> &Profile { &self.profile }
    /// A port, by its number from 1.
    pub fn port(&self, card: usize, port: u8) -> Option<&Port> { self.ports[card].get(usize::from(port).checked_sub(1)?) }
    /// A port, to change its addresses and tables.
    pub fn port_mut(&mut self, card: usize, port: u8) -> Option<&mut Port> { self.ports[card].get_mut(usize::from(port).checked_sub(1)?) }
    /// Adds a region.
    pub fn register(&mut self, card: usize, region: Region) -> Result<(), Error> { Ok(()) }
    /// Replaces the region that has the same key, unless a window is bound to it.
    pub fn reregister(&mut self, card: usize, region: Region) -> Result<(), Error> { Ok(()) }
    /// Adds an unbound window.
    pub fn create_window(&mut self, card: usize, key: u32, pd: u32, kind: WindowKind) -> Result<(), Error> { Ok(()) }
    /// Removes a window (by any of its keys), or a region that has no window bound to it.
    pub fn deregister(&mut self, card: usize, key: u32) -> Result<(), Error> { Ok(()) }
    /// Adds a CQ.
    pub fn create_cq(&mut self, card: usize, cq: u32, context: CqContext) -> Result<(), Error> { Ok(()) }
    /// Moves a CQ to a new ring.
    pub fn resize_cq(&mut self, card: usize, cq: u32, buffer: Buffer, entries: u32) -> Result<(), Error> { Ok(()) }
    /// Removes a CQ.
    pub fn destroy_cq(&mut self, card: usize, cq: u32) -> Result<(), Error> { Ok(()) }
    /// Adds an SRQ.
    pub fn create_srq(&mut self, card: usize, srq: u32, context: SrqContext) -> Result<(), Error> { Ok(()) }
    /// Sets an SRQ's limit; 0 disarms it.
    pub fn arm_srq(&mut self, card: usize, srq: u32, limit: u32) -> Result<(), Error> { Ok(()) }
    /// An SRQ's limit, which is 0 again once its event has fired.
    pub fn srq_limit(&self, card: usize, srq: u32) -> Result<u32, Error> { Ok(0) }
    /// Removes an SRQ.
    pub fn destroy_srq(&mut self, card: usize, srq: u32) -> Result<(), Error> { Ok(()) }
    /// Adds a QP in RESET.
    pub fn create_qp(&mut self, card: usize, qp: u32, context: QpContext) -> Result<(), Error> { Ok(()) }
    /// A QP's present attributes.
    pub fn query_qp(&self, card: usize, qp: u32) -> Result<QpAttributes, Error> { Ok(QpAttributes::default()) }
    /// Replaces a QP's attributes: query them, change some, and pass them here.
    pub fn modify_qp(&mut self, card: usize, qp: u32, attributes: QpAttributes) -> Result<(), Error> { Ok(()) }
    /// Removes a QP with its groups and flows. It writes no more CQEs.
    pub fn destroy_qp(&mut self, card: usize, qp: u32) -> Result<(), Error> { Ok(()) }
    /// Adds a QP to a multicast group. For a raw packet QP, the GID's last 6 bytes are the MAC.
    pub fn attach_multicast(&mut self, card: usize, qp: u32, group: Gid) -> Result<(), Error> { Ok(()) }
    /// Takes a QP out of a multicast group.
    pub fn detach_multicast(&mut self, card: usize, qp: u32, group: Gid) -> Result<(), Error> { Ok(()) }
    /// Adds a steering rule, and returns its id.
    pub fn attach_flow(&mut self, card: usize, flow: Flow) -> Result<u64, Error> { Ok(0) }
    /// Removes a steering rule.
    pub fn detach_flow(&mut self, card: usize, id: u64) -> Result<(), Error> { Ok(()) }
    /// Takes a store to a page, with its bytes in memory order. Adjacent ascending stores to a
    /// BlueFlame register may be joined into one call.
    pub fn store(&mut self, card: usize, page: Page, offset: u32, bytes: &[u8]) {}
    /// The cards' clock, in ticks of [`Profile::clock_khz`].
    pub fn clock(&self) -> u64 { 0 }
    /// When [`Fabric::advance`] has work, on the host's clock; `None` while the cards are idle.
    pub fn next_deadline(&self) -> Option<Duration> { None }
    /// Runs the timers that are due.
    pub fn advance(&mut self) {}
    /// Takes the oldest event from the outbox.
    pub fn next_event(&mut self) -> Option<Event> { None }
    /// What a card has done.
    pub fn counters(&self, card: usize) -> Counters { Counters::default() }
    /// Makes something go wrong.
    pub fn inject(&mut self, fault: Fault) -> Result<(), Error> { Ok(()) }
    /// In strict mode, the memory of a QP, SRQ or CQ whose stores must be reported, from its
    /// creation to its destruction. The engine never writes to it.
    pub fn watched(&self, card: usize, queue: Queue) -> Vec<Span> { Vec::new() }
    /// In strict mode, looks at memory after one store instruction, before its thread runs on.
    /// `span` covers the store. It may be wider: the engine finds what changed.
    pub fn stored(&mut self, span: Span) {}
}
