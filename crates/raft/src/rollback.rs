//! Protects the cluster from a server that was started on an older copy of its directory.
//!
//! Such a server has forgotten entries that it acknowledged, so Raft's comparison of logs no longer stops it
//! from electing a leader that lacks them. Nothing in the directory shows that it is a copy. So every server
//! remembers the last commit that any peer has told it of, and supports no candidate that lacks it, not even
//! itself. Such a candidate can never win among servers that have forgotten nothing, so the rule delays no
//! ordinary election.
//!
//! The rule cannot help if every server that has a commit is unreachable. A server that later returns with
//! that commit stops, so that it neither serves a state that the others lack nor loses the only copy.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use openraft::raft::{AppendEntriesRequest, VoteRequest, VoteResponse};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::types::{self, LogId, Types, Vote};

/// The last commit that a peer has reported. Clones share it.
#[derive(Clone, Default)]
pub struct KnownCommit(Arc<Shared>);

#[derive(Default)]
struct Shared {
    last: Mutex<Option<LogId>>,
    /// Whether every peer has been asked once since this server started.
    has_asked: watch::Sender<bool>,
    /// Whether the last candidate was refused. It keeps a run of refusals to one line in the log.
    is_refusing: AtomicBool,
}

impl KnownCommit {
    pub fn raise(&self, committed: Option<LogId>) {
        let mut last = self.0.last.lock();
        *last = committed.max(*last);
    }

    pub fn note_peers_asked(&self) {
        self.0.has_asked.send_if_modified(|has_asked| !std::mem::replace(has_asked, true));
    }

    /// The answer to a candidate that lacks a commit. Any other candidate is for openraft to answer.
    pub async fn refusal(&self, request: &VoteRequest<Types>) -> Option<VoteResponse<Types>> {
        drop(self.0.has_asked.subscribe().wait_for(|has_asked| *has_asked).await);
        let last = *self.0.last.lock();
        let lacked = last.filter(|last| request.last_log_id < Some(*last));
        let was_refusing = self.0.is_refusing.swap(lacked.is_some(), Relaxed);
        let lacked = lacked?;
        if !was_refusing {
            let index = lacked.index;
            tracing::info!("a server that lacks entry {index} cannot lead, because that entry is committed");
        }
        // The lowest vote changes nothing at the candidate, and the longer log delays its next try.
        Some(VoteResponse { vote: types::vote(0, 0, false), vote_granted: false, last_log_id: Some(lacked) })
    }
}

/// Whether the sender leads with a log that lacks `committed`, which is impossible unless a server has
/// forgotten entries. `vote` is this server's own.
pub fn contradicts(request: &AppendEntriesRequest<Types>, vote: Option<Vote>, committed: LogId) -> bool {
    let is_current = Some(request.vote) >= vote;
    // Within one log, ids are in the same order as indexes.
    let is_of_another_log = |id: LogId| id.cmp(&committed) != id.index.cmp(&committed.index);
    let mut ids = request.prev_log_id.into_iter().chain(request.entries.iter().map(|entry| entry.log_id));
    is_current && ids.any(is_of_another_log)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::types::{log_id, vote};

    #[test]
    fn no_candidate_is_supported_before_the_peers_are_asked_or_if_it_lacks_a_commit() {
        let known = KnownCommit::default();
        let is_refused = |term, index| {
            let request = VoteRequest::new(vote(9, 1, false), Some(log_id(term, 1, index)));
            known.refusal(&request).now_or_never().map(|refusal| refusal.is_some())
        };
        assert_eq!(is_refused(2, 7), None);
        known.raise(Some(log_id(2, 1, 7)));
        known.raise(Some(log_id(2, 1, 3)));
        known.note_peers_asked();
        assert_eq!([is_refused(2, 6), is_refused(1, 9)], [Some(true); 2]);
        assert_eq!([is_refused(2, 7), is_refused(3, 8)], [Some(false); 2]);
    }

    #[test]
    fn only_a_current_leader_with_another_history_contradicts_a_commit() {
        let sends = |leader_term, term, index| {
            let request = AppendEntriesRequest::<Types> {
                vote: vote(leader_term, 1, true),
                prev_log_id: Some(log_id(term, 1, index)),
                entries: Vec::new(),
                leader_commit: None,
            };
            contradicts(&request, Some(vote(5, 1, true)), log_id(4, 1, 10))
        };
        assert!(!sends(6, 3, 5) && !sends(6, 4, 10) && !sends(6, 4, 11) && !sends(6, 6, 11));
        assert!(sends(6, 6, 9) && sends(6, 6, 10) && sends(6, 3, 10) && sends(6, 3, 12));
        assert!(!sends(3, 3, 12), "a deposed leader may lack a commit");
    }
}
