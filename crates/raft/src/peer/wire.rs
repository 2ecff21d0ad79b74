//! Conversions to and from the protocol's messages.

use allot_tls::ClusterKey;
use openraft::LogIdOptionExt;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, TransferLeaderRequest, VoteRequest, VoteResponse,
};
use tonic::Status;

use super::proto::{self, Empty, append_reply, call_reply, standing, verdict};
use crate::member::{Binding, Inspection, KeyTerms};
use crate::queue::Outcome;
use crate::status::PeerStatus;
use crate::store::{decode_entry, encode_entry};
use crate::types::{self, LogId, Types, Vote};
use crate::{Applied, ClusterId, Error, MAX_CALL_BYTES, Role, ServerId};

pub fn required<T>(field: Option<T>) -> Result<T, Status> {
    field.ok_or_else(|| Status::invalid_argument("a message lacks a required field"))
}

impl From<Vote> for proto::Vote {
    fn from(vote: Vote) -> Self {
        Self { term: vote.leader_id.term, server: vote.leader_id.node_id.0, committed: vote.committed }
    }
}

impl From<proto::Vote> for Vote {
    fn from(vote: proto::Vote) -> Self {
        types::vote(vote.term, vote.server, vote.committed)
    }
}

impl From<LogId> for proto::LogId {
    fn from(id: LogId) -> Self {
        Self { term: id.leader_id.term, leader: id.leader_id.node_id.0, index: id.index }
    }
}

impl From<proto::LogId> for LogId {
    fn from(id: proto::LogId) -> Self {
        types::log_id(id.term, id.leader, id.index)
    }
}

impl TryFrom<AppendEntriesRequest<Types>> for proto::AppendRequest {
    type Error = std::io::Error;

    fn try_from(request: AppendEntriesRequest<Types>) -> std::io::Result<Self> {
        let entries = request.entries.iter().map(|entry| encode_entry(entry).map(Into::into));
        Ok(Self {
            vote: Some(request.vote.into()),
            previous: request.prev_log_id.map(Into::into),
            committed: request.leader_commit.map(Into::into),
            entries: entries.collect::<Result<_, _>>()?,
        })
    }
}

impl TryFrom<proto::AppendRequest> for AppendEntriesRequest<Types> {
    type Error = Status;

    fn try_from(request: proto::AppendRequest) -> Result<Self, Status> {
        let prev_log_id = request.previous.map(LogId::from);
        let mut entries = Vec::with_capacity(request.entries.len());
        for (record, index) in request.entries.iter().zip(prev_log_id.next_index()..) {
            let invalid = Status::invalid_argument;
            let entry = decode_entry(record)
                .map_err(|error| invalid(format!("cannot read entry {index}: {error}")))?;
            ensure!(entry.log_id.index == index, invalid(format!("entry {index} is missing")));
            entries.push(entry);
        }
        let leader_commit = request.committed.map(Into::into);
        Ok(Self { vote: required(request.vote)?.into(), prev_log_id, leader_commit, entries })
    }
}

impl From<AppendEntriesResponse<Types>> for proto::AppendReply {
    fn from(response: AppendEntriesResponse<Types>) -> Self {
        use append_reply::{Outcome, Partial};
        let outcome = match response {
            AppendEntriesResponse::Success => Outcome::Accepted(Empty {}),
            AppendEntriesResponse::PartialSuccess(id) => {
                Outcome::Partial(Partial { matched: id.map(Into::into) })
            }
            AppendEntriesResponse::Conflict => Outcome::Conflict(Empty {}),
            AppendEntriesResponse::HigherVote(vote) => Outcome::HigherVote(vote.into()),
        };
        Self { outcome: Some(outcome) }
    }
}

impl TryFrom<proto::AppendReply> for AppendEntriesResponse<Types> {
    type Error = Status;

    fn try_from(reply: proto::AppendReply) -> Result<Self, Status> {
        use append_reply::Outcome;
        Ok(match required(reply.outcome)? {
            Outcome::Accepted(_) => Self::Success,
            Outcome::Partial(partial) => Self::PartialSuccess(partial.matched.map(Into::into)),
            Outcome::Conflict(_) => Self::Conflict,
            Outcome::HigherVote(vote) => Self::HigherVote(vote.into()),
        })
    }
}

impl From<VoteRequest<Types>> for proto::VoteRequest {
    fn from(VoteRequest { vote, last_log_id, leadership_transfer }: VoteRequest<Types>) -> Self {
        Self { vote: Some(vote.into()), last: last_log_id.map(Into::into), leadership_transfer }
    }
}

impl TryFrom<proto::VoteRequest> for VoteRequest<Types> {
    type Error = Status;

    fn try_from(request: proto::VoteRequest) -> Result<Self, Status> {
        let proto::VoteRequest { vote, last, leadership_transfer } = request;
        Ok(Self { vote: required(vote)?.into(), last_log_id: last.map(Into::into), leadership_transfer })
    }
}

impl From<VoteResponse<Types>> for proto::VoteReply {
    fn from(VoteResponse { vote, vote_granted, last_log_id }: VoteResponse<Types>) -> Self {
        Self { vote: Some(vote.into()), last: last_log_id.map(Into::into), granted: vote_granted }
    }
}

impl TryFrom<proto::VoteReply> for VoteResponse<Types> {
    type Error = Status;

    fn try_from(proto::VoteReply { vote, last, granted }: proto::VoteReply) -> Result<Self, Status> {
        Ok(Self { vote: required(vote)?.into(), vote_granted: granted, last_log_id: last.map(Into::into) })
    }
}

impl From<TransferLeaderRequest<Types>> for proto::TransferRequest {
    fn from(request: TransferLeaderRequest<Types>) -> Self {
        let last = request.last_log_id().map(|&id| id.into());
        Self { from: Some((*request.from_leader()).into()), to: request.to_node_id().0, last }
    }
}

impl TryFrom<proto::TransferRequest> for TransferLeaderRequest<Types> {
    type Error = Status;

    fn try_from(proto::TransferRequest { from, to, last }: proto::TransferRequest) -> Result<Self, Status> {
        Ok(Self::new(required(from)?.into(), ServerId(to), last.map(Into::into)))
    }
}

impl From<Outcome> for proto::Verdict {
    fn from(outcome: Outcome) -> Self {
        use verdict::Outcome as Wire;
        let outcome = match outcome {
            Ok(Applied { index, reply }) => Some(Wire::Applied(verdict::Applied { index, reply })),
            Err(Error::NotLeader | Error::Stopped) => Some(Wire::NotLeader(Empty {})),
            Err(Error::Busy) => Some(Wire::Busy(Empty {})),
            Err(_) => None,
        };
        Self { outcome }
    }
}

impl From<proto::Verdict> for Outcome {
    fn from(verdict: proto::Verdict) -> Self {
        match verdict.outcome {
            Some(verdict::Outcome::Applied(verdict::Applied { index, reply })) => {
                Ok(Applied { index, reply })
            }
            Some(verdict::Outcome::NotLeader(_)) => Err(Error::NotLeader),
            Some(verdict::Outcome::Busy(_)) => Err(Error::Busy),
            None => Err(Error::Unknown),
        }
    }
}

impl From<Result<bytes::Bytes, Error>> for proto::CallReply {
    fn from(reply: Result<bytes::Bytes, Error>) -> Self {
        let outcome = match reply {
            Ok(body) => call_reply::Outcome::Body(body),
            Err(Error::TooLarge { bytes, .. }) => call_reply::Outcome::OversizedBytes(bytes as u64),
            Err(error) => call_reply::Outcome::Refusal(error.to_string()),
        };
        Self { outcome: Some(outcome) }
    }
}

impl From<call_reply::Outcome> for Result<bytes::Bytes, Error> {
    fn from(outcome: call_reply::Outcome) -> Self {
        match outcome {
            call_reply::Outcome::Body(body) => Ok(body),
            call_reply::Outcome::Refusal(reason) => Err(Error::Refused(reason)),
            call_reply::Outcome::OversizedBytes(bytes) => {
                Err(Error::TooLarge { bytes: bytes as usize, limit: MAX_CALL_BYTES })
            }
        }
    }
}

impl From<Role> for standing::Role {
    fn from(role: Role) -> Self {
        match role {
            Role::Leader => Self::Leader,
            Role::Follower => Self::Follower,
            Role::Candidate => Self::Candidate,
            Role::Learner => Self::Learner,
        }
    }
}

impl From<standing::Role> for Option<Role> {
    fn from(role: standing::Role) -> Self {
        match role {
            standing::Role::Unspecified => None,
            standing::Role::Leader => Some(Role::Leader),
            standing::Role::Follower => Some(Role::Follower),
            standing::Role::Candidate => Some(Role::Candidate),
            standing::Role::Learner => Some(Role::Learner),
        }
    }
}

impl From<PeerStatus> for proto::Standing {
    fn from(status: PeerStatus) -> Self {
        let PeerStatus { role, applied, members, committed, wall_clock_ms, cluster_time_ms } = status;
        Self {
            role: standing::Role::from(role).into(),
            applied,
            members: members.into_iter().map(|id| id.0).collect(),
            committed: committed.map(Into::into),
            wall_clock_ms,
            cluster_time_ms,
        }
    }
}

impl TryFrom<proto::Standing> for PeerStatus {
    type Error = Status;

    fn try_from(standing: proto::Standing) -> Result<Self, Status> {
        Ok(Self {
            role: required(standing.role().into())?,
            applied: standing.applied,
            members: standing.members.into_iter().map(ServerId).collect(),
            committed: standing.committed.map(Into::into),
            wall_clock_ms: standing.wall_clock_ms,
            cluster_time_ms: standing.cluster_time_ms,
        })
    }
}

impl From<Binding> for proto::Binding {
    fn from(Binding { cluster, initial_members }: Binding) -> Self {
        Self { cluster: cluster.0, founders: initial_members.into_iter().map(|id| id.0).collect() }
    }
}

impl From<proto::Binding> for Binding {
    fn from(binding: proto::Binding) -> Self {
        let initial_members = binding.founders.into_iter().map(ServerId).collect();
        Self { cluster: ClusterId(binding.cluster), initial_members }
    }
}

impl proto::BindRequest {
    pub(super) fn new(binding: Binding, terms: &KeyTerms) -> Self {
        let proto::Binding { cluster, founders } = binding.into();
        let key = terms.key.as_ref().map(|key| key.pem().to_owned());
        Self { cluster, founders, key, has_old_peers: terms.has_old_peers }
    }

    pub(crate) fn parse(self) -> Result<(Binding, KeyTerms), Status> {
        let Self { cluster, founders, key, has_old_peers } = self;
        let key = key.as_deref().map(ClusterKey::from_pem).transpose();
        let key = key.map_err(|error| Status::invalid_argument(error.to_string()))?;
        Ok((proto::Binding { cluster, founders }.into(), KeyTerms { key, has_old_peers }))
    }
}

impl From<Inspection> for proto::Allegiance {
    fn from(Inspection { name, binding, required_cluster, key }: Inspection) -> Self {
        Self {
            name,
            binding: binding.map(Into::into),
            required_cluster: required_cluster.map(|id| id.0),
            key,
        }
    }
}

impl From<proto::Allegiance> for Inspection {
    fn from(proto::Allegiance { name, binding, required_cluster, key }: proto::Allegiance) -> Self {
        Self {
            name,
            binding: binding.map(Into::into),
            required_cluster: required_cluster.map(ClusterId),
            key,
        }
    }
}
