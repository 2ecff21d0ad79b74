//! A leaf's demand: what it runs and what waits in it, less what limits forbid or no node could hold.

use std::collections::{BTreeMap, BTreeSet};

use allot_model::{QueueId, Resources};
use rustc_hash::FxHashMap;

use super::accounts::{Accounts, QueueAccount, UserAccount};
use super::room::Room;

pub(super) fn of_leaf(leaf: QueueId, accounts: &Accounts, room: &Room) -> Resources {
    let Some(account) = accounts.queues.get(&leaf) else { return Resources::ZERO };
    if !account.has_waiting() && !accounts.lineage(leaf).any(QueueAccount::is_capped) {
        return account.stakes.committed();
    }
    let (waiting, users_want) = wanted(leaf, accounts, room);
    let mut demand = account.stakes.committed();
    for (request, count) in waiting {
        demand.add_times(request, count);
    }
    account.limits.cap.clip(&mut demand);
    demand.lower_to(&users_want);
    demand
}

/// The distinct sets of resources that the waiting part of the demand asks for.
pub(super) fn asks(leaf: QueueId, accounts: &Accounts, room: &Room) -> BTreeSet<Resources> {
    if !accounts.queues.get(&leaf).is_some_and(QueueAccount::has_waiting) {
        return BTreeSet::new();
    }
    let ask = |request: &Resources| request.iter().map(|(resource, _)| (resource, 1)).collect();
    wanted(leaf, accounts, room).0.into_keys().map(ask).collect()
}

/// The waiting tasks that count, by size; and the sum of what each user may have.
///
/// In whole tasks, so that a cap on CPU also limits the memory that they would ask for. Against
/// the leaf's own usage, since what its siblings use under a shared cap can be won back.
fn wanted<'a>(
    leaf: QueueId,
    accounts: &'a Accounts,
    room: &Room,
) -> (BTreeMap<&'a Resources, u64>, Resources) {
    let mut waiting = BTreeMap::<_, u64>::new();
    let mut users_want = Resources::ZERO;
    let limits: Vec<_> = accounts.lineage(leaf).map(|queue| &queue.limits).collect();
    let Some(account) = accounts.queues.get(&leaf) else { return (waiting, users_want) };
    for user in account.users.values() {
        users_want.add(&of_user(&accounts.users[*user], accounts, room, |request, count| {
            *waiting.entry(request).or_default() += count
        }));
    }
    waiting.retain(|request, count| {
        *count = limits
            .iter()
            .map(|limits| limits.cap.admits(&account.stakes.usage, request))
            .fold(*count, u64::min);
        *count > 0
    });
    (waiting, users_want)
}

/// The most that a parent with a `user_max` can want, since one user may be in several of its leaves.
pub(super) fn ceiling(parent: &QueueAccount, accounts: &Accounts, room: &Room) -> Resources {
    let mut by_name = FxHashMap::<&str, (Resources, Resources)>::default();
    for (_, user) in accounts.users.iter().filter(|(_, user)| accounts.is_below(user.leaf, parent.queue.id)) {
        let (want, usage) = by_name.entry(&user.name).or_default();
        want.add(&of_user(user, accounts, room, |_, _| {}));
        usage.add(&user.stakes.usage);
    }
    by_name.into_values().fold(Resources::ZERO, |ceiling, (mut want, usage)| {
        parent.limits.user_cap.clip(&mut want);
        want.raise_to(&usage);
        ceiling.plus(&want)
    })
}

/// What one user may have in one leaf. `waits` is told how many tasks of each size count.
fn of_user<'a>(
    user: &UserAccount,
    accounts: &'a Accounts,
    room: &Room,
    mut waits: impl FnMut(&'a Resources, u64),
) -> Resources {
    let caps: Vec<_> = accounts
        .lineage(user.leaf)
        .map(|queue| &queue.limits.user_cap)
        .filter(|cap| !cap.is_empty())
        .collect();
    let mut want = user.stakes.committed();
    let lines = user.lines.iter().map(|(shape, line)| (accounts.shapes.need(*shape), line.waiting));
    let mut sizes = BTreeMap::<_, u64>::new();
    lines
        .filter(|(need, _)| room.could_hold(need))
        .for_each(|(need, waiting)| *sizes.entry(&need.total).or_default() += waiting);
    for (request, waiting) in sizes {
        let count = caps.iter().map(|cap| cap.admits(&user.stakes.usage, request)).fold(waiting, u64::min);
        waits(request, count);
        want.add_times(request, count);
    }
    caps.iter().for_each(|cap| cap.clip(&mut want));
    want.raise_to(&user.stakes.usage);
    want
}
