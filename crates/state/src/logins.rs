//! Who may sign in at the OpenID provider or through a login node, and under which name.

use std::time::Duration;

use allot_model::{Digest, Name, Role, TokenHash};
use serde::{Deserialize, Serialize};

use crate::{Rejection, State, Token};

/// A sign-in whose ID token a server has verified. This type is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProviderLogin {
    /// A hash of the issuer and the subject.
    pub subject: Digest,
    /// The name in the ID token. It counts only at the subject's first sign-in.
    pub name: Name,
    pub groups: Vec<Name>,
    pub hash: TokenHash,
    pub lifetime: Duration,
}

/// A login node's word that a user is logged in to it. This type is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vouch {
    pub user: Name,
    pub groups: Vec<Name>,
    pub hash: TokenHash,
}

impl State {
    /// Returns the user who signs in. A subject keeps its first name, so that someone who can change their name at
    /// the provider cannot go on to take other users' names. For the same reason, a first sign-in becomes an existing
    /// user only if that has been arranged.
    pub fn check_provider_login(&self, login: &ProviderLogin) -> Result<Name, Rejection> {
        let name = match self.users.name_of_subject(&login.subject) {
            Some(name) => name,
            None if self.users.get(&login.name).is_some_and(|user| user.subject.is_some()) => {
                return Err(Rejection::NameOfAnotherSubject(login.name.clone()));
            }
            None => &login.name,
        };
        self.check_may_sign_in(name, &login.groups)?;
        let is_allowed =
            self.users.get(name).is_none_or(|user| user.subject.is_some() || user.may_link(self.stamp));
        ensure!(is_allowed, Rejection::NotLinked(name.clone()));
        Ok(name.clone())
    }

    pub fn check_vouch(&self, author: &Token, vouch: &Vouch) -> Result<(), Rejection> {
        ensure!(author.vouches, Rejection::NotALoginNode(author.identity.user.clone()));
        self.check_may_sign_in(&vouch.user, &vouch.groups)
    }

    fn check_may_sign_in(&self, name: &Name, groups: &[Name]) -> Result<(), Rejection> {
        // Whoever has a name can change its jobs and schedules, which may still have an admin's rights.
        let is_reserved = self.tokens.named(name).any(|token| token.identity.role != Role::User)
            || self.nodes.named(name).is_some()
            || self.jobs.live_of(name).any(|job| job.owner.is_admin())
            || self.schedules.all().any(|schedule| schedule.owner.user == *name && schedule.owner.is_admin());
        ensure!(!is_reserved, Rejection::NameReserved(name.clone()));
        let most = self.limits().groups_per_user;
        ensure!(groups.len() <= most, Rejection::TooManyGroups(most as u64));
        self.check_room_for_user(name)
    }
}
