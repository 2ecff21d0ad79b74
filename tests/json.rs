//! The fields that scripts rely on.

use serde_json::{Value, json};

use crate::harness::{Cluster, eventually};

/// Asserts that `actual` has at least the fields of `expected`, with the same values.
#[track_caller]
fn assert_has(actual: &Value, expected: Value) {
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(actual.get(field), Some(value), "`{field}` of {actual}");
    }
}

#[test]
fn jobs_tasks_queues_and_nodes_have_their_promised_fields() {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", "--resources cpu=2,memory=4Gi --label rack=r7");
    cluster.apply_queues("[queue.'root.prod']");
    let script = "case $ALLOT_TASK_INDEX in 0) ;; 1) exit 3;; *) exec sleep 3600;; esac";
    let job = cluster.user("ana").submit("--queue prod --key etl --count 4 --cpu 1.5 --memory 1Gi", script);
    eventually("the third task runs", || cluster.tasks(job)[2]["state"] == "running");

    let status = json!({
        "id": job, "key": "etl", "queue": "root.prod", "user": "ana", "state": "running", "preemptions": 0,
        "labels": {}, "expires_at": null,
        "tasks": { "waiting": 1, "running": 1, "succeeded": 1, "failed": 1, "cancelled": 0 },
    });
    assert_has(&cluster.status(job), status.clone());
    assert_has(&cluster.list("jobs")[0], status);

    let group = &cluster.status(job)["groups"][0]["name"];
    let expected = [
        json!({ "state": "succeeded", "attempt": 1, "node": "n1", "exit_code": 0, "reason": "exited" }),
        json!({ "state": "failed", "attempt": 1, "node": "n1", "exit_code": 3, "reason": "exited" }),
        json!({ "state": "running", "attempt": 1, "node": "n1", "exit_code": null, "reason": null }),
        json!({ "state": "waiting", "attempt": 0, "node": null, "exit_code": null, "reason": null }),
    ];
    let tasks = cluster.tasks(job);
    for (index, fields) in expected.into_iter().enumerate() {
        assert_has(&tasks[index], fields);
        assert_has(&tasks[index], json!({ "group": group, "index": index }));
    }

    for (task, has_ended) in [(&tasks[1], true), (&tasks[2], false)] {
        assert!(task["started_at"].is_string(), "{task}");
        for field in ["finished_at", "cpu_time_us", "peak_memory"] {
            assert_eq!(task[field].is_null(), !has_ended, "`{field}` of {task}");
        }
    }
    eventually("the running task is measured", || cluster.tasks(job)[2]["memory"].as_u64() > Some(0));

    let usage = json!({ "cpu": 1.5, "memory": 1_u64 << 30 });
    for path in ["root", "root.prod"] {
        assert_has(&cluster.queue(path), json!({ "running": 1, "waiting": 1, "usage": usage }));
        eventually("its share is all the CPU", || cluster.queue(path)["share"]["cpu"] == 2);
    }
    let capacity = json!({ "cpu": 2, "memory": 4_u64 << 30 });
    let node = cluster.node("n1");
    assert_has(&node, json!({ "pool": "default", "state": "ready", "labels": { "rack": "r7" } }));
    assert_has(&node, json!({ "capacity": capacity, "usage": usage }));
}

#[test]
fn cluster_status_names_the_leader_and_each_servers_role() {
    let mut cluster = Cluster::start(3, "");
    let dead = cluster.followers().remove(0);
    cluster.kill(&dead);
    eventually("each server has its role", || {
        let status = cluster.json("cluster status");
        let mut servers = status["servers"].as_array().unwrap().clone();
        servers.sort_by_key(|server| server["name"].to_string());
        assert_eq!(servers.len(), 3);
        servers.iter().zip(cluster.servers()).all(|(server, name)| {
            assert_has(
                server,
                json!({ "name": name, "address": format!("http://{}", cluster.address(&name)) }),
            );
            let role = match &name {
                name if *name == dead => "unreachable",
                name if status["leader"] == *name => "leader",
                _ => "follower",
            };
            status["leader"].is_string() && server["role"] == role
        })
    });
}

#[test]
fn events_and_output_are_objects_too() {
    let cluster = Cluster::with_cpus(1);
    let job = cluster.output("submit --json -- echo hi").json()["id"].clone();
    assert_has(&cluster.list(&format!("wait {job}"))[0], json!({ "id": job, "state": "succeeded" }));

    let line = cluster.json(&format!("logs {job}"));
    assert_has(&line, json!({ "job": job, "index": 0, "attempt": 1, "stream": "stdout" }));
    assert_eq!(line["text"].as_str().unwrap().trim_end(), "hi");
    let events = cluster.list(&format!("events --job {job}"));
    let kinds: Vec<_> = events.iter().map(|event| &event["kind"]).collect();
    assert_eq!(kinds, ["job_submitted", "task_started", "task_ended", "job_finished"]);
}
