//! Blobs arriving, and the references that follow jobs.

use allot_model::{AttemptId, Digest, Event, Identity, JobId, NodeId, Role, Timestamp};

use super::Step;
use crate::{CommandResult, Job, Outputs, Purpose, Rejection, Reply, State, StoredBlob};

impl State {
    /// A node uploads what its own tasks leave, and nothing else. The outputs of an attempt that is over do no harm.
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
        (allowed || author.is_admin()).then_some(()).ok_or(Rejection::WrongRole)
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

    /// Takes a job's references again, from a snapshot.
    pub(crate) fn restore_references(&mut self, job: &Job) {
        for digest in job.spec.blobs().into_iter().filter(|_| job.is_live()) {
            self.blobs.refer(digest, None, |references| references.jobs += 1);
        }
        outputs(job).for_each(|digest| self.blobs.refer(digest, None, |references| references.outputs += 1));
    }
}

/// What its tasks have left: their files, and what drained nodes saved of their output.
fn outputs(job: &Job) -> impl Iterator<Item = Digest> {
    let files = job.groups.iter().flat_map(|group| group.outputs.values()).map(|outputs| outputs.digest);
    files.chain(job.logs.values().copied())
}

impl Step<'_> {
    pub(super) fn store_blob(
        &mut self,
        author: &Identity,
        StoredBlob { digest, size, limit, purpose }: StoredBlob,
    ) -> CommandResult {
        let state = &mut *self.state;
        state.check_purpose(author, &purpose)?;
        state.blobs.check_space(digest, size, limit)?;
        match purpose {
            Purpose::Input { label } => {
                state.blobs.store(digest, size, (author.user.clone(), label), state.clock)
            }

            Purpose::Logs { job, node } => self.keep_logs(job, node, digest, size),
            Purpose::Outputs { attempt, missing } => {
                self.keep_outputs(attempt, size, Outputs { attempt: attempt.number, digest, missing })
            }
        }
        Ok(Reply::Done)
    }

    /// Those of a superseded attempt are ignored, like its exit. A retry's replace those before.
    fn keep_outputs(&mut self, attempt: AttemptId, size: u64, outputs: Outputs) {
        let state = &mut *self.state;
        let task = attempt.task;
        let Some(job) = state.jobs.get_mut(task.job).filter(|job| job.attempt(attempt).is_some()) else {
            return;
        };
        let earlier = job.groups[task.group as usize].outputs.insert(task.index, outputs);
        state.blobs.store(
            outputs.digest,
            size,
            (job.user.clone(), format!("outputs of job {}", job.id).into()),
            state.clock,
        );
        state.blobs.refer(outputs.digest, Some(state.clock), |references| references.outputs += 1);
        if let Some(earlier) = earlier {
            state.blobs.refer(earlier.digest, Some(state.clock), |references| references.outputs -= 1);
        }
    }

    /// Those of a job that is no longer kept are ignored. A later drain's replace those before.
    fn keep_logs(&mut self, job: JobId, node: NodeId, digest: Digest, size: u64) {
        let state = &mut *self.state;
        let Some((job, name)) =
            state.nodes.name_of(node).and_then(|name| Some((state.jobs.get_mut(job)?, name)))
        else {
            return;
        };
        let earlier = job.logs.insert(node, digest);
        let label = format!("logs of job {} from {name}", job.id).into();
        state.blobs.store(digest, size, (job.user.clone(), label), state.clock);
        state.blobs.refer(digest, Some(state.clock), |references| references.outputs += 1);
        if let Some(earlier) = earlier {
            state.blobs.refer(earlier, Some(state.clock), |references| references.outputs -= 1);
        }
    }

    /// A finished job's outputs are kept for as long as it is.
    pub(super) fn forget(&mut self, id: JobId) {
        let state = &mut *self.state;
        for digest in state.jobs.get(id).filter(|job| !job.is_live()).into_iter().flat_map(|job| outputs(job))
        {
            state.blobs.refer(digest, None, |references| references.outputs -= 1);
        }
        state.jobs.forget(id);
    }

    pub(super) fn evict(&mut self, blobs: Vec<(Timestamp, Digest)>) {
        for (used_at, digest) in blobs {
            self.events.extend(
                self.state.blobs.evict(used_at, digest).map(|size| Event::BlobEvicted { digest, size }),
            );
        }
    }
}
