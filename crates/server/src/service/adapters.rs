//! Serving adapters: their leases, their operations, and the changes that they watch.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_model::{AdapterNews, Application, Invalid, Move, Name, Obstacle, Preview, RequestId, limits};
use allot_state::{AdapterChange, Change, Rejection, Reply};
use tokio::time::Instant;

use crate::auth::Caller;
use crate::error::{Error, Result};

impl Caller {
    fn adapter(&self) -> Result<Name, Rejection> {
        self.identity().adapter().ok_or(Rejection::WrongRole)
    }

    /// Gives the adapter's lease to the process `holder` or, with `leave`, gives it up.
    pub async fn attach_adapter(&self, id: RequestId, holder: u64, leave: bool) -> Result<()> {
        let adapter = self.adapter()?;
        // A standby process asks again and again, and its refusals must not fill the log.
        if !leave && self.state.adapter_lease(&adapter).is_some_and(|lease| lease.holder != holder) {
            return Err(Rejection::AdapterBusy(adapter).into());
        }
        let change = if leave { AdapterChange::Detach } else { AdapterChange::Attach };
        self.commit_expecting_done(id, Change::Adapter { holder, change }).await
    }

    /// Applies the valid operations in order. Returns why each invalid or rejected one failed, by its position.
    pub async fn apply_operations(
        &self,
        id: RequestId,
        holder: u64,
        operations: impl ExactSizeIterator<Item = Result<Move, Invalid>>,
    ) -> Result<BTreeMap<u32, String>> {
        if operations.len() > limits::ADAPTER_OPERATIONS {
            return Err(Error::invalid_argument(format!(
                "more than {} moves in one call",
                limits::ADAPTER_OPERATIONS
            )));
        }
        let mut causes = BTreeMap::new();
        let mut positions = Vec::new();
        let mut valid = Vec::new();
        for (operation, position) in operations.zip(0..) {
            match operation {
                Ok(operation) => {
                    positions.push(position);
                    valid.push(operation);
                }
                Err(Invalid(cause)) => _ = causes.insert(position, cause),
            }
        }
        match self.commit(id, Change::Adapter { holder, change: AdapterChange::Operations(valid) }).await? {
            Reply::OperationsApplied { refused } => {
                for (at, rejection) in refused {
                    causes.extend(
                        positions.get(at as usize).map(|&position| (position, rejection.to_string())),
                    );
                }
                Ok(causes)
            }
            other => Err(Error::unexpected(&other)),
        }
    }

    /// Renews the adapter's lease, and returns what has changed since `version`. If nothing has, waits up to
    /// `wait` for a change.
    pub async fn watch_adapter(
        self,
        holder: u64,
        version: (u64, u64),
        wait: Duration,
    ) -> Result<AdapterNews> {
        let adapter = self.adapter()?;
        let Self { mut state, auth } = self;
        let server = &auth.server;
        server.agents.note_heartbeat(state.check_adapter_lease(&adapter, holder)?);
        let known = server.adapter_versions.find(&adapter, version);
        let deadline = Instant::now() + server.config.heartbeat.min(wait);
        let mut delta = state.adapter_delta(&adapter, known.as_deref());
        let waiting = async {
            let mut states = server.states.clone();
            states.mark_changed();
            while !delta.whole
                && delta.nodes.is_empty()
                && delta.gone_nodes.is_empty()
                && delta.jobs.is_empty()
                && Instant::now() < deadline
                && server.next_state(&mut states, deadline).await
            {
                // Nothing of the adapter's has changed up to `state`, so only later changes need a look.
                let newer = states.borrow_and_update().clone();
                delta = newer.adapter_delta(&adapter, Some(&state));
                state = newer;
            }
        };
        auth.long_poll(waiting).await?;
        state.check_adapter_lease(&adapter, holder)?;
        server.adapter_versions.replace(adapter, known.into_iter().chain([state]).collect());
        Ok(AdapterNews { lease: server.config.node_timeout, ..delta })
    }

    /// Says why the adapter's tasks wait.
    pub async fn list_obstacles(&self) -> Result<Vec<Obstacle>> {
        let adapter = self.adapter()?;
        let observer = &self.server().observer;
        observer.observe(move |planner, state, now| planner.obstacles(state, &adapter, now)).await
    }

    /// Says which queue and pools a driven job would get.
    pub fn preview_job(&self, application: &Application, may_join: bool) -> Result<Preview> {
        let preview = self.state.preview(&self.adapter()?, application, may_join);
        preview.map_err(|rejection| self.refuse(rejection))
    }
}
