//! The standard input of a task's first process.

use allot_api::proto::step_request::Operation;
use allot_api::proto::{self, Stdin, StepInputState};
use allot_model::End;
use tonic::Code;

use super::{Step, with_stdin};
use crate::node::Node;

#[tokio::test]
async fn only_what_the_task_has_read_counts_as_consumed_also_after_its_end() {
    let mut node = Node::new().await;
    let script = "await one; read line; await two; read line; echo $line";
    let task = with_stdin(node.script(1, script), Stdin::Stream);
    let mut peer = node.connect(1, &[&task]).await;
    let mut first = Step::first(&task);
    let state = |consumed, closed| StepInputState { received: 14, consumed, closed };
    assert_eq!(first.write(&mut peer, "\nsecond\nthird\n", true).await, state(0, false));
    node.write("one");
    assert_eq!(first.consumed_past(&mut peer, 0).await, state(1, false));
    node.write("two");
    assert_eq!(peer.end_of(&task).await, End::Exited(0));
    assert_eq!(first.consumed_past(&mut peer, 8).await, state(8, true));
    assert_eq!(first.finish(&mut peer).await, End::Exited(0));
    assert_eq!(peer.text(&task).await[0], "second\n");
}

#[tokio::test]
async fn a_failure_is_reported_only_after_the_client_has_heard_that_input_was_consumed() {
    let mut node = Node::new().await;
    let task = with_stdin(node.script(1, "echo $$ > first; read line; exit 5"), Stdin::Stream);
    let mut peer = node.connect(1, &[&task]).await;
    let mut first = Step::first(&task);
    first.write(&mut peer, "one\ntwo\n", false).await;
    node.process("first").await.gone().await;
    let state = |closed| StepInputState { received: 8, consumed: 4, closed };
    assert_eq!(first.consumed_past(&mut peer, 0).await, state(false));
    assert_eq!(first.consumed_past(&mut peer, 4).await, state(true));
    assert_eq!(peer.end_of(&task).await, End::Exited(5));
}

#[tokio::test]
async fn input_that_is_not_read_is_bounded_and_then_arrives_whole() {
    let mut node = Node::new().await;
    let task = with_stdin(node.script(1, "await release; cat /dev/stdin > copy"), Stdin::Stream);
    let mut peer = node.connect(1, &[&task]).await;
    let mut first = Step::first(&task);
    let data = Vec::from_iter((0..1_000_000_u32).flat_map(u32::to_le_bytes));
    let chunk = |from: u64| &data[from as usize..data.len().min(from as usize + 300_000)];
    for _ in 0..10 {
        first.write(&mut peer, chunk(first.written), false).await;
    }
    assert_eq!(first.written, 600_000);
    let gap = Operation::Write(proto::StepWrite { offset: first.written + 1, ..Default::default() });
    assert_eq!(first.refusal(&mut peer, gap).await.0, Code::InvalidArgument);

    node.write("release");
    while first.written < data.len() as u64 {
        first.write(&mut peer, chunk(first.written), false).await;
    }
    first.write(&mut peer, "", true).await;
    assert_eq!(peer.end_of(&task).await, End::Exited(0));
    assert!(std::fs::read(node.path("copy")).unwrap() == data);
}

#[tokio::test]
async fn input_that_cannot_be_delivered_does_not_look_empty() {
    let (node, mut peer) = Node::connected().await;
    assert_eq!(peer.run(&with_stdin(node.script(1, "cat"), Stdin::Unreadable)).await, End::Exited(1));
}

#[tokio::test]
#[ignore = "slow; .ci/run runs it"]
async fn a_lost_client_stops_only_the_tasks_that_need_more_input() {
    let mut node = Node::new().await;
    let scripts = ["wc -c", "wc -c", "await release", "await release; wc -c"];
    let tasks = [0, 1, 2, 3].map(|at| with_stdin(node.script(at as u64 + 1, scripts[at]), Stdin::Stream));
    let [halfway, unfed, deaf, complete] = &tasks;
    let mut peer = node.connect(1, &tasks.each_ref()).await;
    Step::first(halfway).write(&mut peer, "half", false).await;
    Step::first(complete).write(&mut peer, "whole", true).await;
    for task in &tasks {
        Step::first(task).close(&mut peer).await;
    }
    for task in [halfway, unfed] {
        assert_eq!(peer.end_of(task).await, End::Signalled(1));
        let [stdout, stderr] = peer.text(task).await;
        assert!(stdout.is_empty() && stderr.contains("before the end of its standard input"), "{stderr}");
    }
    node.write("release");
    assert_eq!([peer.end_of(deaf).await, peer.end_of(complete).await], [End::Exited(0); 2]);
    assert_eq!(peer.text(complete).await[0], "5\n");
}
