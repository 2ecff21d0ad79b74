//! Showing and changing the tree of queues.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::file::QueueFile;
use allot_model::{
    BudgetView, DEFAULT_POOL, Forecast, Name, QueueChanges, QueuePath, QueueTree, QueueView, RequestId,
    limits, nearest,
};
use allot_policy::Planner;
use allot_state::{Change, Rejection, Reply, State};

use crate::auth::Caller;
use crate::error::{Error, Result};

/// How long a caller who accepts a stale list waits for a fresh one.
const REFRESH_WAIT: Duration = Duration::from_millis(150);
/// In a list with more users' figures than this, the queues below the first show only the caller's.
const MOST_USER_ROWS: usize = 10_000;

pub struct AppliedQueues {
    pub changes: QueueChanges,
    pub warnings: Vec<String>,
    /// Only a dry run has a forecast.
    pub forecast: Option<Forecast>,
}

impl Caller {
    /// Lists the queue `top` and those below it. Unless `most` is 0, the deepest levels are left out until at
    /// most that many queues remain, but the children of `top` are always listed.
    pub async fn list_queues(&self, top: QueuePath, most: u32, allow_stale: bool) -> Result<Vec<QueueView>> {
        if self.state.queues().at(&top).is_none() {
            return Err(self.refuse(Rejection::NoSuchQueue(top)));
        }
        let observer = &self.server().observer;
        let all = if allow_stale {
            observer.cached_queues(REFRESH_WAIT).await?
        } else {
            observer.observe(Planner::queue_views).await?.into()
        };
        let mut queues =
            Vec::from_iter(all.iter().filter(|queue| queue.path == top || queue.path.is_below(&top)));
        let mut depths = Vec::from_iter(queues.iter().map(|queue| queue.path.depth()));
        depths.sort_unstable();
        if let Some(too_deep) = depths.get(most as usize).filter(|_| most > 0) {
            queues.retain(|queue| queue.path.depth() < (top.depth() + 2).max(*too_deep));
        }
        let is_long = queues.iter().map(|queue| queue.users.len() + queue.budgets.len()).sum::<usize>()
            > MOST_USER_ROWS;
        let is_listed = |user: &Name| !is_long || *user == self.identity().user;
        let view = |queue: &QueueView| {
            let mut queue = queue.clone();
            if let Some((at, own)) = self.own_budget(&queue) {
                queue.budgets.retain(|budget| budget.user != own.user);
                queue.budgets.insert(at, own);
            }
            if queue.path != top {
                queue.users.retain(|usage| is_listed(&usage.user));
                queue.budgets.retain(|budget| budget.user.as_ref().is_none_or(is_listed));
            }
            queue
        };
        Ok(queues.into_iter().map(view).collect())
    }

    /// The caller's budget, unless they have spent nothing, and the position that puts it before other users'. The
    /// view itself has only the users with least left.
    fn own_budget(&self, queue: &QueueView) -> Option<(usize, BudgetView)> {
        let general = queue.budgets.iter().position(|budget| budget.per_user && budget.user.is_none())?;
        let (user, now) = (&self.identity().user, self.state.clock_at(self.server().now()));
        let own = self.state.budget_view(self.state.queues().at(&queue.path)?.id, Some(user), now)?;
        (own.amounts != queue.budgets[general].amounts).then_some((general + 1, own))
    }

    /// Replaces the queues with those in the text of a queue file. Without a request id, this is a dry run.
    pub async fn apply_queues(&self, id: Option<RequestId>, file: String) -> Result<AppliedQueues> {
        let QueueFile { tree, mut warnings } = QueueFile::parse(&file).map_err(Error::invalid_argument)?;
        self.check_version(&tree).await?;
        warnings.extend(self.unknown_names(&tree));
        warnings.extend(self.unnamed_pools(&tree));
        warnings.extend(cost_budget_without_prices(&tree));
        let change = Change::ApplyQueues { tree, source: file.into() };
        let (reply, forecast) = if let Some(id) = id {
            (self.commit(id, change).await?, None)
        } else {
            let (reply, changed) = self.dry_run(change)?;
            let stamp = self.server().now();
            let forecast = move |planner: &mut Planner, live: &State, now| {
                allot_policy::forecast(&planner.queue_views(live, now), changed, stamp)
            };
            (reply, Some(self.server().observer.observe(forecast).await?))
        };
        match reply {
            Reply::QueuesApplied(changes) => Ok(AppliedQueues { changes: *changes, warnings, forecast }),
            other => Err(Error::unexpected(&other)),
        }
    }

    /// Warns of providers and pools that may be misspelt. These are not errors, because they may be added later.
    fn unknown_names(&self, tree: &QueueTree) -> Vec<String> {
        let mut warnings = Vec::new();
        for (pool, scaling) in tree.rules.scaled() {
            let name = &*scaling.provider;
            if !self.server().config.providers.contains_key(name) {
                warnings.push(format!("pool {pool} cannot grow: this server's file has no provider {name}"));
            }
        }
        let bounded =
            tree.queues.iter().flat_map(|(path, queue)| queue.pools.keys().map(move |pool| (pool, path)));
        for (pool, path) in BTreeMap::from_iter(bounded) {
            let is_known =
                tree.rules.pools.contains_key(pool) || self.state.nodes().pools().contains_key(pool);
            if !is_known && **pool != *DEFAULT_POOL {
                warnings.push(format!(
                    "{path} has bounds in pool {pool}, which has no node and no table of its own"
                ));
            }
        }
        warnings
    }

    /// If the file closes any pool, names each pool that has nodes and no table, since one of the two names may be
    /// misspelt.
    fn unnamed_pools(&self, tree: &QueueTree) -> Vec<String> {
        if tree.rules.closed_pools().next().is_none() {
            return Vec::new();
        }
        let in_use = BTreeSet::from_iter(self.state.nodes().all().values().map(|node| &*node.spec.pool));
        let closed = tree.rules.closed_pools().map(|pool| &**pool);
        let unused = Vec::from_iter(
            closed.filter(|pool| !in_use.contains(pool) && tree.rules.scaling(pool).is_none()),
        );
        let effect = match self.state.version() {
            1 => "so it is open to all until the file is applied at cluster version 2",
            _ => "so it is closed to all but admins, because the file closes another pool",
        };
        let unnamed =
            in_use.iter().filter(|pool| **pool != DEFAULT_POOL && !tree.rules.pools.contains_key(**pool));
        let warn = |pool: &&str| {
            let hint = nearest(pool, unused.iter().copied()).map_or_else(
                || format!("add a table [pool.{pool}] to say who may use it"),
                |other| format!("pool {other} has a table and no node, so is one of the names misspelt?"),
            );
            format!("pool {pool} has nodes and no table in the file, {effect}; {hint}")
        };
        unnamed.take(limits::POOLS).map(warn).collect()
    }

    /// Returns the queue file as it was applied.
    pub fn export_queues(&self) -> String {
        self.state.queues().source().to_owned()
    }
}

/// Warns of the first budget for cost, if every pool is free.
fn cost_budget_without_prices(tree: &QueueTree) -> Option<String> {
    if tree.rules.pools.values().any(|pool| pool.cost.0 > 0) {
        return None;
    }
    let templates = tree.templates.iter().map(|(path, template)| (path, &template.settings));
    let (path, _) = tree.queues.iter().chain(templates).find(|(_, queue)| {
        queue.budget.iter().chain(&queue.user_budget).any(|budget| budget.cost.is_some())
    })?;
    Some(format!("{path} has a budget for cost, but no pool has a `cost`, so that amount limits nothing"))
}
