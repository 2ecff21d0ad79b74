//! The cluster version, which lets servers of two releases apply one log alike.

use std::sync::Arc;
use std::time::Duration;

use allot_state::Command;
use futures_util::future::join_all;
use prost::Message;

use crate::server::Server;

const ASK_EVERY: Duration = Duration::from_secs(1);

/// What a server runs.
#[derive(Message)]
pub(crate) struct Release {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    /// The highest cluster version that it can apply.
    #[prost(uint32, tag = "2")]
    pub(crate) version: u32,
}

impl Server {
    pub(crate) fn release(&self) -> Release {
        Release { name: env!("CARGO_PKG_VERSION").into(), version: self.config.version }
    }
}

/// While this server leads and knows a higher version, waits for the last member to know it too.
pub(crate) async fn raise_when_all_can(server: Arc<Server>) {
    loop {
        tokio::time::sleep(ASK_EVERY).await;
        let present = server.state().version();
        if present >= server.config.version || server.replica.leadership().borrow().leader_period.is_none() {
            continue;
        }
        let releases =
            join_all(server.replica.members().iter().map(|member| server.release_of(member.id))).await;
        // One that does not answer counts as the lowest.
        let common =
            releases.into_iter().map(|release| release.map(|release| release.version)).min().flatten();
        if let Some(version) = common.filter(|&common| common > present)
            && server.commit(&Command::RaiseVersion(version)).await.is_ok()
        {
            tracing::info!("every server can apply cluster version {version}, so it is now in use");
        }
    }
}
