//! Signing in at the cluster's OpenID provider, and vouching for a login node's users.

use std::time::Duration;

use allot_model::{
    BrowserLogin, DeviceLogin, Invalid, LoggedIn, LoginGrant, LoginProgress, Name, Timestamp, TokenHash,
    TokenId,
};

use super::failover::{Kind, call};
use super::{Client, Error, Result, decode, new_token, request_id};
use crate::proto;

/// A server may have to make several requests to the provider before it can answer.
const WAITS_FOR_PROVIDER: Kind = Kind::Slow(Duration::from_secs(25));

impl Client {
    /// Begins a sign-in whose browser comes back to `redirect_uri`. It needs no token.
    pub async fn begin_browser_login(&self, redirect_uri: &str) -> Result<BrowserLogin> {
        let request = proto::BeginLoginRequest { redirect_uri: redirect_uri.to_owned() };
        let reply = call!(self, WAITS_FOR_PROVIDER, begin_login, request).await?;
        let proto::BrowserLogin { url, state, verifier } =
            reply.browser.ok_or_else(|| Error::BadReply(Invalid("it has no URL".into())))?;
        Ok(BrowserLogin { url, state, verifier })
    }

    /// Begins a sign-in by the device flow, if the provider offers it. It needs no token.
    pub async fn begin_device_login(&self) -> Result<Option<DeviceLogin>> {
        let reply = call!(self, WAITS_FOR_PROVIDER, begin_login, proto::BeginLoginRequest::default()).await?;
        Ok(reply.device.map(|device| DeviceLogin {
            url: device.url,
            user_code: device.user_code,
            device_code: device.device_code,
            interval: Duration::from_millis(device.interval_ms),
            expires_in: Duration::from_millis(device.expires_in_ms),
        }))
    }

    /// Makes `token`, which comes from [`new_token`], valid if the provider confirms the grant.
    pub async fn finish_login(&self, grant: LoginGrant, token: &str) -> Result<LoginProgress> {
        let base =
            proto::FinishLoginRequest { token_sha256: TokenHash::of(token).0.into(), ..Default::default() };
        let request = match grant {
            LoginGrant::Code { redirect_uri, code, verifier } => {
                proto::FinishLoginRequest { redirect_uri, code, verifier, ..base }
            }
            LoginGrant::DeviceCode(device_code) => proto::FinishLoginRequest { device_code, ..base },
        };
        let reply = call!(self, WAITS_FOR_PROVIDER, finish_login, request).await?;
        let Some(identity) = reply.identity else {
            return Ok(LoginProgress::Pending { slow_down: reply.slow_down });
        };
        Ok(LoginProgress::Done(LoggedIn {
            identity: decode(identity)?,
            token_id: TokenId(reply.token_id),
            expires_at: Timestamp(reply.expires_at),
            groups_left_out: reply.groups_left_out,
        }))
    }

    /// Returns a new token for a user of this login node. It is valid for [`allot_model::VOUCHED_FOR`].
    pub async fn vouch(&self, user: &str, groups: &[Name]) -> Result<String> {
        let token = new_token();
        let request = proto::VouchRequest {
            request_id: request_id(),
            user: user.to_owned(),
            groups: groups.iter().map(ToString::to_string).collect(),
            token_sha256: TokenHash::of(&token).0.into(),
        };
        call!(self, Kind::Change, vouch, request).await?;
        Ok(token)
    }
}
