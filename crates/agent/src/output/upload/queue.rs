//! The attempts that wait for an upload. Their owners take turns, so one user's flood delays no other user's exits.

use std::collections::{HashMap, VecDeque};

use allot_model::{AttemptId, JobId};

/// A blob counts against the quotas of all its owners, so only one owner's logs share a blob.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    User(String),
    /// The agent has never been told whose job this is.
    Job(JobId),
}

#[derive(Default)]
pub struct Queue {
    turns: VecDeque<Owner>,
    waiting: HashMap<Owner, VecDeque<AttemptId>>,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    /// Returns the owner's attempts, to which the caller must add one.
    pub fn of(&mut self, owner: &Owner) -> &mut VecDeque<AttemptId> {
        self.waiting.entry(owner.clone()).or_insert_with(|| {
            self.turns.push_back(owner.clone());
            VecDeque::new()
        })
    }

    /// Takes at most `count` attempts of the owner whose turn it is.
    pub fn take(&mut self, count: usize) -> Vec<AttemptId> {
        let Some(owner) = self.turns.pop_front() else { return Vec::new() };
        let mut waiting = self.waiting.remove(&owner).unwrap_or_default();
        let taken = waiting.drain(..count.min(waiting.len())).collect();
        if !waiting.is_empty() {
            *self.of(&owner) = waiting;
        }
        taken
    }
}

#[cfg(test)]
mod tests {
    use allot_model::TaskId;

    use super::*;

    #[test]
    fn owners_take_turns_and_never_share_a_batch() {
        let mut queue = Queue::default();
        for (job, index) in [(1, 0), (1, 1), (1, 2), (2, 3)] {
            let id = AttemptId { task: TaskId { job: JobId(job), group: 0, index }, number: 1 };
            queue.of(&Owner::Job(JobId(job))).push_back(id);
        }
        let batches = [(); 3].map(|()| Vec::from_iter(queue.take(2).iter().map(|id| id.task.index)));
        assert_eq!(batches, [vec![0, 1], vec![3], vec![2]]);
        assert!(queue.is_empty());
    }
}
