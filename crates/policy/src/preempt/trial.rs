//! Choosing victims for one claimant on one node.

use std::cmp::Ordering;

use allot_model::{AttemptId, NodeId, QueueId, Resource, Resources, Rule};
use rustc_hash::FxHashSet;

use super::rules::{Freed, Judge};
use super::tenants::{Member, Tenant};
use crate::ledger::room::Space;
use crate::load::Ratio;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Node(NodeId),
    /// One of the node's slots, counted as a unit of CPU.
    Slot(NodeId),
    Cap {
        queue: QueueId,
        per_user: bool,
    },
}

/// Something that the claimant lacks, and what the victims so far give towards it.
#[derive(Clone)]
struct Want {
    place: Place,
    need: Resources,
    got: Resources,
}

/// A set of victims in the making.
#[derive(Clone)]
pub(super) struct Trial<'a> {
    wants: Vec<Want>,
    /// The node as it is before any victim, if the claimant needs GPUs there. Their sum alone does not say whether it fits.
    gpus: Option<(NodeId, Space)>,
    pub(super) victims: Vec<(Tenant<'a>, Rule)>,
    pub(super) freed: Freed,
}

fn one_slot() -> Resources {
    Resources::from_iter([(Resource::Cpu, 1)])
}

impl Want {
    fn new(place: Place, need: Resources) -> Option<Self> {
        (!need.is_zero()).then_some(Self { place, need, got: Resources::ZERO })
    }

    fn gain(&self, tenant: &Tenant, judge: &Judge) -> Resources {
        let (of, name) = (tenant.of, |of: Member| &judge.accounts.users[of.user].name);
        let on = |node| tenant.bodies(judge.state, Some(node));
        match self.place {
            Place::Slot(node) => on(node).fold(Resources::ZERO, |sum, _| sum.plus(&one_slot())),
            Place::Node(node) => on(node).fold(Resources::ZERO, |sum, body| sum.plus(body.request)),
            Place::Cap { queue, per_user }
                if judge.accounts.is_below(of.leaf, queue)
                    && (!per_user || name(of) == name(judge.claimant.of)) =>
            {
                of.weight(judge.accounts).1.into_owned()
            }
            _ => Resources::ZERO,
        }
    }
}

impl<'a> Trial<'a> {
    /// With no victim yet, and wanting only what caps call for. `None` if a cap forbids the task outright.
    pub(super) fn under_caps(judge: &Judge) -> Option<Self> {
        let mut wants = Vec::new();
        for cap in judge.accounts.caps(judge.claimant.of.user) {
            cap.limit.lack(&Resources::ZERO, judge.request()).is_zero().then_some(())?;
            let place = Place::Cap { queue: cap.queue, per_user: cap.per_user };
            wants.extend(Want::new(place, cap.limit.lack(&cap.stakes.usage, judge.request())));
        }
        Some(Self { wants, gpus: None, victims: Vec::new(), freed: Freed::default() })
    }

    /// The deepest queue whose cap stops the claimant.
    pub(super) fn capped_by(&self) -> Option<QueueId> {
        self.wants.iter().find_map(|want| match want.place {
            Place::Cap { queue, .. } => Some(queue),
            _ => None,
        })
    }

    /// The same, wanting room on a node too.
    pub(super) fn on(&self, node: NodeId, space: &Space, judge: &Judge) -> Self {
        let mut trial = self.clone();
        let request = &judge.claimant.part.request;
        trial.gpus = (request.get(&Resource::Gpu) > 0).then(|| (node, space.clone()));
        let mut slot = Resources::ZERO;
        slot.add_times(&one_slot(), space.slots_lacking() as u64);
        for (place, need) in [(Place::Node(node), space.lack(request)), (Place::Slot(node), slot)] {
            trial.wants.extend(Want::new(place, need).map(|mut want| {
                self.victims.iter().for_each(|(victim, _)| want.got.add(&want.gain(victim, judge)));
                want
            }));
        }
        trial
    }

    /// Further victims on the node must add up to at least this.
    pub(super) fn least_needed(&self, node: NodeId, space: &Space, judge: &Judge) -> Resources {
        let here = self.victims.iter().flat_map(|(victim, _)| victim.bodies(judge.state, Some(node)));
        let mut least =
            here.fold(space.lack(&judge.claimant.part.request), |lack, body| lack.minus(body.request));
        self.wants.iter().for_each(|want| least.raise_to(&want.need.minus(&want.got)));
        least
    }

    pub(super) fn is_met(&self, judge: &Judge) -> bool {
        self.wants.iter().all(|want| want.need.fits_in(&want.got)) && self.devices(None, judge).is_some()
    }

    /// The GPUs that the claimant would get if the victims went, but for the one at `spared`.
    pub(super) fn devices(&self, spared: Option<usize>, judge: &Judge) -> Option<u64> {
        let Some((node, mut space)) = self.gpus.clone() else { return Some(0) };
        let victims = self.victims.iter().enumerate().filter(|(at, _)| Some(*at) != spared);
        victims
            .flat_map(|(_, (victim, _))| victim.bodies(judge.state, Some(node)))
            .for_each(|body| space.expect_back(body.request, body.devices));
        space.coming_devices(&judge.claimant.part.request)
    }

    /// Fewer is better: drivers, then victims.
    pub(super) fn cost(&self, judge: &Judge) -> (usize, usize) {
        let attempts = self.victims.iter().map(|(victim, _)| victim.of.weight(judge.accounts).0).sum();
        (self.victims.iter().filter(|(victim, _)| victim.of.spec.driver).count(), attempts)
    }

    /// The rule by which the tenant may be taken, if it frees something that is still lacking.
    pub(super) fn would_take(&self, tenant: &Tenant, judge: &Judge) -> Option<Rule> {
        let helps = |want: &Want| want.need.minus(&want.got).overlaps(&want.gain(tenant, judge));
        let frees_a_gpu = |(node, _): &(NodeId, Space)| {
            tenant.bodies(judge.state, Some(*node)).any(|body| body.devices != 0)
                && self.devices(None, judge).is_none()
        };
        let is_new = !self.victims.iter().any(|(victim, _)| victim.is_in_gang_of(tenant));
        (is_new && (self.wants.iter().any(helps) || self.gpus.iter().any(frees_a_gpu)))
            .then(|| judge.lawful(tenant, &self.freed).ok())?
    }

    pub(super) fn take(&mut self, tenant: Tenant<'a>, rule: Rule, judge: &Judge) {
        self.wants.iter_mut().for_each(|want| want.got.add(&want.gain(&tenant, judge)));
        self.freed.add(tenant.of, judge.accounts);
        self.victims.push((tenant, rule));
    }

    /// Completes the set from a node's tenants. It tries them in the order of victims; failing that,
    /// largest first; failing that, in every order that `patience` allows, since a small victim
    /// can use up what a queue may lose and so shield the large one that would have done.
    pub(super) fn complete(&self, tenants: &[Tenant<'a>], judge: &Judge, patience: &mut u32) -> Option<Self> {
        let open = self.open_among(tenants, judge)?;
        let in_order = |trial: &Self, a: &Tenant, b: &Tenant| judge.order(a, b, &trial.freed);
        if let Some(trial) = self.clone().greedily(open.clone(), judge, in_order) {
            return Some(trial);
        }
        if self.gpus.is_none() && open.iter().all(|tenant| tenant.of.is(open[0].of)) {
            return None;
        }
        let need = self.wants.iter().fold(Resources::ZERO, |sum, want| sum.plus(&want.need));
        let size = |tenant: &Tenant| {
            let parts =
                need.iter().map(|(resource, need)| Ratio::new(tenant.of.spec.request.get(&resource), need));
            (!tenant.of.spec.driver, parts.max())
        };
        let largest =
            |trial: &Self, a: &Tenant, b: &Tenant| size(a).cmp(&size(b)).then_with(|| in_order(trial, a, b));
        let found = self.clone().greedily(open.clone(), judge, largest);
        found.or_else(|| self.exhaustively(&open, judge, &mut FxHashSet::default(), patience))
    }

    /// Those that could be taken first, if all of them together would be enough.
    fn open_among(&self, tenants: &[Tenant<'a>], judge: &Judge) -> Option<Vec<Tenant<'a>>> {
        let mut open = Vec::new();
        let mut wants = self.wants.clone();
        for alike in
            tenants.chunk_by(Tenant::is_like).filter(|alike| self.would_take(&alike[0], judge).is_some())
        {
            for tenant in alike.iter().filter(|tenant| !self.has(tenant)) {
                wants.iter_mut().for_each(|want| want.got.add(&want.gain(tenant, judge)));
                open.push(*tenant);
            }
        }
        wants.iter().all(|want| want.need.fits_in(&want.got)).then_some(open)
    }

    fn greedily(
        mut self,
        mut open: Vec<Tenant<'a>>,
        judge: &Judge,
        order: impl Fn(&Self, &Tenant, &Tenant) -> Ordering,
    ) -> Option<Self> {
        while !self.is_met(judge) {
            let firsts = (0..open.len()).filter(|&at| at == 0 || !open[at].is_like(&open[at - 1]));
            let lawful = firsts.filter_map(|at| Some((at, self.would_take(&open[at], judge)?)));
            let (at, rule) = lawful.max_by(|(a, _), (b, _)| order(&self, &open[*a], &open[*b]))?;
            self.take(open.remove(at), rule, judge);
        }
        self.trimmed(judge)
    }

    fn exhaustively(
        &self,
        open: &[Tenant<'a>],
        judge: &Judge,
        seen: &mut FxHashSet<Vec<AttemptId>>,
        patience: &mut u32,
    ) -> Option<Self> {
        if self.is_met(judge) {
            return self.clone().trimmed(judge);
        }
        let mut set: Vec<_> = self.victims.iter().map(|(victim, _)| victim.id).collect();
        set.sort();
        seen.insert(set).then_some(())?;
        open.chunk_by(Tenant::is_like).find_map(|alike| {
            *patience = patience.checked_sub(1)?;
            let tenant = alike.iter().find(|tenant| !self.has(tenant))?;
            let rule = self.would_take(tenant, judge)?;
            let mut next = self.clone();
            next.take(*tenant, rule, judge);
            next.exhaustively(open, judge, seen, patience)
        })
    }

    /// Drops the victims that later ones made needless, and checks the rules again for those that stay.
    fn trimmed(mut self, judge: &Judge) -> Option<Self> {
        let chosen = self.victims.len();
        for at in (0..chosen).rev() {
            let victim = self.victims[at].0;
            let without = |want: &Want| want.got.minus(&want.gain(&victim, judge));
            if self.wants.iter().all(|want| want.need.fits_in(&without(want)))
                && self.devices(Some(at), judge).is_some()
            {
                self.wants.iter_mut().for_each(|want| want.got = without(want));
                self.freed.undo(victim.of, judge.accounts);
                self.victims.remove(at);
            }
        }
        if self.victims.len() < chosen {
            let mut freed = Freed::default();
            for (victim, rule) in &mut self.victims {
                *rule = judge.lawful(victim, &freed).ok()?;
                freed.add(victim.of, judge.accounts);
            }
        }
        let is_fair = |(victim, rule): &(Tenant, Rule)| {
            judge.stays_ahead(victim.of, *rule, &self.freed, &Resources::ZERO)
        };
        self.victims.iter().all(is_fair).then_some(self)
    }

    fn has(&self, tenant: &Tenant) -> bool {
        self.victims.iter().any(|(victim, _)| victim.id == tenant.id)
    }
}
