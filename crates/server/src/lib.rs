//! An Allot server: the services around the replicated state.
//!
//! Any server takes any request. Changes go through the log; reads wait until this server has
//! caught up with the leader, and are then answered from its own copy.

mod agents;
mod auth;
mod blobs;
mod client_port;
mod config;
mod connections;
mod consistency;
mod dashboard;
mod error;
mod events;
mod grpc;
mod history;
mod leadership;
mod membership;
mod metrics;
mod outlook;
mod peers;
mod previous_release;
mod readiness;
mod recovery;
mod rest;
mod server;
mod service;
mod shutdown;
mod startup;
mod state_machine;
mod threads;
mod values;
mod version;

/// The messages of `proto/peer_calls.proto`.
#[allow(unused_qualifications)]
mod peer_proto {
    tonic::include_proto!("allot.server.v1");
}

pub use allot_raft::explain_storage_panic;
pub use allot_tls::Credentials;
pub use config::Config;
pub use recovery::recover;
pub use startup::run;
