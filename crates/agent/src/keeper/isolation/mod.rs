//! Gives a task its own view of the machine, in a mount namespace of its own.
//!
//! Every task under another account than the keeper's gets a private `/dev/shm`. A task under a reserved account
//! also gets a name and a home, and sees only its own user's processes. The namespace is a copy of the keeper's, so
//! the host's later mounts appear in it, and none of its own reach the host.

mod homes;
mod mounts;
mod names;
mod namespace;
mod passage;

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use allot_model::AttemptId;

use self::homes::Homes;
use self::mounts::SHM;
pub use self::mounts::{Mount, enter_new_namespace};
use self::names::Names;
pub use self::names::remove_copies;
pub use self::namespace::Namespace;
use super::scratch::Scratch;
use crate::account::Account;
use crate::directory::Directory;
use crate::protocol::ProcessSpec;
use crate::tag::Tag;

pub struct Isolation {
    directory: Directory,
    /// The same directory as tasks name it.
    absolute: PathBuf,
    /// Whether the keeper is in a mount namespace from which no mount reaches the host.
    may_mount: bool,
    /// This is found out when a task first needs it.
    support: Option<Support>,
    names: Names,
    homes: Homes,
    /// The live attempts under reserved accounts.
    live: HashMap<Tag, Live>,
    /// A line for the agent's log.
    pub warning: Option<String>,
}

struct Live {
    id: AttemptId,
    account: Account,
    home: PathBuf,
}

/// Which mounts work on this machine.
#[derive(Clone, Copy, Default)]
struct Support {
    shm: bool,
    names: bool,
    hidden_processes: bool,
}

impl Isolation {
    pub fn new(directory: Directory, absolute: &Path, may_mount: bool) -> Self {
        Self {
            homes: Homes::new(directory.homes()),
            directory,
            absolute: absolute.into(),
            may_mount,
            support: None,
            names: Names::read(),
            live: HashMap::new(),
            warning: None,
        }
    }

    /// Makes what the attempt needs, sets `HOME` unless the job does, and returns what its first process must mount.
    ///
    /// `temp_home` stands in for the user's home, where tasks cannot reach the agent's directory.
    pub fn prepare(
        &mut self,
        id: AttemptId,
        tag: Tag,
        spec: &mut ProcessSpec,
        temp_home: Option<&Path>,
    ) -> io::Result<Vec<Mount>> {
        let Some(account) = &spec.account else { return Ok(Vec::new()) };
        let support = self.support();
        let mut mounts = Vec::new();
        if spec.has_reserved_account {
            let home = match temp_home {
                Some(path) => self.absolute.join(path),
                None => self.absolute.join(self.homes.provide(account)?),
            };
            spec.env.entry("HOME".into()).or_insert_with(|| home.clone().into());
            if support.names {
                let dir = self.directory.attempt(id);
                self.names.write_copies(&dir, account, &home)?;
                mounts.extend(names::mounts(&self.absolute.join(dir))?);
            }
            if support.names && temp_home.is_some() {
                let tasks = self.absolute.join(self.directory.tasks());
                let cover = self.absolute.join(self.directory.keeper()).join("cover");
                mounts.extend(passage::mounts(&tasks, &cover, account, spec.workdir.as_deref())?);
            }
            mounts.extend(support.hidden_processes.then(Mount::own_processes));
            self.live.insert(tag, Live { id, account: account.clone(), home });
        }
        // A new file system there would hide the working directory.
        let works_in_shm = spec.workdir.as_ref().is_some_and(|path| Path::new(path).starts_with(SHM));
        if support.shm && !works_in_shm {
            mounts.push(Mount::shm(spec.limits.memory)?);
        }
        Ok(mounts)
    }

    pub fn release(&mut self, tag: Tag) {
        self.live.remove(&tag);
    }

    /// The home that the attempt shares with its user's other tasks, as the keeper names it.
    pub fn shared_home(&self, tag: Tag) -> Option<PathBuf> {
        let home = self.live.get(&tag)?.home.strip_prefix(&self.absolute).ok()?;
        home.starts_with(self.directory.homes()).then(|| home.to_path_buf())
    }

    pub fn discard_home(&self, home: PathBuf, scratch: &Scratch) {
        self.homes.discard(home, scratch);
    }

    /// The periodic checks. `namespaces` gives the paths of the mount namespaces that an attempt's processes use.
    pub fn check(&mut self, scratch: &Scratch, namespaces: impl Fn(Tag) -> Vec<String>) {
        let in_use = || self.live.values().map(|live| live.account.uid).collect::<HashSet<_>>();
        self.homes.remove_unused(in_use, scratch);
        if !self.support.is_some_and(|support| support.names) || !self.names.refresh() {
            return;
        }
        let mut running = Vec::new();
        for (tag, Live { id, account, home }) in &self.live {
            let dir = self.directory.attempt(*id);
            // On a full disk, the task goes without its name.
            let _ = self.names.write_copies(&dir, account, home);
            running.extend(namespaces(*tag).into_iter().map(|path| (path, self.absolute.join(&dir))));
        }
        names::mount_again(&running);
    }

    fn support(&mut self) -> Support {
        if let Some(support) = self.support {
            return support;
        }
        let probed = self.may_mount.then(|| self.probe()).flatten().unwrap_or_default();
        let parts = [
            (probed.shm, "a private /dev/shm"),
            (probed.names, "names for reserved uids"),
            (probed.hidden_processes, "a /proc that hides other users' command lines"),
        ];
        let lacking = Vec::from_iter(parts.iter().filter(|(works, _)| !works).map(|(_, what)| *what));
        if !lacking.is_empty() {
            self.warning = Some(format!("the keeper cannot mount these for tasks: {}", lacking.join(", ")));
        }
        *self.support.insert(probed)
    }

    /// Tries each mount in a namespace that is then thrown away.
    fn probe(&self) -> Option<Support> {
        let is_in_shm = self.absolute.starts_with(SHM);
        mounts::on_own_thread(|| {
            enter_new_namespace().ok()?;
            let works = |mount: io::Result<Mount>| mount.is_ok_and(|mount| mount.apply().is_ok());
            Some(Support {
                names: names::FILES.into_iter().all(|file| works(Mount::bind(Path::new(file), file))),
                hidden_processes: mounts::proc_is_plain() && Mount::own_processes().apply().is_ok(),
                shm: !is_in_shm && works(Mount::shm(1 << 20)),
            })
        })
    }
}
