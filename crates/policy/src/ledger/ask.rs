//! Asks: each entity in the tree puts forward its best waiting task, and its parent picks the best of those.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use allot_model::{JobId, QueueId};

use crate::dominant_share::Ratio;

pub(crate) type ShapeId = usize;
pub(crate) type UserId = usize;

/// A node of the scheduling tree, which runs from the root through queues and users to jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Entity {
    Queue(QueueId),
    User(UserId),
    Job(JobId),
}

/// A line is one user's waiting tasks of one shape in one leaf. Either all of them fit or none does, so they
/// are parked together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LineId {
    pub(crate) user: UserId,
    pub(crate) shape: ShapeId,
}

/// A group's next waiting task or gang, ranked as the entity that puts it forward ranks among its siblings.
/// The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ask {
    /// What is compared before the score: being within a guarantee among queues, and priority among jobs.
    pub(crate) class: i64,
    /// The weighted dominant share. Among jobs it depends on the queue's order, as [`crate::order`] defines.
    pub(crate) score: Ratio,
    /// Priority breaks a tie between users with equal scores.
    pub(crate) priority: Reverse<i32>,
    /// The older job wins any remaining tie.
    pub(crate) job: JobId,
    pub(crate) group: u32,
    pub(crate) line: LineId,
}

/// The asks of one entity's children, best first.
#[derive(Default)]
pub(crate) struct Asks(BTreeSet<Ask>);

impl Asks {
    pub(crate) fn best(&self) -> Option<Ask> {
        self.0.first().copied()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Ask> {
        self.0.iter()
    }

    /// Replaces a child's `indexed` ask with its `new` one.
    pub(crate) fn reindex(&mut self, indexed: &mut Option<Ask>, new: Option<Ask>) {
        if *indexed == new {
            return;
        }
        if let Some(old) = indexed {
            self.0.remove(old);
        }
        self.0.extend(new);
        *indexed = new;
    }
}

/// One value for the active lines, which may start, and one for the blocked lines, which found no free
/// resources. The first blocked line may get a reservation.
#[derive(Default)]
pub(crate) struct ByState<T> {
    pub(crate) active: T,
    pub(crate) blocked: T,
}

impl ByState<Asks> {
    /// Replaces a child's `indexed` asks with its best active ask and its best blocked ask, as `rank` ranks
    /// them.
    pub(crate) fn reindex(
        &mut self,
        indexed: &mut ByState<Option<Ask>>,
        child: &Self,
        rank: impl Fn(Ask) -> Ask,
    ) {
        self.active.reindex(&mut indexed.active, child.active.best().map(&rank));
        self.blocked.reindex(&mut indexed.blocked, child.blocked.best().map(&rank));
    }
}
