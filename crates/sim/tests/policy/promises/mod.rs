//! In random clusters the scheduler keeps its word: reserved starts, turns and budgets. Every task ends, so every
//! cluster must also come to rest. The checks work from what was done to the cluster, not from what the policy says.
//!
//! A failure is shrunk and printed. Set `ALLOT_SEEDS=FROM..TO` to run other seeds.

mod budgets;
mod case;
mod run;
mod slips;
mod turns;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Range;

use allot_model::{JobId, Timestamp};
use allot_state::{Decision, Job, Queue, State};

use case::Case;

/// The least number of times that each thing must happen in 1,000 clusters. Otherwise the checks would prove little.
const LEAST_COUNTS: [(&str, usize); 12] = [
    ("kept", 600),
    ("kept within a rack", 40),
    ("first in turn", 80),
    ("first in turn, and passed", 8),
    ("slipped for a node", 20),
    ("slipped for a priority", 5),
    ("slipped for another queue", 10),
    ("slipped for an overrun", 8),
    ("asked why", 50),
    ("running job changed", 150),
    ("preempted", 40),
    ("started near the end of a budget", 100),
];

/// The seeds of rare clusters, each of which has shown a fault.
const RARE: [u64; 8] = [33_734, 38_119, 68_085, 80_584, 83_383, 86_798, 88_134, 99_196];
const RARE_WITH_GANG_RULES: [u64; 2] = [20_410, 28_294];

/// A broken rule, and the particulars.
struct Fault(&'static str, String);

/// How often each thing of interest happened.
#[derive(Debug, Default)]
struct Counts(BTreeMap<&'static str, usize>);

impl Counts {
    fn add(&mut self, what: &'static str) {
        *self.0.entry(what).or_default() += 1;
    }
}

struct Round<'a> {
    now: Timestamp,
    before: &'a State,
    decisions: &'a [Decision],
    after: &'a State,
}

impl Round<'_> {
    /// The job and the group of each placement.
    fn starts(&self) -> impl Iterator<Item = (JobId, u32)> {
        let plans = self.decisions.iter().flat_map(|decision| match decision {
            Decision::Plan(placements) => &placements[..],
            _ => &[],
        });
        plans.map(|placement| (placement.job, placement.group))
    }
}

fn queues_of<'a>(state: &'a State, job: &Job) -> impl Iterator<Item = &'a Queue> + use<'a> {
    state.queues().ancestors(job.queue).map(|queue| &**queue)
}

fn is_capped(queue: &Queue) -> bool {
    !queue.settings.unqualified.max.is_empty() || !queue.settings.user_max.is_empty()
}

#[test]
fn the_scheduler_keeps_its_word_in_random_clusters() {
    check(crate::random::seeds(), Case::random);
}

#[test]
fn so_it_does_with_whole_nodes_named_nodes_and_sweeps_of_gangs() {
    let seeds = crate::random::seeds();
    check_with_fewer(seeds.start..seeds.start.midpoint(seeds.end), Case::with_gang_rules, 4);
}

#[test]
fn the_scheduler_keeps_its_word_in_rare_clusters() {
    RARE.into_iter().for_each(|seed| check(seed..seed + 1, Case::random));
    RARE_WITH_GANG_RULES
        .into_iter()
        .for_each(|seed| check_with_fewer(seed..seed + 1, Case::with_gang_rules, 4));
}

#[test]
#[ignore = "slow; .ci/extended runs it"]
fn the_scheduler_keeps_its_word_in_100_000_random_clusters() {
    check(0..100_000, Case::random);
    check_with_fewer(0..50_000, Case::with_gang_rules, 4);
}

fn check(seeds: Range<u64>, make: fn(u64) -> Case) {
    check_with_fewer(seeds, make, 1);
}

/// Each thing need happen only one in `times` as often as [`LEAST_COUNTS`] says.
fn check_with_fewer(seeds: Range<u64>, make: fn(u64) -> Case, times: usize) {
    let mut counts = Counts::default();
    let mut failures = BTreeMap::<_, Vec<u64>>::new();
    for seed in seeds.clone() {
        if let Err(Fault(rule, _)) = run::run(&make(seed), &mut counts) {
            failures.entry(rule).or_default().push(seed);
        }
    }
    eprintln!("{counts:?}");
    let mut report = String::new();
    for (rule, seeds) in failures {
        writeln!(report, "\n{rule}: in {} clusters", seeds.len()).unwrap();
        seeds
            .iter()
            .take(3)
            .for_each(|seed| writeln!(report, "seed {seed}: {}", shrink(make(*seed), rule)).unwrap());
    }
    assert!(report.is_empty(), "{report}");
    for (what, least) in LEAST_COUNTS {
        let count = counts.0.get(what).copied().unwrap_or(0);
        assert!(
            count >= least * seeds.clone().count() / (1000 * times),
            "too few of \"{what}\" in {counts:?}"
        );
    }
}

/// Describes a case that breaks the same rule as `case`, and from which nothing more can be left out.
fn shrink(mut case: Case, rule: &str) -> String {
    let fault = |case: &Case| run::run(case, &mut Counts::default()).err().filter(|fault| fault.0 == rule);
    while let Some(smaller) = case.smaller().into_iter().find(|smaller| fault(smaller).is_some()) {
        case = smaller;
    }
    format!("{}\n{case}", fault(&case).unwrap().1)
}
