//! A server's disk: a small ext4 file system on a loop device, or without root a plain folder.
//!
//! The image has what the server has flushed, and little else. It is stored on a second file system, the
//! *medium*. Freezing the medium stalls the device without flushing the file system in the image.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rustix::fs::{FallocateFlags, fallocate};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use super::tool::tool;

/// A shared lock on this file is held while a disk is stalled. A process that waits for such a disk cannot be
/// killed.
pub const STALL_LOCK: &str = "/run/stall.lock";
/// This script freezes a file system, and thaws it when its standard input ends, as happens when the driver
/// dies.
const STALL: &str = r#"fsfreeze --freeze "$0" || exit; echo; timeout 60 cat; fsfreeze --unfreeze "$0""#;
const DISK_MIB: u32 = 256;
/// With these options, neither a timer nor a rename flushes data that the server has not flushed itself.
const MOUNT_OPTIONS: &str = "loop,noatime,commit=3600,noauto_da_alloc";

pub struct Disk {
    home: PathBuf,
    isolated: bool,
}

/// A disk that takes no writes, until this is dropped.
pub struct Stalled(Child);

impl Disk {
    pub async fn new(home: PathBuf, isolated: bool) -> Result<Self> {
        fs::create_dir_all(home.join("disk"))?;
        fs::create_dir_all(home.join("medium"))?;
        let mut disk = Self { home, isolated: false };
        disk.isolated = isolated && disk.make().await.is_ok();
        Ok(disk)
    }

    async fn make(&self) -> Result<()> {
        let home = self.home.display();
        tool(&format!("mkfs.ext4 -q -m 0 -O ^has_journal {home}/medium.img {}M", DISK_MIB + 64)).await?;
        tool(&format!("mount -o loop {home}/medium.img {home}/medium")).await?;
        let eager = "lazy_itable_init=0,lazy_journal_init=0";
        tool(&format!(
            "mkfs.ext4 -q -m 0 -b 4096 -N 4096 -J size=4 -E {eager} {home}/medium/image {DISK_MIB}M"
        ))
        .await?;
        self.mount().await
    }

    async fn mount(&self) -> Result<()> {
        tool(&format!("mount -o {MOUNT_OPTIONS} {0}/medium/image {0}/disk", self.home.display())).await
    }

    pub fn is_isolated(&self) -> bool {
        self.isolated
    }

    /// The server's directory.
    pub fn dir(&self) -> PathBuf {
        self.home.join("disk/data")
    }

    pub fn wipe(&self) -> Result<()> {
        if self.dir().exists() {
            fs::remove_dir_all(self.dir()).context("cannot wipe a disk")
        } else {
            Ok(())
        }
    }

    /// Takes all the space that is free now.
    pub fn fill(&self) -> Result<()> {
        ensure!(self.isolated, "only a disk of the run's own is filled");
        let filler = File::options().create(true).append(true).open(self.home.join("disk/filler"))?;
        // The call fails when the disk is full, and the file keeps the space that it got.
        let _ = fallocate(filler, FallocateFlags::empty(), 0, u64::from(DISK_MIB) << 20);
        Ok(())
    }

    pub fn free(&self) -> Result<()> {
        Ok(fs::remove_file(self.home.join("disk/filler"))?)
    }

    /// Damages the log or the snapshot of a server that is not running, and returns a description.
    pub fn damage(&self, rng: &mut StdRng) -> Result<String> {
        let snapshot = rng.random_bool(0.5) && self.dir().join("snapshot").exists();
        let name = if snapshot { "snapshot" } else { "log/db" };
        let path = self.dir().join(name);
        let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        // Most of the log's file is padding.
        let written: Vec<_> =
            (0..bytes.len()).step_by(61).filter(|at| !matches!(bytes[*at], 0..=2)).collect();
        let at = *written.choose(rng).unwrap_or(&0);
        let file = File::options().write(true).open(&path)?;
        let how = match rng.random_range(0..3) {
            0 => file.set_len(at as u64).map(|()| "cut"),
            1 => file.write_all_at(&[0; 4096], at as u64).map(|()| "zeroed"),
            _ => file
                .write_all_at(&[bytes.get(at).map_or(1, |byte| byte ^ 4)], at as u64)
                .map(|()| "a bit flipped"),
        };
        file.sync_all()?;
        Ok(format!("{name} {} at {at} of {}", how?, bytes.len()))
    }

    pub async fn stall(&self) -> Result<Stalled> {
        let mut command = Command::new("flock");
        command.args(["--shared", STALL_LOCK, "sh", "-c", STALL]).arg(self.home.join("medium"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        child.stdout.as_mut().context("no pipe")?.read_u8().await.context("cannot stall a disk")?;
        Ok(Stalled(child))
    }

    /// Copies what has reached the stalled device, and ends the stall.
    pub async fn capture(&self, Stalled(mut stall): Stalled) -> Result<()> {
        copy(&self.home.join("medium/image"), &self.home.join("captured")).await?;
        ensure!(stall.wait().await?.success(), "cannot thaw a disk");
        Ok(())
    }

    /// Replaces the disk's contents with what was captured. The server must have exited.
    pub async fn revert(&self) -> Result<()> {
        let image = self.home.join("medium/image");
        let captured = self.home.join("captured");
        tool(&format!("umount {}/disk", self.home.display())).await?;
        // This makes a new file, since `mount` would otherwise reuse the old file's loop device and its
        // cache.
        fs::remove_file(&image)?;
        copy(&captured, &image).await?;
        fs::remove_file(captured)?;
        self.mount().await
    }
}

async fn copy(from: &Path, to: &Path) -> Result<()> {
    tool(&format!("cp --sparse=always {} {}", from.display(), to.display())).await
}
