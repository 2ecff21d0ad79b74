//! The final audit. Once every fault has ended, it checks that the work finishes, and reads everything back.

use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::Workload;
use crate::history::{Job, JobStatus, Reply};
use crate::rig::{NODE_CPUS, NODES, retry};

async fn answered(mut call: impl AsyncFnMut() -> Reply) -> Result<Reply> {
    retry(async || match call().await {
        Reply::Failed(cause) | Reply::Unknown(cause) => bail!(cause),
        reply => Ok(reply),
    })
    .await
}

impl Workload {
    pub async fn audit(&self) -> Result<()> {
        let rig = &self.rig;
        let admin = &self.admin;
        if rig.require("every node is ready", rig.await_nodes().await).is_none() {
            return Ok(());
        }
        for service in self.services.take() {
            rig.require("a service is cancelled", answered(async || admin.cancel(&service).await).await);
        }
        let tasks = NODES.len() as u32;
        let last = Job { name: self.new_name("last"), tasks, cpus: NODE_CPUS, ..Job::default() };
        let submitted = admin.submit(last, Duration::from_millis(100), "").await?;
        rig.require("a job is accepted", submitted.ok_or_else(|| anyhow::anyhow!("it was not")));
        rig.require("every job that can run ends", retry(async || self.all_ended().await).await);

        let listing = answered(async || admin.list_jobs().await).await;
        if let Some(Reply::Jobs(jobs)) = rig.require("the jobs are listed", listing) {
            rig.require("everything is read back", self.read_back(&jobs).await);
        }
        let all_answer = retry(async || {
            let reply = self.verify().await;
            let voters = rig.voters.borrow();
            ensure!(
                matches!(&reply, Reply::Digests(digests) if digests.keys().eq(voters.iter())),
                "{reply:?}"
            );
            Ok(())
        });
        rig.require("every server gives its digest", all_answer.await);
        Ok(())
    }

    async fn all_ended(&self) -> Result<()> {
        let jobs = self.admin.client.jobs(false).all().await?;
        let parked = |name: &str| name.starts_with("rush") || name.starts_with("keys");
        let live = jobs.iter().filter(|job| !job.state.is_finished() && !parked(&job.name));
        let live: Vec<_> =
            live.map(|job| format!("{} (job {}) is {}", job.name, job.id, job.state)).collect();
        ensure!(live.is_empty(), "{}", live.join(", "));
        Ok(())
    }

    async fn read_back(&self, jobs: &[JobStatus]) -> Result<()> {
        answered(async || self.admin.export_queues().await).await?;
        for digest in self.blobs.take() {
            answered(async || self.admin.download(digest).await).await?;
        }
        let succeeded = jobs.iter().filter(|job| job.is_finished() && job.failed + job.cancelled == 0);
        for (position, job) in succeeded.enumerate() {
            answered(async || self.admin.outputs(job).await).await?;
            if position % 4 == 0 {
                answered(async || self.admin.logs(job).await).await?;
            }
        }
        Ok(())
    }
}
