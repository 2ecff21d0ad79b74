//! Whether this server should be sent work, and what its callers are told when it has no leader.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allot_raft::Replica;
use allot_state::State;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::error::{Result, Unready};

/// A ready server has every change that was acknowledged this long ago. The time covers several elections, so
/// that an ordinary election disconnects nobody.
const STALE_AFTER: Duration = Duration::from_secs(3);
const PROBE_EVERY: Duration = Duration::from_millis(250);
const PUBLISH_EVERY: Duration = Duration::from_millis(100);
/// How long calls wait for a leader. It covers an election, and is shorter than a client's shortest timeout.
const LEADER_WAIT: Duration = Duration::from_secs(1);

/// The steps of a graceful shutdown, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Serving,
    /// The server reports that it is not ready, but still serves every call.
    GivingNotice,
    /// New calls are refused, so that they go to another server, and long polls are answered early.
    FinishingCalls,
    DisconnectingAgents,
    /// The client port closes only now, because a load balancer cuts the connections of a server that it finds dead.
    ClosingConnections,
    Closed,
}

pub struct Readiness {
    replica: Replica,
    states: watch::Receiver<Arc<State>>,
    pub phase: watch::Sender<Phase>,
    started: Instant,
    /// This server has every change that was acknowledged before this time.
    current_at: watch::Sender<Option<Instant>>,
    /// Whether this server has known no leader for [`LEADER_WAIT`].
    leaderless: watch::Sender<bool>,
    /// The result of [`Self::check`], at most [`PUBLISH_EVERY`] old.
    published: watch::Sender<Result<(), Unready>>,
    was_reported: AtomicBool,
}

impl Readiness {
    pub fn new(replica: Replica, states: watch::Receiver<Arc<State>>) -> Self {
        Self {
            replica,
            states,
            phase: watch::Sender::new(Phase::Serving),
            started: Instant::now(),
            current_at: watch::Sender::new(None),
            leaderless: watch::Sender::new(false),
            published: watch::Sender::new(Err(Unready::NotBootstrapped)),
            was_reported: AtomicBool::new(false),
        }
    }

    pub fn changes(&self) -> watch::Receiver<Result<(), Unready>> {
        self.published.subscribe()
    }

    /// How long ago this server was last known to be up to date. If it never was, how long it has run.
    pub fn lag(&self) -> Duration {
        self.current_at.borrow().unwrap_or(self.started).elapsed()
    }

    /// Whether a load balancer may be acting on this server's readiness.
    pub fn is_watched(&self) -> bool {
        self.was_reported.load(Relaxed)
    }

    /// Answers a health check.
    pub fn report(&self) -> Result<(), Unready> {
        self.was_reported.store(true, Relaxed);
        self.check()
    }

    /// The answer is computed on every call, so that a server that wakes from a freeze does not claim to be ready.
    pub fn check(&self) -> Result<(), Unready> {
        if *self.phase.borrow() != Phase::Serving {
            Err(Unready::Stopping)
        } else if self.replica.cluster().is_none() {
            Err(Unready::NotBootstrapped)
        } else if self.is_removed() {
            Err(Unready::Removed)
        } else if self.current_at.borrow().is_none_or(|at| at.elapsed() >= STALE_AFTER) {
            Err(if self.knows_leader() { Unready::Behind } else { Unready::NoQuorum })
        } else if !self.states.borrow().is_bootstrapped() {
            Err(Unready::NotBootstrapped)
        } else {
            Ok(())
        }
    }

    /// Waits until the shutdown has got at least as far as `phase`.
    pub async fn reaches(&self, phase: Phase) {
        let _ = self.phase.subscribe().wait_for(|now| *now >= phase).await;
    }

    /// Does work that needs a leader. Fails early if this server has had no leader for longer than an election
    /// takes, as on the minority side of a network partition.
    pub async fn with_quorum<T>(
        &self,
        work: impl Future<Output = Result<T, allot_raft::Error>>,
    ) -> Result<T> {
        let mut leaderless = self.leaderless.subscribe();
        tokio::select! {
            biased;
            result = work => Ok(result?),
            _ = leaderless.wait_for(|leaderless| *leaderless && !self.knows_leader()) => {
                Err(if self.is_removed() { Unready::Removed } else { Unready::NoQuorum }.into())
            }
        }
    }

    /// Waits until agents should connect to another server. A server that is stopping keeps its agents until its
    /// calls have finished.
    pub async fn until_agents_must_leave(&self) -> Unready {
        let mut changes = self.changes();
        loop {
            if changes.borrow_and_update().is_err()
                && let Err(reason) = self.check()
                && reason != Unready::Stopping
            {
                return reason;
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = self.reaches(Phase::DisconnectingAgents) => return Unready::Stopping,
            }
        }
    }

    /// Keeps the readiness up to date for as long as the server runs.
    pub async fn track(self: Arc<Self>) {
        tokio::join!(self.probe(), self.time_elections(), self.publish());
    }

    /// Reads as a client would. A read fails on a server that lags, and on a server that hears the leader but
    /// cannot call it.
    async fn probe(&self) {
        let mut leadership = self.replica.leadership();
        while leadership.wait_for(|now| now.leader.is_some()).await.is_ok() {
            let began = Instant::now();
            if self.replica.read_barrier().await.is_ok() {
                self.current_at.send_replace(Some(began));
            }
            sleep_until(began + PROBE_EVERY).await;
        }
    }

    async fn time_elections(&self) {
        let mut leadership = self.replica.leadership();
        while leadership.wait_for(|now| now.leader.is_none()).await.is_ok() {
            if timeout(LEADER_WAIT, leadership.wait_for(|now| now.leader.is_some())).await.is_err() {
                self.leaderless.send_replace(true);
                let _ = leadership.wait_for(|now| now.leader.is_some()).await;
                self.leaderless.send_replace(false);
            }
        }
    }

    async fn publish(&self) {
        let mut was_ever_ready = false;
        loop {
            let now = self.check();
            if self.published.send_if_modified(|published| std::mem::replace(published, now) != now) {
                metrics::gauge!("allot_ready").set(u8::from(now.is_ok()));
                match now {
                    Ok(()) => tracing::info!("ready"),
                    Err(why) if was_ever_ready && why != Unready::Stopping => {
                        tracing::warn!("not ready: {why}")
                    }
                    Err(_) => {}
                }
                was_ever_ready |= now.is_ok();
            }
            sleep(PUBLISH_EVERY).await;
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
