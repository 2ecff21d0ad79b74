//! Which tasks a claimant may take, and which of two goes first.

use std::cmp::Ordering;

use allot_model::{Clock, Grounds, Order, Precedence, QueueId, Resources, Rule, Side, Spared, Weight};
use allot_state::State;
use rustc_hash::FxHashMap;

use super::Mode;
use super::tenants::{Member, Tenant};
use crate::ledger::accounts::{Accounts, QueueAccount};
use crate::ledger::offer::Party;
use crate::load::{Ratio, load};
use crate::need::Part;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    /// From outside the deepest starved queue above the claimant.
    Across(QueueId),
    Within,
}

#[derive(Clone, Copy)]
pub(crate) struct Claimant<'a> {
    pub(crate) of: Member<'a>,
    pub(crate) scope: Scope,
    /// The task that needs a node.
    pub(crate) part: &'a Part,
    /// What it is judged by: its own request, with those of the rest of its gang.
    pub(crate) request: &'a Resources,
}

/// What the victims chosen so far would give back, at each level.
#[derive(Clone, Default)]
pub(super) struct Freed(FxHashMap<Party, Resources>);

impl Freed {
    pub(super) fn add(&mut self, victim: Member, accounts: &Accounts) {
        let (_, weight) = victim.weight(accounts);
        victim.path(accounts).for_each(|party| self.0.entry(party).or_default().add(&weight));
    }

    pub(super) fn undo(&mut self, victim: Member, accounts: &Accounts) {
        let (_, weight) = victim.weight(accounts);
        victim.path(accounts).for_each(|party| self.0.entry(party).or_default().subtract(&weight));
    }
}

/// The rules for one claim.
#[derive(Clone, Copy)]
pub(super) struct Judge<'a> {
    pub(super) state: &'a State,
    pub(super) accounts: &'a Accounts,
    pub(super) claimant: Claimant<'a>,
    pub(super) mode: Mode,
    pub(super) heeds_protection: bool,
}

impl<'a> Judge<'a> {
    pub(super) fn request(&self) -> &'a Resources {
        self.claimant.request
    }

    pub(super) fn queue(&self, id: QueueId) -> &'a QueueAccount {
        &self.accounts.queues[&id]
    }

    /// Whether only `observe_only` keeps this group's tasks from being looked at.
    pub(super) fn is_observer(&self, victim: Member) -> bool {
        self.mode == Mode::Real && self.queue(victim.leaf).queue.settings.preemption.observe_only
    }

    /// The rule by which one more task may be taken, after those that are `freed`.
    pub(super) fn lawful(&self, victim: &Tenant, freed: &Freed) -> Result<Rule, Spared> {
        let rule = self.lawful_of(victim.of, freed)?;
        if victim.shield.is_some_and(|shield| shield >= rule.strength()) {
            Err(Spared::JustClaimed)
        } else {
            Ok(rule)
        }
    }

    /// As [`Self::lawful`], for any of a group's tasks that no claim started.
    pub(super) fn lawful_of(&self, victim: Member, freed: &Freed) -> Result<Rule, Spared> {
        let is_protected =
            !self.queue(victim.leaf).queue.settings.preemption.preemptable || self.is_observer(victim);
        if is_protected && self.heeds_protection {
            return Err(Spared::Protected);
        }
        let rule = match self.claimant.scope {
            Scope::Across(starved) => self.across(victim, starved, freed)?,
            Scope::Within => self.within(victim)?,
        };
        if self.stays_ahead(victim, rule, freed, &victim.weight(self.accounts).1) {
            Ok(rule)
        } else {
            Err(Spared::WouldBeWorseOff)
        }
    }

    /// Whether the victim's side, less what is `freed` and `more`, keeps its guarantees and has no lower a load
    /// than the claimant's after the swap.
    pub(super) fn stays_ahead(&self, victim: Member, rule: Rule, freed: &Freed, more: &Resources) -> bool {
        if matches!(rule, Rule::Guarantee | Rule::Priority) {
            return true;
        }
        let (theirs, ours) = self.sides(victim, self.claimant.of);
        // A queue that was pushed under its guarantee would take the room straight back, and so on for ever.
        let would_starve = |party| match party {
            Party::Queue(id) => self.queue(id).floors().is_under(
                Clock::Guarantee,
                &self.usage(party, freed).minus(more),
                &victim.spec.request,
            ),
            _ => false,
        };
        let mut their_side = victim.path(self.accounts).skip_while(|party| *party != theirs);
        !their_side.any(would_starve)
            && self.load(theirs, &self.usage(theirs, freed).minus(more), &victim.spec.request)
                >= self.load_after(ours, freed)
    }

    /// The load of one of the claimant's own levels, once it has started.
    pub(super) fn load_after(&self, party: Party, freed: &Freed) -> Ratio {
        self.load(party, &self.usage(party, freed).plus(self.request()), self.request())
    }

    /// Whether the claimant is within the guarantee of this queue above it.
    pub(super) fn is_owed(&self, side: QueueId, freed: &Freed) -> bool {
        self.queue(side)
            .owed
            .covers(&self.usage(Party::Queue(side), freed).plus(self.request()), self.request())
    }

    fn across(&self, victim: Member, starved: QueueId, freed: &Freed) -> Result<Rule, Spared> {
        let theirs = &self.queue(victim.leaf).path;
        let ours = &self.queue(self.claimant.of.leaf).path;
        if theirs.contains(&starved) {
            return Err(Spared::SameSide);
        }
        let fork = theirs.iter().zip(ours).take_while(|(a, b)| a == b).count();
        let request = &victim.spec.request;
        let mut over_share = true;
        for &id in &theirs[fork..] {
            let account = self.queue(id);
            let usage = self.usage(Party::Queue(id), freed);
            if account.owed.covers(&usage, request) {
                return Err(Spared::WithinGuarantee);
            }
            over_share &= request.overlaps(&usage.minus(&account.entitlement.share));
        }
        match (self.is_owed(ours[fork], freed), over_share) {
            (true, _) => Ok(Rule::Guarantee),
            (false, true) => Ok(Rule::FairShare),
            (false, false) => Err(Spared::WithinShare),
        }
    }

    fn within(&self, victim: Member) -> Result<Rule, Spared> {
        let claimant = self.claimant.of;
        let settings = &self.queue(claimant.leaf).queue.settings;
        let same_user = victim.user == claimant.user;
        let by_priority = match same_user || settings.precedence == Precedence::PriorityFirst {
            true => claimant.priority.cmp(&victim.priority),
            false => Ordering::Equal,
        };
        let rule = match by_priority {
            _ if victim.leaf != claimant.leaf => return Err(Spared::NotOutranked),
            Ordering::Greater => Rule::Priority,
            Ordering::Equal if !same_user => Rule::BetweenUsers,
            Ordering::Equal if victim.job != claimant.job && settings.order == Order::Fair => {
                Rule::BetweenJobs
            }
            _ => return Err(Spared::NotOutranked),
        };
        if victim.spec.driver { Err(Spared::Driver) } else { Ok(rule) }
    }

    /// `Greater` if `a` should be taken before `b`: drivers last, then in the reverse of the order of offers, youngest first.
    pub(super) fn order(&self, a: &Tenant, b: &Tenant, freed: &Freed) -> Ordering {
        let by_offers = || {
            let (side_a, side_b) = self.sides(a.of, b.of);
            let load = |party, of: Member| self.load(party, &self.usage(party, freed), &of.spec.request);
            let by_load = || load(side_a, a.of).cmp(&load(side_b, b.of));
            let by_priority = b.of.priority.cmp(&a.of.priority);
            let settings = &self.queue(a.of.leaf).queue.settings;
            match (side_a, side_b) {
                (Party::Queue(queue_a), Party::Queue(queue_b)) => {
                    let is_owed = |id, of: Member| {
                        self.queue(id).owed.covers(&self.usage(Party::Queue(id), freed), &of.spec.request)
                    };
                    is_owed(queue_b, b.of).cmp(&is_owed(queue_a, a.of)).then_with(by_load)
                }
                (Party::User(_), _) if settings.precedence == Precedence::UserLimitFirst => {
                    by_load().then(by_priority)
                }
                (Party::User(_), _) => by_priority.then_with(by_load),
                _ if a.of.job == b.of.job => Ordering::Equal,
                _ if settings.order == Order::Fair => {
                    by_priority.then_with(by_load).then(a.of.job.cmp(&b.of.job))
                }
                _ => by_priority.then(a.of.job.cmp(&b.of.job)),
            }
        };
        let class = |tenant: &Tenant| (tenant.doomed, !tenant.of.spec.driver);
        class(a).cmp(&class(b)).then_with(by_offers).then_with(|| a.youth().cmp(&b.youth()))
    }

    /// Both sides as they stand before the swap.
    pub(super) fn grounds(&self, victim: Member, rule: Rule) -> Grounds {
        let (theirs, ours) = self.sides(victim, self.claimant.of);
        let side = |party, of: Member| {
            let (name, queue) = match party {
                Party::Queue(id) => (self.queue(id).queue.path.as_str().into(), id),
                Party::User(id) => (self.accounts.users[id].name.clone(), of.leaf),
                Party::Job(id) => (format!("job {id}").into(), of.leaf),
            };
            let usage = party.usage(self.accounts);
            let share = &self.queue(queue).entitlement.share;
            let request = &of.spec.request;
            Side {
                name,
                usage: usage.of_those_in(request),
                share: share.of_those_in(request),
                priority: of.priority,
            }
        };
        Grounds { rule, victim: side(theirs, victim), claimant: side(ours, self.claimant.of) }
    }

    /// The two levels at which their paths part.
    fn sides(&self, a: Member, b: Member) -> (Party, Party) {
        let parted = a.path(self.accounts).zip(b.path(self.accounts)).find(|(a, b)| a != b);
        parted.unwrap_or((Party::Job(a.job), Party::Job(b.job)))
    }

    fn usage(&self, party: Party, freed: &Freed) -> Resources {
        let usage = party.usage(self.accounts);
        freed.0.get(&party).map_or_else(|| usage.clone(), |freed| usage.minus(freed))
    }

    fn load(&self, party: Party, usage: &Resources, request: &Resources) -> Ratio {
        match party {
            Party::Queue(id) => self.accounts.load_of(self.queue(id), usage, request),
            _ => load(usage, request, self.accounts.capacity(), Weight::ONE),
        }
    }
}
