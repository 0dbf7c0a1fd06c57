//! The ten operations, each as a [`Trial`].

use anyhow::{Context, Result};
use gilboa::family::Any;

use crate::card::{Card, Work};
use crate::catalog::{Contender, Operation};
use crate::interface::floor::Floor;
use crate::interface::safe::Safe;
use crate::interface::{BATCH, Interface, Providers, Sizes, for_family};
use crate::program::{self, Books, Harvest, Trial, post_each};
use crate::ring;

/// The depth of each queue, and how many requests are timed at a stretch.
pub(crate) const DEPTH: usize = 128;

pub(crate) fn trial(
    providers: &Providers,
    contender: Contender,
    operation: Operation,
) -> Result<Box<dyn Trial>> {
    match contender {
        Contender::Stock => Single::start(providers.verbs::<false>(true)?, operation),
        Contender::Plugin => Single::start(providers.verbs::<false>(false)?, operation),
        Contender::Wr => Single::start(providers.verbs::<true>(false)?, operation),
        Contender::Rust => {
            for_family!(providers, F => Single::start(Safe::<F>::new(providers)?, operation))
        }
        Contender::RustAny => Single::start(Safe::<Any>::new(providers)?, operation),
        Contender::Floor => {
            for_family!(providers, F => Single::start(Floor::<F>::new(providers)?, operation))
        }
    }
    .with_context(|| format!("cannot set up {} for \"{operation}\"", contender.title()))
}

enum Queues<I: Interface> {
    Connected(I::Sender, I::Receiver),
    Datagrams(I::Datagrams),
    Shared(I::Shared),
}

/// One queue pair and one CQ on one thread.
struct Single<I: Interface> {
    api: I,
    queues: Queues<I>,
    cq: I::Cq,
    operation: Operation,
    work: Work,
    requests: usize,
    next_tag: u32,
    ready: Vec<I::Buffer>,
    harvest: Harvest<I>,
    books: Books<I>,
}

impl<I: Interface> Single<I> {
    fn start(mut api: I, operation: Operation) -> Result<Box<dyn Trial>> {
        let work = match operation {
            Operation::Send | Operation::PollOne | Operation::PollEmpty => Work::Send,
            Operation::Inline => Work::Inline,
            Operation::List => Work::List,
            Operation::UdSend => Work::Datagram,
            Operation::Recv | Operation::PollBatch => Work::Receive,
            Operation::SrqRecv | Operation::PollSrq => Work::SharedReceive,
        };
        let ((queues, cq), rings) = ring::created(|| {
            let (mut cq, sizes) = (api.cq(DEPTH)?, Sizes::of_depth(DEPTH));
            let queues = match work {
                Work::Datagram => Queues::Datagrams(api.datagrams(&mut cq, sizes)?),
                Work::SharedReceive => Queues::Shared(api.shared(&mut cq, sizes)?),
                _ => {
                    let (sender, receiver) = api.connected(&mut cq, sizes)?;
                    Queues::Connected(sender, receiver)
                }
            };
            Ok((queues, cq))
        })?;
        // A receiver keeps its queue full. A sender has spares, so a stale WQE names the wrong one.
        let spares = if matches!(work, Work::Receive | Work::SharedReceive) { 0 } else { BATCH };
        // SAFETY: the queues live as long as the trial, which uses them and the card in turn.
        let card = unsafe { Card::new(api.family(), &rings) }?;
        let books = Books::new(card, work, api.buffers(DEPTH + spares)?);
        let (ready, harvest) = (Vec::with_capacity(DEPTH), Harvest::with_room(DEPTH));
        let (requests, next_tag) = (0, 0);
        Ok(Box::new(Self {
            api,
            queues,
            cq,
            operation,
            work,
            requests,
            next_tag,
            ready,
            harvest,
            books,
        }))
    }

    fn post(&mut self) -> Result<()> {
        let Self { api, ready, .. } = self;
        match (&mut self.queues, self.work) {
            (Queues::Datagrams(queue), _) => send_datagrams(api, queue, ready),
            (Queues::Shared(queue), _) => receive_shared(api, queue, ready),
            (Queues::Connected(_, receiver), Work::Receive) => receive(api, receiver, ready),
            (Queues::Connected(sender, _), Work::List) => write_lists(api, sender, ready),
            (Queues::Connected(sender, _), Work::Inline) => {
                program::write_inline(api, sender, &mut self.next_tag, self.requests)
            }
            (Queues::Connected(sender, _), _) => program::send(api, sender, ready),
        }
    }

    fn complete(&mut self) -> Result<()> {
        self.books.execute(self.requests)?;
        self.books.card.report()
    }

    fn polls_completions(&self) -> bool {
        matches!(self.operation, Operation::PollOne | Operation::PollBatch | Operation::PollSrq)
    }
}

impl<I: Interface> Trial for Single<I> {
    fn prepare(&mut self, requests: usize) -> Result<()> {
        self.requests = requests;
        if self.operation != Operation::PollEmpty {
            self.books.stage(requests, &mut self.ready);
        }
        if self.polls_completions() {
            self.post()?;
            self.complete()?;
        }
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        let Self { harvest, cq, requests, .. } = self;
        match self.operation {
            Operation::PollOne | Operation::PollEmpty => harvest.poll::<1>(cq, *requests),
            Operation::PollBatch | Operation::PollSrq => {
                harvest.poll::<BATCH>(cq, *requests / BATCH)
            }
            _ => self.post(),
        }
    }

    fn settle(&mut self) -> Result<()> {
        if self.operation == Operation::PollEmpty {
            return self.books.collect(0, &mut self.harvest);
        }
        if !self.polls_completions() {
            self.complete()?;
            self.harvest.poll::<BATCH>(&mut self.cq, self.requests / BATCH + 1)?;
        }
        self.books.collect(self.requests, &mut self.harvest)
    }
}

#[inline(never)]
fn write_lists<I: Interface>(
    api: &mut I,
    sender: &mut I::Sender,
    ready: &mut Vec<I::Buffer>,
) -> Result<()> {
    let (lists, mut buffers) = (ready.len() / BATCH, program::take_all(ready));
    for _ in 0..lists {
        api.write_list(sender, buffers.by_ref().take(BATCH))?;
    }
    Ok(())
}

#[inline(never)]
fn send_datagrams<I: Interface>(
    api: &mut I,
    queue: &mut I::Datagrams,
    ready: &mut Vec<I::Buffer>,
) -> Result<()> {
    post_each(ready, |buffer| api.send_datagram(queue, buffer))
}

#[inline(never)]
fn receive<I: Interface>(
    api: &mut I,
    receiver: &mut I::Receiver,
    ready: &mut Vec<I::Buffer>,
) -> Result<()> {
    post_each(ready, |buffer| api.receive(receiver, buffer))
}

#[inline(never)]
fn receive_shared<I: Interface>(
    api: &mut I,
    queue: &mut I::Shared,
    ready: &mut Vec<I::Buffer>,
) -> Result<()> {
    post_each(ready, |buffer| api.receive_shared(queue, buffer))
}
