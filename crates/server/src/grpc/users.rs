//! Translates the methods about users.

use allot_api::proto::*;

use super::{Call, convert_all, request_id};
use crate::error::Result;

pub async fn who_am_i((caller, _): Call<WhoAmIRequest>) -> Result<Identity> {
    Ok(caller.identity().into())
}

pub async fn add_user((caller, request): Call<AddUserRequest>) -> Result<AddUserResponse> {
    caller
        .add_user(request_id(&request.request_id)?, request.user.into(), convert_all(request.groups))
        .await?;
    Ok(AddUserResponse {})
}

pub async fn update_user((caller, request): Call<UpdateUserRequest>) -> Result<UpdateUserResponse> {
    caller
        .update_user(request_id(&request.request_id)?, request.user.into(), convert_all(request.groups))
        .await?;
    Ok(UpdateUserResponse {})
}

pub async fn link_user((caller, request): Call<LinkUserRequest>) -> Result<LinkUserResponse> {
    caller.link_user(request_id(&request.request_id)?, request.user.into()).await?;
    Ok(LinkUserResponse {})
}

pub async fn remove_user((caller, request): Call<RemoveUserRequest>) -> Result<RemoveUserResponse> {
    Ok(caller.remove_user(request_id(&request.request_id)?, request.user.into()).await?.into())
}

pub async fn list_users((caller, request): Call<ListUsersRequest>) -> Result<ListUsersResponse> {
    let page = caller.list_users(&request.from)?;
    Ok(ListUsersResponse { users: convert_all(page.items), next: page.next.map(|name| name.to_string()) })
}
