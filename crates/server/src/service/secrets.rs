//! Setting, listing and removing secrets. No operation returns a value.

use std::collections::BTreeSet;

use allot_model::format::TooNew;
use allot_model::{Name, RequestId, SecretView, check_principal, check_secret_name, check_secret_value};
use allot_state::{Change, Rejection, Secret, SecretChange};

use super::{PAGE_SIZE, Page};
use crate::auth::Caller;
use crate::error::Result;

impl Caller {
    /// Creates or replaces the caller's secret of that name. A repeated request is encrypted again, and `apply`
    /// ignores it by its id.
    pub async fn set_secret(&self, id: RequestId, name: Name, value: &[u8]) -> Result<()> {
        check_secret_name(&name)?;
        check_secret_value(value)?;
        // A server of release 0.1 could not store the key.
        if self.state.version() < 2 {
            return Err(TooNew { feature: "`secrets`".into(), needed: 2, found: self.state.version() }.into());
        }
        let value = self.server().encrypt_secret(&self.state, &self.identity().user, &name, value).await?;
        self.commit_expecting_done(id, Change::Secret(SecretChange::Set { name, value })).await
    }

    /// An admin may ask for the secrets of `all_users`.
    pub async fn list_secrets(&self, all_users: bool, from: &str) -> Result<Page<SecretView, String>> {
        if all_users && !self.identity().is_admin() {
            return Err(Rejection::NotAdmin.into());
        }
        let own = &self.identity().user;
        // No name has a space.
        let (user, name) = from.split_once(' ').unwrap_or_default();
        let first = if all_users { user.into() } else { own.clone() };
        let secrets: Vec<_> = (self.state.secrets().starting_at(first, name.into()))
            .take_while(|(user, ..)| all_users || *user == own)
            .take(PAGE_SIZE + 1)
            .collect();
        let keys = BTreeSet::from_iter(secrets.iter().map(|(.., secret)| secret.value.key));
        self.server().find_secret_keys(&keys).await?;
        let view = |(user, name, secret): (&Name, &Name, &Secret)| SecretView {
            name: name.clone(),
            user: user.clone(),
            set_at: secret.set_at,
            available: self.server().secret_keys.has(secret.value.key),
        };
        Ok(Page::of(secrets.into_iter(), PAGE_SIZE, view, |(user, name, _)| format!("{user} {name}")))
    }

    /// An admin may name another `user` whose secret it is.
    pub async fn remove_secret(&self, id: RequestId, name: Name, user: Option<Name>) -> Result<()> {
        let user = user.unwrap_or_else(|| self.identity().user.clone());
        check_secret_name(&name)?;
        check_principal("user", &user)?;
        self.commit_expecting_done(id, Change::Secret(SecretChange::Remove { user, name })).await
    }
}
