//! Network partitions, lost replies and delay. Clock jumps are here too, since they matter most while replies
//! are lost.

use std::time::Duration;

use anyhow::Result;
use rand::RngExt;
use rand::seq::IndexedRandom;
use tokio::time::sleep;

use super::{Injection, Target};
use crate::rig::{BALANCER, CLIENTS, Link, SERVERS};

/// This is longer than a client waits for one try, so the client sends its request again.
const RETRY: Duration = Duration::from_millis(3500);

fn links(from: &[&'static str], to: &[&'static str]) -> Vec<Link> {
    from.iter().flat_map(|from| to.iter().map(|to| (*from, *to))).filter(|(from, to)| from != to).collect()
}

impl Injection<'_> {
    async fn cut_for(&self, links: &[Link], length: Duration) -> Result<()> {
        self.burst().await;
        self.rig.network.cut(links).await?;
        sleep(length).await;
        self.rig.network.heal(links).await
    }

    pub(super) async fn partition(&mut self) -> Result<()> {
        let mut others: Vec<_> = SERVERS.into_iter().filter(|name| !self.targets.contains(name)).collect();
        match self.target {
            Target::Node => others = vec![BALANCER],
            // The partition is between two servers only. The other servers still reach both.
            Target::AnyServer => {
                others.retain(|name| self.rig.voters.borrow().contains(name));
                others = others.choose(&mut self.rng).copied().into_iter().collect();
            }
            _ if self.rng.random_ratio(1, 3) => others.push(BALANCER),
            _ => {}
        }
        let out = links(&self.targets, &others);
        let back = links(&others, &self.targets);
        let (cut, how) = match self.rng.random_range(0..4) {
            0 => (out, "cannot reach"),
            1 => (back, "cannot hear"),
            _ => ([out, back].concat(), "is partitioned from"),
        };
        self.detail = format!("{how} {}", others.join(" "));
        self.cut_for(&cut, self.length).await
    }

    /// Requests arrive and take effect, and their answers do not.
    pub(super) async fn lose_replies(&mut self) -> Result<()> {
        let to = if self.target == Target::Balancer { CLIENTS } else { BALANCER };
        self.detail = format!("to {to}");
        self.cut_for(&links(&self.targets, &[to]), RETRY).await
    }

    pub(super) async fn delay(&mut self) -> Result<()> {
        let others: Vec<_> = SERVERS.into_iter().chain([BALANCER]).collect();
        let slowed = links(&self.targets, &others);
        let millis = self.rng.random_range(20..250);
        self.detail = format!("by {millis} ms");
        self.rig.network.add_delay(&slowed, millis).await?;
        sleep(self.length).await;
        self.rig.network.remove_delay(&slowed).await
    }

    /// The jump is longer than request ids are kept, and comes between a request and its retry.
    pub(super) async fn jump_clock(&mut self) -> Result<()> {
        let clock = &self.rig.clocks[self.targets[0]];
        let minutes = self.rng.random_range(11..60);
        self.detail = format!("{minutes} minutes ahead, and back");
        let replies = if self.rig.network.is_isolated() { vec![(BALANCER, CLIENTS)] } else { Vec::new() };
        let jump = async {
            sleep(Duration::from_millis(500)).await;
            clock.shift(minutes)
        };
        tokio::try_join!(self.cut_for(&replies, RETRY), jump)?;
        sleep(self.length).await;
        clock.shift(0)
    }
}
