//! Signing in at the OpenID provider, and through a login node.

use allot_api::millis;
use allot_api::proto::*;
use allot_model::{LoginGrant, LoginProgress};
use allot_state::Vouch;

use super::cluster::token_hash;
use super::{Call, convert_all, request_id};
use crate::error::Result;
use crate::server::Server;

pub async fn begin_login(server: &Server, request: BeginLoginRequest) -> Result<BeginLoginResponse> {
    if request.redirect_uri.is_empty() {
        let device = server.begin_device_login().await?.map(|login| DeviceLogin {
            url: login.url,
            user_code: login.user_code,
            device_code: login.device_code,
            interval_ms: millis(login.interval),
            expires_in_ms: millis(login.expires_in),
        });
        return Ok(BeginLoginResponse { browser: None, device });
    }
    let login = server.begin_browser_login(&request.redirect_uri).await?;
    let browser = BrowserLogin { url: login.url, state: login.state, verifier: login.verifier };
    Ok(BeginLoginResponse { browser: Some(browser), device: None })
}

pub async fn finish_login(server: &Server, request: FinishLoginRequest) -> Result<FinishLoginResponse> {
    let FinishLoginRequest { token_sha256, device_code, redirect_uri, code, verifier } = request;
    let grant = if device_code.is_empty() {
        LoginGrant::Code { redirect_uri, code, verifier }
    } else {
        LoginGrant::DeviceCode(device_code)
    };
    Ok(match server.finish_login(grant, token_hash(&token_sha256)?).await? {
        LoginProgress::Pending { slow_down } => FinishLoginResponse { slow_down, ..Default::default() },
        LoginProgress::Done(done) => FinishLoginResponse {
            identity: Some(done.identity.into()),
            token_id: done.token_id.0,
            expires_at: done.expires_at.0,
            groups_left_out: done.groups_left_out,
            slow_down: false,
        },
    })
}

pub async fn vouch((caller, request): Call<VouchRequest>) -> Result<VouchResponse> {
    let hash = token_hash(&request.token_sha256)?;
    let vouch = Vouch { user: request.user.into(), groups: convert_all(request.groups), hash };
    caller.vouch(request_id(&request.request_id)?, vouch).await?;
    Ok(VouchResponse {})
}
