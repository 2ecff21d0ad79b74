//! Tests the state machine through `apply` and the codec alone.
#![allow(clippy::unwrap_used)]

mod adapters;
mod avoided_nodes;
mod blobs;
mod budgets;
mod ceilings;
mod changes;
mod costs;
mod damaged_commands;
mod deliveries;
mod domains;
mod followers;
mod formats;
mod gangs;
mod histories;
mod invariants;
mod log;
mod logins;
mod no_rerun;
mod node_rules;
mod nodes;
mod past_usage;
mod random_changes;
mod ranges;
mod reboots;
mod request_ids;
mod requeues;
mod reservations;
mod restore;
mod results;
mod rules;
mod sign_ins;
mod task_credentials;
mod time_steps;
mod usage;
mod users;
