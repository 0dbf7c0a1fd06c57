//! Host cost per operation, measured on a passive card. `docs/performance.md` has the method.
//!
//! The command starts itself under `gilboa run --sim CARD --passive` with a [`Job`], and gathers the
//! [`CardReport`]s that come back into a [`Report`].

mod card;
mod catalog;
mod chart;
mod duet;
mod footprint;
mod instructions;
mod interface;
mod measure;
mod operations;
mod program;
mod report;
mod ring;
mod scaling;
mod system_calls;
mod table;
mod timing;

use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
pub use catalog::{Contender, Operation, Scenario};
use interface::Providers;
pub use interface::Sizes;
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
    /// Takes that many queue pairs through their life, and yields the bytes that they took.
    Footprint(Contender, Sizes, usize),
}

impl Job {
    /// The command with which this program, which is `gilboa`, does the job.
    pub fn command(&self) -> Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["bench", "--job", &serde_json::to_string(self)?]);
        Ok(command)
    }

    /// Does the work, and returns what to print.
    pub fn run(&self) -> Result<String> {
        // With one thread, locks and `membarrier` take short cuts that real programs do not get.
        // Its first allocation maps an arena, which must not fall into a measurement of memory.
        let (started, has_started) = mpsc::channel();
        thread::spawn(move || {
            _ = started.send(Box::new(0_u8));
            loop {
                thread::park();
            }
        });
        has_started.recv()?;
        match *self {
            Self::Measure(ref plan) => Ok(serde_json::to_string(&measure_card(plan)?)?),
            Self::Repeat(contender, operation, time) => {
                let nanoseconds = measure::repeat(contender, operation, time)?;
                Ok(format!("{}, {operation}: {nanoseconds:.2} ns", contender.title()))
            }
            Self::Footprint(contender, sizes, count) => {
                Ok(footprint::live(contender, sizes, count)?.to_string())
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
    let scenario = |&scenario: &Scenario| {
        let title = scenario.title(plan.many_queue_pairs);
        scaling::measure(scenario, plan).with_context(|| format!("cannot measure \"{title}\""))
    };
    Ok(CardReport {
        card,
        stock_provider: stock.file_name().unwrap_or_default().display().to_string(),
        geometric_means: report::geometric_means(&operations),
        operations,
        scaling: plan.scenarios.iter().map(scenario).collect::<Result<_>>()?,
        footprint: match plan.footprint_queue_pairs {
            0 => Vec::new(),
            count => footprint::measure(count)?,
        },
    })
}
