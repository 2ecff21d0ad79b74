mod browser;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use allot_api::{Client, Code, Error, new_token, server_url};
use allot_model::{DeviceLogin, LoggedIn, LoginGrant, LoginProgress, TokenId};
use anyhow::{Context, Result, bail};
use serde_json::json;

use crate::connection::Connection;
use crate::files;
use crate::saved_logins::SavedLogin;
use crate::show::{Format, note, printable};

const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
/// RFC 8628 sets this step.
const SLOW_DOWN_BY: Duration = Duration::from_secs(5);

/// Sign in at the cluster's OpenID provider
///
/// It shows a link and a code to use on any device or, if the provider has no device flow, opens a browser on
/// this machine. BROWSER names the browser. The token is saved for later commands, and goes only to these servers.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot login --servers allot.example.org --ca ca.pem
  allot login")]
pub struct Login {
    /// The servers, or their load balancer [default: those that other commands use]
    #[arg(long, value_name = "URL,...", value_delimiter = ',', value_parser = server_url)]
    servers: Option<Vec<String>>,
    /// The CA certificates with which to verify the servers [default: those that other commands use]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Use a browser on this machine, even if the provider has the device flow
    #[arg(long)]
    browser: bool,
    /// The port on 127.0.0.1 to which the browser comes back [default: any free port]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
}

/// Revoke and forget the token that `allot login` saved
#[derive(clap::Args)]
#[command(after_help = "Example:\n  allot logout")]
pub struct Logout;

impl Login {
    pub async fn run(self, format: Format) -> Result<()> {
        let flags = Connection { servers: self.servers, ca: self.ca, ..Connection::default() };
        let connection = Connection::for_login(flags)?;
        let servers =
            connection.servers().ok().context("name the cluster, as in `allot login --servers HOST`")?;
        let ca = connection.ca.as_deref().map(files::absolute).transpose()?;
        let client = connection.anonymous_client()?;
        let token = new_token();
        let device = if self.browser { None } else { client.begin_device_login().await? };
        let LoggedIn { identity, token_id, expires_at, groups_left_out } = match device {
            Some(device) => approve_on_device(&client, device, &token).await?,
            None => browser::sign_in(&client, self.port.unwrap_or(0), &token).await?,
        };
        let (servers, token_id) = (servers.to_vec(), token_id.0);
        SavedLogin { servers, ca, token: token.clone(), token_id, expires_at: expires_at.0 }.save()?;
        if groups_left_out > 0 {
            note!(
                "{groups_left_out} of your groups are left out: Allot does not allow their names, or so many"
            );
        }
        if !Connection::for_user().is_ok_and(|found| found.token == Some(token)) {
            note!(
                "other commands will not use this sign-in while ALLOT_TOKEN or ALLOT_CONFIG gives a token, or \
                 other servers are configured"
            );
        }
        let message = format!("signed in as {} until {expires_at}", identity.user);
        format.report(identity, message)
    }
}

async fn approve_on_device(client: &Client, device: DeviceLogin, token: &str) -> Result<LoggedIn> {
    note!("To sign in, open this on any device, and use the code {}:", printable(&device.user_code));
    note!("{}", printable(&device.url));
    browser::open_if_named(&device.url);
    let began = Instant::now();
    let mut interval = device.interval.max(SHORTEST_INTERVAL);
    while began.elapsed() < device.expires_in {
        tokio::time::sleep(interval).await;
        match client.finish_login(LoginGrant::DeviceCode(device.device_code.clone()), token).await? {
            LoginProgress::Done(logged_in) => return Ok(logged_in),
            LoginProgress::Pending { slow_down: true } => interval += SLOW_DOWN_BY,
            LoginProgress::Pending { slow_down: false } => {}
        }
    }
    bail!("the code has expired; run `allot login` again")
}

impl Logout {
    pub async fn run(self, format: Format) -> Result<()> {
        let connection = Connection::for_login(Connection::default())?;
        let Some(login) = SavedLogin::find(connection.servers.as_deref())? else {
            return format.report(json!({ "signed_out": false }), "you are not signed in");
        };
        // The token leaves this machine even if the cluster cannot be reached.
        login.forget()?;
        let client = connection.anonymous_client()?.with_token(&login.token)?;
        match client.revoke_token(TokenId(login.token_id)).await {
            Ok(_) | Err(Error::Refused { code: Code::Unauthenticated, .. }) => {
                format.report(json!({ "signed_out": true }), "signed out")
            }
            Err(error) => {
                Err(error).context(format!("token {} is forgotten, but not revoked", login.token_id))
            }
        }
    }
}
