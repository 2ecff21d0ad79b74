//! Writes uncompressed tar archives that depend only on content, so that the same files give the same blob.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};

use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tar::{EntryType, Header};

use super::Error;
use super::layout::{Kind, Layout};
use super::select::{self, real_path};

/// Packs the folder's contents, without the folder's own name.
pub fn pack_folder(folder: &Path, to: impl Write) -> Result<(), Error> {
    let folder = folder.canonicalize().map_err(Error::disk("read", folder))?;
    fs::read_dir(&folder).map_err(Error::disk("list", &folder))?;
    let mut packer = Packer::new(to, &folder);
    packer.add_tree(folder, PathBuf::new())?;
    packer.finish()
}

/// Bit N of the result is set if the Nth pattern matched nothing. A match that is a link to something below `root`
/// is replaced by its target, which would otherwise not be saved.
pub fn pack_outputs(root: &Path, patterns: &[String], to: impl Write) -> Result<u64, Error> {
    let real_root = real_path(root).map_err(Error::disk("read", root))?;
    let mut chosen = BTreeSet::new();
    let mut missing = 0;
    for (at, pattern) in (0..).zip(patterns) {
        let mut found = select::matches(root, &real_root, pattern)?;
        // A dangling link must not prevent the other outputs from being saved.
        found.retain(|name| root.join(name).exists());
        missing |= u64::from(found.is_empty()).checked_shl(at).unwrap_or(0);
        chosen.extend(found);
    }
    let mut packer = Packer::new(to, &real_root);
    for name in chosen.iter().filter(|name| !name.ancestors().skip(1).any(|outer| chosen.contains(outer))) {
        let real = real_path(&root.join(name));
        let real = real.map_err(|cause| Error::refused(name, format!("leads nowhere: {cause}")))?;
        let Ok(inside) = real.strip_prefix(&real_root) else {
            let why = format!("leads by a link to {real:?}, which leaves the folder");
            return Err(Error::refused(name, why));
        };
        packer.add_tree(root.join(".").join(inside), name.clone())?;
    }
    packer.finish().map(|()| missing)
}

struct Packer<W: Write> {
    tar: tar::Builder<BufWriter<W>>,
    layout: Layout,
    root: PathBuf,
}

impl<W: Write> Packer<W> {
    fn new(to: W, root: &Path) -> Self {
        let tar = tar::Builder::new(BufWriter::with_capacity(256 << 10, to));
        Self { tar, layout: Layout::new(), root: root.into() }
    }

    fn add_tree(&mut self, path: PathBuf, name: PathBuf) -> Result<(), Error> {
        let mut waiting = vec![(path, name)];
        while let Some((path, name)) = waiting.pop() {
            let kind = path.symlink_metadata().map_err(Error::disk("read", &path))?.file_type();
            if kind.is_file() {
                self.add_file(&path, &name)?;
            } else if kind.is_symlink() {
                let target = fs::read_link(&path).map_err(Error::disk("read", &path))?;
                // An absolute link to something inside is kept as a relative one.
                let up = name.components().skip(1).map(|_| Path::new(".."));
                let target = match target.strip_prefix(&self.root) {
                    Ok(inside) => [Path::new(".")].into_iter().chain(up).chain([inside]).collect(),
                    Err(_) => target,
                };
                self.layout.add_link(&name, &target)?;
                let mut header = header(EntryType::Symlink, 0o777, 0);
                self.tar.append_link(&mut header, &name, target).map_err(Error::disk("pack", &path))?;
            } else if kind.is_dir() {
                if !name.as_os_str().is_empty() {
                    self.layout.add(&name, Kind::Folder, 0)?;
                    let mut header = header(EntryType::Directory, 0o755, 0);
                    let appended = self.tar.append_data(&mut header, &name, io::empty());
                    appended.map_err(Error::disk("pack", &path))?;
                }
                let names: BTreeSet<_> = fs::read_dir(&path)
                    .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect())
                    .map_err(Error::disk("list", &path))?;
                waiting.extend(names.iter().rev().map(|inner| (path.join(inner), name.join(inner))));
            } else {
                return Err(Error::refused(&name, "is not a file, a folder or a link"));
            }
        }
        Ok(())
    }

    fn add_file(&mut self, path: &Path, name: &Path) -> Result<(), Error> {
        // The file may have been replaced by a link or a pipe since it was listed.
        let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
        let file = file.map_err(Error::disk("read", path))?;
        let before = file.metadata().map_err(Error::disk("read", path))?;
        self.layout.add(name, Kind::File, before.len())?;
        let mode = if before.mode() & 0o111 == 0 { 0o644 } else { 0o755 };
        let mut header = header(EntryType::Regular, mode, before.len());
        let mut bytes = (&file).take(before.len());
        self.tar.append_data(&mut header, name, &mut bytes).map_err(Error::disk("pack", path))?;
        let after = file.metadata().map_err(Error::disk("read", path))?;
        if bytes.limit() > 0 || after.len() != before.len() || after.modified().ok() != before.modified().ok()
        {
            return Err(Error::refused(name, "changed while it was read"));
        }
        Ok(())
    }

    fn finish(self) -> Result<(), Error> {
        self.layout.finish()?;
        let flushed = self.tar.into_inner().and_then(|mut to| to.flush());
        flushed.map_err(|cause| Error::Disk { action: "write the archive".into(), cause })
    }
}

fn header(kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}
