//! The names of the hosts.

/// A cluster has three or five of these servers at a time.
pub const SERVERS: [&str; 5] = ["s1", "s2", "s3", "s4", "s5"];
pub const NODES: [&str; 3] = ["n1", "n2", "n3"];
pub const BALANCER: &str = "balancer";
