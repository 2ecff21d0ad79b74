//! A client that stops reading grows no server's memory.

use allot_api::proto::allot_client::AllotClient;
use allot_api::proto::step_request::Operation;
use allot_api::proto::{self, STEP_CHUNK_BYTES, StepRequest};
use prost::Message;

use super::{User, authorised, idle_job, read_to_end};
use crate::harness::{Cluster, eventually};

const MIB: f64 = (1 << 20) as f64;
const SENT: &str = "allot_step_bytes_total{direction=\"output\"}";

/// The most memory that the process has had, in bytes.
fn peak_memory(pid: u32) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0
}

/// Whether the process waits for space in a pipe.
fn is_blocked(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains("(head) S")
}

#[test]
fn output_that_is_not_read_waits_in_the_process_and_is_not_lost() {
    let cluster = Cluster::with_cpus(1);
    let user = User::of(&cluster);
    let attempt = user.attempt_of(idle_job(&cluster, ""));
    let mut step = user.start(attempt, "echo $$ > writer; exec head -c 32M /dev/zero").unwrap();
    let allot_api::StepEvent::Output(_, first) = user.wait(step.output.next()).unwrap() else { panic!() };

    let writer = cluster.home.pid("writer");
    eventually("the writer blocks, and the server holds nothing", || {
        is_blocked(writer) && cluster.metric("s1", "allot_step_reserved_bytes") == 0.0
    });
    assert!((1.0..MIB).contains(&cluster.metric("s1", SENT)));
    assert_eq!(first.len() + user.wait(read_to_end(&mut step.output)).0.len(), 32 << 20);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_client_that_asks_for_gigabytes_and_reads_nothing_is_held_to_its_budget() {
    let mut cluster = Cluster::with_cpus(2);
    let [ana, bo] = ["ana", "bo"].map(|name| cluster.user(name));
    let user = User::of(&ana);
    let attempt = user.attempt_of(idle_job(&ana, ""));
    let server = cluster.pid("s1");
    let before = peak_memory(server);

    let request = move |operation| StepRequest {
        id: 1,
        attempt: Some(attempt.into()),
        step: vec![1; 16],
        wait_ms: 10_000,
        operation: Some(operation),
    };
    let open = |operations: Vec<Operation>| {
        let call = authorised(&ana, futures_util::stream::iter(operations.into_iter().map(request)));
        let mut grpc = user.wait(AllotClient::connect(format!("http://{}", cluster.address("s1")))).unwrap();
        user.wait(grpc.relay_steps(call)).unwrap().into_inner()
    };
    let start = proto::StepStart { command: vec!["yes".into()], ..Default::default() };
    user.wait(open(vec![Operation::Start(start)]).message()).unwrap();
    // No read acknowledges anything, so once the node's buffer is full every reply is as large as can be.
    let read = Operation::Read(proto::StepRead { max_bytes: STEP_CHUNK_BYTES as u32, ..Default::default() });
    eventually("the node's buffer is full", || {
        let reply = user.wait(open(vec![read.clone()]).message()).unwrap().unwrap();
        reply.encoded_len() > STEP_CHUNK_BYTES
    });
    // Four streams each ask for 2 GiB.
    let unread = [(); 4].map(|()| open(vec![read.clone(); 4096]));
    eventually("the budget is used up", || {
        cluster.metric("s1", "allot_step_requests_refused_total") > 0.0
            && cluster.metric("s1", SENT) > 16.0 * MIB
    });

    let other = User::of(&bo);
    let mut step = other.start(other.attempt_of(idle_job(&bo, "")), "echo served").unwrap();
    assert_eq!(other.wait(read_to_end(&mut step.output)).0, b"served\n");
    assert!(cluster.metric("s1", "allot_step_reserved_bytes") <= 97.0 * MIB);
    assert!(peak_memory(server) - before < 256.0 * MIB, "{before} grew to {}", peak_memory(server));
    drop(unread);
    eventually("the memory is given back", || cluster.metric("s1", "allot_step_reserved_bytes") == 0.0);
}
