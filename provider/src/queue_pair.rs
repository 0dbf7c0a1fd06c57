//! Creating and connecting queue pairs.

use std::marker::PhantomData;
use std::sync::Arc;

use gilboa_driver::queue::{QueueKey, ReceiveQueue, SendQueue};
use gilboa_driver::{Error, Qp, QpSpec, Result};
use gilboa_wqe::Transport as Format;
use gilboa_wqe::geometry::Capacity;

use crate::attachment::Attachment;
use crate::buffer::id;
use crate::completion_queue::{CompletionQueue, Cqs};
use crate::device::{Device, Shared};
use crate::endpoint::Endpoint;
use crate::family::{Any, Select};
use crate::options::Options;
use crate::pair::Pair;
use crate::port;
use crate::receiver::{Receiver, SharedReceiver, SharedSource};
use crate::sender::Sender;
use crate::srq_number::SrqNumber;
use crate::transport::{Connected, Receiving, Transport, Ud, Xrc};

/// A queue pair that cannot send yet. Its receiver can post already.
#[derive(Debug)]
pub struct Unconnected<T, F = Any> {
    queue: SendQueue,
    pub(crate) pair: Arc<Pair>,
    types: PhantomData<(T, F)>,
}

impl<F: Select> Device<F> {
    /// An RC, UC or UD queue pair with a receive queue of its own. `cqs` is `&mut cq`, or a pair of
    /// them for sends and for receives. It lives until both of its ends are dropped.
    pub fn queue_pair<T: Receiving>(
        &self,
        cqs: impl Cqs<F>,
        options: &Options,
    ) -> Result<(Unconnected<T, F>, Receiver<F>)> {
        let (qp, queue) = Unconnected::new(&self.shared, cqs, options, None)?;
        let queue = queue.ok_or_else(|| Error::absurd("receive queue"))?;
        let receiver = Receiver { queue, pair: qp.pair.clone(), family: PhantomData };
        Ok((qp, receiver))
    }

    /// The sending end of an XRC connection.
    pub fn xrc_sender(
        &self,
        cq: &mut CompletionQueue<F>,
        options: &Options,
    ) -> Result<Unconnected<Xrc, F>> {
        Unconnected::new(&self.shared, cq, options, None).map(|(qp, _)| qp)
    }
}

impl<F: Select> SharedReceiver<F> {
    /// Like [`Device::queue_pair`], for one that receives from this queue.
    pub fn queue_pair<T: Receiving>(
        &self,
        cqs: impl Cqs<F>,
        options: &Options,
    ) -> Result<Unconnected<T, F>> {
        if self.source.xrc.is_some() {
            return Err(Error::invalid("an XRC domain's receiver serves XRC senders only"));
        }
        Unconnected::new(&self.source.device, cqs, options, Some(&self.source)).map(|(qp, _)| qp)
    }
}

impl<T: Transport, F: Select> Unconnected<T, F> {
    fn new(
        device: &Arc<Shared>,
        mut cqs: impl Cqs<F>,
        options: &Options,
        source: Option<&Arc<SharedSource>>,
    ) -> Result<(Self, Option<ReceiveQueue>)> {
        let (port, wire) = port::choose(&device.context, &device.recent_ports, options)?;
        let shared = [cqs.for_sends().shared_for(device)?, cqs.for_receives().shared_for(device)?];
        let entries = options.entries.max(1);
        let spec = QpSpec {
            transport: T::FORMAT,
            pd: &device.pd,
            send_cq: &shared[0].cq,
            receive_cq: Some(&shared[1].cq),
            srq: source.map(|source| &*source.srq),
            capacity: Capacity {
                sends: options.sends.max(1),
                receives: options.receives.max(1),
                // A header and a payload always fit.
                send_entries: entries.max(2),
                receive_entries: entries,
                inline: options.inline,
            },
            signal_all: false,
            abortable: false,
            create_flags: None,
            tso_header: 0,
            cookie: device.monitor().new_cookie(),
            release: Some(id::RELEASE),
        };
        // Declared first, so that on failure it is dropped after the lock below, which it takes too.
        let mut pair;
        let numbering = device.numbering();
        cqs.for_sends().clean();
        cqs.for_receives().clean();
        let (qp, halves) = Qp::create(&device.context, &spec)?;
        let (number, Capacity { sends, receives, .. }) = (qp.number, qp.capacity);
        let parent = source.map(|source| source.clone() as _);
        pair = Pair::new(device, (qp, spec.cookie), (port, wire), options, parent);
        let sends = Attachment { key: QueueKey::send(number), requests: sends, srq: None };
        pair.queues.push((cqs.for_sends().admit(sends), sends));
        if T::FORMAT != Format::Xrc {
            let requests = source.map_or(receives, |source| source.srq.requests);
            let srq = source.map(|source| SrqNumber(source.srq.number));
            let receives = Attachment { key: QueueKey::receive(number), requests, srq };
            pair.queues.push((cqs.for_receives().admit(receives), receives));
        }
        drop(numbering);
        cqs.for_sends().grow()?;
        cqs.for_receives().grow()?;
        pair.initialise(T::FORMAT)?;
        Ok((Self { queue: halves.send, pair: pair.into(), types: PhantomData }, halves.receive))
    }

    /// For a queue pair that has reached RTS.
    pub(crate) fn into_sender(self) -> Sender<T, F> {
        Sender::new(self.queue, self.pair)
    }

    /// What the peer needs in order to reach this queue pair.
    pub fn endpoint(&self) -> Endpoint<T> {
        Endpoint::of(self.pair.wire)
    }
}

impl<T: Connected, F: Select> Unconnected<T, F> {
    /// Connects to `peer`, which must connect to this end too. The MTU and the number of reads in
    /// flight are the most that both ends allow.
    pub fn connect(self, peer: &Endpoint<T::Peer>) -> Result<Sender<T, F>> {
        self.pair.receive_from(&peer.wire, T::FORMAT == Format::Rc)?;
        self.pair.start_sending((T::FORMAT != Format::Uc).then_some(&peer.wire))?;
        Ok(self.into_sender())
    }
}

impl<F: Select> Unconnected<Ud, F> {
    /// Starts receiving and sending datagrams, which needs no peer.
    pub fn start(self) -> Result<Sender<Ud, F>> {
        self.pair.receive_from_all()?;
        self.pair.start_sending(None)?;
        Ok(self.into_sender())
    }
}
