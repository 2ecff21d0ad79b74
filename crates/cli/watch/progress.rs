//! Shows a waiting user how far their jobs have come.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use allot_api::Client;
use allot_model::{JobId, JobView, Progress, TaskCounts};
use indicatif::ProgressBar;
use tokio::sync::Notify;
use tokio::task::{AbortHandle, JoinSet};

use crate::show::{count_bar, note, printable, task_counts};

/// A job that starts sooner than this gets no explanation.
pub const EXPLAIN_AFTER: Duration = Duration::from_millis(1500);
const POLL_PERIOD: Duration = Duration::from_secs(10);
const JOBS_EXPLAINED: usize = 4;

/// Draws a progress bar for jobs with several tasks on a terminal, and prints why a job does not start.
pub struct ProgressMeter {
    client: Client,
    bar: ProgressBar,
    jobs: RefCell<BTreeMap<JobId, JobProgress>>,
    explainers: RefCell<JoinSet<()>>,
    start: Notify,
}

#[derive(Default)]
struct JobProgress {
    tasks: TaskCounts,
    explainer: Option<AbortHandle>,
}

impl ProgressMeter {
    pub fn new(client: &Client, tasks: u64) -> Self {
        let bar = if tasks > 1 { count_bar(tasks) } else { ProgressBar::hidden() };
        Self {
            client: client.clone(),
            bar,
            jobs: RefCell::default(),
            explainers: RefCell::default(),
            start: Notify::new(),
        }
    }

    /// Returns once a job has been seen to start.
    pub async fn started(&self) {
        self.start.notified().await;
    }

    pub fn has_bar(&self) -> bool {
        !self.bar.is_hidden()
    }

    pub fn update(&self, job: &JobView) {
        let mut jobs = self.jobs.borrow_mut();
        let progress = jobs.entry(job.id).or_default();
        progress.tasks = job.tasks;
        if job.started_at.is_some() {
            self.start.notify_one();
        }
        let mut explainers = self.explainers.borrow_mut();
        while explainers.try_join_next().is_some() {}
        if job.state != Progress::Waiting {
            if let Some(explainer) = progress.explainer.take() {
                explainer.abort();
            }
        } else if progress.explainer.is_none() && explainers.len() < JOBS_EXPLAINED {
            progress.explainer = Some(explainers.spawn(explain_wait(self.client.clone(), job.id)));
        }
        if self.has_bar() {
            let tasks: TaskCounts = jobs.values().map(|progress| progress.tasks).sum();
            self.bar.set_position(tasks.finished().into());
            self.bar.set_message(task_counts(&TaskCounts { succeeded: 0, ..tasks }));
        }
    }
}

/// Prints why a job is waiting. It prints again only when the kinds of reason change, because the figures in
/// the reasons change all the time.
async fn explain_wait(client: Client, id: JobId) {
    let mut printed = Vec::new();
    tokio::time::sleep(EXPLAIN_AFTER).await;
    // An error ends this silently. The code that waits for the job reports problems with the cluster.
    while let Ok(explanation) = client.explain(&id.into()).await
        && explanation.job.state == Progress::Waiting
    {
        let mut reasons = explanation.reasons;
        reasons.retain(|reason| !["starting", "backing_off"].contains(&&*reason.kind));
        let kinds = Vec::from_iter(reasons.iter().map(|reason| reason.kind.clone()));
        if !kinds.is_empty() && kinds != printed {
            let lines = reasons.iter().map(|reason| format!("\n  {}", printable(&reason.message)));
            note!("job {id} is waiting in {}:{}", explanation.job.queue, lines.collect::<String>());
            printed = kinds;
        }
        tokio::time::sleep(POLL_PERIOD).await;
    }
}
