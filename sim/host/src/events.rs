//! Completion channels and the files of asynchronous events.

use std::collections::VecDeque;

use gilboa_sim_engine::{AsyncEvent, Queue};
use gilboa_sim_wire::FileKind;
use gilboa_uverbs_abi::{AsyncEventDesc, CompEventDesc, event_type};
use zerocopy::IntoBytes;

use crate::caller::Caller;
use crate::device::Holder;
use crate::errno::*;
use crate::kernel::Kernel;

pub struct EventFile {
    /// The uverbs file that made it.
    pub owner: u64,
    pub is_channel: bool,
    /// Whether its owner is gone, so that reading it fails.
    is_closed: bool,
    queue: VecDeque<Pending>,
}

struct Pending {
    event: AsyncEventDesc,
    /// The object that counts the event once it is read, and takes it back if destroyed before.
    handle: Option<u32>,
}

impl Kernel {
    /// Gives the caller a new event file, and returns its id and descriptor.
    pub(crate) fn open_event_file(
        &mut self,
        owner: u64,
        is_channel: bool,
        caller: &mut dyn Caller,
    ) -> Result<(u64, u32)> {
        let (file, descriptor) = self.install(FileKind::Events, 0, caller)?;
        self.event_files.insert(
            file,
            EventFile { owner, is_channel, is_closed: false, queue: VecDeque::new() },
        );
        Ok((file, descriptor))
    }

    pub(crate) fn read_event(
        &mut self,
        file: u64,
        address: u64,
        length: u64,
        caller: &mut dyn Caller,
    ) -> Result<Option<u64>> {
        let events = self.event_files.get_mut(&file).ok_or(EINVAL)?;
        require(!events.is_closed, EIO)?;
        let (owner, is_channel) = (events.owner, events.is_channel);
        let size =
            if is_channel { size_of::<CompEventDesc>() } else { size_of::<AsyncEventDesc>() };
        require(events.queue.is_empty() || length >= size as u64, EINVAL)?;
        let pending = events.queue.pop_front();
        if events.queue.is_empty() {
            self.set_unreadable(file, caller);
        }
        let Some(Pending { event, handle }) = pending else { return Ok(None) };
        if let Some(object) =
            handle.and_then(|handle| self.contexts.get_mut(&owner)?.objects.get_mut(handle))
        {
            let count =
                if is_channel { &mut object.completion_events } else { &mut object.async_events };
            *count = count.wrapping_add(1);
        }
        caller.write(address, &event.as_bytes()[..size])?;
        Ok(Some(size as u64))
    }

    /// Takes back the events of an object that is being destroyed.
    pub(crate) fn withdraw_events(&mut self, file: u64, handle: u32, caller: &mut dyn Caller) {
        let Some(events) = self.event_files.get_mut(&file).filter(|events| !events.is_closed)
        else {
            return;
        };
        events.queue.retain(|pending| pending.handle != Some(handle));
        if events.queue.is_empty() {
            self.set_unreadable(file, caller);
        }
    }

    /// Wakes the readers of the completion channels of `owner` with EIO.
    pub(crate) fn close_channels(&mut self, owner: u64) {
        let channels = self
            .event_files
            .iter_mut()
            .filter(|(_, events)| events.owner == owner && events.is_channel);
        let closed: Vec<u64> = channels
            .map(|(&file, events)| {
                events.is_closed = true;
                file
            })
            .collect();
        closed.into_iter().for_each(|file| self.set_readable(file));
    }

    fn post(&mut self, file: u64, element: u64, event_type: u32, handle: Option<u32>) {
        if let Some(events) = self.event_files.get_mut(&file) {
            events.queue.push_back(Pending {
                event: AsyncEventDesc { element, event_type, reserved: 0 },
                handle,
            });
            self.set_readable(file);
        }
    }

    /// Tells each object that stands for `queue`: of a completion if `event` is `None`.
    fn post_to_holders(&mut self, card: usize, queue: Queue, event: Option<u32>) {
        for Holder { file, handle } in
            self.devices[card].holders.get(&queue).cloned().unwrap_or_default()
        {
            let Some(object) =
                self.contexts.get_mut(&file).and_then(|context| context.objects.get_mut(handle))
            else {
                continue;
            };
            let element = object.user_handle;
            if let Some(target) = if event.is_some() { object.async_file } else { object.channel } {
                self.post(target, element, event.unwrap_or(0), Some(handle));
            }
        }
    }

    pub(crate) fn post_completion_event(&mut self, card: usize, cq: u32) {
        self.post_to_holders(card, Queue::Cq(cq), None);
    }

    pub(crate) fn post_async_event(&mut self, card: usize, event: AsyncEvent) {
        let (queue, code) = match event {
            AsyncEvent::CqError(cq) => (Queue::Cq(cq), event_type::CQ_ERR),
            AsyncEvent::QpFatal(qp) => (Queue::Qp(qp), event_type::QP_FATAL),
            AsyncEvent::QpRequestError(qp) => (Queue::Qp(qp), event_type::QP_REQ_ERR),
            AsyncEvent::QpAccessError(qp) => (Queue::Qp(qp), event_type::QP_ACCESS_ERR),
            AsyncEvent::Established(qp) => (Queue::Qp(qp), event_type::COMM_EST),
            AsyncEvent::SqDrained(qp) => (Queue::Qp(qp), event_type::SQ_DRAINED),
            AsyncEvent::LastWqeReached(qp) => (Queue::Qp(qp), event_type::QP_LAST_WQE_REACHED),
            AsyncEvent::SrqLimit(srq) => (Queue::Srq(srq), event_type::SRQ_LIMIT_REACHED),
            AsyncEvent::PortActive(port) => {
                return self.broadcast(card, port, event_type::PORT_ACTIVE);
            }
            AsyncEvent::PortError(port) => return self.broadcast(card, port, event_type::PORT_ERR),
            AsyncEvent::DeviceFatal => return self.broadcast(card, 0, event_type::DEVICE_FATAL),
        };
        self.post_to_holders(card, queue, Some(code));
    }

    /// Tells everyone who has the card open.
    pub(crate) fn broadcast(&mut self, card: usize, port: u8, event: u32) {
        let listeners = self
            .contexts
            .values()
            .filter(|context| context.card == card && !context.is_disassociated);
        for file in listeners.filter_map(|context| context.async_file).collect::<Vec<_>>() {
            self.post(file, port.into(), event, None);
        }
    }
}
