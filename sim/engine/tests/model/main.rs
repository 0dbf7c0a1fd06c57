//! The engine alone, over fake memory and a fake clock.

mod arbitrary;
mod connected;
mod datagrams;
mod failures;
mod manual;
mod queues;
mod rig;
mod rules;
mod scale;

#[test]
fn seeded_nonsense_neither_panics_nor_hangs() {
    let mut carried = 0;
    for seed in 0..1000 {
        let mut input = [0; 400];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        carried += arbitrary::exercise(&input);
    }
    assert!(carried > 100, "only {carried} requests got as far as a responder");
}
