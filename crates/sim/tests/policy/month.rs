//! A month of two teams of equal weight, one steady and one that comes in bursts of long jobs.

use allot_sim::Scenario;

const EXAMPLE: &str = include_str!("../../../../config/scenarios/month.toml");

/// The larger team's usage divided by the smaller's.
fn ratio(scenario: &str) -> f64 {
    let report = Scenario::parse(scenario, |_| unreachable!()).unwrap().run(None, false).unwrap();
    let [root, bursty, steady] = &report.queues[..] else { panic!("{report:?}") };
    assert!(root.preemptions == 0 && bursty.tasks.waiting > 0 && steady.tasks.waiting > 0, "{report:?}");
    let [bursty, steady] = [bursty, steady].map(|team| team.usage.get(&allot_model::Resource::Cpu) as f64);
    (bursty / steady).max(steady / bursty)
}

#[test]
fn the_teams_of_the_example_end_level_only_because_past_usage_counts() {
    let with = ratio(EXAMPLE);
    let without = ratio(&EXAMPLE.replace("usage_half_life = \"7d\"", ""));
    assert!(with <= 1.05 && without >= 1.1, "{with} with past usage, and {without} without");
}
