//! Translates the methods about secrets.

use allot_api::proto::*;

use super::{Call, convert_all, request_id};
use crate::error::Result;

pub async fn set_secret((caller, request): Call<SetSecretRequest>) -> Result<SetSecretResponse> {
    let value = request.value.unwrap_or_default();
    caller.set_secret(request_id(&request.request_id)?, request.name.into(), &value.data).await?;
    Ok(SetSecretResponse {})
}

pub async fn list_secrets((caller, request): Call<ListSecretsRequest>) -> Result<ListSecretsResponse> {
    let page = caller.list_secrets(request.all_users, &request.from).await?;
    Ok(ListSecretsResponse { secrets: convert_all(page.items), next: page.next })
}

pub async fn remove_secret((caller, request): Call<RemoveSecretRequest>) -> Result<RemoveSecretResponse> {
    let user = request.user.map(Into::into);
    caller.remove_secret(request_id(&request.request_id)?, request.name.into(), user).await?;
    Ok(RemoveSecretResponse {})
}
