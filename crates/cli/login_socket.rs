//! Asks a login node's agent for the cluster's addresses and a token.

use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use allot_model::{LOGIN_SOCKET, SocketReply};
use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;

const TIMEOUT: Duration = Duration::from_secs(30);
const PAUSE_WHEN_BUSY: Duration = Duration::from_millis(20);
const LARGEST_REPLY_BYTES: u64 = 64 << 10;
/// A token from the socket has hours left, so a command that asks again this often can run for ever.
const RENEW_AFTER: Duration = Duration::from_secs(600);

pub struct Vouched {
    pub servers: Vec<String>,
    pub ca: Option<PathBuf>,
    pub token: String,
}

/// Returns None if this machine is not a login node.
pub fn ask() -> Result<Option<Vouched>> {
    let named = std::env::var_os("ALLOT_LOGIN_SOCKET").filter(|path| !path.is_empty());
    let path = named.map_or(LOGIN_SOCKET.into(), PathBuf::from);
    ask_at(&path).with_context(|| format!("this login node gives you no token at {}", path.display()))
}

fn ask_at(path: &Path) -> Result<Option<Vouched>> {
    let began = Instant::now();
    loop {
        let stream = match UnixStream::connect(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => bail!("its agent is not running"),
            connected => connected?,
        };
        match read_reply(stream)? {
            SocketReply::Vouched { servers, ca, token } => {
                return Ok(Some(Vouched { servers, ca: ca.map(PathBuf::from), token }));
            }
            SocketReply::Refused(cause) => bail!("{cause}"),
            SocketReply::Busy => ensure!(began.elapsed() < TIMEOUT, "too many of your commands are asking"),
        }
        std::thread::sleep(PAUSE_WHEN_BUSY);
    }
}

fn read_reply(stream: UnixStream) -> Result<SocketReply> {
    // Another user's socket could name servers of their own, and so receive this user's jobs and files.
    let owner = socket_peercred(&stream).map_err(io::Error::from)?.uid;
    ensure!(owner.is_root() || owner == geteuid(), "uid {} serves it, and not root", owner.as_raw());
    stream.set_read_timeout(Some(TIMEOUT))?;
    let mut reply = Vec::new();
    stream.take(LARGEST_REPLY_BYTES).read_to_end(&mut reply).context("its agent does not answer")?;
    // The parser's own message could repeat the token.
    serde_json::from_slice(&reply).ok().context("its agent's reply is malformed")
}

/// Returns a source of tokens for a client of `servers`, which starts with `token` and keeps it fresh.
pub fn renewing(servers: Vec<String>, token: String) -> impl Fn() -> String + Send + Sync + 'static {
    let current = Mutex::new((token, Instant::now()));
    move || {
        let mut current = current.lock();
        if current.1.elapsed() >= RENEW_AFTER {
            let renewed = ask().ok().flatten().filter(|vouched| covers(&vouched.servers, &servers));
            if let Some(vouched) = renewed {
                current.0 = vouched.token;
            }
            current.1 = Instant::now();
        }
        current.0.clone()
    }
}

/// Whether a token that came with the addresses `own` may be sent to `servers`.
pub fn covers(own: &[String], servers: &[String]) -> bool {
    servers.iter().all(|server| own.contains(server))
}
