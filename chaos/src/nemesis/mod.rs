//! Chooses faults. Three lanes each deal their own shuffled deck, so faults of different lanes overlap.
//!
//! Only one lane touches servers' processes and disks, and it replaces a lost disk before it deals again. So at most
//! one disk is ever lost at a time, which any cluster of three promises to survive.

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

use crate::history::{Fault, Kind, Record, SECOND, Time, now};
use crate::note;
use crate::rig::{BALANCER, NODE_TIMEOUT, NODES, Rig};
use crate::workload::Workload;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Aim {
    Leader,
    /// As many servers as the cluster can spare, perhaps with the leader.
    Minority,
    /// All but the leader, which loses its quorum and may regain it.
    Followers,
    AllServers,
    AnyServer,
    Node,
    Balancer,
}

#[derive(Clone, Copy, PartialEq)]
enum Length {
    /// Too short for a node to be lost, or to excuse it.
    Short,
    Medium,
    /// Past the nodes' timeout.
    Long,
}

struct Lane {
    deck: &'static [(Kind, Aim, Length)],
    /// Seconds between two faults.
    rest: std::ops::Range<f64>,
}

const LANES: [Lane; 3] = {
    use {Aim::*, Kind::*, Length::*};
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
        Lane { deck: servers, rest: 1.5..4.0 },
        Lane { deck: network, rest: 4.0..12.0 },
        Lane { deck: edge, rest: 6.0..16.0 },
    ]
};

pub struct Nemesis<'a> {
    rig: &'a Rig,
    workload: &'a Workload,
    kinds: Vec<Kind>,
}

/// One fault, while it is carried out.
struct Blow<'a> {
    rig: &'a Rig,
    workload: &'a Workload,
    aim: Aim,
    targets: Vec<&'static str>,
    length: Duration,
    rng: StdRng,
    /// For people.
    detail: String,
    /// A disk was lost and could not be replaced, so no other may be.
    crippled: bool,
}

impl<'a> Nemesis<'a> {
    pub fn new(rig: &'a Rig, workload: &'a Workload, kinds: Vec<Kind>) -> Self {
        Self { rig, workload, kinds }
    }

    /// Returns once every fault is healed.
    pub async fn run(&self, seed: u64, duration: Duration) -> Result<()> {
        let mut rng = StdRng::seed_from_u64(seed);
        let end = Instant::now() + duration;
        let began = now();
        try_join_all(LANES.iter().map(|lane| self.deal(lane, rng.random(), began, end))).await?;
        sleep_until(end).await;
        Ok(())
    }

    async fn deal(&self, lane: &Lane, seed: u64, began: Time, end: Instant) -> Result<()> {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut deck = Vec::new();
        loop {
            if deck.is_empty() {
                deck.extend(lane.deck.iter().filter(|(kind, ..)| self.kinds.contains(kind)));
                deck.shuffle(&mut rng);
            }
            let start = Instant::now() + Duration::from_secs_f64(rng.random_range(lane.rest.clone()));
            let Some((kind, aim, length)) = deck.pop().filter(|_| start < end) else { return Ok(()) };
            sleep_until(start).await;

            // With dice of its own, how a fault turns out does not change which come next.
            let mut blow = self.prepare(aim, length, StdRng::seed_from_u64(rng.random()));
            let from = now();
            let seconds = (from - began) as f64 / SECOND as f64;
            note(format_args!("{seconds:6.1}s  {kind} {} ({aim:?})", blow.targets.join(" ")));
            blow.strike(kind).await?;
            let targets = blow.targets.into_iter().map(Into::into).collect();
            self.rig.record(Record::Fault(Fault { kind, from, to: now(), targets, detail: blow.detail }));
            if blow.crippled {
                return Ok(());
            }
        }
    }

    fn prepare(&self, aim: Aim, length: Length, mut rng: StdRng) -> Blow<'a> {
        let length = match length {
            Length::Short => Duration::from_millis(rng.random_range(200..2000)),
            Length::Medium => Duration::from_millis(rng.random_range(2000..6000)),
            Length::Long => NODE_TIMEOUT + Duration::from_millis(rng.random_range(2000..12_000)),
        };
        let mut voters = self.rig.voters.borrow().clone();
        voters.shuffle(&mut rng);
        let leader = self.rig.leader().filter(|leader| voters.contains(leader)).unwrap_or(voters[0]);
        let targets = match aim {
            Aim::Leader => vec![leader],
            Aim::Minority => voters[..(voters.len() - 1) / 2].into(),
            Aim::Followers => voters.into_iter().filter(|name| *name != leader).collect(),
            Aim::AllServers => voters,
            Aim::AnyServer => vec![voters[0]],
            Aim::Node => NODES.choose(&mut rng).copied().into_iter().collect(),
            Aim::Balancer => vec![BALANCER],
        };
        let rig = self.rig;
        let workload = self.workload;
        Blow { rig, workload, aim, targets, length, rng, detail: String::new(), crippled: false }
    }
}

impl Blow<'_> {
    async fn strike(&mut self, kind: Kind) -> Result<()> {
        match kind {
            Kind::Kill => self.kill().await,
            Kind::Terminate => self.terminate().await,
            Kind::Freeze => self.freeze().await,
            Kind::Transfer => self.transfer().await,
            Kind::Partition => self.partition().await,
            Kind::LostReplies => self.lose_replies().await,
            Kind::Delay => self.delay().await,
            Kind::Clock => self.jump_clock().await,
            Kind::FullDisk => self.fill_disk().await,
            Kind::PowerLoss => self.cut_power().await,
            Kind::Wipe => self.wipe().await,
            Kind::Damage => self.damage().await,
            Kind::Membership => self.change_members().await,
            Kind::Stall => bail!("a stall is noticed, not injected"),
        }
    }

    /// Gets submissions in flight, for the fault to catch.
    async fn rush(&self) {
        self.workload.rush();
        sleep(Duration::from_millis(200)).await;
    }

    fn restart(&self) -> Result<()> {
        self.targets.iter().try_for_each(|name| self.rig.member(name).start())
    }
}
