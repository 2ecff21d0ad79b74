//! What nodes that come and go mean for the accounts. Nothing here visits the jobs.

use allot_model::{ClusterRules, Name, OwnerClass, Resources};
use allot_state::State;

use super::Accounts;
use crate::bounds::QueueLimits;
use crate::dominant_share::are_proportional;
use crate::ledger::ask::LineId;

/// The class of a user's jobs, other than those submitted as an admin.
pub(super) fn owner_class(state: &State, user: &Name) -> OwnerClass {
    match state.nodes().only_users().contains_key(user) {
        true => OwnerClass::User(user.clone()),
        false => OwnerClass::Other,
    }
}

impl Accounts {
    /// Changes the capacity, and with it the percentages in the limits and every dominant share.
    pub(crate) fn resize(&mut self, capacity: &Resources, rules: &ClusterRules) {
        self.capacity = capacity.clone();
        let mut has_blended_users = false;
        for account in self.queues.values_mut() {
            let limits = QueueLimits::new(&account.queue, rules, &self.pool, capacity);
            if (&limits.cap, &limits.user_cap) != (&account.limits.cap, &account.limits.user_cap) {
                self.usage_fell.insert(account.queue.id);
            }
            account.limits = limits;
            has_blended_users |= account.queue.leaf && account.past_role.blends_children;
        }
        let mut users = Vec::new();
        if !are_proportional(&self.scale, capacity) {
            users.extend(&self.contenders);
            let old = std::mem::replace(&mut self.scale, capacity.clone());
            for &user in &users {
                for shape in self.users[user].scaled_lines.clone() {
                    self.change_line(LineId { user, shape }, |line| line.asks.rescale(&old, capacity));
                }
            }
        } else if has_blended_users {
            users.extend(&self.contenders);
        }
        self.reindex_users(users);
        self.reindex_queues(self.queues.keys().copied().collect());
    }

    /// Reads the class of a user who has become some node's `only_user`, or no longer is.
    pub(crate) fn read_owner(&mut self, name: &Name, state: &State) {
        let users = self.users_by_name.get(name).cloned().unwrap_or_default();
        let owner = owner_class(state, name);
        for &user in &users {
            self.users[user].owner = owner.clone();
            self.dirty_leaves.insert(self.users[user].leaf);
            for shape in Vec::from_iter(self.users[user].lines.keys().copied()) {
                self.leave_family(LineId { user, shape });
                self.shapes.set_owner(shape, &owner);
                self.join_family(LineId { user, shape });
            }
        }
        self.reindex_users(users);
    }
}
