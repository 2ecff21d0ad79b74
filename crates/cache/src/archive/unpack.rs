//! Unpacks every supported format through one writer, which creates links last and so never writes through a link.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufReader, Cursor, Read, Seek, Write};
use std::iter::Peekable;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use allot_model::Digest;
use sha2::{Digest as _, Sha256};
use tar::EntryType;

use super::layout::{Kind, Layout};
use super::{Error, MAX_UNPACKED_BYTES, Omission, times};

/// A zip entry's link target is read up to this many bytes.
const LINK_TARGET_BYTES: u64 = 4096;
/// The tar reader keeps long names and extended headers in memory, so their size is limited.
const HEADER_BYTES: u64 = 4 << 20;
/// Folders' names stay in memory until their times are set. Those beyond this many bytes keep the time of unpacking.
const FOLDER_BYTES: usize = 32 << 20;

/// `into` is created if necessary, and should be empty. After an error it contains part of the archive.
pub fn unpack(file: &File, into: &Path) -> Result<(), Error> {
    unpack_at_most(file, into, MAX_UNPACKED_BYTES)
}

/// Like `unpack`, with a lower limit. It stops before it writes the file that would exceed the limit.
pub fn unpack_at_most(file: &File, into: &Path, bytes: u64) -> Result<(), Error> {
    fs::create_dir_all(into).map_err(Error::disk("make", into))?;
    let mut layout = Layout::new();
    layout.max_bytes = bytes.min(MAX_UNPACKED_BYTES);
    read(file, Some(into), layout)
}

/// Like `unpack`, for an uncompressed tar that arrives in pieces. Returns its checksum, and what its packer left out.
pub fn unpack_pieces<P: AsRef<[u8]>>(
    pieces: impl Iterator<Item = P>,
    into: &Path,
) -> Result<(Digest, Vec<Omission>), Error> {
    fs::create_dir_all(into).map_err(Error::disk("make", into))?;
    let mut hash = Sha256::new();
    let pieces = pieces.inspect(|piece| hash.update(piece.as_ref())).map(Cursor::new);
    let mut writer = Writer::new(Some(into), Layout::new());
    read_tar(PieceReader(pieces.peekable()), &mut writer)?;
    let omissions = std::mem::take(&mut writer.omissions);
    writer.finish()?;
    Ok((Digest(hash.finalize().into()), omissions))
}

struct PieceReader<I: Iterator>(Peekable<I>);

impl<I: Iterator<Item: Read>> Read for PieceReader<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(piece) = self.0.peek_mut() {
            match piece.read(buffer)? {
                0 if !buffer.is_empty() => _ = self.0.next(),
                read => return Ok(read),
            }
        }
        Ok(0)
    }
}

/// Refuses everything that `unpack` would refuse, and writes nothing.
pub fn check(file: &File) -> Result<(), Error> {
    read(file, None, Layout::new())
}

pub(super) fn read(file: &File, into: Option<&Path>, layout: Layout) -> Result<(), Error> {
    let mut reader = BufReader::with_capacity(128 << 10, file);
    let mut start = Vec::new();
    reader.rewind().and_then(|()| reader.by_ref().take(512).read_to_end(&mut start)).map_err(unreadable)?;
    reader.rewind().map_err(unreadable)?;
    let mut writer = Writer::new(into, layout);
    match start[..] {
        // A tar is tried first, since it starts with a file name that may look like any magic number.
        _ if is_tar(&start) => read_tar(reader, &mut writer),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => read_zip(reader, &mut writer),
        [0x1f, 0x8b, ..] => read_tar(flate2::bufread::MultiGzDecoder::new(reader), &mut writer),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            read_tar(zstd::Decoder::with_buffer(reader).map_err(unreadable)?, &mut writer)
        }
        _ => Err(Error::UnknownFormat),
    }?;
    writer.finish()
}

fn is_tar(start: &[u8]) -> bool {
    if start.len() != 512 {
        return false;
    }
    let header = tar::Header::from_byte_slice(start);
    let mut summed = header.clone();
    summed.set_cksum();
    start.iter().all(|byte| *byte == 0) || header.cksum().ok() == summed.cksum().ok()
}

/// Only the system's errors have a number. The others come from a decoder, and mean that the archive is broken.
fn unreadable(cause: io::Error) -> Error {
    match cause.raw_os_error() {
        Some(code) if code != libc::EINVAL => Error::Disk { action: "read the archive".into(), cause },
        _ => broken(cause),
    }
}

fn broken(cause: impl Display) -> Error {
    Error::Broken(cause.to_string().escape_debug().take(300).collect())
}

/// Limits the bytes read, and treats an early end as an error, which the tar reader would not do between two
/// entries.
struct BoundedReader<'a, R> {
    inner: R,
    allowed: &'a Cell<u64>,
}

impl<R: Read> Read for BoundedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.inner.read(buffer)?;
        if read == 0 && !buffer.is_empty() {
            return Err(io::Error::other("it is cut short"));
        }
        let left = self.allowed.get().checked_sub(read as u64);
        self.allowed.set(left.ok_or_else(|| io::Error::other("a header is too long"))?);
        Ok(read)
    }
}

fn read_tar(inner: impl Read, writer: &mut Writer) -> Result<(), Error> {
    let allowed = Cell::new(HEADER_BYTES);
    let mut tar = tar::Archive::new(BoundedReader { inner, allowed: &allowed });
    for (number, entry) in tar.entries().map_err(unreadable)?.enumerate() {
        let mut entry = entry.map_err(unreadable)?;
        let name = entry.path().map_err(broken)?.into_owned();
        let target = entry.link_name().map_err(broken)?.unwrap_or_default().into_owned();
        let kind = entry.header().entry_type();
        let mut modified = Duration::from_secs(entry.header().mtime().unwrap_or(0));
        for extension in entry.pax_extensions().map_err(unreadable)?.into_iter().flatten().flatten() {
            let value = extension.value().unwrap_or_default();
            match extension.key_bytes() {
                b"mtime" => modified = times::of_pax(value).unwrap_or(modified),
                // Only the first header's comments are kept, which bounds their size.
                b"comment" if number == 0 => writer.omissions.extend(Omission::from_comment(value)),
                key if key.starts_with(b"GNU.sparse.") => {
                    let why = "is a sparse file in the pax format, which is not supported";
                    return Err(Error::refused(&name, why));
                }
                _ => {}
            }
        }
        match kind {
            EntryType::XGlobalHeader => continue,
            EntryType::Directory => writer.folder(&name, modified),
            EntryType::Regular if name.as_os_str().as_bytes().ends_with(b"/") => {
                writer.folder(&name, modified)
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let size = entry.size();
                let mode = entry.header().mode().map_err(broken)?;
                allowed.set(size);
                writer.file(&name, size, mode, modified, &mut entry)
            }
            EntryType::Symlink => writer.layout.add_link(&name, &target),
            EntryType::Link => writer.hard_link(&name, &target),
            _ => Err(Error::refused(&name, "is not a file, a folder or a link")),
        }?;
        allowed.set(HEADER_BYTES);
    }
    // A compressed stream has its checksum at the very end.
    io::copy(&mut tar.into_inner().inner.take(HEADER_BYTES), &mut io::sink()).map(drop).map_err(unreadable)
}

fn read_zip(reader: impl Read + Seek, writer: &mut Writer) -> Result<(), Error> {
    let failed = |error| match error {
        zip::result::ZipError::Io(cause) => unreadable(cause),
        other => broken(other),
    };
    let mut zip = zip::ZipArchive::new(reader).map_err(failed)?;
    for at in 0..zip.len() {
        let mut entry = zip.by_index(at).map_err(failed)?;
        // Many tools write UTF-8 names without setting the flag for it, and Linux treats names as bytes anyway.
        let name = Path::new(OsStr::from_bytes(entry.name_raw())).to_owned();
        let modified = times::of_zip(entry.extra_data_fields(), entry.last_modified());
        if entry.is_dir() {
            writer.folder(&name, modified)?;
        } else if entry.is_symlink() {
            let mut target = Vec::new();
            entry.take(LINK_TARGET_BYTES).read_to_end(&mut target).map_err(unreadable)?;
            writer.layout.add_link(&name, OsStr::from_bytes(&target).as_ref())?;
        } else {
            writer.file(&name, entry.size(), entry.unix_mode().unwrap_or(0), modified, &mut entry)?;
        }
    }
    Ok(())
}

struct Writer<'a> {
    /// `None` when only checking.
    into: Option<&'a Path>,
    layout: Layout,
    buffer: Vec<u8>,
    /// The time of every entry that has none. If each had the time of its own unpacking, `make` would find work.
    began: SystemTime,
    /// Making an entry changes its folder's time, so these times are set last.
    folders: Vec<(PathBuf, SystemTime)>,
    folder_bytes: usize,
    omissions: Vec<Omission>,
}

impl<'a> Writer<'a> {
    fn new(into: Option<&'a Path>, layout: Layout) -> Self {
        Self {
            into,
            layout,
            buffer: vec![0; 128 << 10],
            began: SystemTime::now(),
            folders: Vec::new(),
            folder_bytes: 0,
            omissions: Vec::new(),
        }
    }

    fn time(&self, modified: Duration) -> SystemTime {
        SystemTime::UNIX_EPOCH.checked_add(modified).filter(|_| !modified.is_zero()).unwrap_or(self.began)
    }

    /// Calls `make` to create something at `name`, replacing any file that is there.
    fn make<T>(&self, name: &Path, make: impl Fn(&Path) -> io::Result<T>) -> Result<Option<T>, Error> {
        let Some(path) = self.into.map(|into| into.join(name)) else { return Ok(None) };
        let made = make(&path).or_else(|error| {
            match (error.kind(), path.parent()) {
                (io::ErrorKind::NotFound, Some(folder)) => fs::create_dir_all(folder),
                (io::ErrorKind::AlreadyExists, _) => fs::remove_file(&path),
                _ => Err(error),
            }?;
            make(&path)
        });
        made.map(Some).map_err(Error::disk("write", &path))
    }

    fn folder(&mut self, entry: &Path, modified: Duration) -> Result<(), Error> {
        let name = self.layout.add(entry, Kind::Folder, 0)?;
        self.folder_bytes += name.as_os_str().len();
        if self.make(&name, |path| fs::create_dir_all(path))?.is_some() && self.folder_bytes <= FOLDER_BYTES {
            self.folders.push((name, self.time(modified)));
        }
        Ok(())
    }

    fn hard_link(&mut self, entry: &Path, target: &Path) -> Result<(), Error> {
        let original = self.layout.original(entry, target)?;
        let name = self.layout.add(entry, Kind::File, 0)?;
        let Some(into) = self.into.filter(|_| name != original) else { return Ok(()) };
        match self.make(&name, |path| fs::hard_link(into.join(&original), path)) {
            Err(Error::Disk { cause, .. }) if cause.kind() == io::ErrorKind::TooManyLinks => {
                Err(Error::refused(entry, "is one of too many hard links to one file"))
            }
            made => made.map(drop),
        }
    }

    fn file(
        &mut self,
        entry: &Path,
        size: u64,
        mode: u32,
        modified: Duration,
        bytes: impl Read,
    ) -> Result<(), Error> {
        let name = self.layout.add(entry, Kind::File, size)?;

        let mode = if mode & 0o111 == 0 { 0o644 } else { 0o755 };
        let mut file =
            self.make(&name, |path| File::options().write(true).create_new(true).mode(mode).open(path))?;
        // One extra byte is allowed, to detect an entry that is longer than it claims.
        let mut bytes = bytes.take(size + 1);
        loop {
            let read = bytes.read(&mut self.buffer).map_err(|cause| match unreadable(cause) {
                Error::Broken(cause) => Error::Broken(format!("{entry:?}: {cause}")),
                other => other,
            })?;
            match &mut file {
                _ if read == 0 => break,
                Some(file) => file.write_all(&self.buffer[..read]).map_err(Error::disk("write", &name))?,
                None => {}
            }
        }
        if bytes.limit() != 1 {
            return Err(Error::Broken(format!("{entry:?} does not have the size that it claims")));
        }
        // `make` and Python's compiled files rely on the times.
        if let Some(file) = file {
            let _ = file.set_modified(self.time(modified));
        }
        Ok(())
    }

    fn finish(mut self) -> Result<(), Error> {
        for (name, target) in std::mem::take(&mut self.layout).finish()? {
            self.make(&name, |path| symlink(&target, path))?;
        }
        let Some(into) = self.into else { return Ok(()) };
        for (name, time) in &self.folders {
            let _ = File::open(into.join(name)).and_then(|folder| folder.set_modified(*time));
        }
        Ok(())
    }
}
