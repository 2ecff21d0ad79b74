//! A server whose disk is full stops and says why, and keeps all that it acknowledged.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::cache::{MIB, checksum, listed, random_file, submit, use_once};
use crate::harness::{Cluster, eventually};

const CAPACITY: &str = "allot_store_capacity_bytes";

/// A small file system in place of a server's directory.
struct SmallDisk(PathBuf);

impl SmallDisk {
    /// Moves the server's data to a new tmpfs, and restarts the server there. It panics if nothing may be mounted.
    fn under(cluster: &mut Cluster, server: &str) -> Self {
        let dir = cluster.home.path(&format!("{server}/data"));
        cluster.kill(server);
        cluster.home.sh(&format!("cp -r {server}/data {server}/moved; rm -r {server}/moved/blobs"));
        cluster.home.sh(&format!("mount -t tmpfs -o size=64m tmpfs {server}/data"));
        let disk = Self(dir);
        cluster.home.sh(&format!("cp -r {server}/moved/. {server}/data"));
        cluster.try_restart(server).unwrap();
        disk
    }

    fn fill(&self) {
        let error = fs::write(self.0.join("filler"), vec![1; 64 << 20]).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    }

    fn free(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
#[ignore = "needs the right to mount"]
fn a_full_disk_stops_its_server_which_recovers_once_there_is_space() {
    // With frequent snapshots, a snapshot hits the full disk before the log does.
    for (flags, file) in [("", "data/log"), ("--snapshot-after 4Ki", "data/snapshot")] {
        let mut cluster = Cluster::start(3, flags);
        let server = cluster.leader();
        let disk = SmallDisk::under(&mut cluster, &server);
        disk.fill();
        let mut jobs = 0;
        eventually("the server stops", || {
            cluster.submit(&format!("--env PADDING={}", "x".repeat(100_000)), "true");
            jobs += 1;
            cluster.has_ended(&server)
        });
        cluster.await_exit(&server).exits(1).says(&[&format!("{server}/{file}"), "No space left on device"]);

        cluster.submit("", "true");
        disk.free();
        cluster.try_restart(&server).unwrap();
        assert_eq!(cluster.through(&server).list("jobs").len(), jobs + 1);
    }
}

#[test]
#[ignore = "needs the right to mount"]
fn a_lone_server_with_a_full_disk_keeps_all_that_it_acknowledged() {
    let mut cluster = Cluster::start(1, "");
    let disk = SmallDisk::under(&mut cluster, "s1");
    disk.fill();
    let impatient = cluster.with_env("ALLOT_RETRY_FOR", "1s");
    let line = "submit --env PADDING=";
    let submit = || impatient.output(&format!("{line}{} -- true", "x".repeat(100_000)));
    let mut acknowledged = Vec::new();
    eventually("the server stops", || {
        acknowledged.extend(submit().stdout.trim_end().parse::<u64>());
        cluster.has_ended("s1")
    });
    cluster.await_exit("s1").exits(1).says(&["s1/data/log", "No space left on device"]);
    cluster.try_restart("s1").unwrap_err().exits(1).says(&["s1/data/log", "No space left on device"]);

    disk.free();
    cluster.try_restart("s1").unwrap();
    let kept: Vec<_> = cluster.list("jobs").iter().map(|job| job["id"].as_u64().unwrap()).collect();
    assert!(!acknowledged.is_empty() && acknowledged.iter().all(|job| kept.contains(job)));
}

#[test]
#[ignore = "needs the right to mount"]
fn a_file_that_would_leave_the_log_no_space_goes_to_other_servers_or_is_refused() {
    let mut cluster = Cluster::start(3, "");
    cluster.home.sh("head -c 50M /dev/zero > large; head -c 15M /dev/zero > other; echo small > small");
    let _first = SmallDisk::under(&mut cluster, "s1");
    cluster.ok("cache put large");
    assert!(cluster.metric(&cluster.leader(), CAPACITY) > (64 * MIB) as f64);

    let _second = SmallDisk::under(&mut cluster, "s3");
    cluster.home.sh("for server in s1 s3; do head -c 36M /dev/zero > $server/data/filler; done");
    for server in cluster.servers() {
        cluster
            .through(&server)
            .output("cache put other")
            .refused(&["too few servers have room", "data/blobs"]);
    }
    cluster.ok("cache put small");
}

#[test]
#[ignore = "needs the right to mount"]
fn a_disk_that_is_smaller_than_the_cache_limit_is_the_limit() {
    let mut cluster = Cluster::with_cpus(1);
    let _disk = SmallDisk::under(&mut cluster, "s1");
    // A quarter of the disk is kept for the log.
    eventually("the capacity is the disk's", || {
        (40 * MIB..48 * MIB).contains(&(cluster.metric("s1", CAPACITY) as u64))
    });
    let produce = |mebibytes: u64| {
        let job = submit(&cluster, "--output out", &format!("head -c {mebibytes}M /dev/urandom > out"));
        cluster.wait(job);
        job
    };
    let first = produce(8);
    let sums = ["a", "b", "c", "d", "e"].map(|name| {
        let sum = random_file(&cluster, name, 10 * MIB);
        use_once(&cluster, name);
        sum
    });
    let kept = || sums.each_ref().map(|sum| !listed(&cluster, sum).is_null());
    assert_eq!(kept(), [false, false, true, true, true]);
    let second = produce(12);
    assert_eq!(kept(), [false, false, false, true, true]);

    // Nothing is evicted for a file that cannot fit.
    random_file(&cluster, "huge", 30 * MIB);
    cluster.output("cache put huge").refused(&["too few servers have room"]);
    assert_eq!(kept(), [false, false, false, true, true]);

    for left in [[false, false, false, false, true], [false; 5]] {
        cluster.home.sh("head -c 10M /dev/zero >> s1/data/filler");
        eventually("the log gets its space back", || kept() == left);
    }
    cluster.home.sh("head -c 8M /dev/zero >> s1/data/filler");
    eventually("the alert fires", || cluster.metric("s1", "allot_store_nearly_full") == 1.0);
    for job in [first, second] {
        cluster.ok(&format!("fetch {job} fetched-{job}"));
        assert!(!checksum(&cluster, &format!("fetched-{job}/0/out")).is_empty());
    }
}
