//! One application: its pods, its job, and the course of its life.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use allot_model::{AttemptId, DrivenJob, End, MirroredNode, Move, Name, Timestamp};

use super::Orders;
use super::asks::{Ask, Wait};
use crate::actions::{Action, Deed, Outcome};
use crate::cluster::{Cluster, PodId};
use crate::pod::{Membership, Pod};
use crate::rules::Cause;

/// How long a job with no pod waits for another, unless none can follow.
const LINGER: Duration = Duration::from_secs(10);

/// Doubles from a second to half a minute.
#[derive(Default)]
pub struct Setback {
    count: u32,
    pub until: Timestamp,
    pub cause: Option<Cause>,
}

impl Setback {
    pub fn suffer(&mut self, reason: &'static str, message: String, now: Timestamp) -> Timestamp {
        self.until = now + Duration::from_secs(1 << self.count.min(5));
        self.count += 1;
        self.cause = Some(Cause { reason, message });
        self.until
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// Its claims are being told of the node.
    Preparing,
    /// They have been, at this time.
    AwaitingVolumes(Timestamp),
    /// Or bound.
    Binding,
}

#[derive(Default)]
pub struct Member {
    /// The grant that it has.
    pub seat: Option<(AttemptId, Stage)>,
    /// Of binding it, or of evicting it.
    pub setback: Setback,
    /// Its job has been cancelled, or its gang has failed.
    pub doom: Option<Deed>,
    /// It is being evicted, or has been.
    pub is_leaving: bool,
    /// When it was first found to wait, and the kind of thing that it has been told.
    pub waits_since: Option<Timestamp>,
    pub told: Option<String>,
}

#[derive(Default)]
pub struct App {
    pub job: Option<Arc<DrivenJob>>,
    /// As the first pod had it.
    pub founder: Option<Arc<Membership>>,
    pub members: BTreeMap<PodId, Member>,
    /// The grants of pods that have gone.
    pub vacated: HashMap<AttemptId, End>,
    /// By task group, how many pods it has had.
    pub arrivals: HashMap<String, u32>,
    /// A grant has broken a rule that Allot's own filter does not know, so its nodes are listed from now on.
    pub is_wary: bool,
    pub waits: Vec<Wait>,
    pub refusal: Setback,
    has_lost_its_last: bool,
    empty_since: Option<Timestamp>,
}

impl App {
    pub fn first(&self) -> Option<PodId> {
        self.members.keys().next().copied()
    }

    pub fn is_over(&self) -> bool {
        self.job.is_none() && self.members.is_empty()
    }

    pub fn join(&mut self, id: PodId, member: &Arc<Membership>) {
        if let std::collections::btree_map::Entry::Vacant(place) = self.members.entry(id) {
            place.insert(Member::default());
            self.founder.get_or_insert_with(|| member.clone());
            self.has_lost_its_last &= !member.is_last;
            member.task_group.iter().for_each(|group| *self.arrivals.entry(group.clone()).or_default() += 1);
        }
    }

    pub fn leave(&mut self, id: PodId, member: &Membership, end: Option<End>) {
        let seat = self.members.remove(&id).and_then(|own| own.seat);
        self.vacated.extend(seat.map(|(grant, _)| (grant, end.unwrap_or(End::Released))));
        self.has_lost_its_last |= member.is_last;
    }

    pub fn learn(&mut self, job: DrivenJob) {
        // An older job with the same key.
        if self.job.as_ref().is_some_and(|known| known.id != job.id && job.finished) {
            return;
        }
        if job.cancelled {
            self.members.values_mut().for_each(|member| member.doom = Some(Deed::Evict(End::Cancelled)));
        }
        if self.job.is_none() {
            self.refusal = Setback::default();
        }
        self.job = (!job.finished).then(|| Arc::new(job));
    }

    /// Returns when to try again.
    pub fn refuse(&mut self, cause: String, now: Timestamp) -> Timestamp {
        if now < self.refusal.until {
            self.refusal.until
        } else {
            self.refusal.suffer("Rejected", cause, now)
        }
    }

    /// Returns whether it needs a pass.
    pub fn settle(&mut self, Outcome { id, deed, failure }: Outcome, now: Timestamp) -> bool {
        let Some(member) = self.members.get_mut(&id) else { return false };
        match (deed, failure) {
            (Deed::Prepare(..), None) => {
                member.seat = member.seat.map(|(grant, _)| (grant, Stage::AwaitingVolumes(now)))
            }
            (_, None) => return false,
            (Deed::Explain { .. }, Some(_)) => {
                member.told = None;
                return false;
            }
            (Deed::Prepare(..) | Deed::Bind { .. }, Some(failure)) => {
                member.setback.suffer("BindingFailed", failure, now);
                self.vacated.extend(member.seat.take().map(|(grant, _)| (grant, End::Released)));
            }
            (Deed::Evict(_) | Deed::Fail(_), Some(failure)) => {
                member.setback.suffer("EvictionFailed", failure, now);
                member.is_leaving = false;
            }
        }
        true
    }
}

/// One look at an application.
pub struct Pass<'a> {
    pub key: &'a Name,
    pub app: &'a mut App,
    pub cluster: &'a mut Cluster,
    pub mirrored: &'a HashMap<Name, MirroredNode>,
    pub protected: &'a HashMap<String, HashSet<PodId>>,
    pub orders: &'a mut Orders,
    pub now: Timestamp,
    /// When it needs another, if nothing happens.
    pub alarm: Option<Timestamp>,
    /// It needs another when other pods, nodes or volumes change.
    pub is_watchful: bool,
}

impl Pass<'_> {
    pub fn run(&mut self) {
        let job = self.app.job.clone();
        self.app.waits.clear();
        self.keep_seats(job.as_deref());
        self.give_up_on_gang(job.as_deref());
        self.carry_out_dooms();
        match job {
            None => self.open(),
            Some(job) if job.cancelled => {}
            Some(job) if self.living().next().is_none() && self.is_time_to_close() => {
                self.make(Move::Close(job.id))
            }
            Some(job) => self.steer(&job),
        }
        if self.living().next().is_some() {
            self.app.empty_since = None;
        }
    }

    pub fn make(&mut self, step: Move) {
        self.orders.make(self.key, step);
    }

    pub fn act(&mut self, id: PodId, deed: Deed) {
        self.orders.actions.push(Action { id, pod: self.pod(id), deed });
    }

    pub fn pod(&self, id: PodId) -> Arc<Pod> {
        self.cluster.pods[&id].pod.clone()
    }

    pub fn member(&mut self, id: PodId) -> &mut Member {
        self.app.members.entry(id).or_default()
    }

    /// Whether that time has come. If not, there will be a pass when it does.
    pub fn is_past(&mut self, time: Timestamp) -> bool {
        if self.now < time {
            self.alarm = Some(self.alarm.map_or(time, |alarm| alarm.min(time)));
        }
        self.now >= time
    }

    /// Those that have room, or are to get some.
    fn living(&self) -> impl Iterator<Item = PodId> {
        self.app
            .members
            .iter()
            .filter(|(_, member)| member.doom.is_none() || member.seat.is_some())
            .map(|(id, _)| *id)
    }

    /// Those that have no grant: if `are_bound`, the ones on nodes that Allot knows, and else the ones on none.
    pub fn unseated(&self, are_bound: bool) -> Vec<PodId> {
        let is_wanted = |id: &PodId| {
            self.cluster.pods[id]
                .pod
                .node
                .as_ref()
                .map_or(!are_bound, |node| are_bound && self.mirrored.contains_key(node))
        };
        let unseated =
            self.app.members.iter().filter(|(_, member)| member.seat.is_none() && member.doom.is_none());
        unseated.map(|(id, _)| *id).filter(is_wanted).collect()
    }

    fn is_time_to_close(&mut self) -> bool {
        let since = *self.app.empty_since.get_or_insert(self.now);
        self.app.has_lost_its_last || self.is_past(since + LINGER)
    }

    fn carry_out_dooms(&mut self) {
        let doomed = self.app.members.iter().filter_map(|(id, member)| Some((*id, member.doom.clone()?)));
        Vec::from_iter(doomed).into_iter().for_each(|(id, deed)| self.dismiss(id, deed));
    }

    /// Once, unless that fails.
    pub fn dismiss(&mut self, id: PodId, deed: Deed) {
        let is_leaving = self.member(id).is_leaving;
        let until = self.member(id).setback.until;
        if !is_leaving && !self.pod(id).is_terminating && self.is_past(until) {
            self.member(id).is_leaving = true;
            self.act(id, deed);
        }
    }

    fn open(&mut self) {
        let bound = self.unseated(true);
        let pending = self.unseated(false);
        // Whichever pod is first now founds it, since the one before may have been refused and deleted.
        self.app.founder = bound.iter().chain(&pending).min().and_then(|id| self.pod(*id).membership.clone());
        let Some(founder) = self.app.founder.clone() else { return };
        if let Some(message) = founder.fault.clone() {
            return self.app.waits.push(Wait::held(pending, Cause { reason: "Rejected", message }));
        }
        if self.is_past(self.app.refusal.until) {
            let gang = bound.is_empty().then(|| self.gang_demand(&pending)).flatten();
            let mut demand = gang.unwrap_or_else(|| self.demand(None, &bound, &pending).0);
            if demand.groups.is_empty() {
                // So that the job can be seen while its pods are held.
                demand.groups.push(Ask::nothing());
            }
            self.make(Move::Open(founder.application.clone(), demand));
        }
        self.app.waits =
            Vec::from_iter(self.app.refusal.cause.clone().map(|cause| Wait::held(pending, cause)));
    }

    fn steer(&mut self, job: &DrivenJob) {
        let bound = self.unseated(true);
        let pending = self.unseated(false);
        let (demand, adoptions) =
            match (bound.is_empty() && self.awaits_gang(job)).then(|| self.gang_demand(&pending)).flatten() {
                Some(demand) => (demand, Vec::new()),
                None => self.demand(Some(job), &bound, &pending),
            };
        if !self.is_past(self.app.refusal.until) {
            return;
        }
        if demand != job.demand {
            self.make(Move::Resize(job.id, demand));
        }
        adoptions.into_iter().for_each(|(group, node)| self.make(Move::Adopt { job: job.id, group, node }));
    }
}
