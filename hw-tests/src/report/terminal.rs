//! Progress and the summary, as plain text.

use super::markup::put;
use crate::results::record::{Cell, Outcome, Run, grouped, pair_name, pairing_name};
use crate::results::trend::significant;
use crate::runner::Progress;

/// The summary lists at most this many causes for a pair; the report has them all.
const MAX_CAUSES: usize = 20;

/// One line on a cell that has ended.
pub fn progress(Progress { done, total, cell, ends }: &Progress) -> String {
    let width = total.to_string().len();
    let Cell { outcome, test, cause, .. } = cell;
    let cause = if cause.is_empty() { String::new() } else { format!(": {cause}") };
    let (pairing, pair) = (pairing_name(*ends), pair_name(*ends));
    printable(&format!("[{done:width$}/{total}] {outcome:9} {test:29} {pairing:22}  {pair}{cause}"))
}

/// What nodes print must not steer the terminal.
fn printable(line: &str) -> String {
    line.replace(char::is_control, " ")
}

/// A table for each pair, what did not pass and why, and the verdict.
pub fn summary(run: &Run) -> String {
    let out = &mut String::new();
    for (pair, cells) in run.by_pair() {
        put!(out, "\n{}\n  {:22}", printable(&pair), "client -> server");
        Outcome::ALL.iter().for_each(|outcome| put!(out, " {outcome:>9}"));
        put!(out, " {:>9} {:>9}\n", "best µs", "best Gb/s");
        for (pairing, cells) in grouped(&cells, |cell| pairing_name(run.ends_of(cell))) {
            put!(out, "  {pairing:22}");
            for outcome in Outcome::ALL {
                put!(out, " {:9}", cells.iter().filter(|cell| cell.outcome == outcome).count());
            }
            let figures = || cells.iter().flat_map(|cell| &cell.figures);
            let latency = figures().filter_map(|figure| figure.latency_us).reduce(f64::min);
            let bandwidth = figures().filter_map(|figure| figure.gbps).reduce(f64::max);
            let [latency, bandwidth] =
                [latency, bandwidth].map(|best| best.map_or("-".into(), significant));
            put!(out, " {latency:>9} {bandwidth:>9}\n");
        }
        causes(out, run, &cells);
    }
    put!(out, "\n{}: {}\n", run.outcome().to_string().to_uppercase(), tally(run));
    std::mem::take(out)
}

fn causes(out: &mut String, run: &Run, cells: &[&Cell]) {
    let unpassed = cells.iter().filter(|cell| cell.outcome != Outcome::Passed);
    let mut causes = grouped(unpassed, |cell| (cell.outcome, &cell.cause));
    causes.sort_by_key(|((outcome, _), _)| std::cmp::Reverse(*outcome));
    for ((outcome, cause), cells) in causes.iter().take(MAX_CAUSES) {
        let which = match cells[..] {
            [cell] => format!("{} [{}]", cell.test, pairing_name(run.ends_of(cell))),
            _ if cells.iter().all(|cell| cell.test == cells[0].test) => {
                format!("{} ({} cells)", cells[0].test, cells.len())
            }
            _ => format!("{} cells", cells.len()),
        };
        put!(out, "  {outcome} {}\n", printable(&format!("{which}: {cause}")));
    }
    if causes.len() > MAX_CAUSES {
        put!(out, "  and {} more causes, which the report has\n", causes.len() - MAX_CAUSES);
    }
}

/// "150 passed, 2 failed in 12 s".
pub(super) fn tally(run: &Run) -> String {
    let counts = Outcome::ALL.map(|outcome| (run.count(outcome), outcome));
    let counts = counts.iter().filter(|(count, outcome)| *count > 0 || *outcome == Outcome::Passed);
    let counts: Vec<_> = counts.map(|(count, outcome)| format!("{count} {outcome}")).collect();
    let note = if run.interrupted { ", then it was interrupted" } else { "" };
    format!("{} in {:.0} s{note}", counts.join(", "), run.seconds)
}
