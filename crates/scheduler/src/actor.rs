//! What the actors have in common.

use std::marker::PhantomData;

use ractor::{Actor, ActorCell, ActorProcessingErr, ActorRef, SupervisionEvent};

use crate::context::Context;

pub(crate) type ActorResult<T = ()> = Result<T, ActorProcessingErr>;

/// An actor that takes no messages, and repeats one step until it is stopped or fails.
pub(crate) trait Repeat: Sized + Send + 'static {
    /// `myself` is the supervisor for any children.
    fn start(context: Context, myself: ActorCell) -> impl Future<Output = ActorResult<Self>> + Send;
    fn step(&mut self) -> impl Future<Output = ActorResult> + Send;
}

/// Runs a [`Repeat`] as an actor. It sends itself one message for each step.
pub(crate) struct Repeating<T>(PhantomData<fn() -> T>);

pub(crate) fn repeating<T>() -> Repeating<T> {
    Repeating(PhantomData)
}

impl<T: Repeat> Actor for Repeating<T> {
    type Msg = ();
    type State = T;
    type Arguments = Context;

    async fn pre_start(&self, myself: ActorRef<()>, context: Context) -> ActorResult<T> {
        myself.cast(())?;
        T::start(context, myself.get_cell()).await
    }

    async fn handle(&self, myself: ActorRef<()>, (): (), state: &mut T) -> ActorResult {
        state.step().await?;
        Ok(myself.cast(())?)
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<()>,
        event: SupervisionEvent,
        _: &mut T,
    ) -> ActorResult {
        escalate(event)
    }
}

/// Fails the parent when a child fails. A failed child has lost its sums or the ledger, so the allocator must
/// restart with a new ledger.
pub(crate) fn escalate(event: SupervisionEvent) -> ActorResult {
    match event {
        SupervisionEvent::ActorFailed(_, error) => Err(error),
        _ => Ok(()),
    }
}
