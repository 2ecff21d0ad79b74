//! What a placement with a selector costs as the cluster grows. Run it with `cargo bench -p allot-sim --bench placement`.
//!
//! Nodes have a role, a zone, a rack of 50 and a name of their own as labels, and are half full. Jobs of one task
//! take turns at five kinds of selector. Each is submitted, planned, applied and, a little later, ended.

use std::collections::VecDeque;
use std::io::Write;
use std::time::{Duration, Instant};

use allot_model::file::{GroupDraft, JobDraft};
use allot_model::{DEFAULT_POOL, JobSpec, NodeTemplate, Resource};
use allot_sim::{Behaviour, World};
use allot_state::{Decision, NodeSpec};
use anyhow::{Result, ensure};

const PLACEMENTS: u64 = 40_000;
const RACK: u64 = 50;

fn job(selector: &str, count: u64, cpu: u64) -> Result<JobSpec> {
    let common = GroupDraft {
        command: Some(vec!["true".into()]),
        count: Some(count as u32),
        resources: [(Resource::Cpu, cpu * 1000)].into(),
        selector: selector.parse()?,
        ..GroupDraft::default()
    };
    Ok(JobDraft { common, ..JobDraft::default() }.resolve()?)
}

fn cluster(nodes: u64) -> Result<World> {
    let mut world = World::default();
    for at in 0..nodes {
        let role = if at % 10 == 0 { "gpu" } else { "worker" };
        let labels = [
            ("role", role.into()),
            ("zone", format!("z{}", at % 3)),
            ("rack", format!("r{}", at / RACK)),
            ("host", format!("n{at}")),
        ];
        let labels = labels.map(|(key, value)| (key.to_owned(), value)).into();
        let node =
            NodeTemplate { resources: "cpu=32,memory=128Gi".parse()?, labels, ..NodeTemplate::default() };
        world.join(NodeSpec::from_template(&node, format!("n{at}").into(), DEFAULT_POOL.into()))?;
    }
    // More than half a node each, so that every node gets one.
    world.submit("ana", job("", nodes, 17)?, Behaviour::default())?;
    world.settle();
    Ok(world)
}

/// The mean time of one placement, with `batch` jobs in each round.
fn cost(nodes: u64, batch: u64) -> Result<Duration> {
    let mut world = cluster(nodes)?;
    let mut running = VecDeque::new();
    let mut took = Duration::ZERO;
    for round in 0..PLACEMENTS / batch {
        let selector = |at: u64| match (at % 5, at.wrapping_mul(2_654_435_761) % nodes) {
            (0, _) => "role=worker".into(),
            (1, node) => format!("role=gpu,zone!=z{}", node % 3),
            (2, node) => format!("zone in (z{},z9),!spot", node % 3),
            (3, node) => format!("rack=r{}", node / RACK),
            (_, node) => format!("host=n{node}"),
        };
        let jobs: Vec<_> =
            (0..batch).map(|at| job(&selector(round * batch + at), 1, 1)).collect::<Result<_>>()?;
        let began = Instant::now();
        for spec in jobs {
            running.push_back(world.submit("ana", spec, Behaviour::default())?);
        }
        world.settle();
        took += began.elapsed();
        let ended: Vec<_> = running.drain(..running.len().saturating_sub(100)).collect();
        ended.iter().try_for_each(|job| world.cancel(*job))?;
        world.run_for(Duration::from_secs(1));
        world.decide(Decision::PurgeJobs(ended));
        world.take_events();
    }
    ensure!(world.state().jobs().live().all(|job| job.counts().waiting == 0), "a task was not placed");
    Ok(took / PLACEMENTS as u32)
}

fn main() -> Result<()> {
    for batch in [1, 100] {
        let small = cost(1_000, batch)?;
        let large = cost(10_000, batch)?;
        let ratio = large.div_duration_f64(small);
        writeln!(
            std::io::stdout(),
            "{batch:>3} in a round: {small:.1?} on 1,000 nodes, {large:.1?} on 10,000: {ratio:.2} times"
        )?;
    }
    Ok(())
}
