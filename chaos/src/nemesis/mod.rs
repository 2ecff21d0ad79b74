//! Chooses and injects faults. Three lanes each go through their own list in random order, so faults of
//! different lanes overlap.
//!
//! Only one lane touches servers' processes and disks, and it replaces a lost disk before its next fault. So
//! at most one disk is lost at a time, which a cluster of three must survive.

mod disks;
mod network;
mod processes;

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::try_join_all;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep, sleep_until};

use crate::history::{Fault, FaultKind, Record, SECOND, Time, now};
use crate::progress::note;
use crate::rig::{BALANCER, NODE_TIMEOUT, NODES, Rig};
use crate::workload::Workload;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Target {
    Leader,
    /// As many servers as the cluster can lose, which may include the leader.
    Minority,
    /// Every server but the leader, which then loses its quorum and may regain it.
    Followers,
    AllServers,
    AnyServer,
    Node,
    Balancer,
}

#[derive(Clone, Copy, PartialEq)]
enum Length {
    /// Too short for a node to be lost, or for the checker to accept its loss.
    Short,
    Medium,
    /// Longer than the node timeout.
    Long,
}

struct Lane {
    faults: &'static [(FaultKind, Target, Length)],
    /// The range of the pause between two faults, in seconds.
    pause: std::ops::Range<f64>,
}

const LANES: [Lane; 3] = {
    use {FaultKind::*, Length::*, Target::*};
    let servers = &[
        (Kill, Leader, Short),
        (Kill, Minority, Medium),
        (Kill, AllServers, Short),
        (Terminate, Leader, Short),
        (Terminate, Minority, Short),
        (Terminate, AllServers, Short),
        (Freeze, Leader, Medium),
        (Freeze, Minority, Medium),
        (Freeze, Followers, Long),
        (Freeze, AllServers, Short),
        (PowerLoss, AllServers, Short),
        (PowerLoss, AllServers, Short),
        (PowerLoss, Minority, Short),
        (FullDisk, AnyServer, Medium),
        (Wipe, AnyServer, Short),
        (Damage, AnyServer, Medium),
        (Membership, AnyServer, Short),
        (Transfer, AnyServer, Short),
    ];
    let network = &[
        (Partition, Leader, Medium),
        (Partition, Minority, Medium),
        (Partition, AnyServer, Medium),
        (Partition, Node, Long),
        (LostReplies, Leader, Medium),
        (LostReplies, Balancer, Medium),
        (Delay, Leader, Medium),
        (Delay, AllServers, Medium),
        (Clock, Leader, Medium),
    ];
    let edge = &[
        (Kill, Node, Short),
        (Kill, Node, Long),
        (Kill, Balancer, Short),
        (Terminate, Node, Short),
        (Terminate, Balancer, Short),
        (Freeze, Node, Short),
        (Freeze, Node, Long),
        (Freeze, Balancer, Medium),
    ];
    [
        Lane { faults: servers, pause: 1.5..4.0 },
        Lane { faults: network, pause: 4.0..12.0 },
        Lane { faults: edge, pause: 6.0..16.0 },
    ]
};

pub struct Nemesis<'a> {
    rig: &'a Rig,
    workload: &'a Workload,
    kinds: Vec<FaultKind>,
}

/// One fault, while it is being injected.
struct Injection<'a> {
    rig: &'a Rig,
    workload: &'a Workload,
    /// The rule by which `targets` were chosen.
    target: Target,
    targets: Vec<&'static str>,
    length: Duration,
    rng: StdRng,
    /// A description for the timeline.
    detail: String,
    /// Whether a disk was lost and could not be replaced. No further disk may then be lost.
    has_lost_disk: bool,
}

impl<'a> Nemesis<'a> {
    pub fn new(rig: &'a Rig, workload: &'a Workload, kinds: Vec<FaultKind>) -> Self {
        Self { rig, workload, kinds }
    }

    /// Returns once every fault is healed.
    pub async fn run(&self, seed: u64, duration: Duration) -> Result<()> {
        let mut rng = StdRng::seed_from_u64(seed);
        let end = Instant::now() + duration;
        let began = now();
        try_join_all(LANES.iter().map(|lane| self.run_lane(lane, rng.random(), began, end))).await?;
        sleep_until(end).await;
        Ok(())
    }

    async fn run_lane(&self, lane: &Lane, seed: u64, began: Time, end: Instant) -> Result<()> {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut faults = Vec::new();
        loop {
            if faults.is_empty() {
                faults.extend(lane.faults.iter().filter(|(kind, ..)| self.kinds.contains(kind)));
                faults.shuffle(&mut rng);
            }
            let start = Instant::now() + Duration::from_secs_f64(rng.random_range(lane.pause.clone()));
            let Some((kind, target, length)) = faults.pop().filter(|_| start < end) else { return Ok(()) };
            sleep_until(start).await;

            // Each fault has its own random generator, so its outcome does not change which faults come next.
            let mut injection = self.prepare(target, length, StdRng::seed_from_u64(rng.random()));
            let from = now();
            let seconds = (from - began) as f64 / SECOND as f64;
            note(format_args!("{seconds:6.1}s  {kind} {} ({target:?})", injection.targets.join(" ")));
            injection.inject(kind).await?;
            let targets = injection.targets.into_iter().map(Into::into).collect();
            self.rig.record(Record::Fault(Fault {
                kind,
                from,
                to: now(),
                targets,
                detail: injection.detail,
            }));
            if injection.has_lost_disk {
                return Ok(());
            }
        }
    }

    fn prepare(&self, target: Target, length: Length, mut rng: StdRng) -> Injection<'a> {
        let length = match length {
            Length::Short => Duration::from_millis(rng.random_range(200..2000)),
            Length::Medium => Duration::from_millis(rng.random_range(2000..6000)),
            Length::Long => NODE_TIMEOUT + Duration::from_millis(rng.random_range(2000..12_000)),
        };
        let mut voters = self.rig.voters.borrow().clone();
        voters.shuffle(&mut rng);
        let leader = self.rig.leader().filter(|leader| voters.contains(leader)).unwrap_or(voters[0]);
        let targets = match target {
            Target::Leader => vec![leader],
            Target::Minority => voters[..(voters.len() - 1) / 2].into(),
            Target::Followers => voters.into_iter().filter(|name| *name != leader).collect(),
            Target::AllServers => voters,
            Target::AnyServer => vec![voters[0]],
            Target::Node => NODES.choose(&mut rng).copied().into_iter().collect(),
            Target::Balancer => vec![BALANCER],
        };
        let rig = self.rig;
        let workload = self.workload;
        Injection { rig, workload, target, targets, length, rng, detail: String::new(), has_lost_disk: false }
    }
}

impl Injection<'_> {
    async fn inject(&mut self, kind: FaultKind) -> Result<()> {
        match kind {
            FaultKind::Kill => self.kill().await,
            FaultKind::Terminate => self.terminate().await,
            FaultKind::Freeze => self.freeze().await,
            FaultKind::Transfer => self.transfer().await,
            FaultKind::Partition => self.partition().await,
            FaultKind::LostReplies => self.lose_replies().await,
            FaultKind::Delay => self.delay().await,
            FaultKind::Clock => self.jump_clock().await,
            FaultKind::FullDisk => self.fill_disk().await,
            FaultKind::PowerLoss => self.cut_power().await,
            FaultKind::Wipe => self.wipe().await,
            FaultKind::Damage => self.damage().await,
            FaultKind::Membership => self.change_members().await,
            FaultKind::Stall => bail!("a stall is noticed, not injected"),
        }
    }

    /// Starts a burst of submissions, so that the fault finds calls in flight.
    async fn burst(&self) {
        self.workload.burst();
        sleep(Duration::from_millis(200)).await;
    }

    fn restart(&self) -> Result<()> {
        self.targets.iter().try_for_each(|name| self.rig.member(name).start())
    }
}
