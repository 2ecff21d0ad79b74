//! Fair shares: what each queue is entitled to now. Demand is summed up the tree, and shares are divided down
//! it.
//!
//! `messages` has what the ledger and the queues exchange, `subtree` is the work of one parent queue, and
//! `fill` is the arithmetic.

mod fill;
mod messages;
mod subtree;

pub use messages::{ByPool, ClockChanges, DemandDelta, ShareAllocation, StarvationInput};
pub(crate) use messages::{LeafDemand, QueueStatus};
pub use subtree::Subtree;
