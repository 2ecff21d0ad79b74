//! Blobs in an S3-compatible store.

use std::thread::sleep;
use std::time::Duration;

use crate::cache::{MIB, UPLOADED, checksum, random_file, stored, submit, with_script};
use crate::harness::{
    Client, Cluster, Port, S3Store, Signal, Stall, client_for_endpoint, eventually, until_exists,
};

const DOWNLOADED: &str = "allot_cache_downloaded_bytes_total";
const OUTAGE: Duration = Duration::from_secs(60);

fn total(cluster: &Cluster, metric: &str) -> u64 {
    cluster.servers().iter().map(|server| cluster.metric(server, metric)).sum::<f64>() as u64
}

/// Waits until the blobs are in S3, and no server has a copy of a file or an output. A piece of history that an
/// election kept from being committed stays on the disks for some minutes.
#[track_caller]
fn await_moved(cluster: &Cluster) {
    eventually("no server has a copy", || {
        let copies = cluster.home.sh("ls s?/data/blobs");
        cluster.list("cache ls").iter().all(|blob| !copies.contains(blob["sha256"].as_str().unwrap()))
            && total(cluster, "allot_store_blobs_to_move") == 0
    });
}

#[track_caller]
fn assert_gettable(client: &Client, sum: &str) {
    client.ok(&format!("cache get {sum} got"));
    assert_eq!(checksum(client, "got"), sum);
}

/// Runs a job that leaves a long log and an output, and waits until it is in the history.
fn archived_job(cluster: &Cluster) -> u64 {
    let job = submit(cluster, "--output out", "seq 300000 | tee out");
    cluster.wait(job);
    eventually("the job is archived", || total(cluster, "allot_history_jobs") > 0);
    job
}

#[track_caller]
fn assert_results(client: &Client, job: u64) {
    let expected = client.home.sh("seq 300000");
    assert!(client.ok(&format!("logs {job}")) == expected);
    client.ok(&format!("fetch {job} fetched"));
    assert!(client.home.read("fetched/0/out") == expected);
    client.home.sh("rm -r fetched");
}

#[test]
fn a_cluster_whose_store_does_not_answer_works_from_its_disks() {
    let nowhere = Port::reserve();
    let cluster =
        Cluster::start_with(client_for_endpoint(&nowhere.to_string()), 1, S3Store::FLAG).with_agents(1, 1);
    let sum = random_file(&cluster, "data", 2 * MIB);
    assert!(with_script(&cluster, "run --file data", "sha256sum data").starts_with(&sum));
    eventually("that is reported", || {
        cluster.metric("s1", "allot_store_blobs_to_move") > 0.0
            && cluster.metric("s1", "allot_store_failures_total") > 0.0
    });
    cluster.output("server --store /mnt/blobs").refused(&["s3://BUCKET/PREFIX"]);
}

#[test]
#[ignore = "needs SeaweedFS"]
fn blobs_live_in_s3_and_nodes_fetch_them_from_there() {
    let store = S3Store::start();
    let flags = format!("{} --keep-jobs-for 1s", S3Store::FLAG);
    let mut cluster = Cluster::start_with(store.client(), 3, &flags);
    eventually("the version has risen", || cluster.json("cluster status")["version"] == 2);
    let node =
        cluster.user("n1 --node").with_env("AWS_ACCESS_KEY_ID", "").with_env("AWS_SECRET_ACCESS_KEY", "");
    cluster.add_agent_of(&node, "n1", "");
    // For a file of 16 MiB or more the client makes a second connection, which the proxy below would not relay.
    let sums = [("large", 14 * MIB + 1), ("small", 100), ("empty", 0)]
        .map(|(name, size)| random_file(&cluster, name, size));

    // A new store is slow to take its first object, and until then uploads go by way of the disks.
    cluster.ok("cache put small empty");
    await_moved(&cluster);

    // The upload loses its connection, and goes on through another server.
    let stall = Stall::after(9 * MIB, &cluster.address("s1"));
    let client = cluster.with_env("ALLOT_SERVERS", &format!("{},{}", stall.address, cluster.address("s2")));
    let put = client.call("cache put large").spawn();
    eventually("a part is sent", || stall.is_reached());
    assert_eq!(cluster.home.sh("find s?/data/blobs -type f -size +1M"), "");
    drop(stall);
    put.finish().ok();
    assert!(total(&cluster, UPLOADED) < 20 * MIB);
    await_moved(&cluster);

    let run = |cluster: &Cluster, flags: &str| {
        let line = format!("run --file large --file small --file empty {flags}");
        assert_eq!(
            with_script(cluster, &line, "sha256sum large small empty | cut -c -64"),
            sums.join("\n") + "\n"
        );
    };
    run(&cluster, "");
    assert_eq!(total(&cluster, DOWNLOADED), 0);

    // This node's way to the store leads to a closed port.
    let closed = Port::reserve();
    let cut_off = cluster.with_env("HTTP_PROXY", &format!("http://{closed}"));
    cluster.add_agent_of(&cut_off, "n2", "--pool cut-off");
    run(&cluster, "--pool cut-off");
    assert!(total(&cluster, DOWNLOADED) > 14 * MIB);

    let job = archived_job(&cluster);
    await_moved(&cluster);
    cluster.restart_servers();
    assert_results(&cluster, job);

    for (name, sum) in ["large", "small"].iter().zip(&sums) {
        assert!(store.write(&store.objects(&cluster, sum)[0], "rotten"));
        let s1 = cluster.through("s1");
        s1.output(&format!("cache get {sum} got")).refused(&["lost or damaged"]);
        s1.ok(&format!("cache put {name}"));
        assert_gettable(&cluster, sum);
        cluster.ok(&format!("cache rm {sum}"));
        eventually("its objects are deleted", || store.objects(&cluster, sum).is_empty());
    }
}

#[test]
#[ignore = "needs SeaweedFS"]
fn a_running_cluster_moves_to_s3_once_every_server_has_the_setting() {
    let store = S3Store::start();
    let mut cluster = Cluster::start_with(store.client(), 3, "--keep-jobs-for 1s").with_agents(1, 2);
    let sum = random_file(&cluster, "data", 3 * MIB);
    cluster.ok("cache put data");
    let old = archived_job(&cluster);
    // Half of the tasks end only once every server has been restarted.
    let script = format!(
        "[ $ALLOT_TASK_INDEX -lt 6 ] || {}; head -c 1500000 /dev/urandom > out; sha256sum data out | cut -c -64",
        until_exists(cluster.home.path("restarted").to_str().unwrap())
    );
    let busy = submit(&cluster, "--count 12 --file data --output out", &script);

    let with_store = format!("server {} ", S3Store::FLAG);
    for server in cluster.servers() {
        if server == "s3" {
            cluster.ok("cluster transfer s1");
            eventually("the leader waits", || {
                cluster.home.read("s1/log").contains("s3 is down, or does not reach")
            });
            assert!(store.objects(&cluster, "").is_empty());
            assert!(cluster.servers().iter().all(|server| stored(&cluster, server) > 0));
        }
        cluster.stop(&server);
        cluster.replace_flag(&server, "server ", &with_store);
        cluster.try_restart(&server).unwrap();
    }
    cluster.home.touch("restarted");
    cluster.wait(busy);
    await_moved(&cluster);
    cluster.restart_servers();
    assert_gettable(&cluster, &sum);
    assert_results(&cluster, old);
    assert_sweep_is_whole(&cluster, busy, 12);
    assert_eq!(cluster.json("cluster verify")["agree"], true);

    cluster.kill("s2");
    cluster.replace_flag("s2", &with_store, "server ");
    let output = cluster.try_restart("s2").err().unwrap_or_else(|| cluster.await_exit("s2"));
    output.exits(1).says(&["give this server the same `store`"]);
}

/// Checks that each task succeeded at its first attempt, and that its `out` has the checksum that it printed last.
#[track_caller]
fn assert_sweep_is_whole(cluster: &Cluster, job: u64, count: usize) {
    let tasks = cluster.tasks(job);
    assert_eq!(tasks.len(), count);
    assert!(tasks.iter().all(|task| task["state"] == "succeeded" && task["attempt"] == 1), "{tasks:?}");
    cluster.ok(&format!("fetch {job} sweep"));
    for index in 0..count {
        let log = cluster.ok(&format!("logs {job} --task {index}"));
        assert_eq!(log.lines().last(), Some(&*checksum(cluster, &format!("sweep/{index}/out"))));
    }
    cluster.home.sh("rm -r sweep");
}

#[test]
#[ignore = "needs SeaweedFS"]
fn a_restored_cluster_shares_the_prefix_with_the_old_one() {
    let store = S3Store::start();
    let flags = format!("{} --keep-jobs-for 1s", S3Store::FLAG);
    let old = Cluster::start_with(store.client(), 1, &flags).with_agents(1, 1);
    let sums = ["one", "two"].map(|name| random_file(&old, name, 2 * MIB));
    old.ok("cache put one two");
    let job = archived_job(&old);
    await_moved(&old);
    old.ok("cluster backup allot.tar");

    let new = Cluster::start_with(store.client(), 1, &flags);
    let on_disks = Cluster::start(1, "");
    for restored in [&new, &on_disks] {
        restored.ok(&format!("cluster restore {}", old.home.path("allot.tar").display()));
        assert_results(restored, job);
    }
    for (cluster, other, sum) in [(&old, &new, &sums[0]), (&new, &old, &sums[1])] {
        eventually("it has objects", || !store.objects(cluster, sum).is_empty());
        cluster.ok(&format!("cache rm {sum}"));
        eventually("they are deleted", || store.objects(cluster, sum).is_empty());
        assert_gettable(other, sum);
    }
}

/// During the outage, tasks start with inputs that are only in the store, and end with outputs and logs.
fn outlast(stop: impl Fn(&mut S3Store), start: impl Fn(&mut S3Store)) {
    let mut store = S3Store::start();
    let flags = format!("{} --keep-jobs-for 1s", S3Store::FLAG);
    let mut cluster = Cluster::start_with(store.client(), 3, &flags).with_agents(1, 2);
    let sum = random_file(&cluster, "data", 3 * MIB);
    cluster.home.sh("seq 4 > list");
    let old = archived_job(&cluster);
    let script = "head -c 2500000 /dev/urandom > out; seq 20000; sha256sum out | cut -c -64; sleep 0.5";
    let running = submit(&cluster, "--count 40 --file data --output out", script);
    let late = submit(
        &cluster,
        "--pool late --each-line list --file data --output out",
        "cp data out; sha256sum out | cut -c -64",
    );
    eventually("the sweep is under way", || {
        cluster.status(running)["tasks"]["succeeded"].as_u64() >= Some(4)
    });

    stop(&mut store);
    cluster.add_agent("n2", "--pool late");
    let fresh = random_file(&cluster, "fresh", 2 * MIB);
    cluster.ok("cache put fresh");
    sleep(OUTAGE);
    assert_eq!(cluster.status(late)["tasks"]["succeeded"], 0);
    start(&mut store);

    for (job, count) in [(running, 40), (late, 4)] {
        cluster.wait(job);
        await_moved(&cluster);
        assert_sweep_is_whole(&cluster, job, count);
    }
    assert_results(&cluster, old);
    assert_gettable(&cluster, &sum);
    assert_gettable(&cluster, &fresh);
    assert_eq!(cluster.metric("s1", "allot_cache_damaged_copies_total"), 0.0);
}

#[test]
#[ignore = "needs SeaweedFS, and takes two minutes"]
fn no_task_fails_while_the_store_is_dead_for_a_minute() {
    outlast(S3Store::kill, S3Store::restart);
}

#[test]
#[ignore = "needs SeaweedFS, and takes two minutes"]
fn no_task_fails_while_the_store_is_frozen_for_a_minute() {
    outlast(|store| store.signal(Signal::STOP), |store| store.signal(Signal::CONT));
}
