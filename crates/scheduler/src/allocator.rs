//! Runs a round whenever the state changes or a starvation clock fires, and proposes what it decides.

use std::time::Duration;

use allot_policy::Ledger;
use allot_state::{Command, Decision, Queues};
use futures_util::future::join_all;
use ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::time::Instant;

use crate::context::{Context, wall_clock};
use crate::inbox::Exits;
use crate::preemption::PreemptionRef;
use crate::queue::{QueueRef, escalate};

/// The room of so many exits is given out in the entry that carries them. For more, working them out twice would cost
/// more than the entry that it saves, and the next plan refills them.
const EXITS_FORESEEN: usize = 64;

pub(crate) struct Allocator;

pub(crate) struct Rounds {
    context: Context,
    ledger: Ledger,
    root: QueueRef,
    preemption: PreemptionRef,
    preemption_rests_until: Instant,
    /// As of the last round.
    has_claims: bool,
}

impl Rounds {
    /// One plan is in flight at a time. All that happens meanwhile is met by the next, so load makes rounds larger and not more.
    async fn run_one(&mut self) -> Result<(), ActorProcessingErr> {
        let began = Instant::now();
        let exits = self.context.inbox.take();
        let mut state = self.context.state();
        // No task may be killed for room that these exits have freed already.
        let may_preempt = self.preemption_rests_until <= began;
        let sees_exits = exits.len() <= EXITS_FORESEEN || self.has_claims && may_preempt;
        if sees_exits && !exits.is_empty() {
            state = state.apply_speculatively(&exits, wall_clock()).into();
        }
        let news = self.ledger.follow(&state);
        let now = state.clock_at(wall_clock());
        drop(state);
        if !news.is_empty() {
            let capacity = news.capacity();
            self.root.gather(news).await?;
            self.ledger.adopt(self.root.divide(capacity).await?);
        }
        let mut decisions = self.ledger.allocate(now);
        let watch = self.ledger.watch();
        if !watch.is_empty() {
            decisions.extend(self.ledger.set_clocks(self.root.watch(watch).await?));
        }
        metrics::histogram!("allot_round_seconds").record(began.elapsed());
        let commands = self.commands(exits, decisions);
        let mut wake = (!commands.is_empty()).then_some(began);
        join_all(commands.into_iter().map(|command| self.context.propose(command))).await;

        self.has_claims = self.ledger.has_claims(now);
        if self.has_claims {
            let mut is_due_again = true;
            if sees_exits && may_preempt {
                let served = self.preemption.serve(std::mem::take(&mut self.ledger), now).await?;
                self.preemption_rests_until = Instant::now() + served.rest;
                self.ledger = served.ledger;
                is_due_again = served.unfinished;
            }
            wake = wake.or(is_due_again.then_some(self.preemption_rests_until));
        }
        // Log time is in whole milliseconds, so the deadline may lie almost one further.
        let deadline =
            self.ledger.next_deadline(now).map(|at| began + at.since(now) + Duration::from_millis(1));
        match wake.into_iter().chain(deadline).min() {
            Some(wake) if wake <= Instant::now() => {}
            Some(wake) => drop(tokio::time::timeout_at(wake, self.news()).await),
            None => self.news().await,
        }
        Ok(())
    }

    fn commands(&self, exits: Exits, decisions: Vec<Decision>) -> Vec<Command> {
        let leader_epoch = self.context.leader_epoch;
        let mut commands =
            Vec::from_iter((!exits.is_empty()).then_some(Command::Exits { exits, refill: None }));
        for decision in decisions {
            match (decision, &mut commands[..]) {
                (Decision::Plan(runs), [Command::Exits { refill: refill @ None, .. }]) => {
                    *refill = Some((leader_epoch, runs))
                }
                (decision, _) => commands.push(Command::Decide { leader_epoch, decision }),
            }
        }
        commands
    }

    async fn news(&mut self) {
        let inbox = self.context.inbox.clone();
        tokio::select! {
            () = self.context.changed() => {}
            () = inbox.has_some() => {}
        }
    }
}

impl Actor for Allocator {
    type Msg = ();
    type State = Rounds;
    type Arguments = Context;

    async fn pre_start(&self, myself: ActorRef<()>, context: Context) -> Result<Rounds, ActorProcessingErr> {
        myself.cast(())?;
        // Before any round, so that tasks still end if every round fails.
        let exits = context.inbox.take();
        if !exits.is_empty() {
            context.propose(Command::Exits { exits, refill: None }).await;
        }
        Ok(Rounds {
            preemption: PreemptionRef::spawn(context.clone(), myself.get_cell()).await?,
            preemption_rests_until: Instant::now(),
            has_claims: false,
            context,
            ledger: Ledger::default(),
            root: QueueRef::spawn(Queues::ROOT, myself.get_cell()).await?,
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<()>,
        (): (),
        rounds: &mut Rounds,
    ) -> Result<(), ActorProcessingErr> {
        rounds.run_one().await?;
        Ok(myself.cast(())?)
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<()>,
        event: SupervisionEvent,
        _: &mut Rounds,
    ) -> Result<(), ActorProcessingErr> {
        escalate(event)
    }
}
