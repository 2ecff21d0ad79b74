//! Finds the cgroups that this process is in, and prepares them to have children.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::process::{Pid, getpid, getppid};

const WANTED: [&str; 4] = ["memory", "cpu", "cpuacct", "pids"];
/// Under v2, a cgroup whose children have limits cannot contain a process. The keeper therefore runs in this
/// child, and so does its agent if they share a cgroup.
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

    pub fn enable_for_children(&self) -> io::Result<()> {
        let enabled: String = self.controllers.iter().map(|controller| format!("+{controller} ")).collect();
        if self.version == Version::One {
            Ok(())
        } else {
            write(&self.path.join("cgroup.subtree_control"), &enabled)
        }
    }
}

/// Returns this process's hierarchies, of the cgroup version that has the memory controller.
pub fn own() -> io::Result<Vec<Hierarchy>> {
    let found =
        locate(&fs::read_to_string("/proc/self/cgroup")?, &fs::read_to_string("/proc/self/mountinfo")?);
    let (v1, unified): (Vec<_>, Vec<_>) = found.into_iter().partition(|it| it.version == Version::One);
    match unified.first() {
        _ if v1.iter().any(|it| it.has("memory")) => Ok(v1),
        Some(unified) => move_to_leaf(&unified.path).map(|own| vec![own]),
        None => Err(io::Error::other("no cgroup file system is mounted")),
    }
}

pub(super) fn locate(memberships: &str, mounts: &str) -> Vec<Hierarchy> {
    let hierarchy = |membership: &str| {
        let (names, cgroup) = membership.split_once(':')?.1.split_once(':')?;
        let version = if names.is_empty() { Version::Two } else { Version::One };
        let controllers = wanted_among(names.split(','));
        // In a container, the mount starts at the container's cgroup and not at the root.
        let path_through = |mount: &str| {
            let (mount, source) = mount.split_once(" - ")?;
            let mut mount = mount.split(' ').skip(3);
            let mut source = source.split(' ');
            let root = mount.next()?;
            let point = mount.next()?;
            let kind = source.next()?;
            let options = source.nth(1)?;
            let has_them = !controllers.is_empty() && wanted_among(options.split(',')) == controllers;
            let inside =
                Path::new(cgroup).strip_prefix(root).ok().filter(|inside| !inside.starts_with(".."))?;
            let matches = version.pick(kind == "cgroup" && has_them, kind == "cgroup2");
            matches.then(|| Path::new(point).join(inside))
        };
        Some(Hierarchy { version, path: mounts.lines().rev().find_map(path_through)?, controllers })
    };
    memberships.lines().filter_map(hierarchy).collect()
}

/// Writes a value to a control file, which must exist.
pub fn write(path: &Path, value: &str) -> io::Result<()> {
    File::options().write(true).open(path)?.write_all(value.as_bytes())
}

fn wanted_among<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Vec<&'static str> {
    WANTED.into_iter().filter(|wanted| names.clone().any(|name| name == *wanted)).collect()
}

/// Moves the agent and the keeper to the [`LEAF`], unless they are there already. No other process is ever moved.
fn move_to_leaf(current: &Path) -> io::Result<Hierarchy> {
    let path = current.parent().filter(|_| current.ends_with(LEAF)).unwrap_or(current);
    let unusable = |why: &dyn std::fmt::Display| {
        io::Error::other(format!("cannot use cgroup {}: {why}", path.display()))
    };
    let controllers = wanted_among(fs::read_to_string(path.join("cgroup.controllers"))?.split_whitespace());
    let own = Hierarchy { version: Version::Two, path: path.into(), controllers };
    if own.controllers.is_empty() {
        return Err(unusable(&"no controller is delegated to it"));
    }
    // The machine's root cgroup is exempt from the rule, and is the only cgroup without this file.
    if path == current && path.join("cgroup.type").exists() {
        let ours = [Some(getpid()), getppid()].map(|pid| Pid::as_raw(pid).to_string());
        let members = fs::read_to_string(path.join("cgroup.procs"))?;
        if path.extension().is_some_and(|kind| kind == "service") {
            // If its children had limits, systemd could not start the next agent in this cgroup.
            return Err(unusable(&format_args!("its unit needs Delegate=yes and DelegateSubgroup={LEAF}")));
        }
        if !members.lines().all(|pid| ours.iter().any(|own| own == pid)) {
            return Err(unusable(
                &"other processes are in it, and systemd gave the keeper no scope of its own",
            ));
        }
        let leaf = path.join(LEAF);
        fs::create_dir_all(&leaf)
            .and_then(|()| members.lines().try_for_each(|pid| write(&leaf.join("cgroup.procs"), pid)))
            .map_err(|error| unusable(&error))?;
    }
    own.enable_for_children().map_err(|error| unusable(&error))?;
    Ok(own)
}
