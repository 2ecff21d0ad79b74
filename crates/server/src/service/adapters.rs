//! Serving adapters: their tenures, their moves, and what they are shown.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use allot_api::{proto, required};
use allot_model::{Application, Move, Name, limits};
use allot_state::{AdapterChange, Change, Rejection, Reply, State};
use tokio::time::Instant;

use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::server::Server;

const SHOWN_KEPT_FOR: Duration = Duration::from_secs(60);

type ByAdapter = HashMap<Name, (Instant, Vec<Arc<State>>)>;

/// The versions from which each adapter may next ask for the difference: the one that it knew, and the one that it
/// was sent. An adapter that knows another is sent everything.
#[derive(Default)]
pub(crate) struct AdapterVersions(Mutex<ByAdapter>);

impl AdapterVersions {
    fn lock(&self) -> MutexGuard<'_, ByAdapter> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn find(&self, adapter: &Name, version: (u64, u64)) -> Option<Arc<State>> {
        self.lock().get(adapter)?.1.iter().find(|state| (state.epoch(), state.index()) == version).cloned()
    }

    pub(crate) fn forget_old(&self) {
        self.lock().retain(|_, (since, _)| since.elapsed() < SHOWN_KEPT_FOR);
    }
}

impl Caller {
    fn adapter(&self) -> Result<Name> {
        self.identity().adapter().ok_or_else(|| self.refuse(&Rejection::WrongRole))
    }
}

impl Server {
    pub(crate) async fn attach_adapter(
        &self,
        caller: Caller,
        request: proto::AttachAdapterRequest,
    ) -> Result<proto::AttachAdapterResponse> {
        let adapter = caller.adapter()?;
        let holder = request.holder;
        // A standby asks all day, which must not fill the log.
        if !request.leave
            && caller.state.adapter_lease(&adapter).is_some_and(|tenure| tenure.holder != holder)
        {
            return Err(caller.refuse(&Rejection::AdapterBusy(adapter)));
        }
        let change = if request.leave { AdapterChange::Detach } else { AdapterChange::Attach };
        match self.change(&caller, &request.request_id, Change::Adapter { holder, change }).await? {
            Reply::Done => Ok(proto::AttachAdapterResponse {}),
            other => Err(Error::unexpected(&other)),
        }
    }

    pub(crate) async fn steer(
        &self,
        caller: Caller,
        request: proto::SteerRequest,
    ) -> Result<proto::SteerResponse> {
        if request.moves.len() > limits::MOVES {
            return Err(Error::invalid_argument(format!("more than {} moves in one call", limits::MOVES)));
        }
        let mut refused = BTreeMap::new();
        let mut positions = Vec::new();
        let mut moves = Vec::new();
        for (step, at) in request.moves.into_iter().zip(0..) {
            match Move::try_from(step) {
                Ok(step) => _ = (positions.push(at), moves.push(step)),
                Err(invalid) => _ = refused.insert(at, invalid.0),
            }
        }
        let change = Change::Adapter { holder: request.holder, change: AdapterChange::Operations(moves) };
        match self.change(&caller, &request.request_id, change).await? {
            Reply::OperationsApplied { refused: rejections } => {
                let cause = |(at, rejection): (u32, Rejection)| {
                    Some((*positions.get(at as usize)?, rejection.to_string()))
                };
                refused.extend(rejections.into_iter().filter_map(cause));
                Ok(proto::SteerResponse { refused })
            }
            other => Err(Error::unexpected(&other)),
        }
    }

    pub(crate) async fn watch_adapter(
        &self,
        caller: Caller,
        request: proto::WatchAdapterRequest,
    ) -> Result<proto::WatchAdapterResponse> {
        let adapter = caller.adapter()?;
        let mut state = caller.state.clone();
        let check = |state: &State| {
            state
                .check_adapter_lease(&adapter, request.holder)
                .map_err(|rejection| Error::rejected(rejection, state))
        };
        self.sessions.note_heartbeat(check(&state)?);
        let known = self.adapter_versions.find(&adapter, (request.epoch, request.index));
        let auth = caller.release_state();
        let deadline =
            Instant::now() + self.config.heartbeat.min(Duration::from_millis(request.wait_ms.into()));
        let mut news = state.adapter_delta(&adapter, known.as_deref());
        let waiting = async {
            let mut states = self.states.clone();
            states.mark_changed();
            while !news.whole
                && news.nodes.is_empty()
                && news.gone_nodes.is_empty()
                && news.jobs.is_empty()
                && Instant::now() < deadline
                && self.hold(&mut states, deadline).await
            {
                // Nothing of the adapter's differs up to `state`, so only what came after is looked at.
                let newer = states.borrow_and_update().clone();
                news = newer.adapter_delta(&adapter, Some(&state));
                state = newer;
            }
        };
        self.idly(&auth, waiting).await?;
        check(&state)?;
        self.adapter_versions
            .lock()
            .insert(adapter.clone(), (Instant::now(), known.into_iter().chain([state]).collect()));
        news.lease = self.config.node_timeout;
        Ok((&news).into())
    }

    pub(crate) async fn list_obstacles(
        self: &Arc<Self>,
        caller: Caller,
        _: proto::ListObstaclesRequest,
    ) -> Result<proto::ListObstaclesResponse> {
        let adapter = caller.adapter()?;
        let obstacles =
            self.observe(move |observer, state, now| observer.obstacles(state, &adapter, now)).await?;
        Ok(proto::ListObstaclesResponse { obstacles: obstacles.into_iter().map(Into::into).collect() })
    }

    pub(crate) async fn preview_job(
        &self,
        caller: Caller,
        request: proto::PreviewJobRequest,
    ) -> Result<proto::PreviewJobResponse> {
        let application: Application = required(request.application, "application")?;
        let preview = caller.state.preview(&caller.adapter()?, &application, request.may_join);
        Ok((&preview.map_err(|rejection| caller.refuse(&rejection))?).into())
    }
}
