//! Compares the servers' desired state with the keeper's actual state. This module does no I/O.
//!
//! The agent pulls requests and exits from the reconciler only when it can send them, so a slow keeper or server
//! makes no queue grow. The cost of a change is proportional to the number of attempts in it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use allot_api::proto;
use allot_model::{AttemptId, End, Spent, StartFailure, limits};

use super::desired_state::{Desired, DesiredState};
use super::launch::Launcher;
use crate::protocol::{Inputs, KeeperRequest, KeeperState, Revision, Stop};
use crate::transfer::{Prepared, Progress, TransferStep, has_parent_component, was_stopped};
use crate::uptime::Uptime;

#[derive(Default)]
pub struct Reconciler {
    /// The newest revision that any agent of this directory has acted on.
    observed: Revision,
    observed_by_keeper: Revision,
    /// `None` until the first desired state arrives, so that an agent that knows nothing yet stops nothing.
    desired: Option<BTreeMap<AttemptId, Desired>>,
    lost: bool,
    /// When the newest heartbeat that a leader has answered was sent.
    renewed: Option<Uptime>,
    renewed_for_keeper: Option<Uptime>,
    /// The keeper's attempts, as they will be once it has read the queued requests.
    actual: BTreeMap<AttemptId, Actual>,
    spent: BTreeMap<AttemptId, Spent>,
    /// The attempts that may need a request or a transfer step.
    dirty: BTreeSet<AttemptId>,
    /// The live attempts that are not in the desired state, typically because a network partition led the servers to
    /// run their tasks elsewhere.
    superseded: BTreeSet<AttemptId>,
    /// The ended attempts that are still in the desired state, and are due in the next heartbeat.
    unreported: BTreeSet<AttemptId>,
    /// The attempts that have files, or an account or a `workdir` to be looked up.
    stages: BTreeMap<AttemptId, Stage>,
    transfer_steps: Vec<(AttemptId, TransferStep)>,
}

/// The stage of an attempt's transfers. The attempt starts only when `Ready`, and is reported only when `Finished`.
enum Stage {
    Preparing,
    Ready(Prepared),
    /// The value is the last stop that the transfer has been told of.
    Finishing(Option<Stop>),
    Finished(End),
    Dropping,
}

impl Stage {
    /// The stage of an attempt that an earlier agent sent to the keeper.
    fn recovered() -> Self {
        Self::Ready(Inputs::Staged { mounts: Vec::new() }.into())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Actual {
    /// The value is the time limit that this agent has sent for the attempt, in milliseconds.
    Running(Option<u64>),
    Stopping(Stop),
    Superseded,
    Ended(End),
}

impl Actual {
    fn is_live(self) -> bool {
        !matches!(self, Self::Ended(_))
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "its desired state is older than one already seen; if this node has been with another copy of the cluster, \
     stop its tasks and empty its directory"
)]
pub struct StaleRevision;

impl Reconciler {
    /// `recovered` lists the attempts that have a transfer from the previous agent. A transfer continues only if the
    /// keeper knows its attempt, since it may be half staged otherwise.
    pub fn new(recovered: Vec<AttemptId>, keeper: &KeeperState) -> Self {
        let mut this = Self::default();
        for id in recovered {
            if keeper.attempts.iter().any(|(known, _)| *known == id) {
                this.stages.insert(id, Stage::recovered());
            } else {
                this.stages.insert(id, Stage::Dropping);
                this.transfer_steps.push((id, TransferStep::Drop));
            }
        }
        this
    }

    /// Replaces the actual state with the keeper's report. Any request that the keeper never read is sent again.
    pub fn sync_with_keeper(&mut self, state: KeeperState) {
        self.observed = self.observed.max(state.observed);
        self.observed_by_keeper = state.observed;
        self.renewed_for_keeper = None;
        let actual = |(id, end): (_, Option<End>)| (id, end.map_or(Actual::Running(None), Actual::Ended));
        self.actual = state.attempts.into_iter().map(actual).collect();
        self.spent = state.spent;
        self.mark_all_dirty();
    }

    pub fn check(&self, revision: Revision) -> Result<(), StaleRevision> {
        if revision < self.observed { Err(StaleRevision) } else { Ok(()) }
    }

    /// The revision must have passed [`Self::check`], and a delta must follow the previous revision.
    pub fn apply(&mut self, state: DesiredState) {
        self.observed = state.revision;
        self.lost = state.lost;
        if state.base.is_none() {
            self.desired = Some(state.assigned.into_iter().collect());
            self.mark_all_dirty();
            return;
        }
        for (id, wanted) in state.assigned {
            self.desired.get_or_insert_default().insert(id, wanted);
            self.mark_dirty(id);
        }
        for id in state.removed {
            self.desired.get_or_insert_default().remove(&id);
            self.mark_dirty(id);
        }
    }

    pub fn renew(&mut self, sent_at: Uptime) {
        self.renewed = self.renewed.max(Some(sent_at));
        let unstarted =
            self.desired.iter().flat_map(BTreeMap::keys).filter(|id| !self.actual.contains_key(id));
        self.dirty.extend(unstarted);
    }

    /// Requires half of the lease to be left. With less, the attempt could be stopped before the next renewal
    /// arrives.
    fn has_lease_for(&self, group: &proto::Group) -> bool {
        let half = group.lease_ms.map(|length| Duration::from_millis(length / 2));
        half.is_none_or(|half| self.renewed.is_some_and(|renewed| Uptime::now() < renewed + half))
    }

    /// Returns the group of an attempt that is to run.
    pub fn group_of(&self, id: AttemptId) -> Option<&proto::Group> {
        match self.desired.as_ref()?.get(&id)? {
            Desired::Run(assignment) => Some(&assignment.group),
            Desired::Keep | Desired::Delay | Desired::Stop(_) => None,
        }
    }

    /// Whether the attempt is to run a command here, and has not gone to the keeper yet.
    pub fn is_yet_to_start(&self, id: AttemptId) -> bool {
        let is_wanted = match self.desired.as_ref().and_then(|desired| desired.get(&id)) {
            Some(Desired::Run(assignment)) => assignment.group.launch.is_some(),
            Some(Desired::Delay) => true,
            Some(Desired::Keep | Desired::Stop(_)) | None => false,
        };
        is_wanted && !self.actual.contains_key(&id)
    }

    pub fn measured(&mut self, id: AttemptId, spent: Spent) {
        self.spent.insert(id, spent);
    }

    pub fn ended(&mut self, id: AttemptId, end: End) {
        self.actual.insert(id, Actual::Ended(end));
        self.mark_dirty(id);
        // A later attempt of the task may have been waiting for this.
        let successors = self.desired.iter().flat_map(|desired| desired.range(same_task(id)));
        self.dirty.extend(successors.map(|(id, _)| *id));
    }

    pub fn progressed(&mut self, id: AttemptId, progress: Progress) {
        match (progress, self.stages.get_mut(&id)) {
            (Progress::Prepared(prepared), Some(stage @ Stage::Preparing)) => *stage = Stage::Ready(prepared),
            (Progress::Finished(end), Some(stage @ Stage::Finishing(_))) => *stage = Stage::Finished(end),
            (Progress::Dropped, _) => _ = self.stages.remove(&id),
            // A later step has made this progress obsolete.
            _ => return,
        }
        self.mark_dirty(id);
    }

    pub fn take_transfer_steps(&mut self) -> Vec<(AttemptId, TransferStep)> {
        std::mem::take(&mut self.transfer_steps)
    }

    /// Returns the next transfer step that an attempt needs, and its stage after that step.
    fn next_step(&self, id: AttemptId, launcher: &Launcher) -> Option<(TransferStep, Stage)> {
        match (self.desired.as_ref()?.get(&id), self.actual.get(&id), self.stages.get(&id)) {
            (_, _, Some(Stage::Dropping)) => None,
            (Some(Desired::Run(assignment)), None, None) => {
                if let Some((kind, why)) = &assignment.failure {
                    return Some((TransferStep::Refuse(*kind, why.clone()), Stage::Preparing));
                }
                let group = assignment.for_task(id.task.index);
                let launch = group.launch.as_ref()?;
                let needs_preparing = !launch.inputs.is_empty()
                    || saves_files(launch)
                    || !launcher.accounts.is_common(&group)
                    || launch.workdir.as_deref().is_some_and(has_parent_component);
                if !needs_preparing {
                    return None;
                }
                Some((TransferStep::Prepare(group, assignment.earlier), Stage::Preparing))
            }
            (_, Some(_), None) if self.must_save_files(id) => Some((TransferStep::Adopt, Stage::recovered())),
            (Some(_), Some(&Actual::Ended(end)), Some(stage @ (Stage::Preparing | Stage::Ready(_)))) => {
                let was_ready = matches!(stage, Stage::Ready(Prepared { inputs: Inputs::Staged { .. }, .. }));
                // A keeper measures every attempt that it ran, unless the keeper died.
                let has_run =
                    was_ready && (!was_stopped(end) || end == End::NodeLost || self.spent.contains_key(&id));
                Some((TransferStep::Finish { end, has_run }, Stage::Finishing(None)))
            }
            (Some(Desired::Stop(stop)), _, Some(Stage::Finishing(told))) if *told != Some(*stop) => {
                Some((TransferStep::Stop(*stop), Stage::Finishing(Some(*stop))))
            }
            (None, None | Some(Actual::Ended(_)), Some(_)) => Some((TransferStep::Drop, Stage::Dropping)),
            _ => None,
        }
    }

    fn must_save_files(&self, id: AttemptId) -> bool {
        self.group_of(id).and_then(|group| group.launch.as_ref()).is_some_and(saves_files)
    }

    /// Returns the exit reason to report, once the attempt has ended and its files are dealt with.
    fn result(&self, id: AttemptId) -> Option<End> {
        match (self.actual.get(&id)?, self.stages.get(&id)) {
            (Actual::Ended(end), None) if !self.must_save_files(id) => Some(*end),
            (Actual::Ended(_), Some(Stage::Finished(end))) => Some(*end),
            _ => None,
        }
    }

    pub fn next_request(&mut self, launcher: &Launcher) -> Option<KeeperRequest> {
        loop {
            // A renewal resumes paused attempts, so it follows the requests for live attempts, which may stop them.
            // It precedes the starts, which need it.
            let is_renewal_due = self.renewed_for_keeper < self.renewed;
            let is_live = |id: &AttemptId| self.actual.get(id).is_some_and(|actual| actual.is_live());
            let Some(id) = self.dirty.iter().copied().find(|id| !is_renewal_due || is_live(id)) else {
                self.renewed_for_keeper = self.renewed;
                return self.renewed.filter(|_| is_renewal_due).map(KeeperRequest::RenewLeases);
            };
            // The revision goes first, so that no later agent can undo a request because of an older desired state.
            if self.observed_by_keeper < self.observed {
                self.observed_by_keeper = self.observed;
                return Some(KeeperRequest::Observed(self.observed));
            }
            self.dirty.remove(&id);
            while let Some((step, stage)) = self.next_step(id, launcher) {
                self.transfer_steps.push((id, step));
                self.stages.insert(id, stage);
            }
            if let Some((request, actual)) = self.decide(id, launcher) {
                if let Some(actual) = actual {
                    self.actual.insert(id, actual);
                } else {
                    self.actual.remove(&id);
                    self.spent.remove(&id);
                }
                return Some(request);
            }
        }
    }

    /// Returns the request that an attempt needs, and its actual state after that request.
    fn decide(&self, id: AttemptId, launcher: &Launcher) -> Option<(KeeperRequest, Option<Actual>)> {
        let stopping = |stop| (KeeperRequest::Stop(id, stop), Some(Actual::Stopping(stop)));
        match (self.desired.as_ref()?.get(&id), self.actual.get(&id).copied()) {
            (Some(Desired::Run(assignment)), None) if !launcher.gpus.can_give(assignment.devices) => {
                Some(stopping(Stop {
                    end: End::CouldNotStart(StartFailure::NodeFault),
                    grace: Duration::ZERO,
                }))
            }
            (Some(Desired::Run(assignment)), None) => {
                let group = &assignment.for_task(id.task.index);
                // An attempt with no command only reserves resources.
                let launch = group.launch.as_ref()?;
                let prepared = match self.stages.get(&id) {
                    None => Inputs::None.into(),
                    // An assignment that must fail has no values, whatever an earlier one has prepared.
                    Some(Stage::Ready(prepared)) => match &assignment.failure {
                        Some((kind, why)) => Inputs::Failed(*kind, why.clone()).into(),
                        None => prepared.clone(),
                    },
                    Some(_) => return None,
                };
                let no_other_attempt = !self.actual.range(same_task(id)).any(|(_, other)| other.is_live());
                (no_other_attempt && self.has_lease_for(group) && !assignment.awaits_gang_ports()).then(
                    || {
                        let script = prepared.script.clone();
                        let mut spec = launcher.spec(id, assignment, group, launch, prepared);
                        if let Some(script) = script
                            && let Some(argument) = spec.command.get_mut(script.position)
                        {
                            *argument = script.path;
                        }
                        (KeeperRequest::Start(id, spec.into()), Some(Actual::Running(group.time_limit_ms)))
                    },
                )
            }
            (Some(Desired::Run(assignment)), Some(Actual::Running(given))) => {
                let limit = assignment.group.time_limit_ms.filter(|limit| Some(*limit) != given)?;
                let request = KeeperRequest::SetTimeLimit(id, Duration::from_millis(limit));
                Some((request, Some(Actual::Running(Some(limit)))))
            }
            (Some(Desired::Keep), None) => Some(stopping(Stop { end: End::NodeLost, grace: Duration::ZERO })),
            (Some(Desired::Delay), _)
            | (Some(Desired::Run(..) | Desired::Keep), Some(_))
            | (Some(_), Some(Actual::Ended(_))) => None,
            (Some(&Desired::Stop(stop)), now) => {
                (now != Some(Actual::Stopping(stop))).then(|| stopping(stop))
            }
            (None, Some(Actual::Running(_) | Actual::Stopping(_))) => {
                Some((KeeperRequest::StopSuperseded(id), Some(Actual::Superseded)))
            }
            (None, Some(Actual::Ended(_))) => Some((KeeperRequest::Forget(id), None)),
            (None, Some(Actual::Superseded) | None) => None,
        }
    }

    /// Returns the index of the current desired state, once every superseded attempt is gone.
    pub fn settled(&self) -> Option<u64> {
        (self.desired.is_some() && self.superseded.is_empty()).then_some(self.observed.index)
    }

    /// Whether the node has been declared lost. It then gets no work until its superseded attempts are gone.
    pub fn is_lost(&self) -> bool {
        self.lost
    }

    /// Whether no attempt is live, or queued to start.
    pub fn is_idle(&self) -> bool {
        !self.actual.values().any(|actual| actual.is_live())
    }

    /// A mask of the GPUs that live attempts may have. It is all of them, if some attempt's are not known.
    pub fn gpus_in_use(&self) -> u64 {
        let live = self.actual.iter().filter(|(_, actual)| actual.is_live());
        live.fold(0, |mask, (id, _)| match self.desired.as_ref().and_then(|desired| desired.get(id)) {
            Some(Desired::Run(assignment)) => mask | assignment.devices,
            _ => u64::MAX,
        })
    }

    pub fn has_exits(&self) -> bool {
        !self.unreported.is_empty()
    }

    pub fn take_exits(&mut self) -> Vec<proto::Exit> {
        let ids: Vec<_> =
            std::iter::from_fn(|| self.unreported.pop_first()).take(limits::TASKS_PER_NODE).collect();
        let exit = |id: AttemptId| {
            Some(proto::Exit {
                attempt: Some(id.into()),
                end: Some(self.result(id)?.into()),
                spent: self.spent.get(&id).copied().map(Into::into),
                log: None,
            })
        };
        ids.into_iter().filter_map(exit).collect()
    }

    /// Queues again every exit that the desired state does not reflect yet.
    pub fn repeat_exits(&mut self) {
        let Some(desired) = &self.desired else { return };
        let ended = self.actual.iter().filter(|(id, actual)| !actual.is_live() && desired.contains_key(id));
        let ended: Vec<_> = ended.map(|(id, _)| *id).filter(|id| self.result(*id).is_some()).collect();
        self.unreported.extend(ended);
    }

    fn mark_all_dirty(&mut self) {
        self.dirty.clear();
        self.superseded.clear();
        self.unreported.clear();
        let desired = self.desired.iter().flat_map(BTreeMap::keys);
        for id in desired.chain(self.actual.keys()).chain(self.stages.keys()).copied().collect::<Vec<_>>() {
            self.mark_dirty(id);
        }
    }

    fn mark_dirty(&mut self, id: AttemptId) {
        let Some(desired) = self.desired.as_ref().map(|desired| desired.contains_key(&id)) else { return };
        let live = self.actual.get(&id).map(|actual| actual.is_live());
        set_membership(&mut self.dirty, id, desired || live.is_some() || self.stages.contains_key(&id));
        set_membership(&mut self.superseded, id, !desired && live == Some(true));
        let has_result = self.result(id).is_some();
        set_membership(&mut self.unreported, id, desired && has_result);
    }
}

fn saves_files(launch: &proto::Launch) -> bool {
    !launch.outputs.is_empty() || !launch.checkpoints.is_empty()
}

fn set_membership(set: &mut BTreeSet<AttemptId>, id: AttemptId, member: bool) {
    if member {
        set.insert(id);
    } else {
        set.remove(&id);
    }
}

fn same_task(id: AttemptId) -> RangeInclusive<AttemptId> {
    AttemptId { number: 0, ..id }..=AttemptId { number: u32::MAX, ..id }
}
