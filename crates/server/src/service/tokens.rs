use std::time::Duration;

use allot_api::proto::revoke_tokens_request::Which;
use allot_api::{proto, required};
use allot_model::{Identity, TokenId, TokenTerms, check_principal};
use allot_state::{Change, Reply, TokenChoice};

use super::page;
use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::grpc::token_hash;
use crate::server::Server;

/// Few enough that a page of tokens with the most groups allowed is still a small message.
const TOKENS_IN_A_PAGE: usize = 100;

impl Server {
    pub(crate) async fn create_token(
        &self,
        caller: Caller,
        request: proto::CreateTokenRequest,
    ) -> Result<proto::CreateTokenResponse> {
        let identity: Identity = required(request.identity, "identity")?;
        let terms = TokenTerms {
            lifetime: request.lifetime_ms.map(Duration::from_millis),
            pools: request.pools.into_iter().map(Into::into).collect(),
        };
        terms.check(identity.role)?;
        let change = Change::CreateToken { identity, hash: token_hash(&request.token_sha256)?, terms };
        match self.change(&caller, &request.request_id, change).await? {
            Reply::TokenCreated(id) => Ok(proto::CreateTokenResponse { id: id.0 }),
            other => Err(Error::unexpected(&other)),
        }
    }

    pub(crate) async fn sign_in(
        &self,
        caller: Caller,
        request: proto::SignInRequest,
    ) -> Result<proto::SignInResponse> {
        let change = Change::SignIn { hash: token_hash(&request.token_sha256)?, is_link: request.link };
        match self.change(&caller, &request.request_id, change).await? {
            Reply::SignedIn { expires_at } => Ok(proto::SignInResponse {
                identity: Some(caller.identity().into()),
                expires_at: expires_at.0,
            }),
            other => Err(Error::unexpected(&other)),
        }
    }

    pub(crate) async fn list_tokens(
        &self,
        caller: Caller,
        request: proto::ListTokensRequest,
    ) -> Result<proto::ListTokensResponse> {
        let tokens = caller.state.tokens().starting_at(TokenId(request.from));
        let (tokens, next) = page(
            tokens.filter(|token| token.is_managed_by(caller.identity()) && !token.is_link()),
            TOKENS_IN_A_PAGE,
        );
        Ok(proto::ListTokensResponse {
            tokens: tokens.iter().map(|token| token.view().into()).collect(),
            next: next.map(|token| token.id.0),
        })
    }

    pub(crate) async fn revoke_tokens(
        &self,
        caller: Caller,
        request: proto::RevokeTokensRequest,
    ) -> Result<proto::RevokeTokensResponse> {
        let choice = match required(request.which, "token id or user")? {
            Which::Id(id) => TokenChoice::Id(TokenId(id)),
            Which::User(user) => {
                check_principal("user", &user)?;
                TokenChoice::User(user.into())
            }
        };
        match self.change(&caller, &request.request_id, Change::RevokeTokens(choice)).await? {
            Reply::TokensRevoked(ids) => {
                Ok(proto::RevokeTokensResponse { ids: ids.iter().map(|id| id.0).collect() })
            }
            other => Err(Error::unexpected(&other)),
        }
    }
}
