//! The tests start from one valid history, and alter it to violate each property.

use super::Property::{self, *};
use super::check;
use crate::history::*;
use crate::task::text;

fn at(seconds: f64) -> Time {
    (seconds * SECOND as f64) as Time
}

fn op(from: f64, call: Call, reply: Reply) -> Op {
    Op { client: "ana".into(), from: at(from), to: at(from + 0.1), call, reply }
}

fn job(name: &str, tasks: u32, cpus: u32) -> Job {
    Job { name: name.into(), tasks, cpus, ..Job::default() }
}

fn parked(name: &str, key: Option<&str>) -> Job {
    Job { key: key.map(Into::into), parked: true, ..job(name, 1, 1) }
}

fn seen(id: u64, name: &str, [waiting, succeeded, cancelled]: [u32; 3]) -> JobStatus {
    JobStatus { id, name: name.into(), waiting, succeeded, cancelled, ..JobStatus::default() }
}

/// Returns an attempt that ran to its end.
fn ran((job, id): (&str, u64), (index, attempt): (u32, u32), node: &str, from: f64, to: f64) -> Attempt {
    let input = (job == "files").then(|| "abc".into());
    let origin = Origin { job: job.into(), id, index, attempt, node: node.into(), input };
    Attempt { origin, from: at(from), to: at(to), terminated: None, done: true }
}

fn stopped(attempt: Attempt) -> Attempt {
    Attempt { terminated: Some(attempt.to), done: false, ..attempt }
}

fn fault(kind: FaultKind, target: &str, from: f64, to: f64) -> Fault {
    Fault { kind, from: at(from), to: at(to), targets: vec![target.into()], detail: String::new() }
}

/// Returns a history with everything that is allowed but looks wrong: a preemption, a cancellation, a lost
/// node whose tasks overlap their successors and exceed a cap, a lease that expires, a cap lowered below its
/// usage, and unknown outcomes.
fn clean() -> History {
    let submit = |from, job, id| op(from, Call::Submit(job), Reply::Submitted(id));
    let texts =
        || Reply::Texts(vec![Text { index: 0, attempt: 1, text: text("files", 0, 1), partial: false }]);
    let unknown = || Reply::Unknown("no answer".into());
    let listing = vec![
        seen(1, "files", [0, 1, 0]),
        seen(2, "holder", [0, 0, 1]),
        seen(3, "landed", [1, 0, 0]),
        seen(4, "batch", [0, 1, 0]),
        seen(5, "urgent", [0, 1, 0]),
        seen(6, "doomed", [0, 0, 1]),
        seen(7, "capped", [0, 2, 0]),
        seen(8, "leased", [0, 1, 0]),
        seen(9, "idle", [1, 0, 0]),
    ];
    let ops = vec![
        op(0.0, Call::ApplyQueues { version: 1, cap: 2 }, Reply::Done),
        submit(1.0, Job { input: Some("abc".into()), ..job("files", 1, 3) }, 1),
        op(4.0, Call::Status("files".into()), Reply::Job(seen(1, "files", [0, 1, 0]))),
        op(5.0, Call::Outputs("files".into()), texts()),
        op(6.0, Call::Logs("files".into()), texts()),
        op(7.0, Call::Download("abc".into()), Reply::Checksum("abc".into())),
        submit(10.0, parked("holder", Some("key")), 2),
        op(11.0, Call::Submit(parked("loser", Some("key"))), Reply::KeyInUse),
        op(12.0, Call::Cancel("key".into()), Reply::Cancelled { id: 2, already_finished: false }),
        op(13.0, Call::Status("key".into()), Reply::Job(seen(2, "holder", [0, 0, 1]))),
        op(14.0, Call::Submit(parked("vanished", Some("key"))), unknown()),
        op(15.0, Call::Submit(parked("landed", Some("key"))), unknown()),
        op(16.0, Call::Status("key".into()), Reply::Job(seen(2, "holder", [0, 0, 1]))),
        op(17.0, Call::Status("key".into()), Reply::Job(seen(3, "landed", [1, 0, 0]))),
        submit(20.0, Job { queue: Queue::Batch, ..job("batch", 1, 4) }, 4),
        submit(22.0, Job { queue: Queue::Urgent, ..job("urgent", 1, 4) }, 5),
        submit(30.0, job("doomed", 1, 1), 6),
        op(32.0, Call::Cancel("doomed".into()), Reply::Cancelled { id: 6, already_finished: false }),
        submit(40.0, Job { queue: Queue::Capped, ..job("capped", 2, 1) }, 7),
        submit(41.0, Job { stop: true, ..job("leased", 1, 1) }, 8),
        op(42.0, Call::ApplyQueues { version: 2, cap: 1 }, Reply::Done),
        submit(80.0, parked("idle", None), 9),
        op(90.0, Call::ExportQueues, Reply::Version(2)),
        op(91.0, Call::Verify, Reply::Digests([("s1".into(), "x".into()), ("s2".into(), "x".into())].into())),
        op(92.0, Call::ListJobs, Reply::Jobs(listing)),
    ];
    let attempts = vec![
        ran(("files", 1), (0, 1), "n1", 2.0, 3.0),
        stopped(ran(("batch", 4), (0, 1), "n1", 21.0, 23.0)),
        ran(("urgent", 5), (0, 1), "n1", 23.5, 25.0),
        ran(("batch", 4), (0, 2), "n1", 25.5, 28.0),
        stopped(ran(("doomed", 6), (0, 1), "n2", 31.0, 33.0)),
        stopped(ran(("capped", 7), (0, 1), "n3", 40.5, 70.0)),
        stopped(ran(("leased", 8), (0, 1), "n3", 41.5, 55.0)),
        ran(("capped", 7), (1, 1), "n2", 43.0, 75.0),
        ran(("capped", 7), (0, 2), "n1", 60.0, 75.0),
        ran(("leased", 8), (0, 2), "n1", 62.0, 75.0),
    ];
    let exit = |member: &str, seconds| Exit { at: at(seconds), member: member.into(), ..Exit::default() };
    let exits = vec![
        Exit { sent: Some(libc::SIGKILL), signal: Some(libc::SIGKILL), ..exit("s1", 1.0) },
        Exit { sent: Some(libc::SIGTERM), code: Some(0), ..exit("s2", 5.0) },
        Exit { code: Some(1), dir: "/s3".into(), last_words: "/s3/log: full".into(), ..exit("s3", 9.0) },
    ];
    let faults = vec![
        fault(FaultKind::Kill, "s1", 1.0, 30.0),
        fault(FaultKind::FullDisk, "s3", 8.0, 10.0),
        fault(FaultKind::Partition, "n3", 45.0, 69.0),
    ];
    let setup = Setup { node_cpus: 4, node_timeout: at(15.0), ..Setup::default() };
    History { setup, ops, faults, attempts, exits, end: at(100.0), ..History::default() }
}

/// Returns the reply to the call that began at that second.
fn reply(history: &mut History, from: f64) -> &mut Reply {
    &mut history.ops.iter_mut().find(|op| op.from == at(from)).unwrap().reply
}

fn listing(history: &mut History) -> &mut Vec<JobStatus> {
    let Reply::Jobs(jobs) = reply(history, 92.0) else { panic!("no listing") };
    jobs
}

fn submitted<'a>(history: &'a mut History, name: &str) -> &'a mut Job {
    let named = |op: &'a mut Op| match &mut op.call {
        Call::Submit(job) if job.name == name => Some(job),
        _ => None,
    };
    history.ops.iter_mut().find_map(named).unwrap()
}

/// Asserts that the altered history violates that property and no other.
#[track_caller]
fn violates<T>(property: Property, alter: impl FnOnce(&mut History) -> T) {
    let mut history = clean();
    alter(&mut history);
    history.attempts.sort_by_key(|attempt| attempt.from);
    let found = check(&history);
    assert!(!found.is_empty() && found.iter().all(|violation| violation.property == property), "{found:#?}");
}

#[test]
fn the_clean_history_passes() {
    assert_eq!(check(&clean()), []);
}

#[test]
fn a_lost_job() {
    violates(NothingLost, |history| listing(history).pop());
}

#[test]
fn a_doubled_job() {
    violates(NothingDoubled, |history| *reply(history, 80.0) = Reply::Failed("not sent".into()));
    violates(NothingDoubled, |history| listing(history).push(seen(10, "landed", [1, 0, 0])));
    violates(NothingDoubled, |history| listing(history).push(seen(10, "stranger", [1, 0, 0])));
    // The retry found the job of its own first try, and the client was told that the key was in use.
    violates(NothingDoubled, |history| listing(history).push(seen(10, "loser", [1, 0, 0])));
    // Only a task knows of the second job.
    violates(NothingDoubled, |history| history.attempts.push(ran(("urgent", 10), (0, 1), "n3", 24.0, 25.0)));
}

#[test]
fn replies_that_no_order_explains() {
    violates(Linearizable, |history| *reply(history, 13.0) = Reply::Job(seen(2, "holder", [1, 0, 0])));
    violates(Linearizable, |history| *reply(history, 13.0) = Reply::NoSuchJob);
    violates(Linearizable, |history| {
        *reply(history, 12.0) = Reply::Cancelled { id: 2, already_finished: true }
    });
    violates(Linearizable, |history| *reply(history, 90.0) = Reply::Version(1));
    violates(Linearizable, |history| listing(history)[0] = seen(1, "files", [1, 0, 0]));
    violates(Linearizable, |history| listing(history)[5] = seen(6, "doomed", [1, 0, 0]));
    violates(Linearizable, |history| {
        *reply(history, 80.0) = Reply::Submitted(0);
        listing(history)[8].id = 0;
    });
}

#[test]
fn the_stale_reply_is_the_one_that_is_blamed() {
    let mut history = clean();
    *reply(&mut history, 13.0) = Reply::NoSuchJob;
    assert_eq!(check(&history)[0].at, at(13.1));
}

#[test]
fn a_refusal() {
    violates(NoRefusal, |history| *reply(history, 7.0) = Reply::Refused("no such blob".into()));
}

#[test]
fn an_attempt_that_starts_twice() {
    violates(StartsOnce, |history| history.attempts.push(ran(("files", 1), (0, 1), "n2", 8.0, 9.0)));
}

#[test]
fn a_stop_task_that_overlaps_itself() {
    violates(StopNeverOverlaps, |history| history.attempts[6].to = at(63.0));
}

#[test]
fn resources_reassigned_before_their_victim_is_gone() {
    violates(NodeNotOverfilled, |history| history.attempts[1].to = at(23.6));
}

#[test]
fn a_cap_that_is_exceeded() {
    violates(CapNotExceeded, |history| history.ops[0].call = Call::ApplyQueues { version: 1, cap: 1 });
}

#[test]
fn a_stop_without_a_cause() {
    violates(StopHasCause, |history| submitted(history, "batch").queue = Queue::Plain);
    violates(StopHasCause, |history| submitted(history, "urgent").queue = Queue::Plain);
    violates(StopHasCause, |history| history.attempts[4].terminated = Some(at(31.5)));
    // Neither a server's fault nor a node's short fault is a cause.
    for excuse in [fault(FaultKind::Kill, "s1", 45.0, 69.0), fault(FaultKind::Kill, "n3", 45.0, 47.0)] {
        violates(StopHasCause, |history| {
            history.faults[2] = excuse;
            submitted(history, "capped").queue = Queue::Plain;
        });
    }
    violates(StopHasCause, |history| history.attempts.push(ran(("files", 1), (0, 2), "n2", 8.0, 9.0)));
    violates(StopHasCause, |history| history.attempts[2].origin.attempt = 2);
}

#[test]
fn a_result_that_is_not_what_happened() {
    violates(ResultIsTrue, |history| history.attempts.remove(2));
    violates(ResultIsTrue, |history| {
        listing(history)[4] = JobStatus { failed: 1, ..seen(5, "urgent", [0; 3]) }
    });
}

#[test]
fn bytes_that_changed() {
    let read = |attempt, text| Reply::Texts(vec![Text { index: 0, attempt, text, partial: false }]);
    violates(DataIntact, |history| *reply(history, 7.0) = Reply::Checksum("abd".into()));
    violates(DataIntact, |history| history.attempts[0].origin.input = Some("abd".into()));
    violates(DataIntact, |history| *reply(history, 5.0) = Reply::Texts(Vec::new()));
    violates(DataIntact, |history| *reply(history, 5.0) = read(2, text("files", 0, 2)));
    violates(DataIntact, |history| *reply(history, 6.0) = read(1, text("files", 0, 1)[..9].into()));
}

#[test]
fn the_log_of_a_stopped_attempt_may_be_short_but_not_wrong() {
    let logs = |first: &str| {
        let read = |attempt, text| Text { index: 0, attempt, text, partial: false };
        op(
            99.0,
            Call::Logs("batch".into()),
            Reply::Texts(vec![read(1, first.into()), read(2, text("batch", 0, 2))]),
        )
    };
    let mut history = clean();
    history.ops.push(logs(""));
    assert!(check(&history).is_empty());
    violates(DataIntact, |history| history.ops.push(logs("another's line")));
}

#[test]
fn an_exit_without_a_cause() {
    violates(ExitHasCause, |history| history.exits[0].sent = None);
    violates(ExitHasCause, |history| history.exits[0].panic = Some("panicked at".into()));
    violates(ExitHasCause, |history| history.exits[1].code = Some(1));
    violates(ExitHasCause, |history| history.exits[2].last_words = "an error".into());
    violates(ExitHasCause, |history| history.exits[2].at = at(11.0));
}

#[test]
fn replicas_that_differ() {
    let digests = [("s1".into(), "x".into()), ("s2".into(), "y".into())];
    violates(ReplicasAgree, |history| *reply(history, 91.0) = Reply::Digests(digests.into()));
}

#[test]
fn no_progress() {
    violates(Progress, |history| history.stuck.push((at(95.0), "every job ends".into())));
    violates(Progress, |history| history.ops.pop());
}
