//! Tasks that run at most once.

use allot_model::{End, JobChange, JobId, NodeId, RequestId, StartFailure, format};
use allot_state::{Change, Command, Decision, Request, TaskPlacement, codec};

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
