//! The commands that act as clients of a cluster, and those that simulate or benchmark one.

pub mod audit;
pub mod bench;
pub mod cache;
pub mod cancel;
pub mod changes;
pub mod cluster;
mod dates;
mod dry_run;
pub mod events;
pub mod fetch;
pub mod history;
pub mod jobs;
pub mod logs;
pub mod nodes;
pub mod pools;
pub mod queues;
pub mod quota;
pub mod run;
pub mod schedule;
pub mod simulate;
pub mod tasks;
pub mod token;
pub mod ui;
pub mod usage;
pub mod user;
pub mod wait;
pub mod why;
