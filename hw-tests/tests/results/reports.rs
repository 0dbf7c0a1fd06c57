use gilboa_lab::report::{Digest, junit, page, terminal};
use gilboa_lab::results::record::Run;

use crate::sample;

fn page_of(runs: impl IntoIterator<Item = Run>) -> String {
    let mut digest = Digest::default();
    runs.into_iter().for_each(|run| digest.add(run));
    page::render(&digest)
}

#[test]
fn names_and_logs_stay_text() {
    const HOSTILE: &str = "<blink a='\"&]]>\u{1b}\0";
    let mut run = sample(0);
    for end in &mut run.ends {
        for text in
            [&mut end.node, &mut end.port, &mut end.card, &mut end.firmware, &mut end.kernel]
        {
            *text += HOSTILE;
        }
        end.simulated = Some(HOSTILE.into());
    }
    for cell in &mut run.cells {
        cell.observations.push(HOSTILE.into());
        [&mut cell.test, &mut cell.cause, &mut cell.log]
            .into_iter()
            .for_each(|text| *text += HOSTILE);
    }
    assert!(!terminal::summary(&run).contains(['\u{1b}', '\0']));
    for document in [junit::render(&run), page_of([run])] {
        assert!(document.contains("no memory\n&lt;blink a=&#39;&quot;&amp;]]&gt;\u{fffd}\u{fffd}"));
        assert!(!document.contains("<blink") && !document.contains(['\u{1b}', '\0']));
    }
}

#[test]
fn junit_tells_failures_from_regressions_and_errors() {
    let xml = junit::render(&sample(0));
    for part in [
        r#"<testsuites name="gilboa lab" tests="6" failures="2" errors="1" skipped="1""#,
        r#"name="sweep/send-cq [gilboa/64 -&gt; stock/32]" time="2.500"></testcase>"#,
        r#"<failure type="regressed" message="25% slower">"#,
        r#"<failure type="failed" message="the server on a exited with status 1">--- the server"#,
        r#"<error type="broken" message="c is unreachable">"#,
        r#"<skipped message="the card has no XRC"/>"#,
    ] {
        assert!(xml.contains(part), "{part} is not in {xml}");
    }
}

#[test]
fn the_page_stands_alone_and_labels_every_simulated_chart() {
    let page = page_of([sample(0)]);
    assert!(
        ["src=", "http:", "https:", "url(", "<script", "NaN"].iter().all(|bad| !page.contains(bad))
    );
    assert_eq!((page.matches("<svg").count(), page.matches(">SIMULATED<").count()), (5, 5));
    assert_eq!(page.matches("class='regression'").count(), 1);

    let mut real = sample(0);
    real.ends.iter_mut().for_each(|end| end.simulated = None);
    assert!(!page_of([real]).to_lowercase().contains("simulated"));
}

#[test]
fn the_page_does_not_grow_with_the_history() {
    let [thousand, more] = [1000, 5000].map(|runs| page_of((0..runs).map(sample)));
    assert!(thousand.contains("1000 runs") && thousand.len() < 100_000, "{}", thousand.len());
    assert!(more.len() < thousand.len() + 1000);
}

#[test]
fn a_folder_shared_by_several_pairs_shows_the_last_run_of_each() {
    let mut other = sample(1);
    other.ends[0].node = "elsewhere".into();
    let page = page_of([sample(0), other, sample(2)]);
    assert_eq!(page.matches("<h2>").count(), 4);
    assert_eq!(page.matches("last run 2026-12-26").count(), 2);
}
