//! How queues share the cluster, and how they change while jobs run.

use std::collections::BTreeMap;

use serde_json::json;

use crate::harness::{Cluster, eventually, until_exists};

#[test]
fn weights_of_three_and_one_get_three_to_one_of_the_running_slots() {
    const TASKS: usize = 240;
    let cluster = Cluster::start(1, "");
    cluster.apply_queues("[queue.'root.heavy']\nweight = 3\n[queue.'root.light']\nweight = 1");
    // The light queue submits first, and its tasks are longer. Neither fact may win it more slots.
    let light = cluster.submit(&format!("--queue light --count {TASKS}"), "sleep 0.04");
    let heavy = cluster.submit(&format!("--queue heavy --count {TASKS}"), "sleep 0.02");
    let cluster = cluster.with_agents(1, 8);
    cluster.wait(heavy);

    // Replaying the events sees every decision, which sampling on a loaded machine would not.
    let events = cluster.list("events");
    let mut running = BTreeMap::from([(heavy, 0), (light, 0)]);
    let mut heavy_started = 0;
    let mut slots = Vec::new();
    for entry in events.chunk_by(|a, b| a["cursor"]["index"] == b["cursor"]["index"]) {
        for event in entry.iter().filter(|event| event["attempt"].is_number()) {
            let job = event["job"].as_u64().unwrap();
            let started = event["kind"] == "task_started";
            *running.get_mut(&job).unwrap() += if started { 1 } else { -1 };
            heavy_started += usize::from(started && job == heavy);
        }
        if heavy_started < TASKS && running[&heavy] + running[&light] == 8 {
            slots.push((running[&heavy], running[&light]));
        }
    }
    assert!(slots.len() > 1 && slots.iter().all(|split| *split == (6, 2)), "{slots:?}");
}

#[test]
fn a_queue_borrows_idle_resources_and_new_weights_apply_as_tasks_end() {
    let cluster = Cluster::with_cpus(4);
    cluster.apply_queues("[queue.'root.a']\n[queue.'root.b']");
    let borrower = cluster.submit("--queue a --count 4", &until_exists("go"));
    cluster.await_tasks(borrower, 4, "running");
    let a = cluster.submit("--queue a --count 10", "exec sleep 3600");
    let b = cluster.submit("--queue b --count 10", "exec sleep 3600");

    let changes = cluster.apply_queues("[queue.'root.a']\n[queue.'root.b']\nweight = 3");
    assert_eq!(changes.split_whitespace().collect::<Vec<_>>(), ["changed", "root.b"]);
    cluster.home.touch("go");
    cluster.await_tasks(b, 3, "running");
    cluster.await_tasks(a, 1, "running");
}

#[test]
fn a_guarantee_is_served_before_weights() {
    let cluster = Cluster::start(1, "");
    cluster.apply_queues("[queue.'root.big']\nweight = 100\n[queue.'root.sure']\nguaranteed = { cpu = 3 }");
    let big = cluster.submit("--queue big --count 10", "exec sleep 3600");
    let sure = cluster.submit("--queue sure --count 10", "exec sleep 3600");
    let cluster = cluster.with_agents(1, 4);
    cluster.await_tasks(sure, 3, "running");
    cluster.await_tasks(big, 1, "running");
}

#[test]
fn usage_is_the_sum_of_live_tasks_when_a_job_is_submitted_again() {
    let cluster = Cluster::with_cpus(128);
    cluster.apply_queues("[queue.'root.capped']\nmax = { cpu = 48 }\n[queue.'root.default']");
    let usage = || cluster.queue("root.capped")["usage"]["cpu"].clone();
    let flags = "--queue capped --count 3 --cpu 16";

    let first = cluster.submit(flags, "[ $ALLOT_TASK_INDEX != 2 ] || exec sleep 3600");
    cluster.await_tasks(first, 2, "succeeded");
    assert_eq!(usage(), 16);
    cluster.ok(&format!("cancel {first}"));
    let again = cluster.submit(flags, &until_exists("go"));
    cluster.await_tasks(again, 3, "running");

    let large = cluster.submit("--queue capped --cpu 32", "true");
    // A later job has run, so the scheduler has seen the large one.
    cluster.run("", "true").ok();
    assert_eq!((usage(), &cluster.status(large)["state"]), (json!(48), &json!("waiting")));

    cluster.home.touch("go");
    cluster.ok(&format!("wait {again} {large}"));
    cluster.assert_idle();
}

#[test]
fn a_queue_that_is_deleted_while_in_use_drains() {
    let cluster = Cluster::with_cpus(3);
    cluster.apply_queues("[queue.'root.a']\n[queue.'root.b']");
    let other = cluster.submit("--queue b", "exec sleep 3600");
    cluster.await_tasks(other, 1, "running");
    let jobs = [(); 5].map(|()| cluster.submit("--queue a", &until_exists("go")));
    cluster.await_tasks(jobs[1], 1, "running");

    assert!(cluster.apply_queues("[queue.'root.b']").contains("draining  root.a"));
    cluster.ok(&format!("cancel {}", jobs[4]));
    let queue = cluster.queue("root.a");
    assert_eq!(json!([queue["draining"], queue["running"], queue["waiting"]]), json!([true, 2, 2]));
    cluster.output("submit --queue a -- true").refused(&["root.a", "being removed"]);

    cluster.home.touch("go");
    for job in &jobs[..4] {
        cluster.wait(*job);
    }
    eventually("the queue is gone", || cluster.queue("root.a").is_null());
    assert_eq!(cluster.status(jobs[0])["queue"], "root.a");
    let task = cluster.task(other);
    assert_eq!(json!([task["state"], task["attempt"]]), json!(["running", 1]));
}

#[test]
fn huge_quantities_are_refused_and_never_wrap_round() {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", "--resources cpu=8,memory=8Gi,licence=8");
    let file = "[queue.'root.default']\nmax = { licence = 4 }";
    cluster.apply_queues(file);

    let huge = format!("submit --count 2 --resource licence={} -- true", i64::MAX);
    cluster.output(&huge).refused(&["licence", "too large"]);
    assert_eq!(cluster.json("jobs --all"), json!([]));
    cluster.assert_idle();

    cluster.home.write("huge.toml", "[queue.'root.default']\nmax = { cpu = '1E' }");
    cluster.output("queues apply huge.toml").refused(&["huge.toml:2", "too large"]);
    assert_eq!(cluster.ok("queues export"), file);

    let job = cluster.submit("--count 2 --cpu 3 --resource licence=3", "exec sleep 3600");
    cluster.await_tasks(job, 1, "running");
    cluster.run("", "true").ok();
    assert_eq!(cluster.queue("root.default")["usage"]["licence"], 3);
}

#[test]
fn changes_to_pools_are_listed_and_unknown_names_get_a_warning() {
    let cluster = Cluster::start(1, "");
    let file =
        "queue.default.pool.gup.max.cpu = 1\npool.gpu = { provider = 'clowd', max_nodes = 1, node.cpu = 8 }";
    cluster.home.write("pools.toml", file);
    let first = cluster.call("queues apply pools.toml").output();
    assert!(first.stdout.contains("changed   pool gpu"), "{first:?}");
    first.says(&["no provider clowd", "in pool gup, which has no node", "pool gpu has no memory"]);
    cluster.call("queues apply pools.toml").output().says(&["nothing differs"]);
}

#[test]
fn a_dry_run_lists_the_changes_and_makes_none() {
    let cluster = Cluster::start(1, "");
    let before = cluster.ok("queues export");
    cluster.home.write("new.toml", "[queue.'root.new']");
    let changes = cluster.json("queues apply new.toml --dry-run");
    assert_eq!(json!([changes["added"], changes["removed"]]), json!([["root.new"], ["root.default"]]));
    assert_eq!(cluster.ok("queues export"), before);
    assert!(cluster.queue("root.new").is_null());
}
