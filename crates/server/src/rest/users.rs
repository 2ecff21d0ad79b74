//! Users and their groups.

use allot_model::{Identity, Name, UserRemoved, UserView};
use axum::Json;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::exchange::{Answer, Call, NoQuery, Page};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewUser {
    user: Name,
    #[serde(default)]
    groups: Vec<Name>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UserUpdate {
    /// All the groups that the user is to be in.
    groups: Vec<Name>,
}

#[derive(Serialize, JsonSchema)]
pub struct UserChanged {
    user: Name,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UsersQuery {
    /// The `next` of the page before.
    from: Option<String>,
}

pub async fn whoami(call: Call) -> Answer<Identity> {
    Ok(Json(call.caller.identity().clone()))
}

pub async fn list(Call { caller, query, .. }: Call<UsersQuery>) -> Answer<Page<UserView>> {
    Page::reply(caller.list_users(query.from.as_deref().unwrap_or_default())?, |name| name.to_string())
}

pub async fn add(Call { caller, body, request_id, .. }: Call<NoQuery, Json<NewUser>>) -> Answer<UserChanged> {
    let NewUser { user, groups } = body.0;
    caller.add_user(request_id, user.clone(), groups).await?;
    Ok(Json(UserChanged { user }))
}

pub async fn update(
    Call { caller, path_parameter, body, request_id, .. }: Call<NoQuery, Json<UserUpdate>>,
) -> Answer<UserChanged> {
    let user = Name::from(path_parameter);
    caller.update_user(request_id, user.clone(), body.0.groups).await?;
    Ok(Json(UserChanged { user }))
}

pub async fn link(Call { caller, path_parameter, request_id, .. }: Call) -> Answer<UserChanged> {
    let user = Name::from(path_parameter);
    caller.link_user(request_id, user.clone()).await?;
    Ok(Json(UserChanged { user }))
}

pub async fn remove(Call { caller, path_parameter, request_id, .. }: Call) -> Answer<UserRemoved> {
    caller.remove_user(request_id, path_parameter.into()).await.map(Json)
}
