//! Translates the methods about steps.

use allot_api::proto::{ListAttemptsRequest, ListAttemptsResponse, StepRequest};
use allot_api::required;
use allot_model::AttemptId;
use tonic::Streaming;

use super::{Call, duration};
use crate::error::Result;
use crate::service::attempts::{AttemptQuery, Attempts};

pub type StepRequests = Streaming<StepRequest>;
pub type StepReplies = crate::steps::Replies;

pub async fn list_attempts((caller, request): Call<ListAttemptsRequest>) -> Result<ListAttemptsResponse> {
    let ListAttemptsRequest { job, group, index, after, wait_ms, past } = request;
    let query = AttemptQuery { group, index, after, past: past.map(|id| AttemptId::from(id).task) };
    let Attempts { attempts, finished, more } =
        caller.list_attempts(&required(job, "job")?, query, duration(wait_ms)).await?;
    Ok(ListAttemptsResponse { attempts, finished, more })
}

pub async fn relay_steps((caller, requests): Call<StepRequests>) -> Result<StepReplies> {
    crate::steps::serve(caller, requests)
}
