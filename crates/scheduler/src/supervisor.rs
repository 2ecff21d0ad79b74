//! Restarts an actor when it fails.

use std::any::type_name;
use std::convert::Infallible;

use ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};

use crate::context::RETRY_PAUSE;

/// Runs `actor`, and starts it again with the same arguments whenever it or one of its children fails. Dropping the
/// future kills them all.
pub async fn supervise<A>(actor: fn() -> A, arguments: A::Arguments) -> Infallible
where
    A: Actor<Arguments: Clone + Sync>,
{
    loop {
        let outcome = match Actor::spawn(None, Supervisor { actor, arguments: arguments.clone() }, ()).await {
            Ok((supervisor, task)) => {
                let supervisor = KillOnDrop(supervisor);
                // The actor starts only now, so that it cannot outlive a future that was dropped during the spawn.
                let _ = supervisor.0.cast(Start);
                task.await.map_err(|error| error.to_string())
            }
            Err(error) => Err(error.to_string()),
        };
        tracing::error!(
            actor = type_name::<A>(),
            ?outcome,
            "an actor's supervisor ended, and is started again"
        );
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

struct KillOnDrop(ActorRef<Start>);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.0.kill();
    }
}

struct Start;

struct Supervisor<A: Actor> {
    actor: fn() -> A,
    arguments: A::Arguments,
}

impl<A: Actor<Arguments: Clone + Sync>> Actor for Supervisor<A> {
    type Msg = Start;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Start>, (): ()) -> Result<(), ActorProcessingErr> {
        Ok(())
    }

    async fn handle(&self, myself: ActorRef<Start>, _: Start, (): &mut ()) -> Result<(), ActorProcessingErr> {
        Actor::spawn_linked(None, (self.actor)(), self.arguments.clone(), myself.get_cell()).await?;
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<Start>,
        event: SupervisionEvent,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        let cause = match event {
            SupervisionEvent::ActorFailed(_, error) => error.to_string(),
            SupervisionEvent::ActorTerminated(_, _, reason) => reason.unwrap_or_default(),
            _ => return Ok(()),
        };
        tracing::error!(actor = type_name::<A>(), cause, "an actor failed, and is started again");
        metrics::counter!("allot_actor_restarts_total").increment(1);
        tokio::time::sleep(RETRY_PAUSE).await;
        Ok(myself.cast(Start)?)
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;

    use super::*;

    /// Sends its address when it starts, and panics at any message.
    struct Fragile;

    impl Actor for Fragile {
        type Msg = ();
        type State = ();
        type Arguments = mpsc::UnboundedSender<ActorRef<()>>;

        async fn pre_start(
            &self,
            myself: ActorRef<()>,
            to: Self::Arguments,
        ) -> Result<(), ActorProcessingErr> {
            Ok(to.send(myself)?)
        }

        async fn handle(&self, _: ActorRef<()>, (): (), (): &mut ()) -> Result<(), ActorProcessingErr> {
            panic!("as the test asked");
        }
    }

    #[tokio::test]
    async fn an_actor_that_panics_is_started_again_and_stops_with_its_supervisor() {
        let (sender, mut started) = mpsc::unbounded_channel();
        let supervisor = tokio::spawn(supervise(|| Fragile, sender));
        let first = started.recv().await.unwrap();
        first.cast(()).unwrap();
        let second = started.recv().await.unwrap();
        assert_ne!(first.get_id(), second.get_id());
        supervisor.abort();
        second.wait(None).await.unwrap();
    }
}
