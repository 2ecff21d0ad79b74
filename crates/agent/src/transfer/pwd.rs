//! Finds the `PWD` of a task whose `workdir` has `..` in it, which POSIX forbids there.

use std::io;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use allot_cache::archive::Proceed;

use super::watchdog::unless_stalled;
use crate::account::Account;

/// The keeper reports a `workdir` that hangs, so this only has to give way to it.
const PATIENCE: Duration = Duration::from_secs(10);

pub fn has_parent_component(workdir: &str) -> bool {
    Path::new(workdir).components().any(|part| part == Component::ParentDir)
}

/// Returns `None` if there is no `..`, or if the task will be unable to enter the directory anyway.
pub async fn resolve(workdir: Option<&str>, account: Option<Account>) -> Option<PathBuf> {
    let workdir = PathBuf::from(workdir.filter(|workdir| has_parent_component(workdir))?);
    let work = move |_: Proceed| {
        let _impersonation = account.as_ref().map(Account::impersonate).transpose()?;
        without_parent_components(&workdir)
    };
    unless_stalled(|| Some(PATIENCE), work).await.ok()
}

/// The parent of a link is that of its target, so only the file system can tell where `..` leads. Blocks.
fn without_parent_components(workdir: &Path) -> io::Result<PathBuf> {
    let mut path = PathBuf::new();
    for part in workdir.components() {
        if part != Component::ParentDir {
            path.push(part);
            continue;
        }
        if path.is_symlink() {
            path = path.canonicalize()?;
        }
        path.pop();
    }
    Ok(path)
}
