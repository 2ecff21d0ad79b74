//! Puts a task's checkpoint back before its next attempt.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allot_api::Download;
use allot_cache::archive;
use allot_model::Digest;
use futures_util::TryStreamExt;
use tokio::sync::{Mutex, mpsc};

use super::Transfer;
use super::copy::move_into;
use crate::account::{Account, act_in};
use crate::blocking::blocking;
use crate::cache::{CHECKSUM_TRIES, Error, RETRY_DELAY};
use crate::remove::{self, discard};

const TREE: &str = "tree";

impl Transfer {
    /// The directory in which the checkpoint is unpacked.
    pub(super) fn unpacking_dir(&self) -> PathBuf {
        self.dir().join("checkpoint")
    }

    pub(super) fn unpacked_checkpoint(&self) -> PathBuf {
        self.unpacking_dir().join(TREE)
    }

    /// Unpacks the checkpoint as it arrives. Only this attempt needs it, so it takes no space in the node's cache.
    pub(super) async fn download_checkpoint(
        self: &Arc<Self>,
        digest: Digest,
        account: Option<&Account>,
        writing: &Arc<Mutex<()>>,
    ) -> Result<(), Error> {
        let mut tries_left = CHECKSUM_TRIES;
        loop {
            match self.try_download(digest, account.cloned(), writing).await {
                Err(Error::Cluster(allot_api::Error::Unavailable { .. })) => {
                    tokio::time::sleep(RETRY_DELAY).await
                }
                Err(Error::Input(_)) if tries_left > 1 => tries_left -= 1,
                outcome => return outcome,
            }
        }
    }

    async fn try_download(
        self: &Arc<Self>,
        digest: Digest,
        account: Option<Account>,
        writing: &Arc<Mutex<()>>,
    ) -> Result<(), Error> {
        let Download { size, mut pieces } = self.shared.client.download(digest, None).await?;
        let (sender, mut receiver) = mpsc::channel(1);
        let guard = writing.clone().lock_owned().await;
        let this = self.clone();
        let unpacking = blocking(move || {
            let _guard = guard;
            let pieces = std::iter::from_fn(|| receiver.blocking_recv());
            this.unpack(pieces, (digest, size), account.as_ref()).inspect_err(|_| discard(&this.dir()))
        });
        let sending = async move {
            while let Some(piece) = pieces.try_next().await?
                && sender.send(piece).await.is_ok()
            {}
            Ok::<_, Error>(())
        };
        let (sent, unpacked) = tokio::join!(sending, unpacking);
        sent.and(unpacked)
    }

    /// Blocks.
    fn unpack(
        &self,
        pieces: impl Iterator<Item = bytes::Bytes>,
        (digest, size): (Digest, u64),
        account: Option<&Account>,
    ) -> Result<(), Error> {
        self.shared.cache.make_room(size)?;
        let dir = self.unpacking_dir();
        remove::any(&dir)?;
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        account.map_or(Ok(()), |account| account.chown(&dir))?;
        let (found, _) = act_in(account, &dir, |dir| archive::unpack_pieces(pieces, &dir.join(TREE)))??;
        if found == digest {
            return Ok(());
        }
        Err(Error::Input(format!("what arrived does not match the checksum {digest}")))
    }

    /// Moves the unpacked checkpoint in among the staged inputs. Blocks.
    pub(super) fn stage_checkpoint(&self) -> Result<(), Error> {
        // The checkpoint has all that its patterns matched, so an input that it lacks was deleted by the task.
        let staged = self.shared.directory.staged(self.id);
        for name in archive::matching_paths(&staged, &self.plan.checkpoints)? {
            if !name.as_os_str().is_empty() && !has_link_above(&staged, &name) {
                remove::any(&staged.join(name)).or_else(|error| match error.kind() {
                    io::ErrorKind::NotADirectory => Ok(()),
                    _ => Err(error),
                })?;
            }
        }
        Ok(move_into(&self.unpacked_checkpoint(), &staged)?)
    }

    /// Whether the task is expected to change this input, which must then be a copy of its own.
    pub(super) fn is_checkpointed(&self, input: &str) -> bool {
        let overlaps = |pattern: &String| archive::may_overlap(pattern, Path::new(input));
        self.plan.workdir.is_none() && self.plan.checkpoints.iter().any(overlaps)
    }
}

fn has_link_above(root: &Path, name: &Path) -> bool {
    name.ancestors().skip(1).any(|folder| root.join(folder).is_symlink())
}
