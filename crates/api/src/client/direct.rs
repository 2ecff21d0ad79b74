//! Fetches blobs straight from S3, by the signed URLs that servers give out.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use allot_model::Digest;
use allot_model::limits::BLOB_PIECE;
use bytes::{Bytes, BytesMut};
use futures_util::stream::{self, Stream};
use parking_lot::Mutex;
use reqwest::{Response, StatusCode};

use super::failover::root_cause;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const READ_TIMEOUT: Duration = Duration::from_secs(15);
/// How long S3 is left alone after it has failed, so that a node that cannot reach it seldom waits for it.
const AVOIDED_FOR: Duration = Duration::from_secs(60);
/// A caller that wants a blob again this soon has found a wrong checksum.
const REPEATED_WITHIN: Duration = Duration::from_secs(5);

pub(super) struct Direct {
    on_failure: Box<dyn Fn(&str) + Send + Sync>,
    /// This is made when it is first needed, because it reads the system's CAs.
    http: OnceLock<Result<reqwest::Client, String>>,
    failed_at: Mutex<Option<Instant>>,
    /// The blobs that were fetched most recently, oldest first.
    fetched: Mutex<VecDeque<(Digest, Instant)>>,
}

struct Fetch {
    direct: Arc<Direct>,
    url: String,
    digest: Digest,
    /// The number of bytes that have yet to be yielded.
    left: u64,
    response: Option<Response>,
    buffer: BytesMut,
}

impl Direct {
    pub fn new(on_failure: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self {
            on_failure: Box::new(on_failure),
            http: OnceLock::new(),
            failed_at: Mutex::default(),
            fetched: Mutex::default(),
        }
    }

    pub fn is_worth_trying(&self, digest: Digest) -> bool {
        let mut fetched = self.fetched.lock();
        while fetched.front().is_some_and(|(_, at)| at.elapsed() >= REPEATED_WITHIN) {
            fetched.pop_front();
        }
        fetched.iter().all(|(recent, _)| *recent != digest)
            && self.failed_at.lock().is_none_or(|at| at.elapsed() >= AVOIDED_FOR)
    }

    /// Yields the blob in whole pieces. After a failure the stream just ends, and a server can supply the rest.
    pub fn pieces(self: Arc<Self>, url: String, digest: Digest, size: u64) -> impl Stream<Item = Bytes> {
        let fetch = Fetch { direct: self, url, digest, left: size, response: None, buffer: BytesMut::new() };
        stream::unfold(fetch, |mut fetch| async move {
            match fetch.next_piece().await {
                Ok(piece) => Some((piece?, fetch)),
                Err(cause) => {
                    *fetch.direct.failed_at.lock() = Some(Instant::now());
                    (fetch.direct.on_failure)(&cause);
                    None
                }
            }
        })
    }

    async fn get(&self, url: &str) -> Result<Response, String> {
        let builder =
            || reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT);
        // A machine with no CAs can still use plain HTTP.
        let build = || builder().build().or_else(|_| builder().tls_certs_only([]).build()).map_err(describe);
        let http = self.http.get_or_init(build).clone()?;
        http.get(url).send().await.map_err(describe)
    }
}

impl Fetch {
    async fn next_piece(&mut self) -> Result<Option<Bytes>, String> {
        if self.left == 0 {
            self.direct.fetched.lock().push_back((self.digest, Instant::now()));
            return Ok(None);
        }
        let response = match &mut self.response {
            Some(response) => response,
            unopened => {
                let response = self.direct.get(&self.url).await?;
                match response.status() {
                    // A new upload of the blob may have replaced its object. S3 itself is well.
                    StatusCode::NOT_FOUND => return Ok(None),
                    StatusCode::OK => unopened.insert(response),
                    status => return Err(format!("it answered {status}")),
                }
            }
        };
        let length = self.left.min(BLOB_PIECE as u64) as usize;
        while self.buffer.len() < length {
            let chunk = response.chunk().await.map_err(describe)?;
            self.buffer.extend_from_slice(&chunk.ok_or("the object is too short")?);
        }
        self.left -= length as u64;
        Ok(Some(self.buffer.split_to(length).freeze()))
    }
}

/// Leaves out the URL, since its signature gives access to the blob.
fn describe(error: reqwest::Error) -> String {
    root_cause(&error.without_url())
}
