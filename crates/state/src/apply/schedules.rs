//! Sets, fires and removes schedules. One command both records a firing and submits its job, so neither
//! happens without the other.

use std::sync::Arc;

use allot_model::{
    Condition, Dependency, Event, Identity, JobId, JobSpec, Name, Overlap, Recurrence, Role, SCHEDULE,
    Timestamp,
};

use super::Applier;
use crate::job_cost::spec_cost;
use crate::schedules::SkipReason;
use crate::users::includes;
use crate::{Change, CommandResult, Firing, Rejection, Reply, Schedule, Stale, State, Token};

impl State {
    pub(super) fn drop_schedule(&mut self, user: &Name, name: &Name) -> Option<Schedule> {
        let schedule = self.schedules.remove(self.schedules.named(user, name)?.id)?;
        self.blobs.release_inputs(&schedule.spec, user, self.clock);
        Some(schedule)
    }
}

impl Applier<'_> {
    pub(super) fn set_schedule(
        &mut self,
        owner: &Identity,
        recurrence: Recurrence,
        spec: Arc<JobSpec>,
        first: Timestamp,
    ) -> CommandResult {
        let state = &mut *self.state;
        ensure!(!spec.stdin().needs_client(), Rejection::Malformed);
        state.dry_run(owner, Change::Submit(spec.clone()))?;
        let limits = state.limits();
        let owned =
            Vec::from_iter(state.schedules.all().filter(|schedule| schedule.owner.user == owner.user));
        if state.version() >= 2 {
            let others = owned.iter().filter(|schedule| schedule.recurrence.name != recurrence.name);
            let cost: usize = others.map(|schedule| spec_cost(&schedule.spec, &schedule.owner)).sum();
            let fits = cost + spec_cost(&spec, owner) <= limits.launch_bytes_per_user;
            ensure!(fits, Rejection::TooManyBytesOf(owner.user.clone()));
        }
        let owned = owned.len();
        let is_full = owned >= limits.schedules_per_user || state.schedules.all().count() >= limits.schedules;
        let earlier = state.drop_schedule(&owner.user, &recurrence.name);
        ensure!(!is_full || earlier.is_some(), Rejection::TooManySchedules);
        state.blobs.retain_inputs(&spec, &owner.user, Some(state.clock));
        state.schedules.last_id += 1;
        self.events.push(Event::ScheduleSet { name: recurrence.name.clone(), by: owner.user.clone() });
        let (runs, skipped, last_job, unfinished) =
            earlier.map(|it| (it.runs, it.skipped, it.last_job, it.unfinished)).unwrap_or_default();
        state.schedules.insert(Schedule {
            id: state.schedules.last_id,
            owner: owner.clone(),
            recurrence,
            spec,
            next: Some(first),
            runs,
            skipped,
            last_job,
            unfinished,
            last_skip: None,
        });
        Ok(Reply::Done)
    }

    pub(super) fn remove_schedule(&mut self, author: &Identity, user: Name, name: Name) -> CommandResult {
        ensure!(author.may_manage(&user), Rejection::NotAdmin);
        ensure!(self.state.drop_schedule(&user, &name).is_some(), Rejection::NoSuchSchedule { user, name });
        self.events.push(Event::ScheduleRemoved { name, by: author.user.clone() });
        Ok(Reply::Done)
    }

    pub(super) fn fire(&mut self, Firing { schedule: id, at, next }: Firing) -> Result<(), Stale> {
        // A firing whose successor is earlier only moves back a schedule that a wrong clock left ahead.
        if self.state.version() >= 2 && next.is_some_and(|next| next < at) {
            ensure!(self.state.schedules.get(id).is_some_and(|it| it.next == Some(at)), Stale::NotDue);
            let schedule = self.state.schedules.remove(id).ok_or(Stale::NotDue)?;
            self.state.schedules.insert(Schedule { next, ..schedule });
            return Ok(());
        }
        let is_due = self.state.schedules.get(id).is_some_and(|schedule| schedule.next == Some(at))
            && next.is_none_or(|next| next > at);
        ensure!(is_due, Stale::NotDue);
        let mut schedule = self.state.schedules.remove(id).ok_or(Stale::NotDue)?;
        let is_serial = schedule.recurrence.overlap != Overlap::Allow;
        let is_live = |id: &JobId| self.state.jobs.get(*id).is_some_and(|job| job.is_live());
        schedule.unfinished.retain(|id| is_serial && is_live(id));
        match self.submit_run(&schedule, at) {
            Ok(job) => {
                schedule.runs += 1;
                schedule.last_job = Some(job);
                schedule.last_skip = None;
                schedule.unfinished.push(job);
            }
            Err(reason) => {
                let name = schedule.recurrence.name.clone();
                self.events.push(Event::FiringSkipped { name, at, cause: reason.to_string() });
                schedule.skipped += 1;
                schedule.last_skip = Some(reason);
            }
        }
        self.state.schedules.insert(Schedule { next, ..schedule });
        Ok(())
    }

    fn submit_run(&mut self, schedule: &Schedule, at: Timestamp) -> Result<JobId, SkipReason> {
        let Schedule { owner, recurrence, spec, unfinished, .. } = schedule;
        let has_rights = |identity: &Identity| match self.state.version() {
            1 => identity == owner,
            _ => identity.role == owner.role && includes(&identity.groups, &owner.groups),
        };
        let is_usable =
            |token: &Arc<Token>| has_rights(&token.identity) && token.is_valid_at(self.state.stamp);
        // A user who signs in has no token between sign-ins, and their schedules must run then too.
        // A schedule from version 1 may have a group that only a revoked token gave.
        let user = self.state.users.get(&owner.user).filter(|_| owner.role == Role::User);
        let signs_in = user.is_some_and(|user| {
            (user.subject.is_some() || user.login_node.is_some()) && includes(&user.groups, &owner.groups)
        });
        ensure!(signs_in || self.state.tokens.named(&owner.user).any(is_usable), SkipReason::OwnerGone);
        let mut spec = JobSpec::clone(spec);
        spec.labels.insert(SCHEDULE.into(), recurrence.name.to_string());
        for launch in spec.groups.iter_mut().flat_map(|group| &mut group.launch) {
            launch.env.insert("ALLOT_SCHEDULED_AT".into(), at.to_string());
        }
        // A run that was itself submitted late, as after a failover, does not count as overlapping this one.
        let is_earlier = |id: &&JobId| {
            self.state.jobs.get(**id).is_some_and(|job| job.submitted_at < at && !job.cancelled)
        };
        let overlapped = Vec::from_iter(unfinished.iter().filter(is_earlier).copied());
        if let Some(first) = unfinished.first()
            && (unfinished.len() >= self.state.limits().unfinished_runs
                || recurrence.overlap == Overlap::Skip && !overlapped.is_empty())
        {
            return Err(SkipReason::Overlapped(*first));
        }
        // The job waits for every unfinished run, because any of them may be cancelled before it starts.
        spec.after.extend(
            unfinished.iter().map(|job| Dependency { on: (*job).into(), condition: Condition::Ended }),
        );
        let id = self.state.jobs.next_id();
        self.submit(owner, owner, spec.into()).map_err(SkipReason::Refused)?;
        // The restore epoch is the time of the last restore in seconds. An earlier firing may have run already.
        if at.0 / 1000 <= self.state.epoch {
            self.hold_if_no_rerun(id);
        }
        for job in overlapped.into_iter().rev().filter(|_| recurrence.overlap == Overlap::Replace) {
            self.events.push(Event::JobCancelled { job, by: owner.user.clone() });
            self.cancel_all_tasks(job, None);
        }
        Ok(id)
    }
}
