//! Backup, and the two kinds of disaster recovery: restoring a backup, and recovering from one server's disk.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use allot_api::{Client, Code, Error, Purpose};
use allot_model::{Digest, SecretView};
use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tempfile::NamedTempFile;

use super::archive::{BlobEntry, Contents, Manifest, Writer};
use crate::commands::secret;
use crate::connection::connect;
use crate::files;
use crate::show::{self, Format, bytes_bar, note, plural, printable, size};
use crate::signals::StopSignals;

const BLOBS_AT_ONCE: usize = 8;
const MOST_ROUNDS: usize = 10;

/// Back up a running cluster's state, and the blobs that it needs
///
/// The file contains every change that was acknowledged before the command began, including jobs' commands
/// and environments, their logs and outputs, the history and the audit log. It gets its final name only after it
/// has been completed and verified. If the cluster has lost a blob, the blob is named, everything else is saved,
/// and the exit code is 1. Secrets are in it encrypted, without their key: keep a copy of a server's secrets_key.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  allot cluster backup /backups/allot-$(date +%F).tar")]
pub struct Backup {
    file: PathBuf,
}

/// Restore a backup to new servers, just after `allot cluster init`
///
/// Stop the old servers first. The backup's tokens work again, as well as those of the new cluster. Agents
/// continue with the tasks that they are still running.
#[derive(clap::Args)]
#[command(after_help = "Example:
  export ALLOT_SERVERS=s1:7340,s2:7340,s3:7340
  export ALLOT_TOKEN=$(allot cluster init)
  allot cluster restore allot.tar")]
pub struct Restore {
    file: PathBuf,
    #[command(flatten)]
    gap: IdGap,
}

/// Recover a one-server cluster from a stopped server, when a majority is permanently lost
///
/// Stop every server. Run this command on the surviving server's machine, as the user that runs that server.
/// Changes that only the lost servers had are gone. Make sure that none of those servers comes back with its
/// old directory. Then start the survivor, and add empty servers with `allot cluster add`.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  allot cluster recover --dir /var/lib/allot/server")]
pub struct Recover {
    /// The surviving server's directory
    #[arg(long)]
    dir: PathBuf,
    #[command(flatten)]
    gap: IdGap,
}

#[derive(clap::Args)]
struct IdGap {
    /// The minimum number of job ids to skip, so that ids which were assigned in the lost changes are not
    /// reused
    #[arg(long, value_name = "N", default_value_t = 1_000_000)]
    skip_ids: u32,
}

impl Backup {
    pub async fn run(self, format: Format) -> Result<ExitCode> {
        let client = connect()?;
        let path = files::absolute(&self.file)?;
        ensure!(!path.is_dir(), "{} is a folder; name a file", path.display());
        let cannot_write = || format!("cannot write {}", path.display());
        let folder = path.parent().unwrap_or(Path::new("/"));
        // Signals are caught so that a half-written file is removed.
        let mut signals = StopSignals::catch_with_hangup()?;
        let staged = NamedTempFile::with_prefix_in(".allot-backup-", folder).with_context(cannot_write)?;
        let lost = tokio::select! {
            lost = save(&client, staged.as_file()) => lost?,
            code = signals.next() => return Ok(code),
        };
        let contents =
            Contents::read(staged.path()).and_then(|contents| contents.check_blobs().map(|()| contents));
        let Contents { file, manifest, blobs, .. } = contents.context("the backup does not read back")?;
        staged.persist(&path).map_err(|failure| failure.error).with_context(cannot_write)?;
        File::open(folder).and_then(|folder| folder.sync_all()).with_context(cannot_write)?;

        let bytes = file.metadata()?.len();
        let summary = json!({
            "file": path.to_string_lossy(), "cluster": manifest.cluster, "taken_at": manifest.taken_at,
            "jobs": manifest.jobs, "blobs": blobs.len(), "size": bytes, "lost_blobs": lost,
        });
        let saved = describe(&manifest, &blobs);
        format.report(summary, format!("Saved {saved} in {} ({}).", path.display(), size(bytes)))?;
        if !format.json && secret::of_all_users(&client).await.is_ok_and(|secrets| !secrets.is_empty()) {
            note!(
                "The secrets' key is not in the backup. Keep a copy of a server's secrets_key file, apart from it."
            );
        }
        show::warn(lost.iter().map(|digest| format!("the cluster no longer has blob {digest}")));
        Ok(if lost.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// Writes the backup, and returns the digests of the blobs that the cluster has lost.
///
/// The cluster may delete a blob before it has been saved. A newer state does not need that blob, so one is saved too,
/// with the few blobs that it adds. A blob is lost only if the newer state still needs it.
async fn save(client: &Client, file: &File) -> Result<BTreeSet<Digest>> {
    let cannot_write = "cannot save the backup";
    let mut writer = Writer::new(file);
    let mut saved = BTreeSet::new();
    let mut absent = BTreeSet::new();
    for _ in 0..MOST_ROUNDS {
        let backup = client.backup().await?;
        writer.add_state(&backup).context(cannot_write)?;
        let wanted =
            Vec::from_iter(backup.blobs.iter().copied().filter(|(digest, _)| !saved.contains(digest)));
        drop(backup);
        let bar = bytes_bar("saving blobs".into(), Some(wanted.iter().map(|(_, size)| size).sum()));
        // Each download begins in a task of its own, or it would time out while an earlier blob is being saved.
        let begin = |(digest, _): (Digest, u64)| {
            let client = client.clone();
            tokio::spawn(async move { (digest, client.download(digest, None).await) })
        };
        let mut downloads = stream::iter(wanted).map(begin).buffered(BLOBS_AT_ONCE);
        let absent_before = std::mem::take(&mut absent);
        while let Some((digest, download)) = downloads.try_next().await? {
            let outcome = match download {
                Ok(download) => {
                    writer.add_blob(digest, download, |bytes| bar.inc(bytes)).await.context(cannot_write)?
                }
                Err(error) => Err(error),
            };
            match outcome {
                Ok(()) => saved.insert(digest),
                Err(Error::Refused { code: Code::NotFound | Code::FailedPrecondition, .. }) => {
                    absent.insert(digest)
                }
                Err(error) => return Err(error.into()),
            };
        }
        if absent.is_subset(&absent_before) {
            break;
        }
    }
    writer.finish().context(cannot_write)?;
    Ok(absent)
}

impl Restore {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = connect()?;
        let cannot_restore = || format!("cannot restore {}", self.file.display());
        let Contents { file, manifest, state, blobs } =
            Contents::read(&self.file).with_context(cannot_restore)?;
        client.begin_restore().await?;
        check_space(&client, &blobs).await.with_context(cannot_restore)?;

        // An earlier try may already have uploaded some blobs.
        let digests = Vec::from_iter(blobs.iter().map(|blob| blob.digest));
        let missing = BTreeSet::from_iter(client.missing_blobs(&digests).await?);
        let wanted = || blobs.iter().filter(|blob| missing.contains(&blob.digest));
        let bar = bytes_bar("restoring blobs".into(), Some(wanted().map(|blob| blob.size).sum()));
        let upload = async |&BlobEntry { digest, offset, size }| {
            let purpose = Purpose::Input { label: "restored".into() };
            let mut counted = 0;
            let count = |sent: u64| bar.inc(sent.saturating_sub(std::mem::replace(&mut counted, sent)));
            let sent = client.upload_part((file.clone(), offset), (digest, size), purpose, count).await;
            sent.with_context(|| format!("cannot restore blob {digest}"))
        };
        stream::iter(wanted().map(Ok)).try_for_each_concurrent(BLOBS_AT_ONCE, upload).await?;
        drop(bar);

        // Nothing refers to the blobs yet, so the cluster may have evicted the first ones to make room for the last.
        let evicted = client.missing_blobs(&digests).await?.len() as u64;
        ensure!(
            evicted == 0,
            "{}: the new servers did not keep {}; give them more space, or a longer keep_blobs_for, and restore again",
            cannot_restore(),
            plural(evicted, "blob")
        );
        client.restore(&manifest.cluster, state.into(), self.gap.skip_ids).await?;
        let unavailable = unavailable_secrets(&client).await;
        let summary = json!({
            "cluster": manifest.cluster, "taken_at": manifest.taken_at, "jobs": manifest.jobs, "blobs": blobs.len(),
            "unavailable_secrets": unavailable,
        });
        let restored = describe(&manifest, &blobs);
        format.report(summary, format!("Restored {restored}, as they were at {}.", manifest.taken_at))?;
        let unavailable = unavailable.unwrap_or_default();
        show::warn(unavailable.iter().map(|it| format!("secret {} of {} is unavailable", it.name, it.user)));
        if !unavailable.is_empty() {
            note!(
                "These servers lack the key. Put the old secrets_key file on one of them, or set the secrets again."
            );
        }
        Ok(())
    }
}

/// The restore has succeeded by now, so a failure to list them is only a warning.
async fn unavailable_secrets(client: &Client) -> Option<Vec<SecretView>> {
    let warn = |error: &anyhow::Error| {
        show::warn([format!(
            "cannot tell which secrets are unavailable; see `allot secret ls --all`: {error}"
        )]);
    };
    let secrets = secret::of_all_users(client).await.inspect_err(warn).ok()?;
    Some(secrets.into_iter().filter(|secret| !secret.available).collect())
}

async fn check_space(client: &Client, blobs: &[BlobEntry]) -> Result<()> {
    let capacity = match client.storage().await {
        // A server of release 0.1 cannot say.
        Err(Error::Refused { .. }) => return Ok(()),
        storage => storage?.capacity,
    };
    let needed: u64 = blobs.iter().map(|blob| blob.size).sum();
    ensure!(
        needed <= capacity,
        "its blobs take {}, and the new cluster can hold {}; see its cache_limit and its disks",
        size(needed),
        size(capacity)
    );
    Ok(())
}

impl Recover {
    pub fn run(self, format: Format) -> Result<()> {
        let recovery = allot_server::recover(&self.dir, self.gap.skip_ids)?;
        let name = recovery.survivor.name;
        let dropped = Vec::from_iter(recovery.others.into_iter().map(|it| it.name));
        let index = recovery.last_index;
        let message = format!("{name} is now the only member, with its log up to entry {index}. Start it.");
        format.report(json!({ "name": name, "dropped": dropped, "last_index": index }), message)?;
        if !format.json && !dropped.is_empty() {
            let dropped = printable(&dropped.join(", "));
            note!("Empty the directories of {dropped} before they run again, and add them.");
        }
        Ok(())
    }
}

fn describe(manifest: &Manifest, blobs: &[BlobEntry]) -> String {
    format!("{} and {}", plural(manifest.jobs, "job"), plural(blobs.len() as u64, "blob"))
}
