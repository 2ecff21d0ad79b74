//! Showing and changing the tree of queues.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use allot_api::proto;
use allot_model::file::QueueFile;
use allot_model::{DEFAULT_POOL, QueuePath, QueueTree, Timestamp};
use allot_policy::Planner;
use allot_state::{Change, Rejection, Reply, State};

use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::server::Server;

/// Of one who will take a stale answer.
const PATIENCE: Duration = Duration::from_millis(150);

impl Server {
    pub(crate) async fn list_queues(
        self: &Arc<Self>,
        caller: Caller,
        request: proto::ListQueuesRequest,
    ) -> Result<proto::ListQueuesResponse> {
        let top = request.under.as_deref().map_or_else(|| Ok(QueuePath::root()), str::parse)?;
        if caller.state.queues().at(&top).is_none() {
            return Err(caller.refuse(&Rejection::NoSuchQueue(top)));
        }
        let all = if request.stale {
            self.recent_queues(PATIENCE).await?
        } else {
            self.observe(Planner::queue_views).await?.into()
        };
        let mut queues =
            Vec::from_iter(all.iter().filter(|queue| queue.path == top || queue.path.is_below(&top)));
        let mut depths = Vec::from_iter(queues.iter().map(|queue| queue.path.depth()));
        depths.sort_unstable();
        if let Some(too_deep) = depths.get(request.most as usize).filter(|_| request.most > 0) {
            queues.retain(|queue| queue.path.depth() < (top.depth() + 2).max(*too_deep));
        }
        Ok(proto::ListQueuesResponse { queues: queues.into_iter().cloned().map(Into::into).collect() })
    }

    pub(crate) async fn apply_queues(
        self: &Arc<Self>,
        caller: Caller,
        request: proto::ApplyQueuesRequest,
    ) -> Result<proto::ApplyQueuesResponse> {
        let QueueFile { tree, mut warnings } =
            QueueFile::parse(&request.file).map_err(|flaw| Error::invalid_argument(flaw.to_string()))?;
        warnings.extend(self.unknown_names(&tree, &caller.state));
        let change = Change::ApplyQueues { tree, source: request.file.into() };
        let (reply, forecast) = if request.dry_run {
            let (reply, state) = caller
                .state
                .dry_run(caller.identity(), change)
                .map_err(|rejection| caller.refuse(&rejection))?;
            let work = |observer: &mut Planner, live: &State, now| {
                allot_policy::forecast(&observer.queue_views(live, now), state, SystemTime::now().into())
            };
            (reply, Some(self.observe(work).await?.into()))
        } else {
            (self.change(&caller, &request.request_id, change).await?, None)
        };
        match reply {
            Reply::QueuesApplied(changes) => {
                Ok(proto::ApplyQueuesResponse { warnings, forecast, ..(*changes).into() })
            }
            other => Err(Error::unexpected(&other)),
        }
    }

    /// Warns of providers and pools that may be misspelt. They may also be yet to come.
    fn unknown_names(&self, tree: &QueueTree, state: &State) -> Vec<String> {
        let providers = tree
            .rules
            .scaled()
            .into_iter()
            .filter(|(_, scaling)| !self.config.providers.contains_key(&*scaling.provider));
        let providers = providers.map(|(pool, scaling)| {
            format!("pool {pool} cannot grow: this server's file has no provider {}", scaling.provider)
        });
        let bounded = BTreeMap::from_iter(
            tree.queues.iter().flat_map(|(path, queue)| queue.pools.keys().map(move |pool| (pool, path))),
        );
        let pools = bounded.into_iter().filter(|(pool, _)| {
            ***pool != *DEFAULT_POOL
                && !tree.rules.pools.contains_key(*pool)
                && !state.nodes().pools().contains_key(*pool)
        });
        providers
            .chain(pools.map(|(pool, path)| {
                format!("{path} has bounds in pool {pool}, which has no node and no table of its own")
            }))
            .collect()
    }

    pub(crate) async fn export_queues(
        &self,
        caller: Caller,
        _: proto::ExportQueuesRequest,
    ) -> Result<proto::ExportQueuesResponse> {
        Ok(proto::ExportQueuesResponse { file: caller.state.queues().source().to_owned() })
    }

    /// Works with the observer off the threads that serve, since it may have far to catch up.
    /// `work` gets the newest state, and the log time.
    pub(crate) async fn observe<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Planner, &State, Timestamp) -> T + Send + 'static,
    ) -> Result<T> {
        let server = self.clone();
        let mut slot = self.observer.clone().lock_owned().await;
        super::aside(move || {
            // Taken out, so that a panic leaves a fresh one behind.
            let mut observer = std::mem::take(&mut *slot);
            let state = server.state();
            let result = work(&mut observer, &state, state.clock_at(SystemTime::now().into()));
            *slot = observer;
            result
        })
        .await
    }
}
