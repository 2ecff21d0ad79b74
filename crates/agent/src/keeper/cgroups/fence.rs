//! Keeps each attempt from the GPUs that are not its own, and leaves every other device alone.
//!
//! On a machine with no GPU device, an attempt gets neither a cgroup nor a program for this.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::device_filter;
use super::discover::{Hierarchy, Version, write};
use crate::tag::Tag;

/// Each directory that has GPU devices, and what comes before the number in their names. All tasks need the others,
/// such as `nvidiactl` and `nvidia-uvm`.
const DEVICES: [(&str, &str); 2] = [("/dev", "nvidia"), ("/dev/nvidia-caps", "nvidia-cap")];
/// A device that the probe denies to a cgroup with no process.
const PROBED: (u32, u32) = (195, 0);

pub struct Fence {
    /// Under v2, this is the base cgroup of all controllers. Under v1 it is that of `devices`.
    base: Hierarchy,
    _lock: Option<File>,
    /// The major and minor of each GPU device.
    devices: Vec<(u32, u32)>,
    /// The attempts that have a cgroup for the fence alone.
    with_cgroup: HashSet<Tag>,
}

impl Fence {
    /// `bases` are the keeper's base cgroups. Returns why there can be no fence, if that is so.
    pub fn open(bases: &[Hierarchy]) -> Result<Self, String> {
        let first = bases.first().ok_or("tasks have no cgroups")?;
        let (base, lock) = match first.version {
            Version::Two => (first.clone(), None),
            Version::One => {
                let own = own_v1_cgroup().ok_or("the devices controller is not mounted")?;
                super::remove_abandoned(&own);
                let path = own.join(first.path.file_name().unwrap_or_default());
                let base = Hierarchy { version: Version::One, path, controllers: vec!["devices"] };
                let lock = base
                    .make()
                    .map_err(|error| format!("cannot make a cgroup in {}: {error}", own.display()))?;
                (base, Some(lock))
            }
        };
        let fence = Self { base, _lock: lock, devices: gpu_devices(), with_cgroup: HashSet::new() };
        fence.probe().map_err(|error| format!("cannot restrict devices: {error}"))?;
        Ok(fence)
    }

    fn probe(&self) -> io::Result<()> {
        let cgroup = self.base.path.join("probe");
        fs::create_dir(&cgroup)?;
        let denied = self.deny(&cgroup, &[PROBED]);
        let rules = fs::read_to_string(cgroup.join("devices.list")).unwrap_or_default();
        let _ = fs::remove_dir(&cgroup);
        // Where v1 has a list of allowed devices, denying one does not narrow an entry with a wildcard.
        let mut wildcards =
            rules.lines().filter_map(|rule| rule.strip_prefix("c 195:* ").or(rule.strip_prefix("c *:* ")));
        if wildcards.any(|access| access.contains(['r', 'w'])) {
            return Err(io::Error::other("the agent's cgroup allows the GPUs by a wildcard"));
        }
        denied
    }

    /// Notices devices that the driver has made since the last call.
    pub fn refresh(&mut self) {
        self.devices = gpu_devices();
    }

    /// Denies the attempt every GPU device but `own`. Under v1, returns the file through which it enters the fence.
    pub fn apply(&mut self, tag: Tag, own: &[PathBuf]) -> io::Result<Option<File>> {
        if self.devices.is_empty() && own.is_empty() {
            return Ok(None);
        }
        self.refresh();
        let own = Vec::from_iter(own.iter().filter_map(|path| number_of(path)));
        let denied = Vec::from_iter(self.devices.iter().copied().filter(|device| !own.contains(device)));
        let cgroup = self.base.path.join(tag.cgroup());
        match self.base.version {
            _ if denied.is_empty() => Ok(None),
            Version::Two => self.deny(&cgroup, &denied).map(|()| None),
            // This cgroup is never reused, so no task inherits another's rules.
            Version::One => {
                fs::create_dir(&cgroup)?;
                self.with_cgroup.insert(tag);
                self.deny(&cgroup, &denied)?;
                File::options().write(true).open(cgroup.join("tasks")).map(Some)
            }
        }
    }

    /// Returns the file through which a further process enters the attempt's fence, if that is a cgroup of its own.
    pub fn entry(&self, tag: Tag) -> Option<PathBuf> {
        self.with_cgroup.contains(&tag).then(|| self.base.path.join(tag.cgroup()).join("tasks"))
    }

    /// Returns the cgroup that the caller must remove, if there is one.
    pub fn release(&mut self, tag: Tag) -> Option<PathBuf> {
        self.with_cgroup.remove(&tag).then(|| self.base.path.join(tag.cgroup()))
    }

    fn deny(&self, cgroup: &Path, devices: &[(u32, u32)]) -> io::Result<()> {
        match self.base.version {
            Version::Two => device_filter::attach(cgroup, devices),
            Version::One => devices.iter().try_for_each(|(major, minor)| {
                write(&cgroup.join("devices.deny"), &format!("c {major}:{minor} rw"))
            }),
        }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        if self.base.version == Version::One {
            super::remove_tree(&self.base.path);
        }
    }
}

fn gpu_devices() -> Vec<(u32, u32)> {
    let mut devices = Vec::new();
    for (directory, prefix) in DEVICES {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            let name = entry.file_name();
            if name
                .to_str()
                .and_then(|name| name.strip_prefix(prefix))
                .is_some_and(|rest| rest.parse::<u32>().is_ok())
            {
                devices.extend(number_of(&entry.path()));
            }
        }
    }
    devices
}

fn number_of(path: &Path) -> Option<(u32, u32)> {
    let device = fs::metadata(path).ok().filter(|found| found.file_type().is_char_device())?.rdev();
    Some((rustix::fs::major(device), rustix::fs::minor(device)))
}

/// This hierarchy is not among those that every attempt gets a cgroup in.
fn own_v1_cgroup() -> Option<PathBuf> {
    let has_devices = |names: &str| names.split(',').any(|name| name == "devices");
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let mut memberships = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let (_, cgroup) = memberships.find(|(names, _)| has_devices(names))?;
    fs::read_to_string("/proc/self/mountinfo").ok()?.lines().rev().find_map(|line| {
        let (mount, source) = line.split_once(" - cgroup ")?;
        source.split(' ').nth(1).filter(|options| has_devices(options))?;
        let mut mount = mount.split(' ').skip(3);
        let inside =
            Path::new(cgroup).strip_prefix(mount.next()?).ok().filter(|inside| !inside.starts_with(".."))?;
        Some(Path::new(mount.next()?).join(inside))
    })
}
