//! The limits on one simulation, which ensure that it ends. The cluster's own limits also apply.

/// The most submissions, with every repeat counted.
pub const JOBS: u64 = 1_000_000;
/// The most attempts that may start.
pub const STARTS: u64 = 10_000_000;
/// The most tasks that may run at one time, which is what uses memory.
pub const RUNNING: u64 = 2_000_000;
/// The most changes. Each one may read a queue file, or name every node.
pub const CHANGES: usize = 256;
/// The most processors in the machine of a job log.
pub const PROCESSORS: u64 = 100_000;
/// The largest trace file.
pub const TRACE_BYTES: usize = 256 << 20;
