//! The nodes that a job avoids after its tasks have failed there.

use std::time::Duration;

use allot_model::{End, JobId, NodeId};
use allot_state::Decision;

use crate::log::Log;

fn cluster() -> (Log, [NodeId; 2]) {
    let mut log = Log::with_queues("[queue.default]");
    let nodes = ["bad", "good"].map(|name| log.join(name, "cpu=4"));
    (log, nodes)
}

fn avoided(log: &Log, job: JobId) -> String {
    log.state.avoided_nodes(log.job(job), 0).join(" ")
}

/// Starts the job's next task on the node, ends it at once, and returns its index.
fn run(log: &mut Log, job: JobId, node: NodeId, end: End) -> u32 {
    log.start(job, node, 1).unwrap();
    let (id, _) = log.job(job).live_attempts().find(|(_, attempt)| attempt.node == node).unwrap();
    log.exit(node, (job, id.task.index, id.number), end);
    id.task.index
}

/// Runs the timers until the job avoids no node, and returns how long that took.
fn time_to_lapse(log: &mut Log, job: JobId) -> Duration {
    let began = log.now;
    while log.job(job).avoids_nodes() {
        log.now = log.state.stamp_at(log.state.next_timer().unwrap());
        log.decide_one(Decision::Tick).unwrap();
    }
    log.now.since(began)
}

#[test]
fn retries_go_elsewhere_and_after_three_failures_the_whole_job_does() {
    let (mut log, [bad, good]) = cluster();
    let [job, other] = [(); 2].map(|()| log.submit("count = 40\nretries = 3\nbackoff = '0s'"));
    for index in 0..3 {
        assert_eq!(avoided(&log, job), "");
        assert_eq!(run(&mut log, job, bad, End::Exited(1)), index, "a new task goes before the retries");
    }
    assert_eq!([job, other].map(|job| avoided(&log, job)), ["bad", ""]);
    assert_eq!(run(&mut log, job, good, End::Exited(0)), 0);
    log.check_snapshot();

    run(&mut log, job, bad, End::Exited(0));
    assert!(!log.job(job).avoids_nodes() && log.state.next_timer().is_none(), "one success clears the node");
}

#[test]
fn a_task_is_never_stranded_but_waits_longer_each_time() {
    let (mut log, [bad, _]) = cluster();
    let job = log.submit("retries = 3\nbackoff = '0s'");
    for seconds in [10, 40, 57_600] {
        run(&mut log, job, bad, End::Signalled(11));
        assert_eq!(avoided(&log, job), "bad");
        assert_eq!(time_to_lapse(&mut log, job).as_secs(), seconds);
    }
    run(&mut log, job, bad, End::Exited(1));
    assert_eq!((log.counts(job), log.state.next_timer()), ([0, 0, 0, 1, 0], None));
}

#[test]
fn an_only_retry_waits_an_hour_for_another_node() {
    let (mut log, [bad, _]) = cluster();
    let job = log.submit("retries = 1\nbackoff = '0s'");
    run(&mut log, job, bad, End::Exited(1));
    assert_eq!(time_to_lapse(&mut log, job).as_secs(), 3600);
}

#[test]
fn a_node_stays_avoided_while_the_job_runs_elsewhere_but_not_for_ever() {
    let (mut log, [bad, good]) = cluster();
    let job = log.submit("count = 40");
    log.start(job, good, 4).unwrap();
    (0..3).for_each(|_| _ = run(&mut log, job, bad, End::Exited(1)));
    assert_eq!(time_to_lapse(&mut log, job).as_secs(), 3600);
}

#[test]
fn failures_that_say_nothing_about_the_node_do_not_count() {
    let (mut log, [node, _]) = cluster();
    let job = log.submit("count = 40");
    for end in [End::OutOfMemory { peak_mib: 9 }, End::NodeLost].repeat(3) {
        run(&mut log, job, node, end);
    }
    assert!(!log.job(job).avoids_nodes());

    let job = log.submit("count = 40");
    log.start(job, node, 1).unwrap();
    for index in 1..9 {
        log.wait("1s");
        log.start(job, node, 1).unwrap();
        log.exit(node, (job, index, 1), End::Exited(1));
    }
    assert_eq!(avoided(&log, job), "", "an older task of the job still runs there");
}
