//! Users and their groups.
//!
//! A user's tokens, schedules and live jobs each have a copy of the groups, so that checking a right needs only an
//! [`Identity`]. `apply/users.rs` updates the copies whenever the groups change.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use allot_model::{Digest, Identity, Name, Role, Timestamp, UserView};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::constants::{REMOVED_NAMES_KEPT, USER_NUMBERS_SKIPPED};
use crate::{Job, Rejection, State, Token};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub name: Name,
    /// Nodes derive a uid from this. It counts from 1, and is never used again.
    pub number: u64,
    /// The order matters, since the first is the primary group of the placement rules.
    pub groups: Vec<Name>,
    pub created_at: Timestamp,
    /// The groups that an admin gave. `groups` has these, the provider's and the login node's.
    pub admin_groups: Vec<Name>,
    /// The groups in the user's latest ID token.
    pub provider_groups: Vec<Name>,
    /// The groups that `login_node` gave when it last vouched for the user.
    pub unix_groups: Vec<Name>,
    pub login_node: Option<Name>,
    /// A hash of the only issuer and subject that may sign in as this user.
    pub subject: Option<Digest>,
    /// Whether a removed user may have had this name. What was recorded under it before is then not this user's.
    pub reuses_name: bool,
    /// Whether an admin added the user, who has had no token or job since, and so has nothing to take over.
    pub is_unused: bool,
    /// Until this wall-clock time, a first sign-in at the provider may become this user.
    pub may_link_until: Option<Timestamp>,
}

impl User {
    pub(crate) fn may_link(&self, now: Timestamp) -> bool {
        self.is_unused || self.may_link_until.is_some_and(|end| now < end)
    }

    pub(crate) fn outside_groups(&self) -> Vec<Name> {
        [&self.provider_groups[..], &self.unix_groups[..]].concat()
    }
}

/// This is empty below cluster version 2.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Users {
    last_number: u64,
    by_name: OrdMap<Name, Arc<User>>,
    by_subject: OrdMap<Digest, Name>,
    /// The names of removed users that nobody has taken since.
    removed: OrdSet<Name>,
    /// Whether `removed` has had no room for a name. Any name may then have been a removed user's.
    has_forgotten_names: bool,
}

/// An admin's change to a user. This type is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum UserChange {
    Add {
        user: Name,
        groups: Vec<Name>,
    },
    SetGroups {
        user: Name,
        groups: Vec<Name>,
    },
    Remove(Name),
    /// Lets a first sign-in at the provider become this user. The user may ask for this too.
    AllowLink(Name),
}

impl Users {
    pub fn get(&self, name: &str) -> Option<&Arc<User>> {
        self.by_name.get(name)
    }

    /// The users in order of name, from `name` on.
    pub fn starting_at<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a Arc<User>> + use<'a> {
        self.by_name.range(Name::from(name)..).map(|(_, user)| user)
    }

    /// Adds the user, unless one has that name already. Returns the user's number. Whatever gives a user a token or
    /// a job calls this, so the user is no longer unused.
    pub(crate) fn get_or_add(&mut self, name: &Name, groups: &[Name], now: Timestamp) -> u64 {
        if let Some((number, is_unused)) = self.get(name).map(|user| (user.number, user.is_unused)) {
            if is_unused && let Some(user) = self.get_mut(name) {
                user.is_unused = false;
            }
            return number;
        }
        let user = User {
            name: name.clone(),
            number: self.take_number(),
            groups: groups.into(),
            created_at: now,
            admin_groups: groups.into(),
            provider_groups: Vec::new(),
            unix_groups: Vec::new(),
            login_node: None,
            subject: None,
            reuses_name: self.may_have_removed(name),
            is_unused: false,
            may_link_until: None,
        };
        self.removed.remove(name);
        self.by_name.insert(name.clone(), user.into());
        self.last_number
    }

    pub(crate) fn take_number(&mut self) -> u64 {
        self.last_number = self.last_number.saturating_add(1);
        self.last_number
    }

    fn may_have_removed(&self, name: &str) -> bool {
        self.has_forgotten_names || self.removed.contains(name)
    }

    /// Whether the job's owner has been removed. A later user with the same name has no right to such a job.
    pub(crate) fn has_removed_owner(&self, job: &Job) -> bool {
        match (self.get(&job.user), job.user_number) {
            // A job that finished at version 1 has no number, and belongs to the first user with its name.
            (Some(user), 0) => user.reuses_name,
            (None, 0) => self.may_have_removed(&job.user),
            (user, number) => user.is_none_or(|user| user.number != number),
        }
    }

    /// The name of the job's owner, which for a removed user is one that no user can have.
    pub fn owner_name(&self, job: &Job) -> Name {
        if self.has_removed_owner(job) { name_after_removal(&job.user) } else { job.user.clone() }
    }

    pub(crate) fn set_groups(&mut self, name: &str, groups: Vec<Name>) {
        if let Some(user) = self.by_name.get_mut(name) {
            Arc::make_mut(user).groups = groups;
        }
    }

    pub(crate) fn get_mut(&mut self, name: &str) -> Option<&mut User> {
        self.by_name.get_mut(name).map(Arc::make_mut)
    }

    pub(crate) fn name_of_subject(&self, subject: &Digest) -> Option<&Name> {
        self.by_subject.get(subject)
    }

    pub(crate) fn bind(&mut self, name: &Name, subject: Digest) {
        if let Some(user) = self.get_mut(name) {
            user.subject = Some(subject);
            self.by_subject.insert(subject, name.clone());
        }
    }

    pub(crate) fn remove(&mut self, name: &str) {
        let Some(user) = self.by_name.remove(name) else { return };
        if let Some(subject) = user.subject {
            self.by_subject.remove(&subject);
        }
        if self.removed.len() < REMOVED_NAMES_KEPT {
            self.removed.insert(user.name.clone());
        } else {
            self.has_forgotten_names = true;
        }
    }

    /// Skips the numbers that a lost stretch of history may have used. It skips far fewer than for other ids,
    /// because the numbers must fit in a range of uids.
    pub(crate) fn skip_ahead(&mut self, lost: Duration) {
        self.last_number = self.last_number.saturating_add(USER_NUMBERS_SKIPPED + lost.as_secs() / 60);
    }

    /// Adds the users of `other` whose names are new, under new numbers.
    pub(crate) fn adopt(&mut self, other: &Self) {
        for user in other.by_name.values() {
            self.get_or_add(&user.name, &user.admin_groups, user.created_at);
        }
    }
}

impl State {
    pub fn users(&self) -> &Users {
        &self.users
    }

    /// Checks that the user exists, or could be added.
    pub(crate) fn check_room_for_user(&self, name: &str) -> Result<(), Rejection> {
        let most = self.limits().users;
        let has_room = self.users.by_name.len() < most || self.users.get(name).is_some();
        ensure!(has_room, Rejection::TooManyUsers(most as u64));
        Ok(())
    }

    /// The number of a job's owner, who is added with no groups if need be. It is 0 below version 2.
    pub(crate) fn number_for(&mut self, name: &Name) -> u64 {
        if self.version() < 2 { 0 } else { self.users.get_or_add(name, &[], self.stamp) }
    }

    /// The user's tokens and sessions, without those of a node or an adapter that has the same name.
    pub(crate) fn tokens_of(&self, name: &Name) -> impl Iterator<Item = &Arc<Token>> {
        self.tokens.named(name).filter(|token| token.identity.person().is_some())
    }

    /// The owner of a finished job, with the groups that the user has now, and as an admin only if they still are
    /// one. An adapter's job keeps the groups that the adapter gave.
    pub(crate) fn present_owner(&self, job: &Job) -> Arc<Identity> {
        let follows_user = job.adapter.is_none() && !self.users.has_removed_owner(job);
        let Some(user) = self.users.get(&job.user).filter(|_| follows_user) else {
            return job.owner.clone();
        };
        let of_tokens = self.token_groups(user);
        let kept = |group: &&Name| user.groups.contains(group) || of_tokens.contains(*group);
        let kept = Vec::from_iter(job.owner.groups.iter().filter(kept).cloned());
        let groups = if kept.iter().any(|group| of_tokens.contains(group)) {
            with_groups(&kept, &user.groups)
        } else {
            user.groups.clone()
        };
        let is_demoted = job.owner.is_admin() && !self.has_admin_token(&user.name, self.stamp);
        let role = if is_demoted { Role::User } else { job.owner.role };
        Identity { user: job.owner.user.clone(), groups, role }.into()
    }

    fn has_admin_token(&self, name: &Name, now: Timestamp) -> bool {
        self.tokens_of(name).any(|token| token.identity.is_admin() && token.is_valid_at(now))
    }

    /// The groups that a valid token of the user has, and the user does not. Such a token is from version 1, where
    /// each token had its own groups.
    fn token_groups(&self, user: &User) -> BTreeSet<Name> {
        let valid = self.tokens_of(&user.name).filter(|token| token.is_valid_at(self.stamp));
        let differing = valid.filter(|token| token.identity.groups != user.groups);
        let groups = differing.flat_map(|token| &token.identity.groups);
        groups.filter(|group| !user.groups.contains(group)).cloned().collect()
    }

    pub fn user_view(&self, user: &User, now: Timestamp) -> UserView {
        let valid = self.tokens_of(&user.name).filter(|token| token.is_valid_at(now));
        UserView {
            user: user.name.clone(),
            groups: user.groups.clone(),
            role: if self.has_admin_token(&user.name, now) { Role::Admin } else { Role::User },
            number: user.number,
            token_groups: self.token_groups(user).into_iter().take(self.limits().groups_per_user).collect(),
            tokens: valid.filter(|token| token.sign_in.is_none()).count() as u32,
            linked: user.subject.is_some(),
            created_at: user.created_at,
        }
    }
}

/// No user can take this name, because it has a space.
pub(crate) fn name_after_removal(name: &str) -> Name {
    format!("{name} (removed)").into()
}

pub(crate) fn includes(groups: &[Name], others: &[Name]) -> bool {
    groups == others || others.iter().all(|group| groups.contains(group))
}

/// Adds `more` to `groups`. If `more` names all of `groups`, its order is the one that counts.
pub(crate) fn with_groups(groups: &[Name], more: &[Name]) -> Vec<Name> {
    let first = if includes(more, groups) { &[][..] } else { groups };
    let mut seen = BTreeSet::new();
    first.iter().chain(more).filter(|group| seen.insert(*group)).cloned().collect()
}

/// Adds the new ones of `more` to the end of `groups`, until there are `most`.
pub(crate) fn appended(mut groups: Vec<Name>, more: &[Name], most: usize) -> Vec<Name> {
    for group in more {
        if groups.len() < most && !groups.contains(group) {
            groups.push(group.clone());
        }
    }
    groups
}
