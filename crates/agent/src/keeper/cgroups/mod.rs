//! A cgroup for each attempt, beneath the one that the keeper was started in:
//!
//! ```text
//! OWN/allot-PID-STARTED/    this keeper's tasks, which together weigh as one process against the agent
//!   task-TAG/
//! ```
//!
//! Under v1 there is such a tree for each controller, and under v2 one for all. Making and removing four cgroups
//! costs a short task more than its `exec`, so under v1 all but the one for memory are renamed and used again.

mod device_filter;
mod discover;
mod fence;
mod oom;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use allot_model::Spent;

use self::discover::{Hierarchy, Version, write};
use self::fence::Fence;
pub use self::oom::OomKill;
use self::oom::Watches;
use crate::procfs::{Process, Status};
use crate::protocol::{Limits, Unenforced, WITHOUT_CGROUPS};
use crate::tag::Tag;

const BASE_PREFIX: &str = "allot-";
const MAX_SPARES: usize = 64;
/// Each controller, with the name that users know its limit by.
const LIMITS: [(&str, &str); 3] = [("memory", "memory"), ("cpu", "cpu"), ("pids", "processes")];

pub struct Cgroups {
    /// The path of each hierarchy is this keeper's base cgroup.
    hierarchies: Vec<Hierarchy>,
    /// Locks on the base cgroups. They show that this keeper is alive to keepers in other PID namespaces, which
    /// cannot see it.
    _locks: Vec<File>,
    pub unenforced: Option<Unenforced>,
    /// The cgroups that could not be removed yet.
    leftovers: Vec<PathBuf>,
    /// Ended attempts whose cgroups, except the one for memory, are empty and can be reused.
    spares: Vec<Tag>,
    /// The fence around GPUs, or why there is none.
    fence: Result<Fence, String>,
    oom_watches: Watches,
}

impl Cgroups {
    pub fn open() -> Self {
        let keeper = Status::of(rustix::process::getpid().as_raw_pid()).map(|status| status.process);
        match keeper.filter(|_| std::env::var_os(WITHOUT_CGROUPS).is_none()) {
            Some(keeper) => {
                let mut cgroups = Self::beneath(discover::own(), keeper);
                cgroups.fence = Fence::open(&cgroups.hierarchies);
                cgroups
            }
            None => Self::with(Vec::new(), Vec::new(), Some("cgroups are turned off".into())),
        }
    }

    fn beneath(own: io::Result<Vec<Hierarchy>>, Process { pid, started }: Process) -> Self {
        let mut hierarchies = Vec::new();
        let mut why = own.as_ref().err().map(ToString::to_string);
        let mut locks = Vec::new();
        for own in own.unwrap_or_default() {
            remove_abandoned(&own.path);
            let base =
                Hierarchy { path: own.path.join(format!("{BASE_PREFIX}{pid}-{started}")), ..own.clone() };
            match base.make() {
                Ok(lock) => {
                    locks.push(lock);
                    hierarchies.push(base);
                }
                Err(error) => {
                    why.get_or_insert(format!("cannot make a cgroup in {}: {error}", own.path.display()));
                    let _ = fs::remove_dir(base.path);
                }
            }
        }
        Self::with(hierarchies, locks, why)
    }

    fn with(hierarchies: Vec<Hierarchy>, locks: Vec<File>, why: Option<String>) -> Self {
        let missing =
            LIMITS.iter().filter(|(controller, _)| !hierarchies.iter().any(|it| it.has(controller)));
        let limits = Vec::from_iter(missing.map(|(_, limit)| (*limit).to_owned()));
        let why = why.unwrap_or_else(|| "the agent's cgroup has no such controller".into());
        let unenforced = (!limits.is_empty()).then_some(Unenforced { limits, why });
        Self {
            unenforced,
            hierarchies,
            _locks: locks,
            leftovers: Vec::new(),
            spares: Vec::new(),
            fence: Err("cgroups are turned off".into()),
            oom_watches: Watches::default(),
        }
    }

    /// Why tasks can open each other's GPUs, if they can.
    pub fn why_unfenced(&self) -> Option<String> {
        self.fence.as_ref().err().cloned()
    }

    /// Returns the files through which a process enters the attempt's cgroup, by writing `0` to each. `gpus` are the
    /// device files of its GPUs.
    pub fn create(&mut self, tag: Tag, limits: &Limits, gpus: &[PathBuf]) -> io::Result<Vec<File>> {
        let spare = self.spares.pop();
        let create = |base: &Hierarchy| {
            let path = base.path.join(tag.cgroup());
            let spare = spare.filter(|_| base.is_reusable()).map(|spare| base.path.join(spare.cgroup()));
            if spare.is_none_or(|spare| fs::rename(spare, &path).is_err()) {
                fs::create_dir(&path)?;
            } else if base.has("cpuacct") {
                write(&path.join("cpuacct.usage"), "0")?;
            }
            for (file, value, is_required) in settings(base, limits) {
                write(&path.join(file), &value.to_string())
                    .or_else(|error| if is_required { Err(error) } else { Ok(()) })?;
            }
            File::options().write(true).open(base.entry(tag))
        };
        let mut entries = self.hierarchies.iter().map(create).collect::<io::Result<Vec<_>>>()?;
        if let Ok(fence) = &mut self.fence {
            entries.extend(fence.apply(tag, gpus)?);
        }
        Ok(entries)
    }

    /// Returns the same files as [`Self::create`] did, for a further process.
    pub fn entries(&self, tag: Tag) -> io::Result<Vec<File>> {
        let fence = self.fence.as_ref().ok().and_then(|fence| fence.entry(tag));
        let paths = self.hierarchies.iter().map(|base| base.entry(tag)).chain(fence);
        paths.map(|path| File::options().write(true).open(path)).collect()
    }

    /// Under v2, the OOM killer kills the whole cgroup. Under v1 it kills one process, and the keeper must kill the
    /// rest.
    pub fn oom_kill_is_partial(&self) -> bool {
        self.with_controller("memory").is_some_and(|base| base.version == Version::One)
    }

    /// Says why the OOM killer took a process of the attempt, if it took one.
    pub fn oom_kill(&mut self, tag: Tag) -> Option<OomKill> {
        let base = self.hierarchies.iter().find(|base| base.has("memory"))?;
        self.oom_watches.check(base, tag)
    }

    /// Under v1, this must be called now and then for each running attempt, so that [`Self::oom_kill`] is exact.
    pub fn watch_memory(&mut self, tag: Tag) {
        if let Some(base) = self.hierarchies.iter().find(|base| base.has("memory")) {
            self.oom_watches.watch(base, tag);
        }
    }

    /// Returns the attempt's limit on processes, if a fork has failed because of it.
    pub fn process_limit_met(&self, tag: Tag) -> Option<u64> {
        let base = self.with_controller("pids")?;
        read(base, tag, ("pids.events", "max ")).filter(|failed_forks| *failed_forks > 0)?;
        read(base, tag, ("pids.max", ""))
    }

    /// Replaces the measurements for which the cgroup has better values.
    pub fn measure(&self, tag: Tag, spent: &mut Spent) {
        let peak = |base: &Hierarchy| {
            read(base, tag, (base.version.pick("memory.max_usage_in_bytes", "memory.peak"), ""))
        };
        let cpu_time_us = |base: &Hierarchy| match base.version {
            Version::One => Some(read(base, tag, ("cpuacct.usage", ""))? / 1000),
            Version::Two => read(base, tag, ("cpu.stat", "usage_usec ")),
        };
        let cpu_accounting =
            self.hierarchies.iter().find(|base| base.has("cpuacct") || base.version == Version::Two);
        spent.peak_memory = self.with_controller("memory").and_then(peak).unwrap_or(spent.peak_memory);
        spent.cpu_time_us = cpu_accounting.and_then(cpu_time_us).unwrap_or(spent.cpu_time_us);
    }

    /// Kills the whole cgroup under v2. Under v1 the keeper's own signals do that, guided by [`Tag::all_of`].
    pub fn kill(&self, tag: Tag) {
        for base in self.hierarchies.iter().filter(|base| base.version == Version::Two) {
            let _ = write(&base.path.join(tag.cgroup()).join("cgroup.kill"), "1");
        }
    }

    /// Freezes or thaws the cgroup, and returns whether it could. Only v2 is used: a process that v1 has frozen
    /// survives SIGKILL, and so would outlive its keeper.
    pub fn set_frozen(&self, tag: Tag, is_frozen: bool) -> bool {
        let value = if is_frozen { "1" } else { "0" };
        let mut unified = self.hierarchies.iter().filter(|base| base.version == Version::Two);
        unified.any(|base| write(&base.path.join(tag.cgroup()).join("cgroup.freeze"), value).is_ok())
    }

    pub fn remove(&mut self, tag: Tag) {
        self.oom_watches.remove(tag);
        let fenced = self.fence.as_mut().ok().and_then(|fence| fence.release(tag));
        self.leftovers.extend(fenced.filter(|path| !remove_tree(path)));
        let path = |base: &Hierarchy| base.path.join(tag.cgroup());
        // The kernel removes only an empty cgroup. If the memory cgroup was empty, so are the others, which had the
        // same processes.
        let memory = self
            .with_controller("memory")
            .filter(|base| base.version == Version::One && self.spares.len() < MAX_SPARES);
        // The count of failed forks cannot be reset, so a cgroup with any is not reused.
        let is_spare = memory
            .is_some_and(|base| self.process_limit_met(tag).is_none() && fs::remove_dir(path(base)).is_ok());
        self.spares.extend(is_spare.then_some(tag));
        let paths = self.hierarchies.iter().filter(|base| !is_spare || !base.is_reusable()).map(path);
        self.leftovers.extend(paths.filter(|path| !remove_tree(path)));
    }

    pub fn retry_removals(&mut self) {
        self.leftovers.retain(|path| !remove_tree(path));
    }

    pub fn refresh_devices(&mut self) {
        if let Ok(fence) = &mut self.fence {
            fence.refresh();
        }
    }

    fn with_controller(&self, controller: &str) -> Option<&Hierarchy> {
        self.hierarchies.iter().find(|base| base.has(controller))
    }
}

impl Hierarchy {
    /// Creates the cgroup, and returns the lock that stops other keepers from taking it for abandoned.
    fn make(&self) -> io::Result<File> {
        fs::create_dir(&self.path)?;
        let lock = File::open(&self.path)?;
        lock.lock()?;
        self.enable_for_children()?;
        Ok(lock)
    }

    /// A thread that moves only itself takes no machine-wide lock, but only v1 allows that.
    fn entry(&self, tag: Tag) -> PathBuf {
        self.path.join(tag.cgroup()).join(self.version.pick("tasks", "cgroup.procs"))
    }

    /// A memory cgroup is not reused, since it would keep the last task's page cache and peak.
    fn is_reusable(&self) -> bool {
        self.version == Version::One && !self.has("memory")
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        for base in &self.hierarchies {
            remove_tree(&base.path);
            if let Some(own) = base.path.parent() {
                remove_abandoned(own);
            }
        }
    }
}

/// Returns the memory that is charged to the cgroup of an attempt's process, less the page cache that the kernel would
/// drop first. `mounts` is the caller's `mountinfo`.
pub fn memory_in_use(pid: i32, tag: Tag, mounts: &str) -> Option<u64> {
    let memberships = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    discover::locate(&memberships, mounts).into_iter().find_map(|member| {
        let base = member.path.ancestors().find(|path| path.ends_with(tag.cgroup()))?.parent()?;
        let base = Hierarchy { path: base.into(), ..member.clone() };
        let charged = read(&base, tag, (base.version.pick("memory.usage_in_bytes", "memory.current"), ""))?;
        let inactive =
            read(&base, tag, ("memory.stat", base.version.pick("total_inactive_file ", "inactive_file ")));
        Some(charged.saturating_sub(inactive.unwrap_or(0)).max(1))
    })
}

/// Returns each control file, its value, and whether the attempt needs it to start. The files for swap exist only if
/// swap is accounted.
fn settings(base: &Hierarchy, limits: &Limits) -> Vec<(&'static str, u64, bool)> {
    let Limits { memory, millicores, processes } = *limits;
    let all: &[_] = match base.version {
        Version::One => &[
            ("memory.limit_in_bytes", memory, true),
            ("memory.memsw.limit_in_bytes", memory, false),
            ("memory.swappiness", 0, false),
            ("cpu.shares", (millicores.saturating_mul(1024) / 1000).clamp(2, 262_144), true),
            ("pids.max", processes, true),
        ],
        Version::Two => &[
            ("memory.max", memory, true),
            ("memory.swap.max", 0, false),
            ("memory.oom.group", 1, false),
            ("cpu.weight", (millicores / 10).clamp(1, 10_000), true),
            ("pids.max", processes, true),
        ],
    };
    let is_available = |file: &str| file.split_once('.').is_some_and(|(controller, _)| base.has(controller));
    all.iter().copied().filter(|(file, ..)| is_available(file)).collect()
}

/// Reads the number on the file's line that starts with `key`.
fn read(base: &Hierarchy, tag: Tag, (file, key): (&str, &str)) -> Option<u64> {
    let text = fs::read_to_string(base.path.join(tag.cgroup()).join(file)).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
}

/// Returns whether the cgroup is gone. The kernel refuses to remove a cgroup that contains a process.
fn remove_tree(path: &Path) -> bool {
    let is_gone = || fs::remove_dir(path).err().is_none_or(|error| error.kind() == io::ErrorKind::NotFound);
    is_gone() || {
        subdirectories(path).for_each(|inner| _ = remove_tree(&inner));
        is_gone()
    }
}

/// Removes the cgroups that killed keepers have left behind.
fn remove_abandoned(own: &Path) {
    let keeper_of = |base: &Path| {
        let (pid, started) = base.file_name()?.to_str()?.strip_prefix(BASE_PREFIX)?.split_once('-')?;
        Some(Process { pid: pid.parse().ok()?, started: started.parse().ok()? })
    };
    for base in subdirectories(own).filter(|base| keeper_of(base).is_some_and(|keeper| !keeper.is_running()))
    {
        if File::open(&base).is_ok_and(|lock| lock.try_lock().is_ok()) {
            remove_tree(&base);
        }
    }
}

fn subdirectories(path: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}
