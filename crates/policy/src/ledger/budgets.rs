//! What is left of the budgets that one pool's users are under, less what this round has decided.
//!
//! Each budget sorts its lines by how much they need. When what is left changes, only the lines between the old
//! amount and the new are visited.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};

use allot_model::{GroupSpec, JobSpec, Name, QueueId, Reason, Resources, Timestamp};
use allot_state::{BudgetId, Charge, Job, State};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::ask::LineId;
use super::pool::Pool;

/// CPU, GPUs and cost, as [`Charge`] measures them.
pub(crate) type Amounts = [u128; 3];
pub(crate) type BudgetSlot = usize;

const UNLIMITED: u128 = u128::MAX;
const LAST_LINE: LineId = LineId { user: usize::MAX, shape: usize::MAX };

#[derive(Default)]
pub(crate) struct Budgets {
    /// This is `None` while no queue has a budget.
    state: Option<State>,
    /// The latest log time that the state or a round has had.
    now: Timestamp,
    budgets: Slab<Budget>,
    by_id: FxHashMap<BudgetId, BudgetSlot>,
    /// What must be left for one task or gang of each line that is under a budget.
    needs: FxHashMap<LineId, Amounts>,
    /// The budgets that must be read again, from the given time on.
    due: BTreeSet<(Timestamp, BudgetSlot)>,
    /// The times at which a budget will stop or resume a line, if nothing else happens.
    wakes: BTreeSet<(Timestamp, BudgetSlot)>,
    /// The charges that the other pools have not been told of.
    unshared: BTreeMap<BudgetId, Amounts>,
    /// How many of the pool's nodes have each capacity.
    pub(super) node_sizes: BTreeMap<Resources, usize>,
}

struct Budget {
    id: BudgetId,
    /// How many users' accounts refer to it.
    users: usize,
    left: Amounts,
    /// What has been decided since the state was read, in every pool.
    planned: Amounts,
    /// For each limited unit, the lines that need some of it, by how much.
    lines: [BTreeSet<(u128, LineId)>; 3],
    due: Timestamp,
    wake: Option<Timestamp>,
}

/// Why a budget does not let the group's task or gang start in the pool. `ledger` is `None` for a pool with no
/// nodes.
pub(crate) fn over_budget(
    state: &State,
    job: &Job,
    group: u32,
    pool: &str,
    ledger: Option<&Pool>,
    now: Timestamp,
) -> Option<Reason> {
    state.queues().budgets_of(job.queue, &job.user).next()?;
    let sizes = ledger.map(|pool| &pool.accounts.budgets.node_sizes);
    let charge = unit_charge(&job.spec, group, |group| dearest(state, group, pool, sizes));
    state.over_budget(job, charge, now)
}

/// The charge for the task or the whole gang that starts at `group`.
pub(super) fn unit_charge(spec: &JobSpec, group: u32, charge: impl Fn(&GroupSpec) -> Charge) -> Charge {
    spec.unit_of(group).map(|at| charge(&spec.groups[at as usize]).times(spec.members_of(at))).sum()
}

/// Whether a task's cost depends on the size of its node.
fn is_priced_by_node(state: &State, pool: &str) -> bool {
    state.queues().rules().pools.get(pool).is_some_and(|pool| pool.cost.0 > 0 && pool.scaling.is_none())
}

/// The charge for one task on the node where it costs most. The node is not chosen yet, so a start that is
/// allowed must be allowed on any.
fn dearest(
    state: &State,
    group: &GroupSpec,
    pool: &str,
    sizes: Option<&BTreeMap<Resources, usize>>,
) -> Charge {
    let sizes = sizes.filter(|_| is_priced_by_node(state, pool)).into_iter().flat_map(BTreeMap::keys);
    let charges =
        sizes.filter(|size| group.request.fits_in(size)).map(|size| state.charge(group, pool, Some(size)));
    let dearest = charges.max_by_key(|charge| charge.needs());
    dearest.unwrap_or_else(|| state.charge(group, pool, Some(&group.request)))
}

impl Budgets {
    /// Takes a new state, in which the `changed` budgets may differ, or any budget if that is `None`. Their lines
    /// are reviewed by the next call of [`Self::advance`].
    pub(super) fn follow(&mut self, state: &State, changed: Option<&BTreeSet<BudgetId>>) {
        self.state = state.has_budgets().then(|| state.clone());
        self.now = self.now.max(state.clock());
        self.unshared.clear();
        let slots: Vec<_> = match changed {
            Some(changed) => changed.iter().filter_map(|id| self.by_id.get(id)).copied().collect(),
            None => self.by_id.values().copied().collect(),
        };
        for slot in slots {
            self.budgets[slot].planned = [0; 3];
            self.schedule(slot, Timestamp(0), None);
        }
    }

    /// Lets go of the state, which would otherwise stay in memory while the pool has no nodes.
    pub(super) fn suspend(&mut self) {
        self.state = None;
    }

    /// Reads the budgets that are due by log time `now`. Returns the lines that may have been stopped or resumed.
    pub(crate) fn advance(&mut self, now: Timestamp) -> Vec<LineId> {
        self.now = self.now.max(now);
        let due = Vec::from_iter(self.due.range(..=(self.now, BudgetSlot::MAX)).map(|(_, slot)| *slot));
        due.into_iter().flat_map(|slot| self.read(slot)).collect()
    }

    pub(super) fn wake(&self) -> Option<Timestamp> {
        self.wakes.first().map(|(time, _)| *time)
    }

    /// Returns whether the charges for the pool's tasks may have changed.
    pub(super) fn replace_node(&mut self, old: Option<&Resources>, new: Option<&Resources>) -> bool {
        let mut sizes_changed = false;
        if let Some(size) = new {
            sizes_changed |= !self.node_sizes.contains_key(size);
            *self.node_sizes.entry(size.clone()).or_default() += 1;
        }
        match old.and_then(|size| self.node_sizes.remove_entry(size)) {
            Some((size, nodes @ 2..)) => _ = self.node_sizes.insert(size, nodes - 1),
            last => sizes_changed |= last.is_some(),
        }
        sizes_changed
    }

    /// The lines whose needs depend on the sizes of the pool's nodes.
    pub(crate) fn lines_priced_by_node(&self, pool: &str) -> Vec<LineId> {
        let is_priced = self.state.as_ref().is_some_and(|state| is_priced_by_node(state, pool));
        if is_priced { self.needs.keys().copied().collect() } else { Vec::new() }
    }

    pub(crate) fn charge_of(&self, group: &GroupSpec, pool: &str) -> Charge {
        let charge = |state| dearest(state, group, pool, Some(&self.node_sizes));
        self.state.as_ref().map(charge).unwrap_or_default()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.budgets.is_empty()
    }

    /// Returns the budgets of a user in a leaf. They are kept until they are given to [`Self::close`].
    pub(crate) fn open(&mut self, leaf: QueueId, user: &Name) -> Vec<BudgetSlot> {
        let ids = Vec::from_iter(self.state.iter().flat_map(|state| state.queues().budgets_of(leaf, user)));
        let open = |id: BudgetId| {
            let slot = self.by_id.get(&id).copied().unwrap_or_else(|| {
                let (due, lines) = (Timestamp(0), Default::default());
                let budget = Budget {
                    id: id.clone(),
                    users: 0,
                    left: [0; 3],
                    planned: [0; 3],
                    lines,
                    due,
                    wake: None,
                };
                let slot = self.budgets.insert(budget);
                self.by_id.insert(id, slot);
                self.read(slot);
                slot
            });
            self.budgets[slot].users += 1;
            slot
        };
        ids.into_iter().map(open).collect()
    }

    pub(crate) fn close(&mut self, slots: &[BudgetSlot]) {
        for &slot in slots {
            self.budgets[slot].users -= 1;
            if self.budgets[slot].users == 0 {
                self.schedule(slot, Timestamp(0), None);
                self.due.remove(&(Timestamp(0), slot));
                self.by_id.remove(&self.budgets.remove(slot).id);
            }
        }
    }

    /// Adds a line to its user's budgets.
    pub(crate) fn watch(&mut self, slots: &[BudgetSlot], line: LineId, needs: Amounts) {
        self.needs.insert(line, needs);
        for &slot in slots {
            let Budget { left, lines, .. } = &mut self.budgets[slot];
            for unit in (0..needs.len()).filter(|unit| needs[*unit] > 0 && left[*unit] != UNLIMITED) {
                lines[unit].insert((needs[unit], line));
            }
            self.schedule(slot, Timestamp(0), None);
        }
    }

    pub(crate) fn unwatch(&mut self, slots: &[BudgetSlot], line: LineId) {
        let Some(needs) = self.needs.remove(&line) else { return };
        for &slot in slots {
            for (lines, need) in self.budgets[slot].lines.iter_mut().zip(needs) {
                lines.remove(&(need, line));
            }
        }
    }

    /// Whether these budgets allow one more of the line's tasks.
    pub(crate) fn allow(&self, slots: &[BudgetSlot], line: LineId) -> bool {
        slots.iter().all(|slot| self.allows_after(*slot, line, [0; 3]))
    }

    /// Whether the budget would allow one more of the line's tasks after it has lost `amounts`.
    pub(crate) fn allows_after(&self, slot: BudgetSlot, line: LineId, amounts: Amounts) -> bool {
        let left = minus(self.budgets[slot].left, amounts);
        self.needs.get(&line).is_none_or(|needs| needs.iter().zip(left).all(|(need, left)| *need <= left))
    }

    /// Records a decision, and takes back one that was rolled back. Returns the lines that may have been stopped
    /// or resumed.
    pub(crate) fn charge(&mut self, slots: &[BudgetSlot], amounts: Amounts, refund: Amounts) -> Vec<LineId> {
        let mut crossed = Vec::new();
        for &slot in slots {
            let budget = &mut self.budgets[slot];
            let unshared = self.unshared.entry(budget.id.clone()).or_default();
            for sum in [unshared, &mut budget.planned] {
                *sum = minus(plus(*sum, amounts), refund);
            }
            crossed.extend(self.read(slot));
        }
        crossed
    }

    pub(super) fn take_unshared(&mut self) -> BTreeMap<BudgetId, Amounts> {
        std::mem::take(&mut self.unshared)
    }

    /// As [`Self::charge`], for the decisions of another pool.
    pub(super) fn share(&mut self, charges: &BTreeMap<BudgetId, Amounts>) -> Vec<LineId> {
        let mut crossed = Vec::new();
        for (id, amounts) in charges {
            let Some(&slot) = self.by_id.get(id) else { continue };
            self.budgets[slot].planned = plus(self.budgets[slot].planned, *amounts);
            crossed.extend(self.read(slot));
        }
        crossed
    }

    /// Works out what is left now, and when that will next matter. Returns the lines that lie between the old
    /// amounts and the new.
    fn read(&mut self, slot: BudgetSlot) -> Vec<LineId> {
        let budget = &mut self.budgets[slot];
        let balance_at = |time| self.state.as_ref()?.balance(&budget.id, time);
        // The budget's queue may just have been removed.
        let Some(balance) = balance_at(self.now) else { return Vec::new() };
        let left = minus(balance.left, budget.planned);
        let mut crossed = Vec::new();
        let mut wakes = Vec::new();
        for (unit, lines) in budget.lines.iter().enumerate().filter(|(_, lines)| !lines.is_empty()) {
            let [old, new] = [budget.left[unit], left[unit]].map(|left| (left, LAST_LINE));
            crossed
                .extend(lines.range((Excluded(old.min(new)), Included(old.max(new)))).map(|(_, line)| *line));
            if let Some((dearest_allowed, _)) = lines.range(..=new).next_back()
                && let Some(millis) = (left[unit] - dearest_allowed).checked_div(balance.drain[unit])
            {
                let millis = u64::try_from(millis).unwrap_or(u64::MAX);
                wakes.push(Timestamp(self.now.0.saturating_add(millis).saturating_add(1)));
            }
            // A line that a whole budget cannot cover is no reason to wake.
            if let Some((cheapest_stopped, _)) = lines.range((Excluded(new), Unbounded)).next()
                && balance_at(balance.renews).is_some_and(|renewed| *cheapest_stopped <= renewed.left[unit])
            {
                wakes.push(balance.renews);
            }
        }
        budget.left = left;
        let wake = wakes.into_iter().min();
        self.schedule(slot, wake.map_or(balance.steady_until, |wake| wake.min(balance.steady_until)), wake);
        crossed
    }

    fn schedule(&mut self, slot: BudgetSlot, due: Timestamp, wake: Option<Timestamp>) {
        let budget = &mut self.budgets[slot];
        self.due.remove(&(std::mem::replace(&mut budget.due, due), slot));
        self.due.insert((due, slot));
        if let Some(old) = std::mem::replace(&mut budget.wake, wake) {
            self.wakes.remove(&(old, slot));
        }
        self.wakes.extend(wake.map(|wake| (wake, slot)));
    }
}

fn plus(a: Amounts, b: Amounts) -> Amounts {
    std::array::from_fn(|unit| a[unit].saturating_add(b[unit]))
}

/// An unlimited amount stays so.
fn minus(a: Amounts, b: Amounts) -> Amounts {
    std::array::from_fn(|unit| if a[unit] == UNLIMITED { UNLIMITED } else { a[unit].saturating_sub(b[unit]) })
}
