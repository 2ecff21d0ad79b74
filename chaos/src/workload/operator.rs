//! What an admin does meanwhile: changing the queues, draining nodes and comparing replicas.

use anyhow::{Result, ensure};
use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::Value;

use super::Workload;
use crate::history::{Call, Reply};
use crate::rig::{BALANCER, NODES, retry};

impl Workload {
    pub(super) async fn change_queues(&self, mut rng: StdRng) -> Result<()> {
        let caller = self.caller("queues".into(), BALANCER)?;
        let mut version = 1;
        while self.pause(rng.random_range(2000..9000)).await {
            version += 1;
            caller.apply_queues(version, rng.random_range(2..=4)).await;
        }
        Ok(())
    }

    pub(super) async fn drain_nodes(&self, mut rng: StdRng) -> Result<()> {
        let done = |succeeded: bool, _: &[u8]| succeeded.then_some(Reply::Done);
        while self.pause(rng.random_range(20_000..50_000)).await {
            let node = NODES[rng.random_range(0..NODES.len())];
            let drain = format!("nodes drain {node} --deadline 2s");
            let resume = format!("nodes resume {node}");
            self.admin.command(Call::Drain(node.into()), &drain, done).await;
            self.pause(rng.random_range(1000..6000)).await;
            let resumed = retry(async || {
                let reply = self.admin.command(Call::Resume(node.into()), &resume, done).await;
                ensure!(reply == Reply::Done, "{reply:?}");
                Ok(())
            });
            self.rig.require("a drained node resumes", resumed.await);
        }
        Ok(())
    }

    pub(super) async fn compare_replicas(&self, mut rng: StdRng) -> Result<()> {
        while self.pause(rng.random_range(5000..15_000)).await {
            self.verify().await;
        }
        Ok(())
    }

    pub async fn verify(&self) -> Reply {
        // The command fails if a server is down, but still prints the other servers' digests.
        let read = |_, json: &[u8]| {
            let report: Value = serde_json::from_slice(json).ok()?;
            let digest =
                |server: &Value| Some((server["name"].as_str()?.into(), server["digest"].as_str()?.into()));
            Some(Reply::Digests(report["servers"].as_array()?.iter().filter_map(digest).collect()))
        };
        self.admin.command(Call::Verify, "cluster verify --json", read).await
    }
}
