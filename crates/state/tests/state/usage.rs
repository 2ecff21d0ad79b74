//! Usage over time.

use std::time::Duration;

use allot_model::{Dimension, End, Timestamp, UsageQuery, UsageRow};
use allot_state::{Command, Decision, codec};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::log::{ADMIN, Log, queues, snapshot};

const HOUR: Duration = Duration::from_secs(3600);

fn at_midnight() -> Log {
    let mut log = Log::new();
    log.now = Timestamp(0) + 24 * 20_000 * HOUR;
    log
}

fn total(log: &Log, span: Duration) -> (UsageRow, Duration) {
    let since = Timestamp(log.now.0 - span.as_millis() as u64);
    let mut report = log.state.recent_usage(UsageQuery { since, ..UsageQuery::default() }, log.now).finish();
    (report.rows.pop().unwrap_or_default(), log.now.since(report.since))
}

#[test]
fn hours_and_cost_outlast_the_job_and_a_snapshot() {
    let mut log = at_midnight();
    log.request(ADMIN, queues("[queue.default]\n[pool.default]\ncost = 12")).unwrap();
    let node = log.join("n1", "cpu=8,gpu=0,licence=2");
    let job = log.submit("count = 2\nresources = { cpu = 1.5, licence = 1 }");
    log.start(job, node, 2).unwrap();
    log.now = log.now + 2 * HOUR;
    log.exit(node, (job, 0, 1), End::Exited(0));

    log.state = codec::read_snapshot(&mut &snapshot(&log.state)[..]).unwrap();
    log.now = log.now + HOUR;
    assert_eq!(total(&log, 24 * HOUR).0.cpu_hours, 7.5, "what still runs is counted");
    log.exit(node, (job, 1, 1), End::Exited(1));
    log.now = log.now + 24 * 30 * HOUR;
    log.decide_one(Decision::PurgeJobs(vec![job])).unwrap();

    let all = UsageQuery { by: Dimension::ALL.into(), ..UsageQuery::default() };
    let [row] = log.state.recent_usage(all, log.now).finish().rows.try_into().unwrap();
    assert_eq!((row.user.as_deref(), row.pool.as_deref()), (Some("admin"), Some("default")));
    // Each task took half of the node's licences.
    assert_eq!((row.cpu_hours, row.other_hours["licence"], row.cost), (7.5, 5.0, 30.0));
    assert_eq!(total(&log, 24 * 7 * HOUR).0.cpu_hours, 0.0);
    log.now = log.now + 24 * 400 * HOUR;
    assert_eq!(total(&log, 24 * 1000 * HOUR).0.cpu_hours, 0.0);
}

#[test]
fn any_span_of_a_steady_load_is_exact_however_the_log_has_paused() {
    let mut log = at_midnight();
    let mut rng = StdRng::seed_from_u64(1);
    let node = log.join("n1", "cpu=8");
    let job = log.submit("");
    let began = log.now;
    log.start(job, node, 1).unwrap();
    let mut random_span =
        || Duration::from_millis(1 << rng.random_range(10..30)).mul_f64(rng.random_range(0.5..1.0));
    for _ in 0..300 {
        log.decide_one(Decision::Tick).unwrap();
        log.now = log.now + random_span();
        for asked in [HOUR, 48 * HOUR, random_span()] {
            let (row, covered) = total(&log, asked);
            let hours = covered.min(log.now.since(began)).as_secs_f64() / 3600.0;
            assert_eq!(covered.as_millis(), asked.as_millis());
            assert!((row.cpu_hours - hours).abs() < 1e-6, "{} in {covered:?}, for {asked:?}", row.cpu_hours);
        }
    }
}

#[test]
fn a_task_that_runs_through_the_upgrade_is_counted_once() {
    let mut log = at_midnight();
    let node = log.join("n1", "cpu=8");
    let job = log.submit("cpu = 2");
    log.start(job, node, 1).unwrap();
    log.now = log.now + 3 * HOUR;
    log.apply(Command::RaiseVersion(2)).unwrap();
    log.now = log.now + 2 * HOUR;
    let hours = |log: &Log| [1, 4, 24].map(|span| total(log, span * HOUR).0.cpu_hours);
    assert_eq!(hours(&log), [2.0, 8.0, 10.0]);
    log.exit(node, (job, 0, 1), End::Exited(0));
    assert_eq!(hours(&log), [2.0, 8.0, 10.0]);
}
