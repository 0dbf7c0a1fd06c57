//! Host cost per operation, measured on a passive card. `docs/performance.md` has the method.
//!
//! The command starts itself under `gilboa run --sim CARD --passive` with a [`Job`], and gathers the
//! [`CardReport`]s that come back into a [`Report`].

mod card;
mod catalog;
mod instructions;
mod interface;
mod measure;
mod operations;
mod program;
mod report;
mod ring;
mod table;
mod timing;

use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
pub use catalog::{Contender, Operation, Scenario};
use interface::Providers;
use report::OperationResult;
pub use report::{CardReport, Report};
use serde::{Deserialize, Serialize};

/// The value of `GILBOA_DEVICES` that a job needs: it leaves the first card to the stock provider.
pub const PLUGIN_DEVICES: &str = "mlx4_1,mthca1";

/// What to measure on one card.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// Who takes part in the operations. The stock provider must.
    pub contenders: Vec<Contender>,
    /// The single calls to time.
    pub operations: Vec<Operation>,
    /// The scenarios to time.
    pub scenarios: Vec<Scenario>,
    /// How often each contender has its turn.
    pub rounds: usize,
    /// How many queue pairs [`Scenario::ManyQps`] has.
    pub many_queue_pairs: usize,
    /// Over how many queue pairs memory and system calls are averaged; 0 leaves them out.
    pub footprint_queue_pairs: usize,
}

/// Work for a process under a passive card.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Job {
    /// Yields a [`CardReport`] as JSON.
    Measure(Plan),
    /// Repeats one operation for a profiler, and yields a line of text.
    Repeat(Contender, Operation, Duration),
}

impl Job {
    /// Does the work, and returns what to print.
    pub fn run(&self) -> Result<String> {
        // With one thread, locks and `membarrier` take short cuts that real programs do not get.
        thread::spawn(|| {
            loop {
                thread::park();
            }
        });
        match *self {
            Self::Measure(ref plan) => Ok(serde_json::to_string(&measure_card(plan)?)?),
            Self::Repeat(contender, operation, time) => {
                let nanoseconds = measure::repeat(contender, operation, time)?;
                Ok(format!("{}, {operation}: {nanoseconds:.2} ns", contender.title()))
            }
        }
    }
}

fn measure_card(plan: &Plan) -> Result<CardReport> {
    let card = env::var(gilboa_sim_wire::CARD_VARIABLE).context("there is no simulated card")?;
    let stock = Providers::open()?.contexts[0].provider_path()?;
    let operations: Vec<_> = measure::operations(plan)?
        .into_iter()
        .map(|(operation, contenders)| OperationResult { operation, contenders })
        .collect();
    Ok(CardReport {
        card,
        stock_provider: stock.file_name().unwrap_or_default().display().to_string(),
        geometric_means: report::geometric_means(&operations),
        operations,
        scaling: Vec::new(),
        footprint: Vec::new(),
    })
}
