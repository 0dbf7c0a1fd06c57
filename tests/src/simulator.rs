//! Inspects and steers the simulator, from inside a simulated run.

use std::time::{Duration, Instant};
use std::{fs, thread};

use gilboa_sim_wire::control;
use serde_json::Value;

use crate::DEADLINE;

/// The names of the cards, in order. It opens neither.
pub fn device_names() -> Vec<String> {
    let entries = fs::read_dir("/sys/class/infiniband").expect("a simulated run");
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// The report that `--report` would write now.
pub fn report() -> Value {
    serde_json::from_str(&control::report().unwrap()).unwrap()
}

/// The sum of a counter over both cards.
pub fn counter(name: &str) -> u64 {
    report()["cards"].as_array().unwrap().iter().map(|card| card[name].as_u64().unwrap()).sum()
}

/// How many kernel objects of all kinds both cards have.
pub fn live_objects() -> u64 {
    let report = report();
    let kinds = report["cards"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|card| card["objects"].as_object().unwrap());
    kinds.map(|(_, count)| count.as_u64().unwrap()).sum()
}

/// Injects a fault, written as for `gilboa fault`.
#[track_caller]
pub fn inject(fault: &str) {
    control::inject(fault).unwrap();
}

/// Fails unless every doorbell so far came from gilboa's plugin, or with `stock` from a C provider.
#[track_caller]
pub fn assert_served_by(stock: bool) {
    let report = report();
    let libraries: Vec<_> = report["providers"].as_object().unwrap().keys().collect();
    let prefixes: &[&str] = if stock { &["libmlx4", "libmthca"] } else { &["libgilboa_plugin"] };
    let is_expected = |library: &&String| prefixes.iter().any(|prefix| library.starts_with(prefix));
    assert!(!libraries.is_empty() && libraries.iter().all(is_expected), "served by {libraries:?}");
}

/// Waits until `condition` holds, and fails the test if it never does.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE / 2, "waited in vain until {what}");
        thread::sleep(Duration::from_millis(2));
    }
}
