//! Finds the attempt whose files take the largest share of the agent's disk.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::disk::{Disk, Usage};
use crate::tag::Tag;

/// Where one attempt keeps its files.
#[derive(Default)]
pub struct Places {
    /// This is `None` for an attempt that has ended, and whose files will go once the servers have its exit.
    pub tag: Option<Tag>,
    pub own: Vec<PathBuf>,
    pub home: Option<PathBuf>,
    /// The inputs that are mounted from the node's cache, and so take no space of their own.
    pub mounted: Vec<PathBuf>,
}

pub struct Largest {
    pub tag: Option<Tag>,
    pub usage: Usage,
    pub is_mostly_home: bool,
}

/// Walks every file, and so may take long. Only the files on the same file system as `on_disk` count.
pub fn largest(attempts: &[Places], on_disk: &Path, disk: &Disk) -> Option<Largest> {
    let device = fs::metadata(on_disk).ok()?.dev();
    let mut homes = HashMap::new();
    let measured = attempts.iter().map(|places| {
        let own = measure(&places.own, &places.mounted, device);
        let home = places.home.as_ref().map_or_else(Usage::default, |home| {
            *homes.entry(home).or_insert_with(|| measure(std::slice::from_ref(home), &[], device))
        });
        let usage = Usage { bytes: own.bytes + home.bytes, inodes: own.inodes + home.inodes };
        Largest {
            tag: places.tag,
            usage,
            is_mostly_home: disk.percent_used_by(home) > disk.percent_used_by(own),
        }
    });
    measured.max_by_key(|it| (disk.percent_used_by(it.usage), it.usage.bytes))
}

fn measure(roots: &[PathBuf], skipped: &[PathBuf], device: u64) -> Usage {
    let mut usage = Usage::default();
    for root in roots {
        let walk = WalkDir::new(root).follow_root_links(false).same_file_system(true).into_iter();
        let entries = walk.filter_entry(|entry| !skipped.iter().any(|path| path == entry.path())).flatten();
        for found in entries.filter_map(|entry| entry.metadata().ok()).filter(|found| found.dev() == device) {
            // Each name of a file counts for its part, so that no list of the files seen is needed.
            let names = if found.is_dir() { 1 } else { found.nlink().max(1) };
            usage.bytes += found.blocks() * 512 / names;
            usage.inodes += 1;
        }
    }
    usage
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn an_attempt_is_charged_for_its_home_and_not_for_links_holes_or_mounted_inputs() {
        let temp = tempfile::tempdir().unwrap();
        let path = |name: &str| temp.path().join(name);
        for (dir, kib) in [("a", 100), ("a/input", 900), ("b", 50), ("home", 200), ("elsewhere", 900)] {
            fs::create_dir(path(dir)).unwrap();
            let bytes = Vec::from_iter((0..kib * 1024).map(|_| rand::random::<u8>()));
            fs::write(path(dir).join("file"), bytes).unwrap();
            fs::File::open(path(dir).join("file")).unwrap().sync_all().unwrap();
        }
        symlink(path("elsewhere"), path("a/link")).unwrap();
        fs::File::create(path("a/holes")).unwrap().set_len(1 << 30).unwrap();
        for name in ["a/2", "a/3", "a/4"] {
            fs::hard_link(path("a/file"), path(name)).unwrap();
        }
        let find = |home: Option<PathBuf>| {
            let attempts = [
                Places {
                    tag: Some(Tag(1)),
                    own: vec![path("a")],
                    home: None,
                    mounted: vec![path("a/input")],
                },
                Places { tag: Some(Tag(2)), own: vec![path("b")], home, mounted: Vec::new() },
            ];
            largest(&attempts, temp.path(), &Disk::of(temp.path())).unwrap().tag.unwrap().0
        };
        assert_eq!([find(None), find(Some(path("home")))], [1, 2]);
    }
}
