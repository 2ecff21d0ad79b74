//! Charges the budgets for a round's decisions, and stops the lines that they no longer allow.

use allot_model::{JobId, Timestamp};
use allot_state::Charge;

use super::Accounts;
use super::records::Tasks;
use crate::ledger::ask::{Ask, LineId};
use crate::ledger::budgets::unit_charge;

impl Accounts {
    /// Stops and resumes lines, as the budgets stand at log time `now`. Returns whether there were any.
    pub(crate) fn advance_budgets(&mut self, now: Timestamp) -> bool {
        let crossed = self.budgets.advance(now);
        self.review_stopped(crossed)
    }

    /// Whether starting `ask` would leave too little in some budget for `other`.
    pub(crate) fn would_exhaust_budget(&self, ask: Ask, other: Ask) -> bool {
        let [ours, theirs] = [ask, other].map(|ask| &self.users[ask.line.user].budgets);
        let mut shared = ours.iter().filter(|slot| theirs.contains(slot));
        shared.any(|slot| !self.budgets.allows_after(*slot, other.line, self.charge_of(ask).amounts()))
    }

    /// Works out again what the lines need, after the sizes of the pool's nodes have changed.
    pub(crate) fn reprice(&mut self) {
        let lines = self.budgets.lines_priced_by_node(&self.pool);
        for &line in &lines {
            self.budgets.unwatch(&self.users[line.user].budgets, line);
            self.watch_budgets(line);
        }
        self.review_stopped(lines);
    }

    pub(super) fn watch_budgets(&mut self, line: LineId) {
        let user = &self.users[line.user];
        if let Some(ask) = user.lines[&line.shape].asks.best().filter(|_| !user.budgets.is_empty()) {
            let needs = self.charge_of(ask).needs();
            self.budgets.watch(&user.budgets, line, needs);
        }
    }

    /// Charges for the tasks that `change` starts or nominates. Only a nomination that was itself charged here is
    /// refunded, since the state counts any other until it is released there.
    pub(super) fn charge(&mut self, id: JobId, change: impl Fn(u32, &mut Tasks)) {
        if self.budgets.is_empty() {
            return;
        }
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let (mut charge, mut refund) = (Charge::default(), Charge::default());
        for ((group, spec), at) in job.groups.iter_mut().zip(&job.spec.groups).zip(0..) {
            let mut tasks = group.tasks;
            change(at, &mut tasks);
            let [before, after] = [group.tasks.here, tasks.here];
            let [had, has] = [before, after].map(|here| here.live + here.nominated);
            if has > had {
                charge = charge + self.budgets.charge_of(spec, &self.pool).times(has - had);
                group.charged_nominations += after.nominated.saturating_sub(before.nominated);
            } else if let withdrawn @ 1.. = group.charged_nominations.min(had - has) {
                refund = refund + self.budgets.charge_of(spec, &self.pool).times(withdrawn);
                group.charged_nominations -= withdrawn;
            }
        }
        if charge.amounts() != refund.amounts() {
            let crossed =
                self.budgets.charge(&self.users[job.user].budgets, charge.amounts(), refund.amounts());
            self.review_stopped(crossed);
        }
    }

    fn charge_of(&self, ask: Ask) -> Charge {
        unit_charge(&self.jobs[&ask.job].spec, ask.group, |group| self.budgets.charge_of(group, &self.pool))
    }
}
