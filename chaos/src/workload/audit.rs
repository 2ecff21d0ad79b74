//! Once all is healed: demands that the work ends, and reads everything back.

use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::Workload;
use crate::history::{Job, Reply, Seen};
use crate::rig::{NODE_CPUS, NODES, persist};

async fn answered(mut call: impl AsyncFnMut() -> Reply) -> Result<Reply> {
    persist(async || match call().await {
        Reply::Failed(cause) | Reply::Unknown(cause) => bail!(cause),
        reply => Ok(reply),
    })
    .await
}

impl Workload {
    pub async fn audit(&self) -> Result<()> {
        let rig = &self.rig;
        let admin = &self.admin;
        if rig.demand("every node is ready", rig.await_nodes().await).is_none() {
            return Ok(());
        }
        for service in self.services.take() {
            rig.demand("a service is cancelled", answered(async || admin.cancel(&service).await).await);
        }
        let tasks = NODES.len() as u32;
        let last = Job { name: self.new_name("last"), tasks, cpus: NODE_CPUS, ..Job::default() };
        let submitted = admin.submit(last, Duration::from_millis(100), "").await?;
        rig.demand("a job is accepted", submitted.ok_or_else(|| anyhow::anyhow!("it was not")));
        rig.demand("every job that can run ends", persist(async || self.all_ended().await).await);

        let listing = answered(async || admin.list_jobs().await).await;
        if let Some(Reply::Jobs(jobs)) = rig.demand("the jobs are listed", listing) {
            rig.demand("everything is read back", self.read_back(&jobs).await);
        }
        let all_answer = persist(async || {
            let reply = self.verify().await;
            let voters = rig.voters.borrow();
            ensure!(
                matches!(&reply, Reply::Digests(digests) if digests.keys().eq(voters.iter())),
                "{reply:?}"
            );
            Ok(())
        });
        rig.demand("every server gives its digest", all_answer.await);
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

    async fn read_back(&self, jobs: &[Seen]) -> Result<()> {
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
