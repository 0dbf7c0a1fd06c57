//! The manual's list of rules, held against the code and the tests.

use std::collections::BTreeSet;

use gilboa_sim_engine::Rule;

const PAGE: &str = include_str!("../../../../docs/rules.md");

/// The cells of each table row whose id has one of these letters.
fn rows(letters: &str) -> Vec<Vec<&'static str>> {
    let rows = PAGE.lines().filter_map(|line| line.strip_prefix("| "));
    let is_id = |id: &str| {
        id.strip_prefix(|it| letters.contains(it)).is_some_and(|it| it.parse::<u8>().is_ok())
    };
    rows.map(|row| row.split(" | ").collect::<Vec<_>>()).filter(|cells| is_id(cells[0])).collect()
}

#[test]
fn the_manual_lists_every_rule_and_defect_once() {
    let groups = [("C", 23), ("T", 15), ("A", 11), ("X", 30), ("D", 17)];
    let all = groups
        .iter()
        .flat_map(|&(letter, count)| (1..=count).map(move |it| format!("{letter}{it}")));
    assert_eq!(
        rows("CTAXD").iter().map(|cells| cells[0]).collect::<Vec<_>>(),
        all.collect::<Vec<_>>()
    );
}

#[test]
fn the_rules_called_enforced_are_those_that_a_test_breaks() {
    let ids =
        |rules: &[Rule]| rules.iter().map(|rule| format!("{rule:?}")).collect::<BTreeSet<_>>();
    let enforced = rows("CTAX").into_iter().filter(|cells| cells[2].starts_with("Enforced"));
    let documented: BTreeSet<_> = enforced.map(|cells| cells[0].to_owned()).collect();
    assert_eq!(documented, ids(Rule::ALL));
    assert_eq!(documented, ids(&crate::rules::broken()));
}
