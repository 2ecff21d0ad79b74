//! Calls about users and their groups.

use allot_model::{Identity, Name, UserRemoved, UserView};

use super::failover::{Kind, call};
use super::{Client, Pages, Result, decode, decode_all, request_id};
use crate::proto;

fn texts(names: &[Name]) -> Vec<String> {
    names.iter().map(ToString::to_string).collect()
}

impl Client {
    /// The user, groups and role of this client's token.
    pub async fn whoami(&self) -> Result<Identity> {
        decode(call!(self, Kind::Read, who_am_i, proto::WhoAmIRequest {}).await?)
    }

    /// Adds a user, who has no token yet.
    pub async fn add_user(&self, user: &str, groups: &[Name]) -> Result<()> {
        self.require_version("adding a user", 2).await?;
        let request =
            proto::AddUserRequest { request_id: request_id(), user: user.into(), groups: texts(groups) };
        call!(self, Kind::Change, add_user, request).await.map(drop)
    }

    /// Replaces a user's groups.
    pub async fn update_user(&self, user: &str, groups: &[Name]) -> Result<()> {
        self.require_version("updating a user", 2).await?;
        let request =
            proto::UpdateUserRequest { request_id: request_id(), user: user.into(), groups: texts(groups) };
        call!(self, Kind::Change, update_user, request).await.map(drop)
    }

    /// Lets a first sign-in at the OpenID provider become this user.
    pub async fn link_user(&self, user: &str) -> Result<()> {
        self.require_version("linking a user", 2).await?;
        let request = proto::LinkUserRequest { request_id: request_id(), user: user.into() };
        call!(self, Kind::Change, link_user, request).await.map(drop)
    }

    /// Removes a user, with their tokens and schedules. Their jobs continue.
    pub async fn remove_user(&self, user: &str) -> Result<UserRemoved> {
        self.require_version("removing a user", 2).await?;
        let request = proto::RemoveUserRequest { request_id: request_id(), user: user.into() };
        decode(call!(self, Kind::Change, remove_user, request).await?)
    }

    /// Lists every user for an admin, and otherwise only the caller.
    pub fn users(&self) -> Pages<UserView> {
        Pages::new(self, String::new(), |client, from| async move {
            client.require_version("listing users", 2).await?;
            let request = proto::ListUsersRequest { from };
            let reply = call!(client, Kind::Read, list_users, request).await?;
            Ok((decode_all(reply.users)?, reply.next))
        })
    }
}
