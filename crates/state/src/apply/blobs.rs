//! Applies uploads and evictions, and tracks which jobs refer to which blobs.

use allot_model::{Digest, Event, Identity, JobId, Name, Role, Timestamp};

use super::Applier;
use crate::{CommandResult, Job, Outputs, Purpose, Rejection, Reply, State, StoredBlob};

impl State {
    /// Checks that `author` may upload a blob for this purpose. A node may upload only what its own tasks
    /// produce. Any node may upload for an attempt that has ended, because such outputs are ignored.
    pub fn check_purpose(&self, author: &Identity, purpose: &Purpose) -> Result<(), Rejection> {
        let is_own = |node| self.nodes.name_of(node).is_some_and(|name| author.speaks_for_node(name));
        let allowed = match *purpose {
            Purpose::Input { .. } => author.person().is_some(),
            Purpose::Logs { node, .. } => is_own(node),
            Purpose::Outputs { attempt, .. } => {
                let live = self.jobs.get(attempt.task.job).and_then(|job| job.attempt(attempt));
                live.map_or(author.role == Role::Node, |live| is_own(live.node))
            }
        };
        ensure!(allowed || author.is_admin(), Rejection::WrongRole);
        Ok(())
    }

    /// Whether `identity` is a node that has a task with this input.
    pub fn is_needed_by(&self, digest: Digest, identity: &Identity) -> bool {
        let node = self.nodes.named(&identity.user).filter(|_| identity.role == Role::Node);
        let mut attempts = node.iter().flat_map(|node| node.attempts.keys());
        let mut last = None;
        attempts.any(|id| {
            let Some((job, spec)) = self.jobs.get(id.task.job).zip(self.jobs.spec_of(*id)) else {
                return false;
            };
            let is_new = last.replace((job.id, id.task.group)) != Some((job.id, id.task.group));
            is_new && spec.inputs().iter().any(|input| input.digest == digest)
                || job.outputs_for(id.task).any(|(.., own)| own == digest)
        })
    }

    /// Rebuilds a job's references to blobs, after a snapshot has been read.
    pub(crate) fn restore_references(&mut self, job: &Job) {
        if job.is_live() {
            self.blobs.retain_inputs(&job.spec, None);
        }
        outputs(job).for_each(|digest| self.blobs.refer(digest, None, |references| references.outputs += 1));
    }
}

/// The blobs that a job's tasks have produced: their output files, and the logs that drained nodes saved.
fn outputs(job: &Job) -> impl Iterator<Item = Digest> {
    let files = job.groups.iter().flat_map(|group| group.outputs.values()).map(|outputs| outputs.digest);
    files.chain(job.logs.values().copied())
}

impl Applier<'_> {
    /// Outputs are ignored if their attempt is no longer live, and logs if their job has been purged. A
    /// retry's outputs, or a later drain's logs, replace the earlier ones.
    pub(super) fn store_blob(&mut self, author: &Identity, blob: StoredBlob) -> CommandResult {
        let StoredBlob { digest, size, limit, purpose } = blob;
        let state = &mut *self.state;
        state.check_purpose(author, &purpose)?;
        state.blobs.check_space_within(digest, size, limit, state.limits())?;
        match purpose {
            Purpose::Input { label } => {
                state.blobs.store(digest, size, (author.user.clone(), label), state.clock)
            }
            Purpose::Logs { job, node } => {
                if let Some(name) = state.nodes.name_of(node)
                    && let Some(job) = state.jobs.get_mut(job)
                {
                    let replaced = job.logs.insert(node, digest);
                    let owner = (job.user.clone(), format!("logs of job {} from {name}", job.id).into());
                    self.store_output(digest, size, owner, replaced);
                }
            }
            Purpose::Outputs { attempt, missing } => {
                let task = attempt.task;
                if let Some(job) = state.jobs.get_mut(task.job).filter(|job| job.attempt(attempt).is_some()) {
                    let outputs = Outputs { attempt: attempt.number, digest, missing };
                    let replaced = job.groups[task.group as usize].outputs.insert(task.index, outputs);
                    let owner = (job.user.clone(), format!("outputs of job {}", job.id).into());
                    self.store_output(digest, size, owner, replaced.map(|outputs| outputs.digest));
                }
            }
        }
        Ok(Reply::Done)
    }

    fn store_output(&mut self, digest: Digest, size: u64, owner: (Name, Name), replaced: Option<Digest>) {
        let State { blobs, clock, .. } = &mut *self.state;
        blobs.store(digest, size, owner, *clock);
        blobs.refer(digest, Some(*clock), |references| references.outputs += 1);
        if let Some(replaced) = replaced {
            blobs.refer(replaced, Some(*clock), |references| references.outputs -= 1);
        }
    }

    /// Removes a finished job, and releases the outputs that were kept for it.
    pub(super) fn purge(&mut self, id: JobId) {
        let state = &mut *self.state;
        if let Some(job) = state.jobs.get(id).filter(|job| !job.is_live()) {
            outputs(job)
                .for_each(|digest| state.blobs.refer(digest, None, |references| references.outputs -= 1));
        }
        state.jobs.purge(id);
    }

    pub(super) fn evict(&mut self, blobs: Vec<(Timestamp, Digest)>) {
        for (used_at, digest) in blobs {
            if let Some(size) = self.state.blobs.evict(used_at, digest) {
                self.events.push(Event::BlobEvicted { digest, size });
            }
        }
    }
}
