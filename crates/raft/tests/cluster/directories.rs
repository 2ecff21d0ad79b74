use std::fs;
use std::path::Path;
use std::time::Duration;

use allot_raft::{ClusterId, OpenError};

use crate::harness::{Server, cluster, cluster_with, eventually};

async fn refusal(server: &mut Server) -> String {
    let error = server.start().await.unwrap_err().to_string();
    error.replace(server.config.dir.to_str().unwrap(), "DIR")
}

#[tokio::test]
async fn a_directory_serves_one_replica_at_a_time() {
    let mut first = Server::started("a").await;
    let mut second = Server::new("a");
    let id = first.replica().me().id;
    second.config.dir = first.config.dir.clone();
    assert_eq!(refusal(&mut second).await, "DIR is locked by another process");

    first.drop_replica();
    eventually("a dropped replica to let go", async || second.start().await.ok()).await;
    assert_eq!(second.replica().me().id, id);
}

#[tokio::test]
async fn a_directory_of_another_server_or_cluster_is_refused() {
    let mut server = cluster(1).await.remove(0);
    let cluster = server.replica().cluster().unwrap();
    let config = server.config.clone();
    server.stop().await;

    server.config.name = "other".into();
    assert_eq!(refusal(&mut server).await, "DIR belongs to server s0, not other");
    server.config = config;
    server.config.cluster = Some(ClusterId(1));
    assert_eq!(refusal(&mut server).await, format!("DIR belongs to cluster {cluster}, not 0000000000000001"));
    server.config.cluster = cluster.to_string().parse().ok();
    server.start().await.unwrap();
}

#[tokio::test]
async fn a_damaged_directory_is_refused_and_left_as_it_is() {
    let mut server = cluster_with(1, |config| config.snapshot_after_bytes = 1000).await.remove(0);
    let dir = server.config.dir.clone();
    // A server has purged its log for one snapshot before it takes the next.
    for size in [2_000, 8_000] {
        eventually("snapshots", async || {
            server.write(vec![7; 500]).await;
            dir.join("snapshot").metadata().ok().filter(|file| file.len() > size)
        })
        .await;
    }
    let whole = server.read().await.proposals;
    server.stop().await;

    let edit = |file: &Path, edit: fn(&mut Vec<u8>)| {
        let mut bytes = fs::read(file).unwrap();
        edit(&mut bytes);
        Some(bytes)
    };
    let identity = dir.join("identity.toml");
    let snapshot = dir.join("snapshot");
    let aside = dir.join("aside");
    for (file, contents, expected) in [
        (&identity, Some(b"format = 2".into()), "DIR/identity.toml has format version 2, which"),
        (&identity, edit(&identity, |bytes| bytes.truncate(20)), "DIR/identity.toml is damaged"),
        (&identity, None, "DIR is damaged: it has a log but no identity.toml"),
        (
            &snapshot,
            edit(&snapshot, |bytes| bytes[1500] ^= 1),
            "DIR/snapshot is damaged: it fails its checksum",
        ),
        (&snapshot, None, "DIR is damaged: its snapshot is missing"),
        (&dir.join("log"), None, "DIR is damaged: its log is missing"),
        (&dir.join("log/db"), Some(Vec::new()), "DIR/log is damaged"),
    ] {
        fs::rename(file, &aside).unwrap();
        if let Some(contents) = contents {
            fs::write(file, contents).unwrap();
        }
        let error = refusal(&mut server).await;
        assert!(error.starts_with(expected), "{error}");
        if file.ends_with("db") {
            continue;
        }
        fs::rename(&aside, file).unwrap();
        server.start().await.unwrap();
        assert!(server.view().proposals == whole);
        server.stop().await;
    }
}

#[tokio::test]
async fn timings_that_cannot_work_are_refused() {
    let mut server = Server::new("a");
    for (low, high) in [(60, 400), (400, 400), (400, 200)] {
        server.config.election_timeout = Duration::from_millis(low)..Duration::from_millis(high);
        assert!(matches!(server.start().await, Err(OpenError::Config(_))));
    }
    assert!(!server.config.dir.exists());
}
