//! The cluster version, which lets servers of two releases apply one log in the same way.
//!
//! Every server writes and applies the log at the cluster version, whatever its own release. The leader
//! raises the version once every member runs a release that knows the new one.

use std::sync::Arc;
use std::time::Duration;

use allot_model::format;
use allot_state::Command;
use futures_util::future::join_all;

use crate::error::Result;
use crate::server::Server;

const ASK_EVERY: Duration = Duration::from_secs(1);

impl Server {
    /// Raises the cluster version to the highest that every member can apply. A member that does not answer may
    /// run any release, so it prevents the change.
    pub async fn raise_version(&self) -> Result<()> {
        let releases = join_all(self.replica.members().iter().map(|member| self.release_of(member.id))).await;
        let common = releases.into_iter().map(|release| release.map_or(0, |release| release.version)).min();
        if let Some(version) = common.filter(|&common| common > self.state().version()) {
            // From the next version on, servers speak only with those that have the key.
            if self.replica.has_old_peers() {
                self.replica.share_key().await?;
            }
            self.commit(&Command::RaiseVersion(version)).await?;
            tracing::info!("every server can apply cluster version {version}, so it is now in use");
            self.log_first_store_settings().await;
        }
        Ok(())
    }

    /// The archiver would do this too, but a new cluster's first job may finish before it does.
    pub async fn log_first_store_settings(&self) {
        if let Ok(state) = self.fresh_state().await
            && state.version() > format::FIRST
        {
            self.log_store_settings(&state).await.ok();
        }
    }
}

pub async fn raise_while_leading(server: Arc<Server>) {
    let mut last_failure = None;
    loop {
        tokio::time::sleep(ASK_EVERY).await;
        let is_leader = server.replica.leadership().borrow().leader_period.is_some();
        if is_leader && server.state().version() < format::LATEST {
            let failure = server.raise_version().await.err().map(|error| error.message);
            if let Some(cause) = failure.as_ref().filter(|_| failure != last_failure) {
                tracing::warn!("cannot raise the cluster version yet: {cause}");
            }
            last_failure = failure;
        }
    }
}
