//! The ids of servers and clusters, and what a server reports about itself.

use std::fmt;
use std::str::FromStr;

use allot_tls::ClusterKey;
use serde::{Deserialize, Serialize};

/// Chosen at random when a cluster is bootstrapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClusterId(pub u64);

/// Chosen at random when a directory is created, so a server that loses its disk returns as a different
/// server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ServerId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("an id is 16 hexadecimal digits")]
pub struct ParseIdError;

/// Shows and parses an id as 16 hexadecimal digits.
macro_rules! impl_hex_text {
    ($id:ty) => {
        impl fmt::Display for $id {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:016x}", self.0)
            }
        }

        impl FromStr for $id {
            type Err = ParseIdError;

            fn from_str(text: &str) -> Result<Self, ParseIdError> {
                let bytes = hex::FromHex::from_hex(text).map_err(|_| ParseIdError)?;
                Ok(Self(u64::from_be_bytes(bytes)))
            }
        }
    };
}
impl_hex_text!(ClusterId);
impl_hex_text!(ServerId);

impl From<u64> for ServerId {
    fn from(id: u64) -> Self {
        Self(id)
    }
}

/// A server, as the cluster records it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub id: ServerId,
    pub name: String,
    pub peer_address: String,
    pub client_address: String,
}

/// A server's role, as it sees it. A leader that has lost its quorum counts as a candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Leader,
    Follower,
    Candidate,
    Learner,
}

/// A member, and the status that it reported.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberStatus {
    pub member: Member,
    /// This is None if the member did not answer.
    pub role: Option<Role>,
    /// The index of the last entry that the member's state machine has published.
    pub applied: Option<u64>,
    /// How far the member's wall clock is ahead of the cluster time. It is negative if the clock is behind.
    pub clock_offset_ms: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leadership {
    /// The leader, if this server has heard from it recently. It is this server itself during a leader
    /// period.
    pub leader: Option<ServerId>,
    /// This is set while this server leads with a recently confirmed quorum. The number rises with each
    /// leader period of this replica, even within one term. It means nothing to another replica, or after a
    /// restart.
    pub leader_period: Option<u64>,
}

/// The permanent association of a directory with one cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    pub cluster: ClusterId,
    /// The members at bootstrap, in ascending order. They distinguish a retry of an unfinished bootstrap from
    /// a competing bootstrap, and a recovered cluster from the cluster that it came from.
    pub initial_members: Vec<ServerId>,
}

/// How a server that is being bound is to know its peers.
#[derive(Clone)]
pub struct KeyTerms {
    /// None leaves the server with the key that it has.
    pub key: Option<ClusterKey>,
    /// Whether the cluster may have servers of release 0.1, which cannot prove themselves.
    pub has_old_peers: bool,
}

/// A server's answer when it is inspected, before a bootstrap or before it is added as a learner.
pub struct Inspection {
    pub name: String,
    pub binding: Option<Binding>,
    /// The only cluster that the server's configuration lets it join.
    pub required_cluster: Option<ClusterId>,
    /// The server's key in PEM, unless the caller may not have proved itself.
    pub key: Option<String>,
}
