//! Steps of the cluster time that only one clock supports.

use std::time::Duration;

use allot_model::{End, Timestamp, UsageQuery};
use allot_state::{Command, Decision, Rejection};

use crate::log::{ADMIN, Log, upload};

const HOUR: Duration = Duration::from_secs(3600);
const STEP: Duration = Duration::from_secs(8 * 86_400);

fn cpu_hours(log: &Log) -> f64 {
    log.state.recent_usage(UsageQuery::default(), log.now).finish().rows[0].cpu_hours
}

/// Has the stamps step forward, with a second of true downtime.
fn step_forward(log: &mut Log) {
    log.now = log.now + STEP + Duration::from_secs(1);
    log.apply(Command::UnconfirmedTime(STEP.as_millis() as u64)).unwrap();
}

#[test]
fn a_step_that_is_undone_charges_nothing_and_moves_no_date() {
    let (mut log, node) = Log::with_node(2);
    let job = log.submit("cpu = 1");
    log.start(job, node, 1).unwrap();
    let (began, began_clock) = (log.now, log.state.clock());
    log.now = log.now + HOUR;
    log.request(ADMIN, upload(1, None)).unwrap();
    step_forward(&mut log);
    log.reload();
    assert_eq!(log.state.blobs().evictable().count(), 0, "the upload is still fresh");

    log.now = log.now + HOUR;
    log.apply(Command::UnconfirmedTime(STEP.as_millis() as u64)).unwrap();
    assert!((cpu_hours(&log) - 2.0).abs() < 0.001);
    assert_eq!(log.state.stamp_at(began_clock), began);

    log.now = Timestamp(log.now.0 - STEP.as_millis() as u64);
    log.apply(Command::UnconfirmedTime(0)).unwrap();
    assert_eq!(log.state.stamp_at(began_clock), began);
    log.exit(node, (job, 0, 1), End::Exited(0));
    assert!((cpu_hours(&log) - 2.0).abs() < 0.001);
}

#[test]
fn dates_stay_right_once_a_step_is_trusted_and_a_later_step_is_left_out_too() {
    let mut log = Log::at_version(2);
    let mut times = Vec::new();
    for _ in 0..3 {
        times.push((log.state.clock(), log.now));
        step_forward(&mut log);
        log.apply(Command::UnconfirmedTime(0)).unwrap();
    }
    log.now = log.now + HOUR;
    log.decide_one(Decision::Tick).unwrap();
    assert_eq!(log.state.clock().since(times[0].0), HOUR + Duration::from_secs(3));
    assert!(times.into_iter().all(|(clock, stamp)| log.state.stamp_at(clock) == stamp));
}

#[test]
fn at_version_1_log_time_counts_every_step() {
    let mut log = Log::new();
    let before = log.state.clock();
    log.now = log.now + STEP;
    assert_eq!(log.apply(Command::UnconfirmedTime(u64::MAX)), Err(Rejection::Malformed));
    assert_eq!(log.state.clock().since(before), STEP);
}
