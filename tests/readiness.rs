//! What a server tells a load balancer, and how it stops.

use tokio::runtime::Runtime;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Streaming};
use tonic_health::pb::health_check_response::ServingStatus::{self, NotServing, ServiceUnknown, Serving};
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use crate::harness::{
    Client, Cluster, DEADLINE, Port, Signal, eventually, eventually_some, http_get, until_exists,
};

/// A client of the gRPC health service.
struct Health {
    client: HealthClient<Channel>,
    runtime: Runtime,
}

impl Health {
    fn of(address: &str) -> Self {
        let runtime = Runtime::new().unwrap();
        let endpoint = Endpoint::try_from(format!("http://{address}")).unwrap();
        Self { client: HealthClient::new(runtime.block_on(endpoint.connect()).unwrap()), runtime }
    }

    fn check(&mut self, service: &str) -> Result<ServingStatus, Code> {
        let reply = self.runtime.block_on(self.client.check(HealthCheckRequest { service: service.into() }));
        reply.map(|reply| reply.get_ref().status()).map_err(|status| status.code())
    }

    fn watch(&mut self, service: &str) -> Streaming<HealthCheckResponse> {
        let request = HealthCheckRequest { service: service.into() };
        self.runtime.block_on(self.client.watch(request)).unwrap().into_inner()
    }

    fn next(&self, watch: &mut Streaming<HealthCheckResponse>) -> Option<ServingStatus> {
        let message = self.runtime.block_on(async { tokio::time::timeout(DEADLINE, watch.message()).await });
        message.unwrap().ok().flatten().map(|message| message.status())
    }
}

#[track_caller]
fn await_unready(address: &str, cause: &str) {
    eventually(&format!("it is not ready, with {cause:?}"), || {
        http_get(address, "/readyz").is_some_and(|(status, body)| status == 503 && body.contains(cause))
    });
}

#[test]
fn grpc_health_follows_a_server_from_its_initialisation_to_its_stop() {
    let client = Client::new();
    let port = Port::reserve();
    let peer_port = Port::reserve();
    // A single server has no other to send clients to, so it gives no notice.
    let flags = format!("--listen {port} --peer-listen {peer_port} --stop-notice 1h");
    let mut server = client.call(&format!("server --name s1 --dir s1 {flags}")).spawn();
    await_unready(&port.to_string(), "in no cluster yet");
    let mut health = Health::of(&port.to_string());
    assert_eq!((health.check(""), health.check("other")), (Ok(NotServing), Err(Code::NotFound)));
    let mut watch = health.watch("");
    let mut other = health.watch("other");
    assert_eq!((health.next(&mut watch), health.next(&mut other)), (Some(NotServing), Some(ServiceUnknown)));

    client.ok(&format!("cluster init {port}"));
    assert_eq!(health.next(&mut watch), Some(Serving));
    eventually("the named service is up", || health.check("allot.v1.Allot") == Ok(Serving));

    server.signal(Signal::TERM);
    let last = std::iter::from_fn(|| health.next(&mut watch)).last();
    assert_eq!(last, Some(NotServing));
    server.finish().exits(0);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_server_is_ready_only_with_a_quorum_and_once_it_has_caught_up() {
    let mut cluster = Cluster::start(3, "");
    let leader = cluster.leader();
    let followers = cluster.followers();
    cluster.kill(&followers[0]);
    let padding = "x".repeat(60 << 10);
    for _ in 0..20 {
        cluster.submit(&format!("--env PADDING={padding}"), "true");
    }
    let missed = cluster.metric(&leader, "allot_raft_applied_index");
    cluster.try_restart(&followers[0]).unwrap();
    assert!(cluster.metric(&followers[0], "allot_raft_applied_index") >= missed);

    for name in &followers {
        cluster.kill(name);
    }
    await_unready(&cluster.address(&leader), "no quorum");
    assert_eq!(Health::of(&cluster.address(&leader)).check(""), Ok(NotServing));
    cluster.restart(&followers[1]);
    eventually("it is ready again", || cluster.is_ready(&leader));
}

#[test]
fn a_leader_that_is_told_to_stop_hands_over_and_serves_on_until_a_second_signal() {
    let mut cluster = Cluster::start(3, "--stop-notice 1h");
    let old = cluster.leader();
    eventually("it is ready", || cluster.is_ready(&old));
    cluster.signal(&old, Signal::TERM);
    await_unready(&cluster.address(&old), "stopping");
    eventually("another leads", || cluster.leader() != old);
    cluster.through(&old).submit("", "true");

    cluster.signal(&old, Signal::TERM);
    cluster.await_exit(&old).exits(0);
}

#[test]
fn a_server_that_stops_answers_its_long_polls_and_lets_its_agents_go() {
    let mut cluster = Cluster::start(3, "").with_agents(1, 1);
    let job = cluster.submit("", &format!("echo $$ >> pids; {}", until_exists("go")));
    cluster.home.pid("pids");
    let queue_or_node = eventually_some("a server holds the agent's stream", || {
        cluster.servers().into_iter().find(|name| cluster.metric(name, "allot_agent_streams") == 1.0)
    });
    let waiter = cluster.through(&queue_or_node).call(&format!("wait {job}")).spawn();
    cluster.status(job);
    cluster.stop(&queue_or_node);
    assert!(!cluster.home.read(&format!("{queue_or_node}/log")).contains("did not finish"));

    cluster.home.touch("go");
    cluster.wait(job);
    cluster.restart(&queue_or_node);
    waiter.finish().exits(0);
    assert_eq!(cluster.home.lines("pids").len(), 1);
    for name in &cluster.servers() {
        cluster.signal(name, Signal::TERM);
    }
    for name in &cluster.servers() {
        cluster.await_exit(name).exits(0);
    }
}
