//! The accounts that tasks run as, and acting as one.

use std::io;
use std::marker::PhantomData;

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use nix::unistd::{User, getgrouplist};
use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};

use crate::procfs::OpenDir;

const DEFAULT_TASK_USER: &str = "nobody";
/// Those below are the system's, which a token of the same name must not open.
const FIRST_PERSON: u32 = 1000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    groups: Vec<u32>,
    /// If it exists.
    pub home: Option<PathBuf>,
}

impl Account {
    /// `None` if tasks run as the agent does. Blocks.
    pub fn for_tasks(task_user: Option<&str>, run_as_owner: bool) -> anyhow::Result<Option<Self>> {
        let own = geteuid();
        ensure!(own.is_root() || !run_as_owner, "run_as_owner needs an agent that runs as root");
        let Some(name) = task_user.or(own.is_root().then_some(DEFAULT_TASK_USER)) else { return Ok(None) };
        let account = Self::named(name).context("task_user")?;
        if account.uid == own.as_raw() {
            return Ok(None);
        }
        ensure!(own.is_root(), "task_user: only an agent that runs as root can run tasks as {name}");
        account.assume().with_context(|| format!("task_user: cannot act as {name}"))?;
        Ok(Some(account))
    }

    /// That of a job's owner. Blocks.
    pub fn of_job_owner(name: &str) -> anyhow::Result<Self> {
        let account = Self::named(name)?;
        ensure!(account.uid >= FIRST_PERSON, "{name} is one of the system's accounts on this machine");
        Ok(account)
    }

    fn named(name: &str) -> anyhow::Result<Self> {
        let user = User::from_name(name).with_context(|| format!("cannot look up the account {name}"))?;
        let user = user.with_context(|| format!("this machine has no account {name}"))?;
        let groups = getgrouplist(&std::ffi::CString::new(name)?, user.gid)?;
        Ok(Self {
            name: user.name,
            uid: user.uid.as_raw(),
            gid: user.gid.as_raw(),
            groups: groups.into_iter().map(|group| group.as_raw()).collect(),
            home: Some(user.dir).filter(|home| home.is_dir()),
        })
    }

    pub fn ids(&self) -> (Uid, Gid, Vec<Gid>) {
        (
            Uid::from_raw(self.uid),
            Gid::from_raw(self.gid),
            self.groups.iter().copied().map(Gid::from_raw).collect(),
        )
    }

    /// This thread has the account's rights and no others, until the result is dropped. Its real id stays, so the
    /// account's processes can neither signal nor trace it.
    pub fn assume(&self) -> io::Result<Assumed> {
        let assumed =
            Assumed { uid: geteuid(), gid: getegid(), groups: getgroups()?, _this_thread: PhantomData };
        let (uid, gid, groups) = self.ids();
        // If this is refused, so would the way back be.
        if let Err(refusal) = set_thread_groups(&groups) {
            std::mem::forget(assumed);
            return Err(refusal.into());
        }
        set_thread_res_gid(None, gid, None)?;
        set_thread_res_uid(None, uid, None)?;
        Ok(assumed)
    }

    pub fn give(&self, path: &Path) -> io::Result<()> {
        std::os::unix::fs::lchown(path, Some(self.uid), Some(self.gid))
    }
}

pub struct Assumed {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
    _this_thread: PhantomData<*const ()>,
}

impl Drop for Assumed {
    fn drop(&mut self) {
        let restored = set_thread_res_uid(None, self.uid, None)
            .and_then(|()| set_thread_res_gid(None, self.gid, None))
            .and_then(|()| set_thread_groups(&self.groups));
        // The thread would go on to do the agent's work with a task's rights.
        if restored.is_err() {
            std::process::abort();
        }
    }
}

/// Acts as the account, if there is one, in a folder of the agent's that the account could not reach by its name.
/// `act` gets a path that does lead there.
pub fn act_in<T>(account: Option<&Account>, folder: &Path, act: impl FnOnce(&Path) -> T) -> io::Result<T> {
    let Some(account) = account else { return Ok(act(folder)) };
    let opened = OpenDir::open(folder)?;
    let _assumed = account.assume()?;
    Ok(act(&opened.join(".")))
}
