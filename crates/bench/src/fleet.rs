//! Simulated agents. Each has a real stream and heartbeats on it, but runs nothing: a task only waits for its time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use allot_api::proto::agents_client::AgentsClient;
use allot_api::proto::{self, AgentMessage, agent_message, server_message};
use allot_model::{AttemptId, DEFAULT_POOL, End, JobId};
use allot_sim::Workload;
use allot_tls::{Connector, Trust};
use anyhow::{Result, bail};
use futures_util::{StreamExt, stream};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Channel, Endpoint};

use crate::Site;

const JOINING_AT_ONCE: usize = 100;
const REDIAL_AFTER: Duration = Duration::from_millis(500);
const DIAL_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Tally {
    /// Attempts whose exit a view has shown to be committed.
    pub placements: AtomicU64,
    /// Those of them whose tasks will not run again.
    pub finished: AtomicU64,
    pub running: AtomicU64,
    first_starts: Mutex<HashMap<JobId, Instant>>,
}

impl Tally {
    /// When an agent heard of each job's first task.
    pub fn first_starts(&self) -> MutexGuard<'_, HashMap<JobId, Instant>> {
        self.first_starts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Returns once all have joined. An agent ends only with an error.
pub async fn start(
    site: &Site<'_>,
    (nodes, per_connection): (u32, u32),
    mean_run: Duration,
    tally: &Arc<Tally>,
) -> Result<JoinSet<Result<()>>> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let connect = |url: &str| {
        let connector = Connector { trust: Trust::default(), timeout: Duration::from_secs(10) };
        Ok(Endpoint::from_shared(url.to_owned())?.connect_with_connector_lazy(connector))
    };
    let channels = (0..nodes.div_ceil(per_connection)).map(|_| site.client.servers().map(connect).collect());
    let channels = channels.collect::<Result<Vec<Arc<[_]>>>>()?;
    let join = async |number: u32| {
        let turn = (number / per_connection) as usize;
        let authorization = format!("Bearer {}", site.token).parse()?;
        let mut dialer = Dialer { servers: channels[turn].clone(), turn, authorization, number };
        let line = dialer.dial().await?;
        let tally = tally.clone();
        let (attempts, due) = Default::default();
        anyhow::Ok(Agent { dialer, line, mean_run, attempts, due, settled: 0, tally })
    };
    let mut agents = JoinSet::new();
    let mut joining = stream::iter(0..nodes).map(join).buffered(JOINING_AT_ONCE);
    while let Some(agent) = joining.next().await {
        agents.spawn(agent?.run());
    }
    Ok(agents)
}

struct Dialer {
    servers: Arc<[Channel]>,
    turn: usize,
    authorization: AsciiMetadataValue,
    number: u32,
}

struct Line {
    outbound: mpsc::Sender<AgentMessage>,
    inbound: Streaming<proto::ServerMessage>,
    heartbeat: Duration,
}

impl Dialer {
    /// Tries one server after another.
    async fn dial(&mut self) -> Result<Line> {
        let deadline = Instant::now() + DIAL_FOR;
        loop {
            self.turn += 1;
            match self.open(self.servers[self.turn % self.servers.len()].clone()).await {
                Err(_) if Instant::now() < deadline => sleep(REDIAL_AFTER.mul_f64(rand::random())).await,
                outcome => return outcome,
            }
        }
    }

    async fn open(&self, server: Channel) -> Result<Line> {
        let hello = proto::Hello {
            name: format!("n{:05}", self.number),
            pool: DEFAULT_POOL.into(),
            labels: [("rack".into(), format!("r{}", self.number / 40))].into(),
            capacity: Some((&Workload::node(self.number)).into()),
            directory_id: self.number.into(),
            boot_id: "simulated".into(),
            ..Default::default()
        };
        let (outbound, messages) = mpsc::channel(1);
        outbound.send(AgentMessage { message: Some(agent_message::Message::Hello(hello)) }).await?;
        let mut request = tonic::Request::new(ReceiverStream::new(messages));
        request.metadata_mut().insert("authorization", self.authorization.clone());
        let mut inbound = AgentsClient::new(server).attend(request).await?.into_inner();
        let Some(server_message::Message::Welcome(welcome)) =
            inbound.message().await?.and_then(|first| first.message)
        else {
            bail!("a server sent no welcome");
        };
        Ok(Line { outbound, inbound, heartbeat: Duration::from_millis(welcome.heartbeat_ms.into()) })
    }
}

struct Agent {
    dialer: Dialer,
    line: Line,
    mean_run: Duration,
    /// Every attempt in the view, with when and how it ends.
    attempts: BTreeMap<AttemptId, (Instant, End)>,
    due: BTreeSet<(Instant, AttemptId)>,
    /// The index of its view.
    settled: u64,
    tally: Arc<Tally>,
}

impl Agent {
    async fn run(mut self) -> Result<()> {
        let mut next_beat = Instant::now() + self.line.heartbeat.mul_f64(rand::random());
        loop {
            let wake = self.due.first().map_or(next_beat, |(time, _)| next_beat.min(*time));
            tokio::select! {
                biased;
                message = self.line.inbound.message() => match message.ok().flatten().map(|it| it.message) {
                    Some(Some(server_message::Message::View(view))) => self.follow(view)?,
                    Some(_) => {}
                    None => {
                        sleep(REDIAL_AFTER.mul_f64(rand::random())).await;
                        self.line = self.dialer.dial().await?;
                    }
                },
                () = sleep_until(wake) => {
                    let is_beat = Instant::now() >= next_beat;
                    if is_beat {
                        next_beat = Instant::now() + self.line.heartbeat;
                    }
                    self.report(is_beat).await;
                }
            }
        }
    }

    fn follow(&mut self, view: proto::View) -> Result<()> {
        self.settled = view.index;
        let mut removed = Vec::from_iter(view.removed.into_iter().map(AttemptId::from));
        if view.base.is_none() {
            let kept =
                BTreeSet::from_iter(view.assigned.iter().filter_map(|it| it.attempt).map(AttemptId::from));
            removed.extend(self.attempts.keys().filter(|id| !kept.contains(id)));
        }
        for id in removed {
            let Some((time, end)) = self.attempts.remove(&id) else { continue };
            let was_reported = !self.due.remove(&(time, id));
            self.tally.placements.fetch_add(was_reported.into(), Relaxed);
            self.tally.finished.fetch_add((was_reported && end.is_success()).into(), Relaxed);
            self.tally.running.fetch_sub(1, Relaxed);
        }
        for assignment in view.assigned {
            let id: AttemptId = allot_api::required(assignment.attempt, "attempt")?;
            if id.task.index == 0 {
                self.tally.first_starts().entry(id.task.job).or_insert_with(Instant::now);
            }
            let fate = match assignment.stop {
                Some(stop) => (Instant::now(), allot_api::required(stop.end, "end")?),
                None if self.attempts.contains_key(&id) => continue,
                None => {
                    (Instant::now() + self.mean_run.mul_f64(rand::random_range(0.0..2.0)), End::Exited(0))
                }
            };
            match self.attempts.insert(id, fate) {
                Some((time, _)) => _ = self.due.remove(&(time, id)),
                None => _ = self.tally.running.fetch_add(1, Relaxed),
            }
            self.due.insert((fate.0, id));
        }
        Ok(())
    }

    /// As a real agent does: each exit at once, and with each beat all that no view has shown yet.
    async fn report(&mut self, is_beat: bool) {
        let now = Instant::now();
        let mut ended = Vec::new();
        while self.due.first().is_some_and(|(time, _)| *time <= now) {
            ended.extend(self.due.pop_first().map(|(_, id)| id));
        }
        if is_beat {
            ended = self.attempts.iter().filter(|(_, (time, _))| *time <= now).map(|(id, _)| *id).collect();
        }
        let exit = |id: AttemptId| proto::Exit {
            attempt: Some(id.into()),
            end: self.attempts.get(&id).map(|(_, end)| (*end).into()),
            spent: None,
        };
        let heartbeat = proto::Heartbeat {
            exits: ended.into_iter().map(exit).collect(),
            settled: self.settled,
            ..Default::default()
        };
        let message = Some(agent_message::Message::Heartbeat(heartbeat));
        // If the stream has closed, its other half says so.
        let _ = self.line.outbound.send(AgentMessage { message }).await;
    }
}
