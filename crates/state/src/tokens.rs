//! Tokens, including the sign-in links and sessions of browsers. Only their hashes are stored.

use std::sync::Arc;

use allot_model::format::Since;
use allot_model::limits::Limits;
use allot_model::{Identity, Name, Role, Timestamp, TokenHash, TokenId, TokenTerms};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::constants::{LINK_LIFETIME, LOGINS_PER_ORIGIN, SESSION_LIFETIME, SIGN_INS_PER_TOKEN};
use crate::{Rejection, TokenChoice};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    pub id: TokenId,
    pub hash: TokenHash,
    pub identity: Identity,
    pub created_at: Timestamp,
    /// This is wall-clock time. With log time, one clock that jumped ahead would expire every token for good.
    pub expires_at: Option<Timestamp>,
    /// The pools that a node with this token may join.
    pub pools: Vec<Name>,
    pub sign_in: Option<SignIn>,
    /// Whether this is a login node's token, which may vouch for users.
    #[serde(with = "Since::<2>")]
    pub vouches: bool,
    /// A link or a session has the origin of its parent.
    #[serde(with = "Since::<2>")]
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    /// An admin, the user or the cluster itself created the token.
    #[default]
    Created,
    /// The user signed in at the OpenID provider.
    Provider,
    /// The login node with this token vouched for the user. Revoking that token revokes this one too.
    LoginNode(TokenId),
}

/// Marks a token that was created for a browser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignIn {
    /// The ordinary token that this one came from. Revoking the parent revokes this one too.
    pub parent: TokenId,
    /// A link can only be exchanged for a session, and only once.
    pub is_link: bool,
}

impl Token {
    /// Returns a token that never expires, and has no id yet.
    pub(crate) fn new(identity: Identity, hash: TokenHash, created_at: Timestamp) -> Self {
        Self {
            id: TokenId::default(),
            hash,
            identity,
            created_at,
            expires_at: None,
            pools: Vec::new(),
            sign_in: None,
            vouches: false,
            origin: Origin::Created,
        }
    }

    /// Whether the token came from no kind of sign-in.
    pub(crate) fn is_ordinary(&self) -> bool {
        self.sign_in.is_none() && self.origin == Origin::Created
    }

    pub fn is_valid_at(&self, now: Timestamp) -> bool {
        self.expires_at.is_none_or(|end| now < end)
    }

    fn vouches_until(&self) -> Option<(Timestamp, TokenId)> {
        self.expires_at.filter(|_| self.vouches).map(|end| (end, self.id))
    }

    pub fn is_link(&self) -> bool {
        self.sign_in.is_some_and(|it| it.is_link)
    }

    pub fn opens_pool(&self, pool: &str) -> bool {
        self.identity.is_admin() || self.pools.iter().any(|own| **own == *pool)
    }

    /// An admin may manage any token. A user may manage their own tokens, but not an admin's token that has
    /// the same name.
    pub fn is_managed_by(&self, author: &Identity) -> bool {
        author.is_admin()
            || author.role == Role::User
                && self.identity.role == Role::User
                && self.identity.user == author.user
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tokens {
    last_id: TokenId,
    by_id: OrdMap<TokenId, Arc<Token>>,
    #[serde(skip)]
    by_hash: OrdMap<TokenHash, Arc<Token>>,
    #[serde(skip)]
    by_name: OrdSet<(Name, TokenId)>,
    /// The login nodes' tokens that expire, by that time.
    #[serde(skip)]
    vouching_until: OrdSet<(Timestamp, TokenId)>,
}

impl Tokens {
    pub fn get(&self, id: TokenId) -> Option<&Arc<Token>> {
        self.by_id.get(&id)
    }

    pub fn find(&self, hash: &TokenHash) -> Option<&Arc<Token>> {
        self.by_hash.get(hash)
    }

    pub fn starting_at(&self, id: TokenId) -> impl Iterator<Item = &Arc<Token>> {
        self.by_id.range(id..).map(|(_, token)| token)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn named(&self, name: &Name) -> impl Iterator<Item = &Arc<Token>> {
        self.by_name
            .range((name.clone(), TokenId(0))..=(name.clone(), TokenId(u64::MAX)))
            .filter_map(|(_, id)| self.get(*id))
    }

    /// The login nodes whose tokens expire after `time`, each with its expiry, soonest first.
    pub(crate) fn login_nodes_expiring_after(
        &self,
        time: Timestamp,
    ) -> impl Iterator<Item = (Timestamp, &Name)> {
        let later = self.vouching_until.range((time, TokenId(u64::MAX))..);
        later.filter_map(|(end, id)| Some((*end, &self.get(*id)?.identity.user)))
    }

    pub(crate) fn create(
        &mut self,
        identity: Identity,
        hash: TokenHash,
        terms: TokenTerms,
        now: Timestamp,
        limits: &Limits,
    ) -> Result<TokenId, Rejection> {
        let expires_at = terms.lifetime.map(|lifetime| now + lifetime);
        let TokenTerms { pools, vouches, .. } = terms;
        self.add(Token { expires_at, pools, vouches, ..Token::new(identity, hash, now) }, limits)
    }

    /// Adds a token from the provider or a login node. Drops the user's expired and oldest ones of that origin.
    pub(crate) fn add_login(&mut self, token: Token, limits: &Limits) -> Result<(), Rejection> {
        let (user, origin, now) = (token.identity.user.clone(), token.origin, token.created_at);
        self.add(token, limits)?;
        let siblings = self.named(&user).filter(|token| token.origin == origin && token.sign_in.is_none());
        let (mut valid, expired): (Vec<_>, Vec<_>) = siblings.cloned().partition(|it| it.is_valid_at(now));
        valid.truncate(valid.len().saturating_sub(LOGINS_PER_ORIGIN));
        self.remove_with_sign_ins(&valid);
        self.remove_with_sign_ins(&expired);
        Ok(())
    }

    pub(crate) fn end_logins_of(&mut self, user: &Name) {
        let logins = self.named(user).filter(|token| token.origin != Origin::Created);
        Vec::from_iter(logins.cloned()).iter().for_each(|token| self.remove(token));
    }

    /// Creates a link or a session for `author`. If `author` is itself a link, it is used up.
    pub(crate) fn sign_in(
        &mut self,
        author: &Arc<Token>,
        hash: TokenHash,
        is_link: bool,
        now: Timestamp,
        limits: &Limits,
    ) -> Result<Arc<Token>, Rejection> {
        let parent = author.sign_in.map_or(author.id, |it| it.parent);
        let sign_in = Some(SignIn { parent, is_link });
        let limit = match author.sign_in {
            _ if author.identity.person().is_none() => return Err(Rejection::WrongRole),
            None => author.expires_at,
            Some(it) if it.is_link && !is_link => {
                self.get(parent).ok_or(Rejection::UnknownAuthor)?.expires_at
            }
            // Otherwise a session could extend itself for ever.
            Some(_) => return Err(Rejection::WrongRole),
        };
        let end = now + if is_link { LINK_LIFETIME } else { SESSION_LIFETIME };
        let expires_at = Some(limit.map_or(end, |limit| limit.min(end)));
        let token = Token { hash, created_at: now, expires_at, sign_in, ..Token::clone(author) };
        let id = self.add(token, limits)?;
        let siblings = self.named(&author.identity.user).filter(|token| token.sign_in == sign_in);
        for (newer, token) in Vec::from_iter(siblings.cloned()).iter().rev().enumerate() {
            if newer >= SIGN_INS_PER_TOKEN || !token.is_valid_at(now) {
                self.remove(token);
            }
        }
        if author.is_link() {
            self.remove(author);
        }
        self.get(id).cloned().ok_or(Rejection::UnknownAuthor)
    }

    /// Adds the token under the next id. Expired tokens are kept until the table is full, so that their users
    /// can be told that they have expired.
    fn add(&mut self, token: Token, limits: &Limits) -> Result<TokenId, Rejection> {
        ensure!(!self.by_hash.contains_key(&token.hash), Rejection::TokenExists);
        if self.by_id.len() >= limits.tokens {
            let expired = self.by_id.values().filter(|other| !other.is_valid_at(token.created_at));
            Vec::from_iter(expired.cloned()).iter().for_each(|other| self.remove(other));
        }
        ensure!(self.by_id.len() < limits.tokens, Rejection::TooManyTokens);
        self.last_id.0 += 1;
        self.insert(Token { id: self.last_id, ..token });
        Ok(self.last_id)
    }

    /// Adds the token, or replaces the one with the same id, hash and name.
    pub(crate) fn insert(&mut self, token: Token) {
        let token = Arc::new(token);
        self.by_hash.insert(token.hash, token.clone());
        self.by_name.insert((token.identity.user.clone(), token.id));
        self.vouching_until.extend(token.vouches_until());
        self.by_id.insert(token.id, token);
    }

    pub(crate) fn revoke(
        &mut self,
        author: &Identity,
        choice: TokenChoice,
    ) -> Result<Vec<Arc<Token>>, Rejection> {
        let chosen: Vec<_> = match &choice {
            TokenChoice::Id(id) => self.get(*id).cloned().into_iter().collect(),
            // When users revoke their own tokens, a node or an adapter with the same name is not meant.
            TokenChoice::User(user) => {
                let is_meant = |token: &&Arc<Token>| {
                    *user != author.user || token.identity.person().is_some() && token.is_managed_by(author)
                };
                self.named(user).filter(is_meant).cloned().collect()
            }
        };
        ensure!(chosen.iter().all(|token| token.is_managed_by(author)), Rejection::NotAdmin);
        self.check_an_admin_outlasts(&chosen)?;
        if chosen.is_empty() {
            return Err(match choice {
                TokenChoice::Id(id) => Rejection::NoSuchToken(id),
                TokenChoice::User(user) => Rejection::NoTokenOf(user),
            });
        }
        self.remove_with_sign_ins(&chosen);
        Ok(chosen.into_iter().filter(|token| !token.is_link()).collect())
    }

    /// Refuses to revoke the last admin token that never expires, so that the admins cannot lock themselves
    /// out.
    pub(crate) fn check_an_admin_outlasts(&self, chosen: &[Arc<Token>]) -> Result<(), Rejection> {
        let is_lasting = |token: &&Arc<Token>| token.identity.is_admin() && token.expires_at.is_none();
        let lasting = chosen.iter().filter(is_lasting).count();
        let is_last = lasting > 0 && self.by_id.values().filter(is_lasting).nth(lasting).is_none();
        ensure!(!is_last, Rejection::LastAdmin);
        Ok(())
    }

    /// The `chosen` tokens must have one name, and be in order of id.
    pub(crate) fn remove_with_sign_ins(&mut self, chosen: &[Arc<Token>]) {
        let Some(first) = chosen.first() else { return };
        let is_orphan = |token: &&Arc<Token>| {
            token.sign_in.is_some_and(|it| chosen.binary_search_by_key(&it.parent, |gone| gone.id).is_ok())
        };
        let orphans = Vec::from_iter(self.named(&first.identity.user).filter(is_orphan).cloned());
        orphans.iter().chain(chosen).for_each(|token| self.remove(token));
    }

    pub(crate) fn revoke_node(&mut self, node: &Name) {
        let tokens = self.named(node).filter(|token| token.identity.role == Role::Node);
        Vec::from_iter(tokens.cloned()).iter().for_each(|token| self.remove(token));
    }

    pub(crate) fn remove(&mut self, token: &Token) {
        self.by_id.remove(&token.id);
        self.by_hash.remove(&token.hash);
        self.by_name.remove(&(token.identity.user.clone(), token.id));
        if let Some(key) = token.vouches_until() {
            self.vouching_until.remove(&key);
        }
        if token.vouches {
            let vouched =
                self.starting_at(token.id).filter(|other| other.origin == Origin::LoginNode(token.id));
            Vec::from_iter(vouched.cloned()).iter().for_each(|other| self.remove(other));
        }
    }

    pub(crate) fn skip_ahead(&mut self, ids: u64) {
        self.last_id.0 = self.last_id.0.saturating_add(ids);
    }

    /// Adds the tokens of `other` under new ids, as far as the limit allows. Sign-ins of any kind are left out.
    pub(crate) fn adopt(&mut self, other: &Self, limits: &Limits) {
        for token in other.by_id.values().filter(|token| token.is_ordinary()) {
            self.add(Token::clone(token), limits).ok();
            // Whoever has signed in under the name could otherwise manage the admin's jobs.
            if token.identity.is_admin() {
                self.end_logins_of(&token.identity.user);
            }
        }
    }

    pub(crate) fn rebuild_indexes(&mut self) {
        self.vouching_until = self.by_id.values().filter_map(|token| token.vouches_until()).collect();
        self.by_hash = self.by_id.values().map(|token| (token.hash, token.clone())).collect();
        self.by_name = self.by_id.values().map(|token| (token.identity.user.clone(), token.id)).collect();
    }
}
