//! The client against mock servers on loopback.

mod failover;
mod logs;
mod mock;
mod versions;
