//! Requeues, and tasks that have consumed their submitter's input.

use std::sync::Arc;

use allot_model::format::AgentVersion;
use allot_model::{AttemptId, End, JobChange, JobId, NodeId, Stdin, TaskId, UpdateError};
use allot_state::{AttemptFact, Change, Command, Decision, NodeSpec, Rejection, Reply};

use crate::changes::{FAILURE, SUCCESS};
use crate::log::{ADMIN, Log, node, preemption, submission};

pub const REQUEUED: End = End::Requeued(());
const WAITING: [u32; 5] = [1, 0, 0, 0, 0];
const FAILED: [u32; 5] = [0, 0, 0, 1, 0];

pub fn attempt(job: JobId, index: u32, number: u32) -> AttemptId {
    AttemptId { task: TaskId { job, group: 0, index }, number }
}

impl Log {
    /// Adds a node whose agent is of version 2.
    pub fn join_current(&mut self, name: &str, capacity: &str) -> NodeId {
        match self.apply(Command::Join(NodeSpec { agent_version: AgentVersion(2), ..node(name, capacity) })) {
            Ok(Reply::Joined(id)) => id,
            other => panic!("{other:?}"),
        }
    }

    /// A cluster at version 2 whose one node runs every task of the job's first group.
    pub fn running(file: &str) -> (Self, JobId, NodeId) {
        let mut log = Self::at_version(2);
        let node = log.join_current("n1", "cpu=100000");
        let job = log.submit(file);
        log.start_all(job, node);
        (log, job, node)
    }

    /// Starts every startable task of the job's first group, one gang at a time.
    pub fn start_all(&mut self, job: JobId, node: NodeId) {
        while self.job(job).groups[0].startable() > 0 {
            self.start(job, node, self.job(job).spec.members_of(0)).unwrap();
        }
    }

    /// Returns the number of tasks. Spaces separate the choices.
    pub fn requeue(&mut self, job: JobId, tasks: &str) -> Result<u32, Rejection> {
        let tasks = tasks.split_whitespace().map(|choice| choice.parse().unwrap()).collect();
        self.change(job, JobChange::Requeue(tasks)).map(|changed| changed.tasks)
    }

    /// The exit reason in each live attempt's order to stop.
    pub fn stops(&self, job: JobId) -> Vec<Option<End>> {
        self.job(job).live_attempts().map(|(_, attempt)| attempt.stop.map(|stop| stop.end)).collect()
    }

    /// The exit reason that each task shows.
    pub fn ends(&self, job: JobId) -> Vec<Option<End>> {
        self.job(job).tasks(self.state.nodes(), (0, 0), None).map(|(_, task)| task.end).collect()
    }

    fn consume(&mut self, attempt: AttemptId) -> Result<(), Rejection> {
        self.apply(Command::Fact(AttemptFact::InputConsumed(attempt))).map(drop)
    }
}

fn refusal<T>(job: JobId, why: UpdateError) -> Result<T, Rejection> {
    Err(Rejection::UpdateRefused { job, why })
}

#[test]
fn a_requeue_outranks_any_exit_that_follows_and_spends_no_retry() {
    let (mut log, job, node) = Log::running("backoff = '1h'");
    let ends = [REQUEUED, SUCCESS, End::Exited(255), End::Signalled(9), End::TimedOut];
    for (end, number) in ends.into_iter().zip(1..) {
        assert_eq!((log.requeue(job, ""), log.stops(job)), (Ok(1), vec![Some(REQUEUED)]));
        log.reload();
        log.exit(node, (job, 0, number), end);
        assert_eq!((log.counts(job), log.ends(job)), (WAITING, vec![Some(REQUEUED)]), "{end:?}");
        log.start(job, node, 1).unwrap();
    }
    assert_eq!((log.job(job).preemptions, log.job(job).avoids_nodes()), (0, false));
    log.exit(node, (job, 0, 6), FAILURE);
    assert_eq!(log.counts(job), FAILED);
}

#[test]
fn a_cancellation_outranks_a_requeue_in_either_order() {
    let (mut log, job, node) = Log::running("count = 2");
    log.requeue(job, "0").unwrap();
    log.cancel_tasks(job, "0-1").unwrap();
    assert_eq!(log.requeue(job, "1"), refusal(job, UpdateError::NothingToRequeue(())));
    log.exit(node, (job, 0, 1), REQUEUED);
    log.exit(node, (job, 1, 1), End::Cancelled);
    assert_eq!(log.counts(job), [0, 0, 0, 0, 2]);
}

#[test]
fn a_victim_that_requeues_itself_keeps_its_order_to_stop_and_runs_again() {
    for (reported, shown) in [(End::Preempted, End::Preempted), (End::Exited(255), REQUEUED)] {
        let mut log = Log::at_version(2);
        let node = log.join_current("n1", "cpu=1");
        let [victim, claimant] = [(); 2].map(|()| log.submit(""));
        log.start(victim, node, 1).unwrap();
        log.decide_one(Decision::Preempt(vec![preemption(claimant, node, &[(victim, 0)])])).unwrap();
        assert_eq!((log.requeue(victim, ""), log.stops(victim)), (Ok(1), vec![Some(End::Preempted)]));
        log.exit(node, (victim, 0, 1), reported);
        assert_eq!((log.counts(victim), log.ends(victim)), (WAITING, vec![Some(shown)]));
        log.check_snapshot();
    }
}

#[test]
fn only_the_chosen_tasks_are_requeued_each_with_its_whole_gang() {
    for (file, expected) in
        [("count = 4", "0010"), ("gang_size = 2\nindexes = '0-1'", "0011"), ("gang_size = 4", "1111")]
    {
        let (mut log, job, _) = Log::running(file);
        assert_eq!(log.requeue(job, "2"), Ok(expected.matches('1').count() as u32));
        assert_eq!(
            log.stops(job),
            Vec::from_iter(expected.chars().map(|it| (it == '1').then_some(REQUEUED)))
        );
    }
}

#[test]
fn a_member_that_had_succeeded_runs_again_with_its_requeued_gang() {
    let (mut log, job, node) = Log::running("gang_size = 2");
    log.exit(node, (job, 0, 1), SUCCESS);
    log.requeue(job, "0").unwrap();
    log.exit(node, (job, 1, 1), FAILURE);
    assert_eq!(log.counts(job), [2, 0, 0, 0, 0]);
}

#[test]
fn an_agent_of_version_1_is_told_a_reason_that_it_knows() {
    let (mut log, node) = Log::with_node(2);
    let job = log.submit("");
    log.start(job, node, 1).unwrap();
    log.requeue(job, "").unwrap();
    assert_eq!(log.stops(job), [Some(End::Preempted)]);
    log.exit(node, (job, 0, 1), End::Preempted);
    assert_eq!((log.ends(job), log.job(job).preemptions), (vec![Some(REQUEUED)], 0));
}

#[test]
fn a_requeue_is_refused_where_nothing_could_run_again() {
    let (mut log, job, node) = Log::running("no_rerun = true");
    assert_eq!(log.requeue(job, ""), refusal(job, UpdateError::NoRerun("main".into())));
    assert_eq!(log.requeue(job, "7"), refusal(job, UpdateError::NoSuchTask(7)));
    assert_eq!(log.stops(job), [None]);
    log.exit(node, (job, 0, 1), SUCCESS);
    assert_eq!(log.requeue(job, ""), refusal(job, UpdateError::Finished));
    let waiting = log.submit("");
    assert_eq!(log.requeue(waiting, ""), refusal(waiting, UpdateError::NothingToRequeue(())));
}

#[test]
fn a_task_cannot_requeue_itself_for_ever() {
    let (mut log, job, node) = Log::running("");
    let limit = log.state.limits().preemptions_per_task;
    for number in 1..=limit {
        log.exit(node, (job, 0, number), REQUEUED);
        log.start(job, node, 1).unwrap();
    }
    log.exit(node, (job, 0, limit + 1), REQUEUED);
    assert_eq!(log.counts(job), FAILED);
}

fn reading(file: &str) -> (Log, JobId, NodeId) {
    let mut log = Log::at_version(2);
    let node = log.join_current("n1", "cpu=8");
    let Change::Submit(spec) = submission(file) else { unreachable!() };
    let spec = Arc::unwrap_or_clone(spec).with_stdin(Stdin::Stream).unwrap();
    let Ok(Reply::Submitted { job, .. }) = log.request(ADMIN, Change::Submit(spec.into())) else { panic!() };
    log.start_all(job, node);
    (log, job, node)
}

#[test]
fn a_task_that_has_consumed_input_fails_where_another_would_run_again() {
    for end in [FAILURE, End::Preempted, End::NodeLost, End::Drained] {
        for (consumes, expected) in [(false, WAITING), (true, FAILED)] {
            let (mut log, job, node) = reading("retries = 1");
            if consumes {
                log.consume(attempt(job, 0, 1)).unwrap();
            }
            log.reload();
            log.exit(node, (job, 0, 1), end);
            assert_eq!(log.counts(job), expected, "{end:?}");
            assert_eq!(
                log.job(job).summary().reason.is_some_and(|it| it.contains("standard input")),
                consumes
            );
        }
    }
}

#[test]
fn consumed_input_binds_the_whole_gang_and_forbids_a_requeue_or_a_retry() {
    let (mut log, job, node) = reading("gang_size = 2");
    log.consume(attempt(job, 0, 1)).unwrap();
    assert_eq!(log.requeue(job, ""), refusal(job, UpdateError::InputConsumed(())));
    log.lose(node);
    assert_eq!(log.counts(job), [0, 0, 0, 2, 0]);
    assert_eq!(log.retry(job, ""), refusal(job, UpdateError::InputConsumed(())));
}

#[test]
fn a_late_report_of_consumption_counts_only_if_no_attempt_follows() {
    let (mut log, job, node) = reading("");
    log.requeue(job, "").unwrap();
    assert_eq!(log.consume(attempt(job, 0, 1)), Err(Rejection::AttemptOver));
    log.exit(node, (job, 0, 1), REQUEUED);
    assert_eq!(log.consume(attempt(job, 0, 1)), Err(Rejection::AttemptOver));
    log.start(job, node, 1).unwrap();
    assert_eq!(log.consume(attempt(job, 0, 1)), Err(Rejection::AttemptOver));

    log.exit(node, (job, 0, 2), FAILURE);
    log.consume(attempt(job, 0, 2)).unwrap();
    assert_eq!(log.retry(job, ""), refusal(job, UpdateError::InputConsumed(())));
    // It would have failed anyway, so the input is not given as the reason.
    assert_eq!(log.job(job).summary().reason, None);
}

#[test]
fn a_job_that_is_retried_after_its_client_has_gone_cannot_read_its_input() {
    let (mut log, job, node) = reading("");
    log.exit(node, (job, 0, 1), FAILURE);
    log.retry(job, "").unwrap();
    assert_eq!(log.job(job).spec.stdin(), Stdin::Unreadable);
}
