//! A backup's file. It is a plain tar archive, so that an operator can look into it:
//!
//! ```text
//! manifest.toml   the format's version, the cluster, the time, and the state's checksum
//! state           a snapshot, in its own versioned envelope
//! blobs/SHA256    one for each blob
//! end             empty; if it is absent, the file was truncated
//! ```

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;

use allot_api::{Backup, Download};
use allot_model::Digest;
use anyhow::{Context, Result, bail, ensure};
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};
use tar::{Builder, Header};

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
    pub fn begin(file: &'a File, backup: &Backup) -> Result<Self> {
        let manifest = Manifest {
            format: FORMAT,
            cluster: backup.cluster.clone(),
            taken_at: backup.taken_at.to_string(),
            jobs: backup.jobs,
            state_sha256: Digest::of(&backup.state).to_string(),
        };
        let mut header = Header::new_gnu();
        header.set_mode(0o600);
        header.set_mtime(backup.taken_at.0 / 1000);
        let mut writer = Self { builder: Builder::new(file), header };
        writer.add(MANIFEST, toml::to_string(&manifest)?.as_bytes())?;
        writer.add(STATE, &backup.state)?;
        Ok(writer)
    }

    pub async fn add_blob(
        &mut self,
        digest: Digest,
        mut download: Download,
        on_progress: impl Fn(u64),
    ) -> Result<()> {
        let mut entry = self.builder.append_writer(&mut self.header, format!("{BLOBS}{digest}"))?;
        while let Some(piece) = download.pieces.try_next().await? {
            entry.write_all(&piece)?;
            on_progress(piece.len() as u64);
        }
        Ok(entry.finish()?)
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
        let mut next = |name: &str, limit: u64| {
            let entry = entries.next()?.ok().filter(|entry| *entry.path_bytes() == *name.as_bytes())?;
            let mut bytes = Vec::new();
            entry.take(limit).read_to_end(&mut bytes).ok().map(|_| bytes)
        };
        let manifest = next(MANIFEST, MANIFEST_BYTES)
            .context("it is not a backup; if it is compressed, undo that first")?;
        let Envelope { format } = toml::from_slice(&manifest).context("its manifest is damaged")?;
        ensure!(
            format == FORMAT,
            "it has format version {format}, and this release reads only version {FORMAT}"
        );
        let manifest: Manifest = toml::from_slice(&manifest).context("its manifest is damaged")?;
        let state =
            next(STATE, u64::MAX).filter(|state| Digest::of(state).to_string() == manifest.state_sha256);
        let state = state.context("its state is damaged or cut short")?;

        let mut blobs = Vec::new();
        for entry in entries {
            let entry = entry.context("it is damaged or cut short")?;
            let name = entry.path()?.display().to_string();
            match name.strip_prefix(BLOBS) {
                Some(digest) => blobs.push(BlobEntry {
                    digest: digest.parse()?,
                    offset: entry.raw_file_position(),
                    size: entry.size(),
                }),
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
            io::Seek::seek(&mut file, io::SeekFrom::Start(offset))?;
            let found = allot_cache::checksum(file.take(size), |_| {})?;
            ensure!(found == (digest, size), "blob {digest} does not match its checksum");
        }
        Ok(())
    }
}
