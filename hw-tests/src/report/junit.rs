//! `junit.xml`: a suite for each pair, a case for each cell.

use super::markup::{Text, put};
use crate::results::record::{Cell, Outcome, Run, pairing_name, timestamp};

/// The file's text.
pub fn render(run: &Run) -> String {
    let out = &mut String::from("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n");
    put!(
        out,
        "<testsuites name=\"gilboa lab\" {}>\n",
        totals(&Vec::from_iter(&run.cells), run.seconds)
    );
    for (pair, cells) in run.by_pair() {
        let totals = totals(&cells, cells.iter().map(|cell| cell.seconds).sum());
        let started = timestamp(run.started_ms).replace('Z', "");
        put!(out, " <testsuite name=\"{}\" timestamp=\"{started}\" {totals}>\n", Text(&pair));
        for cell in cells {
            case(out, run, &pair, cell);
        }
        put!(out, " </testsuite>\n");
    }
    put!(out, "</testsuites>\n");
    std::mem::take(out)
}

fn totals(cells: &[&Cell], seconds: f64) -> String {
    let count = |outcome| cells.iter().filter(|cell| cell.outcome == outcome).count();
    format!(
        "tests=\"{}\" failures=\"{}\" errors=\"{}\" skipped=\"{}\" time=\"{seconds:.3}\"",
        cells.len(),
        count(Outcome::Failed) + count(Outcome::Regressed),
        count(Outcome::Broken),
        count(Outcome::Skipped),
    )
}

fn case(out: &mut String, run: &Run, pair: &str, cell: &Cell) {
    let Cell { test, outcome, seconds, cause, log, observations, .. } = cell;
    let name = format!("{test} [{}]", pairing_name(run.ends_of(cell)));
    put!(
        out,
        "  <testcase classname=\"{}\" name=\"{}\" time=\"{seconds:.3}\">",
        Text(pair),
        Text(&name)
    );
    let (cause, log) = (Text(cause), Text(log));
    match outcome {
        Outcome::Passed => {}
        Outcome::Skipped => put!(out, "<skipped message=\"{cause}\"/>"),
        Outcome::Broken => put!(out, "<error type=\"{outcome}\" message=\"{cause}\">{log}</error>"),
        Outcome::Failed | Outcome::Regressed => {
            put!(out, "<failure type=\"{outcome}\" message=\"{cause}\">{log}</failure>");
        }
    }
    if !observations.is_empty() {
        put!(out, "<system-out>{}</system-out>", Text(&observations.join("\n")));
    }
    put!(out, "</testcase>\n");
}
