//! The Unix accounts that tasks run as, and how the agent impersonates them.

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
/// Lower uids belong to system accounts, which a token with the same name must not give access to.
pub const FIRST_USER_UID: u32 = 1000;
/// The umask of a reserved account. Its group has no other member, so what it creates in `/tmp` is private. In a
/// set-group-id folder, that folder's group can read it.
pub const RESERVED_UMASK: u32 = 0o027;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    groups: Vec<u32>,
    /// The home directory, if it exists.
    pub home: Option<PathBuf>,
    /// Whether the uid is from the reserved range, and so unknown to the machine. Only the agent that prepares an
    /// attempt needs this.
    #[serde(skip)]
    pub is_reserved: bool,
}

impl Account {
    pub fn reserved(name: String, uid: u32) -> Self {
        Self { name, uid, gid: uid, groups: vec![uid], home: None, is_reserved: true }
    }

    /// Returns the account of the tasks that get none of their own, or `None` if they run as the agent does. Blocks.
    pub fn for_tasks(task_user: Option<&str>, run_as_owner: bool) -> anyhow::Result<Option<Self>> {
        let own = geteuid();
        ensure!(own.is_root() || !run_as_owner, "run_as_owner needs an agent that runs as root");
        let Some(name) = task_user.or(own.is_root().then_some(DEFAULT_TASK_USER)) else { return Ok(None) };
        let account = Self::named(name).context("task_user")?;
        if account.uid == own.as_raw() {
            return Ok(None);
        }
        ensure!(own.is_root(), "task_user: only an agent that runs as root can run tasks as {name}");
        account.impersonate().with_context(|| format!("task_user: cannot act as {name}"))?;
        Ok(Some(account))
    }

    /// Looks up the account with the name of a job's owner. Blocks.
    pub fn of_job_owner(name: &str) -> anyhow::Result<Self> {
        let account = Self::named(name)?;
        ensure!(account.uid >= FIRST_USER_UID, "{name} is one of the system's accounts on this machine");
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
            is_reserved: false,
        })
    }

    pub fn ids(&self) -> (Uid, Gid, Vec<Gid>) {
        let groups = self.groups.iter().copied().map(Gid::from_raw).collect();
        (Uid::from_raw(self.uid), Gid::from_raw(self.gid), groups)
    }

    /// Gives this thread the account's rights and no others, until the result is dropped. The thread keeps its real
    /// uid, so the account's processes can neither signal nor trace it.
    pub fn impersonate(&self) -> io::Result<Impersonation> {
        let own_groups = getgroups()?;
        let (uid, gid, groups) = self.ids();
        // This comes before the guard exists. If it is refused, the guard could not restore the groups, and would abort.
        set_thread_groups(&groups)?;
        let impersonation =
            Impersonation { uid: geteuid(), gid: getegid(), groups: own_groups, _this_thread: PhantomData };
        set_thread_res_gid(None, gid, None)?;
        set_thread_res_uid(None, uid, None)?;
        Ok(impersonation)
    }

    pub fn chown(&self, path: &Path) -> io::Result<()> {
        std::os::unix::fs::lchown(path, Some(self.uid), Some(self.gid))
    }
}

pub struct Impersonation {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
    _this_thread: PhantomData<*const ()>,
}

impl Drop for Impersonation {
    fn drop(&mut self) {
        let restored = set_thread_res_uid(None, self.uid, None)
            .and_then(|()| set_thread_res_gid(None, self.gid, None))
            .and_then(|()| set_thread_groups(&self.groups));
        // Otherwise the thread would go on to do the agent's work with a task's rights.
        if restored.is_err() {
            std::process::abort();
        }
    }
}

/// Calls `act` as the account, if there is one. The account may be unable to reach `dir` by name, so `act` gets a
/// path that leads there through an open descriptor.
pub fn act_in<T>(account: Option<&Account>, dir: &Path, act: impl FnOnce(&Path) -> T) -> io::Result<T> {
    let Some(account) = account else { return Ok(act(dir)) };
    let opened = OpenDir::open(dir)?;
    let _impersonation = account.impersonate()?;
    Ok(act(&opened.join(".")))
}
