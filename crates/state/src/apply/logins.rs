//! Signs users in, and keeps the groups that the provider and login nodes give them.

use std::collections::BTreeSet;

use allot_model::{Event, Identity, Name, Role, Timestamp, TokenHash, VOUCHED_FOR};

use super::Applier;
use crate::users::appended;
use crate::{Origin, ProviderLogin, Rejection, Token, User, Vouch};

impl Applier<'_> {
    pub(super) fn provider_login(&mut self, login: ProviderLogin) -> Result<(), Rejection> {
        ensure!(self.state.version() >= 2, Rejection::Malformed);
        let user = self.state.check_provider_login(&login)?;
        // The command has no request id, so its token is what shows that it has been applied.
        let existing = self.state.tokens.find(&login.hash);
        if existing.is_some_and(|token| token.origin == Origin::Provider && token.identity.user == user) {
            return Ok(());
        }
        let end = self.state.stamp + login.lifetime;
        self.create_login_token(&user, login.hash, Origin::Provider, end)?;
        self.state.users.bind(&user, login.subject);
        self.change_outside_groups(&user, |user| user.provider_groups = login.groups);
        self.announce_sign_in(&login.hash, None);
        Ok(())
    }

    pub(super) fn vouch(&mut self, author: &Token, vouch: Vouch) -> Result<(), Rejection> {
        ensure!(self.state.version() >= 2, Rejection::Malformed);
        self.state.check_vouch(author, &vouch)?;
        let end = self.state.stamp + VOUCHED_FOR;
        let end = author.expires_at.map_or(end, |own| own.min(end));
        self.create_login_token(&vouch.user, vouch.hash, Origin::LoginNode(author.id), end)?;
        let node = author.identity.user.clone();
        self.change_outside_groups(&vouch.user, |user| {
            user.unix_groups = vouch.groups;
            user.login_node = Some(node.clone());
        });
        self.announce_sign_in(&vouch.hash, Some(node));
        Ok(())
    }

    /// Takes back the groups of the login nodes whose tokens have expired between `earlier` and this entry.
    pub(super) fn withdraw_expired_groups(&mut self, earlier: Timestamp) {
        let now = self.state.stamp;
        let expired =
            self.state.tokens.login_nodes_expiring_after(earlier).take_while(|(end, _)| *end <= now);
        let nodes = BTreeSet::from_iter(expired.map(|(_, node)| node.clone()));
        nodes.iter().for_each(|node| self.withdraw_groups_from(node));
    }

    /// Takes back the groups that a login node gave, unless it has another token with which to vouch. So the
    /// rotation of its token stops no schedule.
    pub(super) fn withdraw_groups_from(&mut self, node: &Name) {
        if self.state.tokens.named(node).any(|token| token.vouches && token.is_valid_at(self.state.stamp)) {
            return;
        }
        let vouched = self.state.users.starting_at("").filter(|user| user.login_node.as_ref() == Some(node));
        for name in Vec::from_iter(vouched.map(|user| user.name.clone())) {
            self.change_outside_groups(&name, |user| {
                user.unix_groups.clear();
                user.login_node = None;
            });
        }
    }

    /// Adds the user if need be.
    fn create_login_token(
        &mut self,
        user: &Name,
        hash: TokenHash,
        origin: Origin,
        expires_at: Timestamp,
    ) -> Result<(), Rejection> {
        let state = &mut *self.state;
        let groups = state.users.get(user).map(|known| known.groups.clone()).unwrap_or_default();
        let identity = Identity { user: user.clone(), groups, role: Role::User };
        let token = Token { origin, expires_at: Some(expires_at), ..Token::new(identity, hash, state.stamp) };
        state.tokens.add_login(token, state.limits())?;
        state.users.get_or_add(user, &[], state.stamp);
        Ok(())
    }

    /// Lets `edit` replace what one source says of the user. A group goes only once no source gives it.
    fn change_outside_groups(&mut self, name: &Name, edit: impl FnOnce(&mut User)) {
        let most = self.state.limits().groups_per_user;
        let Some(user) = self.state.users.get_mut(name) else { return };
        let before = user.outside_groups();
        edit(user);
        let after = user.outside_groups();
        let is_gone = |group: &Name| !after.contains(group) && !user.admin_groups.contains(group);
        let gone = Vec::from_iter(before.into_iter().filter(is_gone));
        self.change_groups(name, |groups| {
            let kept = Vec::from_iter(groups.iter().filter(|group| !gone.contains(group)).cloned());
            appended(kept, &after, most)
        });
    }

    fn announce_sign_in(&mut self, hash: &TokenHash, node: Option<Name>) {
        if let Some(token) = self.state.tokens.find(hash) {
            let Identity { user: by, groups, .. } = token.identity.clone();
            self.events.push(Event::UserSignedIn { token: token.id, groups, node, by });
        }
    }
}
