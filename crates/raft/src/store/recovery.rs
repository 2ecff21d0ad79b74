//! Forced recovery: turns one stopped server into a cluster of one, after its quorum has been lost for good.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::time::SystemTime;

use bytes::Bytes;
use openraft::{EntryPayload, LogIdOptionExt};

use super::disk::Disk;
use super::files::DirectoryLock;
use super::identity::Identity;
use super::snapshots::Snapshots;
use crate::types::{self, Batch, Entry, MemberInfo, Membership};
use crate::{Member, OpenError, ServerId};

/// What a recovery found.
#[derive(Debug)]
pub struct Recovery {
    pub survivor: Member,
    /// The former members, which have been removed.
    pub others: Vec<Member>,
    /// The last entry of the log before the recovery. Every entry up to it now counts as committed.
    pub last_index: u64,
}

/// Makes the directory's server the only member, and adds `proposal` to its log. It fails unless `is_gone` is
/// true of every other member. This blocks.
///
/// The server takes a new id, so that no former member can address it, even one that comes back. An
/// interrupted recovery leaves a directory that will not open until the recovery is run again.
pub fn recover(
    dir: &Path,
    proposal: Bytes,
    is_gone: impl Fn(&Member) -> bool,
) -> Result<Recovery, OpenError> {
    let unusable = |why: &str| OpenError::Config(format!("{} {why}", dir.display()));
    let log_dir = dir.join("log");
    ensure!(Disk::exists(&log_dir), unusable("is not a server's directory"));
    let _lock = DirectoryLock::take(dir)?;
    let identity = Identity::read(dir)?.ok_or_else(|| unusable("is not a server's directory"))?;
    let at = OpenError::at(&log_dir);
    let disk = Disk::open(&log_dir).map_err(&at)?;
    let log = disk.recover()?;

    let snapshot = Snapshots::open(dir)?.current().map(|snapshot| snapshot.meta);
    let snapshot_end = snapshot.as_ref().and_then(|meta| meta.last_log_id);
    let mut membership = snapshot.map(|meta| meta.last_membership.membership().clone()).unwrap_or_default();
    for entry in disk.entries(log.purged.max(snapshot_end).next_index()..u64::MAX) {
        if let EntryPayload::Membership(newer) = entry.map_err(&at)?.payload {
            membership = newer;
        }
    }
    let members = membership.nodes().map(|(&id, info)| info.member(id));
    let (mut survivors, others): (Vec<_>, Vec<_>) = members.partition(|member| member.name == identity.name);
    let (Some(survivor), Some(last)) = (survivors.pop(), log.last.max(snapshot_end)) else {
        return Err(unusable("holds no log of a cluster that its server is a member of"));
    };

    if let Some(Member { name, peer_address, .. }) = others.iter().find(|other| !is_gone(other)) {
        return Err(OpenError::Config(format!(
            "server {name} still answers at {peer_address}, so a recovery would make two clusters; stop it first"
        )));
    }

    let survivor = Member { id: ServerId(rand::random()), ..survivor };
    let term = log.vote.map_or(0, |vote| vote.leader_id.term).max(last.leader_id.term) + 1;
    let alone = BTreeMap::from([(survivor.id, MemberInfo::from(survivor.clone()))]);
    let alone = Membership::new(vec![BTreeSet::from([survivor.id])], alone).map_err(io::Error::other);
    let time_ms = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64);
    let rewrite = || {
        disk.set_owner(survivor.id)?;
        disk.set_vote(&types::vote(term, survivor.id.0, false))?;
        if log.last < Some(last) {
            disk.set_purged(last)?;
        }
        let batch = Batch { time_ms, proposals: vec![proposal] };
        let payloads = [EntryPayload::Membership(alone?), EntryPayload::Normal(batch)];
        for (payload, index) in payloads.into_iter().zip(last.index + 1..) {
            let log_id = types::log_id(term, survivor.id.0, index);
            disk.append(&Entry { log_id, payload })?;
            disk.set_committed(Some(log_id))?;
        }
        disk.sync()
    };
    rewrite().map_err(&at)?;
    identity.rebind_after_recovery(survivor.id, dir).map_err(OpenError::at(dir))?;
    Ok(Recovery { survivor, others, last_index: last.index })
}
