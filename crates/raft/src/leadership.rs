//! Who leads, as far as this server can vouch for it.
//!
//! openraft's own answer goes stale: a leader that has lost its quorum stays in office, and a follower names a dead
//! leader until another is elected. Here both answers expire a lease after the last evidence for them.

use std::sync::Arc;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::{Instant as _, RaftMetrics, ServerState};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::ServerId;
use crate::consensus::{Types, Vote};
use crate::server::Server;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leadership {
    /// The leader, if this server has heard from it lately; or this server itself, during a spell.
    pub leader: Option<ServerId>,
    /// Set while this server leads with a recently confirmed quorum. The number rises with each unbroken spell of
    /// this replica, even within one term, and means nothing to another replica or after a restart.
    pub leader_period: Option<u64>,
}

/// The latest word from the highest leader that has spoken to this server.
#[derive(Clone, Copy)]
pub struct Heard {
    pub vote: Vote,
    pub at: Instant,
}

/// Grounds for believing in a leader.
#[derive(Clone, Copy)]
struct Evidence {
    vote: Vote,
    /// `None` for a leader that is a quorum by itself.
    expires: Option<Instant>,
}

impl Evidence {
    fn gather(metrics: &RaftMetrics<Types>, heard: Option<Heard>, lease: Duration) -> Option<Self> {
        let vote = metrics.vote;
        let leader = metrics.current_leader?;
        let membership = &metrics.membership_config;
        // A leader with no known address is of no use yet.
        membership.get_node(&leader)?;
        let confirmed = if leader != metrics.id {
            Some(heard.filter(|heard| heard.vote == vote)?.at)
        } else if metrics.state != ServerState::Leader {
            return None;
        } else if membership.voter_ids().eq([leader]) {
            None
        } else {
            // openraft's instant shows only its age.
            Some(Instant::now() - metrics.last_quorum_acked?.elapsed())
        };
        Some(Self { vote, expires: confirmed.map(|at| at + lease) })
    }

    fn holds_at(&self, now: Instant) -> bool {
        self.expires.is_none_or(|expires| now < expires)
    }
}

/// Cuts a run of evidence into spells.
struct Judge {
    me: ServerId,
    spells: u64,
    evidence: Option<Evidence>,
}

impl Judge {
    fn weigh(&mut self, fresh: Option<Evidence>, now: Instant) -> Leadership {
        // The old evidence is judged by the present time, so a lapse counts even if the process slept through it.
        let earlier = self.evidence.filter(|evidence| evidence.holds_at(now));
        self.evidence = fresh.filter(|evidence| evidence.holds_at(now));
        let Some(Evidence { vote, .. }) = self.evidence else { return Leadership::default() };
        let leader = vote.leader_id.node_id;
        if leader == self.me && earlier.is_none_or(|earlier| earlier.vote != vote) {
            self.spells += 1;
        }
        Leadership { leader: Some(leader), leader_period: (leader == self.me).then_some(self.spells) }
    }
}

/// Keeps `server.leadership` true, and fails the replica if openraft stops.
pub async fn monitor(server: Arc<Server>) {
    let mut metrics = server.raft.metrics();
    let mut heard = server.heard.subscribe();
    let mut judge = Judge { me: server.me.id, spells: 0, evidence: None };
    loop {
        let last_heard = *heard.borrow_and_update();
        let (running, evidence) = {
            let metrics = metrics.borrow_watched();
            (metrics.running_state.clone(), Evidence::gather(&metrics, last_heard, server.config.lease()))
        };
        if let Err(fatal) = running {
            return server.lifecycle.fail(format_args!("consensus stopped: {fatal}"));
        }
        let now = judge.weigh(evidence, Instant::now());
        if now != server.leadership() {
            announce(&server, server.leadership.send_replace(now), now, judge.evidence);
        }
        let expires = judge.evidence.and_then(|evidence| evidence.expires);
        tokio::select! {
            changed = metrics.changed() => if changed.is_err() {
                let fatal = metrics.borrow_watched().running_state.clone().err();
                let cause = fatal.map_or_else(|| "it panicked".to_owned(), |fatal| fatal.to_string());
                return server.lifecycle.fail(format_args!("consensus stopped: {cause}"));
            },
            _ = heard.changed() => {}
            () = sleep_until(expires.unwrap_or_else(Instant::now)), if expires.is_some() => {}
        }
    }
}

fn announce(server: &Server, before: Leadership, now: Leadership, evidence: Option<Evidence>) {
    let name = |id| server.member(id).map_or_else(|| id.to_string(), |member| member.name);
    metrics::gauge!("allot_raft_has_leader").set(u8::from(now.leader.is_some()));
    metrics::gauge!("allot_raft_is_leader").set(u8::from(now.leader_period.is_some()));
    match (evidence, before.leader) {
        (Some(Evidence { vote, .. }), _) => {
            let term = vote.leader_id.term;
            metrics::gauge!("allot_raft_term").set(term as f64);
            metrics::counter!("allot_raft_leader_changes_total").increment(1);
            tracing::info!(term, "{} is the leader", name(vote.leader_id.node_id));
        }
        (None, Some(_)) if before.leader_period.is_some() => {
            tracing::warn!("this server no longer leads a quorum")
        }
        (None, Some(leader)) => tracing::warn!("lost the leader, {}", name(leader)),
        (None, None) => {}
    }
}

/// Resolves once the leadership meets a condition.
pub async fn until(
    leadership: &watch::Sender<Leadership>,
    met: impl FnMut(&Leadership) -> bool,
) -> Leadership {
    leadership.subscribe().wait_for(met).await.map(|now| *now).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::consensus::vote;

    #[test]
    fn a_spell_lasts_as_long_as_its_evidence_overlaps() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let mut judge = Judge { me: ServerId(1), spells: 0, evidence: None };
        let mut see = |term, leader, expires_ms, now_ms| {
            let evidence = Evidence { vote: vote(term, leader, true), expires: Some(at(expires_ms)) };
            let Leadership { leader, leader_period: spell } = judge.weigh(Some(evidence), at(now_ms));
            (leader.map(|id| id.0), spell)
        };
        assert_eq!(see(1, 1, 400, 0), (Some(1), Some(1)));
        assert_eq!(see(1, 1, 700, 300), (Some(1), Some(1)), "renewed in time");
        assert_eq!(see(1, 1, 700, 700), (None, None), "expired");
        assert_eq!(see(1, 1, 1200, 800), (Some(1), Some(2)), "the quorum is back in the same term");
        assert_eq!(see(1, 1, 9400, 9000), (Some(1), Some(3)), "a lapse that nobody was awake to see");
        assert_eq!(see(2, 1, 9500, 9100), (Some(1), Some(4)), "a new term");
        assert_eq!(see(3, 2, 9600, 9200), (Some(2), None));
        assert_eq!(see(3, 2, 9600, 9600), (None, None), "a silent leader is forgotten");
    }
}
