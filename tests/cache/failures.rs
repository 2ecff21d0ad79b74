//! Tasks get the right bytes although servers and agents die, and copies are damaged.

use super::{MIB, checksum, copy_on, make_unreadable, random_file, submit, times, with_script};
use crate::harness::{Cluster, Stall, eventually};

const PRINT_SUM: &str = "sha256sum < data | cut -c -64";

fn damage(cluster: &Cluster, path: &str) {
    cluster
        .home
        .sh(&format!("chmod u+w {path}; echo rotten bytes | dd of={path} bs=1 seek=1500000 conv=notrunc"));
}

#[test]
fn the_leader_dies_right_after_an_upload_and_a_copy_is_then_damaged() {
    let mut cluster = Cluster::start(3, "");
    let sum = random_file(&cluster, "data", 3 * MIB);
    let leader = cluster.leader();
    let job = submit(&cluster, "--file data", PRINT_SUM);
    cluster.kill(&leader);

    let next = cluster.leader();
    let has_copy = |cluster: &Cluster, server: &str| checksum(cluster, &copy_on(server, &sum)) == sum;
    eventually("both survivors have a copy", || {
        cluster.servers().iter().filter(|name| **name != leader).all(|name| has_copy(&cluster, name))
    });
    // The leader's copy is damaged, since a node asks the leader for the blob.
    damage(&cluster, &copy_on(&next, &sum));
    cluster.add_agent("n1", &format!("--servers {}", cluster.address(&next)));
    cluster.wait(job);
    assert_eq!(cluster.ok(&format!("logs {job}")).trim_end(), sum);
    eventually("the copy is repaired", || has_copy(&cluster, &next));
    eventually("the repair is counted", || cluster.metric(&next, "allot_cache_repairs_total") >= 1.0);
}

#[test]
fn neither_a_passing_read_error_nor_damage_deletes_the_last_copy() {
    let cluster = Cluster::start(1, "");
    let [flaky, rotten] = ["flaky", "rotten"].map(|name| random_file(&cluster, name, 2 * MIB));
    cluster.ok("cache put flaky rotten");

    let heal = make_unreadable(&cluster, "s1", &flaky);
    let get = cluster.call(&format!("cache get {flaky} got")).spawn();
    eventually("a read has failed", || cluster.home.read("s1/log").contains("cannot read blob"));
    heal();
    get.finish().ok();
    assert_eq!(checksum(&cluster, "got"), flaky);

    damage(&cluster, &copy_on("s1", &rotten));
    cluster.output(&format!("cache get {rotten} got")).refused(&["lost or damaged"]);
    assert!(cluster.home.path(&copy_on("s1", &rotten)).exists());
    assert_eq!(checksum(&cluster, "got"), flaky);
    cluster.ok("cache put rotten");
    assert_eq!(checksum(&cluster, &copy_on("s1", &rotten)), rotten);
}

#[test]
fn a_server_that_missed_an_upload_gets_its_copy() {
    let mut cluster = Cluster::start(3, "");
    let absent = cluster.followers().remove(0);
    cluster.kill(&absent);
    let sum = random_file(&cluster, "data", MIB + 1);
    cluster.ok("cache put data");
    cluster.restart(&absent);
    eventually("it has a copy", || checksum(&cluster, &copy_on(&absent, &sum)) == sum);
}

#[test]
fn an_upload_outlives_its_server() {
    let mut cluster = Cluster::start(3, "").with_agents(1, 1);
    let sum = random_file(&cluster, "data", 5 * MIB);
    let leader = cluster.leader();
    let stall = Stall::after(5 * MIB / 2, &cluster.address(&leader));
    let others: Vec<_> = cluster.followers().iter().map(|name| cluster.address(name)).collect();
    let client = cluster.with_env("ALLOT_SERVERS", &format!("{},{}", stall.address, others.join(",")));
    let run = client.call("run --file data -- sh -c").args([PRINT_SUM]).spawn();
    eventually("half is sent", || stall.is_reached());
    cluster.kill(&leader);
    drop(stall);
    assert_eq!(run.finish().ok().trim_end(), sum);
}

#[test]
fn files_outlive_a_restart_of_servers_and_agents() {
    let mut cluster = Cluster::with_cpus(1);
    let sum = random_file(&cluster, "data", MIB);
    with_script(&cluster, "run --file data", "true");
    cluster.kill("n1");
    cluster.restart_servers();
    cluster.restart("n1");
    assert_eq!(with_script(&cluster, &format!("run --file sha256:{sum}#data"), PRINT_SUM).trim_end(), sum);
    assert_eq!(times(&cluster, "n1", "downloaded", &sum), 1);
}

#[test]
fn tasks_race_for_the_same_files_and_one_is_cancelled_in_mid_download() {
    let mut cluster = Cluster::start(3, "");
    let sums = ["a", "b", "c"].map(|name| random_file(&cluster, name, 2 * MIB));
    let jobs =
        [(); 5].map(|()| submit(&cluster, "--file a --file b --file c", "sha256sum a b c | cut -c -64"));
    // While only a dead server has the last file, its download cannot end.
    let copies = cluster.servers().into_iter().map(|server| copy_on(&server, &sums[2])).collect::<Vec<_>>();
    eventually("each server has it", || copies.iter().all(|copy| cluster.home.path(copy).exists()));
    let queue_or_node = cluster.followers().remove(0);
    cluster.kill(&queue_or_node);
    let others = copies.into_iter().filter(|copy| !copy.starts_with(&queue_or_node)).collect::<Vec<_>>();
    cluster.home.sh(&format!("rm {}", others.join(" ")));
    cluster.add_agent("n1", "--resources cpu=5,memory=64Gi");
    for job in &jobs {
        cluster.await_tasks(*job, 1, "running");
    }
    cluster.ok(&format!("cancel {}", jobs[0]));
    cluster.await_tasks(jobs[0], 1, "cancelled");
    cluster.restart(&queue_or_node);

    for job in &jobs[1..] {
        cluster.wait(*job);
        assert_eq!(cluster.ok(&format!("logs {job}")), sums.join("\n") + "\n");
    }
    assert_eq!(sums.map(|sum| times(&cluster, "n1", "downloaded", &sum)), [1, 1, 1]);
}
