//! Gives up on work that is stuck in a file system, as it is in a `workdir` whose server has gone.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use allot_cache::archive::Proceed;

use crate::blocking::blocking;

/// How long a file system may take over one step, unless there is reason to wait more or less.
pub const STALL: Duration = Duration::from_secs(60);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Runs `work` on a blocking thread, and fails if it takes no step for as long as `patience` says at the time.
///
/// A thread cannot be cancelled. It learns at its next step that this future has failed or was dropped.
pub async fn unless_stalled<T: Send + 'static>(
    patience: impl Fn() -> Option<Duration>,
    work: impl FnOnce(Proceed) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let steps = Arc::new(AtomicU64::new(0));
    let counter = Arc::downgrade(&steps);
    let step = move || counter.upgrade().map(|steps| steps.fetch_add(1, Ordering::Relaxed)).is_some();
    let mut running = pin!(blocking(move || work(&step)));
    let mut seen = 0;
    let mut seen_at = Instant::now();
    loop {
        if let Ok(done) = tokio::time::timeout(CHECK_INTERVAL, &mut running).await {
            return done;
        }
        let taken = steps.load(Ordering::Relaxed);
        if taken != seen {
            seen = taken;
            seen_at = Instant::now();
        } else if patience().is_some_and(|patience| seen_at.elapsed() >= patience) {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "its file system does not answer"));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn stuck_work_fails_and_is_told_to_stop() {
        let (release, stuck) = mpsc::channel::<()>();
        let (report, is_wanted) = mpsc::channel();
        let work = move |proceed: Proceed| {
            let _ = stuck.recv();
            report.send(proceed()).map_err(io::Error::other)
        };
        let error = unless_stalled(|| Some(Duration::ZERO), work).await.unwrap_err();
        drop(release);
        assert_eq!((error.kind(), is_wanted.recv()), (io::ErrorKind::TimedOut, Ok(false)));
    }
}
