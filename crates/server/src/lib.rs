//! An Allot server: the services around the replicated state.
//!
//! Any server takes any request. A change goes through the Raft log. A read waits until this server has caught up
//! with the leader, and is then answered from this server's copy of the state.
//!
//! A request arrives at `client_port` and passes `auth`. Then `grpc` or `rest` translates it into the model's types
//! and calls an operation of `service`, which returns model values or an `error::Error`.

mod adapter_versions;
mod agent_steps;
mod agents;
mod archive;
mod auth;
mod blob_store;
mod cache;
mod call_limits;
mod client_port;
mod clock;
mod config;
mod connected_agents;
mod connections;
mod consistency;
mod dashboard;
mod digests;
mod error;
mod estimates;
mod events;
mod grpc;
mod history;
mod leadership;
mod list_cache;
mod membership;
mod metrics;
mod observer;
mod peers;
mod previous_release;
mod quota_hints;
mod readiness;
mod recovery;
mod rest;
mod secrets;
mod server;
mod service;
mod shutdown;
mod startup;
mod state_machine;
mod step_budgets;
mod step_routes;
mod steps;
mod store_url;
mod sweep_values;
mod threads;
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
