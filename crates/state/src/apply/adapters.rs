//! An adapter's tenure, and the moves that it makes during one.

use std::sync::Arc;

use allot_model::{
    Application, AttemptId, Demand, End, Event, Identity, JobId, JobSpec, MirroredNode, Move, Name,
};

use super::Step;
use super::requests::is_sound_job;

use crate::{
    AdapterChange, AdapterLease, CommandResult, Group, Job, Node, NodeSpec, NodeStatus, ReadyPeriod,
    Rejection, Reply, Stale, StopCause, TaskPlacement, device_count,
};

const FROZEN: &str = "its adapter has gone";

impl Step<'_> {
    pub(super) fn change_adapter(
        &mut self,
        author: &Identity,
        holder: u64,
        change: AdapterChange,
    ) -> CommandResult {
        let adapter = author.adapter().ok_or(Rejection::WrongRole)?;
        let tenure = self.state.check_adapter_lease(&adapter, holder);
        match change {
            AdapterChange::Attach if tenure.is_ok() => {}
            AdapterChange::Attach if self.state.adapter_lease(&adapter).is_some() => {
                return Err(Rejection::AdapterBusy(adapter));
            }
            AdapterChange::Attach => {
                let spell = ReadyPeriod { node: self.state.nodes.spare_id(), since: self.state.index };
                self.state
                    .adapter_leases
                    .insert(adapter.clone(), AdapterLease { ready_period: spell, holder });
                self.set_frozen(&adapter, false);
                self.events.push(Event::AdapterAttached { adapter });
            }
            AdapterChange::Detach => tenure.map(|_| self.depose(adapter))?,
            AdapterChange::Operations(moves) => {
                tenure?;
                let refused = moves
                    .into_iter()
                    .zip(0..)
                    .filter_map(|(step, at)| Some((at, self.take_move(author, &adapter, step).err()?)));
                return Ok(Reply::OperationsApplied { refused: refused.collect() });
            }
        }
        Ok(Reply::Done)
    }

    pub(super) fn lose_adapter(&mut self, spell: ReadyPeriod) -> Result<(), Stale> {
        let silent = self
            .state
            .adapter_leases()
            .find(|(_, tenure)| tenure.ready_period == spell)
            .map(|(name, _)| name.clone());
        silent.map(|adapter| self.depose(adapter)).ok_or(Stale::ReadyPeriodOver)
    }

    /// The other system runs on without it, so nothing ends.
    fn depose(&mut self, adapter: Name) {
        self.state.adapter_leases.remove(&adapter);
        self.set_frozen(&adapter, true);
        self.events.push(Event::AdapterGone { adapter });
    }

    fn set_frozen(&mut self, adapter: &Name, frozen: bool) {
        for node in self.state.nodes.all().clone().values().filter(|node| node.is_of(adapter)) {
            self.release_holds(node);
            self.state.nodes.set_fault(node.id, frozen.then(|| FROZEN.into()));
        }
    }

    fn take_move(&mut self, author: &Identity, adapter: &Name, step: Move) -> Result<(), Rejection> {
        match step {
            Move::Mirror(node) => self.mirror(adapter, node)?,
            Move::Unmirror(name) => self.unmirror(&*self.own_node(adapter, &name)?, adapter.clone())?,
            Move::Open(application, demand) => self.open(author, adapter, &application, &demand)?,
            Move::Resize(job, demand) => self.resize(adapter, &*self.own_job(adapter, job)?, &demand)?,
            Move::Adopt { job, group, node } => {
                self.adopt(&*self.own_job(adapter, job)?, group, &*self.own_node(adapter, &node)?)?
            }
            Move::End(id, end) => {
                let node = self.own_job(adapter, id.task.job)?.attempt(id).map(|attempt| attempt.node);
                node.into_iter().for_each(|node| self.end_attempt(node, id, end));
            }
            Move::Protect(id, protected) => {
                self.own_job(adapter, id.task.job).map(|_| self.protect(id, protected))?
            }
            Move::Close(job) => self.close(&*self.own_job(adapter, job)?),
        }
        Ok(())
    }

    fn own_node(&self, adapter: &Name, name: &Name) -> Result<Arc<Node>, Rejection> {
        let node = self.state.nodes.named(name).filter(|node| node.is_of(adapter));
        node.cloned().ok_or_else(|| Rejection::NoSuchNode(name.clone()))
    }

    fn own_job(&self, adapter: &Name, id: JobId) -> Result<Arc<Job>, Rejection> {
        let job = self.state.jobs.get(id).filter(|job| job.is_live() && job.is_driven_by(adapter));
        job.cloned().ok_or(Rejection::NoSuchJob(id.into()))
    }

    fn mirror(&mut self, adapter: &Name, node: MirroredNode) -> Result<(), Rejection> {
        let spec = NodeSpec::mirroring(node, adapter);
        let Some(known) = self.state.nodes.named(&spec.name).cloned() else {
            return self.join(spec).map(drop);
        };
        if !known.is_of(adapter) {
            return Err(Rejection::NameInUse(spec.name));
        }
        if !spec.capacity.is_sound() {
            return Err(Rejection::Malformed);
        }
        if known.spec.pool != spec.pool {
            // The adapter adopts them again, in the new pool.
            self.end_all_on(&known, End::Released);
        } else if known.spec.outdates_holds(&spec) {
            self.release_holds(&known);
        }
        // With no event, since it changes whenever others' work comes or goes.
        self.state.nodes.enrol(spec, NodeStatus::Ready { since: self.state.index });
        self.next_generation();
        Ok(())
    }

    pub(super) fn unmirror(&mut self, node: &Node, by: Name) -> Result<(), Rejection> {
        self.end_all_on(node, End::NodeLost);
        self.state.nodes.get(node.id).cloned().map_or(Ok(()), |node| self.remove(&node, by))
    }

    fn end_all_on(&mut self, node: &Node, end: End) {
        self.release_holds(node);
        node.attempts.keys().for_each(|attempt| self.end_attempt(node.id, *attempt, end));
    }

    fn open(
        &mut self,
        author: &Identity,
        adapter: &Name,
        application: &Application,
        demand: &Demand,
    ) -> Result<(), Rejection> {
        if let Some(job) = self.state.driven_with_key(adapter, &application.key) {
            return Err(Rejection::KeyInUse { key: application.key.clone(), job: job.id });
        }
        if application.owner.role != allot_model::Role::User {
            return Err(Rejection::Malformed);
        }
        self.submit(author, &application.owner, application.spec(demand, adapter).into()).map(drop)
    }

    fn resize(&mut self, adapter: &Name, job: &Job, demand: &Demand) -> Result<(), Rejection> {
        let mut groups = Vec::from_iter(demand.groups.iter().map(|group| group.spec(adapter)));
        if job.cancelled {
            return Ok(());
        }
        if groups.len() < job.groups.len() {
            return Err(Rejection::Malformed);
        }
        for ((new, old), tasks) in groups.iter_mut().zip(&job.spec.groups).zip(&job.groups) {
            if tasks.live_count() > 0 && new.request != old.request {
                return Err(Rejection::Malformed);
            }
            new.count = new.count.max(tasks.started());
        }
        // It may have started since the adapter last looked.
        self.respecify(
            job,
            JobSpec { gang: job.spec.gang && demand.gang, groups, ..JobSpec::clone(&job.spec) },
        )
    }

    /// No count may be below the tasks that have started, and no request may change under a live one.
    fn respecify(&mut self, job: &Job, spec: JobSpec) -> Result<(), Rejection> {
        if !is_sound_job(&spec) {
            return Err(Rejection::Malformed);
        }
        self.state.jobs.check_growth(job, &spec)?;
        let state = &mut *self.state;
        let mut held = vec![0; spec.groups.len()];
        let outdated = state.nodes.nominations_of(job.id).filter(|(node, hold)| {
            let group = &spec.groups[hold.group as usize];
            let at = hold.group as usize;
            held[at] += 1;
            job.spec.gang && spec != *job.spec
                || group.request != hold.request
                || held[at] > group.count - job.groups[at].started()
                || !node.spec.passes(&group.filter)
        });
        for hold in Vec::from_iter(outdated.map(|(_, hold)| hold.id)) {
            state.release_nomination(job.id, hold);
        }
        let clock = state.clock;
        state.jobs.respecify(job.id, spec, |groups: &mut Vec<Group>, spec| {
            groups.extend(spec.groups[groups.len()..].iter().map(|group| Group::new(group, clock)));
            groups.iter_mut().zip(&spec.groups).for_each(|(tasks, group)| tasks.resize(group.count, clock));
        });
        self.next_generation();
        self.recount(job.id, job.counts());
        Ok(())
    }

    /// After its gang has started.
    pub(super) fn disband(&mut self, id: JobId) {
        if let Some(job) = self.state.jobs.get_mut(id).filter(|job| job.spec.driven && job.spec.gang) {
            Arc::make_mut(&mut job.spec).gang = false;
        }
    }

    fn adopt(&mut self, job: &Job, group: u32, node: &Node) -> Result<(), Rejection> {
        let mut spec = JobSpec { gang: false, ..JobSpec::clone(&job.spec) };
        let own =
            spec.groups.get_mut(group as usize).filter(|_| !job.cancelled).ok_or(Rejection::Malformed)?;
        own.count += 1;
        let mut gpus =
            Vec::from_iter(node.gpus.of(&node.spec.capacity).map(|gpu| gpu.projected).zip(0..u64::BITS));
        gpus.sort_unstable();
        let devices = gpus.iter().take(device_count(&own.request)).map(|(_, at)| 1u64 << at).sum();
        self.respecify(job, spec)?;
        if !job.admitted {
            self.set_admitted(job.id, true);
        }
        self.begin(
            TaskPlacement { job: job.id, group, node: node.id, count: 1, devices, nomination: None },
            None,
        )
        .map_err(|_| Rejection::Malformed)
    }

    fn protect(&mut self, id: AttemptId, protected: bool) {
        let Some(attempt) = self.state.jobs.get_mut(id.task.job).and_then(|job| job.attempt_mut(id)) else {
            return;
        };
        attempt.protected = protected;
        let is_victim = attempt.stop.is_some_and(|stop| stop.end == End::Preempted);
        if let Some(StopCause::Preempted { node, hold }) =
            attempt.stop_cause.filter(|_| protected && is_victim)
        {
            self.state.reprieve(id);
            let claimant = self
                .state
                .nodes
                .get(node)
                .and_then(|node| node.nominations.iter().find(|it| it.id == hold))
                .map(|hold| hold.job);
            claimant.into_iter().for_each(|job| self.state.release_nomination(job, hold));
        }
        self.next_generation();
    }

    fn close(&mut self, job: &Job) {
        job.live_attempts().for_each(|(id, attempt)| self.end_attempt(attempt.node, id, End::Released));
        let Some(job) = self.state.jobs.get(job.id).filter(|job| job.is_live()).cloned() else { return };
        let mut spec = JobSpec { gang: false, ..JobSpec::clone(&job.spec) };
        spec.groups.iter_mut().zip(&job.groups).for_each(|(group, tasks)| group.count = tasks.started());
        self.state.jobs.get_mut(job.id).into_iter().for_each(|job| job.open = false);
        let _ = self.respecify(&job, spec);
    }
}
