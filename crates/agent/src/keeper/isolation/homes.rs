//! The homes of reserved accounts. A user's tasks on a node share one, which goes once it is old or space is short.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use crate::account::Account;
use crate::disk::Disk;
use crate::keeper::scratch::Scratch;

const KEEP_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
/// How often the homes are listed, unless the disk is short of space.
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);
/// A home is renamed before it is removed, so that its user's next task can have a new one at once.
const REMOVED_PREFIX: &str = "removed.";

pub struct Homes {
    dir: PathBuf,
    swept_at: Option<Instant>,
}

impl Homes {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, swept_at: None }
    }

    /// Makes the account's home if it has none, and closes it again if a task has opened it to others.
    pub fn provide(&self, account: &Account) -> io::Result<PathBuf> {
        let home = self.dir.join(format!("{}-{}", account.uid, account.name));
        if !home.exists() {
            DirBuilder::new().recursive(true).mode(0o700).create(&home)?;
            fs::set_permissions(&self.dir, Permissions::from_mode(0o711))?;
        }
        account.chown(&home)?;
        fs::set_permissions(&home, Permissions::from_mode(0o700))?;
        Ok(home)
    }

    pub fn discard(&self, home: PathBuf, scratch: &Scratch) {
        let removed = self.dir.join(format!("{REMOVED_PREFIX}{}", rand::random::<u64>()));
        if fs::rename(&home, &removed).is_ok() {
            scratch.discard(removed);
        } else {
            // A full disk may refuse even a rename.
            scratch.discard(home);
        }
    }

    /// `in_use` returns the uids that have a live task.
    pub fn remove_unused(&mut self, in_use: impl FnOnce() -> HashSet<u32>, scratch: &Scratch) {
        let is_short = Disk::of(&self.dir).is_short();
        if !is_short && self.swept_at.is_some_and(|swept| swept.elapsed() < SWEEP_INTERVAL) {
            return;
        }
        let is_first = self.swept_at.replace(Instant::now()).is_none();
        let cutoff = SystemTime::now().checked_sub(KEEP_FOR).unwrap_or(SystemTime::UNIX_EPOCH);
        for home in due(&self.dir, &in_use(), cutoff, is_short) {
            self.discard(home, scratch);
        }
        if is_first {
            let left = fs::read_dir(&self.dir).into_iter().flatten().flatten();
            left.filter(is_removed).for_each(|entry| scratch.discard(entry.path()));
        }
    }
}

fn is_removed(entry: &fs::DirEntry) -> bool {
    entry.file_name().to_string_lossy().starts_with(REMOVED_PREFIX)
}

/// Returns the idle homes that were last used before `cutoff`, and the oldest idle one in any case if `is_short`.
///
/// A home's ctime says when it was last used, because a task cannot set that.
fn due(dir: &Path, in_use: &HashSet<u32>, cutoff: SystemTime, is_short: bool) -> Vec<PathBuf> {
    let mut idle = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten().filter(|entry| !is_removed(entry)) {
        let Ok(found) = entry.metadata() else { continue };
        if in_use.contains(&found.uid()) {
            // This changes nothing but the ctime.
            let _ = std::os::unix::fs::lchown(entry.path(), None, None);
        } else {
            let seconds = Duration::from_secs(found.ctime().try_into().unwrap_or(0));
            idle.push((SystemTime::UNIX_EPOCH + seconds, entry.path()));
        }
    }
    idle.sort_unstable();
    let count = idle.partition_point(|(used_at, _)| *used_at < cutoff).max(is_short.into());
    idle.into_iter().take(count).map(|(_, home)| home).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_idle_home_goes_when_it_is_old_or_space_is_short() {
        let temp = tempfile::tempdir().unwrap();
        for name in ["a", "b", "removed.1"] {
            fs::create_dir(temp.path().join(name)).unwrap();
        }
        let count = |in_use: &[u32], cutoff, is_short| {
            due(temp.path(), &in_use.iter().copied().collect(), cutoff, is_short).len()
        };
        let [past, future] = [SystemTime::now() - KEEP_FOR, SystemTime::now() + KEEP_FOR];
        assert_eq!([count(&[], past, false), count(&[], past, true), count(&[], future, false)], [0, 1, 2]);
        assert_eq!(count(&[rustix::process::geteuid().as_raw()], future, true), 0);
    }
}
