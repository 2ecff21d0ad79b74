use std::sync::Arc;

use allot_model::{Filter, Identity, Name, Preempted, RequestId, Role, Timestamp};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::requests::Requests;
use crate::{
    AdapterLease, Admission, Blobs, CommandResult, Generation, Job, Jobs, LeaderEpoch, Nodes, Provisioning,
    Queues, Reservation, Schedules, Tokens,
};

/// All that the servers agree on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    /// How often the cluster version has been raised from 1.
    pub(crate) upgrades: u32,
    pub(crate) epoch: u64,
    /// The cluster in which this state was born, if it has been restored in another.
    pub(crate) origin: Option<u64>,
    /// What is added to the log's indexes, so that they go on rising after a restore.
    pub(crate) index_base: u64,
    pub(crate) index: u64,
    pub(crate) stamp: Timestamp,
    pub(crate) clock: Timestamp,
    pub(crate) leader_epoch: LeaderEpoch,
    pub(crate) generation: Generation,
    pub(crate) queues: Queues,
    pub(crate) jobs: Jobs,
    pub(crate) nodes: Nodes,
    pub(crate) provisioning: Provisioning,
    /// By adapter.
    pub(crate) adapter_leases: OrdMap<Name, AdapterLease>,
    /// By pool.
    pub(crate) reservations: OrdMap<Name, Vec<Reservation>>,
    pub(crate) blobs: Blobs,
    pub(crate) tokens: Tokens,
    pub(crate) schedules: Schedules,
    pub(crate) usage: crate::usage::Usage,
    /// The latest, oldest first.
    pub(crate) preemptions: imbl::Vector<Arc<Preempted>>,
    pub(crate) requests: Requests,
    /// The pieces of a backup that is being restored.
    pub(crate) arriving: imbl::Vector<Arc<[u8]>>,
    #[serde(skip)]
    pub(crate) admission: Admission,
}

impl State {
    /// The cluster version, which says what may be in the log and what it does.
    pub fn version(&self) -> u32 {
        self.upgrades.saturating_add(1)
    }

    pub fn origin(&self) -> Option<u64> {
        self.origin
    }

    /// Rises with each restore or recovery. It prefixes views and cursors, since the history that was left behind
    /// may have used the same indexes.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The last log entry that this state reflects, counting those of the cluster that it was restored from.
    pub fn index(&self) -> u64 {
        self.index
    }

    /// The leader's wall clock in the last entry. For showing to people: it can step back.
    pub fn stamp(&self) -> Timestamp {
        self.stamp
    }

    /// Log time, which timers use. It follows the stamps' steps forward and ignores their steps
    /// back, so no timer is stranded when a wrong clock is put right.
    pub fn clock(&self) -> Timestamp {
        self.clock
    }

    /// What log time would be in an entry stamped `now`.
    pub fn clock_at(&self, now: Timestamp) -> Timestamp {
        self.clock + now.since(self.stamp)
    }

    /// What the wall clock reads at that log time, for showing to people.
    pub fn stamp_at(&self, clock: Timestamp) -> Timestamp {
        Timestamp(clock.0.saturating_add(self.stamp.0).saturating_sub(self.clock.0))
    }

    /// The log time at which `apply` next has something to do by itself: a back-off ends, or a drain's deadline passes.
    pub fn next_timer(&self) -> Option<Timestamp> {
        self.jobs.next_backoff().into_iter().chain(self.nodes.next_deadline().map(|(time, _)| time)).min()
    }

    pub fn leader_epoch(&self) -> LeaderEpoch {
        self.leader_epoch
    }

    pub fn generation(&self) -> Generation {
        self.generation
    }

    pub fn admission(&self) -> &Admission {
        &self.admission
    }

    /// Whether `identity` may cancel the job, and see its commands and output.
    pub fn may_manage(&self, identity: &Identity, job: &Job) -> bool {
        identity.may_manage(&job.user)
            || self.queues.is_admin(job.queue, identity)
            || identity.role == Role::Adapter && job.adapter.as_ref() == Some(&identity.user)
    }

    /// An admin may name any pool, but is led into none by chance.
    pub fn is_open(&self, pool: &str, job: &Job) -> bool {
        let is_allowed = || self.queues.rules().allows(pool, &job.owner);
        job.spec
            .pool
            .as_deref()
            .map_or_else(is_allowed, |named| named == pool && (job.owner.is_admin() || is_allowed()))
    }

    /// What a node must be for a task of this group, by its own word and its queues'.
    pub fn filter(&self, job: &Job, group: u32) -> Filter {
        job.spec.filter(group, self.queues.ancestors(job.queue).map(|queue| &queue.settings))
    }

    pub fn provisioning(&self) -> &Provisioning {
        &self.provisioning
    }

    pub fn reservations(&self) -> &OrdMap<Name, Vec<Reservation>> {
        &self.reservations
    }

    pub fn reservations_in(&self, pool: &str) -> &[Reservation] {
        self.reservations.get(pool).map_or(&[], Vec::as_slice)
    }

    pub fn is_bootstrapped(&self) -> bool {
        !self.tokens.is_empty()
    }

    pub fn queues(&self) -> &Queues {
        &self.queues
    }

    pub fn jobs(&self) -> &Jobs {
        &self.jobs
    }

    pub fn nodes(&self) -> &Nodes {
        &self.nodes
    }

    pub fn blobs(&self) -> &Blobs {
        &self.blobs
    }

    /// The latest, oldest first.
    pub fn preemptions(&self) -> &imbl::Vector<Arc<Preempted>> {
        &self.preemptions
    }

    pub fn schedules(&self) -> &Schedules {
        &self.schedules
    }

    /// What a recent request was told.
    pub fn answer(&self, id: RequestId) -> Option<&CommandResult> {
        self.requests.answer(id)
    }

    pub fn tokens(&self) -> &Tokens {
        &self.tokens
    }

    /// Notes that the log has reached `index`, perhaps by entries that carry no command.
    pub fn advance_to(&mut self, index: u64) {
        self.index = self.index_base.saturating_add(index);
    }

    pub(crate) fn rebuild_indexes(&mut self) {
        // Its meters have counted these attempts already.
        let usage = std::mem::take(&mut self.usage);
        self.queues.rebuild_indexes();
        let holds = self.nodes.rebuild_indexes();
        self.tokens.rebuild_indexes();
        self.requests.rebuild_indexes();
        self.jobs.rebuild_indexes();
        self.blobs.rebuild_indexes();
        self.schedules.rebuild_indexes();
        self.schedules.clone().all().for_each(|schedule| self.keep_blobs_of(&schedule.spec, None));
        let jobs = self.jobs.clone();
        jobs.all().values().for_each(|job| self.restore_references(job));
        for job in jobs.live() {
            self.queues.recount(job.queue, None, Some(job.counts()));
            self.admission.add(job, &self.queues);
        }
        holds.into_iter().for_each(|(node, hold)| self.add_hold(node, hold));
        for (id, attempt) in jobs.live().flat_map(|job| job.live_attempts()) {
            self.restore_attempt(id, attempt);
        }
        self.usage = usage;
    }
}
