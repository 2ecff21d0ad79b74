//! Tells the entries that `fetch` has written in a directory from the user's own. Every call blocks.
//!
//! The record is kept in the user's cache directory, so that the fetched directory has nothing but outputs.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use allot_cache::checksum;
use allot_model::Digest;
use parking_lot::Mutex;
use walkdir::{DirEntry, WalkDir};

/// A hash of an entry's path below the directory, its kind and its contents.
type Mark = u128;

const FOLDER: &[u8] = b"folder";

pub struct Record {
    /// This has a mark on each line. It is `None` if the user has no cache directory.
    file: Option<PathBuf>,
    marks: Mutex<HashSet<Mark>>,
}

impl Record {
    pub fn load(dir: &Path) -> io::Result<Self> {
        let name = Digest::of(dir.canonicalize()?.as_os_str().as_bytes()).to_string();
        let file = dirs::cache_dir().map(|cache| cache.join("allot/fetched").join(name));
        let text = file.as_ref().and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default();
        let marks = text.lines().filter_map(|line| Mark::from_str_radix(line, 16).ok());
        Ok(Self { file, marks: Mutex::new(marks.collect()) })
    }

    /// Records the entries of `tree`, which is to become the task's folder `name`.
    pub fn add(&self, name: &str, tree: &Path) -> io::Result<()> {
        let mut lines = String::new();
        for entry in WalkDir::new(tree) {
            let mark = mark_of(name, tree, &entry?)?;
            if self.marks.lock().insert(mark) {
                lines += &format!("{mark:x}\n");
            }
        }
        if let Some(file) = &self.file {
            // Without the record, a later fetch is only refused more often.
            let _ = file.parent().map(fs::create_dir_all);
            let opened = File::options().append(true).create(true).open(file);
            let _ = opened.and_then(|mut file| file.write_all(lines.as_bytes()));
        }
        Ok(())
    }

    /// Returns an entry of the task's folder `name` that `fetch` did not write, or that has changed since.
    pub fn find_foreign(&self, name: &str, folder: &Path) -> Option<PathBuf> {
        if folder.symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            return None;
        }
        let is_own = |entry: &DirEntry| {
            mark_of(name, folder, entry).is_ok_and(|mark| self.marks.lock().contains(&mark))
        };
        let mut entries = WalkDir::new(folder).follow_root_links(false).into_iter();
        entries.find_map(|entry| match entry {
            Ok(entry) => (!is_own(&entry)).then(|| entry.into_path()),
            Err(error) => Some(error.path().unwrap_or(folder).to_owned()),
        })
    }

    /// Whether `fetch` has ever written a task's folder of this name.
    pub fn has_folder(&self, name: &str) -> bool {
        self.marks.lock().contains(&mark(name, Path::new(""), FOLDER))
    }
}

fn mark_of(name: &str, root: &Path, entry: &DirEntry) -> io::Result<Mark> {
    let kind = entry.file_type();
    let contents = if kind.is_dir() {
        FOLDER.to_vec()
    } else if kind.is_symlink() {
        [&b"link"[..], fs::read_link(entry.path())?.as_os_str().as_bytes()].concat()
    } else if kind.is_file() {
        let (Digest(hash), _) = checksum(File::open(entry.path())?, drop)?;
        [&b"file"[..], &hash].concat()
    } else {
        return Err(io::ErrorKind::Unsupported.into());
    };
    Ok(mark(name, entry.path().strip_prefix(root).map_err(io::Error::other)?, &contents))
}

fn mark(name: &str, path: &Path, contents: &[u8]) -> Mark {
    let Digest(hash) = Digest::of(&[name.as_bytes(), path.as_os_str().as_bytes(), contents].join(&0));
    Mark::from_le_bytes(std::array::from_fn(|at| hash[at]))
}
