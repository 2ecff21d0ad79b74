//! Works out the sizes that the units of one kind could have, and moves them to idle nodes.

use std::cell::Cell;
use std::iter::Peekable;
use std::sync::Arc;

use allot_model::{GroupSpec, NodeId, Resource, Timestamp};
use allot_state::{Charge, GroupSize, Job, State};

use super::classes::{Class, Sizing};
use super::{Kind, Unit, group_sizes};
use crate::feasibility::{exceeded_cap, may_use};
use crate::ledger::PLACEMENTS_PER_PLAN;
use crate::ledger::accounts::Usage;
use crate::ledger::ask::Ask;
use crate::ledger::pool::Pool;
use crate::need::{Need, Part};
use crate::nodes::NodeInfo;
use crate::nodes::picker::Fit;

/// The units of one kind that have not been given a new size in this round. `job` and `group` stand for them all.
pub(super) struct Waiting<'a, Units: Iterator> {
    pub(super) kind: &'a Arc<Kind>,
    pub(super) units: Peekable<Units>,
    state: &'a State,
    pub(super) job: &'a Job,
    pub(super) group: u32,
    now: Timestamp,
    asked: Need,
    /// The size to give them, if the one that they have will not do.
    pub(super) smallest: Option<Sizing>,
    /// Whether they should take idle nodes of another size.
    may_move: bool,
    /// A job that could do without GPUs is not charged for some, only to start sooner.
    may_take_gpus: bool,
    /// A size must have nodes for this many of a sweep's tasks or gangs.
    least_at_once: usize,
    /// Whether idle nodes have been found that they fit on.
    pub(super) is_close: Cell<bool>,
}

impl<'a, Units: Iterator<Item = Unit>> Waiting<'a, Units> {
    pub(super) fn new(
        kind: &'a Arc<Kind>,
        units: Units,
        state: &'a State,
        pools: &[(&mut Pool, &[Class])],
        now: Timestamp,
    ) -> Option<Self> {
        let mut units = units.peekable();
        let &(id, group) = units.peek()?;
        let job = state.jobs().get(id)?;
        let usable = || pools.iter().filter(|(pool, _)| may_use(state, job, group, &pool.name));
        let is_forbidden = |pool: &Pool, need: &Need| {
            exceeded_cap(state, job, &need.total, &pool.name, &pool.accounts.capacity).is_some()
        };
        let has_gpus = |need: &Need| need.total.get(&Resource::Gpu) > 0;
        let sized = Need::new(&job.spec, group, |at| state.filter(job, at));
        let asked = sized.clone().into_asked(&job.spec, group);
        let will_do = usable().any(|(pool, _)| pool.nodes.could_fit(&sized) && !is_forbidden(pool, &sized));
        let options = usable().filter(|(pool, _)| !will_do && pool.nodes.could_fit(&asked));
        let options = options.filter_map(|(pool, classes)| {
            let sizing = Sizing::smallest(&asked, classes, |need| pool.nodes.could_fit(need))?;
            Some(((is_forbidden(pool, &sizing.need), has_gpus(&sizing.need)), sizing))
        });
        let smallest = options.min_by_key(|(drawbacks, _)| *drawbacks).map(|(_, sizing)| sizing);
        let mut waiting = Self {
            may_take_gpus: has_gpus(smallest.as_ref().map_or(&sized, |sizing| &sizing.need)),
            may_move: kind.can_start && (will_do || smallest.is_some()),
            smallest,
            least_at_once: 0,
            asked: Need::asked_by(state, job, group),
            is_close: Cell::new(false),
            kind,
            units,
            state,
            job,
            group,
            now,
        };
        if kind.at_once > 1 && usable().map(|(_, classes)| classes.len()).sum::<usize>() > 1 {
            let mut options = Vec::new();
            for (pool, classes) in usable() {
                let works = |need: &Need| {
                    pool.nodes.could_fit(need)
                        && !is_forbidden(pool, need)
                        && !waiting.is_over_budget(pool, need)
                };
                let sizings =
                    waiting.allowed(classes).chunks(1).filter_map(|one| Sizing::uniform(&asked, one, works));
                options.extend(sizings.map(|sizing| (waiting.at_once(pool, &sizing.need), sizing)));
            }
            let least = options.iter().map(|(at_once, _)| at_once / 2 + 1).max().unwrap_or(0);
            let first = options.into_iter().find(|(at_once, _)| !will_do && *at_once >= least);
            waiting.smallest = first.map(|(_, sizing)| sizing).or(waiting.smallest.take());
            waiting.least_at_once = least;
        }
        waiting.smallest.take_if(|sizing| sizing.need == sized);
        // A unit that could start as it is waits for some other reason, and another size would not help.
        let sized = Need::of(state, job, group);
        waiting.may_move =
            waiting.may_move && usable().all(|(pool, _)| waiting.places(pool, &sized).is_none());
        Some(waiting)
    }

    fn allowed<'c>(&self, classes: &'c [Class]) -> &'c [Class] {
        &classes[..classes.partition_point(|class| self.may_take_gpus || class.smallest.gpu == 0)]
    }

    /// How many of a sweep's tasks or gangs the pool's nodes could hold at once.
    fn at_once(&self, pool: &Pool, need: &Need) -> usize {
        let of_part = |part: &Part| {
            let members = part.count as usize;
            pool.nodes.count_hosts(part, self.kind.at_once as usize * members) / members
        };
        need.parts.first().map_or(0, of_part)
    }

    fn is_over_budget(&self, pool: &Pool, need: &Need) -> bool {
        let Self { state, job, group, now, .. } = *self;
        let charge = |part: &Part| {
            let spec = job.spec.groups[(group + part.offset) as usize].clone();
            let spec = GroupSpec { request: part.request.clone(), ..spec };
            pool.accounts.budgets.charge_of(&spec, &pool.name).times(part.count)
        };
        state.has_budgets()
            && state.over_budget(job, need.parts.iter().map(charge).sum::<Charge>(), now).is_some()
    }

    /// Where the need could start now, outside the reserved nodes and within the job's caps and budgets.
    fn places(&self, pool: &Pool, need: &Need) -> Option<Vec<Fit>> {
        let reserved = pool.reservations.nodes_kept_from(None, [true; 2], self.now);
        let fits = pool.nodes.picker_excluding(reserved).gang(need)?;
        self.is_close.set(true);
        let user = pool.accounts.jobs.get(&self.job.id)?.user;
        let is_capped = pool.accounts.capped_by(user, &need.total, Usage::committed).is_some();
        (!is_capped && !self.is_over_budget(pool, need)).then_some(fits)
    }

    /// The next unit's ask, and the smallest size with which it could start in the pool now.
    fn opening(&mut self, pool: &Pool, classes: &[Class]) -> Option<(Ask, Sizing)> {
        if !self.may_move || !may_use(self.state, self.job, self.group, &pool.name) {
            return None;
        }
        let &(job, group) = self.units.peek()?;
        let has_enough =
            |need: &Need| self.least_at_once <= 1 || self.at_once(pool, need) >= self.least_at_once;
        let works = |need: &Need| has_enough(need) && self.places(pool, need).is_some();
        Some((pool.accounts.ask_of(job, group)?, Sizing::uniform(&self.asked, self.allowed(classes), works)?))
    }
}

/// Gives units the sizes of the pool's idle nodes, in the order in which they would be served.
pub(super) fn move_to_idle_nodes(
    waiting: &mut [Waiting<impl Iterator<Item = Unit>>],
    pool: &mut Pool,
    classes: &[Class],
    sizes: &mut Vec<GroupSize>,
) {
    let mut hopeful = Vec::from_iter(0..waiting.len());
    let mut taken = Vec::<(NodeId, NodeInfo)>::new();
    while sizes.len() < PLACEMENTS_PER_PLAN {
        let mut first = None::<(usize, Ask, Sizing)>;
        hopeful.retain(|&at| {
            let Some((ask, sizing)) = waiting[at].opening(pool, classes) else { return false };
            if first.as_ref().is_none_or(|(_, best, _)| pool.accounts.compare(ask, *best).is_ahead()) {
                first = Some((at, ask, sizing));
            }
            true
        });
        let Some((at, _, sizing)) = first else { break };
        // The nodes are taken for a moment, so that no more units move than can start.
        for Fit { offset, node, devices } in waiting[at].places(pool, &sizing.need).into_iter().flatten() {
            let Some(part) = sizing.need.parts.iter().find(|part| part.offset == offset) else { continue };
            pool.nodes.update(node, |info| {
                taken.push((node, info.clone()));
                info.take(part.size(), devices);
            });
        }
        sizes.extend(waiting[at].units.next().into_iter().flat_map(|unit| group_sizes(unit, &sizing)));
    }
    taken.into_iter().rev().for_each(|(node, was)| pool.nodes.update(node, |info| *info = was));
}
