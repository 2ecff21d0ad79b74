//! Who may speak as a server, who may initialise one, and where a token goes.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use crate::harness::{BINARY, Client, Cluster, DEADLINE, Dev, Port, Proxy, Running, Signal, eventually};

/// HTTP/2's preface and an empty SETTINGS frame, with which a server of release 0.1 starts a connection.
const PLAIN_GREETING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
const SETTINGS_FRAME: u8 = 4;

/// A server that is in no cluster, with its directory in `NAME/data`.
struct NewServer {
    _process: Running,
    port: String,
    peer_port: String,
}

impl NewServer {
    /// `call` starts a command line of Allot's.
    fn start(name: &str, flags: &str, call: impl Fn(&str) -> Running) -> Self {
        let ports = [Port::reserve(), Port::reserve()];
        let [port, peer_port] = ports.each_ref().map(Port::to_string);
        let mut process = call(&format!(
            "server --name {name} --dir {name}/data --listen {port} --peer-listen {peer_port} {flags}"
        ));
        eventually("it listens", || {
            process.assert_running();
            process.stderr().contains("listening")
        });
        Self { _process: process, port, peer_port }
    }

    /// An address that reaches the same port, and that a client does not take for loopback.
    fn as_if_remote(&self, scheme: &str) -> String {
        format!("{scheme}://{}", self.port.replace("127.0.0.1", "0.0.0.0"))
    }
}

fn answers_plain_text(address: &str) -> bool {
    let mut connection = TcpStream::connect(address).unwrap();
    connection.set_read_timeout(Some(DEADLINE)).unwrap();
    connection.write_all(PLAIN_GREETING).unwrap();
    let mut header = [0; 4];
    connection.read_exact(&mut header).is_ok() && header[0] == 0 && header[3] == SETTINGS_FRAME
}

/// Starts `allot LINE` under a uid that has no account.
fn spawn_as(client: &Client, uid: u32, line: &str) -> Running {
    // Another account may be unable to reach the build's folder.
    client.home.sh(&format!("chmod 755 .; [ -e allot ] || ln '{BINARY}' allot || cp '{BINARY}' allot"));
    let line = format!("--reuid {uid} --regid {uid} --clear-groups ./allot {line}");
    client.call_through(Command::new("setpriv"), &line).spawn()
}

#[test]
fn a_peer_port_without_certificates_answers_no_stranger() {
    let mut cluster = Cluster::start(1, "");
    let empty = cluster.spare_server("s2", "");
    assert!(answers_plain_text(&cluster.address("s1")));
    for server in ["s1", "s2"] {
        assert!(!answers_plain_text(&cluster.peer_address(server)), "{server}");
    }
    assert_eq!(cluster.home.sh("stat -c %a s1/data s1/data/cluster.key"), "700\n600\n");

    let key = cluster.home.read("s1/data/cluster.key");
    assert_ne!(cluster.home.read("s2/data/cluster.key"), key);
    cluster.ok(&format!("cluster add {empty}"));
    assert_eq!(cluster.home.read("s2/data/cluster.key"), key);
    assert!(!cluster.home.read("s2/log").contains(key.lines().nth(1).unwrap()));
}

#[test]
fn init_from_elsewhere_takes_a_key_and_is_audited() {
    let client = Client::new();
    client.ok("cluster certs 127.0.0.1,0.0.0.0");
    client.ok("cluster certs --dir other 127.0.0.1");
    client.home.sh("mkdir public; cp certs/ca.pem public");
    let flags = "--cert certs/127.0.0.1.pem --key certs/127.0.0.1.key";
    let server = NewServer::start("s1", flags, |line| client.call(line).spawn());
    let url = server.as_if_remote("https");
    let init = |flags: &str| client.output(&format!("cluster init --user boss {url} {flags}"));

    init("--ca public/ca.pem").refused(&["takes proof", "ca.key", "--key"]);
    init("--ca public/ca.pem --key other/ca.key").refused(&["takes proof"]);
    init("--ca public/ca.pem --key certs/ca.pem").refused(&["certs/ca.pem", "not a private key"]);
    assert!(!answers_plain_text(&server.peer_port));

    let token = init("--ca certs/ca.pem").ok();
    let boss = client.with_env("ALLOT_SERVERS", &url).with_env("ALLOT_CA", "public/ca.pem");
    let audit = boss.with_env("ALLOT_TOKEN", token.trim_end()).list("audit");
    assert!(audit[0]["action"] == "cluster_founded" && audit[0]["user"] == "boss", "{audit:?}");
}

#[test]
fn init_in_plain_text_from_elsewhere_takes_the_servers_key() {
    let client = Client::new();
    let server = NewServer::start("s1", "", |line| client.call(line).spawn());
    let line = format!("cluster init {}", server.as_if_remote("http"));
    client.output(&line).refused(&["takes proof", "cluster.key"]);
    client.ok(&format!("{line} --key s1/data/cluster.key"));
}

#[test]
fn a_token_goes_only_to_its_own_cluster() {
    let client = Client::new();
    let _dev = Dev::start(&client, "--servers 1 --agents 0");
    let file: toml::Table = client.home.read("cluster/client.toml").parse().unwrap();
    let own = file["servers"][0].as_str().unwrap();
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = other.local_addr().unwrap().to_string();

    let refusal = ["no token is configured for these servers"];
    for servers in [address.clone(), format!("{own},{address}")] {
        let elsewhere = client.with_env("ALLOT_SERVERS", &servers);
        elsewhere.output("jobs").refused(&refusal);
        elsewhere.with_env("ALLOT_CONFIG", "cluster/client.toml").output("jobs").refused(&refusal);
    }
    client.output(&format!("agent --name n1 --dir n1 --servers {address}")).refused(&refusal);
    client.home.write("other.toml", &format!("servers = ['{address}']"));
    client.with_env("ALLOT_CONFIG", "other.toml").output("jobs").refused(&["no token"]);
    other.set_nonblocking(true).unwrap();
    assert!(other.accept().is_err());

    client.with_env("ALLOT_SERVERS", own).ok("jobs");
    assert_eq!(client.home.sh("stat -c %a cluster cluster/s1 cluster/dev.toml"), "700\n700\n600\n");
}

#[test]
#[ignore = "needs root"]
fn init_on_loopback_is_for_the_servers_user_even_through_a_proxy() {
    let client = Client::new();
    client.home.sh("install -d -o 4242 s1");
    let server = NewServer::start("s1", "", |line| spawn_as(&client, 4242, line));
    // The proxy is root's, as a load balancer may be.
    let proxy = Proxy::to(&server.port);
    for address in [server.port.clone(), proxy.address.to_string()] {
        spawn_as(&client, 4243, &format!("cluster init {address}")).finish().refused(&["takes proof"]);
    }
    spawn_as(&client, 4242, &format!("cluster init {}", server.port)).finish().ok();
}

#[test]
#[ignore = "needs root"]
fn another_users_server_is_not_given_the_key_and_needs_a_copy() {
    let cluster = Cluster::start(1, "");
    cluster.home.sh("install -d -o 4242 s2");
    let start = || NewServer::start("s2", "", |line| spawn_as(&cluster, 4242, line));
    let stranger = start();
    cluster.output(&format!("cluster add {}", stranger.port)).refused(&["s2", "cluster's key"]);
    assert_ne!(cluster.home.read("s2/data/cluster.key"), cluster.home.read("s1/data/cluster.key"));

    drop(stranger);
    cluster.home.sh("install -o 4242 -m 600 s1/data/cluster.key s2/data");
    let invited = start();
    cluster.ok(&format!("cluster add {}", invited.port));
}

#[test]
#[ignore = "needs root"]
fn a_dead_devs_token_is_not_sent_to_whoever_has_its_port() {
    let client = Client::new();
    Dev::start(&client, "--servers 1 --agents 0").end_with(Signal::KILL);
    eventually("its server has gone", || client.home.processes().is_empty());
    let file: toml::Table = client.home.read("cluster/client.toml").parse().unwrap();
    let port = file["servers"][0].as_str().unwrap().strip_prefix("http://").unwrap();

    client.home.sh("install -d -o 4242 s1");
    let flags = format!("--name s1 --dir s1/data --listen {port} --peer-listen 127.0.0.1:0");
    let other = spawn_as(&client, 4242, &format!("server {flags}"));
    eventually("it listens", || other.stderr().contains("listening"));
    let stale = client.with_env("ALLOT_CONFIG", "cluster/client.toml");
    stale.output("jobs").refused(&["another user (uid 4242)", "not sent"]);
}
