//! How a client finds its cluster.

mod signed_in;

use std::env::{self, VarError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use allot_api::{Client, Trust, server_url};
use allot_model::file::{self, ParseError, Table, Value};
use allot_model::{Invalid, TokenHash, parse_duration};
use anyhow::{Context, Result, bail};
use parking_lot::Mutex;

use crate::show::{note, printable};
use crate::{dev_registry, files};

/// What one source (flags, environment variables or a file) says about how to reach the cluster.
#[derive(Clone, Default, PartialEq)]
pub struct Connection {
    pub servers: Option<Vec<String>>,
    pub token: Option<String>,
    /// A file of CA certificates with which to verify the servers. None means the system's.
    pub ca: Option<PathBuf>,
    pub retry_for: Option<Duration>,
    /// The user that the servers run as, if they are a development cluster's.
    pub server_uid: Option<u32>,
    /// Whether a token was left out because it came with other servers.
    pub has_foreign_token: bool,
}

/// Returns a client that is configured as [`Connection::for_user`] describes.
pub fn connect() -> Result<Client> {
    Connection::client_for_user()
}

impl Connection {
    pub fn find() -> Result<Self> {
        let written = Self::from_file()?;
        Ok(Self::from_variables()?.or(written))
    }

    pub fn from_file() -> Result<Self> {
        Ok(Self::file().as_deref().map(Self::load).transpose()?.unwrap_or_default())
    }

    /// Returns the client configuration file in use: ALLOT_CONFIG, else the user's, else a running `allot
    /// dev`'s.
    pub fn file() -> Option<PathBuf> {
        named_file()
            .or_else(|| user_file().filter(|path| path.exists()))
            .or_else(dev_registry::running_client_file)
    }

    pub fn load(path: &Path) -> Result<Self> {
        Ok(Self { server_uid: dev_registry::server_uid(path), ..files::load(path, Self::parse)? })
    }

    /// A task's own variables give way to ALLOT_CONFIG, with which a program in the task asks for something else.
    pub fn from_variables() -> Result<Self> {
        if named_file().is_some() { Self::for_daemon() } else { Self::read_variables() }
    }

    /// The variables, without those that a node gives to its tasks. No daemon can use a task's credential, and the
    /// servers that come with it must not override the daemon's file.
    pub fn for_daemon() -> Result<Self> {
        let given = Self::read_variables()?;
        Ok(if given.is_tasks() { Self { retry_for: given.retry_for, ..Self::default() } } else { given })
    }

    fn is_tasks(&self) -> bool {
        self.token.as_deref().is_some_and(|token| token.trim().starts_with(TokenHash::TASK_PREFIX))
    }

    fn read_variables() -> Result<Self> {
        Ok(Self {
            servers: variable("ALLOT_SERVERS", parse_servers)?,
            token: variable("ALLOT_TOKEN", |token| Ok(token.to_owned()))?,
            ca: variable("ALLOT_CA", |path| Ok(path.into()))?,
            retry_for: variable("ALLOT_RETRY_FOR", parse_duration)?,
            server_uid: variable(dev_registry::SERVER_UID_VARIABLE, |uid| {
                uid.parse().map_err(|_| Invalid(format!("{uid:?} is not a uid")))
            })?,
            has_foreign_token: false,
        })
    }

    fn parse(text: &str, folder: &Path) -> Result<Self, ParseError> {
        file::read(text, &["servers", "token", "ca", "retry_for"], |table| Self::read(&table, folder))
    }

    pub fn read(table: &Table, folder: &Path) -> Result<Self, ParseError> {
        Ok(Self {
            servers: table.read("servers", read_servers)?,
            token: table.read("token", Value::string)?,
            ca: table.read("ca", |value| Ok(folder.join(value.text()?)))?,
            retry_for: table.read("retry_for", Value::duration)?,
            ..Self::default()
        })
    }

    /// Whether a token from this source may be sent to `servers`: it names them all, or it names no servers.
    pub fn covers(&self, servers: &[String]) -> bool {
        self.servers.as_ref().is_none_or(|own| servers.iter().all(|server| own.contains(server)))
    }

    /// Takes what is missing from `other`, but never a token that `other` has for a different cluster.
    pub fn or(self, other: Self) -> Self {
        let is_same_cluster = other.covers(self.servers.as_deref().unwrap_or_default());
        Self {
            has_foreign_token: self.has_foreign_token || (!is_same_cluster && other.token.is_some()),
            server_uid: self.server_uid.or(other.server_uid.filter(|_| is_same_cluster)),
            servers: self.servers.or(other.servers),
            token: self.token.or(other.token.filter(|_| is_same_cluster)),
            ca: self.ca.or(other.ca),
            retry_for: self.retry_for.or(other.retry_for),
        }
    }

    pub fn servers(&self) -> Result<&[String]> {
        self.servers.as_deref().filter(|servers| !servers.is_empty()).with_context(|| {
            format!(
                "no cluster is configured. Start one here with `allot dev`, or run `allot login --servers \
                 HOST`, or set ALLOT_SERVERS and ALLOT_TOKEN, or put `servers` and `token` in {}",
                describe_user_file()
            )
        })
    }

    pub fn token(&self) -> Result<&str> {
        self.token.as_deref().map(str::trim).filter(|token| !token.is_empty()).with_context(|| {
            let reason = if self.has_foreign_token {
                " for these servers: a file's token goes only to the servers in that file"
            } else {
                ""
            };
            format!(
                "no token is configured{reason}. Run `allot login`, or set ALLOT_TOKEN, or put `token` in {}; an \
                 admin makes one with `allot token create USER`",
                describe_user_file()
            )
        })
    }

    /// Returns the text of a client configuration file for this cluster, with the given token.
    pub fn to_file(&self, token: &str) -> Result<String> {
        let mut text = client_file(self.servers()?, token);
        if let Some(ca) = &self.ca {
            text += &format!("ca = {}\n", toml::Value::from(&*files::absolute(ca)?.to_string_lossy()));
        }
        Ok(text)
    }

    pub fn trust(&self) -> Result<Trust> {
        let trust = self.ca.as_deref().map(Trust::of).transpose()?.unwrap_or_default();
        Ok(match self.server_uid {
            Some(uid) => trust.served_by(uid),
            None => trust,
        })
    }

    pub fn client(&self) -> Result<Client> {
        Ok(self.anonymous_client()?.with_token(self.token()?)?)
    }

    pub fn anonymous_client(&self) -> Result<Client> {
        let client = Client::new(self.servers()?)?
            .trusting(&self.trust()?)
            .retrying_for(self.retry_for.unwrap_or(Client::RETRY_FOR));
        Ok(client.on_delay(note_delay))
    }
}

/// Several calls may be waiting at once, and one line speaks for them all.
fn note_delay(causes: &str) {
    static NOTED_AT: Mutex<Option<Instant>> = Mutex::new(None);
    let mut noted_at = NOTED_AT.lock();
    if noted_at.is_none_or(|time| time.elapsed() >= Client::RETRY_FOR) {
        *noted_at = Some(Instant::now());
        note!("still trying the cluster: {}", printable(causes));
    }
}

/// Returns the text of a client configuration file.
pub fn client_file(servers: &[String], token: &str) -> String {
    format!("servers = {}\ntoken = {}\n", toml::Value::from(servers.to_vec()), toml::Value::from(token))
}

fn named_file() -> Option<PathBuf> {
    env::var_os("ALLOT_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from)
}

fn user_file() -> Option<PathBuf> {
    Some(dirs::config_dir()?.join("allot/client.toml"))
}

/// Names the file in which the user should put a setting, for use in messages.
pub fn describe_user_file() -> String {
    named_file()
        .or_else(user_file)
        .map_or("the file named by ALLOT_CONFIG".into(), |path| path.display().to_string())
}

/// Returns the default name for a new cluster's first admin.
pub fn login_name() -> String {
    let name = env::var("USER").ok().filter(|name| allot_model::check_identifier("user", name).is_ok());
    name.unwrap_or_else(|| "admin".into())
}

/// An empty variable counts as unset.
fn variable<T>(name: &'static str, parse: impl FnOnce(&str) -> Result<T, Invalid>) -> Result<Option<T>> {
    match env::var(name) {
        Ok(text) if !text.trim().is_empty() => parse(&text).map(Some).context(name),
        Ok(_) | Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => bail!("{name} is not UTF-8"),
    }
}

fn parse_servers(text: &str) -> Result<Vec<String>, Invalid> {
    text.split([',', ' ', '\n']).filter(|address| !address.is_empty()).map(server_url).collect()
}

fn read_servers(value: Value) -> Result<Vec<String>, ParseError> {
    if let Ok(text) = value.text() {
        return value.locate(parse_servers(text));
    }
    value.list(r#"["HOST:7340"]"#)?.into_iter().map(|item| item.locate(server_url(item.text()?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_that_dev_writes_reads_back() {
        let servers = ["http://127.0.0.1:1".to_owned(), "http://127.0.0.1:2".to_owned()];
        let connection = Connection::parse(&client_file(&servers, "allot_1"), Path::new("")).unwrap();
        assert_eq!(connection.servers().unwrap(), servers);
        assert_eq!(connection.token().unwrap(), "allot_1");
    }

    #[test]
    fn an_error_has_its_line_number() {
        let error = |text| Connection::parse(text, Path::new("")).err().unwrap().to_string();
        assert_eq!(
            error("\nserver = []"),
            "line 2: unknown key `server`; the nearest known key is `servers`"
        );
        assert!(
            error("servers = [\n'a:1',\n'a:b']").starts_with("line 3: \"a:b\" is not a server's address")
        );
    }
}
