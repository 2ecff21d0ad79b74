//! Reservations, which keep resources for the task or gang that was first in turn and could not start.
//!
//! The policy makes them, and obeys them when it places tasks. They are in the state so that they outlast a leader, so
//! that any server can explain them, and so that `apply` can refuse a user's change that would break one.

use std::sync::Arc;

use allot_model::format::Since;
use allot_model::{JobId, NodeId, Resources, SlipCause, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{Job, State, TaskPlacement};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reservation {
    pub job: JobId,
    pub group: u32,
    /// The nodes that are set aside as they empty, sorted. With none, the reservation is of room under a cap.
    pub nodes: Vec<NodeId>,
    #[serde(with = "Since::<2>")]
    pub terms: Option<Arc<ReservationTerms>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReservationTerms {
    /// The log time by which the task will start, if that is known. In a reservation of nodes, it is a promise.
    pub start: Option<Timestamp>,
    /// Whether the reservation waits for a task that may never end.
    pub is_open_ended: bool,
    /// Where the tasks will start, sorted by node.
    pub places: Vec<TaskPlacement>,
    /// The sum of the nodes' capacities, which tells a node that has shrunk from a task that is late.
    pub capacity: Resources,
}

/// A promised start that was not kept.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slip {
    pub job: JobId,
    pub group: u32,
    /// In log time.
    pub promised: Timestamp,
    pub cause: SlipCause,
}

impl Reservation {
    /// The log time of the promised start, if there is one.
    pub fn promise(&self) -> Option<Timestamp> {
        self.terms.as_ref().filter(|_| !self.nodes.is_empty())?.start
    }

    /// A reservation stays in the state until the next round, even if its job has changed or gone.
    pub(crate) fn is_wanted_by(&self, job: &Job) -> bool {
        job.id == self.job
            && job.is_live()
            && job.groups.get(self.group as usize).is_some_and(|group| group.startable() > 0)
    }
}

impl State {
    /// The earliest start that is promised to a job which has no running task, in wall-clock time.
    pub fn reserved_start(&self, job: &Job) -> Option<Timestamp> {
        let own = self.reservations.values().flatten().filter(|reservation| reservation.is_wanted_by(job));
        let start = own.filter_map(Reservation::promise).min().filter(|_| job.counts().running == 0);
        start.map(|start| self.stamp_at(start))
    }
}
