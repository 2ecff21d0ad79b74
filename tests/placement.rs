//! Selectors, GPUs, gangs, reservations and dependencies, on real agents.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::harness::{Client, Cluster, eventually, until_exists};

#[test]
fn labels_and_taints_steer_tasks_and_an_unsatisfiable_job_is_warned_of() {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", "--resources cpu=4 --label role=gpu --taint gpu");
    cluster.add_agent("n2", "--resources cpu=8 --label role=worker");
    assert_eq!(cluster.node("n1")["taints"], json!(["gpu"]));
    let node = |flags| cluster.run(flags, "echo $ALLOT_NODE").ok();
    assert_eq!([node(""), node("--selector role!=worker --tolerate gpu")], ["n2\n", "n1\n"]);

    let stuck = cluster.call("submit --key stuck --selector role=wroker").sh("true").output().exits(0);
    stuck.says(&["warning", "matches the selector role=wroker"]);
    assert!(cluster.ok("why stuck").contains("matches the selector role=wroker"));
    cluster.home.write("job.toml", "selector = { role = 'nowhere' }\ncommand = ['true']");
    cluster.ok("run job.toml --selector role=worker");
}

#[test]
fn gpus_are_found_and_each_task_sees_only_its_own() {
    let cluster = Cluster::start(1, "");
    let listing = "0, GPU-aaaa, Tesla T4\\n1, GPU-bbbb, Tesla T4\\n2, GPU-cccc, Tesla T4\\n";
    cluster.home.write("nvidia-smi", &format!("#!/bin/sh\nprintf '{listing}'\n"));
    std::fs::set_permissions(cluster.home.path("nvidia-smi"), PermissionsExt::from_mode(0o755)).unwrap();
    let path = format!("{}:/usr/bin:/bin", cluster.home.root().display());
    let _agent = cluster.with_env("PATH", &path).call("agent --name n1 --dir n1 --resources cpu=8").spawn();
    cluster.await_node("n1", "ready");
    assert_eq!(
        json!([cluster.node("n1")["capacity"]["gpu"], cluster.node("n1")["labels"]]),
        json!([3, { "gpu_model": "T4" }])
    );

    let script = format!("echo $CUDA_VISIBLE_DEVICES >> parts; {}", until_exists("end"));
    let parts = cluster.submit("--count 2 --gpu 0.5 --gpu-model T4,V100", &script);
    cluster.await_tasks(parts, 2, "running");
    let visible = |flags| cluster.run(flags, "echo \"[${CUDA_VISIBLE_DEVICES-unset}]\"").ok();
    assert_eq!([visible("--gpu 2"), visible("")], ["[GPU-bbbb,GPU-cccc]\n", "[]\n"]);
    cluster.home.touch("end");
    cluster.wait(parts);
    assert_eq!(cluster.home.lines("parts"), ["GPU-aaaa", "GPU-aaaa"]);
}

#[test]
fn a_gang_learns_its_peers_and_fails_and_retries_as_one() {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", "--resources cpu=1 --address 10.0.0.1");
    cluster.add_agent("n2", "--resources cpu=2 --address n2.example.com");
    // Rank 1 fails once all three have printed. The other two would run for ever.
    let script = "echo $ALLOT_ATTEMPT $ALLOT_RANK/$ALLOT_GANG_SIZE $ALLOT_NODE $ALLOT_PEERS >> members
        [ $ALLOT_RANK = 1 ] || exec sleep 3600
        until [ $(wc -l < members) = $((ALLOT_ATTEMPT * 3)) ]; do sleep 0.05; done; exit 9";
    let failed = cluster.run("--gang --count 3 --retries 1 --backoff 0s", script).exits(1);
    assert!(!failed.says(&["task 1: exited with code 9"]).stderr.contains("task 0: stopped"));

    let mut members = cluster.home.lines("members");
    members.sort();
    let line =
        |(attempt, (rank, node))| format!("{attempt} {rank}/3 {node} 10.0.0.1,n2.example.com,n2.example.com");
    let expected = [1, 2]
        .into_iter()
        .flat_map(|attempt| [(0, "n1"), (1, "n2"), (2, "n2")].map(|member| (attempt, member)));
    assert_eq!(members, Vec::from_iter(expected.map(line)));
    cluster.assert_idle();
}

#[test]
fn resources_are_reserved_for_a_large_task_and_backfilled_by_one_that_ends_in_time() {
    let cluster = Cluster::with_cpus(2);
    let first = cluster.submit("--time-limit 1h", &until_exists("end"));
    cluster.await_tasks(first, 1, "running");
    let large = cluster.submit("--cpu 2 --priority 1", "echo large >> order");
    let long = cluster.submit("--time-limit 2h", "echo long >> order");
    cluster.run("--time-limit 10m", "echo short >> order").ok();
    eventually("why gives the start", || {
        cluster.ok(&format!("why {large}")).contains("expected to start within")
    });
    cluster.home.touch("end");
    cluster.wait(long);
    assert_eq!(cluster.home.lines("order"), ["short", "large", "long"]);
}

#[test]
fn a_job_waits_for_another_or_ends_with_the_reason() {
    let cluster = Cluster::with_cpus(4);
    cluster.submit("--key build", &format!("{}; exit 1", until_exists("end")));
    let deploy = cluster.submit("--after build", "touch deployed");
    let alert = cluster.submit("--after-failure build", "true");
    assert!(cluster.ok(&format!("why {deploy}")).contains("it waits for job 1 to succeed"));
    cluster.home.touch("end");
    cluster.wait(alert);
    cluster
        .output(&format!("wait {deploy}"))
        .exits(1)
        .says(&["dependency was not met", "job 1 to succeed, and that failed"]);
    assert_eq!(
        json!([cluster.status(deploy)["state"], cluster.task(deploy)["reason"]]),
        json!(["cancelled", "dependency_not_met"])
    );
    assert!(!cluster.home.path("deployed").exists());
    cluster.run("--after build", "true").says(&["dependency was not met"]);
    cluster.run("--after nothing", "true").refused(&["there is no job"]);
}

#[test]
fn dev_submits_in_order_when_one_file_waits_for_another() {
    let client = Client::new();
    client.home.write("a.toml", "key = 'a'\nworkdir = '.'\ncommand = ['touch', 'made']");
    client.home.write("b.toml", "after = 'a'\nworkdir = '.'\ncommand = ['ls', 'made']");
    client.ok("dev --port 0 --servers 1 --agents 1 a.toml b.toml");
}
