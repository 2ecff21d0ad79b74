//! Logs, traces and metrics for Allot's long-running processes.

mod logging;
mod prometheus;
mod traces;

pub use logging::{Logging, Options};
pub use prometheus::{Kind, Metric, declare, describe, recorder, serve};
pub use traces::{continue_trace, trace_of};
