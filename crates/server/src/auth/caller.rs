//! An admitted call, as the method that serves it sees it.

use std::sync::Arc;

use allot_model::{Identity, Invalid, JobRef};
use allot_state::{Change, Command, Job, Rejection, Reply, Request, State, Token};
use tracing::Span;

use super::{Ticket, check_token};
use crate::error::{Error, Result};
use crate::server::Server;

#[derive(Clone)]
pub(crate) struct Caller {
    /// As new as the call's rule says.
    pub(crate) state: Arc<State>,
    pub(crate) auth: AuthContext,
}

#[derive(Clone)]
pub(crate) struct AuthContext {
    pub(crate) token: Arc<Token>,
    pub(super) ticket: Arc<Ticket>,
}

impl Server {
    pub(crate) async fn change(&self, caller: &Caller, request_id: &[u8], change: Change) -> Result<Reply> {
        let request =
            Request { id: crate::grpc::request_id(request_id)?, author: caller.auth.token.id, change };
        Span::current().record("request", request.id.to_hex());
        self.commit(&Command::Request(request)).await
    }

    /// Lets the caller's other calls go ahead during a long poll, and checks that the token has outlasted it.
    pub(crate) async fn idly<T>(&self, auth: &AuthContext, waiting: impl Future<Output = T>) -> Result<T> {
        auth.ticket.yield_turn();
        let result = waiting.await;
        auth.ticket.take_turn().await;
        check_token(&self.state(), &auth.token).map(|()| result)
    }
}

impl Caller {
    pub(crate) fn of<T>(request: &mut tonic::Request<T>) -> Result<Self> {
        request.extensions_mut().remove().ok_or_else(|| Error::internal("the call has not passed the gate"))
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.auth.token.identity
    }

    pub(crate) fn refuse(&self, rejection: &Rejection) -> Error {
        Error::rejected(rejection.clone(), &self.state)
    }

    pub(crate) fn job(&self, job: Result<JobRef, Invalid>) -> Result<Arc<Job>> {
        let job = job?;
        self.state
            .jobs()
            .find(&job, &self.identity().user)
            .cloned()
            .inspect(|job| _ = Span::current().record("job", job.id.0))
            .map_err(|rejection| self.refuse(&rejection))
    }

    /// Refused unless the caller may see its commands and output.
    pub(crate) fn managed_job(&self, job: Result<JobRef, Invalid>) -> Result<Arc<Job>> {
        let job = self.job(job)?;
        match self.state.may_manage(self.identity(), &job) {
            true => Ok(job),
            false => Err(self.refuse(&Rejection::NotOwner { job: job.id, owner: job.user.clone() })),
        }
    }

    /// Lets go of the state before a long wait, so that old versions do not pile up.
    pub(crate) fn release_state(self) -> AuthContext {
        self.auth
    }
}
