//! How the parts of a replica stop together.

use std::fmt::Display;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use futures_util::FutureExt;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

/// Every task and thread of one replica shares this. Any of them can report a failure, which stops them all.
#[derive(Clone, Default)]
pub struct Lifecycle {
    stop: CancellationToken,
    fault: Arc<OnceLock<String>>,
    workers: TaskTracker,
}

impl Lifecycle {
    pub fn stop(&self) {
        self.stop.cancel();
    }

    /// Stops the replica when the result is dropped.
    pub fn stop_on_drop(&self) -> DropGuard {
        self.stop.clone().drop_guard()
    }

    /// Stops the replica and records the cause. Failures after the stop has begun are only consequences, and
    /// are ignored.
    pub fn fail(&self, cause: impl Display) {
        if !self.is_stopping() {
            self.fault.get_or_init(|| cause.to_string());
            self.stop();
        }
    }

    pub fn fault(&self) -> Option<&str> {
        self.fault.get().map(String::as_str)
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.is_cancelled()
    }

    pub async fn stopping(&self) {
        self.stop.cancelled().await;
    }

    /// Returns None if the replica stops before `work` finishes.
    pub async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.stop.run_until_cancelled(work).await
    }

    /// Runs a task until it ends or the replica stops.
    pub fn spawn(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let this = self.clone();
        self.workers.spawn(async move {
            if let Some(Err(panic)) = this.unless_stopped(AssertUnwindSafe(task).catch_unwind()).await {
                this.fail(format_args!("{name} panicked: {}", panic_message(&*panic)));
            }
        });
    }

    /// Runs a thread, which must end by itself once the replica stops. `state` is dropped only after a
    /// failure has been recorded, so that the cause is known before anyone finds the thread's channels
    /// closed.
    pub fn spawn_thread<S: Send + 'static>(
        &self,
        name: &'static str,
        mut state: S,
        run: fn(&mut S) -> io::Result<()>,
    ) -> io::Result<()> {
        let this = self.clone();
        let running = self.workers.token();
        std::thread::Builder::new().name(name.into()).spawn(move || {
            match catch_unwind(AssertUnwindSafe(|| run(&mut state))) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => this.fail(error),
                Err(panic) => this.fail(format_args!("{name} panicked: {}", panic_message(&*panic))),
            }
            drop(state);
            drop(running);
        })?;
        Ok(())
    }

    /// Like [`blocking`], but [`Self::join`] waits for the work even if the caller has gone.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.workers.spawn_blocking(work).await.map_err(io::Error::other)?
    }

    /// Waits until every task and thread has ended.
    pub async fn join(&self) {
        self.workers.close();
        self.workers.wait().await;
    }
}

fn panic_message(panic: &(dyn std::any::Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

/// Runs file work off the async threads. A panic comes back as an error.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?
}

/// The error for work that was interrupted because the replica is stopping.
pub fn stopped() -> io::Error {
    io::Error::other(crate::Error::Stopped)
}
