//! Measures what it costs when a node comes or goes, in a full cluster with a backlog.

use std::time::Duration;

use allot_model::{DEFAULT_POOL, Invalid};
use allot_state::{Command, NodeChange, Queues};
use serde::Serialize;

use crate::{Behaviour, Workload, World};

/// By then the first job in turn has a reservation.
const WARM_UP: Duration = Duration::from_secs(20);
const CYCLES: u32 = 100;
const EVENTS_PER_CYCLE: u32 = 7;

#[derive(Serialize)]
pub struct NodeEventsResult {
    /// The mean CPU time of an event and of the rounds that follow it.
    pub cpu_us_per_event: f64,
    pub events: u32,
    /// This field and the next two are measured before the first event.
    pub live_jobs: usize,
    pub running: u64,
    pub waiting: u64,
}

/// `cpu_time` returns the CPU time that this thread has used.
pub fn measure_node_events(
    mut workload: Workload,
    jobs: u32,
    cpu_time: impl Fn() -> Duration,
) -> Result<NodeEventsResult, Invalid> {
    let mut world = World::default();
    world.apply_queues(&workload.leaves())?;
    for number in 0..workload.nodes {
        world.add_node(&format!("n{number}"), DEFAULT_POOL, Workload::node(number))?;
    }
    for _ in 0..jobs {
        let (owner, spec) = workload.job()?;
        world.submit(&owner.user, spec, Behaviour::default())?;
    }
    world.run_for(WARM_UP);
    world.take_events();
    let live_jobs = world.state().jobs().live_count();
    let totals = world.state().queues().totals(Queues::ROOT).cloned().unwrap_or_default();

    let began = cpu_time();
    (0..CYCLES).try_for_each(|number| cycle(&mut world, number))?;
    let events = CYCLES * EVENTS_PER_CYCLE;
    let cpu_us_per_event = cpu_time().saturating_sub(began).as_secs_f64() * 1e6 / f64::from(events);
    Ok(NodeEventsResult {
        cpu_us_per_event,
        events,
        live_jobs,
        running: totals.running,
        waiting: totals.waiting,
    })
}

/// A new node joins, is drained, resumes, is lost, returns, is lost again, and is removed.
fn cycle(world: &mut World, number: u32) -> Result<(), Invalid> {
    let name = format!("new{number}");
    let node = world.add_node(&name, DEFAULT_POOL, Workload::node(number))?;
    world.settle();
    for change in [NodeChange::Drain { deadline: None }, NodeChange::Resume] {
        world.change_node(&name, change)?;
        world.settle();
    }
    world.lose(&[node]);
    world.settle();
    let returns = Command::NodeRejoined { node, settled: world.state().index() };
    world.apply(returns).map_err(|rejection| Invalid(rejection.to_string()))?;
    world.settle();
    world.lose(&[node]);
    world.settle();
    world.change_node(&name, NodeChange::Remove)?;
    world.settle();
    world.take_events();
    Ok(())
}
