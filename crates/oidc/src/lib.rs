//! The OpenID Connect client of a server.
//!
//! Only servers talk to the provider, so users need neither its settings nor the client secret. A server keeps
//! nothing between the start of a sign-in and its end: the user's program holds the PKCE verifier or the device
//! code, and may finish on any server. An ID token is accepted only from the provider's own token endpoint.
//!
//! The API has no type parameters, so the generic code of `openidconnect` is compiled once, here.

mod browser;
mod claims;
mod device;
mod discovery;
mod http;
mod id_token;

use std::time::{Duration, Instant};

use allot_model::RateLimit;
pub use claims::Person;
pub use device::Poll;
use discovery::Discovery;
use http::Http;
use openidconnect::IssuerUrl;
use parking_lot::Mutex;

/// Callers need no token, so each kind of request to the provider is limited to this burst and this interval.
const BURST: u32 = 50;
const INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_QUOTE: usize = 300;

pub struct Settings {
    pub issuer: String,
    pub client_id: String,
    pub client_secret: Option<String>,
    /// The CAs of the provider's certificate, in PEM. None means the system's.
    pub ca: Option<Vec<u8>>,
    pub user_claim: String,
    pub groups_claim: String,
    /// The scopes to ask for beside `openid`.
    pub scopes: Vec<String>,
}

/// No message has a token, a code or the client secret.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("cannot use the OpenID provider: {0}")]
    Unavailable(String),
    #[error("the sign-in is refused: {0}")]
    Refused(String),
    #[error("too many sign-ins are under way; try again in a moment")]
    Busy,
}

type Result<T, E = Error> = std::result::Result<T, E>;

pub struct Provider {
    settings: Settings,
    http: Http,
    discovery: Discovery,
    code_exchanges: Mutex<RateLimit>,
    device_starts: Mutex<RateLimit>,
    device_polls: Mutex<RateLimit>,
}

impl Provider {
    /// Checks the settings. The provider is not called until someone signs in.
    pub fn new(mut settings: Settings) -> Result<Self> {
        let issuer = IssuerUrl::new(settings.issuer.clone())
            .map_err(|error| Error::Invalid(format!("the issuer is not a URL: {error}")))?;
        http::check_url(issuer.url()).map_err(|error| Error::Invalid(error.to_string()))?;
        let http = Http::new(issuer.url(), settings.ca.as_deref())?;
        settings.scopes.retain(|scope| scope != "openid");
        let limit = || Mutex::new(RateLimit::new(BURST, INTERVAL));
        Ok(Self {
            settings,
            discovery: Discovery::new(issuer, http.clone()),
            http,
            code_exchanges: limit(),
            device_starts: limit(),
            device_polls: limit(),
        })
    }
}

fn admit(limit: &Mutex<RateLimit>) -> Result<()> {
    if limit.lock().allows(Instant::now()) { Ok(()) } else { Err(Error::Busy) }
}

/// Makes text from the provider short, and safe for a terminal.
fn quote(text: &str) -> String {
    text.chars().filter(|c| !c.is_control()).take(LONGEST_QUOTE).collect()
}

/// Describes an error with its causes.
fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    quote(&Vec::from_iter(chain.map(ToString::to_string)).join(": "))
}
