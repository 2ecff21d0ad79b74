//! The preemption actor. It runs a pass over the claims that are due, and proposes their victims.
//!
//! It borrows the allocator's ledger after each plan, so it never preempts for a task that the plan has just
//! started.

use std::time::{Duration, Instant};

use allot_model::Timestamp;
use allot_policy::Ledger;
use ractor::{Actor, ActorCell, ActorRef, RpcReplyPort};

use crate::actor::ActorResult;
use crate::context::Context;

/// A pass that finds nothing is followed by a pause this many times as long as the pass. A claim that cannot
/// be met then costs the allocator little, however often the state changes.
const PAUSE_PER_WORK: u32 = 9;

pub(crate) struct PassOutcome {
    pub(crate) ledger: Ledger,
    /// Another pass is due, even if nothing changes.
    pub(crate) unfinished: bool,
    pub(crate) pause: Duration,
}

pub(crate) struct Serve(Box<Ledger>, Timestamp, RpcReplyPort<PassOutcome>);

pub(crate) struct PreemptionRef(ActorRef<Serve>);

impl PreemptionRef {
    pub(crate) async fn spawn(context: Context, supervisor: ActorCell) -> ActorResult<Self> {
        Ok(Self(Actor::spawn_linked(None, Preemption(context), (), supervisor).await?.0))
    }

    /// Returns once the outcome is in the log.
    pub(crate) async fn serve(&self, ledger: Ledger, now: Timestamp) -> ActorResult<PassOutcome> {
        let answer = self.0.call(|reply| Serve(ledger.into(), now, reply), None).await;
        let answer = answer.map_err(|_| "the preemption actor has stopped")?;
        Ok(answer.success_or("the preemption actor failed")?)
    }
}

struct Preemption(Context);

impl Actor for Preemption {
    type Msg = Serve;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Serve>, (): ()) -> ActorResult {
        Ok(())
    }

    async fn handle(&self, _: ActorRef<Serve>, message: Serve, (): &mut ()) -> ActorResult {
        let Serve(mut ledger, now, reply) = message;
        // A pass can be long, so it must not run on the threads that send heartbeats.
        let pass = tokio::task::spawn_blocking(move || {
            let began = Instant::now();
            (ledger.preempt(now), began.elapsed(), *ledger)
        });
        let (found, took, ledger) = pass.await?;
        metrics::histogram!("allot_preemption_pass_seconds").record(took);
        let pause = if found.chosen.is_empty() { took * PAUSE_PER_WORK } else { Duration::ZERO };
        let unfinished = found.unfinished || !found.chosen.is_empty();
        for decision in found.into_decisions() {
            self.0.decide(decision).await;
        }
        // If the caller is gone, it is being stopped, and so is this actor.
        drop(reply.send(PassOutcome { ledger, unfinished, pause }));
        Ok(())
    }
}
