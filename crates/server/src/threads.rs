//! Threads for work that must not wait behind thousands of agents' streams, or make them wait.

use std::io;

use tokio::runtime::{Builder, Handle, Runtime};

use crate::error::{Error, Result};

/// Runs work that may look at every job or node, and so would stall a thread that serves calls.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)
}

/// A runtime with one thread. Tasks that are spawned on it run only there, until it is dropped.
pub struct DedicatedThread {
    runtime: Option<Runtime>,
    pub handle: Handle,
}

impl DedicatedThread {
    pub fn start(name: &str) -> io::Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(1).thread_name(name).enable_all().build()?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }
}

impl Drop for DedicatedThread {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
