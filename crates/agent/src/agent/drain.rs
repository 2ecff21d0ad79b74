//! Saves the output of a drained node's tasks in the cache, as one blob for each job.

use std::collections::BTreeMap;
use std::io::{self, Seek};
use std::time::Duration;

use allot_api::{Client, Code, Error, Purpose, proto};
use allot_model::{AttemptId, JobId, NodeId, limits, plural};
use futures_util::{StreamExt, stream};
use tokio::task::JoinSet;

use crate::cache::blocking;
use crate::directory::Directory;
use crate::output::{archive, kept_lengths, longest_within};

/// Past these, the longest streams lose their beginnings.
const BYTES_OF_A_NODE: u64 = 1 << 30;
const BYTES_OF_A_JOB: u64 = 256 << 20;
/// Of one job. It bounds the index that each read must go through.
const ATTEMPTS_OF_A_JOB: usize = 100_000;
const UPLOADS_AT_ONCE: usize = 8;
/// For servers that take no upload.
const PATIENCE: Duration = Duration::from_secs(300);

pub struct LogSaver {
    directory: Directory,
    client: Client,
    /// The drain that the last view named.
    drain: Option<u64>,
    /// One at most. It gives what could not be saved.
    work: JoinSet<Option<String>>,
    saved: Option<proto::LogsSaved>,
}

impl LogSaver {
    pub fn new(directory: Directory, client: Client) -> Self {
        Self {
            directory,
            client: client.retrying_for(PATIENCE),
            drain: None,
            work: JoinSet::new(),
            saved: None,
        }
    }

    /// Starts or gives up the work, as a view asks.
    pub fn follow(&mut self, drain: Option<u64>, node: NodeId) {
        if drain != self.drain {
            self.drain = drain;
            self.work = JoinSet::new();
            self.saved = None;
            if drain.is_some() {
                self.work.spawn(save(self.directory.clone(), self.client.clone(), node));
            }
        }
    }

    /// Resolves once for each drain. Safe to cancel.
    pub async fn finished(&mut self) {
        let Some(outcome) = self.work.join_next().await else { return std::future::pending().await };
        let unsaved =
            outcome.unwrap_or_else(|error| Some(format!("its tasks' output is not saved: {error}")));
        match &unsaved {
            Some(unsaved) => tracing::warn!("this node is drained, but {unsaved}"),
            None => tracing::info!("this node is drained, and its tasks' output is saved"),
        }
        self.saved = self.drain.map(|drain| proto::LogsSaved { drain, unsaved: unsaved.map(one_line) });
    }

    pub fn saved(&self) -> Option<proto::LogsSaved> {
        self.saved.clone()
    }
}

/// One job's attempts here, and how much of the end of each stream is saved.
struct Parcel {
    job: JobId,
    attempts: Vec<AttemptId>,
    longest: u64,
    is_cut: bool,
}

/// Returns what could not be saved.
async fn save(directory: Directory, client: Client, node: NodeId) -> Option<String> {
    let place = directory.clone();
    let parcels = match blocking(move || plan(&place)).await {
        Ok(parcels) => parcels,
        Err(error) => return Some(format!("its tasks' output cannot be read: {error}")),
    };
    let mut unsaved = parcels.len() as u64;
    let uploads = parcels.into_iter().map(|parcel| upload(directory.clone(), client.clone(), node, parcel));
    let mut uploads = stream::iter(uploads).buffer_unordered(UPLOADS_AT_ONCE);
    let mut cut = 0_u64;
    let mut cause = None;
    while let Some(outcome) = uploads.next().await {
        match outcome {
            Ok(is_cut) => (unsaved, cut) = (unsaved - 1, cut + u64::from(is_cut)),
            // The rest would each wait as long.
            Err(error) if matches!(error.downcast_ref(), Some(Error::Unavailable { .. })) => {
                cause = Some(error);
                break;
            }
            Err(error) => cause = cause.or(Some(error)),
        }
    }
    match cause {
        Some(cause) => Some(format!("the output of {} is not saved: {cause:#}", plural(unsaved, "job"))),
        None => (cut > 0)
            .then(|| format!("only the end of the output of {} is saved, for its size", plural(cut, "job"))),
    }
}

/// Newest first, in case the cache fills up. Blocks.
fn plan(directory: &Directory) -> io::Result<Vec<Parcel>> {
    let mut jobs = BTreeMap::<JobId, BTreeMap<AttemptId, [u64; 2]>>::new();
    for id in directory.attempts()? {
        jobs.entry(id.task.job).or_default().insert(id, kept_lengths(&directory.attempt(id)));
    }
    let lengths = |attempts: &BTreeMap<_, [u64; 2]>| attempts.values().flatten().copied().collect::<Vec<_>>();
    let longest_of_all = longest_within(jobs.values().flat_map(lengths).collect(), BYTES_OF_A_NODE);
    let parcels = jobs.iter().rev().map(|(job, attempts)| {
        let longest = longest_within(lengths(attempts), BYTES_OF_A_JOB).min(longest_of_all);
        let excess = attempts.len().saturating_sub(ATTEMPTS_OF_A_JOB);
        let is_cut = excess > 0 || lengths(attempts).iter().any(|length| *length > longest);
        Parcel { job: *job, attempts: attempts.keys().copied().skip(excess).collect(), longest, is_cut }
    });
    Ok(parcels.collect())
}

/// Returns whether some of a kept job's output was left out.
async fn upload(directory: Directory, client: Client, node: NodeId, parcel: Parcel) -> anyhow::Result<bool> {
    let Parcel { job, attempts, longest, is_cut } = parcel;
    let packed = blocking(move || {
        let mut file = tempfile::tempfile_in(directory.root())?;
        archive(&directory, &attempts, longest, &file)?;
        file.rewind()?;
        io::Result::Ok((allot_cache::checksum(&file, drop)?, file))
    });
    let (blob, file) = packed.await?;
    match client.upload(file, blob, Purpose::Logs { job, node }, drop).await {
        // The servers have forgotten the job.
        Err(Error::Refused { code: Code::NotFound, .. }) => Ok(false),
        uploaded => Ok(uploaded.map(|()| is_cut)?),
    }
}

/// As a heartbeat may carry it.
fn one_line(text: String) -> String {
    let mut line = text.replace(char::is_control, " ");
    line.truncate(line.floor_char_boundary(limits::NAME_BYTES));
    line.trim().to_owned()
}
