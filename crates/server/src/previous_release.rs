//! What a server needs only to work beside servers of release 0.1, during a rolling upgrade.
//!
//! The next release replaces this module. Reading what 0.1 stored is permanent, and is not here.

use std::sync::Arc;

use allot_model::format;

use crate::server::Server;

/// 0.1 has no code for a full disk. It refuses a piece of a blob with a message that contains these words.
const DISK_FULL: &str = "too little free disk space";

pub fn refusal_means_disk_full(refusal: &str) -> bool {
    refusal.contains(DISK_FULL)
}

/// The refusal by which a 0.1 server learns that this server's disk is full.
pub fn disk_full_refusal(server: &str) -> String {
    format!("{DISK_FULL} on {server}")
}

impl Server {
    /// 0.1's servers cannot prove themselves without certificates, and none is left once the version has risen.
    pub fn require_proof_if_upgraded(&self) {
        if self.replica.has_old_peers() && self.state().version() > format::FIRST {
            self.replica.require_proof();
        }
    }
}

pub async fn require_proof_once_upgraded(server: Arc<Server>) {
    server.states.clone().wait_for(|state| state.version() > format::FIRST).await.map(drop).ok();
    server.require_proof_if_upgraded();
    std::future::pending().await
}
