//! Signing in at an OpenID provider, and through a login node.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Identity, Name, Timestamp, TokenId, check_principal, limits};

/// Where a login node serves its socket, unless it is told otherwise.
pub const LOGIN_SOCKET: &str = "/run/allot/login.sock";
/// How long a token from a login node is valid.
pub const VOUCHED_FOR: Duration = Duration::from_secs(12 * 3600);
/// How long after `allot user link` a first sign-in at the provider may become that user.
pub const LINK_ALLOWED_FOR: Duration = Duration::from_secs(7 * 86_400);

/// A sign-in that the user completes in a browser.
#[derive(Clone, Serialize)]
pub struct BrowserLogin {
    /// The provider's page.
    pub url: String,
    /// The browser must come back with this value.
    pub state: String,
    /// The PKCE verifier, which stays secret until the code is exchanged.
    pub verifier: String,
}

/// A sign-in that the user approves on any device.
#[derive(Clone)]
pub struct DeviceLogin {
    pub url: String,
    /// What the user enters or compares at `url`.
    pub user_code: String,
    /// The secret with which to poll.
    pub device_code: String,
    /// The least time between polls.
    pub interval: Duration,
    pub expires_in: Duration,
}

/// What a provider exchanges for an ID token.
#[derive(Clone)]
pub enum LoginGrant {
    Code { redirect_uri: String, code: String, verifier: String },
    DeviceCode(String),
}

pub enum LoginProgress {
    /// The user has not approved a device's sign-in yet. `slow_down` asks for a longer interval between polls.
    Pending {
        slow_down: bool,
    },
    Done(LoggedIn),
}

pub struct LoggedIn {
    pub identity: Identity,
    pub token_id: TokenId,
    pub expires_at: Timestamp,
    /// How many of the provider's groups Allot could not take.
    pub groups_left_out: u32,
}

/// What a login node writes, as JSON, to each caller of its socket. The caller sends nothing.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SocketReply {
    /// `ca` is the path of a file that every account can read.
    Vouched {
        servers: Vec<String>,
        ca: Option<String>,
        token: String,
    },
    Refused(String),
    /// The caller has too many connections open, and should try again.
    Busy,
}

/// Returns the groups that another system gives a user, in order and once each. Leaves out, and counts, those whose
/// names are not allowed and those beyond the limit.
pub fn usable_groups<'a>(groups: impl IntoIterator<Item = &'a str>) -> (Vec<Name>, usize) {
    let mut seen = BTreeSet::new();
    let allowed = |group: &&'a str| seen.insert(*group) && check_principal("group", group).is_ok();
    let mut kept = Vec::from_iter(groups.into_iter().filter(allowed).map(Name::from));
    kept.truncate(limits::GROUPS_PER_USER);
    let left_out = seen.len() - kept.len();
    (kept, left_out)
}
