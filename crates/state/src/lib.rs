//! The replicated state machine.
//!
//! [`State::apply`] reads no clock, disk or random source, so the same log builds the same state
//! on every server. It knows nothing of policy: the log holds decisions, and `apply` only checks
//! that each still stands. Bad input is a [`Rejection`], never a panic, which would strike every
//! server at once.
//!
//! A [`State`] is made of persistent maps. A copy costs a few reference counts, and two versions
//! can be compared in time proportional to what changed between them, which is how the scheduler
//! and the agents' sessions follow it.
//!
//! Fields marked `#[serde(skip)]` are indexes. They are never stored, and are rebuilt on loading.

mod adapters;
mod admission;
mod apply;
mod blobs;
pub mod codec;
mod command;
mod finished;
mod gpus;
mod group;
mod jobs;
mod maps;
mod nodes;
mod nomination;
mod provisioning;
mod queues;
mod rejection;
mod requests;
mod resource_usage;
mod schedules;
mod state;
mod tokens;
mod usage;
mod views;

pub use adapters::AdapterLease;
pub use admission::{Admission, AdmissionKey, JobLimit};
pub use apply::EntryHeader;
pub use blobs::{Blob, BlobAccess, Blobs, References};
pub use command::{
    AdapterChange, Change, Command, CommandResult, Decision, Exit, Firing, LeaderEpoch, NodeChange,
    Preemption, Purpose, Reply, Request, Restore, Scale, StoredBlob, TaskPlacement, TokenChoice, Victims,
};
pub use finished::AttemptOutcome;
pub use gpus::{Device, Gpus, WHOLE_GPU, device_count, device_indexes, per_device};
pub use group::{Attempt, Group, Outputs, Stop, StopCause};
pub use jobs::{Job, Jobs, UnmetDependency};
pub use maps::{CompactMap, Id, IdMap};
pub use nodes::{Drain, DrainStage, Incarnation, Node, NodeSpec, NodeStatus, Nodes, ReadyPeriod};
pub use nomination::{Claim, Generation, Nomination, Reservation};
pub use provisioning::{ProvisionFailure, ProvisionStage, ProvisionedNode, Provisioning};
pub use queues::{ClockId, Queue, QueueTotals, Queues};
pub use rejection::{Rejection, Stale};
pub use resource_usage::{ResourceUsage, TaskUsage};
pub use schedules::{Schedule, Schedules};
pub use state::State;
pub use tokens::{SignIn, Token, Tokens};
pub use views::AttemptLocation;
