//! The address and the interface by which a gang's other members reach this node.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use tokio::task::spawn_blocking;
use tonic::transport::Uri;

use crate::config::Config;

/// An agent must be able to join through a server's IP address while the resolver does not answer.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
const NCCL_CONFIG: &str = "/etc/nccl.conf";

pub struct Network {
    pub address: String,
    /// The interface that has the address, or else the one that leads to the servers.
    pub interface: Option<String>,
    /// Whether NCCL's own choice is the better one: it prefers InfiniBand, and obeys the machine's settings.
    pub leaves_nccl_alone: bool,
    /// Whether there was no route to any server, as when the agent starts before the network does.
    pub is_provisional: bool,
}

/// What the machine says of itself.
struct Findings {
    /// The addresses of the interfaces that are up.
    interfaces: Vec<(String, IpAddr)>,
    /// What the configured address, or the host's name, resolves to here.
    resolved: Vec<IpAddr>,
    /// The address from which this machine reaches the servers, unless they are all on its loopback.
    towards_servers: Option<IpAddr>,
    /// Whether a server listens at that very address, which the other nodes must then be able to reach.
    has_server: bool,
    /// The interface of the default route.
    default_interface: Option<String>,
}

impl Network {
    pub async fn discover(config: &Config) -> Self {
        let name = config.address.clone().unwrap_or_else(allot_settings::host_name);
        let servers =
            config.servers.iter().filter_map(|url| Some(url.parse::<Uri>().ok()?.host()?.to_owned()));
        let (resolved, servers) = tokio::join!(resolve(name.clone()), async {
            futures_util::future::join_all(servers.map(resolve)).await.concat()
        });
        let sources = Vec::from_iter(servers.iter().copied().filter_map(source_for));
        let towards_servers = sources.iter().copied().find(|own| !own.is_loopback());
        let findings = Findings {
            interfaces: interfaces(),
            resolved,
            towards_servers,
            has_server: towards_servers.is_some_and(|own| servers.contains(&own)),
            default_interface: default_interface(
                &std::fs::read_to_string("/proc/net/route").unwrap_or_default(),
            ),
        };
        let mut network = findings.choose(name, config.address.is_some());
        network.leaves_nccl_alone |=
            std::fs::read_to_string(NCCL_CONFIG).is_ok_and(|text| text.contains("NCCL_SOCKET_IFNAME"));
        network.is_provisional = sources.is_empty();
        network
    }
}

impl Findings {
    /// A host's name is of no use to its peers if it means a loopback address, as Debian sets it up, or the address of
    /// another network namespace with the same name.
    fn choose(&self, name: String, is_configured: bool) -> Network {
        let interface_of =
            |ip: &IpAddr| self.interfaces.iter().find(|(_, own)| own == ip).map(|(name, _)| name.clone());
        let is_literal = name.parse::<IpAddr>().is_ok();
        let is_usable = |ip: &&IpAddr| {
            (is_literal || !ip.is_loopback())
                && (is_configured || !self.has_server || self.towards_servers == Some(**ip))
        };
        let named = self.resolved.iter().filter(is_usable).find_map(interface_of);
        let on_default_route =
            self.interfaces.iter().find(|(name, _)| Some(name) == self.default_interface.as_ref());
        let address = match (self.towards_servers, on_default_route) {
            _ if is_configured || named.is_some() => name,
            (Some(own), _) => own.to_string(),
            // The servers are on this machine, and other machines may well know its name.
            (None, _) if !self.resolved.is_empty() => name,
            (None, Some((_, own))) => own.to_string(),
            (None, None) => "127.0.0.1".into(),
        };
        let is_on_loopback = address.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
        let interface = is_on_loopback.then(|| "lo".to_owned()).or(named).or_else(|| {
            self.towards_servers
                .as_ref()
                .and_then(interface_of)
                .or(on_default_route.map(|(name, _)| name.clone()))
        });
        let has_infiniband = self.interfaces.iter().any(|(name, _)| name.starts_with("ib"));
        Network { address, interface, leaves_nccl_alone: has_infiniband, is_provisional: false }
    }
}

async fn resolve(host: String) -> Vec<IpAddr> {
    if let Ok(ip) = host.trim_matches(['[', ']']).parse() {
        return vec![ip];
    }
    let lookup = spawn_blocking(move || (host, 0).to_socket_addrs());
    match tokio::time::timeout(LOOKUP_TIMEOUT, lookup).await {
        Ok(Ok(Ok(found))) => found.map(|address| address.ip()).collect(),
        _ => Vec::new(),
    }
}

/// Connecting a UDP socket only looks up the route, and sends nothing.
fn source_for(destination: IpAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind(if destination.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    socket.connect(SocketAddr::new(destination, 1)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// IPv4 addresses come first. Link-local IPv6 addresses are left out, since they mean nothing on another machine.
fn interfaces() -> Vec<(String, IpAddr)> {
    let up = getifaddrs().into_iter().flatten().filter(|it| it.flags.contains(InterfaceFlags::IFF_UP));
    let mut found = Vec::from_iter(up.filter_map(|it| {
        let address = it.address?;
        let v6 = address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local());
        let ip = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip())).or(v6.map(IpAddr::from))?;
        Some((it.interface_name, ip))
    }));
    found.sort_by_key(|(_, ip)| ip.is_ipv6());
    found
}

/// `routes` is the text of `/proc/net/route`, which lists the default routes first, by their metric.
fn default_interface(routes: &str) -> Option<String> {
    routes.lines().find_map(|line| {
        let fields = Vec::from_iter(line.split_whitespace());
        (*fields.get(1)? == "00000000" && *fields.get(7)? == "00000000").then(|| fields[0].to_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the address and the interface, on a machine with three networks. A server may be at its address 10.2.0.7.
    fn choose(configured: Option<&str>, resolved: &[&str], towards_servers: Option<&str>) -> String {
        let own = [("lo", "127.0.0.1"), ("eth0", "10.0.0.7"), ("eth1", "10.1.0.7"), ("eth2", "10.2.0.7")];
        let findings = Findings {
            interfaces: own.map(|(name, ip)| (name.into(), ip.parse().unwrap())).into(),
            resolved: resolved.iter().map(|ip| ip.parse().unwrap()).collect(),
            towards_servers: towards_servers.map(|ip| ip.parse().unwrap()),
            has_server: towards_servers == Some("10.2.0.7"),
            default_interface: default_interface(
                "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\n\
                 eth0\t00000000\t0100000A\t0003\t0\t0\t0\t00000000\n",
            ),
        };
        let network = findings.choose(configured.unwrap_or("host").into(), configured.is_some());
        format!("{} {}", network.address, network.interface.unwrap())
    }

    #[test]
    fn the_hosts_name_is_the_address_only_if_it_means_this_machine() {
        assert_eq!(choose(None, &["10.0.0.7"], Some("10.1.0.7")), "host eth0");
        for elsewhere in [&["127.0.1.1"][..], &["127.0.0.1"], &["10.9.9.9"], &[]] {
            assert_eq!(choose(None, elsewhere, Some("10.1.0.7")), "10.1.0.7 eth1");
        }
        assert_eq!(choose(None, &["127.0.1.1"], None), "host eth0");
        assert_eq!(choose(None, &["10.0.0.7"], Some("10.2.0.7")), "10.2.0.7 eth2");
        assert_eq!(choose(None, &["10.2.0.7"], Some("10.2.0.7")), "host eth2");
        assert_eq!(choose(None, &[], None), "10.0.0.7 eth0");
    }

    #[test]
    fn a_configured_address_is_kept() {
        assert_eq!(choose(Some("10.1.0.7"), &["10.1.0.7"], Some("10.0.0.7")), "10.1.0.7 eth1");
        assert_eq!(choose(Some("n1"), &["127.0.1.1"], Some("10.1.0.7")), "n1 eth1");
        assert_eq!(choose(Some("127.0.0.2"), &["127.0.0.2"], Some("10.1.0.7")), "127.0.0.2 lo");
    }
}
