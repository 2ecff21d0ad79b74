//! One client's stream of step requests.

use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use allot_api::proto::{StepReply, StepRequest};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, stream};
use tokio::sync::{mpsc, oneshot};
use tonic::{Status, Streaming};

use super::relay::Relay;
use super::validate::Checked;
use crate::auth::{AuthContext, Caller};
use crate::error::{Error, Result, Unready};
use crate::readiness::Phase;
use crate::step_budgets::{Reservation, StreamBudget};

/// When these are not read, the stream's requests are not read either, once one of them is refused.
const REPLIES_QUEUED: usize = 16;
/// The token is also checked at each request and reply. This ends a stream that is idle.
const CHECK_TOKEN_EVERY: Duration = Duration::from_secs(1);

pub type Replies = BoxStream<'static, Result<StepReply, Status>>;
type Outbound = mpsc::Sender<(StepReply, Option<Reservation>)>;

pub fn serve(caller: Caller, requests: Streaming<StepRequest>) -> Result<Replies> {
    caller.require_steps()?;
    let spender = (caller.identity().user.clone(), caller.auth.attempt.is_some());
    let budget = caller.server().step_budgets.open(spender)?;
    let auth = caller.release_state();
    let (outbound, replies) = mpsc::channel(REPLIES_QUEUED);
    let (end, ended) = oneshot::channel();
    let relay = Arc::new(Relay::new(auth.clone()));
    tokio::spawn(async move {
        let outcome = tokio::select! {
            outcome = receive(&relay, requests, &outbound, &budget) => outcome,
            error = until_refused(&relay.auth) => Err(error),
            () = outbound.closed() => Ok(()),
        };
        if let Err(error) = outcome {
            let _ = end.send(error);
        }
    });
    Ok(send(auth, replies, ended))
}

/// Returns once the client has sent its last request. The replies that are owed still follow.
async fn receive(
    relay: &Arc<Relay>,
    mut requests: Streaming<StepRequest>,
    outbound: &Outbound,
    budget: &StreamBudget,
) -> Result<()> {
    while let Some(request) = requests.message().await? {
        let id = request.id;
        let admitted = Checked::new(request)
            .map_err(Error::from)
            .and_then(|request| Ok((budget.reserve(request.cost())?, request)));
        match admitted {
            Ok((reservation, request)) => {
                let (relay, outbound) = (relay.clone(), outbound.clone());
                // The task outlives the stream, because the request takes memory on its way until it is answered.
                tokio::spawn(async move {
                    let reply = relay.answer(request).await.unwrap_or_else(failure);
                    let _ = outbound.send((StepReply { id, ..reply }, Some(reservation))).await;
                });
            }
            Err(error) => _ = outbound.send((StepReply { id, ..failure(error) }, None)).await,
        }
    }
    Ok(())
}

fn failure(error: Error) -> StepReply {
    let status = Status::from(error);
    StepReply::failure(0, status.code(), status.message())
}

/// Waits until the caller must stop, or should move to another server. A server without a quorum would not learn that
/// the token has been revoked.
async fn until_refused(auth: &AuthContext) -> Error {
    let readiness = &auth.server.readiness;
    let revoked = async {
        loop {
            tokio::time::sleep(CHECK_TOKEN_EVERY).await;
            if let Err(error) = auth.check() {
                return error;
            }
        }
    };
    tokio::select! {
        error = revoked => error,
        why = readiness.until_agents_must_leave() => why.into(),
        () = readiness.reaches(Phase::FinishingCalls) => Unready::Stopping.into(),
    }
}

/// A reply keeps its reservation until the connection asks for the next, which stops when the client does not read.
fn send(
    auth: AuthContext,
    mut replies: mpsc::Receiver<(StepReply, Option<Reservation>)>,
    ended: oneshot::Receiver<Error>,
) -> Replies {
    let mut being_sent = None;
    let replies = stream::poll_fn(move |context| {
        drop(being_sent.take());
        let Some((reply, reservation)) = ready!(replies.poll_recv(context)) else { return Poll::Ready(None) };
        being_sent = reservation;
        Poll::Ready(Some(auth.check().map(|()| reply)))
    });
    let end = stream::once(ended).filter_map(async |error| error.ok().map(Err));
    // tonic ends the stream at the first error.
    stream::select(end, replies).map(|reply| reply.map_err(Status::from)).boxed()
}
