//! Finding attempts, on nodes that join and then run nothing.

use allot_api::proto::agents_client::AgentsClient;
use allot_api::proto::{self, AgentMessage, ServerMessage, agent_message};
use allot_api::{Code, TaskFilter};
use allot_model::{JobId, Resource, Resources, format};
use futures_util::{StreamExt, stream};
use tonic::Streaming;

use super::{User, assert_refused, authorised};
use crate::harness::{Cluster, eventually};

/// The nodes send no heartbeats.
const PATIENT: &str = "--node-timeout 10m";

/// The node stays for as long as its stream is kept.
fn join(cluster: &Cluster, user: &User, name: &str, version: u32) -> Streaming<ServerMessage> {
    let capacity = Resources::from_iter([(Resource::Cpu, 3_000_000), (Resource::Memory, 1 << 40)]);
    let hello = proto::Hello {
        name: name.into(),
        pool: "default".into(),
        capacity: Some((&capacity).into()),
        boot_id: name.into(),
        version,
        ..Default::default()
    };
    let hello = AgentMessage { message: Some(agent_message::Message::Hello(hello)) };
    let call = authorised(cluster, stream::iter([hello]).chain(stream::pending()));
    let mut grpc = user.wait(AgentsClient::connect(format!("http://{}", cluster.address("s1")))).unwrap();
    let mut session = user.wait(grpc.attend(call)).unwrap().into_inner();
    user.wait(session.message()).unwrap();
    session
}

#[test]
fn every_attempt_of_a_job_that_fills_several_pages_is_listed_once() {
    let cluster = Cluster::start(1, PATIENT);
    let user = User::of(&cluster);
    let _nodes = ["a", "b"].map(|name| join(&cluster, &user, name, format::LATEST));
    let job = cluster.submit("--count 4100", "true");
    cluster.await_tasks(job, 4100, "running");
    let attempts = user.wait(user.api.attempts(JobId(job), &TaskFilter::default())).unwrap();
    assert!(attempts.iter().map(|it| it.id.task.index).eq(0..4100));
}

#[test]
fn a_step_on_a_node_of_the_previous_release_is_refused_at_once() {
    let cluster = Cluster::start(1, PATIENT);
    let user = User::of(&cluster);
    eventually("the version has risen", || user.wait(user.api.has_version(format::LATEST)).unwrap());
    let _node = join(&cluster, &user, "old", format::FIRST);
    let attempt = user.attempt_of(cluster.submit("", "true"));
    assert_refused(user.start(attempt, "true"), Code::FailedPrecondition, "release 0.1");
}
