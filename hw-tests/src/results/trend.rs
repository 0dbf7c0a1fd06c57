//! Each cell's figures over time, and whether new ones are a regression.
//!
//! Costs are compared as logarithms, since noise is proportional. A new figure is held against the
//! prediction interval of the cell's recent good runs, which widens with their noise and when they
//! are few.

use std::collections::{BTreeMap, VecDeque};

use super::record::{End, Figure, Outcome, Provider, Run, pair_name};

/// A cell is judged once it has this many good runs.
pub const MIN_RUNS: usize = 8;
const BASELINE_RUNS: usize = 30;
/// After this many regressed runs in a row, their level is the cell's new normal.
const RUNS_TO_ACCEPT: usize = 10;
/// However quiet a cell is, it must be this much slower.
const MIN_SLOWDOWN: f64 = 1.10;
/// The bounds, in standard deviations of a known distribution. A run has twenty times as many
/// single sizes as sweeps, so each must be surer.
const SWEEP_SIGMAS: f64 = 4.0;
const SIZE_SIGMAS: f64 = 5.0;
/// A suspect is measured this often, and has regressed only if one figure is slow each time.
const ATTEMPTS: usize = 3;

/// What is followed over time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    /// The median latency.
    Latency,
    /// The bandwidth.
    Bandwidth,
}

impl Metric {
    /// Both.
    pub const ALL: [Self; 2] = [Self::Latency, Self::Bandwidth];

    /// Its value in `figure`.
    pub fn of(self, figure: &Figure) -> Option<f64> {
        let value = if self == Self::Latency { figure.latency_us } else { figure.gbps };
        value.filter(|value| value.is_normal() && *value > 0.0)
    }

    /// Its name and unit.
    pub fn name_and_unit(self) -> (&'static str, &'static str) {
        if self == Self::Latency { ("latency", "µs") } else { ("bandwidth", "Gb/s") }
    }

    /// The logarithm of the time that a message takes, but for a constant; the mean over `sizes`.
    fn cost(self, figures: &[Figure], sizes: &[u32]) -> Option<f64> {
        let log =
            |&bytes| Some(self.of(figures.iter().find(|figure| figure.bytes == bytes)?)?.ln());
        let mean = sizes.iter().map(log).sum::<Option<f64>>()? / sizes.len() as f64;
        Some(if self == Self::Latency { mean } else { -mean })
    }
}

/// What makes cells of two runs the same cell. Versions are no part of it: finding what an upgrade
/// cost is what a trend is for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    /// The nodes and ports, and the simulated card if there is one.
    pub pair: String,
    /// The test.
    pub test: String,
    /// The server's and the client's.
    pub bits: [u8; 2],
    /// The server's and the client's.
    pub providers: [Provider; 2],
    cards: [String; 2],
    iterations: u32,
}

impl Identity {
    /// The identity of `test` between `ends`, in a run of so many `iterations`.
    pub fn new(test: &str, ends: [&End; 2], iterations: u32) -> Self {
        Self {
            pair: pair_name(ends).to_lowercase(),
            test: test.into(),
            bits: ends.map(|end| end.bits),
            providers: ends.map(|end| end.provider),
            cards: ends.map(|end| end.card.clone()),
            iterations,
        }
    }
}

/// One run of a cell, reduced to what a chart shows.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    /// When the run started.
    pub started_ms: u64,
    /// Whether the cell regressed.
    pub regressed: bool,
    /// The size and the latency of the smallest message.
    pub latency: Option<(u32, f32)>,
    /// The size and the bandwidth of the largest message.
    pub bandwidth: Option<(u32, f32)>,
}

/// One cell over time.
#[derive(Debug, Default)]
pub struct Series {
    /// Every run that gave figures.
    pub points: Vec<Point>,
    baseline: VecDeque<Vec<Figure>>,
    slow_streak: VecDeque<Vec<Figure>>,
}

impl Series {
    fn add(&mut self, started_ms: u64, regressed: bool, figures: &[Figure]) {
        let headline = |metric: Metric, figure: Option<&Figure>| {
            figure.and_then(|figure| Some((figure.bytes, metric.of(figure)? as f32)))
        };
        self.points.push(Point {
            started_ms,
            regressed,
            latency: headline(Metric::Latency, figures.first()),
            bandwidth: headline(Metric::Bandwidth, figures.last()),
        });
        if regressed {
            self.slow_streak.push_back(figures.into());
            if self.slow_streak.len() == RUNS_TO_ACCEPT {
                self.baseline = std::mem::take(&mut self.slow_streak);
            }
        } else {
            self.slow_streak.clear();
            self.baseline.push_back(figures.into());
            if self.baseline.len() > BASELINE_RUNS {
                self.baseline.pop_front();
            }
        }
    }

    /// Says how `figures` are slower than this cell's history allows, if they are.
    fn regression(&self, figures: &[Figure]) -> Option<String> {
        let all: Vec<u32> = figures.iter().map(|figure| figure.bytes).collect();
        let singles = all.chunks(1).map(|size| (size, SIZE_SIGMAS));
        [(&all[..], SWEEP_SIGMAS)].into_iter().chain(singles).find_map(|(sizes, sigmas)| {
            Metric::ALL.into_iter().find_map(|metric| self.slowdown(figures, metric, sizes, sigmas))
        })
    }

    fn slowdown(
        &self,
        figures: &[Figure],
        metric: Metric,
        sizes: &[u32],
        sigmas: f64,
    ) -> Option<String> {
        let cost = metric.cost(figures, sizes)?;
        let past: Vec<f64> =
            self.baseline.iter().filter_map(|run| metric.cost(run, sizes)).collect();
        let runs = past.len();
        if runs < MIN_RUNS {
            return None;
        }
        let (level, noise) = level_and_noise(past);
        let allowed = (noise * widened(sigmas, runs)).max(MIN_SLOWDOWN.ln());
        (cost - level > allowed).then(|| {
            let (name, unit) = metric.name_and_unit();
            let shown =
                |cost: f64| significant(if metric == Metric::Latency { cost } else { -cost }.exp());
            let place = match sizes {
                [bytes] => format!("at {bytes} bytes"),
                _ => format!("(geometric mean of {} sizes)", sizes.len()),
            };
            format!(
                "{:.0}% slower: {name} {place} is {} {unit}, against {} in the last {runs} good \
                 runs, whose noise allows {:.0}%",
                (cost - level).exp_m1() * 100.0,
                shown(cost),
                shown(level),
                allowed.exp_m1() * 100.0,
            )
        })
    }
}

/// `value` to three digits or so, with no exponent.
pub fn significant(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 9.0) as usize;
    format!("{value:.decimals$}")
}

fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// The median and the standard deviation. One freak run in ten is left out of the latter, or a
/// single bad night would hide regressions for a month.
fn level_and_noise(mut costs: Vec<f64>) -> (f64, f64) {
    let level = median(&mut costs);
    let mut distances: Vec<f64> = costs.iter().map(|cost| (cost - level).abs()).collect();
    let freakish = 8.0 * median(&mut distances);
    let freaks = distances.iter().filter(|&&distance| distance > freakish).count();
    distances.truncate(distances.len() - freaks.min(distances.len().div_ceil(10)));
    let squares: f64 = distances.iter().map(|distance| distance * distance).sum();
    (level, (squares / (distances.len() - 1) as f64).sqrt())
}

/// The bound of a prediction from `runs` samples that is as sure as `sigmas` would be with a known
/// deviation: Student's t, in a closed approximation.
fn widened(sigmas: f64, runs: usize) -> f64 {
    let freedom = runs as f64 - 1.0;
    let t_squared = freedom * (sigmas.powi(2) * (freedom - 1.5) / (freedom - 1.0).powi(2)).exp_m1();
    (t_squared * (1.0 + 1.0 / runs as f64)).sqrt()
}

/// Every cell of a history.
#[derive(Debug, Default)]
pub struct Trends {
    series: BTreeMap<Identity, Series>,
}

impl Trends {
    /// Adds the figures of `run`, which is later than all added so far.
    pub fn add(&mut self, run: &Run) {
        let worked = [Outcome::Passed, Outcome::Regressed];
        for cell in &run.cells {
            if worked.contains(&cell.outcome) && !cell.figures.is_empty() {
                let identity = Identity::new(&cell.test, run.ends_of(cell), run.iterations);
                let regressed = cell.outcome == Outcome::Regressed;
                self.series.entry(identity).or_default().add(
                    run.started_ms,
                    regressed,
                    &cell.figures,
                );
            }
        }
    }

    /// The history of one cell.
    pub fn series(&self, identity: &Identity) -> Option<&Series> {
        self.series.get(identity)
    }

    /// Measures a cell until it is clear whether it has regressed. Returns the best of each figure,
    /// and how they are too slow if it has. A measurement that fails ends the matter.
    pub fn judge<E>(
        &self,
        identity: &Identity,
        mut measure: impl FnMut() -> Result<Vec<Figure>, E>,
    ) -> Result<(Vec<Figure>, Option<String>), E> {
        let regression = |figures: &[Figure]| self.series(identity)?.regression(figures);
        let mut best = measure()?;
        for _ in 1..ATTEMPTS {
            if regression(&best).is_none() {
                break;
            }
            for (best, again) in best.iter_mut().zip(measure()?) {
                let gbps = if again.gbps > best.gbps { again.gbps } else { best.gbps };
                *best = Figure {
                    gbps,
                    ..if again.latency_us < best.latency_us { again } else { *best }
                };
            }
        }
        let regression = regression(&best);
        Ok((best, regression))
    }
}
