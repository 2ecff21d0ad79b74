//! Gives this server's key to its own user and to root, who could read its directory anyway. That is how servers
//! on one machine, and the operator who initialises them, prove themselves with no setting.

use std::sync::Arc;

use tokio::net::UnixListener;

use super::listener::ACCEPT_PAUSE;
use crate::peer::is_own_user_or_root;
use crate::server::Server;

/// The socket is open on return.
pub fn offer_key(server: &Arc<Server>) {
    match UnixListener::bind(allot_tls::key_socket(server.me.id.0)) {
        Ok(listener) => server.lifecycle.spawn("the key's socket", serve(server.clone(), listener)),
        Err(error) => {
            tracing::warn!("callers on this machine will need a key, as others do: no local socket: {error}");
        }
    }
}

async fn serve(server: Arc<Server>, listener: UnixListener) {
    loop {
        let Ok((caller, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        if caller.peer_cred().is_ok_and(|caller| is_own_user_or_root(caller.uid())) {
            // The key fits in the socket's buffer, so no caller can make this wait.
            let key = server.keys.current();
            rustix::net::send(&caller, key.pem().as_bytes(), rustix::net::SendFlags::NOSIGNAL).ok();
        }
    }
}
