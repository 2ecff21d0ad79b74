//! A server whose disk is full, or whose files are damaged, stops and says why. It never serves wrong data.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::harness::{Cluster, eventually};

/// Spoils each of a lone server's files in so many places, one at a time. The server must refuse to start, or be whole.
fn spoil_every_file(places: usize, jobs: usize, padding: usize) {
    let mut cluster = Cluster::start(1, &format!("--snapshot-after {}", jobs * padding * 2 / 3));
    let submit =
        |cluster: &Cluster| cluster.submit(&format!("--env PADDING={}", "x".repeat(padding)), "true");
    (0..jobs).for_each(|_| _ = submit(&cluster));
    eventually("there is a snapshot", || cluster.home.path("s1/data/snapshot").exists());
    // sled writes its index only when it opens.
    cluster.restart_servers();
    (0..5).for_each(|_| _ = submit(&cluster));
    let whole = cluster.list("jobs");
    cluster.kill("s1");
    cluster.home.sh("mv s1/data sound");

    for file in cluster.home.sh("cd sound; find . -type f -size +0 | cut -c 3-").lines() {
        let sound = fs::read(cluster.home.path(&format!("sound/{file}"))).unwrap();
        // sled fills what it has not used yet with one byte.
        let used = sound.iter().rposition(|byte| Some(byte) != sound.last()).unwrap() + 1;
        let places = if file == "log/db" { places } else { places.div_ceil(4) };
        let spoiled = (0..places).map(|place| used * (2 * place + 1) / (2 * places)).flat_map(|at| {
            let mut flipped = sound.clone();
            flipped[at] ^= 1 << (at % 8);
            [(format!("flipped at {at}"), flipped), (format!("cut at {at}"), sound[..at].to_vec())]
        });
        let mut refusals = 0;
        for (how, bytes) in spoiled {
            cluster.home.sh("rm -rf s1/data; cp -r sound s1/data");
            fs::write(cluster.home.path(&format!("s1/data/{file}")), bytes).unwrap();
            match cluster.try_revive("s1") {
                Ok(()) => {
                    assert!(cluster.list("jobs") == whole, "{file}, {how}, gave other jobs");
                    cluster.kill("s1");
                }
                Err(output) => {
                    let named = format!("s1/data/{}", file.split('/').next().unwrap());
                    output.exits(1).refused(&[&named]);
                    refusals += 1;
                }
            }
        }
        assert!(refusals > 0, "no damage to {file} was noticed");
    }
}

#[test]
fn a_damaged_file_is_named() {
    spoil_every_file(4, 6, 2000);
}

#[test]
#[ignore = "slow"]
fn damage_in_hundreds_of_places_never_gives_wrong_data() {
    spoil_every_file(60, 10, 2000);
    // This log spans several of sled's segments.
    spoil_every_file(24, 60, 100_000);
}

#[test]
fn damage_that_makes_sled_panic_is_named_too() {
    let mut cluster = Cluster::start(1, "");
    cluster.restart_servers();
    cluster.kill("s1");
    // sled's index begins with the log's length, and ends with its own length and its checksum.
    let index = cluster.home.path(cluster.home.sh("ls s1/data/log/snap.*").trim_end());
    let mut bytes = fs::read(&index).unwrap();
    bytes[3] ^= 1;
    let checksum = crc32fast::hash(&bytes[..bytes.len() - 12]);
    *bytes.last_chunk_mut().unwrap() = checksum.to_le_bytes();
    fs::write(index, bytes).unwrap();
    cluster
        .try_revive("s1")
        .unwrap_err()
        .exits(1)
        .refused(&["s1/data/log is damaged, or its disk has failed"]);
}

/// A small file system in place of a server's directory.
struct SmallDisk(PathBuf);

impl SmallDisk {
    /// `None`, with a word of why, where nothing may be mounted.
    fn under(cluster: &mut Cluster, server: &str) -> Option<Self> {
        let dir = cluster.home.path(&format!("{server}/data"));
        cluster.kill(server);
        cluster.home.sh(&format!("cp -r {server}/data {server}/moved; rm -r {server}/moved/blobs"));
        let mount = Command::new("mount").args(["-t", "tmpfs", "-o", "size=64m", "tmpfs"]).arg(&dir).output();
        if !mount.is_ok_and(|mount| mount.status.success()) {
            eprintln!("A full disk was NOT tested: mounting a tmpfs needs root.");
            return None;
        }
        let disk = Self(dir);
        cluster.home.sh(&format!("cp -r {server}/moved/. {server}/data"));
        cluster.try_revive(server).unwrap();
        Some(disk)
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
#[ignore = "needs root"]
fn a_full_disk_stops_its_server_which_recovers_once_there_is_room() {
    // With small snapshots, it is one of them that finds the disk full.
    for (flags, file) in [("", "data/log"), ("--snapshot-after 4Ki", "data/snapshot")] {
        let mut cluster = Cluster::start(3, flags);
        let server = cluster.leader();
        let Some(disk) = SmallDisk::under(&mut cluster, &server) else { return };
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
        cluster.try_revive(&server).unwrap();
        assert_eq!(cluster.through(&server).list("jobs").len(), jobs + 1);
    }
}

#[test]
#[ignore = "needs root"]
fn a_lone_server_with_a_full_disk_keeps_all_that_it_acknowledged() {
    let mut cluster = Cluster::start(1, "");
    let Some(disk) = SmallDisk::under(&mut cluster, "s1") else { return };
    disk.fill();
    let hasty = cluster.with_env("ALLOT_RETRY_FOR", "1s");
    let line = "submit --env PADDING=";
    let submit = || hasty.output(&format!("{line}{} -- true", "x".repeat(100_000)));
    let mut acknowledged = Vec::new();
    eventually("the server stops", || {
        acknowledged.extend(submit().stdout.trim_end().parse::<u64>());
        cluster.has_ended("s1")
    });
    cluster.await_exit("s1").exits(1).says(&["s1/data/log", "No space left on device"]);
    cluster.try_revive("s1").unwrap_err().exits(1).says(&["s1/data/log", "No space left on device"]);

    disk.free();
    cluster.try_revive("s1").unwrap();
    let kept: Vec<_> = cluster.list("jobs").iter().map(|job| job["id"].as_u64().unwrap()).collect();
    assert!(!acknowledged.is_empty() && acknowledged.iter().all(|job| kept.contains(job)));
}

#[test]
#[ignore = "needs root"]
fn a_file_that_would_starve_the_log_goes_to_other_servers_or_is_refused() {
    let mut cluster = Cluster::start(3, "");
    cluster.home.sh("head -c 50M /dev/zero > large; head -c 51M /dev/zero > larger; echo small > small");
    let Some(_first) = SmallDisk::under(&mut cluster, "s1") else { return };
    cluster.ok("cache put large");

    let Some(_second) = SmallDisk::under(&mut cluster, "s3") else { return };
    for server in cluster.servers() {
        cluster
            .through(&server)
            .output("cache put larger")
            .refused(&["too few servers have room", "data/blobs"]);
    }
    cluster.ok("cache put small");
}
