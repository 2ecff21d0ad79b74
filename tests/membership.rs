//! Servers come and go, and those that stay agree.

use std::fs;

use serde_json::json;

use crate::harness::{Cluster, eventually, until_exists};

fn members(cluster: &Cluster) -> Vec<String> {
    let status = cluster.json("cluster status");
    status["servers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|server| server["name"].as_str().unwrap().into())
        .collect()
}

#[test]
fn a_cluster_moves_to_other_servers_with_its_tasks_and_blobs() {
    let mut cluster = Cluster::start(1, "");
    let addresses = [cluster.address("s1"), cluster.spare_server("s2", ""), cluster.spare_server("s3", "")];
    cluster.add_agent("n1", &format!("--resources cpu=1,memory=1Gi --servers {}", addresses.join(",")));
    let long = cluster.submit("", &format!("echo $$ >> long; {}", until_exists("end")));
    cluster.home.pid("long");
    cluster.home.write("input", "kept\n");
    let reader = cluster.ok("submit --file input -- cat input");

    cluster.output(&format!("cluster add {}", addresses[1])).exits(0).says(&["s2 is a member", "2 servers"]);
    for _ in 0..2 {
        assert_eq!(
            cluster.json(&format!("cluster add {}", addresses[2])),
            json!({"name": "s3", "replaced": null})
        );
    }
    assert_eq!(cluster.json("cluster transfer s3")["leader"], "s3");
    assert_eq!(cluster.json("cluster transfer s1")["leader"], "s1");

    let moved = cluster.with_env("ALLOT_SERVERS", &addresses.join(","));
    moved.ok("cluster remove s1");
    cluster.await_exit("s1").says(&["has been removed"]);
    cluster.home.touch("end");
    moved.wait(long);
    moved.ok(&format!("wait {reader}"));
    assert_eq!(moved.ok(&format!("logs {reader}")), "kept\n");
    assert_eq!(cluster.home.lines("long").len(), 1);
    assert_eq!(moved.json("cluster verify")["servers"].as_array().unwrap().len(), 2);
}

#[test]
fn a_change_that_would_lose_the_quorum_or_makes_no_sense_is_refused() {
    let mut cluster = Cluster::start(3, "");
    let [dead, alive] = cluster.followers().try_into().unwrap();
    cluster.kill(&dead);
    cluster.output(&format!("cluster remove {alive}")).refused(&["would lose the quorum", &dead]);
    cluster.output("cluster remove s9").refused(&["no server s9", "s1, s2, s3"]);
    cluster.output("cluster transfer s9").refused(&["s9"]);
    cluster.output("cluster verify").exits(1).says(&["no digest", &dead]);

    let other = Cluster::start(1, "");
    let ana = cluster.user("ana");
    for line in [&format!("add {}", other.address("s1")), "remove s1", "transfer", "verify", "backup b.tar"] {
        ana.output(&format!("cluster {line}")).refused(&["admin"]);
    }
    cluster.output(&format!("cluster add {}", other.address("s1"))).refused(&[]);
    assert_eq!(members(&cluster), ["s1", "s2", "s3"]);

    cluster.ok(&format!("cluster remove {dead}"));
    assert!(!members(&cluster).contains(&dead));
    other.output("cluster remove s1").refused(&["no server"]);
}

#[test]
fn a_server_that_lost_its_disk_has_no_vote_until_it_is_added_again() {
    let mut cluster = Cluster::start(3, "");
    let job = cluster.submit("", "true");
    let [emptied, other] = cluster.followers().try_into().unwrap();
    cluster.kill(&emptied);
    cluster.restart_empty(&emptied);
    cluster.kill(&other);
    let impatient = cluster.with_env("ALLOT_RETRY_FOR", "300ms");
    eventually("there is no quorum", || impatient.output("jobs").stderr.contains("no quorum"));
    assert!(!cluster.is_ready(&emptied));

    cluster.restart(&other);
    assert_eq!(cluster.json(&format!("cluster add {}", cluster.address(&emptied)))["replaced"], *emptied);
    cluster.kill(&other);
    assert_eq!(cluster.through(&emptied).status(job)["state"], "waiting");
}

#[test]
fn a_server_whose_state_has_diverged_stops() {
    let mut cluster = Cluster::start(3, "--snapshot-after 4000");
    cluster.submit("--name original", "true");
    let diverged = cluster.followers().remove(0);
    let path = cluster.home.path(&format!("{diverged}/data/snapshot"));
    let find = |bytes: &[u8]| bytes.windows(8).position(|window| window == b"original");
    eventually("the job is in a snapshot", || {
        cluster.submit("", "true");
        fs::read(&path).is_ok_and(|bytes| find(&bytes).is_some())
    });
    assert_eq!(cluster.json("cluster verify")["agree"], true);

    cluster.stop(&diverged);
    let mut bytes = fs::read(&path).unwrap();
    let at = find(&bytes).unwrap();
    let end = bytes.len() - 4;
    bytes[at] = b'O';
    let checksum = crc32fast::hash(&bytes[..end]);
    bytes[end..].copy_from_slice(&checksum.to_le_bytes());
    fs::write(&path, bytes).unwrap();
    // The server may detect the difference by itself, from the consistency check that it replays.
    if cluster.try_restart(&diverged).is_ok() {
        cluster.output("cluster verify").exits(1);
        cluster.await_exit(&diverged).exits(1);
    }
    assert!(cluster.home.read(&format!("{diverged}/log")).contains("differs from that of the majority"));
    assert_eq!(cluster.status(1)["name"], "original");
}
