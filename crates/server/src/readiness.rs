//! Whether this server should be sent work, and what its callers are told when it has no leader.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tonic::Status;

use crate::server::Server;
use crate::stopping::Phase;

/// A ready server holds all that was acknowledged this long ago. It is several elections long, so that an
/// ordinary one disconnects nobody.
const STALE_AFTER: Duration = Duration::from_secs(3);
const PROBE_EVERY: Duration = Duration::from_millis(250);
const JUDGE_EVERY: Duration = Duration::from_millis(100);
/// How long calls wait for a leader. It covers an election, and ends before a client's shortest try does.
const LEADER_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unready {
    #[error("the server is in no cluster yet; found one with `allot cluster init`")]
    Unfounded,
    #[error("the server is no longer a member of its cluster")]
    Removed,
    #[error(
        "{}: this server is not in touch with a majority of the servers (see `allot cluster status`)",
        allot_api::NO_QUORUM
    )]
    NoQuorum,
    #[error("the server has not caught up with the leader")]
    Behind,
    #[error("the server is stopping")]
    Stopping,
}

impl From<Unready> for Status {
    fn from(why: Unready) -> Self {
        Self::unavailable(why.to_string())
    }
}

pub(crate) struct Vitals {
    /// This server holds all that was acknowledged before then.
    current_at: watch::Sender<Option<Instant>>,
    /// It has known no leader for [`LEADER_WAIT`].
    leaderless: watch::Sender<bool>,
    /// Follows [`Server::readiness`], a moment behind.
    verdict: watch::Sender<Result<(), Unready>>,
    was_asked: AtomicBool,
}

impl Vitals {
    pub(crate) fn new() -> Self {
        Self {
            current_at: watch::Sender::new(None),
            leaderless: watch::Sender::new(false),
            verdict: watch::Sender::new(Err(Unready::Unfounded)),
            was_asked: AtomicBool::new(false),
        }
    }

    pub(crate) fn verdicts(&self) -> watch::Receiver<Result<(), Unready>> {
        self.verdict.subscribe()
    }

    /// This server holds all that was acknowledged so long ago. `None` if it never has.
    pub(crate) fn lag(&self) -> Option<Duration> {
        self.current_at.borrow().map(|at| at.elapsed())
    }

    /// Whether a balancer may be acting on this server's readiness.
    pub(crate) fn is_watched(&self) -> bool {
        self.was_asked.load(Relaxed)
    }
}

impl Server {
    /// For a health check.
    pub(crate) fn report_readiness(&self) -> Result<(), Unready> {
        self.vitals.was_asked.store(true, Relaxed);
        self.readiness()
    }

    /// Worked out afresh, so that a server that wakes from a freeze does not vouch for itself.
    pub(crate) fn readiness(&self) -> Result<(), Unready> {
        let is_current = self.vitals.current_at.borrow().is_some_and(|at| at.elapsed() < STALE_AFTER);
        Err(if *self.phase.borrow() != Phase::Serving {
            Unready::Stopping
        } else if self.replica.cluster().is_none() {
            Unready::Unfounded
        } else if self.is_removed() {
            Unready::Removed
        } else if !is_current {
            if self.knows_leader() { Unready::Behind } else { Unready::NoQuorum }
        } else if !self.state().is_bootstrapped() {
            Unready::Unfounded
        } else {
            return Ok(());
        })
    }

    /// Does work that needs a leader, unless this server has been without one for longer than an election.
    pub(crate) async fn with_quorum<T>(
        &self,
        work: impl Future<Output = Result<T, allot_raft::Error>>,
    ) -> Result<T, Status> {
        let mut leaderless = self.vitals.leaderless.subscribe();
        tokio::select! {
            biased;
            result = work => result.map_err(crate::status::of_log),
            _ = leaderless.wait_for(|leaderless| *leaderless && !self.knows_leader()) => {
                Err(if self.is_removed() { Unready::Removed } else { Unready::NoQuorum }.into())
            }
        }
    }

    /// Resolves when agents should go elsewhere. A server that is stopping keeps them until its calls have finished.
    pub(crate) async fn unfit_for_agents(&self) -> Unready {
        let mut verdicts = self.vitals.verdicts();
        loop {
            if verdicts.borrow_and_update().is_err()
                && let Err(why) = self.readiness()
                && why != Unready::Stopping
            {
                return why;
            }
            tokio::select! {
                _ = verdicts.changed() => {}
                () = self.reaches(Phase::ReleasingAgents) => return Unready::Stopping,
            }
        }
    }

    fn knows_leader(&self) -> bool {
        self.replica.leadership().borrow().leader.is_some()
    }

    fn is_removed(&self) -> bool {
        let me = self.replica.me().id;
        let members = self.replica.members();
        !members.is_empty() && members.iter().all(|member| member.id != me)
    }
}

pub(crate) async fn track(server: Arc<Server>) {
    tokio::join!(probe(&server), time_elections(&server), publish(&server));
}

/// Reads as a client would. That fails for a server that lags, and for one that hears a leader but cannot call it.
async fn probe(server: &Server) {
    let mut leadership = server.replica.leadership();
    while leadership.wait_for(|now| now.leader.is_some()).await.is_ok() {
        let began = Instant::now();
        if server.replica.read_barrier().await.is_ok() {
            server.vitals.current_at.send_replace(Some(began));
        }
        sleep_until(began + PROBE_EVERY).await;
    }
}

async fn time_elections(server: &Server) {
    let mut leadership = server.replica.leadership();
    while leadership.wait_for(|now| now.leader.is_none()).await.is_ok() {
        if timeout(LEADER_WAIT, leadership.wait_for(|now| now.leader.is_some())).await.is_err() {
            server.vitals.leaderless.send_replace(true);
            let _ = leadership.wait_for(|now| now.leader.is_some()).await;
            server.vitals.leaderless.send_replace(false);
        }
    }
}

async fn publish(server: &Server) {
    let mut was_ever_ready = false;
    loop {
        let now = server.readiness();
        if server.vitals.verdict.send_if_modified(|verdict| std::mem::replace(verdict, now) != now) {
            metrics::gauge!("allot_ready").set(u8::from(now.is_ok()));
            match now {
                Ok(()) => tracing::info!("ready"),
                Err(why) if was_ever_ready && why != Unready::Stopping => tracing::warn!("not ready: {why}"),
                Err(_) => {}
            }
            was_ever_ready |= now.is_ok();
        }
        sleep(JUDGE_EVERY).await;
    }
}
