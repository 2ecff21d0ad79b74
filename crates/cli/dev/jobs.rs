//! Runs the job files that were given to `allot dev`.

use std::path::Path;
use std::process::ExitCode;

use allot_api::Client;
use allot_model::{JobId, JobSpec, QueuePath, QueueTree};
use anyhow::{Context, Result, ensure};
use futures_util::future::{join_all, try_join_all};
use tokio::select;

use super::summary::{self, Contention};

use crate::show::Format;
use crate::upload::Uploader;
use crate::watch::{self, ProgressMeter};

/// Refuses a job whose queue the cluster would refuse, before any time is spent on starting the cluster.
pub fn check_queue(path: &Path, spec: &JobSpec, tree: &QueueTree) -> Result<()> {
    if !tree.rules.placement.is_empty() {
        return Ok(());
    }
    let queue = spec.queue.clone().unwrap_or_else(QueuePath::default_leaf);
    let hint = || {
        let leaves = tree.queues.keys().filter(|path| tree.is_leaf(path)).map(QueuePath::as_str);
        let nearest = allot_model::nearest(queue.as_str(), leaves).unwrap_or_default();
        format!("the nearest that takes jobs is {nearest}, and --queues FILE sets up others")
    };
    ensure!(tree.queues.contains_key(&queue), "{}: unknown queue {queue}; {}", path.display(), hint());
    ensure!(tree.is_leaf(&queue), "{}: queue {queue} holds queues, not jobs; {}", path.display(), hint());
    Ok(())
}

pub async fn run(
    client: &Client,
    uploader: &Uploader,
    specs: &[JobSpec],
    format: Format,
) -> Result<ExitCode> {
    let ids = submit_all(client, uploader, specs).await?;
    let meter = ProgressMeter::new(client, specs.iter().map(JobSpec::task_count).sum());
    let follow = |id: &JobId| watch::follow(client, *id, specs.len() > 1, format, &meter);
    let mut contention = Contention::default();
    let followed = select! {
        followed = try_join_all(ids.iter().map(follow)) => followed?,
        Err(error) = contention.measure(client), if specs.len() > 1 => return Err(error),
    };
    drop(meter);

    let mut codes = Vec::new();
    for followed in &followed {
        codes.push(followed.exit_code(watch::report_failures(client, &followed.job, true).await?));
    }
    let jobs: Vec<_> = followed.into_iter().map(|followed| followed.job).collect();
    summary::print(&jobs, &client.queues().await?, &contention, format)?;
    Ok(match codes[..] {
        [code] => code.into(),
        _ => u8::from(codes.iter().any(|code| *code != 0)).into(),
    })
}

/// Submits the jobs concurrently, so that none has a head start, or in order if any depends on another. If
/// one is refused, the others are cancelled.
async fn submit_all(client: &Client, uploader: &Uploader, specs: &[JobSpec]) -> Result<Vec<JobId>> {
    uploader.upload_missing(client, specs.iter().flat_map(JobSpec::blobs).collect()).await?;
    let submit = async |spec: &JobSpec| {
        uploader.submit(client, &spec.clone().attached()).await.with_context(|| format!("job {}", spec.name))
    };
    let mut results = Vec::new();
    for together in specs.chunk_by(|_, _| specs.iter().all(|spec| spec.after.is_empty())) {
        results.extend(join_all(together.iter().map(submit)).await);
    }
    if results.iter().any(Result::is_err) {
        for id in results.iter().flatten() {
            client.cancel(&(*id).into(), None).await?;
        }
    }
    results.into_iter().collect()
}
