//! The running members of a gang.

use allot_model::{AttemptId, End, NodeId, TaskId};
use serde::{Deserialize, Serialize};

use crate::group::Phase;
use crate::{Attempt, Job};

/// The ports on rank 0's node at which the members of one attempt of a gang meet. This type is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GangPorts {
    /// The port in `MASTER_PORT`.
    pub master: u16,
    pub pmi: u16,
}

/// A gang that has started, as one of its members sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gang {
    pub rank: u32,
    /// The attempt of rank 0, which may have ended.
    pub leader: AttemptId,
    /// The members in order of rank, including those that have ended.
    pub members: Vec<GangMember>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GangMember {
    pub task: TaskId,
    pub attempt: u32,
    pub node: NodeId,
}

impl Job {
    /// The task's rank, if it is in a gang.
    pub fn rank(&self, task: TaskId) -> Option<u32> {
        self.spec.rank_of(task)
    }

    /// The gang of a live attempt.
    pub fn gang(&self, attempt: AttemptId) -> Option<Gang> {
        self.attempt(attempt)?;
        let member = |(task, phase): (TaskId, &Phase)| match phase {
            Phase::Live(live) => Some(GangMember { task, attempt: live.number, node: live.node }),
            Phase::Exited(last) => Some(GangMember { task, attempt: last.attempt, node: last.node }),
            Phase::Waiting { .. } => None,
        };
        let members = Vec::from_iter(self.gang_phases(attempt.task).filter_map(member));
        let leader = members.first().map(|first| AttemptId { task: first.task, number: first.attempt })?;
        Some(Gang { rank: self.rank(attempt.task)?, leader, members })
    }

    /// The live attempts of the task's gang, in order of rank. There are none if it is in no gang.
    pub fn gang_attempts(&self, task: TaskId) -> impl Iterator<Item = (AttemptId, &Attempt)> {
        self.gang_phases(task).filter_map(|(task, phase)| match phase {
            Phase::Live(attempt) => Some((AttemptId { task, number: attempt.number }, attempt)),
            _ => None,
        })
    }

    /// The members of the task's gang that have exited and wait for the others, in order of rank.
    pub(crate) fn gang_exits(&self, task: TaskId) -> impl Iterator<Item = (TaskId, End)> {
        self.gang_phases(task).filter_map(|(task, phase)| match phase {
            Phase::Exited(last) => Some((task, last.end)),
            _ => None,
        })
    }

    fn gang_phases(&self, task: TaskId) -> impl Iterator<Item = (TaskId, &Phase)> {
        let indexes = self.spec.gang_indexes(task);
        self.spec.gang_of(task.group).into_iter().flatten().flat_map(move |group| {
            let members = self.groups[group as usize].tasks.active.range(indexes.clone());
            members.map(move |(&index, member)| (TaskId { job: self.id, group, index }, &member.phase))
        })
    }
}
