//! The benchmarks behind `allot bench`. They use only the interfaces that any client or agent has.

mod cluster;
mod failover;
mod history;
mod percentiles;
mod simulated_agents;
mod submit;
mod target;
mod tasks;

pub use cluster::ClusterLoad;
pub use failover::measure_failover;
pub use history::{fill_history, measure_history};
pub use submit::measure_submit;
pub use target::Target;
pub use tasks::measure_tasks;
