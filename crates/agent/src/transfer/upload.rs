//! Streams an attempt's files to the store, and waits while the store is full or down.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use allot_api::{Code, Error, Purpose};
use allot_cache::archive::{self, Archive, Leftovers, Proceed};
use allot_model::limits::BLOB_PIECE;
use allot_model::{Digest, End};
use bytes::Bytes;
use tokio::sync::watch;

use super::Transfer;
use super::patience::{Patience, Waited};
use super::watchdog::{STALL, unless_stalled};
use crate::account::{Account, act_in};
use crate::cache::RETRY_DELAY;
use crate::protocol::Stop;

/// How long one try at an upload keeps the others waiting while no server accepts it.
const TRY_FOR: Duration = Duration::from_secs(10);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(10);
/// Each round leaves out the files that have changed since the last.
const ROUNDS: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The store was still full or down when the attempt had to end, for this reason.
    #[error("{1}")]
    Stopped(End, String),
    #[error("{0}")]
    Final(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Final(error.to_string())
    }
}

/// The directory in which the attempt ran, as its account sees it.
#[derive(Clone)]
struct Root {
    transfer: Arc<Transfer>,
    account: Option<Account>,
}

impl Root {
    /// Blocks.
    fn enter<T>(&self, act: impl FnOnce(&Path) -> Result<T, archive::Error>) -> io::Result<T> {
        let done = match &self.transfer.plan.workdir {
            Some(workdir) => {
                let _impersonation = self.account.as_ref().map(Account::impersonate).transpose()?;
                act(Path::new(workdir))
            }
            None => {
                act_in(self.account.as_ref(), &self.transfer.shared.directory.work(self.transfer.id), act)?
            }
        };
        done.map_err(io::Error::other)
    }

    async fn read(self, archive: Arc<Archive>, offset: u64, length: usize) -> allot_api::Result<Bytes> {
        let read = move |_: Proceed| self.enter(|root| archive.read(root, offset, length as u64));
        let piece = unless_stalled(|| Some(STALL), read).await;
        piece.map(Bytes::from).map_err(|error| Error::Unreadable(error.to_string()))
    }
}

pub struct Uploader {
    root: Root,
    stop: watch::Receiver<Option<Stop>>,
    /// Whether the files are unlikely to be needed, and so are not worth a wait for space.
    pub wait_little: bool,
    /// How long the store has been failing an attempt that cannot wait for ever.
    waited: Waited,
}

impl Uploader {
    pub async fn open(transfer: &Arc<Transfer>, stop: watch::Receiver<Option<Stop>>) -> io::Result<Self> {
        if let Some(error) = &transfer.plan.read_error {
            return Err(io::Error::other(format!("the attempt's transfer plan cannot be read: {error}")));
        }
        let account = transfer.run_blocking(|transfer| {
            // The agent does not see the keeper's mounts, so a glob would save the mounted inputs as empty files.
            transfer.remove_inputs(true);
            if transfer.plan.workdir.is_none() {
                // The keeper has removed the working directory if it was empty.
                fs::create_dir_all(transfer.shared.directory.work(transfer.id))?;
            }
            transfer.plan.account().map_err(io::Error::other)
        });
        let root = Root { transfer: transfer.clone(), account: account.await? };
        Ok(Self { root, stop, wait_little: false, waited: Waited::default() })
    }

    /// Returns `None` if the attempt may wait for ever.
    fn patience(&self) -> Option<(End, Patience)> {
        let at_once = self.wait_little.then_some(Stop { end: End::Cancelled, grace: Duration::ZERO });
        let stop = at_once.or(*self.stop.borrow())?;
        Some((stop.end, Patience::after(stop)))
    }

    /// This takes no permit, since the attempt's own resources pay for it and a `workdir` may hang.
    async fn on_disk<T: Send + 'static>(
        &self,
        act: impl FnOnce(&Path, Proceed) -> Result<T, archive::Error> + Send + 'static,
    ) -> Result<T, Failure> {
        let root = self.root.clone();
        let patience = || self.patience().map(|(_, patience)| patience.for_disk);
        Ok(unless_stalled(patience, move |proceed| root.enter(|root| act(root, proceed))).await?)
    }

    pub async fn list(&self, patterns: Vec<String>, leftovers: Leftovers) -> Result<Archive, Failure> {
        self.on_disk(move |root, proceed| Archive::of_matches(root, &patterns, &leftovers, proceed)).await
    }

    /// Reads the files once for the checksum, and again to send them. Returns the archive as it was stored.
    pub async fn store(
        &mut self,
        what: &str,
        archive: Archive,
        purpose: Purpose,
    ) -> Result<Arc<Archive>, Failure> {
        let mut archive = Arc::new(archive);
        let mut refused: Option<(Digest, Error)> = None;
        for _ in 0..ROUNDS {
            let mut unsummed = Arc::unwrap_or_clone(archive);
            let summed = self.on_disk(move |root, proceed| Ok((unsummed.checksum(root, proceed)?, unsummed)));
            let (digest, summed) = summed.await?;
            archive = Arc::new(summed);
            if let Some((_, error)) = refused.take_if(|(earlier, _)| *earlier == digest) {
                return Err(Failure::Final(error.to_string()));
            }
            let restored = self.root.transfer.earlier.checkpoint;
            if matches!(purpose, Purpose::Checkpoint(_)) && restored == Some(digest) {
                return Ok(archive);
            }
            match self.upload(what, &archive, digest, &purpose).await? {
                Ok(()) => return Ok(archive),
                Err(Error::Unreadable(_)) => {}
                // The bytes may not match their checksum, since a write through a memory map need not change any time.
                Err(error @ Error::Refused { code: Code::InvalidArgument, .. }) => {
                    refused = Some((digest, error))
                }
                Err(error) => return Err(Failure::Final(error.to_string())),
            }
        }
        Err(Failure::Final("the files keep changing, or failing to be read".into()))
    }

    /// Returns the first outcome that waiting would not change.
    async fn upload(
        &mut self,
        what: &str,
        archive: &Arc<Archive>,
        digest: Digest,
        purpose: &Purpose,
    ) -> Result<allot_api::Result<()>, Failure> {
        let mut id = rand::random();
        let mut delay = RETRY_DELAY;
        let mut noted = Vec::new();
        loop {
            let began = Instant::now();
            let (error, is_full) = match self.try_upload(id, archive, digest, purpose).await {
                Err(error @ Error::Refused { code: Code::ResourceExhausted, .. }) => (error, true),
                Err(error @ Error::Unavailable { .. }) => (error, false),
                outcome => {
                    self.waited = Waited::default();
                    return Ok(outcome);
                }
            };
            let limit = self.patience();
            if let Some((stop, patience)) = &limit
                && self.waited.exhausts(patience, is_full)
            {
                return Err(Failure::Stopped(*stop, error.to_string()));
            }
            if !noted.contains(&is_full) {
                noted.push(is_full);
                let note = format!("waiting on this node until {what} can be stored: {error}");
                tracing::warn!(attempt = %self.root.transfer.id, "{note}");
                self.root.transfer.note([note]).await;
            }
            if is_full {
                // The servers remember their answer to an id.
                id = rand::random();
            }
            let _ = tokio::time::timeout(delay, self.stop.changed()).await;
            if limit.is_some() {
                self.waited.add(is_full, began.elapsed());
            }
            delay = (delay * 2).min(LONGEST_RETRY_DELAY);
        }
    }

    async fn try_upload(
        &self,
        id: [u8; 16],
        archive: &Arc<Archive>,
        digest: Digest,
        purpose: &Purpose,
    ) -> allot_api::Result<()> {
        let shared = &self.root.transfer.shared;
        let size = archive.size();
        let permits = if size <= BLOB_PIECE as u64 { &shared.small_uploads } else { &shared.large_uploads };
        let _permit = permits.acquire().await;
        let read = |offset: u64, length: usize| self.root.clone().read(archive.clone(), offset, length);
        let client = shared.client.clone().retrying_for(TRY_FOR);
        client.upload_from(id, read, (digest, size), purpose.clone(), drop).await
    }
}
