//! What the parts of a running server share.

use std::sync::Arc;

use allot_model::limits;
use allot_policy::{Planner, Retention};
use allot_raft::Replica;
use allot_scheduler::{Scheduler, Settings};
use allot_state::{Command, Reply, State, codec};
use tokio::sync::{Mutex, Semaphore, watch};

use crate::Config;
use crate::agents::Sessions;
use crate::auth::Shares;
use crate::blobs::BlobStore;
use crate::consistency::ConsistencyChecks;
use crate::error::{Error, Result, Unready};
use crate::events::EventLog;
use crate::history::History;
use crate::leadership::LocalLog;
use crate::metrics::EventCounters;
use crate::outlook::Outlook;
use crate::readiness::Readiness;
use crate::service::AdapterVersions;
use crate::values::ListPieces;

pub(crate) struct Server {
    pub(crate) config: Config,
    pub(crate) replica: Replica,
    pub(crate) states: watch::Receiver<Arc<State>>,
    pub(crate) events: Arc<EventLog>,
    pub(crate) consistency_checks: ConsistencyChecks,
    pub(crate) scheduler: Scheduler,
    pub(crate) sessions: Sessions,
    pub(crate) blobs: Arc<BlobStore>,
    /// Works out shares and reasons for those who ask. It catches up only then, and never places a task.
    pub(crate) observer: Arc<Mutex<Planner>>,
    pub(crate) readiness: Arc<Readiness>,
    /// Those that came with a token.
    pub(crate) calls: Semaphore,
    pub(crate) shares: Shares,
    pub(crate) adapter_versions: AdapterVersions,
    pub(crate) outlook: Outlook,
    pub(crate) list_pieces: ListPieces,
    pub(crate) history: Arc<History>,
    pub(crate) counts: EventCounters,
}

impl Server {
    pub(crate) fn new(
        config: Config,
        replica: Replica,
        states: watch::Receiver<Arc<State>>,
        events: Arc<EventLog>,
        consistency_checks: ConsistencyChecks,
        counts: EventCounters,
        blobs: Arc<BlobStore>,
    ) -> Self {
        let settings = Settings {
            name: config.name.as_str().into(),
            node_timeout: config.node_timeout,
            providers: config.providers.clone().into(),
            retention: Retention { age: config.keep_jobs_for, count: Retention::DEFAULT_COUNT },
        };
        Self {
            scheduler: Scheduler::new(
                Arc::new(LocalLog { replica: replica.clone(), states: states.clone() }),
                states.clone(),
                settings,
            ),
            readiness: Arc::new(Readiness::new(replica.clone(), states.clone())),
            config,
            replica,
            states,
            events,
            consistency_checks,
            blobs,
            sessions: Sessions::default(),
            observer: Arc::default(),
            calls: Semaphore::new(limits::CALLS as usize),
            shares: Shares::default(),
            adapter_versions: AdapterVersions::default(),
            outlook: Outlook::default(),
            list_pieces: ListPieces::default(),
            history: Arc::default(),
            counts,
        }
    }

    /// This server's copy, which may lag.
    pub(crate) fn state(&self) -> Arc<State> {
        self.states.borrow().clone()
    }

    /// A state that holds every change acknowledged, by any server, before this call.
    pub(crate) async fn fresh_state(&self) -> Result<Arc<State>> {
        self.readiness.with_quorum(self.replica.read_barrier()).await?;
        Some(self.state())
            .filter(|state| state.is_bootstrapped())
            .ok_or_else(|| Unready::NotBootstrapped.into())
    }

    /// Puts a command through the log, by way of the leader. This server's copy may not show it yet.
    pub(crate) async fn commit(&self, command: &Command) -> Result<Reply> {
        let proposal =
            codec::encode_command(self.state().version(), command).map_err(|error| match error {
                codec::Error::TooNew(_) => Error::failed_precondition(error),
                _ => Error::invalid_argument(error),
            })?;
        let applied = self.readiness.with_quorum(self.replica.propose(proposal.into())).await?;
        let answer = codec::decode_result(&applied.reply).map_err(Error::internal)?;
        answer.map_err(|rejection| Error::rejected(rejection, &self.state()))
    }
}
