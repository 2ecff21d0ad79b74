//! A scheduler for Kubernetes pods, and the webhook that admits them. Allot decides; this crate tells it what there
//! is, and carries out what it grants. It is a client like any other.
//!
//! `watch` feeds `cluster`, a copy of what Kubernetes has. `engine` compares that with what Allot has, and comes up
//! with moves for one and actions for the other. It keeps nothing that the two cannot tell it again.

mod actions;
mod cluster;
mod config;
mod engine;
mod node;
mod pod;
mod quantity;
mod rules;
mod tenure;
mod watch;
mod webhook;

use std::sync::Arc;

use anyhow::{Context, Result};
pub use config::Config;

/// Schedules, or stands by while another process does, until `stop`.
pub async fn run(config: Config, allot: allot_api::Client, stop: impl Future<Output = ()>) -> Result<()> {
    let webhook = config.webhook()?;
    let mut found =
        kube::Config::infer().await.context("cannot find Kubernetes; set KUBECONFIG, or run in a pod")?;
    // An eviction that a budget forbids is answered like an overload, and must not be tried again and again.
    found.default_retry = false;
    let kubernetes = kube::Client::try_from(found)?;
    let config = Arc::new(config);
    let mut admitting = tokio::task::JoinSet::new();
    if let Some((address, credentials)) = webhook {
        admitting.spawn(webhook::listen(address, &credentials, config.clone(), allot.clone()).await?);
    }
    tenure::serve(&config, &allot, &kubernetes, stop).await
}
