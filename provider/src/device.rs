//! An open card, from which everything else is created.

use std::io::Write;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, Once};
use std::time::Duration;
use std::{env, io};

use gilboa_wqe::Family;
use gilboa_wqe::address::Path;

use crate::destructors::Postponed;
use crate::events::{Event, EventThread, Monitor};
use crate::expiring::Expiring;
use crate::family::{Any, Select};
use crate::pending::Pending;
use crate::port::{self, Port, RecentPorts};
use crate::process::ProcessLocal;
use gilboa_driver::discovery;
use gilboa_driver::{Ah, Context, Error, Pd, Result, heap};

/// For how long a peer's MAC address and a GID's index are trusted. It is what Linux gives a
/// neighbour's address (`base_reachable_time`).
const LOOKUP_LIFETIME: Duration = Duration::from_secs(30);

/// A port, one of its GIDs, and whether that is of RoCE v2.
type LocalGid = (u8, [u8; 16], bool);

/// What all resources of a device keep alive. Fields are dropped in this order.
#[derive(Debug)]
pub(crate) struct Shared {
    /// Handles that take memory or a lookup to make.
    pub(crate) addresses: ProcessLocal<Mutex<Expiring<Path, Ah>>>,
    /// Where the port's table has each GID that datagrams have come to.
    pub(crate) gid_indices: Mutex<Expiring<LocalGid, Option<u8>>>,
    /// The ports and the GIDs that the latest queue pairs got.
    pub(crate) recent_ports: Mutex<RecentPorts>,
    pub(crate) pd: ProcessLocal<Pd>,
    events: ProcessLocal<EventThread>,
    pub(crate) context: ProcessLocal<heap::Arc<Context>>,
}

/// An open card, with one protection domain. Clones share it, and it closes with the last resource.
///
/// It has one thread, which sleeps until the card or the connection manager has an event.
#[derive(Debug)]
pub struct Device<F = Any> {
    pub(crate) shared: Arc<Shared>,
    family: PhantomData<F>,
}

impl Device {
    /// The names of this host's cards that gilboa can drive, such as `mlx4_0`.
    pub fn names() -> Result<Vec<String>> {
        Ok(discovery::cards()?.into_iter().map(|card| card.name).collect())
    }

    /// Opens a card by name.
    pub fn open(name: &str) -> Result<Self> {
        let cards = discovery::cards()?;
        match cards.iter().find(|card| card.name == name) {
            Some(card) => Self::on(Context::open(card.clone())?),
            None => {
                let names: Vec<_> = cards.iter().map(|card| &card.name).collect();
                Err(Error::new(
                    libc::ENODEV,
                    format_args!("there is no card {name:?}, only {names:?}"),
                ))
            }
        }
    }

    /// Opens the first card that has an active port, or else the first card.
    pub fn open_first() -> Result<Self> {
        let is_active =
            |it: &Context| port::all(it).is_ok_and(|all| all.iter().any(|it| it.active));
        let mut first = None;
        for card in discovery::cards()? {
            match Context::open(card) {
                Ok(context) if is_active(&context) => return Self::on(context),
                other => drop(first.get_or_insert(other)),
            }
        }
        let hint = "`gilboa run --sim connectx3 -- PROGRAM` simulates two";
        Self::on(first.ok_or_else(|| {
            Error::new(libc::ENODEV, format_args!("this host has no mlx4 or mthca card; {hint}"))
        })??)
    }

    pub(crate) fn on(context: heap::Arc<Context>) -> Result<Self> {
        mention_checker();
        let (pd, events) = (Pd::new(&context)?, EventThread::start(&context)?);
        // Tavor reads a handle from memory, and a `Destination` may name it at any later time (T13).
        let address_lifetime =
            if context.family() == Family::Tavor { Duration::MAX } else { LOOKUP_LIFETIME };
        let shared = Shared {
            addresses: ProcessLocal::new(Expiring::new(address_lifetime).into()),
            gid_indices: Expiring::new(LOOKUP_LIFETIME).into(),
            recent_ports: Expiring::new(port::LIFETIME).into(),
            pd: ProcessLocal::new(pd),
            events: ProcessLocal::new(events),
            context: ProcessLocal::new(context),
        };
        Ok(Self { shared: Arc::new(shared), family: PhantomData })
    }

    /// The same device, with its family in the type. Queues made from it are compiled for that
    /// family alone, with no branch on it. Fails if the card is of another.
    ///
    /// ```no_run
    /// use gilboa::family::{Arbel, ConnectX, Select, Tavor};
    /// use gilboa::{Device, Family, Result};
    ///
    /// fn job<F: Select>(device: Device<F>) -> Result<()> {
    ///     let cq = device.completion_queue(64)?;
    ///     // ...
    ///     Ok(())
    /// }
    ///
    /// let device = Device::open_first()?;
    /// match device.family() {
    ///     Family::Tavor => job(device.for_family::<Tavor>()?),
    ///     Family::Arbel => job(device.for_family::<Arbel>()?),
    ///     Family::ConnectX => job(device.for_family::<ConnectX>()?),
    /// }
    /// # ?; Ok::<(), gilboa::Error>(())
    /// ```
    pub fn for_family<F: Select>(&self) -> Result<Device<F>> {
        let (name, family) = (self.name(), self.family());
        match F::FAMILY.filter(|wanted| *wanted != family) {
            Some(wanted) => {
                Err(Error::invalid(format_args!("{name} is {family:?}, not {wanted:?}")))
            }
            None => Ok(Device { shared: self.shared.clone(), family: PhantomData }),
        }
    }
}

impl<F> Device<F> {
    /// The card's name.
    pub fn name(&self) -> &str {
        &self.shared.context.card.name
    }

    /// The card's family.
    pub fn family(&self) -> Family {
        self.shared.context.family()
    }

    /// The present state of each port.
    pub fn ports(&self) -> Result<Vec<Port>> {
        port::all(&self.shared.context)
    }

    /// The next asynchronous event, or `None` after `timeout`. The latest 1024 are kept.
    pub fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        self.event().within(timeout).transpose()
    }

    /// Like [`Self::next_event`], for a task to await.
    pub fn event(&self) -> Pending<impl Future<Output = Result<Event>> + Send + use<'_, F>> {
        Pending::new("no event came", self.shared.monitor().next())
    }
}

/// For an event loop: it is readable while [`Device::next_event`] would not wait.
impl<F> AsFd for Device<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.monitor().as_fd()
    }
}

impl<F> Clone for Device<F> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), family: PhantomData }
    }
}

impl Shared {
    pub(crate) fn monitor(&self) -> &Monitor {
        &self.events.monitor
    }

    /// The lock under which queues are created and destroyed (C13), which drops their buffers.
    pub(crate) fn numbering(&self) -> (MutexGuard<'_, ()>, Postponed) {
        (self.context.numbering(), Postponed::new())
    }

    /// Whether this is a forked child's copy, whose locks may be held by threads that it lacks.
    pub(crate) fn is_inherited(&self) -> bool {
        self.context.is_inherited()
    }
}

/// The checker lives in the plugin, so its silence here must not pass for a clean bill.
fn mention_checker() {
    static ONCE: Once = Once::new();
    let is_on = |name| env::var_os(name).is_some_and(|value| !value.is_empty() && value != "0");
    if is_on("GILBOA_CHECK") || is_on("GILBOA_TRACE") {
        let notice = "gilboa: --check and --trace do not see this program's use of the Rust API; \
                      its errors name their own causes\n";
        ONCE.call_once(|| drop(io::stderr().write_all(notice.as_bytes())));
    }
}
