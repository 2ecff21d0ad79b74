//! Translates the methods that adapters call.

use allot_api::proto::*;
use allot_api::required;

use super::{Call, convert_all, duration, request_id};
use crate::error::Result;

pub async fn attach_adapter((caller, request): Call<AttachAdapterRequest>) -> Result<AttachAdapterResponse> {
    caller.attach_adapter(request_id(&request.request_id)?, request.holder, request.leave).await?;
    Ok(AttachAdapterResponse {})
}

pub async fn steer((caller, request): Call<SteerRequest>) -> Result<SteerResponse> {
    let id = request_id(&request.request_id)?;
    let operations = request.moves.into_iter().map(allot_model::Move::try_from);
    Ok(SteerResponse { refused: caller.apply_operations(id, request.holder, operations).await? })
}

pub async fn watch_adapter((caller, request): Call<WatchAdapterRequest>) -> Result<WatchAdapterResponse> {
    let WatchAdapterRequest { holder, epoch, index, wait_ms } = request;
    Ok((&caller.watch_adapter(holder, (epoch, index), duration(wait_ms)).await?).into())
}

pub async fn list_obstacles((caller, _): Call<ListObstaclesRequest>) -> Result<ListObstaclesResponse> {
    Ok(ListObstaclesResponse { obstacles: convert_all(caller.list_obstacles().await?) })
}

pub async fn preview_job((caller, request): Call<PreviewJobRequest>) -> Result<PreviewJobResponse> {
    Ok(caller.preview_job(&required(request.application, "application")?, request.may_join)?.into())
}
