//! `port-forward`.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use serde_json::Value;

use crate::harness::{Cluster, Running, Signal, eventually, eventually_some};

/// Serves each connection with its attempt's number, and then with whatever it is sent.
const ECHO_SERVER: &str = r#"
use IO::Socket::INET;
my $server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:$ENV{ALLOT_PORT_ECHO}", Listen => 16, ReuseAddr => 1) or die;
open(my $ready, ">", "ready$ENV{ALLOT_ATTEMPT}") or die;
while (my $client = $server->accept) {
    next if fork;
    print $client "$ENV{ALLOT_ATTEMPT}:";
    while (sysread($client, my $bytes, 65536)) { print $client $bytes }
    exit;
}
"#;

fn start_echo_server(cluster: &Cluster) -> u64 {
    cluster.home.write("echo.pl", ECHO_SERVER);
    let job = cluster.submit("--port echo --port unused", "exec perl echo.pl");
    eventually("the task listens", || cluster.home.path("ready1").exists());
    job
}

/// Returns the command, and the local address of each port.
fn forward(cluster: &Cluster, arguments: &str) -> (Running, Vec<String>) {
    let mut client = cluster.call(&format!("port-forward {arguments} --json")).spawn();
    let ports: Vec<Value> = eventually_some("it listens", || {
        client.assert_running();
        serde_json::from_str(&client.stdout()).ok()
    });
    (client, ports.iter().map(|port| port["address"].as_str().unwrap().into()).collect())
}

fn exchange(address: &str, request: &[u8]) -> std::io::Result<Vec<u8>> {
    let socket = TcpStream::connect(address)?;
    std::thread::scope(|scope| {
        scope.spawn(|| (&socket).write_all(request).and_then(|()| socket.shutdown(Shutdown::Write)));
        let mut reply = Vec::new();
        (&socket).read_to_end(&mut reply).map(|_| reply)
    })
}

#[test]
fn connections_reach_a_named_port_and_nothing_else() {
    let cluster = Cluster::with_cpus(1);
    let job = start_echo_server(&cluster);
    let (mut client, addresses) = forward(&cluster, &format!("{job} echo unused"));
    assert!(addresses.iter().all(|address| address.starts_with("127.0.0.1:")));

    let mut idle = TcpStream::connect(&addresses[0]).unwrap();
    idle.read_exact(&mut [0; 2]).unwrap();
    let request = Vec::from_iter((0..3_000_000_u32).map(|number| (number % 251) as u8));
    assert!(exchange(&addresses[0], &request).unwrap() == [b"1:", &request[..]].concat());
    assert!(exchange(&addresses[1], b"").is_err());
    eventually("it says why", || client.stderr().contains("a connection to unused failed"));

    let taken = addresses[0].rsplit_once(':').unwrap().1;
    if TcpListener::bind("[::1]:0").is_ok() {
        assert_eq!(exchange(&format!("[::1]:{taken}"), b"six").unwrap(), b"1:six");
    }
    cluster.output(&format!("port-forward {job} {taken}:echo")).refused(&["cannot listen", taken]);
    cluster.output(&format!("port-forward {job} web")).refused(&["no port web", "echo, unused"]);
    cluster.output(&format!("port-forward {job} 2222:22")).refused(&["not a number"]);
    client.signal(Signal::INT);
    client.finish().exits(130);
}

#[test]
fn forwarding_follows_a_task_to_its_next_attempt_and_ends_with_it() {
    let cluster = Cluster::with_cpus(1);
    let job = start_echo_server(&cluster);
    let (client, addresses) = forward(&cluster, &format!("{job} echo"));
    assert_eq!(exchange(&addresses[0], b"a").unwrap(), b"1:a");
    cluster.ok(&format!("requeue {job}"));
    eventually("the next attempt answers", || {
        exchange(&addresses[0], b"b").is_ok_and(|reply| reply == b"2:b")
    });
    cluster.ok(&format!("cancel {job}"));
    client.finish().exits(0).says(&["started again", "has finished"]);
}
