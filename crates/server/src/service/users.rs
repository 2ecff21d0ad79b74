//! Adding, changing, listing and removing users.

use allot_model::format::TooNew;
use allot_model::{Identity, Name, RequestId, Role, UserRemoved, UserView};
use allot_state::{Change, Reply, UserChange};

use super::Page;
use crate::auth::Caller;
use crate::error::{Error, Result};

/// Keeps a page small even when each user has as many groups as are allowed.
const USERS_IN_A_PAGE: usize = 50;

impl Caller {
    pub async fn add_user(&self, id: RequestId, user: Name, groups: Vec<Name>) -> Result<()> {
        self.check_user(&user, &groups)?;
        self.commit_expecting_done(id, Change::User(UserChange::Add { user, groups })).await
    }

    pub async fn update_user(&self, id: RequestId, user: Name, groups: Vec<Name>) -> Result<()> {
        self.check_user(&user, &groups)?;
        self.commit_expecting_done(id, Change::User(UserChange::SetGroups { user, groups })).await
    }

    /// Lets a first sign-in at the OpenID provider become the user. Only an admin may name another user.
    pub async fn link_user(&self, id: RequestId, user: Name) -> Result<()> {
        self.check_user(&user, &[])?;
        self.commit_expecting_done(id, Change::User(UserChange::AllowLink(user))).await
    }

    pub async fn remove_user(&self, id: RequestId, user: Name) -> Result<UserRemoved> {
        self.check_user(&user, &[])?;
        match self.commit(id, Change::User(UserChange::Remove(user))).await? {
            Reply::UserRemoved(removed) => Ok(*removed),
            other => Err(Error::unexpected(&other)),
        }
    }

    /// Only an admin sees other users.
    pub fn list_users(&self, from: &str) -> Result<Page<UserView, Name>> {
        self.check_has_users()?;
        let (caller, now) = (self.identity(), self.server().now());
        let first = if caller.is_admin() { from } else { from.max(&*caller.user) };
        let visible = self.state.users().starting_at(first).take_while(|user| caller.may_manage(&user.name));
        Ok(Page::of(
            visible,
            USERS_IN_A_PAGE,
            |user| self.state.user_view(user, now),
            |user| user.name.clone(),
        ))
    }

    fn check_user(&self, user: &Name, groups: &[Name]) -> Result<()> {
        Identity { user: user.clone(), groups: groups.into(), role: Role::User }.check()?;
        self.check_has_users()
    }

    fn check_has_users(&self) -> Result<()> {
        match self.state.version() {
            found @ ..2 => Err(TooNew { feature: "managing users".into(), needed: 2, found }.into()),
            _ => Ok(()),
        }
    }
}
