//! Finds a person's token where no setting has one: in a saved sign-in, or at a login node's socket. Daemons use
//! neither.

use allot_api::Client;
use anyhow::Result;

use super::{Connection, named_file, user_file};
use crate::login_socket::{self, covers};
use crate::saved_logins::SavedLogin;

enum Source {
    Stored,
    Socket,
}

impl Connection {
    /// The first of these that has a token for the configured servers counts: ALLOT_TOKEN, the file that ALLOT_CONFIG
    /// names, `allot login`, the user's or a development cluster's file, and a login node.
    pub fn for_user() -> Result<Self> {
        Ok(Self::with_source()?.0)
    }

    pub(super) fn client_for_user() -> Result<Client> {
        let (connection, source) = Self::with_source()?;
        let client = connection.client()?;
        Ok(match source {
            Source::Stored => client,
            Source::Socket => {
                let (servers, token) = (connection.servers()?.to_vec(), connection.token()?.to_owned());
                client.with_token_source(login_socket::renewing(servers, token))
            }
        })
    }

    /// The cluster to sign in to, or out of.
    pub fn for_login(flags: Self) -> Result<Self> {
        let configured = flags.or(Self::configured()?);
        match SavedLogin::find(configured.servers.as_deref()).ok().flatten() {
            Some(login) => Ok(configured.or(Self::of_login(login))),
            None if configured.servers.is_some() => Ok(configured),
            None => Ok(configured.or(Self::find()?)),
        }
    }

    fn with_source() -> Result<(Self, Source)> {
        let found = Self::find()?;
        if found.token.is_some() && (named_file().is_some() || Self::from_variables()?.token.is_some()) {
            return Ok((found, Source::Stored));
        }
        let configured = Self::configured()?;
        let login = SavedLogin::find(configured.servers.as_deref())?;
        if let Some(login) = login.clone().filter(|login| !login.has_expired()) {
            return Ok((configured.with_token_of(Self::of_login(login)), Source::Stored));
        }
        if found.token.is_some() {
            return Ok((found, Source::Stored));
        }
        let servers = configured.servers.clone().unwrap_or_default();
        let vouched = login_socket::ask().map(|reply| reply.filter(|it| covers(&it.servers, &servers)));
        match (vouched, login) {
            (Ok(Some(it)), _) => {
                let node =
                    Self { servers: Some(it.servers), ca: it.ca, token: Some(it.token), ..Self::default() };
                Ok((configured.with_token_of(node), Source::Socket))
            }
            // The cluster says that the sign-in has expired, unless this machine's clock is wrong.
            (_, Some(expired)) => Ok((configured.with_token_of(Self::of_login(expired)), Source::Stored)),
            (Ok(None), None) => Ok((found, Source::Stored)),
            (Err(error), None) => Err(error),
        }
    }

    /// What the user has set. A development cluster that happens to run does not count.
    fn configured() -> Result<Self> {
        let file = named_file().or_else(|| user_file().filter(|path| path.exists()));
        let written = file.as_deref().map(Self::load).transpose()?;
        Ok(Self::from_variables()?.or(written.unwrap_or_default()))
    }

    fn of_login(login: SavedLogin) -> Self {
        Self { servers: Some(login.servers), ca: login.ca, token: Some(login.token), ..Self::default() }
    }

    /// The caller has checked that `issuer` covers these servers.
    fn with_token_of(self, issuer: Self) -> Self {
        Self { token: issuer.token.clone(), ..self.or(issuer) }
    }
}
