//! The ports that tasks and gangs get, and how a gang's members find each other.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::process::Command;

use crate::harness::{Client, Cluster, eventually_some, until_exists};

/// Starts a task that keeps its port until the file `release-NAME` exists, and returns its job and its port.
fn hold_port(client: &Client, name: &str) -> (u64, u16) {
    let wait = until_exists(&format!("release-{name}"));
    let job = client.submit("--port web", &format!("echo $ALLOT_PORT_WEB > {name}; {wait}"));
    (job, eventually_some("a task has a port", || client.home.read(name).strip_suffix('\n')?.parse().ok()))
}

#[test]
fn every_task_gets_free_ports_of_its_own_even_on_nodes_that_share_a_machine() {
    let mut cluster = Cluster::start(1, "");
    for name in ["n1", "n2"] {
        cluster.add_agent(name, "--resources cpu=2 --port-range 16000-16010");
    }
    let _taken = TcpListener::bind("127.0.0.1:16005");
    let script = format!("echo $ALLOT_PORT_WEB $ALLOT_PORT_DEBUG_2 >> ports; {}", until_exists("release"));
    let job = cluster.submit("--count 4 --cpu 1 --port web --port debug_2", &script);
    let lines = eventually_some("all start", || Some(cluster.home.lines("ports")).filter(|it| it.len() == 4));
    let ports = BTreeSet::from_iter(lines.join(" ").split(' ').map(|port| port.parse::<u16>().unwrap()));
    assert_eq!(ports.len(), 8, "{lines:?}");
    assert!(ports.iter().all(|port| (16000..=16010).contains(port) && *port != 16005), "{ports:?}");
    cluster.home.touch("release");
    cluster.wait(job);
}

#[test]
fn a_port_stays_taken_across_a_restart_of_the_agent_until_its_task_ends() {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", "--resources cpu=4 --port-range 16020-16020");
    let (first, port) = hold_port(&cluster, "first");
    cluster.kill("n1");
    cluster.restart("n1");
    let refused = cluster.run("--port web", "true");
    assert_ne!(refused.says(&["too few ports are free", "16020-16020"]).code, Some(0));
    cluster.home.touch("release-first");
    cluster.wait(first);
    assert_eq!(hold_port(&cluster, "second").1, port);
}

#[test]
fn a_bad_port_range_is_refused() {
    for range in ["20000", "80-90", "3000-2000", "2000-70000"] {
        Client::new().output(&format!("agent --port-range {range}")).exits(2).says(&["not a range of ports"]);
    }
}

#[test]
fn a_gang_has_pytorchs_variables_unless_its_job_sets_them() {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", "--resources cpu=4 --address 127.0.0.1");
    let members = |flags: &str| {
        let script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $MASTER_ADDR $GLOO_SOCKET_IFNAME $PET_NNODES \
                      $PET_NODE_RANK $PET_MASTER_PORT $MASTER_PORT > rank$ALLOT_RANK";
        cluster.wait(cluster.submit(&format!("--gang --count 2 {flags}"), script));
        ["rank0", "rank1"].map(|file| cluster.home.read(file))
    };
    let seen = members("");
    let port: u16 = seen[0].split_whitespace().last().unwrap().parse().unwrap();
    assert!((20000..29000).contains(&port));
    assert_eq!(seen, [0, 1].map(|rank| format!("{rank} 2 0 127.0.0.1 lo 2 {rank} {port} {port}\n")));
    let own = members("--env MASTER_PORT=1234 --env WORLD_SIZE=16 --env GLOO_SOCKET_IFNAME=ib0");
    assert_eq!(own[1], "1 16 0 127.0.0.1 ib0 2 1 1234 1234\n");
    assert_eq!(cluster.run("", "echo $RANK$WORLD_SIZE$MASTER_PORT").ok(), "\n");
}

#[test]
#[ignore = "needs root and iproute2"]
fn nodes_in_network_namespaces_with_one_host_name_have_addresses_that_reach_them() {
    // The server and n1 are in one namespace, and n2 is in another. The host's name means a loopback address in both.
    let script = r#"mount -t tmpfs none /run; echo "127.0.1.1 $(uname -n)" > hosts; mount --bind hosts /etc/hosts
        ip netns add other; ip link add near type veth peer name far netns other
        ip addr add 10.99.0.1/24 dev near; ip link set near up; ip link set lo up
        ip -n other addr add 10.99.0.2/24 dev far; ip -n other link set far up; ip -n other link set lo up
        "$0" server --name s1 --dir s1 --listen 10.99.0.1:7340 --peer-listen 127.0.0.1:7341 --plain-text --dies-with $$ 2> log &
        export ALLOT_SERVERS=http://10.99.0.1:7340
        until ALLOT_TOKEN=$("$0" cluster init --user admin --key s1/cluster.key); do sleep 0.05; done; export ALLOT_TOKEN
        "$0" agent --name n1 --dir n1 --dies-with $$ &
        ip netns exec other "$0" agent --name n2 --dir n2 --dies-with $$ &
        until [ $("$0" nodes | grep -c ready) = 2 ]; do sleep 0.05; done
        "$0" run --nodes 2 --workdir . -- sh -c 'echo $GLOO_SOCKET_IFNAME $NCCL_HOSTID $MASTER_ADDR > rank$RANK'"#;
    let client = Client::new();
    let mut command = Command::new("unshare");
    command.args(["--mount", "--net", "sh", "-ec", script]).arg(client.binary());
    client.call_through(command, "").output().exits(0);
    let mut seen = ["rank0", "rank1"].map(|file| client.home.read(file));
    let leader = seen[0].split(' ').nth(1).unwrap().to_owned();
    seen.sort();
    assert_eq!(seen, [format!("far 10.99.0.2 {leader}\n"), format!("near 10.99.0.1 {leader}\n")]);
}
