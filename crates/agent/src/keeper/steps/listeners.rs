//! Finds the sockets that listen on a TCP port of this machine, and connects to them.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

/// The state of a listening socket, as `/proc/net/tcp` writes it.
const LISTEN: &str = "0A";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    address: SocketAddr,
    pub inode: u64,
}

pub fn listeners(port: u16) -> Vec<Listener> {
    let files = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().filter_map(|path| File::open(path).ok());
    // The kernel lists listeners first. The connections that follow may be very many.
    let listed = files.flat_map(|file| BufReader::new(file).lines().skip(1).map_while(|it| parse(&it.ok()?)));
    listed.filter(|listener| listener.address.port() == port).collect()
}

fn parse(line: &str) -> Option<Listener> {
    let fields = Vec::from_iter(line.split_ascii_whitespace().take(10));
    let [_, local, _, LISTEN, .., inode] = <[&str; 10]>::try_from(fields).ok()? else { return None };
    let (address, port) = local.split_once(':')?;
    // Each 32 bits of the address are printed as a number in the machine's byte order.
    let word = |at| u32::from_str_radix(address.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let bytes = (0..address.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(bytes) => IpAddr::from(bytes),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    let address = SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?);
    Some(Listener { address, inode: inode.parse().ok()? })
}

/// Begins to connect, without blocking. A later failure shows when the socket is read.
pub fn connect(listener: Listener) -> io::Result<OwnedFd> {
    let to = |ip: IpAddr| {
        let family = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(family, SocketType::STREAM, flags, None)?;
        match rustix::net::connect(&socket, &SocketAddr::new(ip, listener.address.port())) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(error) => Err(io::Error::from(error)),
        }
    };
    match listener.address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => to(Ipv4Addr::LOCALHOST.into()),
        // In many containers the loopback has no IPv6 address.
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => {
            to(Ipv6Addr::LOCALHOST.into()).or_else(|_| to(Ipv4Addr::LOCALHOST.into()))
        }
        ip => to(ip),
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_listener_is_found_with_its_address_and_inode() {
        // A machine may have no IPv6.
        let ipv6 = TcpListener::bind("[::1]:0").ok();
        for socket in [TcpListener::bind("127.0.0.2:0").unwrap()].into_iter().chain(ipv6) {
            let address = socket.local_addr().unwrap();
            let expected = Listener { address, inode: rustix::fs::fstat(&socket).unwrap().st_ino };
            assert!(listeners(address.port()).contains(&expected));
            let _connection = connect(expected).unwrap();
            socket.accept().unwrap();
        }
    }
}
