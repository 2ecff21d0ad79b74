//! Bounds the keeper's memory and descriptors for steps, so that one user's steps leave room for the others'.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use allot_model::AttemptId;

use super::StepId;

const STEPS_PER_USER: usize = 1024;
const STEPS_PER_NODE: usize = 4096;
/// Each stream is buffered up to this size.
const CAPACITY: usize = 512 << 10;
/// That shrinks to this size while the user's streams, or all of the node's, hold more than their budget.
const LEAST_CAPACITY: usize = 16 << 10;
const BYTES_PER_USER: usize = 32 << 20;
const BYTES_PER_NODE: usize = 128 << 20;
/// A repeated request comes within this time, if at all.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);
const MAX_REMEMBERED: usize = 1 << 16;

#[derive(Clone, Copy, Default)]
struct Usage {
    steps: usize,
    bytes: usize,
}

#[derive(Default)]
pub struct Budget {
    node: Usage,
    users: HashMap<String, Usage>,
}

impl Budget {
    fn of(&self, user: &str) -> Usage {
        self.users.get(user).copied().unwrap_or_default()
    }

    /// `affordable` is the number of steps for which the keeper has descriptors.
    pub fn admit(&self, user: &str, affordable: usize) -> Result<(), String> {
        let for_node = STEPS_PER_NODE.min(affordable);
        let for_user = STEPS_PER_USER.min(for_node.div_ceil(2));
        if self.of(user).steps >= for_user {
            Err(format!("a user may have {for_user} steps and forwarded connections on this node"))
        } else if self.node.steps >= for_node {
            Err(format!("this node takes {for_node} steps and forwarded connections"))
        } else {
            Ok(())
        }
    }

    pub fn capacity(&self, user: &str) -> usize {
        let has_room = self.of(user).bytes < BYTES_PER_USER && self.node.bytes < BYTES_PER_NODE;
        if has_room { CAPACITY } else { LEAST_CAPACITY }
    }

    /// How many bytes an input may take now. With budget to spare it takes a whole write, so that none is sent twice.
    pub fn room_for_input(&self, user: &str, buffered: usize) -> usize {
        match self.capacity(user) {
            CAPACITY if buffered < CAPACITY => CAPACITY,
            capacity => capacity.saturating_sub(buffered),
        }
    }

    pub fn add_step(&mut self, user: &str) {
        self.node.steps += 1;
        self.users.entry(user.into()).or_default().steps += 1;
    }

    pub fn replace_bytes(&mut self, user: &str, before: usize, after: usize) {
        for usage in self.users.get_mut(user).into_iter().chain([&mut self.node]) {
            usage.bytes = usage.bytes + after - before;
        }
    }

    pub fn remove_step(&mut self, user: &str, bytes: usize) {
        self.replace_bytes(user, bytes, 0);
        self.node.steps -= 1;
        match self.users.get_mut(user) {
            Some(usage) if usage.steps > 1 => usage.steps -= 1,
            _ => _ = self.users.remove(user),
        }
    }
}

/// The steps that have been closed and the signals that have been sent, so that a late repeat does nothing.
#[derive(Default)]
pub struct Finished {
    names: HashSet<(AttemptId, StepId)>,
    oldest_first: VecDeque<(Instant, AttemptId, StepId)>,
}

impl Finished {
    pub fn contains(&self, attempt: AttemptId, id: StepId) -> bool {
        self.names.contains(&(attempt, id))
    }

    /// Returns whether the name is new.
    pub fn insert(&mut self, attempt: AttemptId, id: StepId, now: Instant) -> bool {
        let is_new = self.names.insert((attempt, id));
        self.oldest_first.extend(is_new.then_some((now, attempt, id)));
        self.expire(now);
        is_new
    }

    pub fn expire(&mut self, now: Instant) {
        while let Some(&(at, attempt, id)) = self.oldest_first.front()
            && (now >= at + REMEMBERED_FOR || self.names.len() > MAX_REMEMBERED)
        {
            self.oldest_first.pop_front();
            self.names.remove(&(attempt, id));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_user_cannot_take_all_steps_or_all_memory() {
        let mut budget = Budget::default();
        for affordable in [10, usize::MAX] {
            while budget.admit("ana", affordable).is_ok() {
                budget.add_step("ana");
            }
            assert_eq!(budget.admit("bo", affordable), Ok(()));
        }
        assert_eq!(budget.of("ana").steps, STEPS_PER_USER);

        budget.replace_bytes("ana", 0, BYTES_PER_USER);
        assert_eq!(["ana", "bo"].map(|user| budget.capacity(user)), [LEAST_CAPACITY, CAPACITY]);
        assert_eq!(["ana", "bo"].map(|user| budget.room_for_input(user, LEAST_CAPACITY)), [0, CAPACITY]);
        budget.remove_step("ana", 1);
        assert_eq!((budget.admit("ana", usize::MAX), budget.capacity("ana")), (Ok(()), CAPACITY));
    }
}
