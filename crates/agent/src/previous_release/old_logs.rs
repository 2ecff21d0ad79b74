//! Gives markers to the logs that a node has from before cluster version 2, so that they are uploaded too.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;

use allot_model::AttemptId;

use crate::directory::Directory;

/// Marks and returns every attempt on the node, unless that has been done before. Blocks.
pub fn mark_once(directory: &Directory) -> io::Result<Option<Vec<AttemptId>>> {
    if directory.old_logs_marked().try_exists()? {
        return Ok(None);
    }
    let all = Vec::from_iter(directory.attempts()?);
    let marked = (DirBuilder::new().recursive(true).mode(0o700).create(directory.unsaved_logs()))
        .and_then(|()| all.iter().try_for_each(|id| directory.mark_log_unsaved(*id)))
        .and_then(|()| declare_marked(directory));
    // On a full disk the logs are still uploaded, and the next agent tries to mark them again.
    if let Err(error) = marked {
        tracing::warn!("cannot write to {}: {error}", directory.unsaved_logs().display());
    }
    Ok(Some(all))
}

/// Tells the cleaner that a log with no marker is in the cluster.
pub fn declare_marked(directory: &Directory) -> io::Result<()> {
    File::create(directory.old_logs_marked()).map(drop)
}

/// Undoes [`declare_marked`], and makes the next [`mark_once`] mark every attempt.
pub fn expect_more(directory: &Directory) {
    let _ = fs::remove_file(directory.old_logs_marked());
}
