//! The summary of `tests/run`, which decides whether a run passed.

use std::process::Command;

use gilboa_tests::tree::Tree;
use gilboa_tests::{checkout, finish};

const PASSING: &str = "     Running tests/rings.rs (target/release/deps/rings-0123abcd)
test wraps ... ok
test for_hours ... ignored, soak: 3 million messages
test result: ok. 1 passed; 0 failed; 1 ignored; 0 measured; 0 filtered out; finished in 0.00s
";

/// The summary of a log of suites, each with its name, output and exit status.
fn summary(suites: &[(&str, &str, u8)]) -> String {
    let tree = Tree::default();
    let suite = |(name, output, status): &(&str, &str, u8)| {
        format!("=== suite {name}\n{output}=== status {status} at 1 s\n")
    };
    tree.write("log", suites.iter().map(suite).collect::<String>());
    let mut awk = Command::new("awk");
    let finished =
        finish(awk.arg("-f").arg(checkout().join("tests/summary.awk")).arg(tree.path("log")));
    assert_eq!(finished.status.success(), finished.stdout.contains(" 0 failed,"), "{finished:?}");
    finished.stdout
}

#[test]
fn skips_are_listed_unless_the_long_suite_ran_them() {
    let skipped = "\nSkipped:\n  native rings: for_hours (soak: 3 million messages)\n";
    assert_eq!(
        summary(&[("native", PASSING, 0)]),
        format!("{skipped}1 passed, 0 failed, 1 skipped\n")
    );
    let long = PASSING
        .replace("test wraps ... ok\n", "")
        .replace("ignored, soak: 3 million messages", "ok");
    assert_eq!(
        summary(&[("native", PASSING, 0), ("long", &long, 0)]),
        "\n2 passed, 0 failed, 0 skipped\n"
    );
}

#[test]
fn a_run_quoted_by_a_failed_test_is_not_counted() {
    let output = "     Running tests/xrc.rs (target/release/deps/xrc-0123abcd)
test sends ... FAILED
failures:
test sends ... FAILED
test result: FAILED. 7 passed; 1 failed; 0 ignored
test result: FAILED. 2 passed; 1 failed; 0 ignored
";
    let expected = "\nFailed:\n  native xrc: sends\n2 passed, 1 failed, 0 skipped\n";
    assert_eq!(summary(&[("native", output, 101)]), expected);
}

#[test]
fn both_results_of_doctests_count() {
    let result = "test result: ok. 2 passed; 0 failed; 0 ignored\n";
    let output = format!("   Doc-tests gilboa\n{result}{result}");
    assert_eq!(summary(&[("native", &output, 0)]), "\n4 passed, 0 failed, 0 skipped\n");
}

#[test]
fn a_crash_a_broken_build_and_an_empty_suite_fail_the_run() {
    let crashed = "     Running tests/xrc.rs (target/release/deps/xrc-0123abcd)\n";
    let cases = [
        (crashed, 101, "i686 xrc: ended without a result"),
        ("error: could not compile\n", 101, "i686: exit status 101"),
        ("", 0, "i686: ran no test"),
    ];
    for (output, status, cause) in cases {
        let text = summary(&[("native", PASSING, 0), ("i686", output, status)]);
        assert!(text.ends_with(&format!("{cause}\n1 passed, 1 failed, 1 skipped\n")), "{text}");
    }
}
