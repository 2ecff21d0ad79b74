//! One agent's stream, once it has been greeted.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use allot_api::millis;
use allot_api::proto::{self, AgentMessage, OutputReply, ServerMessage, agent_message, server_message};
use allot_model::{Name, NodeId, check_text, limits};
use allot_state::{Command, Exit, Incarnation, Node, NodeStatus, State, Token};
use tokio::sync::{Notify, mpsc, oneshot};
use tonic::Streaming;

use super::exits;
use super::greeting::removed;
use super::registry::OutputRead;
use super::view::Views;
use crate::auth::check_token;
use crate::error::{Error, Result};
use crate::server::Server;

type Outbound = mpsc::Sender<Result<ServerMessage, tonic::Status>>;

pub(super) struct Session {
    server: Arc<Server>,
    token: Arc<Token>,
    /// The id by which the agent knows it.
    cluster: String,
    node: NodeId,
    incarnation: Incarnation,
    pending: Mutex<Pending>,
    has_reports: Notify,
    /// Rung when the node has attempts that run under a lease, and a newer one may be had.
    wants_lease: Notify,
}

#[derive(Default)]
struct Pending {
    /// Those that wait until the log has the node's fault, or the tasks that met it would be sent straight back.
    exits: Vec<Exit>,
    settled: Option<u64>,
    /// The node's fault or its lack of one, where that is news.
    health: Option<Option<Name>>,
    /// The drain whose output is saved, and what is not.
    drained: Option<(u64, Option<Name>)>,
    /// Of the newest heartbeat, unless a lease has been asked for on it.
    sent_at: Option<u64>,
    /// For the agent to answer.
    reads: HashMap<u64, oneshot::Sender<OutputReply>>,
}

impl Session {
    pub(super) fn new(
        server: Arc<Server>,
        token: Arc<Token>,
        cluster: String,
        node: NodeId,
        incarnation: Incarnation,
    ) -> Self {
        let has_reports = Notify::new();
        let wants_lease = Notify::new();
        Self {
            server,
            token,
            cluster,
            node,
            incarnation,
            pending: Mutex::default(),
            has_reports,
            wants_lease,
        }
    }

    /// Returns why the stream ended. The parts run side by side, so neither a slow commit nor a
    /// slow agent holds up heartbeats.
    pub(super) async fn run(self, inbound: Streaming<AgentMessage>, outbound: &Outbound) -> Error {
        let (registration, reads) = self.server.sessions.register(self.node);
        let Err(error) = tokio::select! {
            ended = self.listen(inbound) => ended,
            ended = self.speak(outbound, &registration.changed, reads) => ended,
            ended = self.commit_reports() => ended,
            ended = self.renew_leases(outbound) => ended,
            ended = self.release() => ended,
        };
        error
    }

    async fn listen(&self, mut inbound: Streaming<AgentMessage>) -> Result<Infallible> {
        loop {
            let message = tokio::time::timeout(self.server.config.node_timeout, inbound.message()).await;
            let message = message.map_err(|_| Error::unavailable("no heartbeat came"))??;
            match message.ok_or_else(|| Error::unavailable("the agent closed its stream"))?.message {
                Some(agent_message::Message::Heartbeat(heartbeat)) => self.hear(heartbeat)?,
                Some(agent_message::Message::Output(reply)) => {
                    if let Some(reader) = self.pending().reads.remove(&reply.id) {
                        let _ = reader.send(reply);
                    }
                }
                Some(agent_message::Message::Hello(_)) => {
                    return Err(Error::invalid_argument("a second Hello"));
                }
                // From a later release.
                None => {}
            }
        }
    }

    fn hear(&self, heartbeat: proto::Heartbeat) -> Result<()> {
        let state = self.server.state();
        check_token(&state, &self.token)?;
        let Ok(node) = self.node_in(&state) else { return Ok(()) };
        self.server.sessions.note_heartbeat(self.node);
        let fault = heartbeat.fault.as_deref();
        fault.map_or(Ok(()), |fault| check_text("the fault", fault))?;
        let mut pending = self.pending();
        pending.health = (node.fault.as_deref() != fault).then(|| fault.map(Name::from));
        // An agent knows only of attempts that this copy has had, so one that is not in it has ended.
        let mut ended = Vec::new();
        for exit in heartbeat.exits.iter().take(limits::TASKS_PER_NODE) {
            let exit = exits::read(exit)?;
            ended.extend(node.attempts.contains_key(&exit.attempt).then_some(exit));
        }
        if pending.health.is_some() {
            pending.exits.extend(ended);
            pending.exits.truncate(limits::TASKS_PER_NODE);
        } else {
            self.server.sessions.exits.post(self.node, ended);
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

    /// A report that fails is not kept: the agent sends it again until a view shows it.
    async fn commit_reports(&self) -> Result<Infallible> {
        loop {
            self.has_reports.notified().await;
            let (health, exits, settled, drained) = {
                let mut pending = self.pending();
                (
                    pending.health.take(),
                    std::mem::take(&mut pending.exits),
                    pending.settled.take(),
                    pending.drained.take(),
                )
            };
            let health = health.map(|fault| Command::Health { node: self.node, fault });
            let back = settled.map(|settled| Command::NodeRejoined { node: self.node, settled });
            let drained =
                drained.map(|(drain, unsaved)| Command::Drained { node: self.node, drain, unsaved });
            for command in [health, back, drained].into_iter().flatten() {
                if let Err(error) = self.server.commit(&command).await {
                    tracing::debug!(node = %self.node, cause = error.message, "a report was not committed");
                }
            }
            self.server.sessions.exits.post(self.node, exits);
        }
    }

    async fn renew_leases(&self, outbound: &Outbound) -> Result<Infallible> {
        loop {
            self.wants_lease.notified().await;
            let Some(spell) = self.node_in(&self.server.state())?.period_needing_leases() else { continue };
            let Some(sent_at) = self.pending().sent_at.take() else { continue };
            if self.server.sessions.renewals.ask(spell).await {
                let message = Some(server_message::Message::Lease(proto::Lease { sent_at }));
                // If the agent has gone, `speak` says so.
                let _ = outbound.send(Ok(ServerMessage { message })).await;
            }
        }
    }

    async fn speak(
        &self,
        outbound: &Outbound,
        changed: &Notify,
        mut reads: mpsc::Receiver<OutputRead>,
    ) -> Result<Infallible> {
        let room = async || outbound.reserve().await.map_err(|_| Error::unavailable("the agent has gone"));
        let wrap = |message| Ok(ServerMessage { message: Some(message) });
        let heartbeat_ms = millis(self.server.config.heartbeat).try_into().unwrap_or(u32::MAX);
        let welcome = proto::Welcome { cluster: self.cluster.clone(), heartbeat_ms, node: self.node.0 };
        room().await?.send(wrap(server_message::Message::Welcome(welcome)));
        let mut views = Views::default();
        let mut last_read = 0;
        changed.notify_one();
        loop {
            let slot = room().await?;
            tokio::select! {
                biased;
                () = changed.notified() => {
                    let state = self.server.state();
                    let node = self.node_in(&state)?;
                    check_token(&state, &self.token)?;
                    // The last heartbeat will do, so a new attempt need not wait for the next.
                    if node.period_needing_leases().is_some() {
                        self.wants_lease.notify_one();
                    }
                    if let Some(mut view) = views.next(&state, node) {
                        self.server.add_values(&state, &mut view).await;
                        slot.send(wrap(server_message::Message::View(view)));
                    }
                }
                read = reads.recv() => {
                    let (request, reader) = read.ok_or_else(|| Error::aborted("the agent has opened another stream"))?;
                    last_read += 1;
                    let mut pending = self.pending();
                    pending.reads.retain(|_, reader| !reader.is_closed());
                    pending.reads.insert(last_read, reader);
                    slot.send(wrap(server_message::Message::Output(proto::OutputRequest { id: last_read, ..request })));
                }
            }
        }
    }

    /// Heartbeats that end at an unready server may not reach a leader, so the agent is better off elsewhere.
    async fn release(&self) -> Result<Infallible> {
        let why = self.server.readiness.until_agents_must_leave().await;
        tokio::time::sleep(self.server.disconnect_window().mul_f64(rand::random())).await;
        Err(why.into())
    }

    fn node_in<'a>(&self, state: &'a State) -> Result<&'a Arc<Node>> {
        match state.nodes().get(self.node) {
            Some(node) if node.spec.incarnation == self.incarnation => Ok(node),
            Some(_) => Err(Error::aborted("another agent has taken the node's name")),
            None if state.nodes().name_of(self.node).is_some() => Err(removed()),
            None => Err(Error::aborted("the cluster no longer knows the node")),
        }
    }

    fn pending(&self) -> MutexGuard<'_, Pending> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
