//! What `run` does with a file or a pipe on its standard input.

use std::convert::Infallible;
use std::pin::pin;

use allot_api::{Client, Step, StepControl, TaskFilter};
use allot_model::{JobId, JobSpec, Progress, Stdin};
use allot_stdio::{Input, unless_ended};
use anyhow::Result;
use tokio::select;
use tokio::time::{sleep, timeout};

use super::LAST_INPUT_TIMEOUT;
use crate::show::{self, note};
use crate::upload::Uploader;
use crate::watch::{EXPLAIN_AFTER, Followed};

/// The cluster version that brought standard input.
const FIRST_VERSION: u32 = 2;

#[derive(Default)]
pub enum JobInput {
    #[default]
    None,
    Sent(Input),
    /// The job cannot have it, for this reason. That is no error, since the input may be meant for a shell loop.
    Withheld(Input, &'static str),
}

impl JobInput {
    /// Submits the job, and asks for `input` to reach it if it can.
    pub async fn submit(
        client: &Client,
        uploader: &Uploader,
        spec: &JobSpec,
        input: Option<Input>,
    ) -> Result<(JobId, Self)> {
        let Some(input) = input else { return Ok((uploader.submit(client, spec).await?, Self::None)) };
        if !client.has_version(FIRST_VERSION).await? {
            let withheld = Self::Withheld(input, "this cluster's version is too old to carry it");
            return Ok((uploader.submit(client, spec).await?, withheld));
        }
        let (stdin, input) = if spec.can_take_input() {
            (Stdin::Stream, Self::Sent(input))
        } else {
            (Stdin::Unreadable, Self::Withheld(input, "only a job of one task, or of one gang, can have it"))
        };
        Ok((uploader.submit(client, &spec.clone().with_stdin(stdin)?).await?, input))
    }

    /// Serves the job's input until `following` has followed the job to its end.
    pub async fn serve_during(
        &self,
        client: &Client,
        job: JobId,
        following: impl Future<Output = Result<Followed>>,
    ) -> Result<Followed> {
        let mut following = pin!(following);
        match self {
            Self::None => following.await,
            Self::Sent(input) => {
                let mut attached = None;
                let followed = select! {
                    followed = feed_during(feed(client, job, input, &mut attached), job, following) => followed,
                    never = explain_wait_for_upgrade(client, job) => match never {},
                };
                // Otherwise the node would count the input among the user's steps for another minute.
                if let Some(control) = attached {
                    control.close().await;
                }
                followed
            }
            Self::Withheld(input, reason) => {
                let warn = || {
                    show::warn([format!(
                        "standard input does not reach job {job}: {reason}. Ship the data with --file, or add \
                         </dev/null if the job needs none"
                    )])
                };
                select! {
                    biased;
                    true = input.wait_for_data() => {
                        warn();
                        following.await
                    }
                    followed = &mut following => followed.inspect(|followed| {
                        if followed.job.state == Progress::Failed {
                            warn();
                        }
                    }),
                }
            }
        }
    }
}

async fn feed_during(
    feeding: impl Future<Output = allot_stdio::Result<()>>,
    job: JobId,
    following: impl Future<Output = Result<Followed>>,
) -> Result<Followed> {
    let (mut feeding, mut following) = (pin!(feeding), pin!(following));
    select! {
        followed = &mut following => {
            if followed.is_ok() {
                let _ = timeout(LAST_INPUT_TIMEOUT, feeding).await;
            }
            followed
        }
        fed = &mut feeding => {
            match fed {
                // The node fails the task if it reads any further, and otherwise no harm is done.
                Err(allot_stdio::Error::Cluster(error)) => {
                    show::warn([format!("standard input no longer reaches job {job}: {error}")]);
                }
                other => other?,
            }
            following.await
        }
    }
}

/// Offers the input to each attempt of the job's first task, until one has read some or the task has finished.
async fn feed(
    client: &Client,
    job: JobId,
    input: &Input,
    attached: &mut Option<StepControl>,
) -> allot_stdio::Result<()> {
    let relay = client.steps();
    let mut after = 0;
    while !input.is_consumed()
        && let Some(attempt) = client.next_attempt(job, &TaskFilter::default(), after).await?
    {
        after = attempt.id.number;
        if let Some(Step { input: pipe, control, .. }) = unless_ended(relay.attach(attempt.id, None).await)? {
            *attached = Some(control.clone());
            input.feed(vec![(pipe, control)]).await?;
        }
    }
    Ok(())
}

/// A script may have an input without meaning to, so its user would not guess which setting needs a newer agent.
async fn explain_wait_for_upgrade(client: &Client, job: JobId) -> Infallible {
    sleep(EXPLAIN_AFTER).await;
    if let Ok(why) = client.explain(&job.into()).await
        && why.reasons.iter().any(|reason| &*reason.kind == "agents_too_old")
    {
        note!("standard input reaches only an upgraded node; add </dev/null if job {job} needs none");
    }
    std::future::pending().await
}
