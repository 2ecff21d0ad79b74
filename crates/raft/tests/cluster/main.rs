//! Whole clusters in one process, on loopback. Tests wait for conditions, and assume nothing about who leads
//! or for how long: on a busy machine an election can come at any time.

#![allow(clippy::unwrap_used, reason = "the helpers of tests may panic as tests do")]

mod bootstrap;
mod calls;
mod clock;
mod directories;
mod failures;
mod harness;
mod journal;
mod keys;
mod membership;
mod replication;
mod rollback;
