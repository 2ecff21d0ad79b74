//! Calls about queues, nodes, events, tokens and servers.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allot_model::format::TooNew;
use allot_model::{
    ClusterView, Cursor, Dimension, EventView, Forecast, Identity, JobId, JobRef, JobSpec, Name, NodeView,
    Preempted, QueueChanges, QueueView, ServerIdentity, TokenHash, TokenId, TokenTerms, TokenView,
    UsageReport, format,
};
use futures_util::future::try_join_all;
use serde::Serialize;
use tonic::Code;

use super::failover::{Kind, call};
use super::{Client, Error, LONG_POLL, Pages, Result, decode, decode_all, request_id};
use crate::proto::revoke_tokens_request::Which;
use crate::{millis, proto, required};

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AppliedQueues {
    pub changes: QueueChanges,
    /// Settings that are valid, but probably not intended.
    pub warnings: Vec<String>,
    /// Only a dry run has a forecast.
    pub forecast: Option<Forecast>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct EventPage {
    /// The oldest event is first.
    pub events: Vec<EventView>,
    /// The next page starts after this cursor, on any server.
    pub cursor: Cursor,
}

/// Generates a token of 256 random bits.
pub fn new_token() -> String {
    TokenHash::format_token(rand::random())
}

fn refusal(too_new: TooNew) -> Error {
    Error::Refused { code: Code::FailedPrecondition, message: too_new.to_string() }
}

impl Client {
    /// Lists every queue. Each parent comes just before its subtree.
    pub async fn queues(&self) -> Result<Vec<QueueView>> {
        decode_all(call!(self, Kind::Read, list_queues, proto::ListQueuesRequest::default()).await?.queues)
    }

    /// Replaces the queues with those in the text of a queue file. With `dry_run`, only says what would
    /// change.
    pub async fn apply_queues(&self, file: &str, dry_run: bool) -> Result<AppliedQueues> {
        let request = proto::ApplyQueuesRequest { request_id: request_id(), file: file.to_owned(), dry_run };
        let kind = if dry_run { Kind::Read } else { Kind::Change };
        let reply = call!(self, kind, apply_queues, request).await?;
        let changes = decode(&reply)?;
        Ok(AppliedQueues {
            changes,
            warnings: reply.warnings,
            forecast: reply.forecast.map(decode).transpose()?,
        })
    }

    /// Returns the queue file as it was applied.
    pub async fn export_queues(&self) -> Result<String> {
        Ok(call!(self, Kind::Read, export_queues, proto::ExportQueuesRequest {}).await?.file)
    }

    /// Lists the latest preemptions, newest first.
    pub async fn preemptions(&self) -> Result<Vec<Preempted>> {
        let request = proto::ListPreemptionsRequest::default();
        decode_all(call!(self, Kind::Read, list_preemptions, request).await?.preemptions)
    }

    /// Sums what has been used over the last `span`.
    pub async fn usage(&self, span: Duration, by: &[Dimension]) -> Result<UsageReport> {
        let request = proto::GetUsageRequest {
            span_ms: millis(span),
            by: by.iter().map(ToString::to_string).collect(),
            ..Default::default()
        };
        decode(call!(self, Kind::Read, get_usage, request).await?)
    }

    /// Lists every node, by name.
    pub fn nodes(&self) -> Pages<NodeView> {
        Pages::new(self, String::new(), |client, from| async move {
            let request = proto::ListNodesRequest { from, ..Default::default() };
            let reply = call!(client, Kind::Read, list_nodes, request).await?;
            Ok((decode_all(reply.nodes)?, reply.next))
        })
    }

    /// Returns those of the nodes that exist. It reads only the pages that they are on.
    pub async fn nodes_named(&self, names: &BTreeSet<Name>) -> Result<Vec<NodeView>> {
        let limit = u32::from(names.len() == 1);
        let mut found = Vec::new();
        let mut from = names.first();
        while let Some(first) = from {
            let request = proto::ListNodesRequest { from: first.to_string(), limit, ..Default::default() };
            let page: Vec<NodeView> = decode_all(call!(self, Kind::Read, list_nodes, request).await?.nodes)?;
            from = page.last().and_then(|last| names.iter().find(|name| **name > last.name && *name > first));
            found.extend(page.into_iter().filter(|node| names.contains(&node.name)));
        }
        Ok(found)
    }

    /// Lists the newest events of the cluster, or of one job. It returns at most `limit` events, and never
    /// more than 2000.
    pub async fn recent_events(&self, job: Option<JobId>, limit: u32) -> Result<EventPage> {
        self.events(job, None, limit, Duration::ZERO).await
    }

    /// Lists the events that follow `cursor`, and waits a few seconds if there are none yet. A cursor that
    /// has fallen too far behind is refused with [`Code::OutOfRange`].
    pub async fn events_after(&self, job: Option<JobId>, cursor: Cursor) -> Result<EventPage> {
        self.events(job, Some(cursor), 0, LONG_POLL).await
    }

    async fn events(
        &self,
        job: Option<JobId>,
        after: Option<Cursor>,
        limit: u32,
        wait: Duration,
    ) -> Result<EventPage> {
        let request = proto::ListEventsRequest {
            after: after.map(Into::into),
            job: job.map(|id| (&JobRef::Id(id)).into()),
            limit,
            wait_ms: millis(wait) as u32,
        };
        let reply = call!(self, Kind::Slow(wait), list_events, request).await?;
        let cursor = required(reply.cursor, "cursor").map_err(Error::BadReply)?;
        Ok(EventPage { events: decode_all(reply.events)?, cursor })
    }

    /// Creates a token, and returns its id and the token. Only its hash is sent, so the token cannot be
    /// retrieved later. To rotate a token, create the new one, and then revoke the old one with
    /// [`Self::revoke_token`].
    pub async fn create_token(&self, identity: &Identity, terms: &TokenTerms) -> Result<(TokenId, String)> {
        identity.check()?;
        terms.check(identity.role)?;
        if terms.vouches {
            self.require_version("a login node's token", 2).await?;
        }
        let token = new_token();
        let request = proto::CreateTokenRequest {
            request_id: request_id(),
            identity: Some(identity.into()),
            lifetime_ms: terms.lifetime.map(millis),
            pools: terms.pools.iter().map(ToString::to_string).collect(),
            vouches: terms.vouches,
            token_sha256: TokenHash::of(&token).0.into(),
        };
        Ok((TokenId(call!(self, Kind::Change, create_token, request).await?.id), token))
    }

    /// Returns a link that signs one browser in to the dashboard. It points at the server that answered, and
    /// is valid for an hour.
    pub async fn sign_in_link(&self) -> Result<String> {
        let code = new_token();
        let request = proto::SignInRequest {
            request_id: request_id(),
            token_sha256: TokenHash::of(&code).0.into(),
            link: true,
        };
        call!(self, Kind::Change, sign_in, request).await?;
        Ok(format!("{}/#sign-in={code}", self.servers[self.preferred.load(Relaxed)].url()))
    }

    /// Lists the caller's own tokens or, for an admin, every token.
    pub fn tokens(&self) -> Pages<TokenView> {
        Pages::new(self, 0, |client, from| async move {
            let reply = call!(client, Kind::Read, list_tokens, proto::ListTokensRequest { from }).await?;
            Ok((decode_all(reply.tokens)?, reply.next))
        })
    }

    /// Revokes one token, and returns its id.
    pub async fn revoke_token(&self, id: TokenId) -> Result<Vec<TokenId>> {
        self.revoke(Which::Id(id.0)).await
    }

    /// Revokes all of a user's tokens, and returns their ids.
    pub async fn revoke_tokens_of(&self, user: &str) -> Result<Vec<TokenId>> {
        self.revoke(Which::User(user.to_owned())).await
    }

    async fn revoke(&self, which: Which) -> Result<Vec<TokenId>> {
        let request = proto::RevokeTokensRequest { request_id: request_id(), which: Some(which) };
        Ok(call!(self, Kind::Change, revoke_tokens, request).await?.ids.into_iter().map(TokenId).collect())
    }

    /// Lists the servers and their roles. This works even when there is no quorum.
    pub async fn cluster(&self) -> Result<ClusterView> {
        decode(call!(self, Kind::Read, get_cluster, proto::GetClusterRequest {}).await?)
    }

    /// Fails if `value` needs a higher version than the cluster has. An old server would ignore the protobuf
    /// fields that it does not know, and so run a different job from the one that was asked for.
    pub(super) async fn check_version(&self, value: &impl Serialize) -> Result<()> {
        let version = self.version_for(format::required_version(value)).await?;
        format::check(version, value).map_err(refusal)
    }

    /// Like [`Self::check_version`]. A default that an old cluster lacks does not count, since it is sent in
    /// fields that an old server may ignore.
    pub(super) async fn check_job_version(&self, spec: &JobSpec) -> Result<()> {
        // Version 1 can store labels, but its servers do not take them from a submission.
        if !spec.labels.is_empty() {
            self.require_version("`labels`", 2).await?;
        }
        // The innermost parts go first, because a refusal cannot name a field that is inside an `Option`.
        let sweeps = Vec::from_iter(spec.groups.iter().filter_map(|group| group.sweep()));
        let launches = Vec::from_iter(spec.groups.iter().filter_map(|group| group.launch.as_ref()));
        self.check_version(&(sweeps, launches)).await?;
        self.check_version(&spec.clone().for_cluster_version(format::FIRST)).await
    }

    /// Whether the cluster's version is at least `needed`.
    pub async fn has_version(&self, needed: u32) -> Result<bool> {
        Ok(self.version_for(needed).await? >= needed)
    }

    /// Fails with a message that names `feature` if the cluster's version is below `needed`.
    pub(super) async fn require_version(&self, feature: &str, needed: u32) -> Result<()> {
        match self.version_for(needed).await? {
            found if found < needed => Err(refusal(TooNew { feature: feature.into(), needed, found })),
            _ => Ok(()),
        }
    }

    /// Returns the cluster's version, or an earlier one that is at least `needed`.
    async fn version_for(&self, needed: u32) -> Result<u32> {
        if self.cluster_version.load(Relaxed) < needed {
            self.cluster_version.fetch_max(self.cluster().await?.version, Relaxed);
        }
        Ok(self.cluster_version.load(Relaxed))
    }

    /// Asks each of this client's servers who it is. The answers are in the order of [`Self::servers`].
    pub async fn identify(&self) -> Result<Vec<ServerIdentity>> {
        let identify = |client: Self| async move {
            call!(client, Kind::Read, identify, proto::IdentifyRequest {}).await.map(Into::into)
        };
        try_join_all((0..self.servers.len()).map(|position| identify(self.pinned_to(position)))).await
    }
}
