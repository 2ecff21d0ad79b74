//! A network namespace for each host, all routed through the driver's own, where the clients are.

use anyhow::{Context, Result};

use super::delay::{DEVICE, DelayLine};
use super::hosts::{BALANCER, NODES, SERVERS};
use super::tool::tool;

/// The far end of a link from the balancer.
pub const CLIENTS: &str = "clients";

/// One direction of the path between two hosts. The way back is another link.
pub type Link = (&'static str, &'static str);

pub struct Network {
    /// Whether hosts have their own namespaces. If not, every host is an address on loopback.
    isolated: bool,
    delay: Option<DelayLine>,
}

fn hosts() -> impl Iterator<Item = &'static str> {
    SERVERS.into_iter().chain(NODES).chain([BALANCER])
}

fn number(host: &str) -> usize {
    hosts().position(|other| other == host).map_or(0, |position| position + 1)
}

impl Network {
    pub async fn new(isolated: bool) -> Result<Self> {
        if !isolated {
            return Ok(Self { isolated, delay: None });
        }
        // These settings affect only the driver's namespace. Path filters are off, since delayed packets come
        // back through another device.
        for (setting, value) in
            [("ip_forward", "1"), ("conf/all/rp_filter", "0"), ("conf/default/rp_filter", "0")]
        {
            std::fs::write(format!("/proc/sys/net/ipv4/{setting}"), value).context(setting)?;
        }
        tool("ip link set lo up").await?;
        // The local table moves down, so that a rule can also drop packets for the clients.
        tool("ip rule add pref 1000 lookup local").await?;
        tool("ip rule del pref 0").await?;
        for host in hosts() {
            let subnet = format!("10.77.{}", number(host));
            for line in [
                format!("ip netns add {host}"),
                format!("ip link add name {host} up type veth peer name eth0 netns {host}"),
                format!("ip address add {subnet}.1/24 dev {host}"),
                format!("ip -n {host} address add {subnet}.2/24 dev eth0"),
                format!("ip -n {host} link set eth0 up"),
                format!("ip -n {host} link set lo up"),
                format!("ip -n {host} route add default via {subnet}.1"),
            ] {
                tool(&line).await?;
            }
        }
        let delay = DelayLine::open().ok();
        if delay.is_some() {
            tool(&format!("ip link set {DEVICE} up")).await?;
            tool(&format!("ip route add default dev {DEVICE} table 100")).await?;
        }
        Ok(Self { isolated, delay })
    }

    pub fn is_isolated(&self) -> bool {
        self.isolated
    }

    pub fn can_delay(&self) -> bool {
        self.delay.is_some()
    }

    pub fn ip(&self, host: &str) -> String {
        match (self.isolated, host) {
            (true, CLIENTS) => format!("10.77.{}.1", number(BALANCER)),
            (true, _) => format!("10.77.{}.2", number(host)),
            // The driver's process id keeps the addresses of different runs apart.
            (false, _) => {
                let [_, high, middle, low] = (std::process::id() << 4 | number(host) as u32).to_be_bytes();
                format!("127.{high}.{middle}.{low}")
            }
        }
    }

    /// Returns the arguments that run a command on that host.
    pub fn enter(&self, host: &str) -> Vec<String> {
        if self.isolated { vec!["nsenter".into(), format!("--net=/run/netns/{host}")] } else { Vec::new() }
    }

    /// Silently drops every packet on these links.
    pub async fn cut(&self, links: &[Link]) -> Result<()> {
        self.rules("add", links, "pref 10 blackhole").await
    }

    pub async fn heal(&self, links: &[Link]) -> Result<()> {
        self.rules("del", links, "pref 10 blackhole").await
    }

    pub async fn add_delay(&self, links: &[Link], millis: u64) -> Result<()> {
        self.delay.as_ref().context("there is no delay line")?.set(millis);
        self.rules("add", links, "pref 20 lookup 100").await
    }

    pub async fn remove_delay(&self, links: &[Link]) -> Result<()> {
        self.rules("del", links, "pref 20 lookup 100").await
    }

    async fn rules(&self, verb: &str, links: &[Link], action: &str) -> Result<()> {
        for (from, to) in links {
            tool(&format!("ip rule {verb} iif {from} to {} {action}", self.ip(to))).await?;
        }
        Ok(())
    }
}
