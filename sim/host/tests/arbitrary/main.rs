//! Whatever a program sends, the kernel answers without a panic and keeps nothing after a close.

mod program;

#[test]
fn random_calls_are_answered() {
    let successes: usize = (0..100)
        .map(|seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            program::run(&std::iter::repeat_with(|| random.u8(..)).take(8192).collect::<Vec<_>>())
        })
        .sum();
    assert!(successes > 500, "only {successes} calls got past the checks");
}
