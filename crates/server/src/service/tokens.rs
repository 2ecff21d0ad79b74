//! Creating, listing and revoking tokens, and signing a browser in.
//!
//! No single call rotates a token. Its user or an admin creates a new one ([`Caller::create_token`],
//! `allot token create`), gives it to its clients or agents, and then revokes the old one by its id
//! ([`Caller::revoke_tokens`], `allot token revoke`). Both tokens work in between. Revoking a token
//! also ends the streams and the browser sessions that came from it.
//!
//! A client generates the token and sends only its hash, so the replicated state never has a token itself.

use allot_model::{
    Identity, RequestId, Timestamp, TokenHash, TokenId, TokenTerms, TokenView, check_principal,
};
use allot_state::{Change, Reply, TokenChoice};

use super::Page;
use crate::auth::Caller;
use crate::error::{Error, Result};

/// Keeps a page small even when each token has as many groups as are allowed.
const TOKENS_IN_A_PAGE: usize = 100;

impl Caller {
    pub async fn create_token(
        &self,
        id: RequestId,
        identity: Identity,
        hash: TokenHash,
        terms: TokenTerms,
    ) -> Result<TokenId> {
        terms.check(identity.role)?;
        match self.commit(id, Change::CreateToken { identity, hash, terms }).await? {
            Reply::TokenCreated(token) => Ok(token),
            other => Err(Error::unexpected(&other)),
        }
    }

    /// Creates a browser's session, or a one-time link that starts a session. Returns when the new token expires.
    pub async fn sign_in(&self, id: RequestId, hash: TokenHash, is_link: bool) -> Result<Timestamp> {
        match self.commit(id, Change::SignIn { hash, is_link }).await? {
            Reply::SignedIn { expires_at } => Ok(expires_at),
            other => Err(Error::unexpected(&other)),
        }
    }

    pub fn list_tokens(&self, from: TokenId) -> Page<TokenView, TokenId> {
        let tokens = self.state.tokens().starting_at(from);
        let visible = tokens.filter(|token| token.is_managed_by(self.identity()) && !token.is_link());
        Page::of(visible, TOKENS_IN_A_PAGE, |token| token.view(), |token| token.id)
    }

    pub async fn revoke_tokens(&self, id: RequestId, choice: TokenChoice) -> Result<Vec<TokenId>> {
        if let TokenChoice::User(user) = &choice {
            check_principal("user", user)?;
        }
        match self.commit(id, Change::RevokeTokens(choice)).await? {
            Reply::TokensRevoked(tokens) => Ok(tokens),
            other => Err(Error::unexpected(&other)),
        }
    }
}
