use std::fs;
use std::time::SystemTime;

use allot_raft::ClusterTime;

use crate::harness::{Server, cluster, eventually};

const DAY_MS: u64 = 86_400_000;

fn wall_clock_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

/// Restarts the servers as if their clocks had shown `time_ms` before a reboot, and reads the first one's time.
async fn restart_from(servers: &mut [Server], time_ms: Option<u64>) -> ClusterTime {
    for server in &mut *servers {
        server.stop().await;
        if let Some(time_ms) = time_ms {
            let text = format!("time_ms = {time_ms}\nunconfirmed = []\n");
            let checksum = crc32fast::hash(text.as_bytes());
            let file = server.config.dir.join("time.toml");
            fs::write(file, format!("{text}\n# Do not edit. CRC-32: {checksum:08x}\n")).unwrap();
        }
    }
    for server in &mut *servers {
        server.start().await.unwrap();
    }
    eventually("the time", async || servers[0].replica().clock().read()).await
}

#[tokio::test]
async fn a_long_downtime_delays_deletion_only_if_no_other_server_confirms_it() {
    let began = wall_clock_ms();
    let stopped = began - 8 * DAY_MS;
    let confirmed = restart_from(&mut cluster(2).await, Some(stopped)).await;
    assert!(confirmed.now_ms >= began && confirmed.deletion_ms == confirmed.now_ms, "{confirmed:?}");

    let mut alone = cluster(1).await;
    for time in [restart_from(&mut alone, Some(stopped)).await, restart_from(&mut alone, None).await] {
        assert!(time.now_ms >= began && time.deletion_ms < stopped + DAY_MS, "{time:?}");
    }
}

#[tokio::test]
async fn a_lone_server_does_not_go_back_with_its_clock() {
    let stopped = wall_clock_ms() + 8 * DAY_MS;
    let time = restart_from(&mut cluster(1).await, Some(stopped)).await;
    assert!(time.now_ms >= stopped && time.deletion_ms <= wall_clock_ms(), "{time:?}");
}
