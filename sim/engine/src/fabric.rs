//! Two cards and the subnet between them: ports, time, events and faults.

use std::any::Any;
use std::time::Duration;

use crate::bus::Bus;
use crate::card::Card;
use crate::dma::Dma;
use crate::error::Error;
use crate::event::{AsyncEvent, Counters, Event};
use crate::host::Host;
use crate::model::{Model, Profile};
use crate::port::Port;
use crate::strict::Watches;
use crate::timers::Timer;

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
    /// Whether QPs are created anew at each move from RESET to INIT, as firmware sees it. Their
    /// rings may then have been used before.
    pub contexts_at_init: bool,
}

impl Config {
    /// Plain cards of this model.
    pub fn new(model: Model) -> Self {
        Self { model, blueflame: true, strict: false, findings: false, contexts_at_init: false }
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
pub struct Fabric {
    pub(crate) bus: Bus,
    pub(crate) cards: [Card; CARDS],
    pub(crate) watches: Watches,
    loss: Option<(u32, fastrand::Rng)>,
}

impl Fabric {
    /// Two idle cards with every link up.
    pub fn new(config: Config, host: impl Host) -> Self {
        let mut profile = config.model.profile();
        if !config.blueflame {
            profile.blueflame_size = 0;
        }
        Self {
            bus: Bus::new(Dma::new(Box::new(host)), config, profile),
            cards: std::array::from_fn(|index| Card::new(&profile, index)),
            watches: Watches::default(),
            loss: None,
        }
    }

    /// The host that was given to [`Fabric::new`]. Panics if `H` is another type.
    pub fn host_mut<H: Host>(&mut self) -> &mut H {
        (&mut *self.bus.dma.host as &mut dyn Any).downcast_mut().expect("the host's own type")
    }

    /// The cards' facts, with BlueFlame as configured.
    pub fn profile(&self) -> &Profile {
        &self.bus.profile
    }

    /// A port, by its number from 1.
    pub fn port(&self, card: usize, port: u8) -> Option<&Port> {
        self.cards[card].port(port)
    }

    /// A port, to change its addresses and tables.
    pub fn port_mut(&mut self, card: usize, port: u8) -> Option<&mut Port> {
        self.cards[card].port_mut(port)
    }

    /// The cards' 48-bit clock, in ticks of [`Profile::clock_khz`].
    pub fn clock(&self) -> u64 {
        self.bus.clock()
    }

    /// The time on the host's clock.
    pub fn now(&self) -> Duration {
        self.bus.dma.host.now()
    }

    /// When [`Fabric::advance`] has work, on the host's clock; `None` while the cards are idle.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.bus.timers.next_deadline()
    }

    /// Runs the timers that are due.
    pub fn advance(&mut self) {
        let now = self.bus.dma.host.now();
        while let Some((subject, timer)) = self.bus.timers.take_due(now) {
            let (card, qp) = (&mut self.cards[subject.card], subject.number());
            match timer {
                _ if card.failed => {}
                Timer::Flush => card.flush_receives(&mut self.bus, qp),
                Timer::Retry => {
                    card.qp(qp).attempts.parked = false;
                    self.transmit(subject.card, qp);
                }
            }
            self.settle();
        }
    }

    /// Fails the QPs that the last request doomed.
    pub(crate) fn settle(&mut self) {
        self.cards.iter_mut().for_each(|card| card.fail_doomed(&mut self.bus));
    }

    /// Takes the oldest event from the outbox.
    pub fn next_event(&mut self) -> Option<Event> {
        self.bus.outbox.pop_front()
    }

    /// What a card has done.
    pub fn counters(&self, card: usize) -> Counters {
        self.cards[card].counters
    }

    /// Makes something go wrong.
    pub fn inject(&mut self, fault: Fault) -> Result<(), Error> {
        match fault {
            Fault::Link { card, port, up } => {
                let state = self.cards.get_mut(card).and_then(|card| card.port_mut(port));
                if std::mem::replace(&mut state.ok_or(Error::Unknown("port"))?.active, up) != up {
                    let event = if up { AsyncEvent::PortActive } else { AsyncEvent::PortError };
                    self.bus.raise(card, event(port));
                }
            }
            Fault::Loss { one_in, seed } => {
                self.loss = (one_in > 0).then(|| (one_in, fastrand::Rng::with_seed(seed)));
            }
            Fault::Fatal(index) => {
                let card = self.cards.get_mut(index).ok_or(Error::Unknown("card"))?;
                if !std::mem::replace(&mut card.failed, true) {
                    card.ports.iter_mut().for_each(|port| port.active = false);
                    self.bus.raise(index, AsyncEvent::DeviceFatal);
                }
            }
        }
        Ok(())
    }

    /// Whether the next message is one to lose.
    pub(crate) fn loses_message(&mut self) -> bool {
        self.loss.as_mut().is_some_and(|(one_in, random)| random.u32(..*one_in) == 0)
    }
}
