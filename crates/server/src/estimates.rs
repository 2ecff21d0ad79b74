//! Estimates when waiting jobs will start.
//!
//! One estimate covers every waiting job, and is made only when somebody asks. After each, the server rests for many
//! times as long as it took. So estimates take a small part of one core, however many calls ask for them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allot_model::{JobId, Timestamp};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::server::Server;
use crate::threads::run_blocking;

const REST_FACTOR: u32 = 9;
/// The longest that a call waits for a new estimate.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// How long an estimate answers for a state that has not changed.
const CURRENT_FOR: Duration = Duration::from_secs(1);
/// When a new estimate would take too long, one that is younger than this answers in its place.
const USABLE_FOR: Duration = Duration::from_secs(300);

type Starts = BTreeMap<JobId, Timestamp>;

struct Estimate {
    /// The index of the state that it was made from.
    index: u64,
    /// The newest job in that state.
    last_job: JobId,
    starts: Starts,
    made_at: Instant,
    took: Duration,
}

#[derive(Default)]
pub struct Estimates {
    latest: watch::Sender<Option<Arc<Estimate>>>,
    wanted: Notify,
}

impl Estimates {
    /// Returns the job's estimated start. `index` is that of the state in which the caller found the job.
    pub async fn start_of(&self, job: JobId, index: u64) -> Option<Timestamp> {
        let asked_at = Instant::now();
        let is_current =
            |estimate: &Estimate| estimate.index >= index && estimate.made_at + CURRENT_FOR > asked_at;
        let usable = || {
            let latest = self.latest.borrow().clone();
            latest.filter(|estimate| job <= estimate.last_job && estimate.made_at.elapsed() < USABLE_FOR)
        };
        let last = usable();
        if !last.as_deref().is_some_and(is_current) {
            self.wanted.notify_one();
            if last.is_none_or(|last| last.next_is_ready_at(asked_at) < asked_at + LONGEST_WAIT) {
                let mut latest = self.latest.subscribe();
                let renewed =
                    async { latest.wait_for(|new| new.as_deref().is_some_and(is_current)).await.is_ok() };
                timeout(LONGEST_WAIT, renewed).await.ok();
            }
        }
        usable()?.starts.get(&job).copied()
    }

    /// `estimate` returns the fields `index`, `last_job` and `starts`.
    async fn serve<F: Future<Output = (u64, JobId, Starts)>>(&self, estimate: impl Fn() -> F) {
        loop {
            self.wanted.notified().await;
            let began = Instant::now();
            let (index, last_job, starts) = estimate().await;
            let took = began.elapsed();
            let made = Estimate { index, last_job, starts, made_at: Instant::now(), took };
            self.latest.send_replace(Some(Arc::new(made)));
            sleep(took * REST_FACTOR).await;
        }
    }
}

impl Estimate {
    fn next_is_ready_at(&self, asked_at: Instant) -> Instant {
        asked_at.max(self.made_at + self.took * REST_FACTOR) + self.took
    }
}

/// Makes the estimates that calls ask for, for as long as the server runs.
pub async fn make_when_asked(server: Arc<Server>) {
    let estimate = || {
        let (state, stamp) = (server.state(), server.now());
        async move {
            let (index, last_job) = (state.index(), state.jobs().last_id());
            let starts =
                run_blocking(move || allot_policy::estimate_starts(&state, state.clock_at(stamp))).await;
            let starts =
                starts.inspect_err(|error| tracing::error!(%error, "cannot estimate when jobs will start"));
            (index, last_job, starts.unwrap_or_default())
        }
    };
    server.estimates.serve(estimate).await;
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::FutureExt;
    use futures_util::future::join_all;

    use super::*;

    const JOB: JobId = JobId(1);

    #[tokio::test]
    async fn calls_share_an_estimate_of_a_state_that_is_as_new_as_theirs() {
        let estimates = Estimates::default();
        let (index, made) = (Cell::new(0), Cell::new(0));
        let estimate = || {
            made.set(made.get() + 1);
            std::future::ready((index.get(), JOB, Starts::from([(JOB, Timestamp(index.get()))])))
        };
        let calls = async {
            for new in [1, 2] {
                index.set(new);
                let starts = join_all((0..1000).map(|_| estimates.start_of(JOB, new))).await;
                assert!(starts.iter().all(|start| *start == Some(Timestamp(new))));
            }
        };
        tokio::select! {
            () = estimates.serve(estimate) => {}
            () = calls => {}
        }
        assert!(made.get() < 20, "{} estimates", made.get());
    }

    #[tokio::test]
    async fn only_a_job_that_a_slow_estimate_lacks_waits_for_the_next() {
        let estimates = Estimates::default();
        let starts = Starts::from([(JOB, Timestamp(7))]);
        let slow = Estimate { index: 1, last_job: JOB, starts, made_at: Instant::now(), took: LONGEST_WAIT };
        estimates.latest.send_replace(Some(Arc::new(slow)));
        assert_eq!(estimates.start_of(JOB, 2).now_or_never(), Some(Some(Timestamp(7))));
        assert_eq!(estimates.start_of(JobId(2), 2).now_or_never(), None);
    }
}
