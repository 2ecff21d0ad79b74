//! Commands that name millions of tasks. The loops here would take hours if a command visited each task.

use std::time::Duration;

use allot_model::{End, Event, JobChange, JobUpdate, Progress};
use allot_state::{Command, Decision};

use crate::changes::{FAILURE, SUCCESS};
use crate::log::Log;

const ROUNDS: u32 = 200;

#[test]
fn cancelling_and_retrying_millions_of_tasks_costs_little_at_every_version() {
    for version in [1, 2] {
        let (mut log, node) = Log::with_node(version);
        let job = log.submit("count = 10000000");
        for _ in 0..ROUNDS {
            assert_eq!(log.cancel_tasks(job, "1-9999998").unwrap().tasks, 9_999_998);
            assert_eq!(log.listed(job, Progress::Waiting, 9), [0, 9_999_999]);
            assert_eq!(log.retry(job, "0-9999999").unwrap().tasks, 9_999_998);
            assert!(log.listed(job, Progress::Cancelled, 9).is_empty());
            log.cancel(job);
            assert_eq!(log.retry(job, "").unwrap().tasks, 10_000_000);
        }
        log.start(job, node, 2).unwrap();
        assert_eq!((log.live_indexes(job), log.counts(job)), (vec![1, 2], [9_999_998, 2, 0, 0, 0]));

        log.apply(Command::RaiseVersion(2)).unwrap();
        let size = log.reload();
        assert!(size < 256 << 10, "the snapshot has {size} bytes, most of them the results of requests");
    }
}

#[test]
fn a_start_and_a_new_count_pass_over_millions_of_cancelled_tasks() {
    for version in [1, 2] {
        let (mut log, node) = Log::with_node(version);
        for _ in 0..ROUNDS {
            let job = log.submit("count = 9000000");
            log.cancel_tasks(job, "1-8999998").unwrap();
            let resize = |count| JobChange::Update(JobUpdate { count: Some(count), ..JobUpdate::default() });
            assert!(log.change(job, resize(8_999_998)).is_err());
            log.change(job, resize(10_000_000)).unwrap();
            log.start(job, node, 3).unwrap();
            assert_eq!(log.live_indexes(job), [0, 8_999_999, 9_000_000]);

            let sparse = log.submit("indexes = '5-4000000,2000000000-2004000000'");
            log.cancel_tasks(sparse, "6-4000000 2000000000-2003999999").unwrap();
            log.start(sparse, node, 2).unwrap();
            assert_eq!(log.live_indexes(sparse), [5, 2_004_000_000]);
        }
    }
}

#[test]
fn tasks_that_have_run_are_retried_cancelled_and_followed_as_a_whole() {
    let (mut log, node) = Log::with_node(2);
    let job = log.submit("count = 20000");
    log.start(job, node, 20_000).unwrap();
    log.end_attempts(job, |id| Some(if id.task.index % 2 == 0 { SUCCESS } else { FAILURE }));
    let cost = log.job(job).cost();
    assert!((400_000..500_000).contains(&cost), "each task has a record, and the job costs {cost}");

    for _ in 0..ROUNDS {
        assert_eq!(log.retry(job, "0-19999").unwrap().tasks, 10_000);
        assert!(log.job(job).cost() < cost + 20_000);
        assert_eq!(log.cancel_tasks(job, "0-19999").unwrap().tasks, 10_000);
    }
    let follower = log.submit(&format!("count = 20000\nafter_each = {job}"));
    assert_eq!(log.counts(follower), [10_000, 0, 0, 0, 10_000]);
    log.retry(job, "0-19999").unwrap();
    log.reload();
    log.start(job, node, 1).unwrap();
    let (attempt, _) = log.job(job).live_attempts().next().unwrap();
    assert_eq!((attempt.task.index, attempt.number), (1, 2));
}

#[test]
fn a_version_1_snapshot_with_an_entry_for_each_task_is_read_into_ranges() {
    let (mut log, _) = Log::with_node(1);
    let job = log.submit("count = 20000");
    log.cancel_tasks(job, "0-19999").unwrap();
    log.retry(job, "100-19999").unwrap();
    assert!(log.reload() > 200_000);
    log.apply(Command::RaiseVersion(2)).unwrap();
    assert!(log.reload() < 2000);
    assert_eq!(log.counts(job), [19_900, 0, 0, 0, 100]);
}

#[test]
fn no_further_task_starts_while_twenty_thousand_back_off() {
    let (mut log, node) = Log::with_node(2);
    let job = log.submit("count = 10000000\nretries = 1\nbackoff = '1h'");
    let startable = |log: &Log| log.job(job).groups[0].startable();
    log.start(job, node, 20_000).unwrap();
    log.end_attempts(job, |id| (id.task.index > 0).then_some(FAILURE));
    assert_eq!(startable(&log), 9_980_000);
    log.end_attempts(job, |_| Some(FAILURE));
    assert_eq!(startable(&log), 0);

    log.now = log.now + Duration::from_secs(3600);
    log.decide(Decision::Tick).unwrap();
    assert!(startable(&log) > 9_980_000);
}

#[test]
fn overlapping_choices_count_a_task_once_and_no_event_keeps_them() {
    let (mut log, node) = Log::with_node(2);
    let job = log.submit("count = 9");
    log.start(job, node, 2).unwrap();
    assert_eq!(log.cancel_tasks(job, "0-3 1-4").unwrap().tasks, 5);
    let Some(Event::JobChanged { change, .. }) = log.events.last() else { panic!("{:?}", log.events) };
    assert_eq!(**change, JobChange::CancelTasks { tasks: Vec::new(), grace: None });
    log.end_attempts(job, |_| Some(End::Cancelled));
    assert_eq!(log.counts(job), [4, 0, 0, 0, 5]);
}

#[test]
fn a_count_can_change_unless_it_is_that_of_a_sweeps_values_or_tasks_would_share_their_outputs() {
    let (mut log, _) = Log::with_node(2);
    for (file, may_change) in [
        ("count = 3\nenv.PART = '{index}'", true),
        ("param.x = [1, 2]", false),
        ("outputs = ['out']", true),
        ("outputs = ['out']\nworkdir = '/shared'", false),
    ] {
        let job = log.submit(file);
        let update = JobChange::Update(JobUpdate { count: Some(5), ..JobUpdate::default() });
        assert_eq!(log.change(job, update).is_ok(), may_change, "{file}");
    }
}
