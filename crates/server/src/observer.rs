//! A planner that only answers questions: fair shares, and why jobs wait. It never places a task.
//!
//! The observer catches up with the state only when it is asked something. It also caches the views of the queues
//! for dashboards and scrapers. A cached answer is reused for many times as long as it took to compute, so the
//! views take a small part of the server's time, however many clients ask.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_model::{QueueView, Timestamp};
use allot_policy::Planner;
use allot_raft::Clock;
use allot_state::State;
use futures_util::FutureExt;
use tokio::sync::{Mutex, watch};

use crate::clock;
use crate::error::Result;
use crate::threads::run_blocking;

const REUSE_FACTOR: u32 = 100;
const LONGEST_REUSE: Duration = Duration::from_secs(10);
/// While new views are slow to come, views that expired less than this long ago may be used.
const LONGEST_STALE: Duration = Duration::from_secs(50);

type Queues = Result<Arc<[QueueView]>>;

pub struct Observer {
    states: watch::Receiver<Arc<State>>,
    pub clock: Clock,
    planner: Arc<Mutex<Planner>>,
    /// The latest views of the queues, and when they expire.
    cached: watch::Sender<Option<(Instant, Queues)>>,
    refreshing: Mutex<()>,
}

impl Observer {
    pub fn new(states: watch::Receiver<Arc<State>>, clock: Clock) -> Self {
        Self {
            states,
            clock,
            planner: Arc::default(),
            cached: Default::default(),
            refreshing: Mutex::default(),
        }
    }

    /// Calls `work` with the planner, the newest state and the log's time. It runs on a blocking thread, because
    /// the planner may have far to catch up.
    pub async fn observe<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Planner, &State, Timestamp) -> T + Send + 'static,
    ) -> Result<T> {
        let states = self.states.clone();
        let clock = self.clock.clone();
        let mut slot = self.planner.clone().lock_owned().await;
        run_blocking(move || {
            // The planner is taken out, so that a panic leaves a fresh one behind.
            let mut planner = std::mem::take(&mut *slot);
            let state = states.borrow().clone();
            let result = work(&mut planner, &state, state.clock_at(clock::now(&clock)));
            *slot = planner;
            result
        })
        .await
    }

    /// Returns the cached views of the queues. If they have expired, waits up to `timeout` for new ones.
    pub async fn cached_queues(self: &Arc<Self>, timeout: Duration) -> Queues {
        let mut cached = self.cached.subscribe();
        let last = cached.borrow_and_update().clone();
        if let Some((_, queues)) = last.as_ref().filter(|(expiry, _)| Instant::now() < *expiry) {
            return queues.clone();
        }
        let fallback = async {
            match last.filter(|(expiry, _)| expiry.elapsed() < LONGEST_STALE) {
                Some((_, queues)) => tokio::time::sleep(timeout).map(|()| queues).await,
                None => std::future::pending().await,
            }
        };
        tokio::spawn(self.clone().refresh(cached.clone()));
        tokio::select! {
            queues = fallback => queues,
            _ = cached.changed() => cached.borrow().clone().map_or_else(|| Ok(Arc::default()), |(_, queues)| queues),
        }
    }

    /// Computes the views again, unless another task has done so since `seen` was last read.
    async fn refresh(self: Arc<Self>, seen: watch::Receiver<Option<(Instant, Queues)>>) {
        let _guard = self.refreshing.lock().await;
        if seen.has_changed().unwrap_or(true) {
            return;
        }
        let timed = self.observe(|planner, state, now| {
            let began = Instant::now();
            (Arc::<[_]>::from(planner.queue_views(state, now)), began.elapsed())
        });
        let timed = timed.await;
        let reuse =
            timed.as_ref().map_or(Duration::ZERO, |(_, took)| LONGEST_REUSE.min(*took * REUSE_FACTOR));
        self.cached.send_replace(Some((Instant::now() + reuse, timed.map(|(queues, _)| queues))));
    }
}
