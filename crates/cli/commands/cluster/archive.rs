//! A backup's file. It is a plain tar archive, so that an operator can look into it:
//!
//! ```text
//! manifest.toml   the format's version, the cluster, the time, and the state's checksum
//! state           a snapshot, in its own versioned envelope
//! blobs/SHA256    one for each blob
//! end             empty; if it is absent, the file was truncated
//! ```
//!
//! If the cluster deleted a blob before it was saved, a newer manifest and state follow, with the blobs that they
//! add. As always in a tar archive, the last entry of a name counts.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;

use allot_api::{Backup, Download};
use allot_model::Digest;
use anyhow::{Context, Result, bail, ensure};
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};
use tar::{Builder, Entries, Header};

const FORMAT: u32 = 1;
const MANIFEST: &str = "manifest.toml";
const STATE: &str = "state";
const BLOBS: &str = "blobs/";
const END: &str = "end";
const MANIFEST_BYTES: u64 = 64 << 10;

#[derive(Deserialize)]
struct Envelope {
    format: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub cluster: String,
    pub taken_at: String,
    pub jobs: u64,
    state_sha256: String,
}

pub struct Writer<'a> {
    builder: Builder<&'a File>,
    header: Header,
}

impl<'a> Writer<'a> {
    pub fn new(file: &'a File) -> Self {
        let mut header = Header::new_gnu();
        header.set_mode(0o600);
        Self { builder: Builder::new(file), header }
    }

    pub fn add_state(&mut self, backup: &Backup) -> Result<()> {
        let manifest = Manifest {
            format: FORMAT,
            cluster: backup.cluster.clone(),
            taken_at: backup.taken_at.to_string(),
            jobs: backup.jobs,
            state_sha256: Digest::of(&backup.state).to_string(),
        };
        self.header.set_mtime(backup.taken_at.0 / 1000);
        self.add(MANIFEST, toml::to_string(&manifest)?.as_bytes())?;
        Ok(self.add(STATE, &backup.state)?)
    }

    /// Returns the outcome of the download. One that fails leaves nothing in the file.
    pub async fn add_blob(
        &mut self,
        digest: Digest,
        mut download: Download,
        on_progress: impl Fn(u64),
    ) -> io::Result<allot_api::Result<()>> {
        let mut file = *self.builder.get_ref();
        let start = file.stream_position()?;
        let mut entry = self.builder.append_writer(&mut self.header, format!("{BLOBS}{digest}"))?;
        let outcome = loop {
            match download.pieces.try_next().await {
                Ok(Some(piece)) => entry.write_all(&piece).map(|()| on_progress(piece.len() as u64))?,
                end => break end.map(drop),
            }
        };
        entry.finish()?;
        if outcome.is_err() {
            file.set_len(start)?;
            file.seek(SeekFrom::Start(start))?;
        }
        Ok(outcome)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.add(END, &[])?;
        self.builder.into_inner()?.sync_all()
    }

    fn add(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.header.set_size(bytes.len() as u64);
        self.builder.append_data(&mut self.header, name, bytes)
    }
}

/// A complete backup whose state matches its checksum. Its blobs have not been verified yet.
pub struct Contents {
    pub file: Arc<File>,
    pub manifest: Manifest,
    pub state: Vec<u8>,
    pub blobs: Vec<BlobEntry>,
}

pub struct BlobEntry {
    pub digest: Digest,
    pub offset: u64,
    pub size: u64,
}

impl Contents {
    pub fn read(path: &Path) -> Result<Self> {
        let file = Arc::new(File::open(path)?);
        let mut archive = tar::Archive::new(&*file);
        let mut entries = archive.entries_with_seek()?;
        let first =
            entries.next().and_then(Result::ok).filter(|entry| *entry.path_bytes() == *MANIFEST.as_bytes());
        let first = first.context("it is not a backup; if it is compressed, undo that first")?;
        let (mut manifest, mut state) = read_state(first, &mut entries)?;
        let mut blobs = Vec::new();
        while let Some(entry) = entries.next() {
            let entry = entry.context("it is damaged or cut short")?;
            let name = entry.path()?.display().to_string();
            match name.strip_prefix(BLOBS) {
                Some(digest) => blobs.push(BlobEntry {
                    digest: digest.parse()?,
                    offset: entry.raw_file_position(),
                    size: entry.size(),
                }),
                None if name == MANIFEST => (manifest, state) = read_state(entry, &mut entries)?,
                None if name == END => return Ok(Self { file: file.clone(), manifest, state, blobs }),
                None => bail!("it holds {name:?}, which no backup does"),
            }
        }
        bail!("it is cut short")
    }

    /// Verifies the checksum of every blob.
    pub fn check_blobs(&self) -> Result<()> {
        for &BlobEntry { digest, offset, size } in &self.blobs {
            let mut file = &*self.file;
            file.seek(SeekFrom::Start(offset))?;
            let found = allot_cache::checksum(file.take(size), |_| {})?;
            ensure!(found == (digest, size), "blob {digest} does not match its checksum");
        }
        Ok(())
    }
}

/// Reads a manifest, and the state that follows it.
fn read_state(entry: impl Read, rest: &mut Entries<'_, &File>) -> Result<(Manifest, Vec<u8>)> {
    let mut manifest = Vec::new();
    entry.take(MANIFEST_BYTES).read_to_end(&mut manifest)?;
    let Envelope { format } = toml::from_slice(&manifest).context("its manifest is damaged")?;
    ensure!(format == FORMAT, "it has format version {format}, and this release reads only version {FORMAT}");
    let manifest: Manifest = toml::from_slice(&manifest).context("its manifest is damaged")?;
    let mut state = Vec::new();
    let entry = rest.next().and_then(Result::ok).filter(|entry| *entry.path_bytes() == *STATE.as_bytes());
    let is_read = entry.is_some_and(|mut entry| entry.read_to_end(&mut state).is_ok());
    ensure!(
        is_read && Digest::of(&state).to_string() == manifest.state_sha256,
        "its state is damaged or cut short"
    );
    Ok((manifest, state))
}
