use std::sync::Arc;
use std::time::Duration;

use allot_model::{Identity, Name, Role, Timestamp, TokenHash, TokenId, TokenTerms, limits};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::{Rejection, TokenChoice};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    pub id: TokenId,
    pub hash: TokenHash,
    pub identity: Identity,
    pub created_at: Timestamp,
    /// By the wall clock. Log time would not do: one clock that jumped ahead would end every token for good.
    pub expires_at: Option<Timestamp>,
    /// Those that a node may join.
    pub pools: Vec<Name>,
    pub sign_in: Option<SignIn>,
}

/// Of a token that was made for a browser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignIn {
    /// The lasting token that it came from, and ends with.
    pub parent: TokenId,
    /// It can only be exchanged for a session, once.
    pub is_link: bool,
}

const LINK_LIFETIME: Duration = Duration::from_secs(3600);
const SESSION_LIFETIME: Duration = Duration::from_secs(7 * 86_400);
/// Of each kind, for one token. A new one displaces the oldest.
const SIGN_INS: usize = 32;

impl Token {
    pub fn is_valid_at(&self, now: Timestamp) -> bool {
        self.expires_at.is_none_or(|end| now < end)
    }

    pub fn is_link(&self) -> bool {
        self.sign_in.is_some_and(|it| it.is_link)
    }

    pub fn opens_pool(&self, pool: &str) -> bool {
        self.identity.is_admin() || self.pools.iter().any(|own| **own == *pool)
    }

    /// An admin's may speak of any; a user's of their own, but for an admin's of that name.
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

    pub(crate) fn named(&self, name: &Name) -> impl Iterator<Item = &Arc<Token>> {
        self.by_name
            .range((name.clone(), TokenId(0))..=(name.clone(), TokenId(u64::MAX)))
            .filter_map(|(_, id)| self.get(*id))
    }

    pub(crate) fn create(
        &mut self,
        identity: Identity,
        hash: TokenHash,
        terms: TokenTerms,
        now: Timestamp,
    ) -> Result<TokenId, Rejection> {
        let expires_at = terms.lifetime.map(|lifetime| now + lifetime);
        let pools = terms.pools;
        self.add(
            Token {
                id: TokenId::default(),
                hash,
                identity,
                created_at: now,
                expires_at,
                pools,
                sign_in: None,
            },
            now,
        )
    }

    /// Makes a link or a session for `author`, who is used up if it is a link.
    pub(crate) fn sign_in(
        &mut self,
        author: &Arc<Token>,
        hash: TokenHash,
        is_link: bool,
        now: Timestamp,
    ) -> Result<Arc<Token>, Rejection> {
        let parent = author.sign_in.map_or(author.id, |it| it.parent);
        let sign_in = Some(SignIn { parent, is_link });
        let limit = match author.sign_in {
            _ if author.identity.person().is_none() => return Err(Rejection::WrongRole),
            None => author.expires_at,
            Some(it) if it.is_link && !is_link => {
                self.get(parent).ok_or(Rejection::UnknownAuthor)?.expires_at
            }
            // Or a session could prolong itself for ever.
            Some(_) => return Err(Rejection::WrongRole),
        };
        let own = now + if is_link { LINK_LIFETIME } else { SESSION_LIFETIME };
        let expires_at = Some(limit.map_or(own, |limit| limit.min(own)));
        let id =
            self.add(Token { hash, created_at: now, expires_at, sign_in, ..Token::clone(author) }, now)?;
        let alike = Vec::from_iter(
            self.named(&author.identity.user).filter(|token| token.sign_in == sign_in).cloned(),
        );
        let spent = alike
            .iter()
            .rev()
            .enumerate()
            .filter(|(newer, token)| *newer >= SIGN_INS || !token.is_valid_at(now));
        self.remove(&Vec::from_iter(
            spent.map(|(_, token)| token).chain(author.is_link().then_some(author)).cloned(),
        ));
        self.get(id).cloned().ok_or(Rejection::UnknownAuthor)
    }

    /// Gives it the next id. Expired tokens are kept, so that their holders can be told, until their room is needed.
    fn add(&mut self, token: Token, now: Timestamp) -> Result<TokenId, Rejection> {
        if self.by_hash.contains_key(&token.hash) {
            return Err(Rejection::TokenExists);
        }
        if self.by_id.len() >= limits::TOKENS {
            self.remove(&Vec::from_iter(
                self.by_id.values().filter(|token| !token.is_valid_at(now)).cloned(),
            ));
        }
        if self.by_id.len() >= limits::TOKENS {
            return Err(Rejection::TooManyTokens);
        }
        self.last_id.0 += 1;
        let token = Arc::new(Token { id: self.last_id, ..token });
        self.by_hash.insert(token.hash, token.clone());
        self.by_name.insert((token.identity.user.clone(), token.id));
        self.by_id.insert(token.id, token);
        Ok(self.last_id)
    }

    /// One admin's token that never expires always stays, so that nobody is locked out.
    pub(crate) fn revoke(
        &mut self,
        author: &Identity,
        choice: TokenChoice,
    ) -> Result<Vec<Arc<Token>>, Rejection> {
        let chosen: Vec<_> = match &choice {
            TokenChoice::Id(id) => self.get(*id).cloned().into_iter().collect(),
            // A node or an adapter that has the same name is somebody else.
            TokenChoice::User(user) => {
                let is_meant = |token: &&Arc<Token>| {
                    *user != author.user || token.identity.person().is_some() && token.is_managed_by(author)
                };
                self.named(user).filter(is_meant).cloned().collect()
            }
        };
        if !chosen.iter().all(|token| token.is_managed_by(author)) {
            return Err(Rejection::NotAdmin);
        }
        let is_lasting = |token: &&Arc<Token>| token.identity.is_admin() && token.expires_at.is_none();
        let lasting = chosen.iter().filter(is_lasting).count();
        if lasting > 0 && self.by_id.values().filter(is_lasting).nth(lasting).is_none() {
            return Err(Rejection::LastAdmin);
        }
        if chosen.is_empty() {
            return Err(match choice {
                TokenChoice::Id(id) => Rejection::NoSuchToken(id),
                TokenChoice::User(user) => Rejection::NoTokenOf(user),
            });
        }
        let is_orphan = |token: &&Arc<Token>| {
            token.sign_in.is_some_and(|it| chosen.binary_search_by_key(&it.parent, |gone| gone.id).is_ok())
        };
        let orphans = Vec::from_iter(self.named(&chosen[0].identity.user).filter(is_orphan).cloned());
        self.remove(&orphans);
        self.remove(&chosen);
        Ok(chosen.into_iter().filter(|token| !token.is_link()).collect())
    }

    pub(crate) fn revoke_node(&mut self, node: &Name) {
        self.remove(&Vec::from_iter(
            self.named(node).filter(|token| token.identity.role == Role::Node).cloned(),
        ));
    }

    fn remove(&mut self, tokens: &[Arc<Token>]) {
        for token in tokens {
            self.by_id.remove(&token.id);
            self.by_hash.remove(&token.hash);
            self.by_name.remove(&(token.identity.user.clone(), token.id));
        }
    }

    pub(crate) fn skip_ahead(&mut self, ids: u64) {
        self.last_id.0 = self.last_id.0.saturating_add(ids);
    }

    /// Takes on the other's tokens too, under new ids, as far as there is room.
    pub(crate) fn adopt(&mut self, other: &Self) {
        for token in other.by_id.values().filter(|token| token.sign_in.is_none()) {
            self.add(Token::clone(token), token.created_at).ok();
        }
    }

    pub(crate) fn rebuild_indexes(&mut self) {
        self.by_hash = self.by_id.values().map(|token| (token.hash, token.clone())).collect();
        self.by_name = self.by_id.values().map(|token| (token.identity.user.clone(), token.id)).collect();
    }
}
