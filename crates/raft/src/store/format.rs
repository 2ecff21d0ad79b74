//! The stored forms of entries, votes, log ids and snapshot headers.
//!
//! A record is a version byte, a bincode body, and the CRC-32 of both. bincode stores no names or types, so
//! the `V1` types must never change. They are this crate's own, so that no release of openraft can change
//! them. The files in `golden/` pin their bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io;

use bytes::Bytes;
use openraft::EntryPayload;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::ServerId;
use crate::error::UnknownVersion;
use crate::types::{self, Batch, Entry, LogId, MemberInfo, Membership, SnapshotMeta, StoredMembership, Vote};

const VERSION: u8 = 1;

/// This is twice the largest batch, so nothing that can be proposed is refused here.
pub const MAX_RECORD_BYTES: usize = 2 * crate::MAX_PROPOSAL_BYTES;

/// Without a limit, a damaged length aborts the process. bincode limits the decoded size, and one byte can
/// decode to eight.
fn codec() -> impl bincode::config::Config {
    bincode::config::standard().with_limit::<{ 16 * MAX_RECORD_BYTES }>()
}

pub fn damaged(cause: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

fn encode_record(body: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut record = vec![VERSION];
    bincode::serde::encode_into_std_write(body, &mut record, codec()).map_err(io::Error::other)?;
    record.extend(crc32fast::hash(&record).to_le_bytes());
    if record.len() > MAX_RECORD_BYTES {
        return Err(io::Error::other(format!("a record of {} bytes could not be read back", record.len())));
    }
    Ok(record)
}

fn decode_record<T: DeserializeOwned>(record: &[u8]) -> io::Result<T> {
    let Some((checksummed @ [version, body @ ..], checksum)) = record.split_last_chunk() else {
        return Err(damaged("a record is cut short"));
    };
    let is_intact =
        record.len() <= MAX_RECORD_BYTES && crc32fast::hash(checksummed) == u32::from_le_bytes(*checksum);
    ensure!(is_intact, damaged("a record fails its checksum"));
    ensure!(*version == VERSION, UnknownVersion((*version).into()).into());
    let (value, used) = bincode::serde::decode_from_slice(body, codec()).map_err(damaged)?;
    ensure!(used == body.len(), damaged("a record has bytes to spare"));
    Ok(value)
}

#[derive(Serialize, Deserialize)]
struct VoteV1 {
    term: u64,
    server: u64,
    committed: bool,
}

#[derive(Serialize, Deserialize)]
struct LogIdV1 {
    term: u64,
    leader: u64,
    index: u64,
}

#[derive(Serialize, Deserialize)]
struct WatermarkV1 {
    vote: Option<VoteV1>,
    last: Option<LogIdV1>,
}

#[derive(Serialize, Deserialize)]
struct EntryV1 {
    id: LogIdV1,
    payload: PayloadV1,
}

#[derive(Serialize, Deserialize)]
enum PayloadV1 {
    Blank,
    Batch { time_ms: u64, proposals: Vec<Bytes> },
    Membership(MembershipV1),
}

#[derive(Serialize, Deserialize)]
struct MembershipV1 {
    /// There is one set of voters, or two during joint consensus.
    voters: Vec<Vec<u64>>,
    members: Vec<MemberV1>,
}

#[derive(Serialize, Deserialize)]
struct MemberV1 {
    id: u64,
    name: String,
    peer_address: String,
    client_address: String,
}

#[derive(Serialize, Deserialize)]
struct SnapshotHeaderV1 {
    last: Option<LogIdV1>,
    membership_since: Option<LogIdV1>,
    membership: MembershipV1,
}

impl From<Vote> for VoteV1 {
    fn from(vote: Vote) -> Self {
        Self { term: vote.leader_id.term, server: vote.leader_id.node_id.0, committed: vote.committed }
    }
}

impl From<VoteV1> for Vote {
    fn from(VoteV1 { term, server, committed }: VoteV1) -> Self {
        types::vote(term, server, committed)
    }
}

impl From<LogId> for LogIdV1 {
    fn from(id: LogId) -> Self {
        Self { term: id.leader_id.term, leader: id.leader_id.node_id.0, index: id.index }
    }
}

impl From<LogIdV1> for LogId {
    fn from(id: LogIdV1) -> Self {
        types::log_id(id.term, id.leader, id.index)
    }
}

impl From<&Membership> for MembershipV1 {
    fn from(membership: &Membership) -> Self {
        let voters = membership.get_joint_config().iter().map(|set| set.iter().map(|id| id.0).collect());
        let members = membership.nodes().map(|(id, info)| {
            let MemberInfo { name, peer_address, client_address } = info.clone();
            MemberV1 { id: id.0, name, peer_address, client_address }
        });
        Self { voters: voters.collect(), members: members.collect() }
    }
}

impl TryFrom<MembershipV1> for Membership {
    type Error = io::Error;

    fn try_from(stored: MembershipV1) -> io::Result<Self> {
        if stored.voters.is_empty() && stored.members.is_empty() {
            return Ok(Self::default());
        }
        let voters = stored.voters.into_iter().map(|set| BTreeSet::from_iter(set.into_iter().map(ServerId)));
        let mut members = BTreeMap::new();
        for MemberV1 { id, name, peer_address, client_address } in stored.members {
            members.insert(ServerId(id), MemberInfo { name, peer_address, client_address });
        }
        Self::new(voters.collect(), members).map_err(damaged)
    }
}

pub fn encode_entry(entry: &Entry) -> io::Result<Vec<u8>> {
    let payload = match &entry.payload {
        EntryPayload::Blank => PayloadV1::Blank,
        EntryPayload::Normal(batch) => {
            PayloadV1::Batch { time_ms: batch.time_ms, proposals: batch.proposals.clone() }
        }
        EntryPayload::Membership(membership) => PayloadV1::Membership(membership.into()),
    };
    encode_record(&EntryV1 { id: entry.log_id.into(), payload })
}

pub fn decode_entry(record: &[u8]) -> io::Result<Entry> {
    let EntryV1 { id, payload } = decode_record(record)?;
    let payload = match payload {
        PayloadV1::Blank => EntryPayload::Blank,
        PayloadV1::Batch { time_ms, proposals } => EntryPayload::Normal(Batch { time_ms, proposals }),
        PayloadV1::Membership(membership) => EntryPayload::Membership(membership.try_into()?),
    };
    Ok(Entry { log_id: id.into(), payload })
}

pub fn encode_vote(vote: &Vote) -> io::Result<Vec<u8>> {
    encode_record(&VoteV1::from(*vote))
}

pub fn decode_vote(record: &[u8]) -> io::Result<Vote> {
    decode_record::<VoteV1>(record).map(Vote::from)
}

pub fn encode_watermark(vote: Option<Vote>, last: Option<LogId>) -> io::Result<Vec<u8>> {
    encode_record(&WatermarkV1 { vote: vote.map(VoteV1::from), last: last.map(LogIdV1::from) })
}

pub fn decode_watermark(record: &[u8]) -> io::Result<(Option<Vote>, Option<LogId>)> {
    decode_record(record).map(|WatermarkV1 { vote, last }| (vote.map(Vote::from), last.map(LogId::from)))
}

pub fn encode_position(id: Option<LogId>) -> io::Result<Vec<u8>> {
    encode_record(&id.map(LogIdV1::from))
}

pub fn decode_position(record: &[u8]) -> io::Result<Option<LogId>> {
    Ok(decode_record::<Option<LogIdV1>>(record)?.map(LogId::from))
}

pub fn encode_owner(id: ServerId) -> io::Result<Vec<u8>> {
    encode_record(&id.0)
}

pub fn decode_owner(record: &[u8]) -> io::Result<ServerId> {
    decode_record(record).map(ServerId)
}

pub fn encode_snapshot_header(meta: &SnapshotMeta) -> io::Result<Vec<u8>> {
    encode_record(&SnapshotHeaderV1 {
        last: meta.last_log_id.map(LogIdV1::from),
        membership_since: meta.last_membership.log_id().map(LogIdV1::from),
        membership: meta.last_membership.membership().into(),
    })
}

pub fn decode_snapshot_header(record: &[u8]) -> io::Result<SnapshotMeta> {
    let SnapshotHeaderV1 { last, membership_since, membership } = decode_record(record)?;
    Ok(SnapshotMeta {
        last_log_id: last.map(LogId::from),
        last_membership: StoredMembership::new(membership_since.map(LogId::from), membership.try_into()?),
    })
}
