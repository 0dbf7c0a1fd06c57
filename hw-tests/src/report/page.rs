//! `report.html`: one file, with no script and nothing to fetch.

use super::Digest;
use super::figures::Figures;
use super::markup::{Text, put};
use super::terminal::tally;
use crate::results::record::{Cell, End, Outcome, Run, grouped, pairing_name, timestamp};

/// How many runs the strip under the title shows.
const STRIP_RUNS: usize = 90;

/// The page's text.
pub fn render(digest: &Digest) -> String {
    let out = &mut String::from(
        "<!doctype html><html lang='en'><meta charset='utf-8'>\
         <meta name='viewport' content='width=device-width, initial-scale=1'>\
         <meta http-equiv='Content-Security-Policy' \
         content=\"default-src 'none'; style-src 'unsafe-inline'\"><title>gilboa lab</title>",
    );
    put!(out, "<style>{}</style>", include_str!("page.css"));
    heading(out, digest);
    for (age, (run, pairs)) in digest.latest.iter().rev().enumerate() {
        for (number, (pair, cells)) in run.by_pair().into_iter().enumerate() {
            if !pairs.contains(&pair) {
                continue;
            }
            let open = if age == 0 { " open" } else { "" };
            let when = if age == 0 {
                String::new()
            } else {
                format!(" <small>last run {}</small>", time(run.started_ms))
            };
            let name = Text(&pair).to_string().replace("-&gt;", "→");
            put!(out, "\n<details class='pair'{open}><summary><h2>{name}{when}</h2></summary>");
            let section = Section { run, cells: &cells, anchor: format!("c{age}-{number}") };
            section.versions(out);
            section.matrix(out);
            section.causes(out);
            section.observations(out);
            Figures { run, cells: &cells, trends: &digest.trends }.write(out);
            put!(out, "</details>");
        }
    }
    put!(out, "</html>\n");
    std::mem::take(out)
}

fn time(ms: u64) -> String {
    timestamp(ms).replace('T', " ").replace('Z', " UTC")
}

fn heading(out: &mut String, digest: &Digest) {
    let Some(run) = digest.last_run() else {
        return put!(out, "<h1>gilboa lab</h1><p>No run yet.");
    };
    let outcome = run.outcome();
    put!(out, "<h1>gilboa lab <span class='{outcome}'>{outcome}</span></h1>");
    put!(out, "<p>{}: {}.</p>", time(run.started_ms), tally(run));
    if run.ends.iter().any(|end| end.simulated.is_some()) {
        put!(
            out,
            "<p class='banner'><b>Simulated cards.</b> These figures measure the simulator, and say nothing of hardware.</p>"
        );
    }
    let runs = digest.outcomes.len();
    put!(out, "<p class='strip'>{runs} run{}", if runs == 1 { "" } else { "s" });
    if runs > STRIP_RUNS {
        put!(out, "; the last {STRIP_RUNS}");
    }
    put!(out, ": ");
    for (started, outcome) in &digest.outcomes[runs.saturating_sub(STRIP_RUNS)..] {
        put!(out, "<i class='{outcome}' title='{}: {outcome}'></i>", time(*started));
    }
    put!(out, "</p>");
    for warning in &digest.warnings {
        put!(out, "<p class='banner'>{}</p>", Text(warning));
    }
}

/// The cells of one pair.
struct Section<'a> {
    run: &'a Run,
    cells: &'a [&'a Cell],
    /// Starts the ids of this section's elements.
    anchor: String,
}

impl Section<'_> {
    fn versions(&self, out: &mut String) {
        put!(
            out,
            "<div class='wide'><table class='facts'><tr><th>Port<th>Card<th>Firmware<th>Link<th>Kernel<th>libibverbs<th>gilboa"
        );
        let ends = self.cells.iter().flat_map(|cell| self.run.ends_of(cell).into_iter().rev());
        let row = |end: &&End| {
            let link = end.link_gbps.map(|gbps| format!("{gbps} Gb/s")).unwrap_or_default();
            let End { card, firmware, kernel, libibverbs, gilboa, .. } = *end;
            [&end.place(), card, firmware, &link, kernel, libibverbs, gilboa].map(String::clone)
        };
        for (row, _) in grouped(ends.filter(|end| !end.gilboa.is_empty()), row) {
            put!(out, "<tr>");
            row.iter().for_each(|fact| put!(out, "<td>{}", Text(fact)));
        }
        put!(out, "</table></div>");
    }

    /// The cells that did not pass, by outcome and cause, the worst first.
    fn by_cause(&self) -> Vec<((Outcome, &String), Vec<&&Cell>)> {
        let unpassed = self.cells.iter().filter(|cell| cell.outcome != Outcome::Passed);
        let mut causes = grouped(unpassed, |cell| (cell.outcome, &cell.cause));
        causes.sort_by_key(|((outcome, _), _)| std::cmp::Reverse(*outcome));
        causes
    }

    fn matrix(&self, out: &mut String) {
        let ends = |cell: &Cell| self.run.ends_of(cell);
        let column = |cell: &Cell| {
            let [server, client] = ends(cell);
            (std::cmp::Reverse([client.bits, server.bits]), [client.provider, server.provider])
        };
        let mut columns = Vec::from_iter(self.cells.iter().map(|cell| column(cell)));
        columns.sort();
        columns.dedup();
        put!(
            out,
            "<h3>Matrix</h3><div class='wide'><table class='matrix'><tr><th rowspan='2'>client<br>→ server"
        );
        for group in columns.chunk_by(|a, b| a.0 == b.0) {
            let [client, server] = group[0].0.0;
            put!(out, "<th colspan='{}'>{client}-bit → {server}-bit", group.len());
        }
        put!(out, "<tr>");
        columns.iter().for_each(|(_, [client, server])| put!(out, "<th>{client}<br>→ {server}"));
        let causes = self.by_cause();
        for (test, cells) in grouped(self.cells, |cell| &cell.test) {
            put!(out, "<tr><th>{}", Text(test));
            for wanted in &columns {
                let Some(cell) = cells.iter().find(|cell| column(cell) == *wanted) else {
                    put!(out, "<td>");
                    continue;
                };
                let Cell { outcome, cause, .. } = cell;
                put!(out, "<td class='{outcome}'>");
                match causes.iter().position(|(key, _)| *key == (*outcome, cause)) {
                    Some(at) => put!(
                        out,
                        "<a href='#{}-{at}' title='{}'>{outcome}</a>",
                        self.anchor,
                        Text(cause)
                    ),
                    None => put!(out, "{outcome}"),
                }
            }
        }
        put!(out, "</table></div>");
    }

    fn causes(&self, out: &mut String) {
        for (at, ((outcome, cause), cells)) in self.by_cause().into_iter().enumerate() {
            if at == 0 {
                put!(out, "<h3>What did not pass</h3>");
            }
            let id = format!("{}-{at}", self.anchor);
            put!(
                out,
                "<div class='cause' id='{id}'><p><span class='{outcome}'>{outcome}</span> {}</p>",
                Text(cause)
            );
            if matches!(outcome, Outcome::Skipped | Outcome::Broken) {
                put!(out, "<small>{} of the cells</small>", cells.len());
                log(out, &cells[0].log);
            } else {
                for cell in cells {
                    let pairing = pairing_name(self.run.ends_of(cell)).replace("->", "→");
                    put!(out, "<small>{}, {pairing}</small>", Text(&cell.test));
                    log(out, &cell.log);
                }
            }
            put!(out, "</div>");
        }
    }

    fn observations(&self, out: &mut String) {
        let seen = self
            .cells
            .iter()
            .flat_map(|cell| cell.observations.iter().map(move |text| (text, cell)));
        for (at, (text, cells)) in grouped(seen, |(text, _)| *text).into_iter().enumerate() {
            if at == 0 {
                put!(out, "<h3>What the probes saw</h3>");
            }
            let clients = grouped(cells, |(_, cell)| self.run.ends[cell.client].provider);
            let clients: Vec<_> =
                clients.iter().map(|(provider, _)| provider.to_string()).collect();
            put!(
                out,
                "<p class='seen'>{} <small>posted by {}</small></p>",
                Text(text),
                clients.join(" and ")
            );
        }
    }
}

fn log(out: &mut String, log: &str) {
    if !log.is_empty() {
        put!(out, "<pre>{}</pre>", Text(log));
    }
}
