//! A fake server that sends only what a test tells it to.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_api::proto::agents_server::{Agents, AgentsServer};
use allot_api::proto::{self, agent_message, server_message};
use allot_model::{AttemptId, End, JobId, TaskId};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use crate::{FOREVER, soon};

/// The first attempt of a job of one task.
pub fn id(job: u64) -> AttemptId {
    AttemptId { task: TaskId { job: JobId(job), group: 0, index: 0 }, number: 1 }
}

#[derive(Clone)]
pub struct Task {
    pub id: AttemptId,
    pub launch: proto::Launch,
    pub time_limit: Option<Duration>,
    pub grace: Duration,
    pub lease: Option<Duration>,
    pub pauses: bool,
    pub stop: Option<(End, Duration)>,
}

pub fn task(job: u64, command: &[&str]) -> Task {
    let launch = proto::Launch {
        command: command.iter().map(|word| word.to_string()).collect(),
        ..Default::default()
    };
    Task { id: id(job), launch, time_limit: None, grace: FOREVER, lease: None, pauses: false, stop: None }
}

impl Task {
    pub fn stopped(&self, end: End, grace: Duration) -> Self {
        Self { stop: Some((end, grace)), ..self.clone() }
    }
}

pub fn full(index: u64, tasks: &[&Task]) -> proto::View {
    let groups = tasks.iter().map(|task| proto::Group {
        job: task.id.task.job.0,
        group: task.id.task.group,
        name: "main".into(),
        count: 10,
        launch: Some(task.launch.clone()),
        time_limit_ms: task.time_limit.map(allot_api::millis),
        grace_ms: allot_api::millis(task.grace),
        lease_ms: task.lease.map(allot_api::millis),
        pauses: task.pauses,
        user: "ana".into(),
        ..Default::default()
    });
    let assigned = tasks.iter().map(|task| proto::Assignment {
        attempt: Some(task.id.into()),
        stop: task
            .stop
            .map(|(end, grace)| proto::Stop { end: Some(end.into()), grace_ms: allot_api::millis(grace) }),
        ..Default::default()
    });
    proto::View {
        epoch: 1,
        index,
        groups: groups.collect(),
        assigned: assigned.collect(),
        ..Default::default()
    }
}

pub struct Server {
    pub url: String,
    peers: mpsc::Receiver<Peer>,
}

struct Service(mpsc::Sender<Peer>);

#[tonic::async_trait]
impl Agents for Service {
    type AttendStream = ReceiverStream<Result<proto::ServerMessage, Status>>;

    async fn attend(
        &self,
        request: Request<Streaming<proto::AgentMessage>>,
    ) -> Result<Response<Self::AttendStream>, Status> {
        let authorization = request.metadata().get("authorization").unwrap().to_str().unwrap().to_owned();
        let mut incoming = request.into_inner();
        let Some(agent_message::Message::Hello(hello)) =
            incoming.message().await?.and_then(|first| first.message)
        else {
            return Err(Status::unavailable("no hello"));
        };
        let (outgoing, stream) = mpsc::channel(64);
        let peer =
            Peer { hello, authorization, incoming, outgoing, index: 0, exits: BTreeMap::new(), settled: 0 };
        self.0.send(peer).await.map_err(|_| Status::unavailable("the test is over"))?;
        Ok(Response::new(ReceiverStream::new(stream)))
    }
}

impl Server {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (service, peers) = mpsc::channel(16);
        let router = tonic::transport::Server::builder().add_service(AgentsServer::new(Service(service)));
        tokio::spawn(router.serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true))));
        Self { url, peers }
    }

    /// Waits for the next agent to send a hello.
    pub async fn next_connection(&mut self) -> Peer {
        soon("the agent to connect", self.peers.recv()).await.unwrap()
    }

    /// Welcomes the next agent, and sends it a desired state.
    pub async fn accept(&mut self, view: proto::View) -> Peer {
        let mut peer = self.next_connection().await;
        peer.welcome("c1", Duration::from_millis(20)).await;
        peer.send_state(view).await;
        peer
    }
}

/// One agent's stream.
pub struct Peer {
    pub hello: proto::Hello,
    pub authorization: String,
    incoming: Streaming<proto::AgentMessage>,
    outgoing: mpsc::Sender<Result<proto::ServerMessage, Status>>,
    index: u64,
    /// Every exit that has been received.
    pub exits: BTreeMap<AttemptId, End>,
    /// The value in the last heartbeat.
    pub settled: u64,
}

impl Peer {
    async fn send(&self, message: server_message::Message) {
        self.outgoing.send(Ok(proto::ServerMessage { message: Some(message) })).await.unwrap();
    }

    pub async fn welcome(&self, cluster: &str, heartbeat: Duration) {
        let welcome = proto::Welcome {
            cluster: cluster.into(),
            heartbeat_ms: heartbeat.as_millis() as u32,
            node: 7,
            cluster_version: 1,
        };
        self.send(server_message::Message::Welcome(welcome)).await;
    }

    pub async fn grant_lease(&self, sent_at: u64) {
        self.send(server_message::Message::Lease(proto::Lease { sent_at })).await;
    }

    pub async fn refuse(self, status: Status) {
        self.outgoing.send(Err(status)).await.unwrap();
    }

    pub async fn send_state(&mut self, view: proto::View) {
        self.index = view.index;
        self.send(server_message::Message::View(view)).await;
    }

    /// Sends a delta, and returns its index.
    pub async fn change(&mut self, assigned: &[&Task], removed: &[AttemptId]) -> u64 {
        let removed = removed.iter().map(|id| (*id).into()).collect();
        self.send_state(proto::View { base: Some(self.index), removed, ..full(self.index + 1, assigned) })
            .await;
        self.index
    }

    async fn receive(&mut self) -> agent_message::Message {
        let message = self.incoming.message().await.unwrap().unwrap().message.unwrap();
        if let agent_message::Message::Heartbeat(heartbeat) = &message {
            self.settled = heartbeat.settled;
            for exit in &heartbeat.exits {
                let end = exit.end.unwrap().try_into().unwrap();
                let earlier = self.exits.insert(exit.attempt.unwrap().into(), end);
                assert_eq!(earlier.unwrap_or(end), end, "an attempt has one result");
            }
        }
        message
    }

    pub async fn heartbeat(&mut self) -> proto::Heartbeat {
        loop {
            if let agent_message::Message::Heartbeat(heartbeat) = soon("a heartbeat", self.receive()).await {
                return heartbeat;
            }
        }
    }

    pub async fn until(&mut self, what: &str, condition: impl Fn(&Self) -> bool) {
        soon(what, async {
            while !condition(self) {
                self.receive().await;
            }
        })
        .await;
    }

    pub async fn end_of(&mut self, task: &Task) -> End {
        self.until(&format!("the end of {}", task.id), |peer| peer.exits.contains_key(&task.id)).await;
        self.exits[&task.id]
    }

    pub async fn run(&mut self, task: &Task) -> End {
        self.change(&[task], &[]).await;
        self.end_of(task).await
    }

    /// Runs a task to its end. By then, the agent and the keeper have acted on everything that was sent before.
    pub async fn catch_up(&mut self) {
        assert_eq!(self.run(&task(1000 + self.index, &["true"])).await, End::Exited(0));
    }

    pub async fn read(&mut self, id: AttemptId, stdout_offset: u64) -> proto::AttemptOutput {
        let reads = vec![proto::OutputRead { attempt: Some(id.into()), stdout_offset, ..Default::default() }];
        self.send(server_message::Message::Output(proto::OutputRequest {
            id: 7,
            reads,
            max_bytes: 1 << 20,
            ..Default::default()
        }))
        .await;
        soon("output", async {
            loop {
                if let agent_message::Message::Output(mut reply) = self.receive().await {
                    assert_eq!(reply.id, 7);
                    return reply.outputs.remove(0);
                }
            }
        })
        .await
    }

    pub async fn send_step(&self, request: proto::StepRequest) {
        self.send(server_message::Message::Step(request)).await;
    }

    /// Waits for the reply to any request.
    pub async fn step_reply(&mut self) -> proto::StepReply {
        soon("a step's reply", async {
            loop {
                if let agent_message::Message::Step(reply) = self.receive().await {
                    return reply;
                }
            }
        })
        .await
    }

    /// Standard output and standard error.
    pub async fn text(&mut self, task: &Task) -> [String; 2] {
        let output = self.read(task.id, 0).await;
        assert!(!output.missing);
        [output.stdout, output.stderr].map(|stream| String::from_utf8(stream.unwrap().data.into()).unwrap())
    }
}
