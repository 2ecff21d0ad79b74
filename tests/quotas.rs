//! Users' quotas in the blob store.

use crate::harness::{Client, Cluster, Output, eventually};

/// Runs a job whose output has this many KiB, which do not compress.
#[track_caller]
fn produce(client: &Client, kib: u32) -> u64 {
    let call = client.call("submit --output out").args(["--", "sh", "-c"]);
    let job = call.args([format!("head -c {kib}K /dev/urandom > out")]).output().ok();
    job.trim_end().parse().unwrap()
}

#[track_caller]
fn pin(client: &Client, name: &str, kib: u32) -> Output {
    client.home.sh(&format!("head -c {kib}K /dev/urandom > {name}"));
    client.output(&format!("cache put {name}"))
}

#[test]
fn a_user_over_quota_is_told_what_to_delete_and_nobody_else_is_affected() {
    let cluster = Cluster::start(1, "--cache-limit 4Mi").with_agents(1, 2);
    let [ana, bo] = ["ana", "bo"].map(|user| cluster.user(user));
    pin(&ana, "small", 600).ok();
    pin(&ana, "large", 600).refused(&["over the quota of 1"]);

    // Work that was accepted is finished, although its result passes the quota.
    let job = produce(&ana, 900);
    ana.wait(job);
    let delete = format!("allot update {job} --keep 0s");
    ana.output("submit -- true").refused(&["ana", "over the quota", &delete, "allot cache rm"]);
    assert_eq!(ana.json("quota")["largest"][0]["job"], job);
    assert!(cluster.ok("cache ls").contains("ana"));
    bo.wait(produce(&bo, 100));
    ana.ok(&format!("fetch {job} fetched"));

    ana.ok(&delete["allot ".len()..]);
    assert!(ana.json("quota")["users"][0]["used"].as_u64() < Some(700 << 10));
    ana.ok("submit -- true");
    ana.output(&format!("fetch {job} again")).refused(&["expired"]);
    assert_eq!(ana.status(job)["state"], "succeeded");
}

#[test]
fn a_refusal_names_the_live_job_that_fills_the_quota() {
    let cluster = Cluster::start(1, "--cache-limit 4Mi");
    let ana = cluster.user("ana");
    ana.home.sh("head -c 600K /dev/urandom > a; head -c 600K /dev/urandom > b");
    ana.ok("submit --file a -- true");
    ana.output("submit --file b -- true").refused(&["allot update 1 --keep 0s && allot cancel 1"]);
    ana.ok("cancel 1");
    ana.ok("submit --file b -- true");
}

#[test]
fn outputs_wait_on_the_node_while_the_store_is_full() {
    let cluster = Cluster::start(1, "--cache-limit 2Mi").with_agents(1, 2);
    let ana = cluster.user("ana");
    let pinned = pin(&cluster, "filler", 1900).ok();
    let nearly_full = || cluster.metric("s1", "allot_store_nearly_full") == 1.0;
    eventually("the store is reported as nearly full", nearly_full);

    let job = produce(&ana, 300);
    eventually("the task says why it waits", || {
        ana.output(&format!("logs {job}")).stderr.contains("waiting on this node")
    });
    assert_eq!(ana.status(job)["state"], "running");
    cluster.ok(&format!("cache rm {}", pinned.split_whitespace().next().unwrap()));
    ana.wait(job);
    ana.ok(&format!("fetch {job} fetched"));
    assert_eq!(ana.home.sh("cat $(find fetched -name out) | wc -c").trim(), (300 << 10).to_string());
}
