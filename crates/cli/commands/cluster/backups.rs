//! Taking a backup, and the two ways back from a disaster.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use allot_api::{Client, Code, Error, Purpose};
use allot_model::Digest;
use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tempfile::NamedTempFile;

use super::archive::{BlobEntry, Contents, Writer};
use crate::connection::connect;
use crate::files;
use crate::show::{self, Format, bytes_bar, note, plural, printable, size};
use crate::signals::StopSignals;

const BLOBS_AT_ONCE: usize = 8;

/// Save the cluster's state, and the blobs that it needs, while it runs
///
/// The file holds every change acknowledged before the command began, jobs' commands and environments among them.
/// It takes its name only once it is whole and has been read back. If the cluster has lost a blob, that is named,
/// the rest is saved, and the exit code is 1.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  allot cluster backup /backups/allot-$(date +%F).tar")]
pub struct Backup {
    file: PathBuf,
}

/// Put a backup into new servers, just after `allot cluster init`
///
/// The backup's tokens work again, beside those of the new cluster. Agents carry on with the tasks that they still
/// run. Stop the old servers first.
#[derive(clap::Args)]
#[command(after_help = "Example:
  export ALLOT_SERVERS=s1:7340,s2:7340,s3:7340
  export ALLOT_TOKEN=$(allot cluster init)
  allot cluster restore allot.tar")]
pub struct Restore {
    file: PathBuf,
    #[command(flatten)]
    gap: Gap,
}

/// Make a cluster of one from a stopped server, when the majority is lost for good
///
/// Stop every server, and run it on that one's machine, as its user.
/// Changes that only the lost servers had are gone. Make sure that
/// none of them comes back with its directory, start this one, and then `allot cluster add` empty ones.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  allot cluster recover --dir /var/lib/allot/server")]
pub struct Recover {
    /// The server's directory
    #[arg(long)]
    dir: PathBuf,
    #[command(flatten)]
    gap: Gap,
}

#[derive(clap::Args)]
struct Gap {
    /// How many job ids to skip at least, so that none that was given out meanwhile is used again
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
        // Caught, so that no half-written file stays.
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
        if format.json {
            show::json(&json!({
                "file": path, "cluster": manifest.cluster, "taken_at": manifest.taken_at,
                "jobs": manifest.jobs, "blobs": blobs.len(), "size": bytes, "lost_blobs": lost,
            }))?;
        } else {
            let jobs = plural(manifest.jobs, "job");
            let blobs = plural(blobs.len() as u64, "blob");
            note!(
                "Saved {jobs} and {blobs} in {} ({}).",
                printable(&path.display().to_string()),
                size(bytes)
            );
        }
        show::warn(&Vec::from_iter(
            lost.iter().map(|digest| format!("the cluster no longer has blob {digest}")),
        ));
        Ok(if lost.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// Returns the blobs that could not be had.
async fn save(client: &Client, file: &File) -> Result<Vec<Digest>> {
    let backup = client.backup().await?;
    let cannot_write = "cannot save the backup";
    let mut writer = Writer::begin(file, &backup).context(cannot_write)?;
    let bar = bytes_bar("saving blobs".into(), Some(backup.blobs.iter().map(|(_, size)| size).sum()));
    let begin = async |(digest, _)| (digest, client.download(digest, None).await);
    let mut downloads = stream::iter(backup.blobs).map(begin).buffered(BLOBS_AT_ONCE);
    let mut lost = Vec::new();
    while let Some((digest, download)) = downloads.next().await {
        match download {
            Err(Error::Refused { code: Code::NotFound | Code::FailedPrecondition, .. }) => lost.push(digest),
            download => {
                writer.add_blob(digest, download?, |bytes| bar.inc(bytes)).await.context(cannot_write)?
            }
        }
    }
    writer.finish().context(cannot_write)?;
    Ok(lost)
}

impl Restore {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = connect()?;
        let unfit = || format!("cannot restore {}", self.file.display());
        let Contents { file, manifest, state, blobs } = Contents::read(&self.file).with_context(unfit)?;
        client.begin_restore().await?;

        // Those of an earlier try are there already.
        let missing = client.missing_blobs(&Vec::from_iter(blobs.iter().map(|blob| blob.digest))).await?;
        let missing = std::collections::BTreeSet::from_iter(missing);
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

        client.restore(&manifest.cluster, state.into(), self.gap.skip_ids).await?;
        if format.json {
            return show::json(&json!({
                "cluster": manifest.cluster, "taken_at": manifest.taken_at, "jobs": manifest.jobs, "blobs": blobs.len(),
            }));
        }
        let jobs = plural(manifest.jobs, "job");
        let blobs = plural(blobs.len() as u64, "blob");
        note!("Restored {jobs} and {blobs}, as they were at {}.", printable(&manifest.taken_at));
        Ok(())
    }
}

impl Recover {
    pub fn run(self, format: Format) -> Result<()> {
        let recovery = allot_server::recover(&self.dir, self.gap.skip_ids)?;
        let name = recovery.survivor.name;
        let dropped = Vec::from_iter(recovery.others.into_iter().map(|it| it.name));
        if format.json {
            return show::json(
                &json!({ "name": name, "dropped": dropped, "last_index": recovery.last_index }),
            );
        }
        note!(
            "{} is now the only member, with its log up to entry {}. Start it.",
            printable(&name),
            recovery.last_index
        );
        if !dropped.is_empty() {
            note!(
                "Empty the directories of {} before they run again, and add them.",
                printable(&dropped.join(", "))
            );
        }
        Ok(())
    }
}
