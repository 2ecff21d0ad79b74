//! Attempts that run only while a leader answers.

use std::time::Duration;

use allot_model::End;
use rustix::process::Signal;

use crate::node::{Node, Process};
use crate::server::{Peer, Task, full};
use crate::{FOREVER, soon, until};

const SHORT: Duration = Duration::from_secs(1);
const STUBBORN: &str = "trap '' TERM; sleep 3600 & echo $! > child; wait";

fn leased(task: Task, lease: Duration) -> Task {
    Task { lease: Some(lease), grace: Duration::ZERO, ..task }
}

pub async fn renew(peer: &mut Peer) -> u64 {
    let sent_at = peer.heartbeat().await.sent_at;
    peer.grant_lease(sent_at).await;
    sent_at
}

/// Starts a task that ignores SIGTERM, and returns its child.
async fn start_stubborn(node: &Node, peer: &mut Peer, lease: Duration) -> (Task, Process) {
    start(node, peer, leased(node.script(1, STUBBORN), lease)).await
}

/// Starts a task that writes a pid to `child`. On a machine that stalls for a whole lease, it tries again.
async fn start(node: &Node, peer: &mut Peer, mut task: Task) -> (Task, Process) {
    let has_started = || node.path("child").metadata().is_ok_and(|file| file.len() > 0);
    let starting = async {
        peer.change(&[&task], &[]).await;
        while !has_started() {
            renew(peer).await;
            if peer.exits.contains_key(&task.id) && !has_started() {
                task.id.number += 1;
                peer.change(&[&task], &[]).await;
            }
        }
        task
    };
    (soon("the task to start", starting).await, node.process("child").await)
}

#[tokio::test]
async fn an_attempt_starts_only_under_a_lease_which_is_timed_from_the_sending() {
    let (node, mut peer) = Node::connected().await;
    let task = leased(node.script(1, "true"), SHORT);
    peer.change(&[&task], &[]).await;
    let early = peer.heartbeat().await.sent_at;
    while peer.heartbeat().await.sent_at <= early + allot_api::millis(SHORT) {}
    peer.grant_lease(early).await;
    peer.catch_up().await;
    assert!(peer.read(task.id, 0).await.missing, "it has started");

    while !peer.exits.contains_key(&task.id) {
        renew(&mut peer).await;
    }
}

#[tokio::test]
async fn the_keeper_alone_ends_a_lease_and_spares_other_tasks() {
    let (mut node, mut peer) = Node::connected().await;
    let ordinary = node.script(2, "echo $$ > ordinary; exec sleep 3600");
    peer.change(&[&ordinary], &[]).await;
    let other = node.process("ordinary").await;
    let (task, child) = start_stubborn(&node, &mut peer, SHORT).await;
    node.stop_agent().await;
    child.gone().await;

    let mut peer = node.connect(100, &[&task, &ordinary]).await;
    assert_eq!(peer.end_of(&task).await, End::LeaseExpired);
    assert!(other.is_running());
}

#[tokio::test]
async fn renewals_carry_a_task_past_its_first_lease_and_past_a_restart_of_the_agent() {
    let lease = 4 * SHORT;
    let (mut node, mut peer) = Node::connected().await;
    let (task, child) = start_stubborn(&node, &mut peer, lease).await;
    let last = renew(&mut peer).await;
    node.stop_agent().await;

    let mut peer = node.connect(100, &[&task]).await;
    while renew(&mut peer).await < last + allot_api::millis(lease + SHORT / 4) {}
    assert!(child.is_running() && peer.exits.is_empty());
}

#[tokio::test]
async fn a_keeper_that_is_killed_or_frozen_takes_its_leased_tasks_with_it() {
    let without_an_agent = async |signal, lease, pauses| {
        let (mut node, mut peer) = Node::connected().await;
        let keeper = node.keeper(&mut peer).await;
        let task = Task { pauses, ..leased(node.script(1, STUBBORN), lease) };
        let (_, child) = start(&node, &mut peer, task).await;
        node.stop_agent().await;
        keeper.signal(signal);
        until("the task to be dead or paused", || !child.is_running() || child.is_stopped()).await;
        // If the lease ran out before the signal, the keeper is still frozen.
        let _ = rustix::process::Pid::from_raw(keeper.0)
            .map(|pid| rustix::process::kill_process(pid, Signal::CONT));
    };
    tokio::join!(
        without_an_agent(Signal::KILL, FOREVER, false),
        without_an_agent(Signal::STOP, SHORT, false),
        without_an_agent(Signal::STOP, SHORT, true),
    );
}

/// A task whose lease has ended. It and its daemon write to `ran` if they ever handle a signal.
struct Paused {
    node: Node,
    peer: Peer,
    keeper: Process,
    task: Task,
    processes: [Process; 2],
}

impl Paused {
    async fn new(time_limit: Option<Duration>) -> Self {
        let mut node = Node::new().await;
        // A process that a cgroup has frozen looks like one that sleeps.
        node.config.cgroups = false;
        let mut peer = node.connect(1, &[]).await;
        let keeper = node.keeper(&mut peer).await;
        let script = r#"trap 'echo main >> ran; exit' TERM HUP
            (setsid sh -c 'trap "echo daemon >> ran; exit" TERM HUP; echo $$ > daemon; sleep 600 & wait' >&- 2>&- &)
            await daemon; mkfifo release; echo $$ > child; read line < release; exit 0"#;
        let task = Task { lease: Some(SHORT / 2), pauses: true, time_limit, ..node.script(1, script) };
        let (task, main) = start(&node, &mut peer, task).await;
        // A renewal that is still on its way could end this pause.
        peer.catch_up().await;
        let processes = [main, node.process("daemon").await];
        until("the pause", || processes.iter().all(|process| process.is_stopped())).await;
        Self { node, peer, keeper, task, processes }
    }

    async fn renew_until_the_end(&mut self) -> End {
        soon("the end", async {
            while !self.peer.exits.contains_key(&self.task.id) {
                renew(&mut self.peer).await;
            }
        })
        .await;
        self.peer.exits[&self.task.id]
    }

    async fn assert_killed_as_it_was(&self) {
        for process in self.processes {
            process.gone().await;
        }
        assert!(!self.node.path("ran").exists());
    }
}

#[tokio::test]
async fn a_paused_task_resumes_on_a_renewal_and_its_time_limit_stands_still() {
    let limit = 3 * SHORT;
    let mut paused = Paused::new(Some(limit)).await;
    let stale = paused.peer.heartbeat().await.sent_at;
    while paused.peer.heartbeat().await.sent_at < stale + allot_api::millis(limit) {}
    paused.peer.grant_lease(stale).await;
    paused.peer.catch_up().await;
    assert!(paused.processes.iter().all(|process| process.is_stopped()));

    let release = paused.node.path("release");
    std::thread::spawn(move || std::fs::write(release, "go\n"));
    assert_eq!(paused.renew_until_the_end().await, End::Exited(0));
}

#[tokio::test]
async fn a_paused_task_handles_sigterm_only_under_a_new_lease() {
    let cancelled = async {
        let mut paused = Paused::new(None).await;
        paused.peer.change(&[&paused.task.stopped(End::Cancelled, FOREVER)], &[]).await;
        paused.peer.catch_up().await;
        assert!(paused.processes.iter().all(|process| process.is_stopped()));
        assert_eq!(paused.renew_until_the_end().await, End::Cancelled);
        assert!(paused.node.lines("ran").await.contains("main"));
    };
    let cancelled_on_a_lost_node = async {
        let mut paused = Paused::new(None).await;
        assert_eq!(paused.peer.run(&paused.task.stopped(End::Cancelled, SHORT / 10)).await, End::Cancelled);
        paused.assert_killed_as_it_was().await;
    };
    let lost = async {
        let mut paused = Paused::new(None).await;
        paused.peer.change(&[&paused.task.stopped(End::NodeLost, FOREVER)], &[]).await;
        assert_eq!(paused.renew_until_the_end().await, End::NodeLost);
        paused.assert_killed_as_it_was().await;
    };
    let superseded_after_a_renewal = async {
        let mut paused = Paused::new(None).await;
        paused.node.stop_agent().await;
        paused.node.start();
        let mut peer = paused.node.server.next_connection().await;
        peer.welcome("c1", Duration::from_millis(20)).await;
        renew(&mut peer).await;
        renew(&mut peer).await;
        peer.send_state(full(100, &[])).await;
        renew(&mut peer).await;
        paused.assert_killed_as_it_was().await;
    };
    let without_a_keeper = async {
        let mut paused = Paused::new(None).await;
        paused.node.stop_agent().await;
        paused.keeper.signal(Signal::KILL);
        paused.processes[0].gone().await;
        paused.node.stop_tasks(FOREVER).await;
        paused.assert_killed_as_it_was().await;
    };
    tokio::join!(cancelled, cancelled_on_a_lost_node, lost, superseded_after_a_renewal, without_a_keeper);
}
