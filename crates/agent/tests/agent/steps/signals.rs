//! Signals on request, and the early signal.

use std::time::Duration;

use allot_api::proto::step_request::Operation;
use allot_api::proto::{self, SignalTarget};
use allot_model::End;

use super::{Step, shell};
use crate::node::Node;
use crate::server::Task;
use crate::{FOREVER, until};

const USR1: u32 = 10;
const USR2: u32 = 12;
const REAL_TIME: u32 = 40;

/// A script that appends each signal's number to the file of this name, and exits on SIGTERM.
fn recorder(name: &str) -> String {
    format!(
        r#"for it in {USR1} {USR2} {REAL_TIME}; do trap "echo $it >> {name}" $it; done
        trap 'echo TERM >> {name}; exit' TERM; echo ready > {name}; while :; do sleep 0.01; done"#
    )
}

async fn has_recorded(node: &Node, name: &str, expected: &str) {
    let read = || std::fs::read_to_string(node.path(name)).unwrap_or_default().replace('\n', " ");
    until(expected, || read().len() > expected.len()).await;
    assert_eq!(read().trim(), expected);
}

fn warned(mut task: Task, before: Duration) -> Task {
    let before_ms = allot_api::millis(before);
    task.launch.signal = Some(proto::EarlySignal { number: USR1, before_ms, to: SignalTarget::Task.into() });
    task
}

#[tokio::test]
async fn a_signal_reaches_only_its_target_and_only_once() {
    let mut node = Node::new().await;
    std::fs::write(node.path("daemon.sh"), recorder("daemon")).unwrap();
    let task = node.script(1, &format!("(setsid sh daemon.sh &)\n{}", recorder("task")));
    let mut peer = node.connect(1, &[&task]).await;
    let step = Step::start(&mut peer, &task, shell(&recorder("step"))).await;
    for name in ["task", "step", "daemon"] {
        node.lines(name).await;
    }
    let to = |target: SignalTarget, signal| {
        Operation::SignalTask(proto::TaskSignal { signal, target: target.into() })
    };
    let request = Step::new(&task);
    let own = Operation::Signal(proto::StepSignal { signal: USR1, sequence: 1 });
    for _ in 0..2 {
        request.done(&mut peer, to(SignalTarget::Task, USR1)).await;
        has_recorded(&node, "task", "ready 10").await;
        step.done(&mut peer, own.clone()).await;
        has_recorded(&node, "step", "ready 10").await;
    }
    Step::new(&task).done(&mut peer, to(SignalTarget::Steps, USR2)).await;
    has_recorded(&node, "step", "ready 10 12").await;
    Step::new(&task).done(&mut peer, to(SignalTarget::All, REAL_TIME)).await;
    has_recorded(&node, "task", "ready 10 40").await;
    has_recorded(&node, "step", "ready 10 12 40").await;
    has_recorded(&node, "daemon", "ready 40").await;
}

#[tokio::test]
async fn the_early_signal_comes_once_before_each_time_limit() {
    let mut node = Node::new().await;
    let mut task = warned(node.script(1, &recorder("log")), FOREVER);
    task.time_limit = Some(2 * FOREVER);
    let mut peer = node.connect(1, &[&task]).await;
    node.lines("log").await;
    let soon_over = FOREVER + Duration::from_millis(1);
    for (limits, expected) in [([soon_over; 2], "ready 10"), ([2 * FOREVER, soon_over], "ready 10 10")] {
        for limit in limits {
            task.time_limit = Some(limit);
            peer.change(&[&task], &[]).await;
            peer.catch_up().await;
        }
        has_recorded(&node, "log", expected).await;
    }
    assert_eq!(peer.run(&task.stopped(End::Cancelled, FOREVER)).await, End::Cancelled);
    has_recorded(&node, "log", "ready 10 10 TERM").await;
}

#[tokio::test]
async fn a_limit_that_is_shorter_than_the_warning_does_not_kill_the_task_at_its_start() {
    let (node, mut peer) = Node::connected().await;
    let task = Task { time_limit: Some(FOREVER), ..warned(node.script(1, "sleep 0.1"), 2 * FOREVER) };
    assert_eq!(peer.run(&task).await, End::Exited(0));
}

#[tokio::test]
async fn at_a_preemption_the_early_signal_comes_first_and_sigterm_waits() {
    let mut node = Node::new().await;
    let slow = warned(node.script(1, &recorder("slow")), FOREVER);
    let quick = warned(node.script(2, "trap exit USR1; echo > quick; sleep 600 & wait"), FOREVER);
    let mut peer = node.connect(1, &[&slow, &quick]).await;
    node.lines("slow").await;
    node.lines("quick").await;
    assert_eq!(peer.run(&quick.stopped(End::Drained, FOREVER)).await, End::Drained);

    let preempted = slow.stopped(End::Preempted, FOREVER);
    peer.change(&[&preempted], &[]).await;
    has_recorded(&node, "slow", "ready 10").await;
    // The next agent repeats the stop.
    node.stop_agent().await;
    let mut peer = node.connect(9, &[&preempted]).await;
    peer.catch_up().await;
    has_recorded(&node, "slow", "ready 10").await;
    assert_eq!(peer.run(&slow.stopped(End::Preempted, Duration::from_secs(3))).await, End::Preempted);
    has_recorded(&node, "slow", "ready 10 TERM").await;
}
