//! Copies and moves trees of files, with their times. Every call blocks.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::Path;

use tempfile::Builder;
use walkdir::WalkDir;

use crate::remove;

/// A copy that is no longer wanted stops within this many bytes.
const COPY_STEP: u64 = 64 << 20;
const TEMPORARY_PREFIX: &str = ".allot-restoring-";

/// This is told how many bytes are about to be written. An error stops the copy.
pub type Permit<'a> = &'a dyn Fn(u64) -> io::Result<()>;

/// Copies a file or a tree to a place where there is nothing yet.
pub fn copy(from: &Path, to: &Path, permit: Permit) -> io::Result<()> {
    let mut folders = Vec::new();
    for entry in WalkDir::new(from) {
        let entry = entry?;
        let mut target = to.to_owned();
        target.extend(entry.path().strip_prefix(from).map_err(io::Error::other)?);
        if entry.file_type().is_dir() {
            fs::create_dir(&target)?;
            folders.push((target, entry.metadata()?.modified()?));
        } else if entry.file_type().is_symlink() {
            symlink(fs::read_link(entry.path())?, target)?;
        } else {
            let mode = mode_of(entry.path())?;
            let file = File::options().write(true).create_new(true).mode(mode).open(target)?;
            copy_contents(entry.path(), &file, permit)?;
        }
    }
    folders.iter().try_for_each(|(folder, time)| File::open(folder)?.set_modified(*time))
}

/// Copies the contents of the folder `from` into `to`, except where `to` has something that is at least as new.
/// `umask` applies in addition to the agent's own.
pub fn update(from: &Path, to: &Path, umask: u32, permit: Permit) -> io::Result<()> {
    // Links go by the times of their targets, so they come after every file.
    for is_link in [false, true] {
        for entry in WalkDir::new(from).min_depth(1) {
            let entry = entry?;
            let name = entry.path().strip_prefix(from).map_err(io::Error::other)?;
            if entry.file_type().is_symlink() == is_link {
                let updated = update_entry(entry.path(), &to.join(name), entry.file_type(), umask, permit);
                updated.map_err(|error| io::Error::new(error.kind(), format!("{name:?}: {error}")))?;
            }
        }
    }
    Ok(())
}

fn update_entry(from: &Path, to: &Path, kind: fs::FileType, umask: u32, permit: Permit) -> io::Result<()> {
    permit(0)?;
    if kind.is_dir() {
        return DirBuilder::new().recursive(true).mode(0o777 & !umask).create(to);
    }
    let saved = from.metadata().and_then(|found| found.modified()).ok();
    if to
        .metadata()
        .is_ok_and(|found| (kind.is_symlink() || found.is_file()) && found.modified().ok() >= saved)
    {
        return Ok(());
    }
    // A copy that was cut short would look newer than the saved file, so it has another name until it is whole.
    let folder = to.parent().unwrap_or(to);
    let mut builder = Builder::new();
    builder.prefix(TEMPORARY_PREFIX);
    if kind.is_symlink() {
        let target = fs::read_link(from)?;
        builder.make_in(folder, |path| symlink(&target, path))?.persist(to)?;
    } else {
        let file =
            builder.permissions(Permissions::from_mode(mode_of(from)? & !umask)).tempfile_in(folder)?;
        copy_contents(from, file.as_file(), permit)?;
        file.persist(to)?;
    }
    Ok(())
}

/// Moves the contents of the folder `from` into `to`, in place of what has the same names. It follows no link.
pub fn move_into(from: &Path, to: &Path) -> io::Result<()> {
    let mut waiting = vec![(from.to_owned(), to.to_owned())];
    while let Some((from, to)) = waiting.pop() {
        for entry in fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()? {
            let target = to.join(entry.file_name());
            if entry.file_type()?.is_dir() && target.symlink_metadata().is_ok_and(|found| found.is_dir()) {
                waiting.push((entry.path(), target));
            } else {
                remove::any(&target)?;
                fs::rename(entry.path(), target)?;
            }
        }
    }
    Ok(())
}

fn mode_of(file: &Path) -> io::Result<u32> {
    Ok(if file.metadata()?.mode() & 0o100 == 0 { 0o644 } else { 0o755 })
}

/// The kernel does the copying, and shares the blocks where the file system can.
fn copy_contents(from: &Path, mut to: &File, permit: Permit) -> io::Result<()> {
    let from = File::open(from)?;
    let found = from.metadata()?;
    for offset in (0..found.len()).step_by(COPY_STEP as usize) {
        permit(COPY_STEP.min(found.len() - offset))?;
        io::copy(&mut (&from).take(COPY_STEP), &mut to)?;
    }
    to.set_modified(found.modified()?)
}
