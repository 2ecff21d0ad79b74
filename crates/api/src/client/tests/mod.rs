//! The client against mock servers on loopback.

mod downloads;
mod failover;
mod logs;
mod mock;
mod versions;
