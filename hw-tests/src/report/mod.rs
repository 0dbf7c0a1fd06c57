//! A run for those who read it: on a terminal, in CI and in a browser.

mod chart;
mod figures;
pub mod junit;
mod markup;
pub mod page;
pub mod terminal;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;

use crate::results::history::{History, write_whole};
use crate::results::record::{Outcome, Run, pair_name};
use crate::results::trend::Trends;

/// Beside the last run, the page shows at most this many that had other pairs.
const OTHER_RUNS: usize = 8;

/// All that is needed of a history to judge a new run and to draw the page.
#[derive(Default)]
pub struct Digest {
    /// Each cell over time.
    pub trends: Trends,
    /// Files that could not be read.
    pub warnings: Vec<String>,
    /// When each run started, and how it ended.
    outcomes: Vec<(u64, Outcome)>,
    /// The runs that are the last of some pair, oldest first, with those pairs.
    latest: Vec<(Run, BTreeSet<String>)>,
}

impl Digest {
    /// Reads a whole history, one run at a time.
    pub fn of(history: &History) -> Result<Self> {
        let mut digest = Self::default();
        digest.warnings = history.replay(|run| digest.add(run))?;
        Ok(digest)
    }

    /// Adds `run`, which is later than all added so far.
    pub fn add(&mut self, run: Run) {
        self.trends.add(&run);
        self.outcomes.push((run.started_ms, run.outcome()));
        let ends: BTreeSet<_> = run.cells.iter().map(|cell| (cell.server, cell.client)).collect();
        let pairs: BTreeSet<_> =
            ends.iter().map(|&(a, b)| pair_name([&run.ends[a], &run.ends[b]])).collect();
        self.latest.retain_mut(|(_, theirs)| {
            theirs.retain(|pair| !pairs.contains(pair));
            !theirs.is_empty()
        });
        self.latest.drain(..self.latest.len().saturating_sub(OTHER_RUNS));
        self.latest.push((run, pairs));
    }

    /// The last run.
    pub fn last_run(&self) -> Option<&Run> {
        self.latest.last().map(|(run, _)| run)
    }
}

/// Replaces `junit.xml` in the folder `out`.
pub fn write_junit(out: &Path, run: &Run) -> Result<()> {
    write_whole(&out.join("junit.xml"), &junit::render(run))
}

/// Replaces `report.html` in the folder `out`.
pub fn write_page(out: &Path, digest: &Digest) -> Result<()> {
    write_whole(&out.join("report.html"), &page::render(digest))
}
