//! What a server tells its peers about itself.

use crate::types::LogId;
use crate::{Role, ServerId};

/// A server's answer to a status request from a peer. A server of release 0.1 sends no `committed` and no
/// times.
#[derive(Clone, Debug)]
pub struct PeerStatus {
    pub role: Role,
    /// The last index that the server published.
    pub applied: Option<u64>,
    pub members: Vec<ServerId>,
    pub committed: Option<LogId>,
    pub wall_clock_ms: Option<u64>,
    pub cluster_time_ms: Option<u64>,
}

impl PeerStatus {
    pub fn clock_offset_ms(&self) -> Option<i64> {
        self.wall_clock_ms?.checked_signed_diff(self.cluster_time_ms?)
    }
}
