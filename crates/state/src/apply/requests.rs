//! What clients ask for.
//!
//! Servers check names and sizes before they propose. Here only what the state's own arithmetic
//! leans on is checked again, so that a release may change the former without changing `apply`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allot_model::{Act, Event, Identity, JobId, JobRef, JobSpec, QueuePath, QueueTree, Role, Weight, limits};

use super::Step;
use crate::queues::Destination;
use crate::{Change, CommandResult, Group, Job, Queue, Rejection, Reply, Request, Stale, State};

impl Step<'_> {
    pub(super) fn request(&mut self, Request { id, author, change }: Request) -> CommandResult {
        if let Some(answer) = self.state.requests.answer(id) {
            return answer.clone();
        }
        let author = self.state.tokens.get(author).filter(|token| token.is_valid_at(self.state.stamp));
        let author = author.cloned().ok_or(Rejection::UnknownAuthor)?;
        if self.state.requests.is_full_for(author.id) {
            return Err(Rejection::Overloaded);
        }
        // A rejection is kept too, or a delayed copy could succeed after its client was told no.
        let answer = match change {
            Change::SignIn { hash, is_link } => {
                let token = self.state.tokens.sign_in(&author, hash, is_link, self.state.stamp);
                token.map(|token| Reply::SignedIn { expires_at: token.expires_at.unwrap_or_default() })
            }
            _ if author.is_link() => Err(Rejection::WrongRole),
            change => self.change(&author.identity, change),
        };
        self.state.requests.record(id, author.id, answer.clone());
        answer
    }

    pub(super) fn change(&mut self, author: &Identity, change: Change) -> CommandResult {
        let by = author.user.clone();
        match change {
            _ if !is_for_role(&change, author.role) => Err(Rejection::WrongRole),
            Change::Submit(spec) | Change::SubmitFor { spec, .. } if spec.driven => Err(Rejection::Malformed),
            // It is about the token, and not its holder.
            Change::SignIn { .. } => Err(Rejection::Malformed),
            Change::Adapter { holder, change } => self.change_adapter(author, holder, change),
            Change::Submit(spec) => self.submit(author, author, spec),
            Change::SubmitFor { owner, .. } if owner.role != Role::User => Err(Rejection::Malformed),
            Change::SubmitFor { owner, spec } => self.submit(author, &owner, spec),
            Change::Cancel { job, grace } => self.cancel(author, job, grace),
            Change::ApplyQueues { .. } | Change::CreateToken { .. } | Change::Restore(_)
                if !author.is_admin() =>
            {
                Err(Rejection::NotAdmin)
            }
            Change::ApplyQueues { tree, .. } if !is_sound_tree(&tree) => Err(Rejection::Malformed),
            Change::ApplyQueues { tree, source } => {
                let changes = self.state.queues.apply(&tree, source)?;
                self.regate();
                self.state.release_forbidden_holds();
                self.next_generation();
                self.events.push(Event::QueuesApplied { by });
                Ok(Reply::QueuesApplied(changes.into()))
            }
            Change::CreateToken { identity, hash, terms } => {
                let holder = identity.clone();
                let token = self.state.tokens.create(identity, hash, terms, self.state.stamp)?;
                self.events.push(Event::TokenCreated { token, holder, by });
                Ok(Reply::TokenCreated(token))
            }
            Change::Restore(step) => self.restore(by, step).map(|()| Reply::Done),
            Change::Node { name, change, reason } => self.change_node(author, &name, change, reason),
            Change::Job { job, change } => self.change_job(author, &job, change),
            Change::SetSchedule { recurrence, spec, first } => {
                self.set_schedule(author, recurrence, spec, first)
            }
            Change::RemoveSchedule { user, name } => self.remove_schedule(author, user, name),
            Change::StoreBlob(stored) => self.store_blob(author, stored),
            Change::PinBlob { digest, public } => {
                self.state.blobs.pin(digest, &by, public).map(|()| Reply::Done)
            }
            Change::RemoveBlob(digest) => {
                self.state.blobs.remove(digest, author)?;
                // A user's checksums are their own business.
                self.events.extend(
                    author.is_admin().then_some(Event::Administered { act: Act::RemovedBlob(digest), by }),
                );
                Ok(Reply::Done)
            }
            Change::RevokeTokens(choice) => {
                let revoked = self.state.tokens.revoke(author, choice)?;
                self.events.extend(revoked.iter().map(|token| Event::TokenRevoked {
                    token: token.id,
                    user: token.identity.user.clone(),
                    by: by.clone(),
                }));
                Ok(Reply::TokensRevoked(revoked.iter().map(|token| token.id).collect()))
            }
        }
    }

    pub(super) fn submit(
        &mut self,
        author: &Identity,
        owner: &Identity,
        spec: Arc<JobSpec>,
    ) -> CommandResult {
        let state = &mut *self.state;
        if !is_sound_job(&spec) {
            return Err(Rejection::Malformed);
        }
        state.jobs.check_room(&owner.user, &spec)?;
        let destination = state.queues.place(spec.queue.as_ref(), &spec.labels, owner)?;
        state.queues.check_priority(&destination, spec.priority, owner)?;
        if let Some(key) = &spec.key
            && let Some(holder) = state.jobs.newest_with_key(key, &owner.user).filter(|job| job.is_live())
        {
            return Err(Rejection::KeyInUse { key: key.clone(), job: holder.id });
        }
        if let Some(pool) =
            spec.pool.clone().filter(|pool| !owner.is_admin() && !state.queues.rules().allows(pool, owner))
        {
            return Err(Rejection::PoolClosed { pool, user: owner.user.clone() });
        }
        let awaits = state.resolve_after(&spec, &owner.user)?;
        let follows = state.resolve_leader(&spec, &owner.user)?;
        let blobs = spec.blobs();
        blobs.iter().try_for_each(|digest| {
            state.blobs.open_to(*digest, if author.is_admin() { author } else { owner }).map(drop)
        })?;
        state.keep_blobs_of(&spec, Some(state.clock));
        let queue = self.settle_in(destination);
        let state = &mut *self.state;
        let id = state.jobs.next_id();
        let user = owner.user.clone();
        let tasks = spec.task_count();
        self.events.push(Event::JobSubmitted {
            job: id,
            user: user.clone(),
            by: author.user.clone(),
            queue: queue.path.clone(),
            tasks,
        });
        let mut job = Job {
            after: awaits.clone(),
            follows,
            gave_up: false,
            id,
            groups: spec.groups.iter().map(|group| Group::new(group, state.clock)).collect(),
            open: spec.driven,
            adapter: author.adapter().filter(|_| spec.driven || author.role == Role::Adapter),
            spec,
            // With a limit, the policy chooses among those that wait for it.
            admitted: awaits.is_empty() && state.queues.job_limits(queue.id, &user).next().is_none(),
            awaits,
            unmet: None,
            owner: owner.clone().into(),

            user: user.clone(),
            queue: queue.id,
            queue_path: queue.path.clone(),
            submitted_at: state.stamp,
            started_at: None,
            finished_at: None,
            cancelled: false,
            preemptions: 0,
            preempted: Vec::new(),
            logs: BTreeMap::new(),
        };
        job.groups.iter_mut().filter(|_| follows.is_some()).for_each(Group::follow);
        let counts = job.counts();
        let has_links = follows.is_some() || !job.awaits.is_empty();
        state.queues.recount(queue.id, None, Some(counts));
        state.admission.add(&job, &state.queues);
        state.jobs.insert(job);
        if has_links {
            self.catch_up(id, counts);
        }
        self.next_generation();
        Ok(Reply::Submitted { job: id, queue: queue.path.clone() })
    }

    /// Makes the queue, if it is new.
    pub(super) fn settle_in(&mut self, destination: Destination) -> Arc<Queue> {
        match destination {
            Destination::Existing(queue) => queue,
            Destination::New { path, parent } => {
                self.events.push(Event::QueueCreated { queue: path.clone() });
                self.state.queues.create(path, &parent)
            }
        }
    }

    pub(super) fn admit(&mut self, id: JobId) -> Result<(), Stale> {
        let state = &mut *self.state;
        let job = state
            .jobs
            .get(id)
            .filter(|job| job.is_live() && !job.admitted && job.awaits.is_empty())
            .ok_or(Stale::NotWaiting)?;
        if state.admission.limit_reached(&state.queues, job.queue, &job.user).is_some() {
            return Err(Stale::JobLimit);
        }
        self.set_admitted(id, true);
        self.next_generation();
        Ok(())
    }

    /// A new limit on running jobs also binds those that came before it and have not started.
    fn regate(&mut self) {
        let State { jobs, queues, nodes, .. } = &*self.state;
        let unstarted = jobs.live().filter(|job| job.admitted && job.started_at.is_none());
        let bound = unstarted.filter(|job| {
            queues.job_limits(job.queue, &job.user).next().is_some()
                && nodes.nominations_of(job.id).next().is_none()
        });
        bound.map(|job| job.id).collect::<Vec<_>>().into_iter().for_each(|id| self.set_admitted(id, false));
    }

    pub(super) fn set_admitted(&mut self, id: JobId, admitted: bool) {
        let state = &mut *self.state;
        let Some(job) = state.jobs.get_mut(id) else { return };
        state.admission.remove(job, &state.queues);
        job.admitted = admitted;
        state.admission.add(job, &state.queues);
    }

    fn cancel(&mut self, author: &Identity, job: JobRef, grace: Option<Duration>) -> CommandResult {
        let job = self.state.jobs.find(&job, &author.user)?;
        if !self.state.may_manage(author, job) {
            return Err(Rejection::NotOwner { job: job.id, owner: job.user.clone() });
        }
        let id = job.id;
        let already_finished = !job.is_live();
        if !already_finished {
            if !job.cancelled {
                self.events.push(Event::JobCancelled { job: id, by: author.user.clone() });
            }
            self.cancel_tasks(id, grace);
        }
        Ok(Reply::Cancelled { job: id, already_finished })
    }
}

/// Servers refuse these before they propose.
fn is_for_role(change: &Change, role: Role) -> bool {
    match role {
        Role::Admin => true,
        Role::User => !matches!(change, Change::SubmitFor { .. } | Change::Adapter { .. }),
        Role::Node => matches!(change, Change::StoreBlob(_)),
        Role::Adapter => {
            matches!(change, Change::SubmitFor { .. } | Change::Cancel { .. } | Change::Adapter { .. })
        }
    }
}

pub(super) fn is_sound_job(spec: &JobSpec) -> bool {
    let may_be_empty = spec.driven && !spec.gang;
    (1..=limits::GROUPS_PER_JOB).contains(&spec.groups.len())
        && spec.task_count() <= limits::TASKS_PER_JOB.into()
        && spec.largest_gang() <= limits::GANG
        && spec.after.len() <= limits::DEPENDENCIES
        && spec.groups.iter().flat_map(|group| &group.after).all(|it| (it.on as usize) < spec.groups.len())
        && spec.groups.iter().all(|group| {
            group.indexes.as_ref().is_none_or(|indexes| indexes.is_sound() && indexes.count() == group.count)
        })
        && spec.groups.iter().flat_map(|group| &group.outputs_of).all(|on| (*on as usize) < spec.groups.len())
        && spec.groups.iter().zip(0..).all(|(group, at)| {
            let is_alike = |on: u32| {
                spec.groups.get(on as usize).is_some_and(|leader| leader.all_indexes() == group.all_indexes())
            };
            let is_plain = group.indexes.is_none() && group.after_each.is_none() && spec.after_each.is_none();
            group.after_each.is_none_or(is_alike) && (is_plain || spec.gang_of(at).is_none())
        })
        && spec.groups.iter().all(|group| (may_be_empty || group.count > 0) && group.request.has_sound_gpus())
        && spec.groups.iter().all(|group| {
            group.request.is_sound() && !group.request.is_zero() && group.retry.limit <= limits::RETRIES
        })
}

fn is_sound_tree(tree: &QueueTree) -> bool {
    (1..=limits::QUEUES).contains(&tree.queues.len())
        && !tree.is_leaf(&QueuePath::root())
        && tree.templates.values().all(|template| template.settings.weight <= Weight::MAX)
        && tree.queues.iter().all(|(path, settings)| {
            path.parent().map_or(*path == QueuePath::root(), |parent| tree.queues.contains_key(&parent))
                && path.depth() <= limits::QUEUE_DEPTH
                && settings.weight <= Weight::MAX
        })
}
