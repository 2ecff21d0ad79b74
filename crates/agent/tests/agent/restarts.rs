//! The agent, the keeper, or both die.

use std::fs;
use std::time::Duration;

use allot_model::End;
use rustix::process::Signal;

use crate::FOREVER;
use crate::node::Node;
use crate::server::task;
use crate::stopping::DAEMON;

#[tokio::test]
async fn an_exit_outlives_agents_and_nothing_runs_twice() {
    let mut node = Node::new().await;
    let once = node.script(1, "echo ran >> log; echo $$ > main; await release; echo late; exit 5");
    let first = node.connect(1, &[&once]).await;
    let main = node.process("main").await;
    node.stop_agent().await;
    node.write("release");
    main.gone().await;

    for _ in 0..2 {
        let mut peer = node.connect(1, &[&once]).await;
        assert_eq!(peer.hello.directory_id, first.hello.directory_id);
        assert_eq!(peer.end_of(&once).await, End::Exited(5));
        assert_eq!(peer.text(&once).await[0], "late\n");
        node.stop_agent().await;
    }
    assert_eq!(node.lines("log").await, "ran\n");
}

#[tokio::test]
async fn the_next_agent_can_stop_a_task_and_its_child() {
    let mut node = Node::new().await;
    let script = node.script(1, "trap '' TERM; sleep 600 & echo $! > child; wait");
    let _first = node.connect(1, &[&script]).await;
    let child = node.process("child").await;
    node.stop_agent().await;

    let mut peer = node.connect(1, &[&script]).await;
    peer.catch_up().await;
    assert!(child.is_running());
    assert_eq!(peer.run(&script.stopped(End::Cancelled, Duration::from_millis(50))).await, End::Cancelled);
    assert!(!child.is_running());
}

#[tokio::test]
async fn a_dead_keepers_tasks_are_killed_and_lost_and_its_exits_kept() {
    let (node, mut peer) = Node::connected().await;
    let keeper = node.keeper(&mut peer).await;
    let finished = node.script(1, "echo finished >> log; exit 4");
    peer.run(&finished).await;
    let live =
        node.script(2, &format!("echo live >> log; trap '' TERM; {DAEMON}; echo $$ > main; sleep 600"));
    peer.change(&[&live], &[]).await;
    let main = node.process("main").await;
    let daemon = node.process("daemon").await;

    keeper.signal(Signal::KILL);
    assert_eq!(peer.end_of(&live).await, End::NodeLost);
    assert!(!main.is_running() && !daemon.is_running());
    peer.exits.clear();
    assert_eq!(peer.end_of(&finished).await, End::Exited(4));
    peer.catch_up().await;
    assert_eq!(node.lines("log").await, "finished\nlive\n");
}

#[tokio::test]
async fn nothing_starts_twice_however_often_the_keeper_is_killed() {
    let (node, mut peer) = Node::connected().await;
    // Every tenth task kills its keeper, which is then in the middle of starting the others. The check of the
    // working directory makes sure that the parent is still this node's keeper.
    let dir = node.config.dir.display();
    let script = format!(
        "echo $ALLOT_JOB_ID >> ran
        case $ALLOT_JOB_ID in *0) [ /proc/$PPID/cwd -ef '{dir}' ] && kill -KILL $PPID;; esac"
    );
    let tasks: Vec<_> = (1..=60).map(|job| node.script(job, &script)).collect();
    peer.change(&tasks.iter().collect::<Vec<_>>(), &[]).await;
    peer.until("every end", |peer| peer.exits.len() == tasks.len()).await;

    let ran = node.lines("ran").await;
    for (id, end) in &peer.exits {
        let runs = ran.lines().filter(|job| *job == id.task.job.to_string()).count();
        assert!(runs == 1 || (runs == 0 && *end == End::NodeLost), "{id} ran {runs} times and {end}");
    }
    assert!(peer.exits.values().any(|end| *end == End::NodeLost));
}

#[tokio::test]
async fn nothing_starts_twice_even_without_the_journal() {
    let mut node = Node::new().await;
    let once = node.script(1, "echo ran >> log");
    node.connect(1, &[&once]).await.end_of(&once).await;
    node.stop_agent().await;
    node.stop_tasks(FOREVER).await;
    fs::write(node.config.dir.join("keeper/journal"), "").unwrap();

    assert_eq!(node.connect(1, &[&once]).await.end_of(&once).await, End::NodeLost);
    assert_eq!(node.lines("log").await, "ran\n");
}

#[tokio::test]
async fn stop_tasks_sends_sigterm_first_and_leaves_nothing_with_or_without_a_keeper() {
    for kill_keeper in [false, true] {
        let (mut node, mut peer) = Node::connected().await;
        let keeper = node.keeper(&mut peer).await;
        let script =
            format!("exec 2>/dev/null; trap 'echo > asked; exit' TERM; {DAEMON}; echo > ready; await never");
        let polite = node.script(1, &script);
        peer.change(&[&polite], &[]).await;
        node.lines("ready").await;
        let daemon = node.process("daemon").await;
        node.stop_agent().await;
        if kill_keeper {
            keeper.signal(Signal::KILL);
            keeper.gone().await;
        }

        node.stop_tasks(FOREVER).await;
        assert!(!keeper.is_running() && !daemon.is_running() && node.path("asked").exists());
        assert_eq!(node.connect(9, &[&polite]).await.end_of(&polite).await, End::NodeLost);
    }
}

#[tokio::test]
async fn stop_tasks_makes_nothing_in_a_directory_that_was_never_used() {
    let node = Node::new().await;
    allot_agent::stop_tasks(&node.config.dir, FOREVER).unwrap();
    allot_agent::stop_tasks(node.shared(), FOREVER).unwrap();
    assert_eq!(fs::read_dir(node.shared()).unwrap().count(), 0);
}

#[tokio::test]
async fn a_keeper_with_nothing_to_do_exits_and_hands_on_its_exits() {
    let (mut node, mut peer) = Node::connected().await;
    let keeper = node.keeper(&mut peer).await;
    let failing = task(1, &["false"]);
    peer.run(&failing).await;
    node.stop_agent().await;
    keeper.gone().await;
    assert_eq!(node.connect(9, &[&failing]).await.end_of(&failing).await, End::Exited(1));
}

#[tokio::test]
async fn a_terminated_keeper_loses_its_tasks_and_is_replaced() {
    let (node, mut peer) = Node::connected().await;
    let keeper = node.keeper(&mut peer).await;
    let sleeper = task(1, &["sleep", "600"]);
    peer.change(&[&sleeper], &[]).await;
    peer.catch_up().await;
    keeper.signal(Signal::TERM);
    assert_eq!(peer.end_of(&sleeper).await, End::NodeLost);
    peer.catch_up().await;
}

#[tokio::test]
async fn deleting_the_directory_ends_its_keeper_and_spares_the_next_node_there() {
    let (mut node, mut peer) = Node::connected().await;
    let keeper = node.keeper(&mut peer).await;
    peer.change(&[&node.script(1, "echo $$ > main; sleep 600")], &[]).await;
    let main = node.process("main").await;
    node.stop_agent().await;
    fs::remove_dir_all(&node.config.dir).unwrap();

    let mut peer = node.connect(1, &[&task(1, &["sleep", "600"])]).await;
    peer.catch_up().await;
    keeper.gone().await;
    assert!(!main.is_running());
    assert!(node.config.dir.join("tasks/1.0.0.1/work").exists());
}
