//! The protocol between the agent and its servers.

use std::time::Duration;

use allot_agent::Config;
use allot_api::proto::View;
use allot_model::{AttemptId, End, Resource};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tonic::Status;

use crate::FOREVER;
use crate::node::{Node, TOKEN};
use crate::server::{Task, full, task};

#[tokio::test]
async fn the_hello_describes_the_node_and_the_first_welcome_binds_it() {
    let mut node = Node::new().await;
    node.config.resources = [(Resource::Cpu, 64_000), (Resource::Named("licence".into()), 2)].into();
    node.config.labels = [("role".into(), "worker".into())].into();
    let mut peer = node.connect(1, &[]).await;
    peer.heartbeat().await;
    assert_eq!(peer.authorization, format!("Bearer {TOKEN}"));
    let hello = &peer.hello;
    assert_eq!((&*hello.name, &*hello.pool, &*hello.cluster), ("n1", "default", ""));
    assert_eq!(hello.labels, node.config.labels);
    let capacity = &hello.capacity.as_ref().unwrap().amounts;
    assert!(capacity["cpu"] == 64_000 && capacity["licence"] == 2 && capacity["memory"] > 0);

    node.stop_agent().await;
    node.start();
    let other_cluster = node.server.next_connection().await;
    assert_eq!(other_cluster.hello.cluster, "c1");
    other_cluster.welcome("c2", FOREVER).await;
    assert!(node.fault().await.contains("belongs to cluster c1"));
}

#[tokio::test]
async fn temporary_refusals_are_retried_and_permanent_ones_end_the_agent() {
    let mut node = Node::new().await;
    node.start();
    node.server.next_connection().await.refuse(Status::unavailable("no leader")).await;
    node.server.next_connection().await.refuse(Status::resource_exhausted("n1 is not lost yet")).await;
    node.server.next_connection().await.refuse(Status::unauthenticated("unknown token")).await;
    let fault = node.fault().await;
    assert!(fault.contains("unknown token") && !fault.contains(TOKEN), "{fault}");
}

#[tokio::test]
async fn a_bad_setup_is_named() {
    let (node, _peer) = Node::connected().await;
    let fault = async |change: &dyn Fn(&mut Config)| {
        let mut config = node.config.clone();
        change(&mut config);
        assert!(!format!("{config:?}").contains("secret"));
        format!("{:#}", allot_agent::run(config, std::future::pending()).await.unwrap_err())
    };
    assert!(fault(&|_| {}).await.contains("locked by another agent"));
    assert!(fault(&|config| config.servers = vec!["127.0.0.1:1".into()]).await.contains("not a URL"));
    assert!(!fault(&|config| config.token = "secret\nword".into()).await.contains("secret"));
    let broken_keeper = |config: &mut Config| {
        config.dir = node.path("other");
        config.keeper_command = ["sh", "-c", "echo no luck >&2; exit 1"].map(Into::into).into();
    };
    assert!(fault(&broken_keeper).await.contains("no luck"));
}

#[tokio::test]
async fn a_server_that_never_answers_is_skipped() {
    let mut node = Node::new().await;
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    node.config.servers.push(format!("http://{}", silent.local_addr().unwrap()));
    // Whichever server the agent tried first, it tries the silent one after this.
    drop(node.connect(1, &[]).await);
    node.server.accept(full(1, &[])).await.catch_up().await;
}

#[tokio::test]
async fn a_server_that_freezes_is_left() {
    let mut node = Node::new().await;
    let front = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let back = node.server.url.trim_start_matches("http://").to_owned();
    node.config.servers = vec![format!("http://{}", front.local_addr().unwrap())];
    let (freeze, frozen) = oneshot::channel::<()>();
    tokio::spawn(async move {
        let pair = async || (front.accept().await.unwrap().0, TcpStream::connect(&back).await.unwrap());
        let mut first = pair().await;
        tokio::select! {
            _ = tokio::io::copy_bidirectional(&mut first.0, &mut first.1) => {}
            _ = frozen => {}
        }
        let mut second = pair().await;
        let _ = tokio::io::copy_bidirectional(&mut second.0, &mut second.1).await;
    });

    let mut peer = node.connect(1, &[]).await;
    peer.catch_up().await;
    drop(freeze);
    node.server.accept(full(9, &[])).await.catch_up().await;
}

#[tokio::test]
async fn exits_and_settling_wait_for_no_heartbeat() {
    let mut node = Node::new().await;
    node.start();
    let mut peer = node.server.next_connection().await;
    peer.welcome("c1", FOREVER).await;
    assert_eq!(peer.heartbeat().await.settled, 0);
    peer.send_state(full(1, &[&task(1, &["sleep", "600"])])).await;
    peer.catch_up().await;
    peer.send_state(View { lost: true, ..full(9, &[]) }).await;
    peer.until("the node to settle", |peer| peer.settled == 9).await;
}

#[tokio::test]
async fn an_exit_is_repeated_until_the_desired_state_drops_it() {
    let (_node, mut peer) = Node::connected().await;
    let done = task(1, &["true"]);
    peer.run(&done).await;
    peer.exits.clear();
    peer.end_of(&done).await;

    let shown = peer.change(&[], &[done.id]).await;
    peer.until("the view to be taken in", |peer| peer.settled == shown).await;
    assert_eq!(peer.heartbeat().await.exits, []);
}

#[tokio::test]
async fn an_older_revision_neither_starts_nor_stops_anything_even_after_a_restart() {
    let mut node = Node::new().await;
    let sleeper = node.script(1, "echo $$ > main; sleep 600");
    let unwanted = node.script(2, "echo > ran");
    let mut peer = node.connect(10, &[&sleeper]).await;
    let main = node.process("main").await;
    peer.send_state(full(9, &[&unwanted])).await;
    let _older_epoch = node.server.accept(View { epoch: 0, ..full(99, &[&unwanted]) }).await;
    let _unanswered = node.server.next_connection().await;

    node.stop_agent().await;
    let _lagging = node.connect(9, &[&unwanted]).await;
    node.server.accept(full(10, &[&sleeper])).await.catch_up().await;
    assert!(main.is_running() && !node.path("ran").exists());

    let _restored = node.server.accept(View { epoch: 2, ..full(1, &[]) }).await;
    main.gone().await;
}

#[tokio::test]
async fn a_delta_with_the_wrong_base_or_no_group_ends_the_stream() {
    let (mut node, mut peer) = Node::connected().await;
    let unwanted = node.script(1, "echo > ran");
    peer.send_state(View { base: Some(2), ..full(3, &[&unwanted]) }).await;
    let _malformed = node.server.accept(View { groups: Vec::new(), ..full(3, &[&unwanted]) }).await;
    node.server.accept(full(3, &[])).await.catch_up().await;
    assert!(!node.path("ran").exists());
}

#[tokio::test]
async fn a_superseded_attempt_is_gone_before_the_node_settles_or_the_task_starts_again() {
    let mut node = Node::new().await;
    let script = "echo start $ALLOT_ATTEMPT >> log; [ $ALLOT_ATTEMPT = 1 ] || exit 0
        trap 'echo > asked; await release; echo end 1 >> log; exit' TERM; echo > ready; await never";
    let old = node.script(1, script);
    let new = Task { id: AttemptId { number: 2, ..old.id }, ..old.clone() };
    let partitioned = node.connect(1, &[&old]).await;
    node.lines("ready").await;
    drop(partitioned);

    let mut peer = node.server.accept(View { lost: true, ..full(10, &[]) }).await;
    node.lines("asked").await;
    peer.change(&[&new], &[]).await;
    peer.catch_up().await;
    assert_eq!((peer.settled, node.lines("log").await.as_str()), (0, "start 1\n"));

    node.write("release");
    assert_eq!(peer.end_of(&new).await, End::Exited(0));
    assert_eq!((peer.settled, node.lines("log").await.as_str()), (12, "start 1\nend 1\nstart 2\n"));
    assert!(!peer.exits.contains_key(&old.id));
}

#[tokio::test]
async fn a_superseded_attempt_has_its_groups_grace_from_an_agent_that_never_saw_the_group() {
    let mut node = Node::new().await;
    let ignores_sigterm = Task {
        grace: Duration::from_millis(50),
        ..node.script(1, "trap '' TERM; echo $$ > main; sleep 600")
    };
    let _first = node.connect(1, &[&ignores_sigterm]).await;
    let main = node.process("main").await;
    node.stop_agent().await;

    node.connect(5, &[]).await.until("the node to settle", |peer| peer.settled == 5).await;
    assert!(!main.is_running());
}

#[tokio::test]
async fn an_agent_whose_node_another_has_taken_stops_its_tasks_and_ends() {
    let mut node = Node::new().await;
    let partitioned = node.connect(1, &[&node.script(1, "echo $$ > main; exec sleep 600")]).await;
    let main = node.process("main").await;
    drop(partitioned);
    node.server.next_connection().await.refuse(Status::already_exists("n1 is taken")).await;
    assert!(node.fault().await.contains("n1 is taken") && !main.is_running());
}

#[tokio::test]
async fn an_agent_whose_node_was_removed_while_it_was_away_stops_its_tasks_and_ends() {
    let (mut node, mut peer) = Node::connected().await;
    peer.change(&[&node.script(1, "echo $$ > pid; exec sleep 3600")], &[]).await;
    let task = node.process("pid").await;
    assert_eq!(peer.hello.node, 0);
    peer.refuse(Status::unavailable("going away")).await;

    let peer = node.server.next_connection().await;
    assert_eq!(peer.hello.node, 7);
    peer.refuse(Status::not_found("removed")).await;
    task.gone().await;
    node.stop_agent().await;
}

#[tokio::test]
async fn an_attempt_from_before_a_restore_is_kept_but_never_started() {
    let (node, mut peer) = Node::connected().await;
    let running = task(1, &["sleep", "600"]);
    let forgotten = task(2, &["touch", node.path("ran").to_str().unwrap()]);
    peer.send_state(full(2, &[&running])).await;
    peer.catch_up().await;
    let mut restored = View { epoch: 2, ..full(1, &[&running, &forgotten]) };
    restored.assigned.iter_mut().for_each(|assignment| assignment.inherited = true);
    peer.send_state(restored).await;
    peer.until("an exit", |peer| peer.exits.contains_key(&forgotten.id)).await;
    assert_eq!((peer.exits.get(&forgotten.id), peer.exits.get(&running.id)), (Some(&End::NodeLost), None));
    assert!(!node.path("ran").exists());
}
