//! A server whose files are damaged stops and says why. It never serves wrong data.

use std::fs;

use crate::harness::{Cluster, eventually};

/// Damages each file of a single server in so many places, one at a time. Each time, the server must either
/// refuse to start or still have every job.
fn damage_every_file(places: usize, jobs: usize, padding: usize) {
    let mut cluster = Cluster::start(1, &format!("--snapshot-after {}", jobs * padding * 2 / 3));
    let submit =
        |cluster: &Cluster| cluster.submit(&format!("--env PADDING={}", "x".repeat(padding)), "true");
    for _ in 0..jobs {
        submit(&cluster);
    }
    eventually("there is a snapshot", || cluster.home.path("s1/data/snapshot").exists());
    // sled writes its index only when it opens.
    cluster.restart_servers();
    for _ in 0..5 {
        submit(&cluster);
    }
    let whole = cluster.list("jobs");
    cluster.kill("s1");
    cluster.home.sh("mv s1/data intact");

    for file in cluster.home.sh("cd intact; find . -type f -size +0 | cut -c 3-").lines() {
        let intact = fs::read(cluster.home.path(&format!("intact/{file}"))).unwrap();
        // sled fills the unused part of its file with one repeated byte.
        let used = intact.iter().rposition(|byte| Some(byte) != intact.last()).unwrap() + 1;
        let places = if file == "log/db" { places } else { places.div_ceil(4) };
        let damaged = (0..places).map(|place| used * (2 * place + 1) / (2 * places)).flat_map(|at| {
            let mut flipped = intact.clone();
            flipped[at] ^= 1 << (at % 8);
            [(format!("flipped at {at}"), flipped), (format!("cut at {at}"), intact[..at].to_vec())]
        });
        let mut refusals = 0;
        for (how, bytes) in damaged {
            cluster.home.sh("rm -rf s1/data; cp -r intact s1/data");
            fs::write(cluster.home.path(&format!("s1/data/{file}")), bytes).unwrap();
            match cluster.try_restart("s1") {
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
    damage_every_file(4, 6, 2000);
}

#[test]
#[ignore = "slow"]
fn damage_in_hundreds_of_places_never_gives_wrong_data() {
    damage_every_file(60, 10, 2000);
    // This log spans several of sled's segments.
    damage_every_file(24, 60, 100_000);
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
        .try_restart("s1")
        .unwrap_err()
        .exits(1)
        .refused(&["s1/data/log is damaged, or its disk has failed"]);
}
