//! What a task needs in order to call Allot: the program, and the CA certificates of the servers.
//!
//! The agent's own copies may be closed to a task's account, so it keeps a folder that every account can read.

use std::convert::Infallible;
use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};

use crate::blocking::blocking;
use crate::config::Config;
use crate::directory::Directory;
use crate::login::CaCopy;

/// The CA's file may be replaced at any time, and a folder in `/tmp` may be cleaned up.
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);

pub struct Tools {
    dir: PathBuf,
    is_temporary: bool,
    /// The agent's program, without symbolic links.
    source: PathBuf,
    /// Whether tasks can run the program where it is.
    is_source_open: bool,
    ca: Option<CaCopy>,
}

/// How tasks' accounts stand to the agent's directory.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// Tasks run as the agent does.
    Own,
    /// The keeper opens a passage to `tasks/`, whatever is above it.
    Passage,
    /// Only the modes of the folders count.
    ByMode,
}

impl Tools {
    /// A failure is only logged, since most tasks need none of this.
    pub async fn install(
        config: &Config,
        directory: &Directory,
        directory_id: u64,
        access: Access,
    ) -> Arc<Self> {
        let program = PathBuf::from(config.keeper_command.first().cloned().unwrap_or_default());
        let source = fs::canonicalize(&program).unwrap_or(program);
        let root = fs::canonicalize(directory.root()).unwrap_or_else(|_| directory.root().into());
        let is_open = access == Access::Own || root.ancestors().all(anyone_may_use);
        // A path with a colon cannot be part of `PATH`.
        let is_temporary = root.to_string_lossy().contains(':') || !is_open && access == Access::ByMode;
        let dir = if is_temporary {
            claim_temporary(format!("/tmp/allot-tools-{directory_id:x}").into())
        } else {
            root.join(if is_open { "tools" } else { "tasks/.tools" })
        };
        let tools = Arc::new(Self {
            is_source_open: access == Access::Own || source.ancestors().all(anyone_may_use),
            ca: config.ca_file.as_deref().map(|source| CaCopy::new(source, &dir.join("ca"))),
            dir,
            is_temporary,
            source,
        });
        let to_install = tools.clone();
        if let Err(error) = blocking(move || to_install.refresh(true)).await {
            tracing::warn!("tasks here cannot call allot for now: {error:#}");
        }
        tools
    }

    pub fn bin(&self) -> PathBuf {
        self.dir.join("bin")
    }

    pub fn program(&self) -> PathBuf {
        self.bin().join("allot")
    }

    /// None if the agent trusts the system's certificates.
    pub fn ca(&self) -> Option<PathBuf> {
        self.ca.as_ref().map(|_| self.dir.join("ca.pem"))
    }

    pub async fn keep_fresh(self: Arc<Self>) -> Infallible {
        loop {
            tokio::time::sleep(REFRESH_INTERVAL).await;
            let tools = self.clone();
            if let Err(error) = blocking(move || tools.refresh(false)).await {
                tracing::debug!("cannot refresh the tasks' tools: {error:#}");
            }
        }
    }

    /// Leaves nothing in `/tmp`. No task may be running.
    pub fn remove_if_temporary(&self) {
        if self.is_temporary && make_open_dir(&self.dir).is_ok() {
            let _ = fs::remove_dir_all(&self.dir);
        }
    }

    /// A new agent replaces the program, since it may be of a newer release. Blocks.
    fn refresh(&self, is_new_agent: bool) -> anyhow::Result<()> {
        make_open_dir(&self.dir)?;
        make_open_dir(&self.bin())?;
        if self.is_temporary {
            // If the folder were cleaned up for its age, another account could take its name.
            fs::File::open(&self.dir)?.set_modified(SystemTime::now())?;
        }
        let ca = self.ca.as_ref().map(CaCopy::refresh).transpose();
        if is_new_agent || fs::symlink_metadata(self.program()).is_err() {
            self.place_program().with_context(|| format!("cannot make {}", self.program().display()))?;
        }
        ca.map(drop)
    }

    fn place_program(&self) -> io::Result<()> {
        let new = self.dir.join("allot.new");
        let _ = fs::remove_file(&new);
        if self.is_source_open {
            symlink(&self.source, &new)?;
        } else if !anyone_may_use(&self.source) || fs::hard_link(&self.source, &new).is_err() {
            fs::copy(&self.source, &new)?;
            fs::set_permissions(&new, Permissions::from_mode(0o755))?;
        }
        fs::rename(&new, self.program())?;
        // A rename does nothing if both names are links to one file.
        let _ = fs::remove_file(&new);
        Ok(())
    }
}

/// Returns the usual folder, which running tasks may know, or else one whose name nobody can foresee. Another account's
/// folder must never be on a task's `PATH`.
fn claim_temporary(usual: PathBuf) -> PathBuf {
    if make_open_dir(&usual).is_ok() {
        return usual;
    }
    usual.with_added_extension(format!("{:x}", rand::random::<u64>()))
}

/// In `/tmp`, another account may have taken the name first.
fn make_open_dir(dir: &Path) -> anyhow::Result<()> {
    let made = DirBuilder::new().mode(0o755).create(dir);
    let found = fs::symlink_metadata(dir)
        .map_err(|error| made.err().unwrap_or(error))
        .with_context(|| format!("cannot create {}", dir.display()))?;
    let is_own = found.is_dir() && found.uid() == rustix::process::geteuid().as_raw();
    ensure!(is_own, "{} belongs to another account", dir.display());
    if found.mode() & 0o777 != 0o755 {
        fs::set_permissions(dir, Permissions::from_mode(0o755))?;
    }
    Ok(())
}

/// Whether every account may enter the folder, or run the file.
fn anyone_may_use(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.mode() & 0o011 == 0o011)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_temporary_name_that_is_taken_is_not_used() {
        let temp = tempfile::tempdir().unwrap();
        let [free, taken] = ["free", "taken"].map(|name| temp.path().join(name));
        symlink(temp.path(), &taken).unwrap();
        assert_eq!([claim_temporary(free.clone()), claim_temporary(free.clone())], [free.clone(), free]);
        assert!(!claim_temporary(taken).exists());
    }
}
