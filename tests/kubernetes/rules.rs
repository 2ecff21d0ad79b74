//! Pods' required scheduling rules, as the API server stores them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::rig::{PODS, Rig, containers, labels, merged, spec};
use crate::harness::{eventually, eventually_some};

fn zone(name: &str) -> Value {
    labels(json!({ "zone": name }))
}

#[test]
#[ignore = "needs Kubernetes"]
fn pods_go_only_to_nodes_that_their_rules_allow() {
    let rig = Rig::start();
    rig.add_node(
        "tainted",
        8,
        merged(
            zone("t"),
            spec(json!({ "taints": [{ "key": "gpu", "value": "yes", "effect": "NoExecute" }] })),
        ),
    );
    rig.add_node("cordoned", 8, merged(zone("c"), spec(json!({ "unschedulable": true }))));
    rig.add_node("small", 8, merged(zone("s"), json!({ "status": { "capacity": { "pods": "1" } } })));
    rig.add_node("ranked", 8, labels(json!({ "rank": "7" })));
    let to = |zone: &str, more: Value| merged(spec(json!({ "nodeSelector": { "zone": zone } })), spec(more));
    let affinity = |terms: Value| {
        spec(
            json!({ "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms } } } }),
        )
    };

    rig.add_pod("tolerant", to("t", json!({ "tolerations": [{ "key": "gpu", "operator": "Exists" }] })));
    rig.add_pod(
        "wrong-effect",
        to("t", json!({ "tolerations": [{ "key": "gpu", "operator": "Exists", "effect": "NoSchedule" }] })),
    );
    rig.add_pod("wrong-value", to("t", json!({ "tolerations": [{ "key": "gpu" }] })));
    rig.add_pod("cordoned", to("c", json!({})));
    rig.add_pod("first", to("s", json!({})));
    rig.add_pod("ranked", affinity(json!([{ "matchExpressions": [{ "key": "rank", "operator": "Gt", "values": ["5"] }] }, { "matchFields": [{ "key": "metadata.name", "operator": "In", "values": ["none"] }] }])));
    rig.add_pod("gated", spec(json!({ "schedulingGates": [{ "name": "hold" }] })));
    rig.add_pod(
        "slow-start",
        spec(json!({ "initContainers": [merged(containers(9)[0].clone(), json!({ "name": "init" }))] })),
    );
    rig.add_pod(
        "devices",
        spec(json!({ "resourceClaims": [{ "name": "gpu", "resourceClaimName": "gpu" }] })),
    );
    assert_eq!(["tolerant", "first", "ranked"].map(|pod| rig.node_of(pod)), ["tainted", "small", "ranked"]);
    rig.add_pod("second", to("s", json!({})));
    for pod in ["wrong-effect", "wrong-value", "cordoned", "second", "slow-start"] {
        rig.await_reason(pod, "Unschedulable", "");
    }
    rig.await_reason("devices", "Unsupported", "spec.resourceClaims");
    assert!(rig.pod("gated")["spec"]["nodeName"].is_null());

    rig.patch(&format!("{PODS}/gated"), spec(json!({ "schedulingGates": [] })));
    rig.patch("/api/v1/nodes/cordoned", spec(json!({ "unschedulable": false })));
    rig.remove_pod("first");
    assert_eq!(["cordoned", "second"].map(|pod| rig.node_of(pod)), ["cordoned", "small"]);
    rig.node_of("gated");
    rig.kubectl("delete node tainted");
    eventually("the node has gone", || rig.node("tainted").is_null());
}

#[test]
#[ignore = "needs Kubernetes"]
fn pods_follow_their_pod_affinity_rules() {
    let rig = Rig::start();
    for (name, place) in [("a1", "a"), ("a2", "a"), ("b1", "b")] {
        rig.add_node(name, 16, zone(place));
    }
    let add = |app: &str, count: u32, more: Value| {
        for n in 0..count {
            rig.add_pod(
                &format!("{app}-{n}"),
                merged(labels(json!({ "applicationId": app })), spec(more.clone())),
            );
        }
    };
    let nodes =
        |app: &str, count: u32| Vec::from_iter((0..count).map(|n| rig.node_of(&format!("{app}-{n}"))));
    let about = |app: &str| json!({ "matchLabels": { "applicationId": app } });
    let term = |kind: &str, app: &str, key: &str| json!({ "affinity": { kind: { "requiredDuringSchedulingIgnoredDuringExecution": [{ "labelSelector": about(app), "topologyKey": key }] } } });

    add(
        "port",
        4,
        json!({ "containers": [merged(containers(1)[0].clone(), json!({ "ports": [{ "containerPort": 80, "hostPort": 80 }] }))] }),
    );
    add("apart", 3, term("podAntiAffinity", "apart", "zone"));
    add(
        "even",
        6,
        json!({ "topologySpreadConstraints": [{ "maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule", "labelSelector": about("even") }] }),
    );
    add("near", 1, term("podAffinity", "hermit", "kubernetes.io/hostname"));
    assert_eq!(BTreeSet::from_iter(nodes("port", 3)).len(), 3);
    rig.await_reason("port-3", "Unschedulable", "3 nodes by a host port");
    assert_eq!(nodes("apart", 2).iter().filter(|node| *node == "b1").count(), 1);
    rig.await_reason("apart-2", "Unschedulable", "anti-affinity");
    assert_eq!(nodes("even", 6).iter().filter(|node| *node == "b1").count(), 3);
    rig.await_reason("near-0", "Unschedulable", "its pod affinity");

    // Another scheduler's pod attracts one application, and repels another that has no rule of its own.
    add(
        "hermit",
        1,
        merged(
            term("podAntiAffinity", "noisy", "zone"),
            json!({ "schedulerName": "other", "nodeName": "a2" }),
        ),
    );
    assert_eq!(nodes("near", 1), ["a2"]);
    add("noisy", 8, json!({}));
    assert_eq!(nodes("noisy", 8), ["b1"; 8]);
    rig.await_running("root", 20);
}

#[test]
#[ignore = "needs Kubernetes"]
fn pods_go_where_their_volumes_are_or_can_be() {
    let rig = Rig::start();
    for name in ["a", "b", "c"] {
        rig.add_node(name, 8, zone(name));
    }
    let claims = "/api/v1/namespaces/default/persistentvolumeclaims";
    let volumes = "/api/v1/persistentvolumes";
    let size = json!({ "storage": "1Gi" });
    let class = |name: &str, provisioner: &str, more: Value| {
        let class = json!({ "metadata": { "name": name }, "provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer" });
        rig.post("/apis/storage.k8s.io/v1/storageclasses", merged(class, more));
    };
    let volume = |name: &str, class: &str, zone: &str| {
        let terms = json!([{ "matchExpressions": [{ "key": "zone", "operator": "In", "values": [zone] }] }]);
        rig.post(volumes, json!({ "metadata": { "name": name }, "spec": {
            "storageClassName": class, "capacity": size, "accessModes": ["ReadWriteOnce"], "local": { "path": "/data" },
            "nodeAffinity": { "required": { "nodeSelectorTerms": terms } },
        } }));
    };
    let claim = |name: &str, class: &str| {
        rig.post(claims, json!({ "metadata": { "name": name }, "spec": { "storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": { "requests": size } } }));
    };
    let bind = |claim: &str, volume: &str| {
        rig.patch(&format!("{claims}/{claim}"), spec(json!({ "volumeName": volume })))
    };
    for name in ["early", "made", "local"] {
        rig.add_pod(
            name,
            spec(json!({ "volumes": [{ "name": "data", "persistentVolumeClaim": { "claimName": name } }] })),
        );
    }

    rig.await_reason("early", "VolumeNotReady", "the claim early does not exist");
    claim("early", "");
    rig.await_reason("early", "VolumeNotReady", "has no volume yet");
    volume("v-early", "", "c");
    bind("early", "v-early");
    assert_eq!(rig.node_of("early"), "c");

    class(
        "dynamic",
        "disks.example.com",
        json!({ "allowedTopologies": [{ "matchLabelExpressions": [{ "key": "zone", "values": ["b"] }] }] }),
    );
    claim("made", "dynamic");
    let selected = eventually_some("a node is selected", || {
        Some(rig.get(&format!("{claims}/made"))["metadata"]["annotations"]["volume.kubernetes.io/selected-node"].as_str()?.to_owned())
    });
    assert_eq!((&*selected, &rig.pod("made")["spec"]["nodeName"]), ("b", &Value::Null));
    volume("v-made", "dynamic", "b");
    bind("made", "v-made");
    assert_eq!(rig.node_of("made"), "b");

    class("static", "kubernetes.io/no-provisioner", json!({}));
    claim("local", "static");
    rig.await_reason("local", "Unschedulable", "there can be no volume");
    volume("v-local", "static", "a");
    eventually("the volume is reserved", || {
        rig.get(&format!("{volumes}/v-local"))["spec"]["claimRef"]["name"] == "local"
    });
    bind("local", "v-local");
    assert_eq!(rig.node_of("local"), "a");
    rig.await_running("root", 3);
}
