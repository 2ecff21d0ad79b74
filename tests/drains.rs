//! Nodes are drained, resumed and removed.

use serde_json::json;

use crate::harness::{Cluster, until_exists};

#[test]
fn a_draining_node_finishes_its_tasks_and_takes_no_more_whatever_restarts() {
    let mut cluster = Cluster::start(3, "").with_agents(1, 2);
    let running = cluster.submit("", &until_exists("go"));
    cluster.await_tasks(running, 1, "running");
    cluster.user("ana").output("nodes drain n1").refused(&["admin"]);
    cluster.output("nodes drain m1").refused(&["no node m1", "n1"]);
    cluster.output("nodes remove n1").refused(&["1 live task", "drain"]);

    let node = cluster.json("nodes drain n1 --deadline 1h");
    assert!(node["state"] == "draining" && node["drain"]["deadline"].is_string(), "{node}");
    assert!(cluster.ok("nodes").contains("draining: stops its tasks in"));
    let waiting = cluster.submit("", "true");
    assert!(cluster.ok(&format!("why {waiting}")).contains("allot nodes resume n1"));
    let leader = cluster.leader();
    cluster.kill(&leader);
    cluster.kill("n1");
    cluster.restart("n1");
    cluster.home.touch("go");
    cluster.wait(running);
    cluster.await_node("n1", "drained");
    assert_eq!(cluster.task(waiting)["state"], "waiting");

    cluster.ok("nodes resume n1");
    cluster.wait(waiting);
    assert_eq!(
        ["node_draining", "node_drained", "node_resumed"].map(|kind| cluster.events(kind).len()),
        [1; 3]
    );
}

#[test]
fn a_deadline_moves_tasks_and_their_output_outlasts_the_node() {
    let mut cluster = Cluster::with_cpus(2);
    let finished = cluster.submit("--count 3", "seq $((ALLOT_TASK_INDEX * 200000)); echo warning >&2");
    cluster.wait(finished);
    let logs = |cluster: &Cluster| {
        let logs = cluster.output(&format!("logs {finished}")).exits(0);
        (logs.stdout, logs.stderr)
    };
    let before = logs(&cluster);
    let script =
        "[ $ALLOT_NODE = n2 ] && exit; trap 'echo tidied; exit 1' TERM; echo $$ > pid; sleep 3600 & wait";
    let moved = cluster.submit("--retries 0", script);
    cluster.home.pid("pid");
    cluster.add_agent("n2", "--resources cpu=1,memory=1Gi");

    assert_eq!(cluster.json("nodes drain n1 --deadline 100ms --wait")["drain"]["unsaved"], json!(null));
    cluster.wait(moved);
    cluster.ok("nodes remove n1");
    cluster.await_exit("n1").exits(0);
    assert!(cluster.node("n1").is_null() && cluster.home.read("n1/log").contains("removed this node"));
    assert!(cluster.tasks(finished).iter().all(|task| task["node"] == "n1"));
    assert!(before.0.len() > 3 << 20 && logs(&cluster) == before);
    assert!(cluster.ok(&format!("logs {moved}")).contains("tidied"));

    cluster.restart("n1");
    cluster.await_node("n1", "ready");
    cluster.output("nodes remove n2").exits(0).says(&["was not drained"]);
    assert_eq!(cluster.ok(&format!("logs {moved}")), "tidied\n");
}
