//! Faults of disks, and the membership changes that repair them.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use rustix::process::Signal;
use tokio::time::{Instant, sleep, timeout};

use super::Injection;
use crate::rig::SERVERS;

/// How long disks take no writes before a power loss. Anything acknowledged in this time cannot have been
/// flushed.
const STALL: Duration = Duration::from_millis(600);

impl Injection<'_> {
    pub(super) async fn cut_power(&self) -> Result<()> {
        let disks: Vec<_> = self.targets.iter().map(|name| &self.rig.disks[name]).collect();
        self.burst().await;
        let stalls = try_join_all(disks.iter().map(|disk| disk.stall())).await?;
        sleep(STALL).await;
        self.signal(Signal::KILL);
        try_join_all(disks.iter().zip(stalls).map(|(disk, stall)| disk.capture(stall))).await?;
        for name in &self.targets {
            self.rig.member(name).exited().await;
        }
        try_join_all(disks.iter().map(|disk| disk.revert())).await?;
        self.restart()
    }

    /// A full disk loses nothing, so the server must come back with its data once there is space.
    pub(super) async fn fill_disk(&self) -> Result<()> {
        let disk = &self.rig.disks[self.targets[0]];
        let server = self.rig.member(self.targets[0]);
        let end = Instant::now() + self.length;
        self.workload.burst();
        while Instant::now() < end {
            disk.fill()?;
            sleep(Duration::from_millis(200)).await;
        }
        // A server that has hit the full disk may still be exiting.
        server.kill().await;
        disk.free()?;
        self.restart()
    }

    pub(super) async fn wipe(&mut self) -> Result<()> {
        self.burst().await;
        self.replace(self.targets[0]).await
    }

    pub(super) async fn damage(&mut self) -> Result<()> {
        let name = self.targets[0];
        let server = self.rig.member(self.targets[0]);
        server.kill().await;
        self.detail = self.rig.disks[name].damage(&mut self.rng)?;
        server.start()?;
        if timeout(self.length, server.exited()).await.is_err() {
            self.detail += "; it ran on";
            self.workload.verify().await;
        }
        self.replace(name).await
    }

    /// Three servers grow to four and shrink again; five shrink to four and grow again.
    pub(super) async fn change_members(&mut self) -> Result<()> {
        let leaver = self.targets[0];
        let spare = SERVERS.into_iter().find(|name| !self.rig.voters.borrow().contains(name));
        self.detail = format!("leaves, and {} joins", spare.unwrap_or(leaver));
        if let Some(spare) = spare {
            self.replace(spare).await?;
        }
        if !self.has_lost_disk {
            self.workload.burst();
            self.change_membership(&format!("cluster remove {leaver}")).await;
        }
        if self.has_lost_disk {
            return Ok(());
        }
        self.rig.voters.send_modify(|voters| voters.retain(|name| *name != leaver));
        // A server that has been removed must do no harm while it still runs.
        sleep(self.length).await;
        self.rig.member(leaver).kill().await;
        if spare.is_none() { self.replace(leaver).await } else { Ok(()) }
    }

    /// Starts the server on an empty disk, and adds it to the cluster.
    async fn replace(&mut self, name: &'static str) -> Result<()> {
        self.rig.member(name).kill().await;
        self.rig.disks[name].wipe()?;
        self.rig.install_key(name)?;
        self.rig.member(name).start().context("on an empty disk")?;
        self.change_membership(&format!("cluster add {}", self.rig.url(name))).await;
        self.rig.voters.send_modify(|voters| {
            voters.retain(|voter| *voter != name);
            voters.push(name);
            voters.sort_unstable();
        });
        Ok(())
    }

    async fn change_membership(&mut self, line: &str) {
        self.has_lost_disk |=
            self.rig.require("the membership changes", self.rig.retry_command(line).await).is_none();
    }
}
