//! Lets a task reach its directory by name when a folder above that is closed to it, as `/root` is. Python, git and
//! many other programs turn relative paths into absolute ones.
//!
//! In the task's namespace, the closed folder is covered by one that has only the path to the tasks' directories.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use super::mounts::Mount;
use crate::account::Account;

/// `tasks` and `cover` are absolute. The folders that stand in for the closed one are made in `cover`.
pub fn mounts(
    tasks: &Path,
    cover: &Path,
    account: &Account,
    workdir: Option<&str>,
) -> io::Result<Vec<Mount>> {
    let closed = {
        let _impersonation = account.impersonate()?;
        // Ancestors come innermost first, and the outermost is the one that stops the task.
        tasks.ancestors().skip(1).filter(|dir| fs::metadata(dir.join(".")).is_err()).last()
    };
    let Some(closed) = closed else { return Ok(Vec::new()) };
    // Such a task fails in any case, and "Permission denied" tells its owner why.
    if workdir.is_some_and(|path| Path::new(path).starts_with(closed)) {
        return Ok(Vec::new());
    }
    let end = cover.join(tasks.strip_prefix(closed).map_err(io::Error::other)?);
    DirBuilder::new().recursive(true).mode(0o711).create(&end)?;
    Ok(vec![Mount::bind_tree(tasks, &end)?, Mount::bind_tree(cover, closed)?])
}
