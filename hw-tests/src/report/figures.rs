//! The page's charts and tables of figures: by message size, and over time.

use super::chart::{self, Across, Dot, Line, size_name};
use super::markup::{Text, put};
use crate::results::record::{Cell, Outcome, Provider, Run, grouped};
use crate::results::trend::{Identity, Metric, Point, Trends, significant};

/// The client's and the server's provider, and the class of their lines.
const PAIRINGS: [([Provider; 2], &str); 4] = [
    ([Provider::Gilboa, Provider::Gilboa], "gg"),
    ([Provider::Gilboa, Provider::Stock], "gs"),
    ([Provider::Stock, Provider::Gilboa], "sg"),
    ([Provider::Stock, Provider::Stock], "ss"),
];

/// The figures of one pair.
pub struct Figures<'a> {
    pub run: &'a Run,
    pub cells: &'a [&'a Cell],
    pub trends: &'a Trends,
}

impl Figures<'_> {
    pub fn write(&self, out: &mut String) {
        let swept = self.cells.iter().copied().filter(|cell| !cell.figures.is_empty());
        self.section(out, "Latency and bandwidth by size", swept.collect(), Self::by_size);
        let followed = self.cells.iter().copied().filter(|cell| !self.points(cell).is_empty());
        self.section(out, "Trends", followed.collect(), Self::over_time);
    }

    /// A fold for each pairing of word sizes, and in it what `draw` makes of each test.
    fn section(
        &self,
        out: &mut String,
        title: &str,
        cells: Vec<&Cell>,
        draw: fn(&Self, &mut String, &str, &[&Cell]),
    ) {
        if cells.is_empty() {
            return;
        }
        put!(out, "<h3>{title}</h3><p class='legend'>client → server:");
        for ([client, server], class) in PAIRINGS {
            if cells.iter().any(|cell| self.class(cell) == class) {
                put!(out, " <span class='{class}'>{client} → {server}</span>");
            }
        }
        put!(out, " <span class='mark'>regression</span></p>");
        let mut widths = grouped(cells, |cell| self.run.ends_of(cell).map(|end| end.bits));
        widths.sort_by_key(|([server, client], _)| std::cmp::Reverse([*client, *server]));
        for (place, ([server, client], cells)) in widths.into_iter().enumerate() {
            let regressed = cells.iter().any(|cell| cell.outcome == Outcome::Regressed);
            let open = if place == 0 || regressed { " open" } else { "" };
            put!(
                out,
                "<details{open}><summary>{client}-bit → {server}-bit</summary><div class='charts'>"
            );
            for (test, cells) in grouped(cells, |cell| &cell.test) {
                draw(self, out, test, &cells);
            }
            put!(out, "</div></details>");
        }
    }

    fn class(&self, cell: &Cell) -> &'static str {
        let [server, client] = self.run.ends_of(cell).map(|end| end.provider);
        PAIRINGS.iter().find(|(pairing, _)| *pairing == [client, server]).expect("all are listed").1
    }

    fn is_simulated(&self, cell: &Cell) -> bool {
        self.run.ends_of(cell).iter().any(|end| end.simulated.is_some())
    }

    fn points(&self, cell: &Cell) -> &[Point] {
        let identity = Identity::new(&cell.test, self.run.ends_of(cell), self.run.iterations);
        self.trends.series(&identity).map_or(&[], |series| &series.points)
    }

    fn by_size(&self, out: &mut String, test: &str, cells: &[&Cell]) {
        let is_sweep = cells.iter().any(|cell| cell.figures.len() > 1);
        for metric in Metric::ALL.into_iter().filter(|_| is_sweep) {
            let line = |cell: &&Cell| {
                let dots = cell.figures.iter().filter_map(|figure| {
                    Some(Dot {
                        x: figure.bytes.max(1).into(),
                        y: metric.of(figure)?,
                        regressed: false,
                    })
                });
                Line { class: self.class(cell), dots: dots.collect() }
            };
            let (name, unit) = metric.name_and_unit();
            let (title, lines) =
                (format!("{test}: {name}, {unit}"), Vec::from_iter(cells.iter().map(line)));
            let across =
                if metric == Metric::Latency { Across::SizesAndDecades } else { Across::Sizes };
            chart::draw(out, &title, self.is_simulated(cells[0]), across, &lines);
        }
        let label = if self.is_simulated(cells[0]) { " (simulated)" } else { "" };
        put!(out, "<details class='numbers'><summary>{} in numbers{label}</summary>", Text(test));
        self.table(out, cells);
        put!(out, "</details>");
    }

    fn table(&self, out: &mut String, cells: &[&Cell]) {
        put!(out, "<div class='wide'><table><tr><th>");
        for cell in cells {
            let [server, client] = self.run.ends_of(cell).map(|end| end.provider);
            put!(out, "<th colspan='5'>{client} → {server}");
        }
        put!(
            out,
            "<tr><th>bytes{}",
            "<th>median µs<th>90%<th>99%<th>max<th>Gb/s".repeat(cells.len())
        );
        for bytes in cells[0].figures.iter().map(|figure| figure.bytes) {
            put!(out, "<tr><th>{}", size_name(bytes));
            for cell in cells {
                let at = cell
                    .figures
                    .iter()
                    .find(|figure| figure.bytes == bytes)
                    .copied()
                    .unwrap_or_default();
                for value in [at.latency_us, at.p90_us, at.p99_us, at.max_us, at.gbps] {
                    put!(out, "<td>{}", value.map(significant).unwrap_or_default());
                }
            }
        }
        put!(out, "</table></div>");
    }

    /// The latency of the smallest message and the bandwidth of the largest.
    fn over_time(&self, out: &mut String, test: &str, cells: &[&Cell]) {
        for metric in Metric::ALL {
            let value = |point: &Point| {
                if metric == Metric::Latency { point.latency } else { point.bandwidth }
            };
            let Some((bytes, _)) = self.points(cells[0]).last().and_then(value) else { continue };
            let line = |cell: &&Cell| {
                let dots = self.points(cell).iter().filter_map(|point| {
                    let (_, y) =
                        value(point).filter(|(size, y)| *size == bytes && y.is_normal())?;
                    Some(Dot {
                        x: point.started_ms as f64,
                        y: y.into(),
                        regressed: point.regressed,
                    })
                });
                Line { class: self.class(cell), dots: dots.collect() }
            };
            let (name, unit) = metric.name_and_unit();
            let title = format!("{test}: {name} at {}B, {unit}", size_name(bytes));
            let lines = Vec::from_iter(cells.iter().map(line));
            chart::draw(out, &title, self.is_simulated(cells[0]), Across::Time, &lines);
        }
    }
}
