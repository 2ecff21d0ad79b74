//! One server's address, and the connection to it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use allot_model::Invalid;
use allot_tls::{Connector, Trust};
use parking_lot::Mutex;
use tonic::transport::{Channel, Endpoint, Uri};

const DEFAULT_PORT: u16 = 7340;
/// This is only a backstop, since a call's own deadline comes sooner.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const PING_AFTER: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(4);

/// Checks a server's address, given as a URL, `HOST:PORT` or `HOST`, and returns it as a URL. Without a scheme it
/// means TLS, except on loopback, so that no token crosses a network in plain text by default.
pub fn server_url(address: &str) -> Result<String, Invalid> {
    let address = address.trim();
    let wrong = || Invalid(format!("{address:?} is not a server's address; write HOST:PORT, or a URL"));
    let (given, rest) =
        address.split_once("://").map_or((None, address), |(scheme, rest)| (Some(scheme), rest));
    let authority = rest.trim_end_matches('/');
    let uri: Uri = format!("http://{authority}").parse().map_err(|_| wrong())?;
    // A number alone is a port that lacks its host.
    let host = uri.host().filter(|host| !host.bytes().all(|byte| byte.is_ascii_digit())).ok_or_else(wrong)?;
    let scheme = match given.map(str::to_ascii_lowercase) {
        Some(scheme) if scheme == "http" || scheme == "https" => scheme,
        Some(_) => return Err(Invalid(format!("{address:?}: servers are reached over https:// or http://"))),
        None if is_loopback(host) => "http".into(),
        None => "https".into(),
    };
    match uri.port_u16() {
        Some(port) if authority == format!("{host}:{port}") => Ok(format!("{scheme}://{authority}")),
        None if authority == host && given.is_some() => Ok(format!("{scheme}://{host}")),
        None if authority == host => Ok(format!("{scheme}://{host}:{DEFAULT_PORT}")),
        _ => Err(wrong()),
    }
}

fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

#[derive(Clone)]
pub(super) struct Server {
    url: String,
    endpoint: Endpoint,
    trust: Trust,
    channel: Arc<Mutex<Option<Channel>>>,
}

impl Server {
    pub fn new(address: &str) -> Result<Self, Invalid> {
        let url = server_url(address)?;
        let endpoint = Endpoint::from_shared(url.clone())
            .map_err(|error| Invalid(format!("{address:?} is not a server's address: {error}")))?;
        Ok(Self { url, endpoint, trust: Trust::default(), channel: Arc::default() })
    }

    pub fn trusting(&self, trust: Trust) -> Self {
        Self { trust, channel: Arc::default(), ..self.clone() }
    }

    /// The same server on a connection of its own, which fails if the server stops answering pings. A stream
    /// has no deadline that would show a frozen server, and its bytes must not delay other calls.
    pub fn for_stream(&self) -> Self {
        let endpoint = self.endpoint.clone().http2_keep_alive_interval(PING_AFTER);
        Self { endpoint: endpoint.keep_alive_timeout(PING_TIMEOUT), channel: Arc::default(), ..self.clone() }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn is_on_loopback(&self) -> bool {
        self.endpoint.uri().host().is_some_and(is_loopback)
    }

    /// Connects before the call is made, so that a failure here is known to have sent nothing.
    pub async fn connect(&self) -> Result<Channel, tonic::transport::Error> {
        if let Some(channel) = self.channel.lock().clone() {
            return Ok(channel);
        }
        let connector = Connector { trust: self.trust.clone(), timeout: CONNECT_TIMEOUT };
        let channel = self.endpoint.connect_with_connector(connector).await?;
        Ok(self.channel.lock().get_or_insert(channel).clone())
    }

    /// Makes the next call open a new connection. Behind a load balancer, that may reach another server.
    pub fn disconnect(&self) {
        self.channel.lock().take();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_become_urls() {
        let cases = [
            ("127.0.0.1:7000", "http://127.0.0.1:7000"),
            (" HTTP://s1:7000/ ", "http://s1:7000"),
            ("[::1]:7000", "http://[::1]:7000"),
            ("s1", "https://s1:7340"),
            ("10.0.0.1:7000", "https://10.0.0.1:7000"),
            ("localhost", "http://localhost:7340"),
            ("https://127.0.0.1:7000", "https://127.0.0.1:7000"),
            ("http://balancer", "http://balancer"),
        ];
        for (address, url) in cases {
            assert_eq!(server_url(address).as_deref(), Ok(url));
        }
        for address in
            ["", "7340", ":7340", "s1:port", "s1:99999", "s1:1/api", "grpc://s1:1", "a b:1", "me@s1:1"]
        {
            assert!(server_url(address).is_err(), "{address}");
        }
    }
}
