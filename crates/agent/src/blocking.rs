//! Runs blocking work off the async runtime.

use std::io;

/// Runs `work` on a blocking thread. A panic there becomes an error.
pub async fn blocking<T: Send + 'static, E: From<io::Error> + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, E> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(io::Error::from(error).into()))
}
