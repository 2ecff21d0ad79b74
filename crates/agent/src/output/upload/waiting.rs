//! Bounds the space that each user's logs take while they wait on the node for the store.

use std::collections::HashMap;

use allot_model::AttemptId;

/// Once a user's waiting logs are as large as the free space, each further attempt keeps this much of a stream.
const LEAST_LIMIT: u64 = 16 << 10;

#[derive(Default)]
pub struct Waiting {
    by_attempt: HashMap<AttemptId, (String, u64)>,
    by_user: HashMap<String, u64>,
}

impl Waiting {
    pub fn add(&mut self, id: AttemptId, user: &str, bytes: u64) {
        self.remove(id);
        if bytes > 0 {
            *self.by_user.entry(user.to_owned()).or_default() += bytes;
            self.by_attempt.insert(id, (user.to_owned(), bytes));
        }
    }

    pub fn remove(&mut self, id: AttemptId) {
        if let Some((user, bytes)) = self.by_attempt.remove(&id)
            && let Some(total) = self.by_user.remove(&user).filter(|total| *total > bytes)
        {
            self.by_user.insert(user, total - bytes);
        }
    }

    /// The most that the user's next attempt may keep of a stream. The disk is measured only if logs of theirs wait.
    pub fn limit_for(&self, user: &str, free_bytes: impl FnOnce() -> u64) -> u64 {
        self.by_user.get(user).map_or(u64::MAX, |bytes| free_bytes().saturating_sub(*bytes).max(LEAST_LIMIT))
    }
}

#[cfg(test)]
mod tests {
    use allot_model::{JobId, TaskId};

    use super::*;

    #[test]
    fn waiting_logs_shorten_only_their_owners_next_logs() {
        const MIB: u64 = 1 << 20;
        let id = |number| AttemptId { task: TaskId { job: JobId(1), group: 0, index: 0 }, number };
        let mut waiting = Waiting::default();
        let limits = |waiting: &Waiting| ["ana", "bob"].map(|user| waiting.limit_for(user, || 10 * MIB));
        waiting.add(id(1), "ana", 4 * MIB);
        assert_eq!(limits(&waiting), [6 * MIB, u64::MAX]);
        waiting.add(id(2), "ana", 7 * MIB);
        assert_eq!(limits(&waiting), [LEAST_LIMIT, u64::MAX]);
        [1, 2].into_iter().for_each(|number| waiting.remove(id(number)));
        assert_eq!(limits(&waiting), [u64::MAX; 2]);
    }
}
