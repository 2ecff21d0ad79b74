//! A login node's socket, which gives each local user a token of their own.
//!
//! The kernel says who is calling, and the agent reads nothing from a caller. It writes one [`SocketReply`] and
//! closes the connection.

mod ca_copy;
mod peer;
mod tokens;

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use allot_model::SocketReply;
use anyhow::{Context, Result, ensure};
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::sleep;

pub use self::ca_copy::CaCopy;
use self::peer::{Peer, TaskUids};
use self::tokens::Tokens;
use crate::blocking::blocking;
use crate::config::Config;

/// Further connections wait in the kernel's queue, so that callers cannot use up the agent's descriptors.
const CONNECTIONS: usize = 256;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

pub struct LoginSocket {
    listener: UnixListener,
    service: Arc<Service>,
}

struct Service {
    servers: Vec<String>,
    ca: Option<CaCopy>,
    task_uids: TaskUids,
    tokens: Tokens,
}

impl LoginSocket {
    pub fn bind(config: &Config) -> Result<Self> {
        let path = std::path::absolute(&config.login_socket).context("login_socket")?;
        let task_uids = TaskUids::of(config)?;
        let tokens = Tokens::new(config)?;
        let listener = listen(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
        let ca = config.ca_file.as_deref().map(|source| CaCopy::new(source, &path));
        tracing::info!(socket = %path.display(), "vouching for this machine's users");
        let service = Service { servers: config.servers.clone(), ca, task_uids, tokens };
        Ok(Self { listener, service: Arc::new(service) })
    }

    pub async fn serve(self) -> Infallible {
        let connections = Arc::new(Semaphore::new(CONNECTIONS));
        loop {
            let permit = connections.clone().acquire_owned().await;
            let Ok((mut stream, _)) = self.listener.accept().await else {
                sleep(PAUSE_AFTER_FAILURE).await;
                continue;
            };
            let service = self.service.clone();
            tokio::spawn(async move {
                let reply = service.answer(&stream).await;
                let reply = reply.unwrap_or_else(|error| SocketReply::Refused(format!("{error:#}")));
                // A reply is far smaller than a socket's buffer, so this does not wait for the caller.
                if let Ok(bytes) = serde_json::to_vec(&reply) {
                    stream.write_all(&bytes).await.ok();
                }
                drop(permit);
            });
        }
    }
}

impl Service {
    async fn answer(self: Arc<Self>, stream: &UnixStream) -> Result<SocketReply> {
        let peer = Peer::of(stream).context("cannot tell who is calling")?;
        peer.check_is_person(&self.task_uids)?;
        let Some(slot) = self.tokens.open(peer.uid) else { return Ok(SocketReply::Busy) };
        let service = self.clone();
        let look_up = move || -> Result<_> {
            Ok((peer.look_up()?, service.ca.as_ref().map(CaCopy::refresh).transpose()?))
        };
        let (person, ca) = blocking(look_up).await?;
        let token = self.tokens.token_for(&slot, person).await?;
        Ok(SocketReply::Vouched { servers: self.servers.clone(), ca, token })
    }
}

/// Binds a socket that every account can connect to, in place of one that an earlier agent left.
fn listen(path: &Path) -> Result<UnixListener> {
    let missing = Vec::from_iter(path.ancestors().skip(1).take_while(|dir| !dir.exists()));
    for dir in missing.into_iter().rev() {
        fs::create_dir(dir)?;
        fs::set_permissions(dir, Permissions::from_mode(0o755))?;
    }
    if let Ok(existing) = fs::symlink_metadata(path) {
        ensure!(existing.file_type().is_socket(), "it exists, and is not a socket");
        let probe = std::os::unix::net::UnixStream::connect(path);
        let is_abandoned = probe.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
        ensure!(is_abandoned, "another program serves it");
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}
