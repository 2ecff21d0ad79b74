//! Step requests on their way between a server and the keeper.

use allot_api::proto::step_reply::Outcome;
use allot_api::proto::step_request::Operation;
use allot_api::proto::{self, StepRequest};
use allot_model::End;

use crate::node::Node;
use crate::server::{Peer, Task, full};

fn request(task: &Task, operation: Operation) -> StepRequest {
    let (attempt, operation) = (Some(task.id.into()), Some(operation));
    StepRequest { id: 7, attempt, step: vec![1; 16], wait_ms: 10_000, operation }
}

fn start(script: &str) -> Operation {
    let command = ["sh", "-c", script].map(String::from).into();
    Operation::Start(proto::StepStart { command, has_input: true, ..Default::default() })
}

fn write(offset: u64, text: &'static str, end: bool) -> Operation {
    Operation::Write(proto::StepWrite { offset, data: text.into(), end })
}

async fn call(peer: &mut Peer, task: &Task, operation: Operation) -> Outcome {
    peer.send_step(request(task, operation)).await;
    let reply = peer.step_reply().await;
    assert_eq!(reply.id, 7);
    reply.outcome.unwrap()
}

async fn read_to_end(peer: &mut Peer, task: &Task) -> (String, End) {
    let mut text = String::new();
    loop {
        let read = proto::StepRead { stdout_offset: text.len() as u64, stderr_offset: 0, max_bytes: 1 << 16 };
        let Outcome::Output(output) = call(peer, task, Operation::Read(read)).await else {
            panic!("no output")
        };
        text += str::from_utf8(&output.stdout.unwrap_or_default().data).unwrap();
        if let Some(end) = output.end {
            return (text, end.end.unwrap().try_into().unwrap());
        }
    }
}

#[tokio::test]
async fn a_step_outlives_its_agent_and_repeated_requests_take_effect_once() {
    let mut node = Node::new().await;
    let task = node.script(1, "await release");
    let mut peer = node.connect(1, &[&task]).await;
    let script = "echo started >> log; cat; exit 3";
    assert!(matches!(call(&mut peer, &task, start(script)).await, Outcome::Done(_)));
    call(&mut peer, &task, write(0, "one\n", false)).await;

    node.stop_agent().await;
    let mut peer = node.connect(2, &[&task]).await;
    assert!(matches!(call(&mut peer, &task, start(script)).await, Outcome::Done(_)));
    call(&mut peer, &task, write(0, "one\ntwo\n", true)).await;
    assert_eq!(read_to_end(&mut peer, &task).await, ("one\ntwo\n".into(), End::Exited(3)));
    assert_eq!(node.lines("log").await, "started\n");
}

#[tokio::test]
async fn a_request_waits_for_an_attempt_that_has_not_started() {
    let (node, mut peer) = Node::connected().await;
    let task = node.script(1, "await release");
    let mut delayed = full(2, &[&task]);
    delayed.assigned[0].delayed = true;
    peer.send_state(delayed).await;

    peer.send_step(request(&task, start("echo $ALLOT_JOB_ID"))).await;
    peer.send_step(StepRequest { id: 8, wait_ms: 0, ..request(&task, start("true")) }).await;
    let impatient = peer.step_reply().await;
    let Some(Outcome::Failure(failure)) = impatient.outcome else { panic!("{impatient:?}") };
    assert_eq!((impatient.id, failure.code), (8, tonic::Code::Unavailable as i32));

    peer.change(&[&task], &[]).await;
    assert_eq!(peer.step_reply().await, proto::StepReply::done(7));
    assert_eq!(read_to_end(&mut peer, &task).await, ("1\n".into(), End::Exited(0)));
}
