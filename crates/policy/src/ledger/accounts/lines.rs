//! A user's lines and families, and the states that keep them out of the order.
//!
//! A line that cannot start is found when it comes first, and is then *blocked* or *parked*. Where the cause is
//! the same for its whole family, the family takes that state in one step. A *stopped* line is found at once,
//! because it must also leave the demand.

use std::collections::BTreeMap;

use allot_model::{QueueId, Resources};
use allot_state::Queues;

use super::Accounts;
use super::records::QueueAccount;
use crate::ledger::ask::{Ask, Asks, ByState, FamilyId, LineAsks, LineId};
use crate::ledger::shapes::Unblocked;

/// One user's waiting tasks of one shape in one leaf, with an ask for each waiting group.
#[derive(Default)]
pub(crate) struct Line {
    pub(crate) waiting: u64,
    pub(crate) asks: LineAsks,
    state: LineState,
    /// The line is not feasible, or a budget does not allow one of its tasks.
    is_stopped: bool,
    /// How many of its tasks are in the user's and the leaf's `sizes`.
    counted: u64,
    /// Whether it is among the user's `scaled_lines`.
    is_scaled: bool,
    /// This line's entries in its family's `asks`.
    indexed: ByState<Option<Ask>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum LineState {
    #[default]
    Active,
    /// The line found no free resources, and may get a reservation.
    Blocked,
    /// The line is skipped for another reason, until whoever parked it unparks it.
    Parked,
}

/// One user's lines of one outline.
#[derive(Default)]
pub(super) struct Family {
    lines: usize,
    state: FamilyState,
    /// The active lines are skipped for this round, because they would take reserved resources.
    is_barred: bool,
    /// The best ask of each line.
    asks: ByState<Asks>,
    /// This family's entries in its user's `asks`.
    indexed: ByState<Option<Ask>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum FamilyState {
    #[default]
    Active,
    /// The outline fits nowhere, so the active lines count as blocked.
    Blocked,
    /// A cap of this queue does not allow the family's request.
    Capped(QueueId),
}

impl Family {
    fn best(&self) -> Option<Ask> {
        self.asks.active.best().into_iter().chain(self.asks.blocked.best()).min()
    }

    fn reindex(&mut self, user: &mut ByState<Asks>) {
        let ByState { active, blocked } = self.asks.best(|ask| ask);
        let asks = match self.state {
            FamilyState::Active => ByState { active: active.filter(|_| !self.is_barred), blocked },
            FamilyState::Blocked => ByState { active: None, blocked: self.best() },
            FamilyState::Capped(_) => ByState::default(),
        };
        user.reindex(&mut self.indexed, asks);
    }
}

impl Accounts {
    /// Whether the line is not feasible, or a budget does not allow one of its tasks.
    pub(crate) fn is_stopped(&self, id: LineId) -> bool {
        self.users.get(id.user).and_then(|user| user.lines.get(&id.shape)).is_some_and(|line| line.is_stopped)
    }

    /// Parks a line until resources are free for it or, if `capped_by` names a queue, until that queue's
    /// usage falls.
    pub(crate) fn park(&mut self, line: LineId, capped_by: Option<QueueId>) {
        let Some(family) = self.family_of(line) else { return };
        if let Some(account) = capped_by.and_then(|queue| self.queues.get_mut(&queue)) {
            account.parked.insert(family);
            let state = FamilyState::Capped(account.queue.id);
            self.change_family(family, |family| family.state = state);
        } else {
            let (with_family, alone) = self.shapes.park(line);
            self.change_family(family, |family| {
                if with_family && family.state == FamilyState::Active {
                    family.state = FamilyState::Blocked;
                }
            });
            let state = if alone { LineState::Blocked } else { LineState::Active };
            self.change_line(line, |line| line.state = state);
        }
        self.reindex_user(line.user);
    }

    pub(crate) fn set_parked(&mut self, id: LineId, parked: bool) {
        self.set_state(id, if parked { LineState::Parked } else { LineState::Active });
    }

    pub(crate) fn set_state(&mut self, id: LineId, state: LineState) {
        if state == LineState::Blocked {
            self.park(id, None);
        } else if self.change_line(id, |line| line.state = state) {
            self.reindex_user(id.user);
        }
    }

    /// Takes the active lines of a family out of the order, or puts them back.
    pub(crate) fn set_family_barred(&mut self, family: FamilyId, is_barred: bool) {
        if self.change_family(family, |family| family.is_barred = is_barred) {
            self.reindex_user(family.user);
        }
    }

    /// Returns `None` if the line no longer exists.
    pub(crate) fn family_of(&self, LineId { user, shape }: LineId) -> Option<FamilyId> {
        let exists = self.users.get(user)?.lines.contains_key(&shape);
        exists.then(|| FamilyId { user, outline: self.shapes.outline_of(shape) })
    }

    /// Unparks what is unblocked, and the families under caps that may allow more. What no longer exists is
    /// skipped. What still cannot start is parked again when it comes first.
    pub(crate) fn unpark(&mut self, Unblocked { mut families, lines }: Unblocked) {
        for queue in std::mem::take(&mut self.usage_fell) {
            if let Some(account) = self.queues.get_mut(&queue) {
                families.extend(std::mem::take(&mut account.parked));
            }
        }
        let mut users = Vec::new();
        for id in families {
            users.extend(
                self.change_family(id, |family| family.state = FamilyState::Active).then_some(id.user),
            );
        }
        for id in lines {
            users.extend(self.change_line(id, |line| line.state = LineState::Active).then_some(id.user));
        }
        self.reindex_users(users);
    }

    /// Unparks every line below `queue`, whatever it was parked for. A stopped line stays stopped.
    pub(crate) fn unpark_below(&mut self, queue: QueueId, queues: &Queues) {
        let mut parked = Unblocked::default();
        let mut unvisited = vec![queue];
        while let Some(queue) = unvisited.pop() {
            let Some(account) = self.queues.get(&queue) else { continue };
            unvisited.extend(queues.children(queue).map(|child| child.id));
            for &user in account.users.values() {
                let families = self.users[user].families.iter();
                let families = families.filter(|(_, family)| family.state != FamilyState::Active);
                parked.families.extend(families.map(|(&outline, _)| FamilyId { user, outline }));
                let lines = self.users[user].lines.iter().filter(|(_, line)| line.state != LineState::Active);
                parked.lines.extend(lines.map(|(&shape, _)| LineId { user, shape }));
            }
        }
        self.unpark(parked);
    }

    /// The best ask of each family that the queue's caps stop.
    pub(super) fn capped_asks(&self, account: &QueueAccount) -> impl Iterator<Item = Ask> {
        let families =
            account.parked.iter().filter_map(|id| self.users.get(id.user)?.families.get(&id.outline));
        families
            .filter(|family| family.state == FamilyState::Capped(account.queue.id))
            .filter_map(Family::best)
    }

    /// Stops or resumes these lines, as their feasibility and their budgets now say. Returns whether any changed.
    pub(crate) fn review_stopped(&mut self, lines: Vec<LineId>) -> bool {
        let mut users = Vec::new();
        for id in lines {
            let Some(user) = self.users.get(id.user) else { continue };
            let Some(line) = user.lines.get(&id.shape) else { continue };
            let is_stopped = self.should_stop(id);
            if line.is_stopped != is_stopped {
                self.dirty_leaves.insert(user.leaf);
                self.change_line(id, |line| line.is_stopped = is_stopped);
                users.push(id.user);
            }
        }
        let changed = !users.is_empty();
        self.reindex_users(users);
        changed
    }

    fn should_stop(&self, id: LineId) -> bool {
        !self.shapes.is_feasible(id.shape) || !self.budgets.allow(&self.users[id.user].budgets, id)
    }

    /// Sets the number of a line's tasks, after its asks have changed. A line begins and ends here. The caller
    /// ranks the user again.
    pub(super) fn set_waiting(&mut self, id: LineId, waiting: u64) {
        if self.users[id.user].lines[&id.shape].waiting == 0 {
            self.watch_budgets(id);
            self.join_family(id);
        }
        self.change_line(id, |line| line.waiting = waiting);
        if waiting == 0 {
            self.leave_family(id);
            self.budgets.unwatch(&self.users[id.user].budgets, id);
            self.users[id.user].lines.remove(&id.shape);
        }
    }

    /// Adds a line to the family of its present outline.
    pub(super) fn join_family(&mut self, id: LineId) {
        let is_stopped = self.should_stop(id);
        self.users[id.user].families.entry(self.shapes.outline_of(id.shape)).or_default().lines += 1;
        self.change_line(id, |line| (line.state, line.is_stopped) = (LineState::Active, is_stopped));
    }

    /// Takes a line out of the order, the demand and its family.
    pub(super) fn leave_family(&mut self, id: LineId) {
        self.change_line(id, |line| line.is_stopped = true);
        let outline = self.shapes.outline_of(id.shape);
        let families = &mut self.users[id.user].families;
        families.entry(outline).and_modify(|family| family.lines -= 1);
        if families[&outline].lines == 0 {
            families.remove(&outline);
        }
    }

    /// Applies `change`, and updates all that depends on the line as far as the user's asks. Returns false if the
    /// line no longer exists.
    pub(super) fn change_line(&mut self, id: LineId, change: impl FnOnce(&mut Line)) -> bool {
        let Some(user) = self.users.get_mut(id.user) else { return false };
        let Some(line) = user.lines.get_mut(&id.shape) else { return false };
        change(line);
        let is_scaled = line.asks.depends_on_scale();
        if std::mem::replace(&mut line.is_scaled, is_scaled) != is_scaled {
            _ = if is_scaled {
                user.scaled_lines.insert(id.shape)
            } else {
                user.scaled_lines.remove(&id.shape)
            };
        }
        if let Some(family) = user.families.get_mut(&self.shapes.outline_of(id.shape)) {
            let best_if = |state| line.asks.best().filter(|_| line.state == state && !line.is_stopped);
            let asks = ByState { active: best_if(LineState::Active), blocked: best_if(LineState::Blocked) };
            family.asks.reindex(&mut line.indexed, asks);
            family.reindex(&mut user.asks);
        }
        let counted = if line.is_stopped { 0 } else { line.waiting };
        let mut change = counted as i64 - std::mem::replace(&mut line.counted, counted) as i64;
        let request = self.shapes.request(id.shape);
        recount(&mut user.sizes, request, change);
        let mut next = Some(user.leaf);
        while let Some(account) = next.filter(|_| change != 0).and_then(|queue| self.queues.get_mut(&queue)) {
            let leaves = recount(&mut account.sizes, request, change);
            change = if account.queue.leaf { leaves } else { change };
            next = account.queue.parent;
        }
        true
    }

    fn change_family(&mut self, id: FamilyId, change: impl FnOnce(&mut Family)) -> bool {
        let Some(user) = self.users.get_mut(id.user) else { return false };
        let Some(family) = user.families.get_mut(&id.outline) else { return false };
        change(family);
        family.reindex(&mut user.asks);
        true
    }
}

/// Adds `change` to the count of a request. Returns 1 if the request is new, -1 if it has gone, and otherwise 0.
fn recount(sizes: &mut BTreeMap<Resources, u64>, request: &Resources, change: i64) -> i64 {
    if change == 0 {
        return 0;
    }
    let Some(count) = sizes.get_mut(request) else {
        sizes.insert(request.clone(), change.unsigned_abs());
        return 1;
    };
    *count = count.saturating_add_signed(change);
    if *count > 0 {
        return 0;
    }
    sizes.remove(request);
    -1
}
