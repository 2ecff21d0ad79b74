//! An attempt ends only when all of its processes have.

use std::time::Duration;

use allot_model::End;
use rustix::process::Signal;

use crate::FOREVER;
use crate::node::Node;
use crate::server::{Task, task};

/// Leaves the session and the environment, loses its parent, and writes its pid to `daemon`.
pub const DAEMON: &str =
    "(setsid env -i /bin/sh -c 'echo $$ > daemon; exec /bin/sleep 600' >/dev/null 2>&1 &)";

#[tokio::test]
async fn the_time_limit_ends_even_a_task_that_ignores_sigterm() {
    let (node, mut peer) = Node::connected().await;
    let time_limit = Some(Duration::from_millis(100));
    assert_eq!(peer.run(&Task { time_limit, ..task(1, &["sleep", "600"]) }).await, End::TimedOut);
    let deaf =
        Task { time_limit, grace: Duration::from_millis(50), ..node.script(2, "trap '' TERM; sleep 600") };
    assert_eq!(peer.run(&deaf).await, End::TimedOut);
}

#[tokio::test]
async fn a_tree_that_ignores_sigterm_has_its_grace_until_a_later_stop_shortens_it() {
    let (node, mut peer) = Node::connected().await;
    let script = "(trap '' TERM; exec setsid sh -c 'echo $$ > child; exec sleep 600') &
        trap 'echo asked >> log' TERM; echo $$ > main; while :; do sleep 0.01; done";
    let stubborn = node.script(1, script);
    peer.change(&[&stubborn], &[]).await;
    let main = node.process("main").await;
    let child = node.process("child").await;

    peer.change(&[&stubborn.stopped(End::Preempted, FOREVER)], &[]).await;
    node.lines("log").await;
    peer.catch_up().await;
    assert!(main.is_running() && child.is_running() && !peer.exits.contains_key(&stubborn.id));

    assert_eq!(peer.run(&stubborn.stopped(End::Cancelled, Duration::ZERO)).await, End::Cancelled);
    assert!(!main.is_running() && !child.is_running());
    assert_eq!(node.lines("log").await, "asked\n");
}

#[tokio::test]
async fn sigterm_reaches_descendants_that_left_and_spares_the_neighbours() {
    let (node, mut peer) = Node::connected().await;
    let neighbour = node.script(1, &format!("{}; sleep 600", DAEMON.replace("daemon", "neighbour")));
    let script = format!(
        "{DAEMON}
        setsid sh -c 'echo $$ > session; exec sleep 600' &
        timeout 600 sh -c 'echo $$ > group; exec sleep 600' &
        sh -c 'echo $$ > suspended; exec sleep 600' &
        wait"
    );
    let family = node.script(2, &script);
    peer.change(&[&neighbour, &family], &[]).await;
    let mut members = Vec::new();
    for name in ["daemon", "session", "group", "suspended"] {
        members.push(node.process(name).await);
    }
    members[3].signal(Signal::STOP);
    let bystander = node.process("neighbour").await;

    assert_eq!(peer.run(&family.stopped(End::Cancelled, FOREVER)).await, End::Cancelled);
    assert!(members.iter().all(|member| !member.is_running()));
    assert!(bystander.is_running());
}

#[tokio::test]
async fn what_a_task_leaves_behind_is_stopped_before_its_own_exit_is_reported() {
    let (node, mut peer) = Node::connected().await;
    let script = format!(
        "{DAEMON}
        (trap 'echo > asked; await release; echo farewell; exit' TERM; echo > ready; await never) 2>/dev/null &
        await daemon; await ready; exit 3"
    );
    let careless = node.script(1, &script);
    peer.change(&[&task(2, &["sleep", "600"]), &careless], &[]).await;
    node.lines("asked").await;
    peer.change(&[&careless.stopped(End::Cancelled, FOREVER)], &[]).await;
    peer.catch_up().await;
    assert!(!peer.exits.contains_key(&careless.id));

    node.write("release");
    assert_eq!(peer.end_of(&careless).await, End::Exited(3));
    assert!(!node.process("daemon").await.is_running());
    assert_eq!(peer.text(&careless).await[0], "farewell\n");
}

#[tokio::test]
async fn the_last_lines_pass_through_a_filter_that_outlives_the_main_process() {
    let (_node, mut peer) = Node::connected().await;
    let script = r#"exec > >(while read l; do echo "$(date +logged) $l"; done) 2> >(sort >&2)
        echo b >&2; echo a >&2; seq 20; echo fatal; exit 1"#;
    let filtered = task(1, &["bash", "-c", script]);
    assert_eq!(peer.run(&filtered).await, End::Exited(1));
    let [stdout, stderr] = peer.text(&filtered).await;
    assert!(stdout.ends_with("logged 20\nlogged fatal\n"), "{stdout}");
    assert_eq!(stderr, "a\nb\n");
}

#[tokio::test]
#[ignore = "takes 7 s"]
async fn a_slow_filter_is_waited_for_and_a_daemon_that_never_stops_printing_is_not() {
    let (node, mut peer) = Node::connected().await;
    let chatty = node.script(1, "while sleep 0.01; do echo more; done &");
    let slow = task(2, &["bash", "-c", "exec > >(while read l; do sleep 1.5; echo $l; done); seq 4"]);
    let silent = task(3, &["bash", "-c", "exec > >(read l; sleep 5; echo $l); echo last"]);
    let held_open = task(4, &["bash", "-c", "exec > >(cat); sleep 600 & echo last"]);
    peer.change(&[&chatty, &slow, &silent, &held_open], &[]).await;
    for filtered in [&silent, &held_open] {
        assert_eq!(peer.end_of(filtered).await, End::Exited(0));
        assert_eq!(peer.text(filtered).await, ["last\n", ""]);
    }
    assert_eq!(peer.end_of(&chatty).await, End::Exited(0));
    assert!(peer.text(&chatty).await[1].contains("still printing"));
    assert_eq!(peer.end_of(&slow).await, End::Exited(0));
    assert_eq!(peer.text(&slow).await, ["1\n2\n3\n4\n", ""]);
}

#[tokio::test]
async fn an_unidentified_orphan_is_killed_with_the_last_task() {
    let (node, mut peer) = Node::connected().await;
    let script = format!("prlimit --pid $$ --locks=1000:; {DAEMON}; await daemon");
    let hider = node.script(1, &script);
    assert_eq!(peer.run(&hider).await, End::Exited(0));
    assert_eq!(peer.text(&hider).await, ["", ""]);
    assert!(!node.process("daemon").await.is_running());
}

#[tokio::test]
async fn an_attempt_that_arrives_stopped_never_starts() {
    let (node, mut peer) = Node::connected().await;
    let unborn = node.script(1, "echo > ran").stopped(End::Preempted, FOREVER);
    assert_eq!(peer.run(&unborn).await, End::Preempted);
    assert_eq!(peer.text(&unborn).await, ["", ""]);
    assert!(!node.path("ran").exists());
}

#[tokio::test]
async fn what_a_task_starts_to_tidy_up_is_left_to_finish() {
    let (node, mut peer) = Node::connected().await;
    // The middle process orphans its child while the helper is at work.
    let script = "exec 2>/dev/null
        (trap 'await helping; exit' TERM; (trap '' TERM; echo > ready; await release) & await never) &
        trap '(echo > helping; await release; echo saved); exit' TERM
        await ready; echo $! > middle; await never";
    let tidy = node.script(1, script);
    peer.change(&[&tidy], &[]).await;
    let middle = node.process("middle").await;
    peer.change(&[&tidy.stopped(End::Preempted, FOREVER)], &[]).await;
    middle.gone().await;
    peer.catch_up().await;

    node.write("release");
    assert_eq!(peer.end_of(&tidy).await, End::Preempted);
    assert_eq!(peer.text(&tidy).await[0], "saved\n");
}
