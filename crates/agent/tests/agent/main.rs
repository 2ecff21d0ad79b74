//! The agent and a real keeper run real processes, for a scripted server on loopback.

// Clippy knows the test functions, but not their helpers.
#![allow(clippy::unwrap_used)]

mod files;
mod leases;
mod node;
mod restarts;
mod server;
mod sessions;
mod stopping;
mod tasks;
mod upgrades;

use std::time::Duration;

/// How long any condition may take. A passing test never waits it out.
const PATIENCE: Duration = Duration::from_secs(30);
/// A grace that no test outlasts.
const FOREVER: Duration = Duration::from_secs(3600);

async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

async fn until(what: &str, mut condition: impl FnMut() -> bool) {
    soon(what, async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}
