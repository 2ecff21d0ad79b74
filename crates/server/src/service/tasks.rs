//! Listing a job's tasks, with their times and their measured usage.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_api::proto::OutputRequest;
use allot_model::{AttemptId, JobRef, NodeId, Progress, TaskId, TaskView};
use allot_state::{AttemptKey, Job};
use futures_util::{StreamExt, stream};

use super::{Page, TaskPosition, page_size};
use crate::auth::Caller;
use crate::error::{Code, Result};

/// Keeps a page small when its tasks have long values.
const VALUE_BYTES_IN_A_PAGE: usize = 1 << 20;
/// A node that is slow to measure its tasks must not delay the list.
const MEASURE_TIMEOUT: Duration = Duration::from_millis(500);
const NODES_AT_ONCE: usize = 32;

impl Caller {
    /// Only a caller who may manage the job sees the tasks' sweep values.
    pub async fn list_tasks(
        &self,
        job: &JobRef,
        only: Option<Progress>,
        from: TaskPosition,
        limit: u32,
    ) -> Result<Page<TaskView, TaskPosition>> {
        let job = self.job(job).await?;
        let size = page_size(limit);
        let mut tasks = Vec::from_iter(job.tasks(self.state.nodes(), from, only).take(size + 1));
        self.add_measurements(&job, &mut tasks).await?;
        let may_see_values = self.may_manage(&job);
        let mut items = Vec::new();
        let mut bytes = 0;
        let mut without_list = BTreeSet::new();
        for (group, mut task) in tasks {
            if items.len() == size || bytes > VALUE_BYTES_IN_A_PAGE {
                return Ok(Page { items, next: Some((group, task.index)) });
            }
            if may_see_values && !without_list.contains(&group) {
                match self.server().values_of(&job, group, task.index).await {
                    // The list has expired or is lost. The tasks' records and outputs must still be found.
                    Err(error) if matches!(error.code, Code::NotFound | Code::DataLoss) => {
                        without_list.insert(group);
                    }
                    values => task.values = values?,
                }
                bytes += task.values.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>();
            }
            items.push(task);
        }
        Ok(Page { items, next: None })
    }

    async fn add_measurements(&self, job: &Job, tasks: &mut [(u32, TaskView)]) -> Result<()> {
        let id = |group, task: &TaskView| AttemptId {
            task: TaskId { job: job.id, group, index: task.index },
            number: task.attempt,
        };
        let started = tasks.iter().filter(|(_, task)| task.attempt > 0).map(|(group, task)| id(*group, task));
        let (live, ended): (Vec<_>, Vec<_>) = started.partition(|id| job.attempt(*id).is_some());
        let ended = BTreeSet::from_iter(ended.into_iter().map(AttemptKey::from));
        let records = self.server().attempt_records(job, &ended).await?;
        let memory = self.measure(job, live).await;
        for (group, task) in tasks {
            let id = id(*group, task);
            if let Some(attempt) = job.attempt(id) {
                task.started_at = Some(self.state.stamp_at(attempt.started_at));
                task.memory = memory.get(&id).copied();
            } else if let Some(record) = records.get(&id.into()) {
                task.node = Some(record.node.clone());
                task.started_at = Some(record.started_at);
                task.finished_at = Some(record.finished_at);
                // Nothing is measured if the attempt never ran, or its node was lost.
                let spent = Some(record.spent).filter(|spent| *spent != Default::default());
                task.cpu_time_us = spent.map(|spent| spent.cpu_time_us);
                task.peak_memory = spent.map(|spent| spent.peak_memory);
            }
        }
        Ok(())
    }

    /// Asks the nodes how much memory these live attempts use.
    async fn measure(&self, job: &Job, attempts: Vec<AttemptId>) -> BTreeMap<AttemptId, u64> {
        let mut by_node = BTreeMap::<NodeId, Vec<AttemptId>>::new();
        for id in attempts {
            let node = job.attempt(id).and_then(|attempt| self.state.nodes().get(attempt.node));
            if let Some(node) = node.filter(|node| node.is_ready() && node.spec.adapter.is_none()) {
                by_node.entry(node.id).or_default().push(id);
            }
        }
        let ask = |(node, attempts): (NodeId, Vec<AttemptId>)| async move {
            let measure = attempts.iter().map(|id| (*id).into()).collect();
            let reply =
                self.server().read_output(node, OutputRequest { measure, ..Default::default() }).await;
            Vec::from_iter(attempts.into_iter().zip(reply.unwrap_or_default().memory))
        };
        let answers = stream::iter(by_node).map(ask).buffer_unordered(NODES_AT_ONCE);
        let answers: Vec<_> = answers.take_until(tokio::time::sleep(MEASURE_TIMEOUT)).collect().await;
        answers.into_iter().flatten().filter(|(_, bytes)| *bytes > 0).collect()
    }
}
