//! Leases, and nodes that are drained and removed.

use std::sync::Arc;
use std::time::Duration;

use allot_model::format::AgentVersion;
use allot_model::{AttemptId, End, JobId, NodeId, NodeState, TaskId};
use allot_state::{
    Change, Command, Decision, Incarnation, NodeChange, NodeSpec, Rejection, Reply, Stale, Stop,
};

use crate::log::{ADMIN, Log, add_user, blob, node, preemption, submission, upload_logs};

const DRAIN: NodeChange = NodeChange::Drain { deadline: None };

fn first_attempt(job: JobId) -> AttemptId {
    AttemptId { task: TaskId { job, group: 0, index: 0 }, number: 1 }
}

fn rebooted() -> Command {
    let incarnation = Incarnation { directory: 1, boot: "second".into() };
    Command::Join(NodeSpec { incarnation, ..node("n1", "cpu=2") })
}

fn shown(log: &Log, node: NodeId) -> NodeState {
    log.state.nodes().get(node).unwrap().view(&log.state).state
}

#[test]
fn no_path_replaces_a_leased_attempt_before_it_is_expired_or_reported_gone() {
    let mut log = Log::new();
    let node = log.join("n1", "cpu=2");
    let ordinary = log.submit("");
    let leased = log.submit("on_disconnect = 'stop'");
    for job in [ordinary, leased] {
        log.start(job, node, 1).unwrap();
    }
    let expiry = Decision::Expire(vec![first_attempt(leased)]);
    log.decide(expiry.clone()).unwrap();
    log.lose(node);
    log.apply(Command::NodeRejoined { node, settled: u64::MAX }).unwrap();
    assert_eq!(log.apply(rebooted()), Err(Rejection::NameInUse("n1".into())));
    assert_eq!(
        log.change_node("n1", NodeChange::Remove),
        Err(Rejection::NodeLeased { node: "n1".into(), tasks: 1 })
    );
    assert_eq!([ordinary, leased].map(|job| log.counts(job)), [[1, 0, 0, 0, 0], [0, 1, 0, 0, 0]]);
    assert_eq!(shown(&log, node), NodeState::Lost);

    let mut reported = log.clone();
    reported.exit(node, (leased, 0, 1), End::LeaseExpired);
    log.decide(expiry).unwrap();
    for mut log in [log, reported] {
        assert_eq!((log.counts(leased), log.apply(rebooted())), ([1, 0, 0, 0, 0], Ok(Reply::Joined(node))));
    }
}

#[test]
fn a_drain_deadline_stops_tasks_with_their_grace_and_does_not_count_as_a_retry() {
    let mut log = Log::new();
    let node = log.join("n1", "cpu=2");
    let job = log.submit("count = 2\ngrace = '7s'");
    log.start(job, node, 1).unwrap();
    log.change_node("n1", NodeChange::Drain { deadline: Some(Duration::from_secs(60)) }).unwrap();
    assert_eq!(log.start(job, node, 1), Err(Stale::NodeNotReady));
    let stop_after = |log: &mut Log, millis| {
        log.now = log.now + Duration::from_millis(millis);
        log.decide(Decision::Tick).unwrap();
        *log.state.nodes().get(node).unwrap().attempts.get(&first_attempt(job)).unwrap()
    };
    let mut resumed = log.clone();
    resumed.change_node("n1", NodeChange::Resume).unwrap();
    assert_eq!((stop_after(&mut resumed, 60_000), resumed.start(job, node, 1)), (None, Ok(())));

    assert_eq!(stop_after(&mut log, 59_999), None);
    log.change_node("n1", DRAIN).unwrap();
    assert_eq!(stop_after(&mut log, 1), Some(Stop { end: End::Drained, grace: Duration::from_secs(7) }));
    log.exit(node, (job, 0, 1), End::Drained);
    assert_eq!((log.counts(job), log.state.next_timer()), ([2, 0, 0, 0, 0], None));
}

#[test]
fn a_drain_releases_nominations_outlasts_a_reboot_and_ignores_reports_of_other_drains() {
    let mut log = Log::new();
    let node = log.join("n1", "cpu=2");
    let victim = log.submit("cpu = 2");
    let claimant = log.submit("");
    log.start(victim, node, 1).unwrap();
    log.decide_one(Decision::Preempt(vec![preemption(claimant, node, &[(victim, 0)])])).unwrap();
    log.change_node("n1", DRAIN).unwrap();
    let drain = log.state.index();
    assert!(
        log.state.nodes().nominations_of(claimant).next().is_none() && log.state.nodes().pools().is_empty()
    );
    log.apply(Command::Drained { node, drain, unsaved: None }).unwrap();

    log.lose(node);
    log.apply(rebooted()).unwrap();
    log.apply(Command::Drained { node, drain: drain - 1, unsaved: None }).unwrap();
    assert_eq!(shown(&log, node), NodeState::Draining);
    log.apply(Command::Drained { node, drain, unsaved: None }).unwrap();
    assert_eq!(shown(&log, node), NodeState::Drained);
}

#[test]
fn a_removed_node_leaves_its_name_and_its_logs_for_as_long_as_the_job_is_kept() {
    let mut log = Log::new();
    let node = log.join("n1", "cpu=2");
    let job = log.submit("");
    let user = add_user(&mut log, "ana");
    log.start(job, node, 1).unwrap();
    assert_eq!(
        log.change_node("n1", NodeChange::Remove),
        Err(Rejection::NodeInUse { node: "n1".into(), tasks: 1 })
    );
    log.exit(node, (job, 0, 1), End::Exited(0));
    assert_eq!(
        log.request(user, Change::Node { reason: None, name: "n1".into(), change: DRAIN }),
        Err(Rejection::NotAdmin)
    );
    assert_eq!(log.request(user, upload_logs(1, job, node)), Err(Rejection::WrongRole));
    for byte in [1, 2] {
        log.request(ADMIN, upload_logs(byte, job, node)).unwrap();
    }
    log.change_node("n1", NodeChange::Remove).unwrap();
    assert!(log.state.nodes().pools().is_empty());
    assert_ne!(log.join("n1", "cpu=2"), node);

    let (_, task) = log.state.jobs().get(job).unwrap().tasks(log.state.nodes(), (0, 0), None).next().unwrap();
    assert_eq!(task.node.as_deref(), Some("n1"));
    let references = |log: &Log| [1, 2].map(|byte| log.state.blobs().references(blob(byte)).outputs);
    assert_eq!(references(&log), [0, 1]);
    log.decide(Decision::PurgeJobs(vec![job])).unwrap();
    assert_eq!(references(&log), [0, 0]);
}

#[test]
fn a_task_starts_only_on_an_agent_that_knows_its_fields() {
    let mut log = Log::at_version(2);
    let old = log.join("n1", "cpu=2");
    let Change::Submit(mut spec) = submission("") else { unreachable!() };
    let filter = &mut Arc::make_mut(&mut spec).groups[0].filter;
    assert_eq!(filter.min_agent_version, AgentVersion(1));
    filter.min_agent_version = AgentVersion(2);
    log.request(ADMIN, Change::Submit(spec)).unwrap();
    assert_eq!(log.start(JobId(1), old, 1), Err(Stale::SelectorMismatch));

    log.apply(Command::Join(NodeSpec { agent_version: AgentVersion(2), ..node("n1", "cpu=2") })).unwrap();
    assert_eq!(log.start(JobId(1), old, 1), Ok(()));
}
