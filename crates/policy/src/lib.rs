//! Allot's scheduling decisions, as functions of the state. Nothing here reads a clock or does I/O.
//!
//! A scheduling round has five steps:
//!
//! 1. [`Ledger::sync`] catches up with the state, and reports the leaves whose demand changed.
//! 2. Each parent queue's [`Subtree`] sums demand up the tree, and then divides its fair share down it.
//! 3. [`Ledger::allocate`] places waiting tasks on free resources.
//! 4. [`Ledger::starvation_input`] tells each [`Subtree`] what its children then use, so that it can start
//!    and stop their starvation clocks.
//! 5. [`Ledger::preempt`] chooses victims for the queues whose clocks have fired.
//!
//! The leader's actors take these steps by passing messages. [`Planner`] takes them on one thread.
//!
//! Start with the overviews in `ledger/mod.rs` (placement) and `preempt/mod.rs` (how a victim is chosen).
//! `node_loss.rs` says when silent nodes are declared lost, as in a network partition.

mod autoscale;
mod bounds;
mod dominant_share;
mod dry_run;
mod estimate;
mod eviction;
mod feasibility;
mod forecast;
mod leases;
mod ledger;
mod need;
mod node_loss;
mod nodes;
mod obstacles;
mod order;
mod planner;
mod preempt;
mod retention;
mod shares;
mod starvation;
mod warnings;
mod why;

pub use autoscale::Autoscaler;
pub use estimate::estimate_starts;
pub use eviction::CacheLimits;
pub use feasibility::may_use;
pub use forecast::forecast;
pub use leases::Leases;
pub use ledger::{Ledger, PLACEMENTS_PER_PLAN};
pub use node_loss::{FailureDetector, Losses};
pub use planner::{Planner, Round};
pub use preempt::Preemptions;
pub use retention::Retention;
pub use shares::{ByPool, ClockChanges, DemandDelta, ShareAllocation, StarvationInput, Subtree};
pub use starvation::clocks;
pub use warnings::submission_warnings;
