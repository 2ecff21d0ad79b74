//! One claim, of a task or of a whole gang: a node and victims for each member, or nothing.

use allot_model::{AttemptId, NodeId};
use allot_state::{Job, Preemption, State};

use super::Mode;
use super::rules::{Claimant, Scope};
use super::search::{Scratch, Search, Solution, Survey};
use super::tenants::Member;
use crate::ledger::pool::Pool;
use crate::ledger::room::Space;
use crate::need::{Need, Part};

const EFFORT_OF_A_VICTIM: u64 = 200;

/// What has been written into a pool for one claim, which can still be taken back.
#[derive(Default)]
pub(crate) struct Suit {
    /// One for each member.
    pub(crate) preemptions: Vec<Preemption>,
    pub(crate) victims: Vec<(AttemptId, NodeId)>,
    /// Each as it was before a change.
    spaces: Vec<(NodeId, Space)>,
}

pub(crate) struct Court<'a, 'b> {
    pub(crate) state: &'a State,
    pub(crate) pool: &'b mut Pool,
    pub(crate) mode: Mode,
    pub(crate) scratch: &'b mut Scratch<'a>,
}

impl<'a> Court<'a, '_> {
    /// Asks about the claim of the need's first task.
    pub(crate) fn search<T>(
        &mut self,
        (job, group): (&'a Job, u32),
        need: &Need,
        scope: Scope,
        ask: impl FnOnce(&mut Search<'a, '_>) -> T,
    ) -> Option<T> {
        let part = need.parts.first()?;
        let of = Member::new(job, group + part.offset, &self.pool.accounts)?;
        Some(ask(&mut Search::new(
            self.state,
            self.pool,
            Claimant { of, scope, part, request: &need.total },
            self.mode,
            self.scratch,
        )))
    }

    /// Writes the victims and the holds into the pool, unless some member can be given no room.
    pub(crate) fn hear(
        &mut self,
        (job, group): (&'a Job, u32),
        need: &Need,
        scope: Scope,
        survey: &mut Survey,
    ) -> Option<Suit> {
        if matches!(survey, Survey::Hopeless) || !self.pool.room.could_hold(need) {
            return None;
        }
        let mut suit = Suit::default();
        let mut rest = need.total.clone();
        for part in &need.parts {
            let of = Member::new(job, group + part.offset, &self.pool.accounts)?;
            let mut own_survey = Survey::default();
            for _ in 0..part.count {
                let claimant = Claimant { of, scope, part, request: &rest };
                let mut search = Search::new(self.state, self.pool, claimant, self.mode, self.scratch);
                let Some(solution) =
                    search.solve(if need.one_task().is_some() { survey } else { &mut own_survey })
                else {
                    self.take_back(suit);
                    *survey = Survey::Hopeless;
                    return None;
                };
                suit.preemptions.push(search.decision(&solution));
                self.write_in(of, part, solution, &mut suit);
                rest.subtract(&part.request);
            }
        }
        Some(suit)
    }

    pub(crate) fn take_back(&mut self, suit: Suit) {
        if suit.preemptions.is_empty() {
            return;
        }
        let Pool { accounts, room, .. } = &mut *self.pool;
        suit.spaces.into_iter().rev().for_each(|(node, was)| room.amend(node, |space| *space = was));
        for (AttemptId { task, .. }, _) in &suit.victims {
            accounts.amend(task.job, task.group, |tasks| tasks.here.stopping -= 1);
        }
        suit.preemptions
            .iter()
            .for_each(|member| accounts.amend(member.job, member.group, |tasks| tasks.here.nominated -= 1));
        self.scratch.tenants.give_back(suit.victims.iter().map(|(id, _)| *id));
        self.scratch.ranking = Default::default();
    }

    fn write_in(
        &mut self,
        of: Member<'a>,
        part: &Part,
        Solution { node, devices, trial }: Solution<'a>,
        suit: &mut Suit,
    ) {
        let Pool { accounts, room, .. } = &mut *self.pool;
        for (victim, _) in &trial.victims {
            for body in victim.bodies(self.state, None) {
                accounts.amend(body.id.task.job, body.id.task.group, |tasks| tasks.here.stopping += 1);
                room.amend(body.node, |space| {
                    suit.spaces.push((body.node, space.clone()));
                    space.expect_back(body.request, body.devices);
                });
                self.scratch.tenants.take(body.id);
                self.scratch.effort += EFFORT_OF_A_VICTIM;
                suit.victims.push((body.id, body.node));
            }
            self.scratch.ranking.refile(victim.of, accounts, self.state.queues());
        }
        accounts.amend(of.job, of.group, |tasks| tasks.here.nominated += 1);
        room.amend(node, |space| {
            suit.spaces.push((node, space.clone()));
            space.take(&part.request, devices);
        });
        self.scratch.ranking.refile(of, accounts, self.state.queues());
    }
}
