//! Attempts starting: one run at a time, or a whole gang.

use allot_model::{AttemptId, Event, JobId, Name, NodeId, NominationId, Resources, TaskId};

use super::Step;
use crate::resource_usage::{Entry, Stake};
use crate::{Claim, Device, Job, Node, ResourceUsage, Stale, State, TaskPlacement};

/// A pool's name and capacity.
type Pool<'a> = (&'a Name, &'a Resources);

impl State {
    /// A job, and a node that one of its groups may use.
    pub(super) fn site(
        &self,
        job: JobId,
        group: u32,
        node: NodeId,
    ) -> Result<(&Job, &Node, Pool<'_>), Stale> {
        let job = self.jobs.get(job).filter(|job| job.admitted && (group as usize) < job.groups.len());
        let job = job.ok_or(Stale::NotWaiting)?;
        let node = self.nodes.get(node).filter(|node| node.is_schedulable()).ok_or(Stale::NodeNotReady)?;
        if !self.is_open(&node.spec.pool, job) {
            return Err(Stale::WrongPool);
        }
        if !node.spec.passes(&self.filter(job, group)) {
            return Err(Stale::Unmatched);
        }
        Ok((job, node, self.nodes.pools().get_key_value(&node.spec.pool).ok_or(Stale::NodeNotReady)?))
    }

    /// Whether two parts of a decision that follow each other are for one gang.
    pub(super) fn in_one_gang(&self, a: TaskPlacement, b: TaskPlacement) -> bool {
        let gang = || self.jobs.get(a.job)?.spec.gang_of(a.group);
        a.job == b.job && gang().is_some_and(|gang| gang.contains(&b.group))
    }

    /// Whether the runs, which are one or a gang's, would all be accepted.
    pub fn check_start(&self, runs: &[TaskPlacement]) -> Result<(), Stale> {
        self.check_whole(runs)?;
        match runs {
            [run] => self.check_run(*run),
            _ => Step { state: &mut self.clone(), events: &mut Vec::new() }.start_each(runs),
        }
    }

    /// A gang starts with all its tasks, in one pool.
    pub(super) fn check_whole(&self, runs: &[TaskPlacement]) -> Result<(), Stale> {
        let first = runs.first().ok_or(Stale::NotWaiting)?;
        let job = self.jobs.get(first.job).ok_or(Stale::NotWaiting)?;
        let Some(mut gang) = job.spec.gang_of(first.group) else { return Ok(()) };
        let is_whole = gang.all(|group| {
            let count: u64 =
                runs.iter().filter(|run| run.group == group).map(|run| u64::from(run.count)).sum();
            count == u64::from(job.spec.groups[group as usize].count)
                && runs.iter().all(|run| run.nomination.is_some() == first.nomination.is_some())
                && (first.nomination.is_some() || count == u64::from(job.groups[group as usize].startable()))
        });
        let pool = |run: &TaskPlacement| self.nodes.get(run.node).map(|node| &node.spec.pool);
        (is_whole && runs.iter().all(|run| pool(run) == pool(first))).then_some(()).ok_or(Stale::PartOfAGang)
    }

    /// Checks a run again, since the state may have moved on while it was planned.
    fn check_run(&self, run: TaskPlacement) -> Result<(), Stale> {
        let (job, node, pool) = self.site(run.job, run.group, run.node)?;
        let group = &job.groups[run.group as usize];
        let request = &job.spec.groups[run.group as usize].request;
        let mut amount = Resources::ZERO;
        amount.add_times(request, run.count.into());
        let (slots, room) = match run.nomination {
            Some(hold) => self.room_for_hold(run, hold, node)?,
            None if (1..=group.startable()).contains(&run.count) => (node.free_slots(), node.free()),
            None => return Err(Stale::NotWaiting),
        };
        let has_them_held = node
            .nominations
            .iter()
            .any(|hold| Some(hold.id) == run.nomination && hold.devices == run.devices);
        let of_device = if has_them_held { Device::idle } else { Device::free };
        if run.count as usize > slots
            || !amount.fits_in(&room)
            || !node.gpus.can_give(run.devices, request, &node.spec.capacity, of_device)
            || run.devices != 0 && run.count > 1
        {
            return Err(Stale::InsufficientResources);
        }
        // Holds keep their part of a cap from ordinary runs, but not from each other.
        let counted = |used: &ResourceUsage| {
            if run.nomination.is_some() { used.live.clone() } else { used.live.plus(&used.nominated) }
        };
        self.queues.cap_passed(job, pool, &amount, counted).map_or(Ok(()), |queue| Err(Stale::OverCap(queue)))
    }

    fn room_for_hold(
        &self,
        run: TaskPlacement,
        id: NominationId,
        node: &Node,
    ) -> Result<(usize, Resources), Stale> {
        match self.nodes.nomination(run.job, id).filter(|(_, hold)| hold.group == run.group && run.count == 1)
        {
            Some((home, _)) if home.id == node.id => {
                Ok((node.slots().saturating_sub(node.attempts.len()), node.free_before(Some(id))))
            }
            Some((home, _)) if home.spec.pool == node.spec.pool => Ok((node.free_slots(), node.free())),
            Some(_) => Err(Stale::WrongPool),
            None => Err(Stale::NominationGone),
        }
    }
}

impl Step<'_> {
    /// Takes one run, or all of a gang's or none.
    pub(super) fn start(&mut self, runs: &[TaskPlacement]) -> Result<(), Stale> {
        self.state.check_whole(runs)?;
        let undo = (runs.len() > 1).then(|| (self.state.clone(), self.events.len()));
        let outcome = self.start_each(runs);
        if let Some((state, events)) = undo.filter(|_| outcome.is_err()) {
            *self.state = state;
            self.events.truncate(events);
        }
        outcome.map(|()| runs.iter().take(1).for_each(|run| self.disband(run.job)))
    }

    fn start_each(&mut self, runs: &[TaskPlacement]) -> Result<(), Stale> {
        runs.iter().try_for_each(|run| self.start_one(*run))
    }

    fn start_one(&mut self, run: TaskPlacement) -> Result<(), Stale> {
        self.state.check_run(run)?;
        let claim =
            run.nomination.and_then(|hold| self.state.remove_hold(run.job, hold)).map(|hold| hold.claim);
        self.begin(run, claim)
    }

    /// With no check of room.
    pub(super) fn begin(&mut self, run: TaskPlacement, claim: Option<Claim>) -> Result<(), Stale> {
        let state = &mut *self.state;
        let node = state.nodes.get(run.node).ok_or(Stale::NodeNotReady)?.spec.clone();
        let job = state.jobs.get_mut(run.job).ok_or(Stale::NotWaiting)?;
        let before = job.counts();
        let group = &mut job.groups[run.group as usize];
        let spec = &job.spec.groups[run.group as usize];
        for (index, number) in (0..run.count).map_while(|_| group.start(run, claim, state.clock)) {
            let attempt = AttemptId { task: TaskId { job: run.job, group: run.group, index }, number };
            state.nodes.attach(run.node, attempt, None);
            self.events.push(Event::TaskStarted {
                attempt,
                group: spec.name.clone(),
                node: node.name.clone(),
            });
        }
        state.nodes.cached_blobs(run.node, spec.inputs());
        job.started_at.get_or_insert(state.stamp);
        state.book(run.job, run.group, (run.node, run.devices), Entry::Add(Stake::Live, run.count));
        self.recount(run.job, before);
        Ok(())
    }
}
