//! Tasks that run at most once.

use std::path::Path;

use allot_model::file::JobDraft;
use allot_model::{
    End, JobChange, JobId, NodeId, Overlap, Recurrence, RequestId, StartFailure, Timestamp, format,
};
use allot_state::{Change, Command, Decision, Firing, Request, TaskPlacement, codec};

use crate::log::{ADMIN, Log, placement, snapshot, submission};

const WAITING: [u32; 5] = [1, 0, 0, 0, 0];
const FAILED: [u32; 5] = [0, 0, 0, 1, 0];
const NODE_FAULT: End = End::CouldNotStart(StartFailure::NodeFault);

fn running(file: &str) -> (Log, JobId, NodeId) {
    let mut log = Log::at_version(2);
    let node = log.join("n1", "cpu=2");
    let job = log.submit(file);
    log.start(job, node, 1).unwrap();
    (log, job, node)
}

#[test]
fn a_task_fails_where_another_would_wait_again() {
    for end in [End::NodeLost, End::Preempted, End::Drained, End::LeaseExpired] {
        for (file, expected) in [("", WAITING), ("no_rerun = true", FAILED)] {
            let (mut log, job, node) = running(file);
            log.exit(node, (job, 0, 1), end);
            assert_eq!(log.counts(job), expected, "{end:?} with {file:?}");
        }
    }
}

#[test]
fn the_field_survives_a_snapshot_and_applies_when_the_node_is_lost() {
    let (mut log, job, node) = running("no_rerun = true");
    log.state = codec::read_snapshot(&mut &snapshot(&log.state)[..]).unwrap();
    log.lose(node);
    assert_eq!(log.counts(job), FAILED);
}

#[test]
fn a_task_that_a_faulty_node_could_not_start_waits_again() {
    let (mut log, job, node) = running("no_rerun = true");
    log.exit(node, (job, 0, 1), NODE_FAULT);
    assert_eq!(log.counts(job), WAITING);
}

#[test]
fn one_group_with_no_rerun_keeps_its_whole_gang_from_running_again() {
    let mut log = Log::at_version(2);
    let node = log.join("n1", "cpu=2");
    let job = log.submit("gang = true\n[[group]]\nname = 'a'\n[[group]]\nname = 'b'\nno_rerun = true");
    let first = placement(job, node, 1);
    log.decide_one(Decision::Plan(vec![first, TaskPlacement { group: 1, ..first }])).unwrap();
    log.exit(node, (job, 0, 1), NODE_FAULT);
    log.lose(node);
    assert_eq!(log.counts(job), [0, 0, 0, 2, 0]);
}

#[test]
fn it_cannot_be_written_at_version_1() {
    let change = submission("no_rerun = true");
    let Change::Submit(spec) = &change else { unreachable!() };
    let refusal = format::check(1, spec).unwrap_err().to_string();
    assert!(refusal.starts_with("`no_rerun` needs cluster version 2"), "{refusal}");

    let command = Command::Request(Request { id: RequestId(1), author: ADMIN, change });
    assert!(matches!(codec::encode_command(1, &command), Err(codec::Error::TooNew(_))));
    assert_eq!(codec::decode_command(&codec::encode_command(2, &command).unwrap()).unwrap(), command);
}

#[test]
fn a_retry_is_refused_only_for_tasks_that_have_started() {
    let (mut log, job, node) = running("no_rerun = true\ncount = 2");
    let change = |log: &mut Log, change: JobChange| {
        log.request(ADMIN, Change::Job { job: job.into(), change: change.into() })
    };
    let task = |index: &str| vec![index.parse().unwrap()];
    let retry = |tasks| JobChange::Retry { tasks, memory: None, time_limit: None };
    log.exit(node, (job, 0, 1), End::Exited(1));
    change(&mut log, JobChange::CancelTasks { tasks: task("1"), grace: None }).unwrap();

    for tasks in [Vec::new(), task("0")] {
        let refusal = change(&mut log, retry(tasks)).unwrap_err().to_string();
        assert!(refusal.contains("group main has no_rerun"), "{refusal}");
    }
    change(&mut log, retry(task("1"))).unwrap();
    assert_eq!(log.counts(job), [1, 0, 0, 1, 0]);
}

#[test]
fn a_recovery_holds_the_jobs_whose_waiting_tasks_may_have_started() {
    let (mut log, started, _) = running("no_rerun = true");
    let waiting = log.submit("no_rerun = true");
    let ordinary = log.submit("");
    log.apply(Command::Recover { skip_ids: 0 }).unwrap();
    let is_held = |job| log.state.jobs().get(job).unwrap().is_held();
    assert_eq!([started, waiting, ordinary].map(is_held), [false, true, false]);
}

#[test]
fn after_a_recovery_a_revived_job_is_held_and_a_retried_one_skips_attempt_numbers() {
    let (mut log, first, node) = running("");
    let second = log.submit(&format!("no_rerun = true\nafter = ['{first}']"));
    log.exit(node, (first, 0, 1), End::Exited(1));
    log.apply(Command::Recover { skip_ids: 0 }).unwrap();

    let retry = JobChange::Retry { tasks: Vec::new(), memory: None, time_limit: None };
    log.request(ADMIN, Change::Job { job: first.into(), change: retry.into() }).unwrap();
    assert!(log.state.jobs().get(second).unwrap().is_held());
    log.start(first, node, 1).unwrap();
    let (attempt, _) = log.state.jobs().get(first).unwrap().live_attempts().next().unwrap();
    assert!(attempt.number > 100_000, "{attempt:?}");
}

#[test]
fn a_firing_from_before_a_recovery_is_held_and_a_later_one_is_not() {
    let mut log = Log::at_version(2);
    let Change::Submit(spec) = submission("no_rerun = true") else { unreachable!() };
    let recurrence = Recurrence {
        name: "s".into(),
        cron: "* * * * *".into(),
        time_zone: "UTC".into(),
        overlap: Overlap::Allow,
    };
    let [before, recovery, after] = [10_000, 20_000, 30_000].map(|ms| Timestamp(log.now.0 + ms));
    log.request(ADMIN, Change::SetSchedule { recurrence, spec, first: before }).unwrap();
    log.now = recovery;
    log.apply(Command::Recover { skip_ids: 0 }).unwrap();

    log.now = after;
    for (at, next) in [(before, Some(after)), (after, None)] {
        log.decide_one(Decision::Fire(vec![Firing { schedule: 1, at, next }])).unwrap();
    }
    assert_eq!([1, 2].map(|id| log.state.jobs().get(JobId(id)).unwrap().is_held()), [true, false]);
}

#[test]
fn retries_are_refused_anywhere_in_a_gang_with_no_rerun() {
    let groups = "command = ['true']\n[[group]]\nretries = 3\n[[group]]\nno_rerun = true";
    let resolve = |file: &str| JobDraft::parse(file, Path::new("/")).unwrap().resolve();
    assert!(resolve(groups).is_ok());
    let refusal = resolve(&format!("gang = true\n{groups}")).unwrap_err().to_string();
    assert!(refusal.contains("no_rerun forbids retries"), "{refusal}");
}
