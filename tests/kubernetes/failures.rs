//! Adapters and servers that die, and watches that break, while pods are being bound.

use std::collections::BTreeMap;

use serde_json::json;

use super::rig::{PODS, Rig, labels, merged, node, pod};
use crate::harness::{Cluster, Signal, eventually};

const POD_COUNT: usize = 2000;
const PER_NODE: u32 = 10;

#[test]
#[ignore = "needs Kubernetes"]
fn two_thousand_pods_fill_their_nodes_exactly_through_every_failure() {
    let mut rig = Rig::around(Cluster::start(3, Cluster::SHORT_NODE_TIMEOUT));
    rig.post_all(
        "/api/v1/nodes",
        (0..POD_COUNT / PER_NODE as usize).map(|n| node(&format!("node-{n}"), PER_NODE)),
    );
    // Half of the pods are jobs of their own.
    let app = |n: usize| {
        if n.is_multiple_of(2) {
            json!({})
        } else {
            labels(json!({ "applicationId": format!("app-{}", n % 20) }))
        }
    };
    let wave = |rig: &Rig, first: usize| {
        rig.post_all(PODS, (first..first + POD_COUNT / 4).map(|n| merged(pod(&format!("p{n}")), app(n))))
    };
    let await_bound = |rig: &Rig, count: usize| {
        let path = format!("{PODS}?fieldSelector=spec.nodeName!%3D&limit={count}");
        eventually(&format!("{count} are bound"), || {
            rig.get(&path)["items"].as_array().unwrap().len() == count
        });
    };

    wave(&rig, 0);
    wave(&rig, 500);
    rig.add_adapter("k1", "");
    rig.await_log("k1", "scheduling pods");
    rig.add_adapter("k2", "");
    await_bound(&rig, 1);
    rig.adapters.remove("k1");
    wave(&rig, 1000);
    rig.await_log("k2", "scheduling pods");
    rig.add_adapter("k3", "");
    await_bound(&rig, 1001);
    let leader = rig.allot.leader();
    rig.allot.kill(&leader);

    rig.link.partition();
    wave(&rig, 1500);
    rig.link.heal();
    await_bound(&rig, 1501);
    rig.adapters.get_mut("k2").unwrap().signal(Signal::TERM);
    rig.adapters.remove("k2").unwrap().finish().exits(0);

    await_bound(&rig, POD_COUNT);
    let mut counts = BTreeMap::<_, u32>::new();
    for pod in &rig.pods() {
        *counts.entry(pod["spec"]["nodeName"].to_string()).or_default() += 1;
    }
    assert!(counts.values().all(|count| *count == PER_NODE), "{counts:?}");
    eventually("usage is right", || {
        let is_full = |node: &serde_json::Value| {
            node["usage"]["cpu"] == PER_NODE && node["capacity"]["cpu"] == PER_NODE
        };
        let root = rig.queue("root");
        root["running"] == POD_COUNT && root["waiting"] == 0 && rig.list("nodes").iter().all(is_full)
    });
    assert_eq!(rig.list("jobs --all").len(), POD_COUNT / 2 + 10);
}

#[test]
#[ignore = "needs Kubernetes"]
fn what_changed_while_no_adapter_ran_is_reconciled() {
    let mut rig = Rig::start();
    for name in ["a", "b"] {
        rig.add_node(name, 1, json!({}));
    }
    for name in ["stays", "goes"] {
        rig.add_pod(name, json!({}));
    }
    let kept = rig.node_of("stays");
    let lost = rig.node_of("goes");
    rig.adapters.get_mut("k1").unwrap().signal(Signal::TERM);
    rig.adapters.remove("k1").unwrap().finish().exits(0);
    assert_eq!(rig.queue("root")["running"], 2, "its silence ends nothing");

    rig.remove_pod("goes");
    rig.kubectl(&format!("delete node {lost}"));
    rig.kubectl(&format!("label node {kept} allot.io/pool=spot"));
    rig.add_adapter("k2", "");
    eventually("all is as in Kubernetes", || {
        let nodes = rig.list("nodes");
        nodes.len() == 1
            && nodes[0]["pool"] == "spot"
            && nodes[0]["usage"]["cpu"] == 1
            && rig.job("default/goes")["tasks"]["running"] == 0
    });
    let job = rig.submit("", "true");
    assert!(rig.ok(&format!("why {job}")).contains("node"));
    assert_eq!(rig.status(job)["state"], "waiting", "a command cannot run on a mirrored node");
}
