//! Tracks which server leads, as far as this server can confirm it.
//!
//! openraft's own answer goes stale in a network partition: a leader that has lost its quorum still calls
//! itself the leader, and a follower names a dead leader until another is elected. Here both answers expire
//! one lease after they were last confirmed.

use std::sync::Arc;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::{Instant as _, RaftMetrics, ServerState};
use tokio::time::{Instant, sleep_until};

use crate::server::{LeaderContact, Server};
use crate::types::{Types, Vote};
use crate::{Leadership, ServerId};

/// The time for which a leader is confirmed.
#[derive(Clone, Copy)]
struct LeaderLease {
    vote: Vote,
    /// This is None for a leader that is a quorum by itself.
    expires: Option<Instant>,
}

impl LeaderLease {
    fn current(
        metrics: &RaftMetrics<Types>,
        leader_contact: Option<LeaderContact>,
        lease: Duration,
    ) -> Option<Self> {
        let vote = metrics.vote;
        let leader = metrics.current_leader?;
        let membership = &metrics.membership_config;
        // A leader is of no use until its address is known.
        membership.get_node(&leader)?;
        let confirmed = if leader != metrics.id {
            Some(leader_contact.filter(|leader_contact| leader_contact.vote == vote)?.at)
        } else if metrics.state != ServerState::Leader {
            return None;
        } else if membership.voter_ids().eq([leader]) {
            None
        } else {
            // openraft's type of instant exposes only its age.
            Some(Instant::now() - metrics.last_quorum_acked?.elapsed())
        };
        Some(Self { vote, expires: confirmed.map(|at| at + lease) })
    }

    fn is_valid_at(&self, now: Instant) -> bool {
        self.expires.is_none_or(|expires| now < expires)
    }
}

/// Turns a sequence of leases into leader periods.
#[derive(Default)]
struct PeriodTracker {
    periods: u64,
    leader_lease: Option<LeaderLease>,
}

impl PeriodTracker {
    fn update(&mut self, me: ServerId, fresh: Option<LeaderLease>, now: Instant) -> Leadership {
        // The old lease is checked against the present time, so a gap counts even if the process was paused
        // during it.
        let earlier = self.leader_lease.filter(|leader_lease| leader_lease.is_valid_at(now));
        self.leader_lease = fresh.filter(|leader_lease| leader_lease.is_valid_at(now));
        let Some(LeaderLease { vote, .. }) = self.leader_lease else { return Leadership::default() };
        let leader = vote.leader_id.node_id;
        if leader == me && earlier.is_none_or(|earlier| earlier.vote != vote) {
            self.periods += 1;
        }
        Leadership { leader: Some(leader), leader_period: (leader == me).then_some(self.periods) }
    }
}

/// Keeps `server.leadership` up to date, and fails the replica if openraft stops.
pub async fn monitor(server: Arc<Server>) {
    let mut metrics = server.raft.metrics();
    let mut leader_contact = server.leader_contact.subscribe();
    let mut tracker = PeriodTracker::default();
    loop {
        let last_contact = *leader_contact.borrow_and_update();
        let (running, leader_lease) = {
            let metrics = metrics.borrow_watched();
            (
                metrics.running_state.clone(),
                LeaderLease::current(&metrics, last_contact, server.config.lease()),
            )
        };
        if let Err(fatal) = running {
            return server.lifecycle.fail(format_args!("consensus stopped: {fatal}"));
        }
        let now = tracker.update(server.me.id, leader_lease, Instant::now());
        if now != server.leadership() {
            report_change(&server, server.leadership.send_replace(now), now, tracker.leader_lease);
        }
        let expires = tracker.leader_lease.and_then(|leader_lease| leader_lease.expires);
        tokio::select! {
            changed = metrics.changed() => if changed.is_err() {
                let fatal = metrics.borrow_watched().running_state.clone().err();
                let cause = fatal.map_or_else(|| "it panicked".to_owned(), |fatal| fatal.to_string());
                return server.lifecycle.fail(format_args!("consensus stopped: {cause}"));
            },
            _ = leader_contact.changed() => {}
            () = sleep_until(expires.unwrap_or_else(Instant::now)), if expires.is_some() => {}
        }
    }
}

fn report_change(server: &Server, before: Leadership, now: Leadership, leader_lease: Option<LeaderLease>) {
    let name = |id| server.member(id).map_or_else(|| id.to_string(), |member| member.name);
    metrics::gauge!("allot_raft_has_leader").set(u8::from(now.leader.is_some()));
    metrics::gauge!("allot_raft_is_leader").set(u8::from(now.leader_period.is_some()));
    match (leader_lease, before.leader) {
        (Some(LeaderLease { vote, .. }), _) => {
            let term = vote.leader_id.term;
            metrics::gauge!("allot_raft_term").set(term as f64);
            metrics::counter!("allot_raft_leader_changes_total").increment(1);
            tracing::info!(term, "{} is the leader", name(vote.leader_id.node_id));
        }
        (None, _) if before.leader_period.is_some() => tracing::warn!("this server no longer leads a quorum"),
        (None, Some(leader)) => tracing::warn!("lost the leader, {}", name(leader)),
        (None, None) => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::vote;

    #[test]
    fn a_leader_period_lasts_as_long_as_its_leases_overlap() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let mut tracker = PeriodTracker::default();
        let mut see = |term, leader, expires_ms, now_ms| {
            let leader_lease = LeaderLease { vote: vote(term, leader, true), expires: Some(at(expires_ms)) };
            let Leadership { leader, leader_period } =
                tracker.update(ServerId(1), Some(leader_lease), at(now_ms));
            (leader.map(|id| id.0), leader_period)
        };
        assert_eq!(see(1, 1, 400, 0), (Some(1), Some(1)));
        assert_eq!(see(1, 1, 700, 300), (Some(1), Some(1)), "renewed in time");
        assert_eq!(see(1, 1, 700, 700), (None, None), "expired");
        assert_eq!(see(1, 1, 1200, 800), (Some(1), Some(2)), "the quorum is back in the same term");
        assert_eq!(see(1, 1, 9400, 9000), (Some(1), Some(3)), "a gap while the process was paused");
        assert_eq!(see(2, 1, 9500, 9100), (Some(1), Some(4)), "a new term");
        assert_eq!(see(3, 2, 9600, 9200), (Some(2), None));
        assert_eq!(see(3, 2, 9600, 9600), (None, None), "a silent leader is forgotten");
    }
}
