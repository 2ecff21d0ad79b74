//! openraft's generic types, instantiated for this crate. The serde derives only satisfy openraft's bounds
//! and are never used: the stored forms are in `store::format`, and the wire forms are in `peer::wire`.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Member, ServerId};

openraft::declare_raft_types!(pub Types: D = Batch, R = Vec<Bytes>, NodeId = ServerId, Node = MemberInfo);

pub type LeaderId = openraft::impls::leader_id_adv::LeaderId<u64, ServerId>;
pub type Entry = openraft::Entry<LeaderId, openraft::EntryPayload<Batch, ServerId, MemberInfo>>;
pub type LogId = openraft::LogId<LeaderId>;
pub type Vote = openraft::Vote<LeaderId>;
pub type Membership = openraft::Membership<ServerId, MemberInfo>;
pub type StoredMembership = openraft::StoredMembership<LeaderId, ServerId, MemberInfo>;
pub type SnapshotMeta = openraft::SnapshotMeta<LeaderId, ServerId, MemberInfo>;

pub fn log_id(term: u64, leader: u64, index: u64) -> LogId {
    LogId::new(LeaderId { term, node_id: ServerId(leader) }, index)
}

pub fn vote(term: u64, server: u64, committed: bool) -> Vote {
    Vote { leader_id: LeaderId { term, node_id: ServerId(server) }, committed }
}

/// The payload of an ordinary entry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    pub time_ms: u64,
    pub proposals: Vec<Bytes>,
}

impl fmt::Display for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} proposals", self.proposals.len())
    }
}

/// Even an empty entry adds this much to sled's file. sled also keeps some memory for each entry until it is
/// purged.
const ENTRY_OVERHEAD_BYTES: usize = 512;

/// Roughly how many bytes an entry takes, in memory or on disk. It is never near zero, so a bound on this
/// size also bounds the number of entries.
pub fn entry_size(entry: &Entry) -> usize {
    let proposals = match &entry.payload {
        openraft::EntryPayload::Normal(batch) => batch.proposals.as_slice(),
        _ => &[],
    };
    ENTRY_OVERHEAD_BYTES + proposals.iter().map(|proposal| size_of::<Bytes>() + proposal.len()).sum::<usize>()
}

/// A [`Member`] without its id, which openraft stores separately.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberInfo {
    pub name: String,
    pub peer_address: String,
    pub client_address: String,
}

impl MemberInfo {
    pub fn member(&self, id: ServerId) -> Member {
        let Self { name, peer_address, client_address } = self.clone();
        Member { id, name, peer_address, client_address }
    }
}

impl From<Member> for MemberInfo {
    fn from(Member { name, peer_address, client_address, .. }: Member) -> Self {
        Self { name, peer_address, client_address }
    }
}
