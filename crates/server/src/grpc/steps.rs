//! Translates the methods about steps.

use allot_api::proto::{ListAttemptsRequest, ListAttemptsResponse, StepRequest};
use allot_api::required;
use tonic::Streaming;

use super::{Call, duration};
use crate::error::Result;
use crate::service::attempts::{AttemptQuery, Attempts};

pub type StepRequests = Streaming<StepRequest>;
pub type StepReplies = crate::steps::Replies;

pub async fn list_attempts((caller, request): Call<ListAttemptsRequest>) -> Result<ListAttemptsResponse> {
    let ListAttemptsRequest { job, group, index, after, wait_ms } = request;
    let query = AttemptQuery { group, index, after };
    let Attempts { attempts, finished } =
        caller.list_attempts(&required(job, "job")?, query, duration(wait_ms)).await?;
    Ok(ListAttemptsResponse { attempts, finished })
}

pub async fn relay_steps((caller, requests): Call<StepRequests>) -> Result<StepReplies> {
    crate::steps::serve(caller, requests)
}
