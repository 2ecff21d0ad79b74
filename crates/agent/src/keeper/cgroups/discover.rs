//! Finds the cgroups that this process is in, and readies them to have children.

use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::process::{Pid, getpid, getppid};

use super::write;

const WANTED: [&str; 4] = ["memory", "cpu", "cpuacct", "pids"];
/// Under v2, a cgroup whose children have limits can hold no process. So the agent and the keeper live in this child.
const LEAF: &str = "allot.self";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Version {
    One,
    Two,
}

impl Version {
    pub fn pick<T>(self, one: T, two: T) -> T {
        if self == Self::One { one } else { two }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hierarchy {
    pub version: Version,
    pub path: PathBuf,
    pub controllers: Vec<&'static str>,
}

impl Hierarchy {
    pub fn has(&self, controller: &str) -> bool {
        self.controllers.contains(&controller)
    }

    pub fn pass_controllers_down(&self) -> io::Result<()> {
        let enabled: String = self.controllers.iter().map(|controller| format!("+{controller} ")).collect();
        if self.version == Version::One {
            Ok(())
        } else {
            write(&self.path.join("cgroup.subtree_control"), &enabled)
        }
    }
}

/// Those of the version that holds the memory controller.
pub fn own() -> io::Result<Vec<Hierarchy>> {
    let found =
        locate(&fs::read_to_string("/proc/self/cgroup")?, &fs::read_to_string("/proc/self/mountinfo")?);
    let (old, unified): (Vec<_>, Vec<_>) = found.into_iter().partition(|it| it.version == Version::One);
    match unified.first() {
        _ if old.iter().any(|it| it.has("memory")) => Ok(old),
        Some(unified) => vacate(&unified.path).map(|own| vec![own]),
        None => Err(io::Error::other("no cgroup file system is mounted")),
    }
}

pub(super) fn locate(memberships: &str, mounts: &str) -> Vec<Hierarchy> {
    let hierarchy = |membership: &str| {
        let (names, place) = membership.split_once(':')?.1.split_once(':')?;
        let version = if names.is_empty() { Version::Two } else { Version::One };
        let controllers = wanted_among(names.split(','));
        // In a container the mount starts at its own cgroup, and not at the top.
        let path_through = |mount: &str| {
            let (mount, source) = mount.split_once(" - ")?;
            let mut mount = mount.split(' ').skip(3);
            let mut source = source.split(' ');
            let root = mount.next()?;
            let point = mount.next()?;
            let kind = source.next()?;
            let options = source.nth(1)?;
            let holds_them = !controllers.is_empty() && wanted_among(options.split(',')) == controllers;
            let inside =
                Path::new(place).strip_prefix(root).ok().filter(|inside| !inside.starts_with(".."))?;
            version
                .pick(kind == "cgroup" && holds_them, kind == "cgroup2")
                .then(|| Path::new(point).join(inside))
        };
        Some(Hierarchy { version, path: mounts.lines().rev().find_map(path_through)?, controllers })
    };
    memberships.lines().filter_map(hierarchy).collect()
}

fn wanted_among<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Vec<&'static str> {
    WANTED.into_iter().filter(|wanted| names.clone().any(|name| name == *wanted)).collect()
}

/// Moves the agent and the keeper to the [`LEAF`], unless they are there. Nobody else's process is ever moved.
fn vacate(current: &Path) -> io::Result<Hierarchy> {
    let path = current.parent().filter(|_| current.ends_with(LEAF)).unwrap_or(current);
    let refusal = |why: &dyn std::fmt::Display| {
        io::Error::other(format!("cannot use cgroup {}: {why}", path.display()))
    };
    let controllers = wanted_among(fs::read_to_string(path.join("cgroup.controllers"))?.split_whitespace());
    let own = Hierarchy { version: Version::Two, path: path.into(), controllers };
    if own.controllers.is_empty() {
        return Err(refusal(&"no controller is delegated to it"));
    }
    // The machine's top cgroup is free of the rule, and alone lacks this file.
    if path == current && path.join("cgroup.type").exists() {
        let ours = [Some(getpid()), getppid()].map(|pid| Pid::as_raw(pid).to_string());
        let members = fs::read_to_string(path.join("cgroup.procs"))?;
        if path.extension().is_some_and(|kind| kind == "service") {
            // systemd could not start the next agent in it.
            return Err(refusal(&format_args!("its unit needs Delegate=yes and DelegateSubgroup={LEAF}")));
        }
        if !members.lines().all(|pid| ours.iter().any(|own| own == pid)) {
            return Err(refusal(&"other processes are in it; start the agent in one of its own"));
        }
        let leaf = path.join(LEAF);
        fs::create_dir_all(&leaf)
            .and_then(|()| members.lines().try_for_each(|pid| write(&leaf.join("cgroup.procs"), pid)))
            .map_err(|error| refusal(&error))?;
    }
    own.pass_controllers_down().map_err(|error| refusal(&error))?;
    Ok(own)
}
