//! Going through the tasks that a claimant could take, past whole queues, users and jobs that it could not.

use std::ops::ControlFlow::{self, Continue};

use allot_model::{JobId, Order, Precedence, QueueId};

use super::ranking::Rank;
use super::rules::{Claimant, Freed, Scope};
use super::search::Search;
use super::tenants::{Member, Tenant};
use crate::ledger::offer::Party;

enum Step {
    Enter,
    Skip,
    /// Nor can any sibling after it yield.
    Stop,
}

impl<'a: 'b, 'b> Search<'a, 'b> {
    /// Visits the tasks below `queue` that could be taken on their own, likeliest victim first.
    pub(super) fn walk(
        &mut self,
        queue: QueueId,
        owed: Option<bool>,
        visit: &mut impl FnMut(&mut Self, Tenant<'a>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        // Where the walk leaves the claimant's path, it is settled whether a guarantee backs the claim.
        let path = &self.judge.queue(self.judge.claimant.of.leaf).path;
        let own_side = path.iter().skip_while(|above| **above != queue).nth(1).copied();
        let owed = owed.or_else(|| own_side.map(|side| self.judge.is_owed(side, &Freed::default())));
        self.children(Party::Queue(queue), |search, rank| match rank.party {
            Party::Queue(child) if Some(child) == own_side => match search.judge.claimant.scope {
                Scope::Across(starved) if starved == child => Continue(Step::Skip),
                _ => search.walk(child, None, visit).map_continue(|()| Step::Enter),
            },
            Party::Queue(child) => {
                let account = search.judge.queue(child);
                if owed == Some(true) || !account.stakes.usage.fits_in(&account.entitlement.share) {
                    search.walk(child, owed, visit)?;
                }
                Continue(Step::Enter)
            }
            user => match search.step(rank) {
                Step::Enter => search
                    .children(user, |search, rank| match (search.step(rank), rank.party) {
                        (Step::Enter, Party::Job(job)) => {
                            search.walk_job(job, visit).map_continue(|()| Step::Enter)
                        }
                        (step, _) => Continue(step),
                    })
                    .map_continue(|()| Step::Enter),
                step => Continue(step),
            },
        })
    }

    fn children(
        &mut self,
        parent: Party,
        mut visit: impl FnMut(&mut Self, Rank) -> ControlFlow<(), Step>,
    ) -> ControlFlow<()> {
        let mut last = None;
        while let Some(rank) =
            self.scratch.ranking.next(parent, last, self.judge.accounts, self.state.queues())
        {
            self.scratch.effort += 1;
            last = Some(rank);
            if let Step::Stop = visit(self, rank)? {
                break;
            }
        }
        Continue(())
    }

    /// Within a queue, passes over the users and jobs that plainly rank no lower than the claimant.
    fn step(&self, rank: Rank) -> Step {
        let Claimant { of, scope, .. } = self.judge.claimant;
        let accounts = self.judge.accounts;
        let settings = &self.judge.queue(of.leaf).queue.settings;
        let priority_first = settings.precedence == Precedence::PriorityFirst;
        let by_priority = rank.class.cmp(&-i64::from(of.priority));
        let has_more = |own| rank.load > self.judge.load_after(own, &Freed::default());
        match rank.party {
            _ if scope != Scope::Within => Step::Enter,
            Party::User(user)
                if user == of.user
                    || priority_first && by_priority.is_gt()
                    || has_more(Party::User(of.user)) =>
            {
                Step::Enter
            }
            Party::Job(job) if accounts.jobs[&job].user != of.user => {
                if priority_first && by_priority.is_lt() { Step::Stop } else { Step::Enter }
            }
            Party::Job(_) if by_priority.is_gt() => Step::Enter,
            Party::Job(_)
                if by_priority.is_eq() && settings.order == Order::Fair && has_more(Party::Job(of.job)) =>
            {
                Step::Enter
            }
            Party::Job(_) => Step::Stop,
            _ => Step::Skip,
        }
    }

    fn walk_job(
        &mut self,
        job: JobId,
        visit: &mut impl FnMut(&mut Self, Tenant<'a>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        for of in self.members(job) {
            self.scratch.met_observers |= self.judge.is_observer(of);
            if self.judge.lawful_of(of, &Freed::default()).is_err() {
                continue;
            }
            let count = self.scratch.tenants.of(of, self.state, |node| self.room.space(node).is_some()).len();
            for position in (0..count).rev() {
                self.scratch.effort += 1;
                self.scratch
                    .tenants
                    .nth_of(of, position)
                    .map_or(Continue(()), |tenant| visit(self, tenant))?;
            }
        }
        Continue(())
    }

    /// The job's groups that run here, drivers last.
    pub(super) fn members(&self, id: JobId) -> Vec<Member<'a>> {
        let Some((job, account)) = self.state.jobs().get(id).zip(self.judge.accounts.jobs.get(&id)) else {
            return Vec::new();
        };
        let running = account
            .groups
            .iter()
            .zip(0..job.groups.len() as u32)
            .rev()
            .filter(|(group, _)| group.tasks.here.live > 0);
        let mut members =
            Vec::from_iter(running.filter_map(|(_, at)| Member::new(job, at, self.judge.accounts)));
        members.sort_by_key(|of| of.spec.driver);
        members
    }
}
