use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use allot_tls::MutualTls;
use openraft::SnapshotPolicy;

use crate::{ClusterId, OpenError};

/// How to run a [`Replica`](crate::Replica).
#[derive(Clone, Debug)]
pub struct Config {
    /// The directory for the identity, the log and the snapshot. It is created if it is missing.
    pub dir: PathBuf,
    /// The server's name, which is recorded in its directory.
    pub name: String,
    /// The `host:port` at which other servers reach this one.
    pub peer_address: String,
    /// The URL at which clients reach this server. This crate only stores it.
    pub client_address: String,
    /// Without certificates, servers prove themselves by the cluster's key.
    pub tls: Option<MutualTls>,
    /// If this is set, a directory that belongs to any other cluster is refused.
    pub cluster: Option<ClusterId>,
    /// The heartbeat interval. A heartbeat counts only if it is answered within this time, so keep it well
    /// above a round trip.
    pub heartbeat: Duration,
    /// The end of the range is the leader's lease. A failover takes the lease plus a random time from the
    /// range.
    pub election_timeout: Range<Duration>,
    /// A snapshot is taken whenever the log has grown by this much.
    pub snapshot_after_bytes: u64,
}

impl Config {
    /// Defaults for a local network, on which a failover takes under a second.
    pub fn new(dir: PathBuf, name: String, peer_address: String, client_address: String) -> Self {
        Self {
            dir,
            name,
            peer_address,
            client_address,
            tls: None,
            cluster: None,
            heartbeat: Duration::from_millis(50),
            election_timeout: Duration::from_millis(200)..Duration::from_millis(400),
            snapshot_after_bytes: 64 << 20,
        }
    }

    /// How long a leader may act as leader after a quorum has acknowledged it.
    pub(crate) fn lease(&self) -> Duration {
        self.election_timeout.end
    }

    pub(crate) fn for_openraft(&self) -> Result<openraft::Config, OpenError> {
        let Range { start, end } = self.election_timeout;
        let require =
            |is_met: bool, rule: &str| if is_met { Ok(()) } else { Err(OpenError::Config(rule.into())) };
        require(!self.name.is_empty(), "a server needs a name")?;
        require(self.heartbeat >= Duration::from_millis(1), "the heartbeat must be at least 1ms")?;
        require(start / 2 >= self.heartbeat, "the election timeout must be at least two heartbeats")?;
        require(start.as_millis() < end.as_millis(), "the election timeout must be a range, low to high")?;
        require(end <= Duration::from_secs(3600), "the election timeout must be at most an hour")?;
        require(self.snapshot_after_bytes > 0, "the log must be allowed to grow between snapshots")?;

        let config = openraft::Config {
            cluster_name: "allot".into(),
            heartbeat_interval: self.heartbeat.as_millis() as u64,
            election_timeout_min: start.as_millis() as u64,
            election_timeout_max: end.as_millis() as u64,
            enable_pre_vote: Some(true),
            // The state machine lives in memory, so a restarted leader may be behind what it has
            // acknowledged.
            enable_leader_restore: Some(false),
            // openraft counts entries; `compaction` decides both of these by bytes.
            snapshot_policy: SnapshotPolicy::Never,
            max_in_snapshot_log_to_keep: u64::MAX,
            // A follower that restarts on an older copy of its directory is sent again what it has lost.
            // `rollback` keeps its vote from undoing a commit meanwhile.
            allow_log_reversion: Some(true),
            api_channel_size: Some(1024),
            ..Default::default()
        };
        config.validate().map_err(|error| OpenError::Config(error.to_string()))
    }
}
