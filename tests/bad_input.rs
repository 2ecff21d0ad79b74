//! A mistake gets a short message that names its cause, and changes nothing.

use std::collections::BTreeSet;
use std::fs;
use std::net::TcpListener;

use crate::harness::{Client, Cluster, Port, eventually};

/// Asserts that each command line is refused with its causes, and that the cluster is unchanged.
#[track_caller]
fn assert_refused(cluster: &Cluster, cases: &[(&str, &[&str])]) {
    let state = || (cluster.changes(), cluster.ok("queues export"));
    let before = state();
    for (line, causes) in cases {
        cluster.output(line).refused(causes);
    }
    assert_eq!(state(), before);
}

/// Returns a server's command line, and its ports, which stay reserved until they are dropped.
fn server(flags: &str) -> (String, [Port; 2]) {
    let ports = [Port::reserve(), Port::reserve()];
    (format!("server --listen {} --peer-listen {} {flags}", ports[0], ports[1]), ports)
}

#[test]
fn a_mistyped_key_is_named_with_its_file_its_line_and_the_nearest_key() {
    let cluster = Cluster::start(1, "");
    cluster.home.write("job.toml", "command = ['true']\n\nretrys = 2");
    cluster.home.write("queues.toml", "[queue.'root.fine']\n[queue.'root.prod']\nwieght = 3");
    cluster.home.write("server.toml", "\nnode_timout = '1m'");
    cluster.home.write("agent.toml", "\nlables = {}");
    cluster.home.write("broken.toml", "name = 'a'\ncommand = ['true");
    let (server, _ports) = server("--config server.toml");
    assert_refused(
        &cluster,
        &[
            ("submit job.toml", &["job.toml:3", "`retrys`", "`retries`"]),
            ("dev --port 0 job.toml", &["job.toml:3", "`retries`"]),
            ("queues apply queues.toml", &["queues.toml:3", "`wieght`", "`weight`"]),
            (&server, &["server.toml:2", "`node_timeout`"]),
            ("agent --config agent.toml", &["agent.toml:2", "`labels`"]),
            ("submit broken.toml", &["broken.toml:2"]),
            ("submit absent.toml", &["absent.toml"]),
            ("submit --retrys 2 -- true", &["--retrys", "--retries"]),
        ],
    );
}

#[test]
fn a_wrong_quantity_is_named() {
    let cluster = Cluster::start(1, "");
    cluster.home.write("job.toml", "command = ['true']\nmemory = '4 gallons'");
    cluster.home.write("queues.toml", "[queue.'root.a']\nmax = { cpu = 'many' }");
    assert_refused(
        &cluster,
        &[
            ("submit --cpu lots -- true", &["cpu", "lots"]),
            ("submit --cpu=-1 -- true", &["cpu", "-1"]),
            ("submit --memory 512m -- true", &["512m", "Mi"]),
            ("submit --count 0 -- true", &["count"]),
            ("submit --count 99999999999 -- true", &["count"]),
            ("submit --time-limit soon -- true", &["soon"]),
            ("submit --resource licence -- true", &["licence"]),
            ("submit job.toml", &["job.toml:2", "4 gallons"]),
            ("queues apply queues.toml", &["queues.toml:2", "many"]),
            ("agent --resources cpu=some", &["cpu", "some"]),
        ],
    );
}

#[test]
fn an_unknown_queue_job_or_task_is_named() {
    let cluster = Cluster::start(1, "");
    cluster.apply_queues("[queue.'root.team.prod']");
    cluster.submit("--queue team.prod --key real", "true");
    assert_refused(
        &cluster,
        &[
            ("submit --queue team.prdo -- true", &["no queue root.team.prdo", "root.team.prod"]),
            ("submit --queue team -- true", &["root.team", "leaves"]),
            ("run -- true", &["no queue root.default"]),
            ("status 999", &["no job 999"]),
            ("tasks 999", &["no job 999"]),
            ("logs nightly", &["no job", "nightly"]),
            ("cancel nightly", &["no job", "nightly"]),
            ("wait real 999", &["no job 999"]),
            ("events --job 999", &["no job 999"]),
            ("logs real --task 5", &["task", "5"]),
            ("token revoke 999", &["no token 999"]),
        ],
    );
}

#[test]
fn a_program_that_cannot_start_is_named() {
    let cluster = Cluster::with_cpus(1);
    cluster.home.write("notes", "not a program");
    cluster.output("run -- no-such-program").exits(127).says(&["not found", "no-such-program"]);
    cluster.output("run -- ./absent").exits(127).says(&["./absent", "--workdir ."]);
    cluster.output("run -- ./notes").exits(126).says(&["./notes", "no #! line"]);
    cluster.output("run --workdir . -- ./notes").exits(126).says(&["not executable", "./notes"]);
    cluster.output("run --workdir nowhere -- true").refused(&["nowhere"]);
    cluster.output("run").refused(&["nothing to run"]);
    cluster.assert_idle();
}

#[test]
fn a_cluster_that_cannot_be_reached_is_named() {
    let client = Client::new().with_env("ALLOT_RETRY_FOR", "200ms");
    client.output("jobs").refused(&["no cluster is configured", "allot dev"]);

    let port = Port::reserve();
    let client = client.with_env("ALLOT_TOKEN", "allot_1").with_env("ALLOT_SERVERS", &port.to_string());
    for line in ["jobs", "submit -- true", "cluster init"] {
        client.output(line).refused(&[&port.to_string(), "refused"]);
    }
    client.with_env("ALLOT_SERVERS", "127.0.0.1:port").output("jobs").refused(&["ALLOT_SERVERS"]);
}

#[test]
fn servers_that_refuse_connections_are_named_while_the_client_still_tries() {
    let port = Port::reserve();
    let client =
        Client::new().with_env("ALLOT_TOKEN", "allot_1").with_env("ALLOT_SERVERS", &port.to_string());
    // Other delays are not reported until after this time.
    let output = client.with_env("ALLOT_RETRY_FOR", "2500ms").output("jobs");
    output.refused(&[&format!("still trying the cluster: {port}: connection refused"), "gave up"]);
}

#[test]
fn a_port_in_use_is_named() {
    let client = Client::new();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = listener.local_addr().unwrap();
    let free = Port::reserve();
    for line in [
        format!("server --name s1 --listen {taken} --peer-listen {free}"),
        format!("server --name s1 --listen {free} --peer-listen {taken}"),
        format!("dev --port {}", taken.port()),
    ] {
        client.output(&line).refused(&[&taken.port().to_string(), "in use"]);
    }
}

#[test]
fn a_locked_directory_is_named_and_its_owner_carries_on() {
    let cluster = Cluster::with_cpus(1);
    let (server, _ports) = server("--name s1 --dir s1/data");
    assert_refused(
        &cluster,
        &[(&server, &["s1/data", "locked"]), ("agent --name n1 --dir n1/data", &["n1/data", "another"])],
    );
    cluster.run("", "true").ok();
}

#[test]
fn a_directory_from_another_cluster_is_refused() {
    let mut ours = Cluster::with_cpus(1);
    let theirs = Cluster::start(1, "");
    let [our_id, their_id] =
        [&ours, &theirs].map(|cluster| cluster.json("cluster status")["id"].as_str().unwrap().to_owned());
    ours.run("", "true").ok();
    ours.stop("n1");
    ours.stop("s1");

    let (as_theirs, _ports) = server(&format!("--name s1 --dir s1/data --cluster {their_id}"));
    ours.output(&as_theirs).refused(&["s1/data", &our_id, &their_id]);
    let (renamed, _ports) = server("--name s2 --dir s1/data");
    ours.output(&renamed).refused(&["belongs to server s1"]);
    let agent = theirs.call("agent --name n1 --dir").args([ours.home.path("n1/data")]);
    agent.output().refused(&["another cluster", &our_id, &their_id]);
    assert!(theirs.list("nodes").is_empty());

    ours.restart("s1");
    ours.restart("n1");
    ours.run("", "true").ok();
}

#[test]
fn a_cluster_is_initialised_only_once() {
    assert_refused(&Cluster::start(1, ""), &[("cluster init", &["already"])]);
}

#[test]
fn servers_of_one_name_are_told_what_to_do_and_can_do_it() {
    let client = Client::new();
    let start = |name: &str, dir: &str| {
        let (line, ports) = server(&format!("--name {name} --dir {dir}"));
        let process = client.call(&line).spawn();
        eventually("it listens", || process.stderr().contains("listening"));
        (process, ports)
    };
    let first = start("vm", "a");
    let second = start("vm", "b");
    let init = |second: &Port| client.output(&format!("cluster init {} {second}", first.1[0]));
    init(&second.1[0]).refused(&["two servers are named vm", "--name"]);

    drop(second);
    let second = start("s2", "b");
    init(&second.1[0]).ok();
    drop(second);
    let (old_name, _ports) = server("--name vm --dir b");
    client.output(&old_name).refused(&["belongs to server s2"]);
}

#[test]
fn a_server_and_an_agent_leave_each_others_directories_alone() {
    let cluster = Cluster::with_cpus(1);
    let names = |dir| -> BTreeSet<_> {
        fs::read_dir(cluster.home.path(dir)).unwrap().map(|entry| entry.unwrap().file_name()).collect()
    };
    // Each daemon may still be adding its own files, so the test looks for those that only the other would add.
    let shared = || &names("s1/data") & &names("n1/data");
    let before = shared();
    let (server, _ports) = server("--dir n1/data");
    assert_refused(
        &cluster,
        &[
            (&server, &["n1/data is an agent's directory"]),
            ("agent --dir s1/data", &["s1/data is a server's directory"]),
        ],
    );
    assert_eq!(shared(), before);
}

#[test]
fn a_missing_setting_is_asked_for_in_the_file_that_is_read() {
    let client = Client::new().with_env("ALLOT_CONFIG", "mine.toml");
    client.home.write("mine.toml", "");
    client.output("jobs").refused(&["no cluster is configured", "mine.toml"]);
    client.home.write("mine.toml", "servers = ['127.0.0.1:1']");
    client.output("jobs").refused(&["no token is configured", "mine.toml"]);
}
