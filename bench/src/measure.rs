//! Times the operations of all contenders side by side.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::catalog::{Contender, Operation};
use crate::interface::Providers;
use crate::operations::{self, DEPTH};
use crate::program::Trial;
use crate::report::{Figures, figures};
use crate::{Plan, instructions, timing};

/// How many sets of queues take turns, so that no figure rests on one lucky placement in memory.
const COPIES: usize = 5;

struct Entrant {
    contender: Contender,
    copies: Vec<Box<dyn Trial>>,
    rounds: Vec<Option<f64>>,
}

pub(crate) fn operations(plan: &Plan) -> Result<Vec<(Operation, Figures)>> {
    let providers = Providers::open()?;
    let enter = |operation, contender| {
        let copies = (0..COPIES.min(plan.rounds.div_ceil(10)))
            .map(|_| operations::trial(&providers, contender, operation));
        Ok(Entrant { contender, copies: copies.collect::<Result<_>>()?, rounds: Vec::new() })
    };
    let mut races = Vec::new();
    for &operation in &plan.operations {
        let contenders = plan.contenders.iter().filter(|contender| contender.has(operation));
        let entrants = contenders.map(|&contender| enter(operation, contender));
        races.push((operation, entrants.collect::<Result<Vec<_>>>()?));
    }

    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..plan.rounds {
        for (operation, entrants) in &mut races {
            random.shuffle(entrants);
            for Entrant { contender, copies, rounds } in entrants {
                let copy = round % copies.len();
                let stretch = timing::round(&mut *copies[copy], DEPTH)
                    .with_context(|| format!("{} failed at \"{operation}\"", contender.title()))?;
                rounds.push(Some(stretch / (DEPTH / operation.width()) as f64));
            }
        }
    }

    let sum_up = |(operation, mut entrants): (Operation, Vec<Entrant>)| {
        let rounds = entrants.iter().map(|entrant| (entrant.contender, &entrant.rounds[..]));
        let mut figures = figures(&rounds.collect::<Vec<_>>());
        for Entrant { contender, copies, .. } in &mut entrants {
            let per_call = instructions::per_call(&mut *copies[0], operation.width())?;
            figures.entry(*contender).and_modify(|figure| figure.instructions = per_call);
        }
        Ok((operation, figures))
    };
    races.into_iter().map(sum_up).collect()
}

/// Repeats one operation for a profiler, and returns the median nanoseconds of a call.
pub(crate) fn repeat(contender: Contender, operation: Operation, time: Duration) -> Result<f64> {
    anyhow::ensure!(contender.has(operation), "{} has no \"{operation}\"", contender.title());
    let mut trial = operations::trial(&Providers::open()?, contender, operation)?;
    let (start, mut rounds) = (Instant::now(), Vec::new());
    while rounds.is_empty() || start.elapsed() < time {
        rounds.push(timing::round(&mut *trial, DEPTH)? / (DEPTH / operation.width()) as f64);
    }
    timing::median(rounds).context("no round ran")
}
