//! The simulator: the production state and policy under a virtual clock, with simulated tasks.
//!
//! A [`World`] is the cluster. A [`Scenario`] says what happens to it, and a [`Recorder`] observes it and
//! makes the [`Report`]. The recorder knows nothing of scenarios, so any code may drive the world.

mod cloud;
mod journals;
pub mod limits;
mod node_events;
mod record;
mod report;
mod scenario;
mod throughput;
pub mod traces;
mod workload;
mod world;

pub use node_events::{NodeEventsResult, measure_node_events};
pub use record::Recorder;
pub use report::{BudgetReport, QueueReport, Report, Spending, Start, Stretch, Tasks, Waiting};
pub use scenario::Scenario;
pub use throughput::{CoreResult, measure_core};
pub use workload::Workload;
pub use world::{Behaviour, World};
