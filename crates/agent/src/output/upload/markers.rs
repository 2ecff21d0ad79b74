//! The empty files that say which logs are not yet in the cluster, for the cleaner and for the next agent.
//!
//! The keeper's journal says the same of every attempt that it lists, so a short task needs no marker. One is made
//! when an exit stops waiting for its log, and when an attempt leaves the journal with its log unsaved.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use allot_model::AttemptId;

use crate::directory::Directory;

/// This file exists once the logs from before cluster version 2 have their markers.
const OLD_LOGS_MARKED: &str = "old-logs-marked";

fn path(directory: &Directory, id: AttemptId) -> PathBuf {
    directory.unsaved_logs().join(id.to_string())
}

fn create_folder(directory: &Directory) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(directory.unsaved_logs()) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        created => created,
    }
}

pub fn add(directory: &Directory, id: AttemptId) -> io::Result<()> {
    let create = || File::create(path(directory, id)).map(drop);
    create().or_else(|_| create_folder(directory).and_then(|()| create()))
}

pub fn remove(directory: &Directory, id: AttemptId) {
    // A marker that stays only makes the next agent upload the log again.
    let _ = fs::remove_file(path(directory, id));
}

/// Lists the marked attempts. The first call marks every attempt on the node. Blocks.
pub fn load(directory: &Directory) -> io::Result<Vec<AttemptId>> {
    let done = directory.unsaved_logs().join(OLD_LOGS_MARKED);
    if done.try_exists()? {
        return Ok(directory.attempts_with_unsaved_logs()?.collect());
    }
    let all: Vec<_> = directory.attempts()?.collect();
    let marked = create_folder(directory)
        .and_then(|()| all.iter().try_for_each(|id| add(directory, *id)))
        .and_then(|()| File::create(done));
    // On a full disk the logs are still uploaded, and the next agent tries to mark them again.
    if let Err(error) = marked {
        tracing::warn!("cannot write to {}: {error}", directory.unsaved_logs().display());
    }
    Ok(all)
}

/// Makes the next [`load`] mark every attempt, since attempts now end without their logs being uploaded.
pub fn expect_old_logs(directory: &Directory) {
    let _ = fs::remove_file(directory.unsaved_logs().join(OLD_LOGS_MARKED));
}
