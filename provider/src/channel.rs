//! A device's one completion channel, which all of its CQs share so that they need no descriptor.
//!
//! Whoever reads an event passes it to its CQ's waiter. So that no second thread has to wake up, the
//! reader is the waiter itself where it can be: the longest sleeper among blocked threads, and a task
//! in each tokio runtime. The device's event thread reads for all other waiters.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use gilboa_driver::{Context, Result};
use gilboa_uverbs_abi::{CompEventDesc, CreateCompChannel};

use crate::descriptor::{self, Flag};
use crate::watched::{lock, wake};

/// Why a CQ gets no more completions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Overrun,
    DeviceFailed,
}

/// What other threads have to tell the owner of a CQ.
#[derive(Debug, Default)]
pub(crate) struct Notices {
    /// Set when there is a fault, or a destroyed queue to clean up after. Each poll looks at it.
    pub(crate) attention: AtomicBool,
    state: Mutex<NoticeState>,
}

#[derive(Debug, Default)]
struct NoticeState {
    events: u32,
    waker: Option<Waker>,
    fault: Option<Fault>,
}

impl Notices {
    /// Has the next event or fault wake `waker`, and takes the count of events so far.
    pub(crate) fn subscribe(&self, waker: &Waker) -> std::result::Result<u32, Fault> {
        let mut state = lock(&self.state);
        let earlier = state.waker.replace(waker.clone());
        let outcome = state.fault.map_or(Ok(std::mem::take(&mut state.events)), Err);
        drop((state, earlier));
        outcome
    }

    pub(crate) fn fault(&self) -> Option<Fault> {
        lock(&self.state).fault
    }

    fn post(&self, change: impl FnOnce(&mut NoticeState)) {
        let mut state = lock(&self.state);
        change(&mut state);
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(wake);
    }

    fn fail(&self, fault: Fault) {
        self.post(|state| {
            state.fault.get_or_insert(fault);
            self.attention.store(true, SeqCst);
        });
    }
}

#[derive(Debug)]
pub(crate) struct Channel {
    fd: OwnedFd,
    /// By the cookie that their events carry.
    queues: Mutex<HashMap<u64, Arc<Notices>>>,
    has_failed: AtomicBool,
    /// Blocked threads, in order of arrival. The first reads the channel.
    sleepers: Mutex<BTreeMap<u64, Thread>>,
    /// Ends the sleep of that reader.
    interrupt: Flag,
    is_delegated: AtomicBool,
    /// How many [`Delegation`]s there are.
    delegations: AtomicUsize,
    /// Has the event thread look at its descriptors anew.
    pub(crate) rescan: Flag,
    #[cfg(feature = "tokio")]
    tasks: Mutex<Vec<(tokio::runtime::Id, tokio::task::AbortHandle)>>,
}

impl Channel {
    pub(crate) fn new(context: &Context) -> Result<Self> {
        let reply = context.uverbs().run(&CreateCompChannel::default())?;
        // SAFETY: the command opens a descriptor.
        let fd = unsafe { descriptor::opened(reply.fd as RawFd) }?;
        descriptor::set_nonblocking(fd.as_raw_fd())?;
        Ok(Self {
            fd,
            queues: Mutex::default(),
            has_failed: false.into(),
            sleepers: Mutex::default(),
            interrupt: Flag::new()?,
            is_delegated: false.into(),
            delegations: 0.into(),
            rescan: Flag::new()?,
            #[cfg(feature = "tokio")]
            tasks: Mutex::default(),
        })
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }

    /// A channel that has failed is always readable.
    fn live_fd(&self) -> Option<RawFd> {
        (!self.has_failed.load(SeqCst)).then(|| self.fd())
    }

    pub(crate) fn add(&self, cookie: u64) -> Arc<Notices> {
        let notices = Arc::<Notices>::default();
        lock(&self.queues).insert(cookie, notices.clone());
        if self.has_failed.load(SeqCst) {
            notices.fail(Fault::DeviceFailed);
        }
        notices
    }

    pub(crate) fn remove(&self, cookie: u64) {
        let _notices = lock(&self.queues).remove(&cookie);
    }

    fn find(&self, cookie: u64) -> Option<Arc<Notices>> {
        lock(&self.queues).get(&cookie).cloned()
    }

    pub(crate) fn overrun(&self, cookie: u64) {
        self.find(cookie).inspect(|notices| notices.fail(Fault::Overrun));
    }

    pub(crate) fn fail(&self) {
        self.has_failed.store(true, SeqCst);
        let all: Vec<_> = lock(&self.queues).values().cloned().collect();
        all.iter().for_each(|notices| notices.fail(Fault::DeviceFailed));
    }

    /// Passes on all events that are waiting.
    pub(crate) fn dispatch(&self) {
        loop {
            match descriptor::read_record::<CompEventDesc>(self.fd()) {
                Ok(Some(event)) => {
                    self.find(event.cq_handle).inspect(|it| it.post(|state| state.events += 1));
                }
                Ok(None) => return,
                Err(_) => return self.fail(),
            }
        }
    }

    /// Has the event thread read the channel from now on.
    pub(crate) fn delegate(&self) {
        if !self.is_delegated.load(Relaxed) && !self.is_delegated.swap(true, SeqCst) {
            self.rescan.raise();
        }
    }

    /// What the event thread is to read.
    pub(crate) fn delegated_fd(&self) -> Option<RawFd> {
        self.live_fd()
            .filter(|_| self.is_delegated.load(SeqCst) || self.delegations.load(SeqCst) > 0)
    }

    /// Sees to it that the channel is read while the calling task waits.
    pub(crate) fn read_for_task(self: &Arc<Self>) {
        #[cfg(feature = "tokio")]
        if self.read_in_runtime().is_some() {
            return;
        }
        self.delegate();
    }

    #[cfg(feature = "tokio")]
    fn read_in_runtime(self: &Arc<Self>) -> Option<()> {
        use tokio::io::{Interest, unix::AsyncFd};

        let (runtime, mut tasks) = (tokio::runtime::Handle::try_current().ok()?, lock(&self.tasks));
        tasks.retain(|(_, task)| !task.is_finished());
        if tasks.iter().all(|(id, _)| *id != runtime.id()) {
            // SAFETY: a channel keeps its one descriptor open for as long as it lives.
            let channel =
                unsafe { AsyncFd::register_with_interest(self.clone(), Interest::READABLE) };
            let channel = channel.ok()?;
            let task = runtime.spawn(async move {
                while let Ok(mut ready) = channel.readable().await {
                    channel.get_ref().dispatch();
                    if channel.get_ref().live_fd().is_none() {
                        break;
                    }
                    ready.clear_ready();
                }
            });
            tasks.push((runtime.id(), task.abort_handle()));
        }
        Some(())
    }

    /// Ends the tasks that read it.
    pub(crate) fn close(&self) {
        #[cfg(feature = "tokio")]
        std::mem::take(&mut *lock(&self.tasks)).iter().for_each(|(_, task)| task.abort());
    }
}

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        self.fd()
    }
}

/// Has the event thread read the channel while this lives, for work that nobody may be waiting for.
#[derive(Debug)]
pub(crate) struct Delegation(Arc<Channel>);

impl Delegation {
    pub(crate) fn new(channel: &Arc<Channel>) -> Self {
        if channel.delegations.fetch_add(1, SeqCst) == 0 {
            channel.rescan.raise();
        }
        Self(channel.clone())
    }
}

impl Drop for Delegation {
    fn drop(&mut self) {
        self.0.delegations.fetch_sub(1, SeqCst);
    }
}

/// A blocked thread, as a waker.
pub(crate) struct Sleeper {
    thread: Thread,
    /// Present if it waits for a completion.
    channel: Option<Arc<Channel>>,
    is_woken: AtomicBool,
    is_reading: AtomicBool,
}

impl Sleeper {
    pub(crate) fn new(channel: Option<Arc<Channel>>) -> Arc<Self> {
        let (is_woken, is_reading) = Default::default();
        Arc::new(Self { thread: thread::current(), channel, is_woken, is_reading })
    }

    /// Returns when it has been woken, or after `timeout`.
    pub(crate) fn sleep(&self, timeout: Duration) {
        let start = Instant::now();
        let place = self.channel.as_deref().map(Place::take);
        while !self.is_woken.swap(false, SeqCst) {
            let Some(left) = timeout.checked_sub(start.elapsed()) else { break };
            match &place {
                Some(place) if place.is_first() => self.read(place.channel, left),
                _ => thread::park_timeout(left),
            }
        }
    }

    fn read(&self, channel: &Channel, timeout: Duration) {
        self.is_reading.store(true, SeqCst);
        let [has_events, is_interrupted] = match self.is_woken.load(SeqCst) {
            true => [false; 2],
            false => {
                descriptor::readable([channel.live_fd(), Some(channel.interrupt.fd())], timeout)
            }
        };
        self.is_reading.store(false, SeqCst);
        if is_interrupted {
            channel.interrupt.lower();
        }
        if has_events {
            channel.dispatch();
        }
    }
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        match &self.channel {
            Some(channel) if self.is_reading.load(SeqCst) => channel.interrupt.raise(),
            _ => self.thread.unpark(),
        }
    }
}

/// A thread's place among the sleepers. When the first leaves, the next takes over the reading.
struct Place<'a> {
    channel: &'a Channel,
    number: u64,
}

impl<'a> Place<'a> {
    fn take(channel: &'a Channel) -> Self {
        let mut sleepers = lock(&channel.sleepers);
        let number = sleepers.last_key_value().map_or(0, |(last, _)| last + 1);
        sleepers.insert(number, thread::current());
        Self { channel, number }
    }

    fn is_first(&self) -> bool {
        lock(&self.channel.sleepers).keys().next() == Some(&self.number)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut sleepers = lock(&self.channel.sleepers);
        sleepers.remove(&self.number);
        if let Some((_, next)) = sleepers.first_key_value().filter(|(it, _)| **it > self.number) {
            next.unpark();
        }
    }
}
