//! `fetch`: which tasks left what, and what could not be had.

mod folder;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use allot_api::{Client, Code, Error};
use allot_model::{AttemptId, Digest, JobRef, JobView, Name, OutputView, TaskId, check_identifier};
use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tokio::select;

use self::folder::Destination;
use crate::connection::connect;
use crate::show::{self, Format, count_bar, note, plural, printable};
use crate::signals::StopSignals;

const TASKS_AT_ONCE: usize = 8;

/// Bring back what a job's tasks left with --output
///
/// Each task's outputs replace the folder DIR/INDEX, or DIR/GROUP.INDEX in a job of several groups. If any is
/// missing, it is named, the rest are fetched, and the exit code is 1.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot run --key sums --count 4 --output sum.txt -- sh -c 'echo $ALLOT_TASK_INDEX > sum.txt'
  allot fetch sums results && cat results/*/sum.txt")]
pub struct Fetch {
    /// An id or a key
    job: JobRef,
    /// Where to put them [default: job-ID]
    dir: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

/// What is known of a task that has finished or has left something.
#[derive(Default)]
struct Left {
    last_attempt: Option<u32>,
    outputs: Option<OutputView>,
}

#[derive(Serialize)]
struct Report {
    group: Name,
    index: u32,
    sha256: Option<Digest>,
    /// `None` if nothing was fetched.
    folder: Option<String>,
    missing: Vec<String>,
    error: Option<String>,
}

impl Fetch {
    pub async fn run(self) -> Result<ExitCode> {
        let client = connect()?;
        let job = client.job(&self.job).await?;
        ensure!(
            job.groups.iter().any(|group| group.has_outputs),
            "job {} has no outputs; name them with --output when you submit a job",
            job.id
        );
        let dir = self.dir.unwrap_or_else(|| format!("job-{}", job.id).into());
        let tasks = survey(&client, &job).await?;
        // Caught, so that no half-fetched file stays.
        let mut signals = StopSignals::catch_with_hangup()?;
        let reports = select! {
            reports = fetch_all(&client, &job, tasks, &dir) => reports?,
            code = signals.next() => return Ok(code),
        };

        let with_outputs = || job.groups.iter().filter(|group| group.has_outputs);
        let unfinished: u32 = with_outputs().map(|group| group.tasks.waiting + group.tasks.running).sum();
        if unfinished > 0 {
            show::warn(&[format!("job {} has {} yet to finish", job.id, plural(unfinished, "task"))]);
        }
        // Counted and not listed, since they may be millions.
        let unstarted = with_outputs()
            .map(|group| group.tasks.cancelled.min(group.tasks.total().saturating_sub(group.started)))
            .sum::<u32>();
        if unstarted > 0 {
            show::complain(&anyhow!("{} never started, and left no outputs", plural(unstarted, "task")));
        }
        if self.format.json {
            show::json(&reports)?;
        } else {
            let fetched = reports.iter().filter(|report| report.folder.is_some()).count() as u64;
            let dir = printable(&dir.to_string_lossy());
            note!("fetched the outputs of {} into {dir}", plural(fetched, "task"));
        }
        let whole = reports.iter().all(|report| report.missing.is_empty() && report.error.is_none());
        Ok(if whole && unstarted == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

async fn survey(client: &Client, job: &JobView) -> Result<BTreeMap<TaskId, Left>> {
    let groups: BTreeMap<_, _> = (0..)
        .zip(&job.groups)
        .filter(|(_, group)| group.has_outputs)
        .map(|(at, group)| (&group.name, at))
        .collect();
    let id = |group: &Name, index| Some(TaskId { job: job.id, group: *groups.get(group)?, index });
    let mut tasks = BTreeMap::new();
    // Tasks first: outputs are stored before a task ends, so none that ends meanwhile seems to have left nothing.
    let mut pages = client.tasks(job.id, None);
    while let Some(page) = pages.next().await? {
        for task in page.iter().filter(|task| task.state.is_finished() && task.attempt > 0) {
            let left = Left { last_attempt: Some(task.attempt), outputs: None };
            tasks.extend(id(&task.group, task.index).map(|id| (id, left)));
        }
    }
    let mut pages = client.outputs(job.id);
    while let Some(page) = pages.next().await? {
        for outputs in page {
            if let Some(id) = id(&outputs.group, outputs.index) {
                tasks.entry(id).or_default().outputs = Some(outputs);
            }
        }
    }
    Ok(tasks)
}

async fn fetch_all(
    client: &Client,
    job: &JobView,
    tasks: BTreeMap<TaskId, Left>,
    dir: &Path,
) -> Result<Vec<Report>> {
    // The names become folders here.
    job.groups.iter().try_for_each(|group| check_identifier("group", &group.name))?;
    let destination = Destination::create(dir)?;
    let bar = count_bar(tasks.len() as u64);
    let fetch = async |(task, left): (TaskId, Left)| {
        let group = job.groups[task.group as usize].name.clone();
        let index = task.index;
        let name = if job.groups.len() > 1 { format!("{group}.{index}") } else { index.to_string() };
        let folder = dir.join(&name);
        let fetched = fetch_one(client, &destination, task, &left, &folder).await;
        let (folder, error) = match fetched {
            Ok(()) => (Some(folder.to_string_lossy().into_owned()), left.staleness()),
            Err(error) if fails_all(&error) => return Err(error),
            Err(error) => (None, Some(format!("{error:#}"))),
        };
        let (sha256, missing) = left.outputs.map(|outputs| (outputs.sha256, outputs.missing)).unzip();
        let missing = missing.unwrap_or_default();
        let problems = missing.iter().map(|path| format!("the output {path:?} is missing"));
        for problem in problems.chain(error.clone()) {
            show::complain(&anyhow!("task {name}: {problem}"));
        }
        bar.inc(1);
        Ok(Report { group, index, sha256, folder, missing, error })
    };
    stream::iter(tasks).map(fetch).buffered(TASKS_AT_ONCE).try_collect().await
}

async fn fetch_one(
    client: &Client,
    destination: &Destination,
    task: TaskId,
    left: &Left,
    folder: &Path,
) -> Result<()> {
    let outputs = left.outputs.as_ref().context("it left no outputs")?;
    ensure!(outputs.size.is_some(), "its outputs have been removed from the cache");
    destination
        .fetch(client, outputs.sha256, AttemptId { task, number: outputs.attempt }, folder.into())
        .await
}

/// Whether every other task would meet the same, some after a long wait.
fn fails_all(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(Error::Unavailable { .. } | Error::Refused { code: Code::Unauthenticated, .. })
    )
}

impl Left {
    fn staleness(&self) -> Option<String> {
        let kept = self.outputs.as_ref()?.attempt;
        let last = self.last_attempt?;
        (kept < last).then(|| format!("these are the outputs of attempt {kept}; attempt {last} left none"))
    }
}
