//! Asks the kernel which user has the other end of a TCP connection on loopback. See sock_diag(7).

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;
use std::time::Duration;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use tokio::net::TcpStream;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
const IPPROTO_TCP: u8 = 6;
const TCP_ESTABLISHED: u8 = 1;
const TCP_LISTEN: u8 = 10;
/// An `nlmsghdr` and an `inet_diag_req_v2`.
const REQUEST_BYTES: u32 = 72;
/// Offsets in the reply, which is an `nlmsghdr` and an `inet_diag_msg`.
const STATE_AT: usize = 17;
const UID_AT: usize = 80;
const INODE_AT: usize = 84;
const POLL_PERIOD: Duration = Duration::from_millis(2);

/// Waits until a process has accepted the connection, so the caller must set a timeout. Returns None if the
/// connection is not on IPv4's loopback, or if this kernel does not answer such questions.
pub async fn of_other_end(connection: &TcpStream) -> io::Result<Option<u32>> {
    let (here, there) = (connection.local_addr()?, connection.peer_addr()?);
    if !there.is_ipv4() || !there.ip().is_loopback() {
        return Ok(None);
    }
    loop {
        if let Some(uid) = owner(there, here) {
            return Ok(Some(uid));
        }
        if !kernel_answers() {
            return Ok(None);
        }
        if owner(here, there).is_none() {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        tokio::time::sleep(POLL_PERIOD).await;
    }
}

/// Whether a connection that was accepted on loopback was made by this user or by root. It is false if this
/// kernel does not answer such questions.
pub fn is_from_this_user(accepted: &TcpStream) -> bool {
    let (Ok(here), Ok(there)) = (accepted.local_addr(), accepted.peer_addr()) else { return false };
    let Some(reply) = describe(there, here) else { return false };
    match field(&reply, UID_AT) {
        _ if reply[STATE_AT] == TCP_LISTEN => false,
        // A socket that has been closed may show root's uid, whoever had it.
        0 => field(&reply, INODE_AT) != 0,
        uid => uid == rustix::process::geteuid().as_raw(),
    }
}

fn field(reply: &[u8; 512], at: usize) -> u32 {
    u32::from_ne_bytes([reply[at], reply[at + 1], reply[at + 2], reply[at + 3]])
}

/// This asks about a socket of its own, whose state the other end cannot change.
fn kernel_answers() -> bool {
    static ANSWERS: LazyLock<bool> = LazyLock::new(|| {
        let Ok(listener) = std::net::TcpListener::bind("127.0.0.1:0") else { return true };
        let Ok(address) = listener.local_addr() else { return true };
        describe(address, SocketAddr::new(address.ip(), 1)).is_some()
    });
    *ANSWERS
}

fn owner(local: SocketAddr, remote: SocketAddr) -> Option<u32> {
    let reply = describe(local, remote)?;
    // A socket that no process has, before `accept` or after `close`, has no inode and may show root's uid.
    (reply[STATE_AT] == TCP_ESTABLISHED && field(&reply, INODE_AT) != 0).then(|| field(&reply, UID_AT))
}

/// Describes the socket with these addresses or, if there is none, the one that listens on `local`.
fn describe(local: SocketAddr, remote: SocketAddr) -> Option<[u8; 512]> {
    let octets = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().into(),
    };
    let request = [
        &REQUEST_BYTES.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        // The sequence number and the sender.
        &[0; 8],
        &[if local.is_ipv4() { AF_INET } else { AF_INET6 }, IPPROTO_TCP, 0, 0],
        // Any state.
        &[0xff; 4],
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &octets(local),
        &octets(remote),
        // Any interface, and no cookie.
        &[0; 4],
        &[0xff; 8],
    ]
    .concat();
    // The kernel has answered by the time that `send` returns.
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(netlink::SOCK_DIAG)).ok()?;
    net::send(&socket, &request, SendFlags::empty()).ok()?;
    let mut reply = [0_u8; 512];
    let (length, _) = net::recv(&socket, &mut reply[..], RecvFlags::empty()).ok()?;
    (length >= INODE_AT + 4 && reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes()).then_some(reply)
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;
    use tower_service::Service;

    use super::*;
    use crate::{Connector, Trust};

    #[tokio::test]
    async fn a_port_of_another_user_is_refused() {
        if !kernel_answers() {
            return;
        }
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let own = rustix::process::geteuid().as_raw();
        for uid in [own, own + 1] {
            let trust = Trust::default().served_by(uid);
            let mut connector = Connector { trust, timeout: Duration::from_secs(60) };
            let (connected, _accepted) =
                tokio::join!(connector.call(url.parse().unwrap()), listener.accept());
            assert_eq!(connected.is_ok(), uid == own);
        }
    }

    #[tokio::test]
    async fn a_connection_is_this_users_until_it_is_reset() {
        if !kernel_answers() {
            return;
        }
        for address in ["127.0.0.1:0", "[::1]:0"] {
            // The machine may have no IPv6.
            let Ok(listener) = TcpListener::bind(address).await else { continue };
            let connection = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            let (accepted, _) = listener.accept().await.unwrap();
            assert!(is_from_this_user(&accepted), "{address}");
            net::sockopt::set_socket_linger(&connection, Some(Duration::ZERO)).unwrap();
            drop(connection);
            accepted.readable().await.unwrap();
            assert!(!is_from_this_user(&accepted), "{address}");
        }
    }
}
