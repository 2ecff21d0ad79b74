//! Preemption of pods, by eviction.

use serde_json::json;

use super::rig::{Rig, merged};
use crate::harness::eventually;

const QUEUES: &str = r#"
    [queue.root.preemption]
    guarantee_timeout = "0s"
    [queue.urgent]
    guaranteed = { cpu = 3, memory = "8Gi" }
    [[placement]]
    rule = "namespace"
    create = true
"#;

#[test]
#[ignore = "needs Kubernetes"]
fn a_starved_namespace_preempts_but_spares_drivers_and_budgets() {
    let rig = Rig::start();
    rig.apply_queues(QUEUES);
    rig.add_namespace("urgent", json!({}));
    rig.add_node("a", 4, json!({}));
    // The youngest pod would otherwise be preempted first.
    for (name, more) in [
        ("plain", json!({})),
        ("kept-0", json!({ "kept": "yes" })),
        ("kept-1", json!({ "kept": "yes" })),
        ("driver", json!({ "spark-role": "driver" })),
    ] {
        rig.add_pod(
            name,
            json!({ "metadata": { "labels": merged(json!({ "applicationId": "batch" }), more) } }),
        );
        rig.node_of(name);
        rig.set_phase(name, "Running");
    }
    let budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";
    let allow = |count: u32| {
        rig.patch(
            &format!("{budgets}/kept/status"),
            json!({ "status": { "observedGeneration": 1, "disruptionsAllowed": count } }),
        )
    };
    rig.post(budgets, json!({ "metadata": { "name": "kept" }, "spec": { "minAvailable": 2, "selector": { "matchLabels": { "kept": "yes" } } } }));
    allow(0);

    let claim = |name: &str| rig.add_pod(name, json!({ "metadata": { "namespace": "urgent" } }));
    let yields = |victim: &str, claimant: &str| {
        eventually(&format!("{victim} is evicted"), || !rig.terminating().is_empty());
        rig.await_reason(claimant, "Preempting", "");
        assert_eq!(rig.terminating(), [victim]);
        rig.remove_pod(victim);
        rig.node_of(claimant);
    };
    claim("u0");
    yields("plain", "u0");
    claim("u1");
    yields("driver", "u1");
    claim("u2");
    rig.await_reason("u2", "Unschedulable", "");
    allow(1);
    yields("kept-1", "u2");
    assert_eq!(rig.job("default/batch")["preemptions"], 3);
    assert!(rig.kubectl("get events").contains("Preempted"));
}
