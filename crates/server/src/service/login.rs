//! Signing in at the OpenID provider, which needs no token, and a login node's vouching for its users.
//!
//! A refusal is found before anything is proposed, so it adds nothing to the Raft log.

use std::sync::Arc;

use allot_model::format::TooNew;
use allot_model::{
    BrowserLogin, DeviceLogin, Identity, LoggedIn, LoginGrant, LoginProgress, RequestId, Role, TokenHash,
};
use allot_oidc::{Poll, Provider, Settings};
use allot_state::{Change, Command, Origin, ProviderLogin, State, Vouch};
use anyhow::Context;

use crate::Config;
use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::server::Server;

/// Returns the provider that the settings name. It reads their files, and calls nobody.
pub fn provider_of(config: &Config) -> anyhow::Result<Option<Provider>> {
    let (Some(issuer), Some(client_id)) = (&config.oidc_issuer, &config.oidc_client_id) else {
        return Ok(None);
    };
    let secret = config.oidc_client_secret_file.as_ref().map(std::fs::read_to_string).transpose();
    let settings = Settings {
        issuer: issuer.clone(),
        client_id: client_id.clone(),
        client_secret: secret.context("oidc_client_secret_file")?.map(|text| text.trim().to_owned()),
        ca: config.oidc_ca.as_ref().map(std::fs::read).transpose().context("oidc_ca")?,
        user_claim: config.oidc_user_claim.clone(),
        groups_claim: config.oidc_groups_claim.clone(),
        scopes: config.oidc_scopes.clone(),
    };
    Provider::new(settings).map(Some).context("the OpenID provider's settings")
}

impl From<allot_oidc::Error> for Error {
    fn from(error: allot_oidc::Error) -> Self {
        match error {
            allot_oidc::Error::Invalid(_) => Self::invalid_argument(error),
            // Clients would take `Unavailable` to mean this server, and try the others for half a minute.
            allot_oidc::Error::Unavailable(_) => Self::failed_precondition(error),
            allot_oidc::Error::Refused(_) => Self::unauthenticated(error),
            allot_oidc::Error::Busy => Self::resource_exhausted(error),
        }
    }
}

impl Server {
    pub async fn begin_browser_login(&self, redirect_uri: &str) -> Result<BrowserLogin> {
        let (provider, _) = self.provider_and_state().await?;
        Ok(provider.begin_in_browser(redirect_uri).await?)
    }

    pub async fn begin_device_login(&self) -> Result<Option<DeviceLogin>> {
        let (provider, _) = self.provider_and_state().await?;
        Ok(provider.begin_on_device().await?)
    }

    /// Makes the token with this hash valid, once the provider has confirmed the grant.
    pub async fn finish_login(&self, grant: LoginGrant, hash: TokenHash) -> Result<LoginProgress> {
        let (provider, state) = self.provider_and_state().await?;
        // A grant works only once, so a call whose reply was lost must not go to the provider again.
        if let Some(done) = logged_in(&state, &hash, 0) {
            return Ok(done);
        }
        drop(state);
        let person = match grant {
            LoginGrant::Code { redirect_uri, code, verifier } => {
                provider.finish_in_browser(&redirect_uri, &code, &verifier).await?
            }
            LoginGrant::DeviceCode(code) => match provider.poll(&code).await? {
                Poll::Approved(person) => person,
                Poll::Pending => return Ok(LoginProgress::Pending { slow_down: false }),
                Poll::SlowDown => return Ok(LoginProgress::Pending { slow_down: true }),
            },
        };
        let login = ProviderLogin {
            subject: person.subject,
            name: person.name,
            groups: person.groups,
            hash,
            lifetime: self.config.oidc_token_lifetime,
        };
        self.state().check_provider_login(&login)?;
        self.commit(&Command::Login(login.into())).await?;
        let state = self.fresh_state().await?;
        logged_in(&state, &hash, person.groups_left_out)
            .ok_or_else(|| Error::unauthenticated("the new token has already been revoked"))
    }

    async fn provider_and_state(&self) -> Result<(&Provider, Arc<State>)> {
        let provider = self.oidc.as_ref().ok_or_else(|| {
            Error::failed_precondition(
                "this cluster has no OpenID provider; an admin sets `oidc_issuer` on the servers, or makes you a \
                 token with `allot token create USER`",
            )
        })?;
        let state = self.fresh_state().await?;
        match state.version() {
            found @ ..2 => Err(TooNew { feature: "signing in".into(), needed: 2, found }.into()),
            _ => Ok((provider, state)),
        }
    }
}

fn logged_in(state: &State, hash: &TokenHash, groups_left_out: usize) -> Option<LoginProgress> {
    let token = state.tokens().find(hash).filter(|token| token.origin == Origin::Provider)?;
    Some(LoginProgress::Done(LoggedIn {
        identity: token.identity.clone(),
        token_id: token.id,
        expires_at: token.expires_at?,
        groups_left_out: groups_left_out.try_into().unwrap_or(u32::MAX),
    }))
}

impl Caller {
    pub async fn vouch(&self, id: RequestId, vouch: Vouch) -> Result<()> {
        Identity { user: vouch.user.clone(), groups: vouch.groups.clone(), role: Role::User }.check()?;
        self.state.check_vouch(&self.auth.token, &vouch)?;
        self.commit_expecting_done(id, Change::Vouch(vouch.into())).await
    }
}
