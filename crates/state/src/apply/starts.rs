//! Starts attempts, either one placement at a time or a whole gang at once.

use allot_model::{AttemptId, Event, JobId, Name, NodeId, NominationId, Resources, TaskId};

use super::Applier;
use crate::resource_usage::{UsageChange, UsageKind};
use crate::{Attempt, Claim, Device, Job, Node, Stale, State, TaskPlacement};

/// A pool's name and capacity.
type Pool<'a> = (&'a Name, &'a Resources);

impl State {
    /// Checks that the job's group may use the node, and returns the job, the node and its pool.
    pub(super) fn check_eligible(
        &self,
        job: JobId,
        group: u32,
        node: NodeId,
    ) -> Result<(&Job, &Node, Pool<'_>), Stale> {
        let job = self.jobs.get(job).filter(|job| job.admitted && (group as usize) < job.groups.len());
        let job = job.ok_or(Stale::NotWaiting)?;
        let node = self.nodes.get(node).filter(|node| node.is_schedulable()).ok_or(Stale::NodeNotReady)?;
        ensure!(self.is_open(&node.spec.pool, job), Stale::WrongPool);
        ensure!(node.spec.passes(&self.filter(job, group)), Stale::SelectorMismatch);
        Ok((job, node, self.nodes.pools().get_key_value(&node.spec.pool).ok_or(Stale::NodeNotReady)?))
    }

    /// Whether two consecutive parts of a decision are for the same gang.
    pub(super) fn in_one_gang(&self, a: TaskPlacement, b: TaskPlacement) -> bool {
        let gang = || self.jobs.get(a.job)?.spec.gang_of(a.group);
        a.job == b.job && gang().is_some_and(|gang| gang.contains(&b.group))
    }

    /// Checks that a single placement, or all the placements of a gang, would be accepted.
    pub fn check_start(&self, placements: &[TaskPlacement]) -> Result<(), Stale> {
        self.check_budgets(placements, self)?;
        self.check_fit(placements)
    }

    /// Checks everything about a start but its budgets.
    pub(super) fn check_fit(&self, placements: &[TaskPlacement]) -> Result<(), Stale> {
        self.check_gang(placements)?;
        match placements {
            [placement] => self.check_placement(*placement),
            _ => Applier { state: &mut self.clone(), events: &mut Vec::new() }.start_each(placements),
        }
    }

    /// Checks that a gang starts with all its tasks, in one pool, and on nodes with one value of its `within` label.
    pub(super) fn check_gang(&self, placements: &[TaskPlacement]) -> Result<(), Stale> {
        let first = placements.first().ok_or(Stale::NotWaiting)?;
        let job = self.jobs.get(first.job).ok_or(Stale::NotWaiting)?;
        let Some(mut gang) = job.spec.gang_of(first.group) else { return Ok(()) };
        let is_nominated = first.nomination.is_some();
        let is_whole = gang.all(|group| {
            let in_group = placements.iter().filter(|placement| placement.group == group);
            let count: u64 = in_group.map(|placement| u64::from(placement.count)).sum();
            count == u64::from(job.spec.groups[group as usize].count)
                && (is_nominated || count == u64::from(job.groups[group as usize].startable()))
        });
        let pool = |placement: &TaskPlacement| self.nodes.get(placement.node).map(|node| &node.spec.pool);
        let is_like_first =
            |other: &TaskPlacement| other.nomination.is_some() == is_nominated && pool(other) == pool(first);
        ensure!(is_whole && placements.iter().all(is_like_first), Stale::PartOfAGang);
        if let Some(label) = job.spec.within_of(first.group) {
            let domain =
                |placement: &TaskPlacement| self.nodes.get(placement.node)?.spec.labels.get(&**label);
            ensure!(placements.iter().all(|other| domain(other) == domain(first)), Stale::SelectorMismatch);
        }
        Ok(())
    }

    /// Checks a placement again, because the state may have changed since it was planned.
    fn check_placement(&self, placement: TaskPlacement) -> Result<(), Stale> {
        let TaskPlacement { count, devices, nomination, .. } = placement;
        let (job, node, pool) = self.check_eligible(placement.job, placement.group, placement.node)?;
        let group = &job.groups[placement.group as usize];
        let request = &job.spec.groups[placement.group as usize].request;
        let mut amount = Resources::ZERO;
        amount.add_times(request, count.into());
        let (slots, free) = match nomination {
            Some(id) => self.free_for_nomination(placement, id, node)?,
            None if (1..=group.startable()).contains(&count) => (node.free_slots(), node.free()),
            None => return Err(Stale::NotWaiting),
        };
        let owns_devices =
            node.nominations.iter().any(|own| Some(own.id) == nomination && own.devices == devices);
        let available = if owns_devices { Device::idle } else { Device::free };
        let fits = count as usize <= slots
            && amount.fits_in(&free)
            && node.gpus.can_give(devices, request, &node.spec.capacity, available)
            && (devices == 0 || count <= 1);
        ensure!(fits, Stale::InsufficientResources);
        // Nominations count against a cap for ordinary placements, but not for each other.
        self.queues.check_caps(job, pool, &amount, |used| {
            if nomination.is_some() { used.live.clone() } else { used.live.plus(&used.nominated) }
        })
    }

    /// The task slots and resources on `node` that a placement with nomination `id` may use.
    fn free_for_nomination(
        &self,
        placement: TaskPlacement,
        id: NominationId,
        node: &Node,
    ) -> Result<(usize, Resources), Stale> {
        let (nominated, nomination) =
            self.nodes.nomination(placement.job, id).ok_or(Stale::NominationGone)?;
        ensure!(nomination.group == placement.group && placement.count == 1, Stale::NominationGone);
        if nominated.id == node.id {
            return Ok((node.slots().saturating_sub(node.attempts.len()), node.free_before(Some(id))));
        }
        ensure!(nominated.spec.pool == node.spec.pool, Stale::WrongPool);
        Ok((node.free_slots(), node.free()))
    }
}

impl Applier<'_> {
    /// Applies a single placement, or all the placements of a gang. If one of a gang's fails, none takes
    /// effect.
    pub(super) fn start(&mut self, placements: &[TaskPlacement]) -> Result<(), Stale> {
        self.state.check_gang(placements)?;
        let undo = (placements.len() > 1).then(|| (self.state.clone(), self.events.len()));
        let outcome = self.start_each(placements);
        if let Some((state, events)) = undo.filter(|_| outcome.is_err()) {
            *self.state = state;
            self.events.truncate(events);
        }
        outcome?;
        if let Some(first) = placements.first() {
            self.clear_gang(first.job);
        }
        Ok(())
    }

    fn start_each(&mut self, placements: &[TaskPlacement]) -> Result<(), Stale> {
        placements.iter().try_for_each(|placement| self.start_one(*placement))
    }

    fn start_one(&mut self, placement: TaskPlacement) -> Result<(), Stale> {
        self.state.check_placement(placement)?;
        let used = placement.nomination.and_then(|id| self.state.remove_nomination(placement.job, id));
        self.start_unchecked(placement, used.map(|nomination| nomination.claim))
    }

    /// Starts the tasks without checking that they fit.
    pub(super) fn start_unchecked(
        &mut self,
        placement: TaskPlacement,
        claim: Option<Claim>,
    ) -> Result<(), Stale> {
        let TaskPlacement { job: id, group, node, count, devices, .. } = placement;
        let state = &mut *self.state;
        let node_name = state.nodes.get(node).ok_or(Stale::NodeNotReady)?.spec.name.clone();
        let cost_rate = state.cost_rate_on(id, group, node);
        let template =
            Attempt { node, started_at: state.clock, claim, devices, cost_rate, ..Attempt::default() };
        let job = state.jobs.get_mut(id).ok_or(Stale::NotWaiting)?;
        let before = job.counts();
        // The order in which a gang's members start decides their ranks.
        let is_suspect = job.suspect_nodes.is_avoided(node) && job.spec.gang_of(group).is_none();
        let tasks = &mut job.groups[group as usize];
        let spec = &job.spec.groups[group as usize];
        for (index, number) in (0..count).map_while(|_| tasks.start(&template, is_suspect)) {
            let attempt = AttemptId { task: TaskId { job: id, group, index }, number };
            state.nodes.attach(node, attempt, None);
            self.events.push(Event::TaskStarted {
                attempt,
                group: spec.name.clone(),
                node: node_name.clone(),
            });
        }
        state.nodes.note_cached_blobs(node, spec.inputs());
        job.slip.take_if(|slip| slip.group == group);
        job.started_at.get_or_insert(state.stamp);
        state.update_usage(id, group, (node, devices), UsageChange::Add(UsageKind::Live, count));
        state.meter_start(id, group, &template, count);
        self.recount(id, before);
        Ok(())
    }
}
