//! One agent's stream, after the handshake.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use allot_api::millis;
use allot_api::proto::{self, AgentMessage, OutputReply, ServerMessage, agent_message, server_message};
use allot_model::{AttemptId, Name, NodeId, check_text, limits};
use allot_state::{AttemptFact, Command, Exit, Incarnation, Node, NodeStatus, State, Token};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};
use tonic::Streaming;

use super::desired_state::DesiredState;
use super::{exits, gangs};
use crate::agent_steps::AgentSteps;
use crate::connected_agents::OutputRead;
use crate::error::{Error, Result};
use crate::server::Server;

const PORT_COMMITS_AT_ONCE: usize = 64;

type Outbound = mpsc::Sender<Result<ServerMessage, tonic::Status>>;

/// What the handshake has established about an agent.
pub struct Agent {
    /// The cluster id that the agent knows, which after a restore is that of the original cluster.
    pub cluster: String,
    pub node: NodeId,
    pub incarnation: Incarnation,
    /// The cluster version that the agent is told.
    pub cluster_version: u32,
}

pub struct Session {
    server: Arc<Server>,
    token: Arc<Token>,
    agent: Agent,
    pending: Mutex<Pending>,
    has_reports: Notify,
    has_gang_ports: Notify,
    /// Notified when the node has attempts that run under a lease, and the lease can be renewed.
    wants_lease: Notify,
}

#[derive(Default)]
struct Pending {
    /// Exits that wait until the node's fault is committed. If they were committed first, the tasks that
    /// failed because of the fault could be placed on this node again.
    exits: Vec<Exit>,
    settled: Option<u64>,
    /// A change in the node's health that is yet to be committed: the new fault, or `None` if it has
    /// recovered.
    health: Option<Option<Name>>,
    /// The drain for which the agent has saved its tasks' output, and a description of what it could not
    /// save.
    drained: Option<(u64, Option<Name>)>,
    /// The send time of the newest heartbeat. It is taken when a lease is requested for that heartbeat.
    sent_at: Option<u64>,
    /// The ports that the agent has picked for gangs, by the attempt of their rank 0.
    gang_ports: HashMap<AttemptId, AttemptFact>,
    /// The reads of task output that the agent has yet to answer, by request id.
    reads: HashMap<u64, oneshot::Sender<OutputReply>>,
}

impl Session {
    pub fn new(server: Arc<Server>, token: Arc<Token>, agent: Agent) -> Self {
        Self {
            server,
            token,
            agent,
            pending: Mutex::default(),
            has_reports: Notify::new(),
            has_gang_ports: Notify::new(),
            wants_lease: Notify::new(),
        }
    }

    /// Returns why the stream ended. The parts run concurrently, so that neither a slow commit nor a slow
    /// agent delays heartbeats.
    pub async fn run(self, inbound: Streaming<AgentMessage>, outbound: &Outbound) -> Error {
        let (steps, step_requests) = AgentSteps::new();
        let (registration, reads) = self.server.agents.register(self.agent.node, steps.clone());
        let Err(error) = tokio::select! {
            ended = self.receive(inbound, &steps) => ended,
            ended = self.send_updates(outbound, &registration.changed, reads, step_requests) => ended,
            ended = self.commit_gang_ports() => ended,
            ended = self.commit_reports() => ended,
            ended = self.renew_leases(outbound) => ended,
            ended = self.disconnect_when_unready() => ended,
        };
        error
    }

    async fn receive(&self, mut inbound: Streaming<AgentMessage>, steps: &AgentSteps) -> Result<Infallible> {
        loop {
            let message = tokio::time::timeout(self.server.config.node_timeout, inbound.message()).await;
            let message = message.map_err(|_| Error::unavailable("no heartbeat came"))??;
            match message.ok_or_else(|| Error::unavailable("the agent closed its stream"))?.message {
                Some(agent_message::Message::Heartbeat(heartbeat)) => self.handle_heartbeat(heartbeat)?,
                Some(agent_message::Message::Output(reply)) => {
                    if let Some(reader) = self.pending.lock().reads.remove(&reply.id) {
                        let _ = reader.send(reply);
                    }
                }
                Some(agent_message::Message::Step(reply)) => steps.deliver(reply),
                Some(agent_message::Message::Hello(_)) => {
                    return Err(Error::invalid_argument("a second Hello"));
                }
                // A later release may send kinds of message that this one does not know.
                None => {}
            }
        }
    }

    fn handle_heartbeat(&self, heartbeat: proto::Heartbeat) -> Result<()> {
        let state = self.server.state();
        self.server.check_token(&state, &self.token)?;
        let Ok(node) = self.node_in(&state) else { return Ok(()) };
        self.server.agents.note_heartbeat(self.agent.node);
        if self.agent.cluster_version < state.version() {
            // The agent connects again, and the handshake then records its version and tells it the cluster's.
            return Err(Error::aborted("the cluster version has risen"));
        }
        let fault = heartbeat.fault.as_deref();
        fault.map_or(Ok(()), |fault| check_text("the fault", fault))?;
        let mut pending = self.pending.lock();
        pending.health = (node.fault.as_deref() != fault).then(|| fault.map(Name::from));
        // The agent learns of attempts only from this server's copy of the state, so an attempt that is not
        // in that copy has already ended.
        let mut ended = Vec::new();
        for exit in heartbeat.exits.iter().take(limits::TASKS_PER_NODE) {
            let mut exit = exits::parse_exit(exit)?;
            exit.log.take_if(|_| state.version() < 2);
            ended.extend(node.attempts.contains_key(&exit.attempt).then_some(exit));
        }
        if pending.health.is_some() {
            pending.exits.extend(ended);
            pending.exits.truncate(limits::TASKS_PER_NODE);
        } else {
            self.server.agents.exits.push(self.agent.node, ended);
        }
        if matches!(node.status, NodeStatus::Lost { index } if index <= heartbeat.settled)
            && node.attempts.is_empty()
        {
            pending.settled = Some(heartbeat.settled);
        }
        if let Some(saved) =
            heartbeat.logs_saved.filter(|saved| node.drain_awaiting_logs() == Some(saved.drain))
        {
            let unsaved = saved.unsaved.as_deref();
            unsaved.map_or(Ok(()), |unsaved| check_text("what is unsaved", unsaved))?;
            pending.drained = Some((saved.drain, unsaved.map(Name::from)));
        }
        for picked in heartbeat.gang_ports.into_iter().take(limits::TASKS_PER_NODE) {
            if let Some(fact) = gangs::parse_ports(&state, node, picked)? {
                pending.gang_ports.insert(picked.attempt.unwrap_or_default().into(), fact);
                self.has_gang_ports.notify_one();
            }
        }
        pending.sent_at = Some(heartbeat.sent_at);
        if node.period_needing_leases().is_some() {
            self.wants_lease.notify_one();
        }
        if !pending.exits.is_empty()
            || pending.settled.is_some()
            || pending.health.is_some()
            || pending.drained.is_some()
        {
            self.has_reports.notify_one();
        }
        Ok(())
    }

    /// A report that fails to commit is dropped. The agent repeats it until its desired state reflects it.
    async fn commit_reports(&self) -> Result<Infallible> {
        loop {
            self.has_reports.notified().await;
            let (health, exits, settled, drained) = {
                let mut pending = self.pending.lock();
                (
                    pending.health.take(),
                    std::mem::take(&mut pending.exits),
                    pending.settled.take(),
                    pending.drained.take(),
                )
            };
            let health = health.map(|fault| Command::Health { node: self.agent.node, fault });
            let rejoined = settled.map(|settled| Command::NodeRejoined { node: self.agent.node, settled });
            let drained =
                drained.map(|(drain, unsaved)| Command::Drained { node: self.agent.node, drain, unsaved });
            for command in [health, rejoined, drained].into_iter().flatten() {
                if let Err(error) = self.server.commit(&command).await {
                    tracing::debug!(node = %self.agent.node, cause = error.message, "a report was not committed");
                }
            }
            self.server.agents.exits.push(self.agent.node, exits);
        }
    }

    /// The agent repeats these too. Gangs wait for them, so they do not queue behind other reports.
    async fn commit_gang_ports(&self) -> Result<Infallible> {
        loop {
            self.has_gang_ports.notified().await;
            let facts = Vec::from_iter(std::mem::take(&mut self.pending.lock().gang_ports).into_values());
            let commit = |fact| async move {
                if let Err(error) = self.server.commit(&Command::Fact(fact)).await {
                    tracing::debug!(node = %self.agent.node, cause = error.message, "a gang's ports were not committed");
                }
            };
            stream::iter(facts).for_each_concurrent(PORT_COMMITS_AT_ONCE, commit).await;
        }
    }

    async fn renew_leases(&self, outbound: &Outbound) -> Result<Infallible> {
        loop {
            self.wants_lease.notified().await;
            let Some(period) = self.node_in(&self.server.state())?.period_needing_leases() else { continue };
            let Some(sent_at) = self.pending.lock().sent_at.take() else { continue };
            if self.server.agents.renewals.request(period).await {
                let message = Some(server_message::Message::Lease(proto::Lease { sent_at }));
                // If the agent has disconnected, `send_updates` ends the session.
                let _ = outbound.send(Ok(ServerMessage { message })).await;
            }
        }
    }

    async fn send_updates(
        &self,
        outbound: &Outbound,
        changed: &Notify,
        mut reads: mpsc::Receiver<OutputRead>,
        mut steps: mpsc::Receiver<proto::StepRequest>,
    ) -> Result<Infallible> {
        let reserve_slot =
            async || outbound.reserve().await.map_err(|_| Error::unavailable("the agent has gone"));
        let wrap = |message| Ok(ServerMessage { message: Some(message) });
        let heartbeat_ms = millis(self.server.config.heartbeat).try_into().unwrap_or(u32::MAX);
        let welcome = proto::Welcome {
            cluster: self.agent.cluster.clone(),
            heartbeat_ms,
            node: self.agent.node.0,
            cluster_version: self.agent.cluster_version,
        };
        reserve_slot().await?.send(wrap(server_message::Message::Welcome(welcome)));
        let mut desired = DesiredState::default();
        let mut last_read = 0;
        changed.notify_one();
        loop {
            let slot = reserve_slot().await?;
            tokio::select! {
                biased;
                () = changed.notified() => {
                    let state = self.server.state();
                    let node = self.node_in(&state)?;
                    self.server.check_token(&state, &self.token)?;
                    // The last heartbeat is enough to request a lease, so a new attempt need not wait for the
                    // next one.
                    if node.period_needing_leases().is_some() {
                        self.wants_lease.notify_one();
                    }
                    if let Some(view) = desired.next(&self.server, &state, node).await {
                        slot.send(wrap(server_message::Message::View(view)));
                    }
                }
                () = desired.until_due() => changed.notify_one(),
                read = reads.recv() => {
                    let (request, reader) = read.ok_or_else(|| Error::aborted("the agent has opened another stream"))?;
                    last_read += 1;
                    let mut pending = self.pending.lock();
                    pending.reads.retain(|_, reader| !reader.is_closed());
                    pending.reads.insert(last_read, reader);
                    slot.send(wrap(server_message::Message::Output(proto::OutputRequest { id: last_read, ..request })));
                }
                // Steps come last, so that they delay no desired state.
                Some(request) = steps.recv() => slot.send(wrap(server_message::Message::Step(request))),
            }
        }
    }

    /// An unready server may be unable to relay heartbeats to the leader, so the agent should connect to
    /// another.
    async fn disconnect_when_unready(&self) -> Result<Infallible> {
        let why = self.server.readiness.until_agents_must_leave().await;
        tokio::time::sleep(self.server.disconnect_window().mul_f64(rand::random())).await;
        Err(why.into())
    }

    fn node_in<'a>(&self, state: &'a State) -> Result<&'a Arc<Node>> {
        match state.nodes().get(self.agent.node) {
            Some(node) if node.spec.incarnation == self.agent.incarnation => Ok(node),
            Some(_) => Err(Error::aborted("another agent has taken the node's name")),
            None if state.nodes().name_of(self.agent.node).is_some() => Err(removed()),
            None => Err(Error::aborted("the cluster no longer knows the node")),
        }
    }
}

pub fn removed() -> Error {
    Error::not_found("an admin has removed this node; start the agent again to join as a new one")
}
