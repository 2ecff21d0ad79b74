//! `allot fetch`: downloads the outputs of a job's tasks, and reports those that are missing.

mod folder;
mod record;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use allot_api::{Client, Code, Error};
use allot_cache::archive::Omission;
use allot_model::{AttemptId, Digest, JobRef, JobView, Name, OutputView, TaskId, check_identifier};
use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tokio::select;

use self::folder::{Destination, Foreign, Source};
use crate::connection::connect;
use crate::show::{self, Format, count_bar, plural, task_name};
use crate::signals::StopSignals;

const TASKS_AT_ONCE: usize = 8;

/// Download the files that a job's tasks saved with --output
///
/// Each task's outputs replace the directory DIR/INDEX, or DIR/GROUP.INDEX if the job has several groups. If
/// such a directory has a file that fetch did not write, nothing is fetched. If an output is missing, it is named,
/// the others are fetched, and the exit code is 1.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot run --key sums --count 4 --output sum.txt -- sh -c 'echo $ALLOT_TASK_INDEX > sum.txt'
  allot fetch sums results && cat results/*/sum.txt")]
pub struct Fetch {
    /// A job id or key
    job: JobRef,
    /// The directory for the outputs [default: job-ID]
    dir: Option<PathBuf>,
    /// Replace the tasks' directories even if they have files that fetch did not write, which are deleted
    #[arg(long)]
    force: bool,
}

/// What is known about a task that has finished or has saved outputs.
#[derive(Default)]
struct TaskOutputs {
    last_attempt: Option<u32>,
    outputs: Option<OutputView>,
    /// In a gang that ends with its leader, the other members need not leave any outputs.
    is_optional: bool,
}

#[derive(Serialize)]
struct Report {
    group: Name,
    index: u32,
    sha256: Option<Digest>,
    /// `None` if nothing was fetched.
    folder: Option<String>,
    missing: Vec<String>,
    /// A line for each entry that the outputs matched, but that was not saved.
    left_out: Vec<String>,
    error: Option<String>,
}

impl Fetch {
    pub async fn run(self, format: Format) -> Result<ExitCode> {
        let client = connect()?;
        let job = client.job(&self.job).await?;
        ensure!(
            job.groups.iter().any(|group| group.has_outputs),
            "job {} has no outputs; name them with --output when you submit a job",
            job.id
        );
        let dir = self.dir.unwrap_or_else(|| format!("job-{}", job.id).into());
        let tasks = list_outputs(&client, &job).await?;
        // Signals are caught so that half-fetched files are removed.
        let mut signals = StopSignals::catch_with_hangup()?;
        let reports = select! {
            reports = fetch_all(&client, &job, &tasks, &dir, self.force) => reports?,
            code = signals.next() => return Ok(code),
        };

        let with_outputs = || job.groups.iter().filter(|group| group.has_outputs);
        let unfinished: u32 = with_outputs().map(|group| group.tasks.waiting + group.tasks.running).sum();
        if unfinished > 0 {
            show::warn([format!("job {} has {} yet to finish", job.id, plural(unfinished, "task"))]);
        }
        let failed: u32 = with_outputs().map(|group| group.tasks.failed + group.tasks.cancelled).sum();
        if failed > 0 {
            let tasks = plural(failed, "task");
            show::warn([format!("{tasks} of job {} did not succeed, so the outputs may be partial", job.id)]);
        }
        // Tasks that never started are counted and not listed, because there may be millions.
        let unstarted = with_outputs()
            .map(|group| group.tasks.cancelled.min(group.tasks.total().saturating_sub(group.started)))
            .sum::<u32>();
        if unstarted > 0 {
            show::print_error(&anyhow!("{} never started, and left no outputs", plural(unstarted, "task")));
        }
        let fetched = plural(reports.iter().filter(|report| report.folder.is_some()).count() as u64, "task");
        format.report(&reports, format!("fetched the outputs of {fetched} into {}", dir.display()))?;
        let is_complete = reports.iter().all(|report| report.missing.is_empty() && report.error.is_none());
        Ok(if is_complete && unstarted == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

async fn list_outputs(client: &Client, job: &JobView) -> Result<BTreeMap<TaskId, TaskOutputs>> {
    let groups = (0..).zip(&job.groups).filter(|(_, group)| group.has_outputs);
    let groups: BTreeMap<_, _> = groups.map(|(at, group)| (&group.name, at)).collect();
    let id = |group: &Name, index| Some(TaskId { job: job.id, group: *groups.get(group)?, index });
    let mut tasks = BTreeMap::new();
    // List the tasks first. Outputs are stored before a task ends, so a task that ends between the two
    // listings does not appear to have lost its outputs.
    let mut pages = client.tasks(job.id, None);
    while let Some(page) = pages.next().await? {
        for task in page.iter().filter(|task| task.state.is_finished() && task.attempt > 0) {
            let Some(id) = id(&task.group, task.index) else { continue };
            let is_optional = job.groups[id.group as usize].end_with_leader && task.rank > Some(0);
            tasks.insert(id, TaskOutputs { last_attempt: Some(task.attempt), outputs: None, is_optional });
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
    tasks.retain(|_, task| !task.is_optional || task.outputs.is_some());
    for outputs in tasks.values_mut().filter(|task| task.is_optional).flat_map(|task| &mut task.outputs) {
        outputs.missing.clear();
    }
    Ok(tasks)
}

async fn fetch_all(
    client: &Client,
    job: &JobView,
    tasks: &BTreeMap<TaskId, TaskOutputs>,
    dir: &Path,
    force: bool,
) -> Result<Vec<Report>> {
    // Group names come from the server and become directory names, so they must not contain a path.
    job.groups.iter().try_for_each(|group| check_identifier("group", &group.name))?;
    let destination = Destination::create(dir, force)?;
    let name_of = |task: &TaskId| task_name(job, &job.groups[task.group as usize].name, task.index);

    // Every folder is checked first, so that nothing is written among the user's own files.
    let check = async |(task, found): (&TaskId, &TaskOutputs)| {
        let Ok(source) = found.source(*task) else { return Ok(()) };
        match destination.check(client, source, &name_of(task)).await {
            Err(error) if error.is::<Foreign>() || fails_all(&error) => Err(error),
            _ => Ok(()),
        }
    };
    stream::iter(tasks).map(check).buffered(TASKS_AT_ONCE).try_collect::<()>().await?;

    let bar = count_bar(tasks.len() as u64);
    let fetch = async |(task, found): (&TaskId, &TaskOutputs)| {
        let name = name_of(task);
        let mut report = Report {
            group: job.groups[task.group as usize].name.clone(),
            index: task.index,
            sha256: found.outputs.as_ref().map(|outputs| outputs.sha256),
            folder: None,
            missing: found.outputs.iter().flat_map(|outputs| outputs.missing.clone()).collect(),
            left_out: Vec::new(),
            error: None,
        };
        match async { destination.fetch(client, found.source(*task)?, &name).await }.await {
            Ok(omissions) => {
                report.folder = Some(dir.join(&name).to_string_lossy().into_owned());
                report.error = found.stale_outputs_error().or(loss_error(&omissions));
                report.left_out = omissions.into_iter().map(|omission| omission.text).collect();
            }
            Err(error) if fails_all(&error) => return Err(error),
            Err(error) => report.error = Some(format!("{error:#}")),
        }
        report.print_problems(&name);
        bar.inc(1);
        Ok(report)
    };
    let reports: Vec<_> = stream::iter(tasks).map(fetch).buffered(TASKS_AT_ONCE).try_collect().await?;

    let mut earlier = destination.fetched_folders();
    for (task, _) in tasks.keys().zip(&reports).filter(|(_, report)| report.folder.is_some()) {
        earlier.remove(&name_of(task));
    }
    if let Some(first) = earlier.first() {
        let folders = plural(earlier.len() as u64, "folder");
        show::warn([format!(
            "an earlier fetch left {folders} that this one did not replace, such as {:?}",
            dir.join(first)
        )]);
    }
    Ok(reports)
}

fn loss_error(omissions: &[Omission]) -> Option<String> {
    omissions.iter().any(|omission| omission.is_loss).then(|| "some of its files could not be saved".into())
}

/// Whether every other task would fail with the same error, perhaps after a long wait.
fn fails_all(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(Error::Unavailable { .. } | Error::Refused { code: Code::Unauthenticated, .. })
    )
}

impl Report {
    fn print_problems(&self, task: &str) {
        show::warn(self.left_out.iter().map(|line| format!("task {task}: left out: {line}")));
        let missing = self.missing.iter().map(|path| format!("the output {path:?} is missing"));
        for problem in missing.chain(self.error.clone()) {
            show::print_error(&anyhow!("task {task}: {problem}"));
        }
    }
}

impl TaskOutputs {
    fn source(&self, task: TaskId) -> Result<Source> {
        let outputs = self.outputs.as_ref().context("it left no outputs")?;
        ensure!(outputs.size.is_some(), "its outputs have been removed from the cache");
        Ok(Source { digest: outputs.sha256, attempt: AttemptId { task, number: outputs.attempt } })
    }

    fn stale_outputs_error(&self) -> Option<String> {
        let kept = self.outputs.as_ref()?.attempt;
        let last = self.last_attempt?;
        (kept < last).then(|| format!("these are the outputs of attempt {kept}; attempt {last} left none"))
    }
}
