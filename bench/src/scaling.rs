//! Many queue pairs, and two threads.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use gilboa_sim_wire::control::Ring;

use crate::card::{Card, Work};
use crate::catalog::{Contender, Scenario};
use crate::duet::{self, Duet};
use crate::interface::safe::Safe;
use crate::interface::verbs::Verbs;
use crate::interface::{BATCH, Interface, Providers, Sizes, for_family};
use crate::operations::DEPTH;
use crate::program::{self, Books, Harvest, Trial};
use crate::report::{ScenarioResult, figures};
use crate::{Plan, ring, timing};

/// The requests of one thread at a stretch: enough to dwarf the skew between the two starts.
const STRETCH: usize = 512;
/// The queues of a program that has thousands.
const SHALLOW: usize = 16;
/// The least share of rounds, as a divisor, in which two threads must have run at once.
const QUORUM: usize = 5;

/// Evaluates `$body` for the stock provider, the plugin and the Rust API, with `$new` making each.
macro_rules! for_each_interface {
    ($providers:expr, $new:ident => $body:expr) => {{
        let mut all = Vec::new();
        for is_stock in [true, false] {
            let $new = || $providers.verbs::<false>(is_stock);
            all.push($body);
        }
        for_family!($providers, F => {
            let $new = || Safe::<F>::new($providers);
            all.push($body);
        });
        all
    }};
}
const CONTENDERS: [Contender; 3] = [Contender::Stock, Contender::Plugin, Contender::Rust];

pub(crate) fn measure(scenario: Scenario, plan: &Plan) -> Result<ScenarioResult> {
    let providers = &Providers::open()?;
    let own = |work| -> Result<Vec<Duet>> {
        let sizes = Sizes::of_depth(STRETCH);
        Ok(for_each_interface!(providers, new => {
            [Cycle::start(new()?, work, 1, sizes)?, Cycle::start(new()?, work, 1, sizes)?]
        }))
    };
    let (mut duets, queue_pairs, requests) = match scenario {
        Scenario::ManyQps => return many_queue_pairs(providers, plan),
        Scenario::OwnQps => (own(Work::Send)?, 2, 2 * STRETCH),
        Scenario::OwnQpsInline => (own(Work::Inline)?, 2, 2 * STRETCH),
        // A `Sender` has one owner, so the Rust API has no such case.
        Scenario::SharedQp => {
            let duets = [true, false].map(|is_stock| shared_qp(providers.verbs(is_stock)?));
            (duets.into_iter().collect::<Result<_>>()?, 1, 2 * STRETCH)
        }
        Scenario::PostAndPoll => {
            (for_each_interface!(providers, new => post_and_poll(new()?)?), 1, STRETCH)
        }
    };

    let rounds = duet::race(&mut duets, STRETCH, plan.rounds)?;
    let is_concurrent = |round: &usize| rounds.iter().all(|own| own[*round].is_concurrent);
    let valid = (0..plan.rounds).filter(is_concurrent).count() * QUORUM >= plan.rounds;
    let per_request = |round: &duet::Round| {
        (round.is_concurrent || !valid).then_some(round.nanoseconds / requests as f64)
    };
    let rounds: Vec<_> = rounds.iter().map(|own| own.iter().map(per_request).collect()).collect();
    Ok(result(scenario, queue_pairs, valid, &rounds))
}

fn many_queue_pairs(providers: &Providers, plan: &Plan) -> Result<ScenarioResult> {
    let (count, sizes) = (plan.many_queue_pairs, Sizes::of_depth(SHALLOW));
    let mut trials =
        for_each_interface!(providers, new => Cycle::start(new()?, Work::Send, count, sizes)?);
    let mut rounds = vec![Vec::new(); trials.len()];
    for _ in 0..plan.rounds {
        for (trial, rounds) in trials.iter_mut().zip(&mut rounds) {
            rounds.push(Some(timing::round(&mut **trial, DEPTH)? / DEPTH as f64));
        }
    }
    Ok(result(Scenario::ManyQps, count, true, &rounds))
}

fn result(
    scenario: Scenario,
    queue_pairs: usize,
    valid: bool,
    rounds: &[Vec<Option<f64>>],
) -> ScenarioResult {
    let all: Vec<_> = CONTENDERS.into_iter().zip(rounds.iter().map(Vec::as_slice)).collect();
    ScenarioResult { scenario, queue_pairs, valid, contenders: figures(&all) }
}

/// RC queue pairs on one CQ.
struct Queues<I: Interface> {
    senders: Vec<I::Sender>,
    receivers: Vec<I::Receiver>,
    cq: I::Cq,
}

impl<I: Interface> Queues<I> {
    fn new(api: &mut I, count: usize, sizes: Sizes) -> Result<(Self, Vec<Ring>)> {
        ring::created(|| {
            let mut cq = api.cq(2 * STRETCH)?;
            let ends = (0..count).map(|_| api.connected(&mut cq, sizes));
            let (senders, receivers) = ends.collect::<Result<_>>()?;
            Ok(Self { senders, receivers, cq })
        })
    }
}

/// # Safety
/// As for [`Card::new`].
unsafe fn books<I: Interface>(api: &mut I, work: Work, rings: &[Ring]) -> Result<Books<I>> {
    // SAFETY: the caller's promise.
    let card = unsafe { Card::new(api.family(), rings) }?;
    Ok(Books::new(card, work, api.buffers(2 * STRETCH + BATCH)?))
}

/// Polls the completions of the last stretch, and posts as many requests again.
struct Cycle<I: Interface> {
    api: I,
    queues: Queues<I>,
    work: Work,
    /// The index of each queue pair, shuffled, and how far the turns have come.
    order: Vec<usize>,
    place: usize,
    /// For each request of this stretch, the index of its queue pair.
    turns: Vec<usize>,
    outstanding: usize,
    next_tag: u32,
    ready: Vec<I::Buffer>,
    harvest: Harvest<I>,
    books: Books<I>,
}

impl<I: Interface> Cycle<I> {
    fn start(mut api: I, work: Work, count: usize, sizes: Sizes) -> Result<Box<dyn Trial>> {
        let (queues, rings) = Queues::new(&mut api, count, sizes)?;
        let mut order: Vec<_> = (0..count).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut order);
        Ok(Box::new(Self {
            // SAFETY: the queues live as long as the trial, which uses them and the card in turn.
            books: unsafe { books(&mut api, work, &rings) }?,
            api,
            queues,
            work,
            order,
            place: 0,
            turns: Vec::new(),
            outstanding: 0,
            next_tag: 0,
            ready: Vec::new(),
            harvest: Harvest::with_room(STRETCH),
        }))
    }
}

impl<I: Interface> Trial for Cycle<I> {
    fn prepare(&mut self, requests: usize) -> Result<()> {
        let places = self.place..self.place + requests;
        self.place = places.end % self.order.len();
        self.turns.clear();
        self.turns.extend(places.map(|place| self.order[place % self.order.len()]));
        self.books.stage(requests, &mut self.ready);
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        let Self { api, queues: Queues { senders, cq, .. }, .. } = self;
        self.harvest.poll::<BATCH>(cq, self.outstanding / BATCH)?;
        if self.work == Work::Inline {
            return program::write_inline(
                api,
                &mut senders[0],
                &mut self.next_tag,
                self.turns.len(),
            );
        }
        for (&turn, buffer) in self.turns.iter().zip(&mut *program::take_all(&mut self.ready)) {
            api.send(&mut senders[turn], buffer)?;
        }
        Ok(())
    }

    fn settle(&mut self) -> Result<()> {
        self.books.collect(self.outstanding, &mut self.harvest)?;
        for &turn in &self.turns {
            self.books.execute_on(I::number(&self.queues.senders[turn]))?;
        }
        self.outstanding = self.turns.len();
        self.books.card.report()
    }
}

/// What the two threads of one queue pair share, outside the clock only.
struct Common<I: Interface> {
    books: Books<I>,
    /// The requests whose completions are yet to be written.
    executed: usize,
    /// They keep the rings alive for the card.
    _receivers: Vec<I::Receiver>,
}

type Shared<I> = Arc<Mutex<Common<I>>>;

fn lock<I: Interface>(shared: &Shared<I>) -> MutexGuard<'_, Common<I>> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

fn one_queue_pair<I: Interface>(api: &mut I) -> Result<(I::Sender, I::Cq, Shared<I>)> {
    let (mut queues, rings) = Queues::new(api, 1, Sizes::of_depth(2 * STRETCH))?;
    // SAFETY: both halves of a duet live equally long, and only `run` uses queues concurrently.
    let books = unsafe { books(api, Work::Send, &rings) }?;
    let common = Common { books, executed: 0, _receivers: queues.receivers };
    Ok((queues.senders.remove(0), queues.cq, Arc::new(Mutex::new(common))))
}

/// What a [`Poster`] does once the clock has stopped.
enum Duty<I: Interface> {
    None,
    /// Has the card read its requests, whose completions a [`Poller`] takes.
    Execute,
    /// Completes and polls the requests of both threads.
    Finish(I::Cq, Harvest<I>),
}

struct Poster<I: Interface> {
    api: I,
    sender: I::Sender,
    ready: Vec<I::Buffer>,
    requests: usize,
    duty: Duty<I>,
    shared: Shared<I>,
}

impl<I: Interface> Poster<I> {
    fn start(api: I, sender: I::Sender, duty: Duty<I>, shared: Shared<I>) -> Box<dyn Trial> {
        Box::new(Self { api, sender, ready: Vec::new(), requests: 0, duty, shared })
    }
}

impl<I: Interface> Trial for Poster<I> {
    fn prepare(&mut self, requests: usize) -> Result<()> {
        self.requests = requests;
        lock(&self.shared).books.stage(requests, &mut self.ready);
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        program::send(&mut self.api, &mut self.sender, &mut self.ready)
    }

    fn settle(&mut self) -> Result<()> {
        let Common { books, executed, .. } = &mut *lock(&self.shared);
        match &mut self.duty {
            Duty::None => Ok(()),
            Duty::Execute => {
                *executed = self.requests;
                books.execute(self.requests)
            }
            Duty::Finish(cq, harvest) => {
                books.execute_interleaved()?;
                books.card.report()?;
                harvest.poll::<BATCH>(cq, 2 * self.requests / BATCH)?;
                books.collect(2 * self.requests, harvest)
            }
        }
    }
}

/// Polls what the other thread posted in the stretch before.
struct Poller<I: Interface> {
    cq: I::Cq,
    harvest: Harvest<I>,
    completions: usize,
    shared: Shared<I>,
}

impl<I: Interface> Trial for Poller<I> {
    fn prepare(&mut self, _: usize) -> Result<()> {
        let Common { books, executed, .. } = &mut *lock(&self.shared);
        self.completions = std::mem::take(executed);
        books.card.report()
    }

    fn run(&mut self) -> Result<()> {
        self.harvest.poll::<BATCH>(&mut self.cq, self.completions / BATCH)
    }

    fn settle(&mut self) -> Result<()> {
        lock(&self.shared).books.collect(self.completions, &mut self.harvest)
    }
}

fn shared_qp(mut api: Verbs<false>) -> Result<Duet> {
    let (sender, cq, shared) = one_queue_pair(&mut api)?;
    let second = Poster::start(api.clone(), sender.clone(), Duty::None, shared.clone());
    Ok([
        Poster::start(api, sender, Duty::Finish(cq, Harvest::with_room(2 * STRETCH)), shared),
        second,
    ])
}

fn post_and_poll<I: Interface>(mut api: I) -> Result<Duet> {
    let (sender, cq, shared) = one_queue_pair(&mut api)?;
    let harvest = Harvest::with_room(STRETCH);
    let poller = Box::new(Poller { cq, harvest, completions: 0, shared: shared.clone() });
    Ok([Poster::start(api, sender, Duty::Execute, shared), poller])
}
