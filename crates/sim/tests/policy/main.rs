//! The scheduling rules, tried on the simulator.
#![allow(clippy::unwrap_used)]

mod across_queues;
mod allocation;
mod autoscaling;
mod backfill;
mod cache;
mod dependencies;
mod drains;
mod gangs;
mod generator;
mod gpus;
mod node_loss;
mod oracle;
mod placement;
mod pools;
mod random;
mod reference;
mod script;
mod why;
mod within_a_queue;
