//! Pools that grow by starting real agents.

use std::fs;

use serde_json::json;

use crate::harness::{Client, Cluster, Dev, Signal, eventually, shipped, until_exists};

fn dev_with_pools(client: &Client, more: &str) -> Dev {
    let pools = fs::read_to_string(shipped("config/pools.toml")).unwrap().replace("\"10s\"", "\"1s\"");
    client.home.write("pools.toml", &(pools + more));
    Dev::start(client, "--servers 1 --agents 0 --queues pools.toml")
}

/// The pool of each node that has ever joined.
fn pools_of_joined_nodes(client: &Client) -> Vec<String> {
    let nodes = client.list("events").into_iter().filter(|event| event["kind"] == "node_joined");
    nodes.map(|event| event["node"].as_str().unwrap().split('-').next().unwrap().to_owned()).collect()
}

fn await_no_nodes(client: &Client) {
    eventually("every pool is empty", || {
        client
            .list("pools")
            .iter()
            .all(|pool| ["nodes", "coming", "going"].iter().all(|count| pool[count] == 0))
    });
}

fn reasons(client: &Client, job: u64) -> Vec<String> {
    let why = client.json(&format!("why {job}"));
    why["reasons"]
        .as_array()
        .unwrap()
        .iter()
        .map(|reason| reason["kind"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn the_cheapest_pool_that_fits_and_is_allowed_grows() {
    let client = Client::new();
    let dev = dev_with_pools(&client, "[queue.capped]\nmax = { cpu = 2 }");
    let outsider = dev.user("olga");
    let insider = dev.user("ines --group ml");

    let capped = insider.submit("--queue capped --cpu 4", "true");
    let flood = outsider.submit("--count 3 --cpu 8", &until_exists("ebb"));
    dev.await_tasks(flood, 2, "running");
    assert!(reasons(&dev, flood).contains(&"max_nodes".into()));
    outsider.run("--pool gpu --gpu 1", "true").refused(&["pool gpu is not open to olga"]);
    let unsatisfiable = outsider.call("submit --gpu 1").sh("true").output().exits(0);
    unsatisfiable.says(&["gpu=1", "pool gpu could hold it, but is not open"]);
    dev.home.touch("ebb");
    dev.wait(flood);
    await_no_nodes(&dev);
    assert_eq!(pools_of_joined_nodes(&dev), ["2xl", "2xl"]);

    assert!(insider.run("", "echo $ALLOT_NODE").ok().starts_with("2xl-"));
    let printed = insider.run("--gpu 2 --gpu-model A10G", "echo ${ALLOT_NODE%-*} $CUDA_VISIBLE_DEVICES").ok();
    assert_eq!(printed, "gpu 0,1\n");
    await_no_nodes(&dev);
    assert_eq!(
        (pools_of_joined_nodes(&dev), dev.events("nodes_ordered").len()),
        (["2xl", "2xl", "2xl", "gpu"].map(String::from).into(), 3)
    );
    assert!(reasons(&dev, capped).iter().all(|kind| kind == "queue_max"));
    assert_eq!(dev.ok("logs 2 --task 0"), "");
    assert!(
        fs::read_dir(dev.home.path("cluster/bought")).unwrap().all(|entry| entry.unwrap().path().is_file())
    );
}

#[test]
fn provisioned_agents_and_their_tasks_end_with_dev_however_it_ends() {
    for signal in [Signal::TERM, Signal::KILL] {
        let client = Client::new();
        let dev = dev_with_pools(&client, "");
        dev.submit("", "echo $$ > pid; exec sleep 3600");
        client.home.pid("pid");
        dev.end_with(signal);
        eventually("no process is left", || client.home.processes().is_empty());
    }
}

#[test]
fn a_provider_that_fails_is_quoted_and_told_to_delete_and_a_silent_one_is_given_up() {
    let files = Client::new();
    let log = files.home.path("requests");
    let providers = format!(
        "[providers]\nbroke = ['sh', '-c', 'tee -a {0} | grep -q delete || {{ echo sold out >&2; exit 1; }}']\nmute = 'true'",
        log.display()
    );
    files.home.write("server.toml", &providers);
    let cluster = Cluster::start(1, &format!("--config {}", files.home.path("server.toml").display()));
    let pool = |name| {
        format!(
            "[pool.{name}]\nprovider = '{name}'\nmax_nodes = 1\nboot_timeout = '1s'\nnode = {{ cpu = 2, memory = '1Gi' }}\n"
        )
    };
    cluster.apply_queues(&["broke", "mute", "unknown"].map(pool).concat());
    cluster.submit("", "true");

    let failures = || {
        Vec::from_iter(cluster.events("pool_backs_off").iter().map(|event| event["message"].to_string()))
            .concat()
    };
    for cause in [
        "provider broke failed (exit status: 1): sold out",
        "did not join within 1s",
        "provider unknown is not in",
    ] {
        eventually(cause, || failures().contains(cause));
    }
    eventually("the failed order is undone", || files.home.lines("requests").len() >= 2);
    let request = |action, tokens| json!({ "version": 1, "action": action, "pool": "broke", "nodes": ["broke-1"], "tokens": tokens, "node": { "resources": "cpu=2,memory=1Gi", "labels": {}, "taints": [] } });
    let requests: Vec<serde_json::Value> =
        files.home.lines("requests").iter().map(|line| line.parse().unwrap()).collect();
    let token = requests[0]["tokens"]["broke-1"].as_str().unwrap();
    assert_eq!(requests[..2], [request("create", json!({ "broke-1": token })), request("delete", json!({}))]);
}
