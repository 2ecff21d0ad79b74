//! Builds a case's starting state, without using the policy that is being tested.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::{GroupSpec, JobId, JobSpec, Launch, NodeId, QueuePath, Resources, Timestamp, limits};
use allot_sim::{Behaviour, World};
use allot_state::{Command, Decision, Reply, TaskPlacement};
use anyhow::{Context, Result, bail, ensure};

use crate::case::{App, Case, Scheduler};
use crate::queue_file;

const SHARED_USER: &str = "shared-user";
/// Far more than any case needs. It stops a policy that never rests from hiding the later cases.
const MOST_ROUNDS: usize = 100_000;
const MOST_JOBS_PER_APP: u64 = 10_000;

/// How a measure needs its case to be set up.
#[derive(Clone, Copy, Default)]
pub struct Options {
    pub victims_give_up: bool,
    pub fill_idle_resources: bool,
    pub observe_only: bool,
    pub weigh_by_guarantee: bool,
}

pub struct Setup<'a> {
    pub world: World,
    /// The app that each job stands for.
    pub apps: BTreeMap<JobId, &'a App>,
    case: &'a Case,
    behaviour: Behaviour,
}

impl<'a> Setup<'a> {
    /// Builds the starting state, and runs no round.
    pub fn new(case: &'a Case, options: Options) -> Result<Self> {
        let behaviour = Behaviour { gives_up: options.victims_give_up, ..Behaviour::default() };
        let mut setup = Self { world: World::default(), apps: BTreeMap::new(), case, behaviour };
        setup.world.apply_queues(&queue_file::write(case, options, false))?;
        // Each node is first made large enough for what it runs, since a case may overfill it.
        for node in &case.nodes {
            let mut size = Resources::ZERO;
            for app in &case.apps {
                size.add_times(&case.resources(&app.size), on(&app.running, &node.name).into());
            }
            size.raise_to(&case.resources(&node.size));
            setup.world.add_node(&node.name, node.partition.pool(), size)?;
        }
        for app in &case.apps {
            setup.add_app(app).with_context(|| format!("app {}", app.id))?;
        }
        for node in &case.nodes {
            let id = setup.world.add_node(&node.name, node.partition.pool(), case.resources(&node.size))?;
            if options.fill_idle_resources {
                setup.fill(id)?;
            }
        }
        setup.world.apply_queues(&queue_file::write(case, options, true))?;
        Ok(setup)
    }

    /// Runs rounds until nothing more happens, or until the time `end`.
    pub fn run(&mut self, end: Option<Timestamp>) -> Result<()> {
        for _ in 0..MOST_ROUNDS {
            if !self.world.step().is_empty() {
                continue;
            }
            let Some(next) = self.world.next_event().filter(|next| end.is_none_or(|end| *next <= end)) else {
                if let Some(end) = end {
                    self.world.skip_to(end);
                }
                return Ok(());
            };
            self.world.skip_to(next);
        }
        bail!("it had not come to rest after {MOST_ROUNDS} rounds")
    }

    /// Gives every leaf more demand than the cluster can meet, separately in each resource.
    pub fn saturate_every_leaf(&mut self) -> Result<()> {
        let state = self.world.state().clone();
        let count = limits::TASKS_PER_JOB;
        for leaf in state.queues().in_tree_order().filter(|queue| queue.leaf) {
            for (pool, capacity) in state.nodes().pools() {
                for (resource, amount) in capacity.iter() {
                    let request = Resources::from_iter([(resource, amount.div_ceil(count.into()))]);
                    let spec = job(&leaf.path, pool, vec![group("hungry", count, request)]);
                    self.world.submit(SHARED_USER, spec, self.behaviour)?;
                }
            }
        }
        Ok(())
    }

    /// An app becomes one job in each pool that it uses. Each pool is shared separately, so the result is the
    /// same.
    fn add_app(&mut self, app: &'a App) -> Result<()> {
        let case = self.case;
        for name in app.running.keys().chain(app.masters.keys()) {
            ensure!(case.nodes.iter().any(|node| node.name == *name), "there is no node {name}");
            ensure!(on(&app.masters, name) <= on(&app.running, name), "more masters than run on {name}");
        }
        let hosts = case.nodes.iter().filter(|node| on(&app.running, &node.name) > 0);
        let pools: BTreeSet<_> =
            hosts.map(|node| node.partition.pool()).chain([app.partition.pool()]).collect();
        pools.into_iter().try_for_each(|pool| self.add_jobs(app, pool))
    }

    fn add_jobs(&mut self, app: &'a App, pool: &str) -> Result<()> {
        let size = self.case.resources(&app.size);
        let ask = self.case.resources(app.ask.as_ref().unwrap_or(&app.size));
        let mut masters = Vec::new();
        let mut workers = Vec::new();
        for node in self.world.state().nodes().all().values().filter(|node| *node.spec.pool == *pool) {
            let all = on(&app.running, &node.spec.name);
            let first = on(&app.masters, &node.spec.name);
            masters.push((node.id, first));
            workers.push((node.id, all - first));
        }
        let total = |places: &[(NodeId, u32)]| places.iter().map(|(_, count)| count).sum::<u32>();
        let mut pending = app.pending;
        let most = limits::TASKS_PER_JOB;
        if pool != app.partition.pool() {
            pending = 0;
        }
        ensure!(pending / u64::from(most) < MOST_JOBS_PER_APP, "too many containers are pending");
        let mut take = |most_tasks: u32| {
            let taken = pending.min(most_tasks.into());
            pending -= taken;
            taken as u32
        };
        let asked = take(most.saturating_sub(total(&masters) + total(&workers)));
        let (alike, unlike) = if ask == size { (asked, 0) } else { (0, asked) };
        let mut parts = vec![
            (GroupSpec { driver: true, ..group("master", total(&masters), size.clone()) }, masters),
            (group("worker", total(&workers) + alike, size), workers),
            (group("ask", unlike, ask.clone()), Vec::new()),
        ];
        parts.retain(|(group, _)| group.count > 0);
        if parts.is_empty() {
            // The app uses and requests nothing, but its submission may create a queue.
            let job = self.submit(app, pool, vec![group("none", 1, GroupSpec::default_request())])?;
            return Ok(self.world.cancel(job)?);
        }
        let (groups, places): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        let job = self.submit(app, pool, groups)?;
        places.iter().zip(0..).try_for_each(|(places, group)| self.start(job, group, places))?;
        // Containers that do not fit in one job still count as demand.
        while let count @ 1.. = take(most) {
            self.submit(app, pool, vec![group("ask", count, ask.clone())])?;
        }
        Ok(())
    }

    fn submit(&mut self, app: &'a App, pool: &str, groups: Vec<GroupSpec>) -> Result<JobId> {
        // YARN's Fair Scheduler ignores users and priorities.
        let (user, priority) = match self.case.scheduler {
            Scheduler::Fair => (None, 0),
            Scheduler::Capacity => (app.user.as_deref(), app.priority),
        };
        let spec = JobSpec { priority, ..job(&app.queue, pool, groups) };
        let id = self.world.submit(user.unwrap_or(SHARED_USER), spec, self.behaviour)?;
        self.apps.insert(id, app);
        Ok(id)
    }

    /// Starts tasks a moment after all earlier ones, so that they are younger.
    fn start(&mut self, job: JobId, group: u32, places: &[(NodeId, u32)]) -> Result<()> {
        self.world.skip_to(self.world.now() + Duration::from_millis(1));
        let places = places.iter().filter(|(_, count)| *count > 0);
        let placements = places.map(|&(node, count)| TaskPlacement {
            job,
            group,
            node,
            count,
            devices: 0,
            nomination: None,
        });
        let leader_epoch = self.world.state().leader_epoch();
        let decision = Decision::Plan(placements.collect());
        match self.world.apply(Command::Decide { leader_epoch, decision })? {
            Reply::Decided { stale } if stale.is_empty() => Ok(()),
            refusal => bail!("its running containers were refused: {refusal:?}"),
        }
    }

    fn fill(&mut self, id: NodeId) -> Result<()> {
        let node = self.world.state().nodes().get(id).context("a node is missing")?;
        if node.free().is_zero() {
            return Ok(());
        }
        let spec =
            job(&queue_file::FILLER_QUEUE.parse()?, &node.spec.pool, vec![group("ballast", 1, node.free())]);
        let job = self.world.submit(SHARED_USER, spec, Behaviour::default())?;
        self.start(job, 0, &[(id, 1)])
    }
}

fn on(counts: &BTreeMap<String, u32>, node: &str) -> u32 {
    counts.get(node).copied().unwrap_or(0)
}

fn job(queue: &QueuePath, pool: &str, groups: Vec<GroupSpec>) -> JobSpec {
    JobSpec {
        name: "app".into(),
        queue: Some(queue.clone()),
        pool: Some(pool.into()),
        groups,
        ..JobSpec::default()
    }
}

fn group(name: &str, count: u32, request: Resources) -> GroupSpec {
    GroupSpec { name: name.into(), count, request, launch: Some(Launch::default()), ..GroupSpec::default() }
}
