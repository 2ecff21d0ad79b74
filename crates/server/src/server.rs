//! The state that all the parts of a running server share.

use std::sync::Arc;

use allot_model::limits;
use allot_policy::Retention;
use allot_raft::Replica;
use allot_scheduler::{Scheduler, Settings};
use allot_state::{Command, Reply, State, codec};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout_at};

use crate::Config;
use crate::adapter_versions::AdapterVersions;
use crate::agents::Sessions;
use crate::blobs::BlobStore;
use crate::call_limits::CallLimits;
use crate::consistency::ConsistencyChecks;
use crate::error::{Error, Result, Unready};
use crate::events::EventLog;
use crate::history::History;
use crate::leadership::LocalLog;
use crate::list_cache::ListCache;
use crate::metrics::EventCounters;
use crate::observer::Observer;
use crate::readiness::{Phase, Readiness};

pub(crate) struct Server {
    pub(crate) config: Config,
    pub(crate) replica: Replica,
    pub(crate) states: watch::Receiver<Arc<State>>,
    pub(crate) events: Arc<EventLog>,
    pub(crate) consistency_checks: ConsistencyChecks,
    pub(crate) scheduler: Scheduler,
    pub(crate) sessions: Sessions,
    pub(crate) blobs: Arc<BlobStore>,
    pub(crate) observer: Arc<Observer>,
    pub(crate) readiness: Arc<Readiness>,
    /// Has one permit for each call with a token that may be open on this server.
    pub(crate) open_calls: Semaphore,
    pub(crate) call_limits: CallLimits,
    pub(crate) adapter_versions: AdapterVersions,
    pub(crate) list_cache: ListCache,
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
            observer: Arc::new(Observer::new(states.clone())),
            config,
            replica,
            states,
            events,
            consistency_checks,
            blobs,
            sessions: Sessions::default(),
            open_calls: Semaphore::new(limits::CALLS as usize),
            call_limits: CallLimits::default(),
            adapter_versions: AdapterVersions::default(),
            list_cache: ListCache::default(),
            history: Arc::default(),
            counts,
        }
    }

    /// Returns this server's copy of the state, which may lag.
    pub(crate) fn state(&self) -> Arc<State> {
        self.states.borrow().clone()
    }

    /// Returns a state that has every change that any server acknowledged before this call.
    pub(crate) async fn fresh_state(&self) -> Result<Arc<State>> {
        self.readiness.with_quorum(self.replica.read_barrier()).await?;
        let state = self.state();
        if state.is_bootstrapped() { Ok(state) } else { Err(Unready::NotBootstrapped.into()) }
    }

    /// For a long poll: waits for a new state. Returns false at the deadline, or when the server is stopping.
    pub(crate) async fn next_state(
        &self,
        states: &mut watch::Receiver<Arc<State>>,
        deadline: Instant,
    ) -> bool {
        tokio::select! {
            biased;
            () = self.readiness.reaches(Phase::FinishingCalls) => false,
            changed = timeout_at(deadline, states.changed()) => matches!(changed, Ok(Ok(()))),
        }
    }

    pub(crate) fn cluster_id(&self) -> Result<String> {
        Ok(self.replica.cluster().ok_or(Unready::NotBootstrapped)?.to_string())
    }

    /// Commits a command through the leader. This server's copy of the state may not show it yet.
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
