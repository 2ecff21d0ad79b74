//! Tests the state machine through `apply` and the codec alone.
#![allow(clippy::unwrap_used)]

mod adapters;
mod blobs;
mod formats;
mod histories;
mod log;
mod nodes;
mod restore;
mod rules;
mod sign_ins;
mod usage;
