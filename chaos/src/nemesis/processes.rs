//! Faults that are signals, and the transfer of leadership.

use anyhow::{Context, Result};
use rustix::process::Signal;
use tokio::time::{sleep, timeout};

use super::Injection;
use crate::rig::TIMEOUT;

impl Injection<'_> {
    pub(super) fn signal(&self, signal: Signal) {
        for name in &self.targets {
            self.rig.member(name).signal(signal);
        }
    }

    pub(super) async fn kill(&self) -> Result<()> {
        self.end_with(Signal::KILL).await
    }

    pub(super) async fn terminate(&self) -> Result<()> {
        self.end_with(Signal::TERM).await
    }

    async fn end_with(&self, signal: Signal) -> Result<()> {
        self.burst().await;
        self.signal(signal);
        for name in &self.targets {
            let member = self.rig.member(name);
            let ended = timeout(TIMEOUT, member.exited()).await.context("it still runs");
            self.rig.require(&format!("{name} ends on a signal"), ended);
            member.kill().await;
        }
        sleep(self.length).await;
        self.restart()
    }

    pub(super) async fn freeze(&self) -> Result<()> {
        self.burst().await;
        self.signal(Signal::STOP);
        sleep(self.length).await;
        self.signal(Signal::CONT);
        Ok(())
    }

    pub(super) async fn transfer(&self) -> Result<()> {
        self.burst().await;
        let line = format!("cluster transfer {}", self.targets[0]);
        self.rig.require("leadership is handed over", self.rig.retry_command(&line).await);
        Ok(())
    }
}
