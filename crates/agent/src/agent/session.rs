//! One stream to one server.

use std::time::Duration;

use allot_api::proto::agents_client::AgentsClient;
use allot_api::proto::{self, agent_message, server_message};
use allot_model::{JobId, NodeId};
use futures_util::stream::{self, PollNext, StreamExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::Endpoint;
use tonic::{Request, Status, Streaming};

use crate::directory::Directory;
use crate::keeper::memory_in_use;
use crate::output;
use crate::protocol::KeeperRequest;
use crate::uptime::Uptime;

/// A full desired state may contain the commands of thousands of groups.
const MAX_MESSAGE_BYTES: usize = 256 << 20;
/// Requests for output past this many are dropped, and time out at the server.
const MAX_QUEUED_READS: usize = 1024;
const CONCURRENT_READS: usize = 2;

pub struct Session {
    pub cluster: String,
    pub cluster_version: u32,
    pub node: NodeId,
    pub heartbeat_interval: Duration,
    /// The channel's capacity is one, so that a heartbeat is composed only when it can be sent.
    pub heartbeats: mpsc::Sender<proto::Heartbeat>,
    /// This has a capacity of one too, so that the agent decides which reply goes next.
    pub step_replies: mpsc::Sender<proto::StepReply>,
    pub inbox: Inbox,
}

pub enum ServerEvent {
    DesiredState(proto::View),
    /// A leader has answered the heartbeat that was sent at this time.
    Lease(Uptime),
    /// How far an attached reader has read, to be forwarded to the keeper.
    ReaderProgress(KeeperRequest),
    Step(proto::StepRequest),
}

/// The messages from the server. Requests for output are answered in the background.
pub struct Inbox {
    messages: Streaming<proto::ServerMessage>,
    reads: mpsc::Sender<proto::OutputRequest>,
}

impl Session {
    /// Returns once the server has welcomed the node.
    pub async fn open(
        server: &Endpoint,
        connector: allot_tls::Connector,
        authorization: AsciiMetadataValue,
        hello: proto::Hello,
        directory: Directory,
    ) -> Result<Self, Status> {
        let connected = server.connect_with_connector(connector).await;
        let channel = connected.map_err(|error| Status::unavailable(root_cause(&error)))?;

        let (heartbeats, to_send) = mpsc::channel(1);
        let (reads, requests) = mpsc::channel::<proto::OutputRequest>(MAX_QUEUED_READS);
        let to_send = ReceiverStream::new(to_send).map(agent_message::Message::Heartbeat);
        let replies = ReceiverStream::new(requests)
            .map(move |request| {
                let directory = directory.clone();
                tokio::task::spawn_blocking(move || proto::OutputReply {
                    memory: memory_in_use(&directory, request.measure.iter().map(|id| (*id).into())),
                    ..output::serve(&directory, &request)
                })
            })
            .buffer_unordered(CONCURRENT_READS)
            .filter_map(|reply| std::future::ready(reply.ok().map(agent_message::Message::Output)));
        let (step_replies, of_steps) = mpsc::channel(1);
        let replies =
            stream::select(replies, ReceiverStream::new(of_steps).map(agent_message::Message::Step));
        let heartbeats_first = stream::select_with_strategy(to_send, replies, |(): &mut ()| PollNext::Left);
        let outgoing = stream::iter([agent_message::Message::Hello(hello)])
            .chain(heartbeats_first)
            .map(|message| proto::AgentMessage { message: Some(message) });

        let mut request = Request::new(outgoing);
        request.metadata_mut().insert("authorization", authorization);
        let mut client = AgentsClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let mut messages = client.attend(request).await?.into_inner();
        match messages.message().await?.and_then(|first| first.message) {
            Some(server_message::Message::Welcome(welcome)) if !welcome.cluster.is_empty() => Ok(Self {
                cluster: welcome.cluster,
                cluster_version: welcome.cluster_version,
                node: NodeId(welcome.node),
                heartbeat_interval: Duration::from_millis(welcome.heartbeat_ms.max(10).into()),
                heartbeats,
                step_replies,
                inbox: Inbox { messages, reads },
            }),
            _ => Err(Status::unavailable("the server sent no welcome")),
        }
    }
}

impl Inbox {
    /// It is safe to cancel.
    pub async fn next(&mut self) -> Result<ServerEvent, Status> {
        loop {
            let message = self.messages.message().await?;
            match message.ok_or_else(|| Status::unavailable("the server closed the stream"))?.message {
                Some(server_message::Message::View(state)) => return Ok(ServerEvent::DesiredState(state)),
                Some(server_message::Message::Lease(lease)) => {
                    return Ok(ServerEvent::Lease(Uptime(lease.sent_at).min(Uptime::now())));
                }
                Some(server_message::Message::Output(request)) => {
                    let progress = reader_progress(&request);
                    let _ = self.reads.try_send(request);
                    if let Some(progress) = progress {
                        return Ok(ServerEvent::ReaderProgress(progress));
                    }
                }
                Some(server_message::Message::Step(request)) => return Ok(ServerEvent::Step(request)),
                // A newer server may send what this release does not know.
                Some(server_message::Message::Welcome(_)) | None => {}
            }
        }
    }
}

fn reader_progress(request: &proto::OutputRequest) -> Option<KeeperRequest> {
    let offsets =
        |read: &proto::OutputRead| Some((read.attempt?.into(), [read.stdout_offset, read.stderr_offset]));
    let job = JobId(request.attached_job?);
    Some(KeeperRequest::ReaderProgress { job, offsets: request.reads.iter().filter_map(offsets).collect() })
}

/// Returns the innermost error's message, since the outer errors say only "transport error".
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
