//! Simulated agents. Each sends heartbeats on a real stream, but starts no process: a task is only a timer.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allot_api::proto::agents_client::AgentsClient;
use allot_api::proto::{self, AgentMessage, agent_message, server_message};
use allot_model::{AttemptId, DEFAULT_POOL, End, JobId, format};
use allot_sim::Workload;
use allot_tls::{Connector, Trust};
use anyhow::{Result, bail};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Channel, Endpoint};

use crate::target::Target;

const JOINING_AT_ONCE: usize = 100;
const REDIAL_AFTER: Duration = Duration::from_millis(500);
const DIAL_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Counters {
    /// Attempts whose exit is committed, as shown by their removal from the agent's desired state.
    pub placements: AtomicU64,
    /// The attempts in `placements` whose tasks will not run again.
    pub finished: AtomicU64,
    pub running: AtomicU64,
    /// When an agent received each job's first task.
    pub first_starts: Mutex<HashMap<JobId, Instant>>,
}

/// What every simulated task does.
#[derive(Clone, Copy)]
pub struct Tasks {
    pub mean_run: Duration,
    /// Whether a task prints a line, which travels with its exit.
    pub prints: bool,
}

/// Starts the agents, and returns once all have joined. An agent's task ends only if the agent fails.
pub async fn start(
    target: &Target<'_>,
    nodes: u32,
    per_connection: u32,
    tasks: Tasks,
) -> Result<(JoinSet<Result<()>>, Arc<Counters>)> {
    let counters = Arc::<Counters>::default();
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let connect = |url: &str| {
        let connector = Connector { trust: Trust::default(), timeout: Duration::from_secs(10) };
        Ok(Endpoint::from_shared(url.to_owned())?.connect_with_connector_lazy(connector))
    };
    let channels =
        (0..nodes.div_ceil(per_connection)).map(|_| target.client.servers().map(connect).collect());
    let channels = channels.collect::<Result<Vec<Arc<[_]>>>>()?;
    let join = async |number: u32| {
        let next_server = (number / per_connection) as usize;
        let authorization = format!("Bearer {}", target.token).parse()?;
        let mut dialer =
            Dialer { servers: channels[next_server].clone(), next_server, authorization, number };
        let connection = dialer.dial().await?;
        let counters = counters.clone();
        let attempts = BTreeMap::new();
        let due = BTreeSet::new();
        anyhow::Ok(Agent { dialer, connection, tasks, attempts, due, log_index: 0, counters })
    };
    let mut agents = JoinSet::new();
    let mut joining = stream::iter(0..nodes).map(join).buffered(JOINING_AT_ONCE);
    while let Some(agent) = joining.next().await {
        agents.spawn(agent?.run());
    }
    Ok((agents, counters.clone()))
}

/// Returns what a task of the job prints, if it prints.
pub fn printed_line(job: JobId) -> String {
    format!("job {job} has finished its work\n")
}

struct Dialer {
    servers: Arc<[Channel]>,
    next_server: usize,
    authorization: AsciiMetadataValue,
    number: u32,
}

struct AgentStream {
    outbound: mpsc::Sender<AgentMessage>,
    inbound: Streaming<proto::ServerMessage>,
    heartbeat: Duration,
}

impl Dialer {
    /// Tries the servers in turn until one accepts the stream.
    async fn dial(&mut self) -> Result<AgentStream> {
        let deadline = Instant::now() + DIAL_FOR;
        loop {
            self.next_server += 1;
            match self.open(self.servers[self.next_server % self.servers.len()].clone()).await {
                Err(_) if Instant::now() < deadline => sleep(REDIAL_AFTER.mul_f64(rand::random())).await,
                outcome => return outcome,
            }
        }
    }

    async fn open(&self, server: Channel) -> Result<AgentStream> {
        let hello = proto::Hello {
            name: format!("n{:05}", self.number),
            pool: DEFAULT_POOL.into(),
            labels: [("rack".into(), format!("r{}", self.number / 40))].into(),
            capacity: Some((&Workload::node(self.number)).into()),
            directory_id: self.number.into(),
            boot_id: "simulated".into(),
            version: format::LATEST,
            ..Default::default()
        };
        let (outbound, messages) = mpsc::channel(1);
        outbound.send(AgentMessage { message: Some(agent_message::Message::Hello(hello)) }).await?;
        let mut request = tonic::Request::new(ReceiverStream::new(messages));
        request.metadata_mut().insert("authorization", self.authorization.clone());
        let mut inbound = AgentsClient::new(server).attend(request).await?.into_inner();
        let first = inbound.message().await?.and_then(|first| first.message);
        let Some(server_message::Message::Welcome(welcome)) = first else {
            bail!("a server sent no welcome");
        };
        Ok(AgentStream { outbound, inbound, heartbeat: Duration::from_millis(welcome.heartbeat_ms.into()) })
    }
}

struct Agent {
    dialer: Dialer,
    connection: AgentStream,
    tasks: Tasks,
    /// Every attempt in the desired state, with its end time and exit reason.
    attempts: BTreeMap<AttemptId, (Instant, End)>,
    due: BTreeSet<(Instant, AttemptId)>,
    /// The log index of the latest desired state.
    log_index: u64,
    counters: Arc<Counters>,
}

impl Agent {
    async fn run(mut self) -> Result<()> {
        let mut next_heartbeat = Instant::now() + self.connection.heartbeat.mul_f64(rand::random());
        loop {
            let wake = self.due.first().map_or(next_heartbeat, |(time, _)| next_heartbeat.min(*time));
            tokio::select! {
                biased;
                message = self.connection.inbound.message() => match message.ok().flatten().map(|it| it.message) {
                    Some(Some(server_message::Message::View(view))) => self.apply_desired_state(view)?,
                    Some(_) => {}
                    None => {
                        sleep(REDIAL_AFTER.mul_f64(rand::random())).await;
                        self.connection = self.dialer.dial().await?;
                    }
                },
                () = sleep_until(wake) => {
                    let is_periodic = Instant::now() >= next_heartbeat;
                    if is_periodic {
                        next_heartbeat = Instant::now() + self.connection.heartbeat;
                    }
                    self.report(is_periodic).await;
                }
            }
        }
    }

    fn apply_desired_state(&mut self, view: proto::View) -> Result<()> {
        self.log_index = view.index;
        let mut removed = Vec::from_iter(view.removed.into_iter().map(AttemptId::from));
        if view.base.is_none() {
            let kept =
                BTreeSet::from_iter(view.assigned.iter().filter_map(|it| it.attempt).map(AttemptId::from));
            removed.extend(self.attempts.keys().filter(|id| !kept.contains(id)));
        }
        for id in removed {
            let Some((time, end)) = self.attempts.remove(&id) else { continue };
            let was_reported = !self.due.remove(&(time, id));
            self.counters.placements.fetch_add(was_reported.into(), Relaxed);
            self.counters.finished.fetch_add((was_reported && end.is_success()).into(), Relaxed);
            self.counters.running.fetch_sub(1, Relaxed);
        }
        for assignment in view.assigned {
            let id: AttemptId = allot_api::required(assignment.attempt, "attempt")?;
            if id.task.index == 0 {
                self.counters.first_starts.lock().entry(id.task.job).or_insert_with(Instant::now);
            }
            let now = Instant::now();
            let (end_time, end) = match assignment.stop {
                Some(stop) => (now, allot_api::required(stop.end, "end")?),
                None if self.attempts.contains_key(&id) => continue,
                None => (now + self.tasks.mean_run.mul_f64(rand::random_range(0.0..2.0)), End::Exited(0)),
            };
            match self.attempts.insert(id, (end_time, end)) {
                Some((time, _)) => _ = self.due.remove(&(time, id)),
                None => _ = self.counters.running.fetch_add(1, Relaxed),
            }
            self.due.insert((end_time, id));
        }
        Ok(())
    }

    /// Reports exits as a real agent does. Each exit is sent at once, and each periodic heartbeat repeats the
    /// exits that the desired state does not reflect yet.
    async fn report(&mut self, is_periodic: bool) {
        let now = Instant::now();
        let mut ended = Vec::new();
        while self.due.first().is_some_and(|(time, _)| *time <= now) {
            ended.extend(self.due.pop_first().map(|(_, id)| id));
        }
        if is_periodic {
            ended = self.attempts.iter().filter(|(_, (time, _))| *time <= now).map(|(id, _)| *id).collect();
        }
        let log = |id: AttemptId| proto::InlineLog {
            stdout: printed_line(id.task.job).into(),
            ..Default::default()
        };
        let exit = |id: AttemptId| proto::Exit {
            log: self.tasks.prints.then(|| log(id)),
            attempt: Some(id.into()),
            end: self.attempts.get(&id).map(|(_, end)| (*end).into()),
            spent: None,
        };
        let heartbeat = proto::Heartbeat {
            exits: ended.into_iter().map(exit).collect(),
            settled: self.log_index,
            ..Default::default()
        };
        let message = Some(agent_message::Message::Heartbeat(heartbeat));
        // If the stream has closed, `run` finds that out when it next reads from it.
        let _ = self.connection.outbound.send(AgentMessage { message }).await;
    }
}
