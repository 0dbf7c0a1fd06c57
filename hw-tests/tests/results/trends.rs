use std::f64::consts::TAU;

use gilboa_lab::results::record::{Figure, Outcome, Run};
use gilboa_lab::results::trend::{Identity, MIN_RUNS, Trends};

use crate::sample;

/// One sweep, night after night. A night is slow or fast as a whole, which measuring again does
/// not cure; each figure has as much noise again, and now and then a spike.
struct Nights {
    trends: Trends,
    run: Run,
    noise: f64,
    random: fastrand::Rng,
}

impl Nights {
    fn new(seed: u64, noise: f64) -> Self {
        let mut run = sample(0);
        run.cells.truncate(1);
        Self { trends: Trends::default(), run, noise, random: fastrand::Rng::with_seed(seed) }
    }

    /// Runs a night in which `cost` says how much longer than usual each size takes.
    fn next(&mut self, cost: impl Fn(u32) -> f64) -> Option<String> {
        let Self { trends, run, noise, random } = self;
        let mut wobble = |spikes: f64| {
            let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (TAU * random.f64()).cos();
            (normal * *noise).exp() * if random.f64() < spikes { 1.5 } else { 1.0 }
        };
        let night = wobble(0.0);
        let mut figure = |bytes| Figure {
            bytes,
            latency_us: Some(3.0 * cost(bytes) * night * wobble(0.005)),
            gbps: Some(7.0 / cost(bytes) / night / wobble(0.005)),
            ..Figure::default()
        };
        let identity = Identity::new("sweep/send-cq", run.ends_of(&run.cells[0]), run.iterations);
        let sweep = || Ok::<_, ()>((0..=20).map(|power| figure(1 << power)).collect());
        let (figures, regression) = trends.judge(&identity, sweep).unwrap();
        run.cells[0].figures = figures;
        run.cells[0].outcome =
            if regression.is_some() { Outcome::Regressed } else { Outcome::Passed };
        trends.add(run);
        regression
    }

    #[track_caller]
    fn stay_level(&mut self, nights: usize) {
        for night in 0..nights {
            assert_eq!(self.next(|_| 1.0), None, "night {night} with noise {}", self.noise);
        }
    }
}

#[test]
fn a_hundred_noisy_but_level_runs_are_not_flagged() {
    for (seed, noise) in (0..).zip([0.0, 0.01, 0.02, 0.05, 0.1, 0.3].repeat(3)) {
        Nights::new(seed, noise).stay_level(100);
    }
}

#[test]
fn a_slowdown_of_a_fifth_is_flagged() {
    for (seed, noise) in (0..).zip([0.0, 0.01, 0.02].repeat(6)) {
        let mut nights = Nights::new(seed, noise);
        nights.stay_level(30);
        let regression = nights.next(|_| 1.2).expect("a regression");
        assert!(regression.contains("in the last 30 good runs"), "{regression}");
        nights.stay_level(1);
    }
}

#[test]
fn a_slowdown_at_one_size_is_named() {
    let mut nights = Nights::new(1, 0.0);
    nights.stay_level(30);
    let regression = nights.next(|bytes| if bytes == 64 { 1.2 } else { 1.0 }).unwrap();
    assert!(
        regression.starts_with("20% slower: latency at 64 bytes is 3.60 µs, against 3.00"),
        "{regression}"
    );
}

#[test]
fn a_short_history_and_a_speedup_are_not_flagged() {
    let mut nights = Nights::new(2, 0.01);
    nights.stay_level(MIN_RUNS - 1);
    assert_eq!(nights.next(|_| 3.0), None);
    assert_eq!(nights.next(|_| 0.5), None);
}

#[test]
fn one_freak_night_hides_nothing() {
    let mut nights = Nights::new(3, 0.01);
    nights.next(|_| 5.0);
    nights.stay_level(20);
    assert!(nights.next(|_| 1.2).is_some());
}

#[test]
fn a_slowdown_that_lasts_ten_runs_becomes_the_norm() {
    let mut nights = Nights::new(4, 0.005);
    nights.stay_level(30);
    let flagged: Vec<_> = (0..12).map(|_| nights.next(|_| 1.2).is_some()).collect();
    assert_eq!(flagged, [&[true; 10][..], &[false; 2]].concat());
}

#[test]
fn only_the_same_cell_shares_a_trend() {
    type Change = fn(&mut Run);
    let changes: [(Change, bool); 7] = [
        (|run| run.ends[0].firmware = "3.5.1".into(), true),
        (|run| run.ends[0].kernel = "6.12".into(), true),
        (|run| run.ends.iter_mut().for_each(|end| end.simulated = None), false),
        (|run| run.ends[0].simulated = Some("tavor --vm".into()), false),
        (|run| run.ends[0].bits = 64, false),
        (|run| run.ends[1].node = "z".into(), false),
        (|run| run.iterations = 30, false),
    ];
    for (number, (change, shared)) in changes.into_iter().enumerate() {
        let mut nights = Nights::new(5, 0.01);
        nights.stay_level(12);
        change(&mut nights.run);
        assert_eq!(nights.next(|_| 2.0).is_some(), shared, "change {number}");
    }
}
