//! Puts a task's checkpoint back before its next attempt. Every call blocks.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use allot_cache::archive;

use super::Transfer;
use super::copy::move_into;
use crate::account::{Account, act_in};
use crate::cache::{Error, Item};
use crate::remove;

const TREE: &str = "tree";

impl Transfer {
    /// The directory in which the checkpoint is unpacked.
    pub(super) fn unpacking_dir(&self) -> PathBuf {
        self.dir().join("checkpoint")
    }

    pub(super) fn unpacked_checkpoint(&self) -> PathBuf {
        self.unpacking_dir().join(TREE)
    }

    /// Unpacks the checkpoint. Unless the task has a `workdir`, its files then join the staged inputs.
    pub(super) fn stage_checkpoint(&self, blob: &Item, account: Option<&Account>) -> Result<(), Error> {
        self.shared.cache.make_room(blob.bytes)?;
        let dir = self.unpacking_dir();
        fs::create_dir(&dir)?;
        account.map_or(Ok(()), |account| account.chown(&dir))?;
        let file = File::open(&blob.path)?;
        act_in(account, &dir, |dir| archive::unpack(&file, &dir.join(TREE)))??;
        if self.plan.workdir.is_some() {
            return Ok(());
        }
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
