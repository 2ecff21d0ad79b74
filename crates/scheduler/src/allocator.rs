//! The allocator actor. It runs a scheduling round whenever the state changes, a starvation clock fires, a
//! reserved start is due or a budget renews, and proposes the decisions.

use std::time::Duration;

use allot_policy::Ledger;
use allot_state::{Command, Decision, Queues};
use futures_util::future::join_all;
use ractor::ActorCell;
use tokio::time::Instant;

use crate::actor::{ActorResult, Repeat};
use crate::context::Context;
use crate::inbox::Exits;
use crate::preemption::PreemptionRef;
use crate::queue::QueueRef;

/// Up to this many exits are applied speculatively, so that one log entry carries both the exits and the plan
/// that reuses their resources. For more exits, applying them twice would cost more than the saved entry, so
/// the next plan reuses the resources.
const MOST_SPECULATIVE_EXITS: usize = 64;

pub(crate) struct Allocator {
    context: Context,
    ledger: Ledger,
    root: QueueRef,
    preemption: PreemptionRef,
    next_preemption: Instant,
    /// Whether a claim was due in the last round.
    has_claims: bool,
}

impl Repeat for Allocator {
    async fn start(context: Context, myself: ActorCell) -> ActorResult<Self> {
        // Exits are proposed before any round, so that tasks still end even if every round fails.
        let exits = context.inbox.take();
        if !exits.is_empty() {
            context.propose(Command::Exits { exits, refill: None }).await;
        }
        Ok(Self {
            preemption: PreemptionRef::spawn(context.clone(), myself.clone()).await?,
            next_preemption: Instant::now(),
            has_claims: false,
            context,
            ledger: Ledger::default(),
            root: QueueRef::spawn(Queues::ROOT, myself).await?,
        })
    }

    /// Runs one round, and waits until the next is due.
    ///
    /// Only one plan is in flight at a time. The next round handles all that happened meanwhile, so a heavy
    /// load makes rounds larger rather than more frequent.
    async fn step(&mut self) -> ActorResult {
        let began = Instant::now();
        let exits = self.context.inbox.take();
        let mut state = self.context.state();
        // No task may be preempted for resources that these exits have already freed.
        let may_preempt = self.next_preemption <= began;
        let sees_exits = exits.len() <= MOST_SPECULATIVE_EXITS || self.has_claims && may_preempt;
        if sees_exits && !exits.is_empty() {
            state = state.apply_speculatively(&exits, self.context.now()).into();
        }
        let delta = self.ledger.sync(&state);
        let now = state.clock_at(self.context.now());
        drop(state);
        if !delta.is_empty() {
            let capacity = delta.capacity();
            self.root.gather(delta).await?;
            self.ledger.set_shares(self.root.divide(capacity).await?);
        }
        let mut decisions = self.ledger.allocate(now);
        let input = self.ledger.starvation_input();
        if !input.is_empty() {
            decisions.extend(self.ledger.set_clocks(self.root.check_starvation(input).await?));
        }
        metrics::histogram!("allot_round_seconds").record(began.elapsed());
        let commands = self.commands(exits, decisions);
        let mut wake = (!commands.is_empty()).then_some(began);
        join_all(commands.into_iter().map(|command| self.context.propose(command))).await;

        self.has_claims = self.ledger.has_claims(now);
        if self.has_claims {
            let mut is_due_again = true;
            if sees_exits && may_preempt {
                let outcome = self.preemption.serve(std::mem::take(&mut self.ledger), now).await?;
                self.next_preemption = Instant::now() + outcome.pause;
                self.ledger = outcome.ledger;
                is_due_again = outcome.unfinished;
            }
            wake = wake.or(is_due_again.then_some(self.next_preemption));
        }
        // Log time is in whole milliseconds, so the deadline may be almost one millisecond later.
        let deadline = self.ledger.next_wake(now).map(|at| began + at.since(now) + Duration::from_millis(1));
        match wake.into_iter().chain(deadline).min() {
            Some(wake) if wake <= Instant::now() => {}
            Some(wake) => drop(tokio::time::timeout_at(wake, self.wait_for_change()).await),
            None => self.wait_for_change().await,
        }
        Ok(())
    }
}

impl Allocator {
    /// Puts the plan in the same command as the exits, if there are any.
    fn commands(&self, exits: Exits, decisions: Vec<Decision>) -> Vec<Command> {
        let leader_epoch = self.context.leader_epoch;
        let mut commands =
            Vec::from_iter((!exits.is_empty()).then_some(Command::Exits { exits, refill: None }));
        for decision in decisions {
            match (decision, &mut commands[..]) {
                (Decision::Plan(placements), [Command::Exits { refill: refill @ None, .. }]) => {
                    *refill = Some((leader_epoch, placements))
                }
                (decision, _) => commands.push(Command::Decide { leader_epoch, decision }),
            }
        }
        commands
    }

    async fn wait_for_change(&mut self) {
        let inbox = self.context.inbox.clone();
        tokio::select! {
            () = self.context.changed() => {}
            () = inbox.wait_for_exits() => {}
        }
    }
}
