//! A leaf's demand: its running and waiting tasks, without those that caps forbid or that fit on no node.

use std::collections::{BTreeMap, BTreeSet};

use allot_model::{QueueId, Resources};
use rustc_hash::FxHashMap;

use super::accounts::{Accounts, QueueAccount, UserAccount};
use crate::nodes::PoolNodes;

pub(super) fn of_leaf(leaf: QueueId, accounts: &Accounts, nodes: &PoolNodes) -> Resources {
    let Some(account) = accounts.queues.get(&leaf) else { return Resources::ZERO };
    if !account.has_waiting() && !accounts.ancestors(leaf).any(QueueAccount::is_capped) {
        return account.usage.committed();
    }
    let (waiting, users_want) = wanted(leaf, accounts, nodes);
    let mut demand = account.usage.committed();
    for (request, count) in waiting {
        demand.add_times(request, count);
    }
    account.limits.cap.clip(&mut demand);
    demand.lower_to(&users_want);
    demand
}

/// The distinct sets of resources that the waiting part of the demand requests.
pub(super) fn request_kinds(leaf: QueueId, accounts: &Accounts, nodes: &PoolNodes) -> BTreeSet<Resources> {
    if !accounts.queues.get(&leaf).is_some_and(QueueAccount::has_waiting) {
        return BTreeSet::new();
    }
    let kind = |request: &Resources| request.iter().map(|(resource, _)| (resource, 1)).collect();
    wanted(leaf, accounts, nodes).0.into_keys().map(kind).collect()
}

/// Returns the number of waiting tasks of each size that count as demand, and the sum of what each user may
/// have.
///
/// Demand is counted in whole tasks, so a cap on CPU also limits the memory demanded. Caps are checked
/// against the leaf's own usage, since what its siblings use under a shared cap can be preempted.
fn wanted<'a>(
    leaf: QueueId,
    accounts: &'a Accounts,
    nodes: &PoolNodes,
) -> (BTreeMap<&'a Resources, u64>, Resources) {
    let mut waiting = BTreeMap::<_, u64>::new();
    let mut users_want = Resources::ZERO;
    let limits: Vec<_> = accounts.ancestors(leaf).map(|queue| &queue.limits).collect();
    let Some(account) = accounts.queues.get(&leaf) else { return (waiting, users_want) };
    for user in account.users.values() {
        users_want.add(&user_usage(&accounts.users[*user], accounts, nodes, |request, count| {
            *waiting.entry(request).or_default() += count
        }));
    }
    waiting.retain(|request, count| {
        let allowed = limits.iter().map(|limits| limits.cap.admits(&account.usage.projected, request));
        *count = allowed.fold(*count, u64::min);
        *count > 0
    });
    (waiting, users_want)
}

/// The highest demand that a parent with a `user_max` can have. The sum of its leaves may be more, since one
/// user may be in several leaves.
pub(super) fn ceiling(parent: &QueueAccount, accounts: &Accounts, nodes: &PoolNodes) -> Resources {
    let mut by_name = FxHashMap::<&str, (Resources, Resources)>::default();
    for (_, user) in accounts.users.iter().filter(|(_, user)| accounts.is_below(user.leaf, parent.queue.id)) {
        let (want, usage) = by_name.entry(&user.name).or_default();
        want.add(&user_usage(user, accounts, nodes, |_, _| {}));
        usage.add(&user.usage.projected);
    }
    by_name.into_values().fold(Resources::ZERO, |ceiling, (mut want, usage)| {
        parent.limits.user_cap.clip(&mut want);
        want.raise_to(&usage);
        ceiling.plus(&want)
    })
}

/// What one user may have in one leaf. `waits` is called with the number of waiting tasks of each size that
/// count.
fn user_usage<'a>(
    user: &UserAccount,
    accounts: &'a Accounts,
    nodes: &PoolNodes,
    mut waits: impl FnMut(&'a Resources, u64),
) -> Resources {
    let caps = accounts.ancestors(user.leaf).map(|queue| &queue.limits.user_cap);
    let caps = Vec::from_iter(caps.filter(|cap| !cap.is_empty()));
    let mut want = user.usage.committed();
    let lines = user.lines.iter().map(|(shape, line)| (accounts.shapes.need(*shape), line.waiting));
    let mut sizes = BTreeMap::<_, u64>::new();
    for (need, waiting) in lines.filter(|(need, _)| nodes.could_fit(need)) {
        *sizes.entry(&need.total).or_default() += waiting;
    }
    for (request, waiting) in sizes {
        let count = caps.iter().map(|cap| cap.admits(&user.usage.projected, request)).fold(waiting, u64::min);
        waits(request, count);
        want.add_times(request, count);
    }
    caps.iter().for_each(|cap| cap.clip(&mut want));
    want.raise_to(&user.usage.projected);
    want
}
