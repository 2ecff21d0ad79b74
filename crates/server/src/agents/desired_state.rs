//! Tells an agent what should run on its node: everything at first, and then only the changes.

use std::sync::Arc;

use allot_api::{millis, proto};
use allot_model::{AttemptId, Input, InputKind, Launch, Sweep, TaskId};
use allot_state::{CompactMap, Job, Node, State};

use crate::server::Server;

#[derive(Default)]
pub struct DesiredState {
    /// The node's record as it was last sent to the agent, and the log index at that time.
    sent: Option<(Arc<Node>, u64)>,
}

impl DesiredState {
    /// The next update for the agent. `None` if nothing that concerns the agent has changed.
    pub fn next(&mut self, state: &State, node: &Arc<Node>) -> Option<proto::View> {
        let mut view = proto::View {
            epoch: state.epoch(),
            index: state.index(),
            base: self.sent.as_ref().map(|(_, index)| *index),
            lost: !node.is_ready(),
            save_logs: node.drain_awaiting_logs(),
            ..proto::View::default()
        };
        let nothing = CompactMap::default();
        let sent = self.sent.as_ref().map_or(&nothing, |(sent, _)| &sent.attempts);
        let is_revised = self.sent.as_ref().is_some_and(|(sent, _)| sent.revision != node.revision);
        let changes =
            node.attempts.changed_since(sent).into_iter().filter(|(_, stop)| !is_revised || stop.is_none());
        let all = is_revised.then(|| node.attempts.changed_since(&nothing));
        for (attempt, stop) in changes.chain(all.into_iter().flatten()) {
            match stop {
                None => view.removed.push((*attempt).into()),
                Some(stop) => {
                    // Attempts are sorted, so the attempts of one group are adjacent.
                    let task = attempt.task;
                    if view
                        .groups
                        .last()
                        .is_none_or(|last| (last.job, last.group) != (task.job.0, task.group))
                    {
                        view.groups.extend(group(state, task));
                    }
                    let stop = stop
                        .map(|stop| proto::Stop { end: Some(stop.end.into()), grace_ms: millis(stop.grace) });
                    let job = state.jobs().get(task.job);
                    let inherited = job
                        .and_then(|job| job.groups.get(task.group as usize))
                        .is_some_and(|tasks| tasks.predates_restore(attempt.number));
                    // An agent that was downgraded after the task was placed must not start it either.
                    let is_too_new = job
                        .and_then(|job| job.spec.groups.get(task.group as usize))
                        .is_some_and(|group| group.filter.min_agent_version > node.spec.agent_version);
                    let devices =
                        job.and_then(|job| job.attempt(*attempt)).map_or(0, |attempt| attempt.devices);
                    view.assigned.push(proto::Assignment {
                        attempt: Some((*attempt).into()),
                        stop,
                        inherited: inherited || is_too_new,
                        devices,
                        inputs: job
                            .into_iter()
                            .flat_map(|job| outputs_for(job, task, true))
                            .map(Into::into)
                            .collect(),
                        values: Default::default(),
                        checkpoint: job
                            .and_then(|job| job.checkpoint(task.group, task.index))
                            .map_or_else(Vec::new, |digest| digest.0.into()),
                        failure: None,
                        ..Default::default()
                    });
                }
            }
        }
        let same_status = (self.sent.as_ref()).is_some_and(|(sent, _)| {
            sent.status == node.status && sent.drain_awaiting_logs() == view.save_logs
        });
        if same_status && view.assigned.is_empty() && view.removed.is_empty() {
            return None;
        }
        self.sent = Some((node.clone(), view.index));
        Some(view)
    }
}

impl Server {
    /// Adds each sweep task's values to its assignment. If they cannot be read, the agent reports the attempt
    /// as lost without starting it, and the task waits again.
    pub async fn add_values(&self, state: &State, view: &mut proto::View) {
        for assignment in view.assigned.iter_mut().filter(|assignment| assignment.stop.is_none()) {
            let AttemptId { task, .. } = assignment.attempt.unwrap_or_default().into();
            let Some(job) = state.jobs().get(task.job) else { continue };
            match self.values_of(job, task.group, task.index).await {
                Ok(values) => assignment.values = values,
                Err(error) => {
                    tracing::warn!(job = %job.id, "cannot read the values of task {}: {error}", task.index);
                    assignment.inherited = true;
                }
            }
        }
    }
}

/// The outputs of other groups that a task gets as inputs. With `same_index`, these are the outputs of the
/// task with its own index. Without, they are the outputs that every task of its group gets.
fn outputs_for(job: &Job, task: TaskId, same_index: bool) -> impl Iterator<Item = Input> {
    job.outputs_for(task).filter(move |(_, index, _)| index.is_none() == same_index).map(
        |(group, index, digest)| {
            let name = index.map_or_else(|| group.to_string(), |index| format!("{group}/{index}"));
            Input { digest, name, kind: InputKind::Archive }
        },
    )
}

fn launch(job: &Job, task: TaskId, own: &Launch) -> Launch {
    Launch {
        command: own.command.clone(),
        env: own.env.clone(),
        workdir: own.workdir.clone(),
        attached: own.attached,
        outputs: own.outputs.clone(),
        checkpoints: own.checkpoints.clone(),
        inputs: own.inputs.iter().cloned().chain(outputs_for(job, task, false)).collect(),
        sweep: own.sweep.as_ref().map(Sweep::without_values),
    }
}

fn group(state: &State, task: TaskId) -> Option<proto::Group> {
    let job = state.jobs().get(task.job)?;
    let spec = job.spec.groups.get(task.group as usize)?;
    let gang = job.spec.gang_of(task.group);
    let address = |node| {
        let nodes = state.nodes();
        nodes
            .get(node)
            .map(|node| &node.spec.address)
            .or(nodes.name_of(node))
            .map(ToString::to_string)
            .unwrap_or_default()
    };
    Some(proto::Group {
        job: task.job.0,
        group: task.group,
        name: spec.name.to_string(),
        count: spec.count,
        user: job.user.to_string(),
        request_id: job.spec.provenance.request.to_hex(),
        trace: job.spec.provenance.trace.as_deref().map(Into::into),
        request: Some((&spec.request).into()),
        launch: spec.launch.as_ref().map(|own| launch(job, task, own).into()),
        time_limit_ms: spec.time_limit.map(millis),
        grace_ms: millis(spec.grace),
        lease_ms: spec.lease.map(millis),
        pauses: spec.pauses,
        first_rank: (job.spec.unit_of(task.group).start..task.group)
            .map(|at| job.spec.groups[at as usize].count)
            .sum(),
        peers: gang.into_iter().flat_map(|gang| job.gang_nodes(gang)).map(address).collect(),
    })
}
