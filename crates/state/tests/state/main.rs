//! Tests the state machine through `apply` and the codec alone.
#![allow(clippy::unwrap_used)]

mod adapters;
mod blobs;
mod changes;
mod costs;
mod followers;
mod formats;
mod histories;
mod invariants;
mod log;
mod no_rerun;
mod nodes;
mod random_changes;
mod ranges;
mod reboots;
mod request_ids;
mod restore;
mod results;
mod rules;
mod sign_ins;
mod time_steps;
mod usage;
mod users;
