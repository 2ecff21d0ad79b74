//! The packing experiment on Alibaba's GPU trace. Tasks arrive one by one and never end, and a task that does
//! not fit is dropped.

use std::collections::BTreeSet;

use allot_model::file::ParseError;
use allot_model::{
    DEFAULT_POOL, GPU_MODEL, Invalid, Labels, NodeTemplate, Requirement, Resource, Resources, Selector,
    Timestamp, check_text,
};
use allot_state::{Decision, NodeSpec, WHOLE_GPU};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::{IndexedRandom, SliceRandom};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{parse_error, plain_job};
use crate::{Behaviour, Start, World, limits};

/// Copies of tasks are added until together they request this percentage of the GPUs.
const PRESSURE: u64 = 130;

pub struct Nodes(Vec<NodeSpec>);

pub struct Tasks(Vec<Task>);

struct Task {
    name: String,
    request: Resources,
    selector: Selector,
}

#[derive(Deserialize)]
struct NodeRow {
    sn: String,
    cpu_milli: u32,
    memory_mib: u32,
    gpu: u32,
    #[serde(default)]
    model: String,
}

#[derive(Deserialize)]
struct TaskRow {
    name: String,
    cpu_milli: u32,
    memory_mib: u32,
    num_gpu: u32,
    gpu_milli: u32,
    #[serde(default)]
    gpu_spec: String,
}

/// The percentages are of the cluster's GPUs.
#[derive(Debug, Serialize)]
pub struct PackingReport {
    pub seed: u64,
    pub nodes: usize,
    pub gpus: u64,
    pub placed: usize,
    pub dropped: usize,
    pub requested_percent: f64,
    /// The allocation at the end.
    pub allocated_percent: f64,
    /// The allocation when the requests had reached 100%. The next field is for 130%.
    pub allocated_percent_at_100: f64,
    pub allocated_percent_at_130: f64,
    #[serde(skip)]
    pub schedule: Vec<Start>,
}

fn amounts(cpu_milli: u32, memory_mib: u32, gpu_milli: u64) -> Resources {
    Resources::from_iter([
        (Resource::Cpu, cpu_milli.into()),
        (Resource::Memory, u64::from(memory_mib) << 20),
        (Resource::Gpu, gpu_milli),
    ])
}

fn rows<R: DeserializeOwned, T>(
    text: &str,
    most: usize,
    mut read: impl FnMut(R) -> Result<T, Invalid>,
) -> Result<Vec<T>, ParseError> {
    let line = |position: Option<&csv::Position>| position.map_or(1, |position| position.line() as usize);
    let locate = |error: csv::Error| parse_error(line(error.position()), &error);
    let mut reader = csv::ReaderBuilder::new()
        .trim(csv::Trim::All)
        .flexible(true)
        .from_reader(text.trim_start_matches('\u{feff}').as_bytes());
    let header: csv::StringRecord = reader.headers().map_err(locate)?.iter().map(str::to_lowercase).collect();
    let mut rows = Vec::new();
    for record in reader.records() {
        let record = record.map_err(locate)?;
        let line = line(record.position());
        if record.iter().all(str::is_empty) {
            continue;
        }
        if rows.len() == most {
            return Err(parse_error(line, format!("the file passes the limit of {most} rows")));
        }
        let row = record.deserialize(Some(&header)).map_err(|error| match error.kind() {
            csv::ErrorKind::Deserialize { err, .. } => {
                let column = err.field().and_then(|at| header.get(at as usize));
                let prefix = column.map(|name| format!("`{name}`: ")).unwrap_or_default();
                parse_error(line, format!("{prefix}{}", err.kind()))
            }
            _ => parse_error(line, &error),
        })?;
        rows.push(read(row).map_err(|error| parse_error(line, error))?);
    }
    Ok(rows)
}

impl Nodes {
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        let mut names = BTreeSet::new();
        let node = |row: NodeRow| {
            check_text("a node's name", &row.sn)?;
            if !names.insert(row.sn.clone()) {
                return Err(Invalid(format!("two nodes are named {}", row.sn)));
            }
            let resources = amounts(row.cpu_milli, row.memory_mib, u64::from(row.gpu) * WHOLE_GPU);
            resources.check_node()?;
            let labels =
                Labels::from_iter((!row.model.is_empty()).then(|| (GPU_MODEL.to_owned(), row.model)));
            let template = NodeTemplate { resources, labels, ..NodeTemplate::default() };
            Ok(NodeSpec::from_template(&template, row.sn.into(), DEFAULT_POOL.into()))
        };
        rows(text, allot_model::limits::NODES, node).map(Self)
    }
}

impl Tasks {
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        let task = |row: TaskRow| {
            check_text("a task's name", &row.name)?;
            let share = u64::from(row.gpu_milli);
            if share > WHOLE_GPU || row.num_gpu > 1 && share != WHOLE_GPU {
                let message = "`gpu_milli` is at most 1000, and less only where `num_gpu` is 1";
                return Err(Invalid(message.into()));
            }
            let request = amounts(row.cpu_milli, row.memory_mib, u64::from(row.num_gpu) * share);
            request.check()?;
            if request.is_zero() {
                return Err(Invalid("the task asks for nothing".into()));
            }
            let models =
                (!row.gpu_spec.is_empty()).then(|| Requirement::one_of(GPU_MODEL, row.gpu_spec.split('|')));
            let selector = models.transpose()?.map(Into::into).unwrap_or_default();
            Ok(Task { name: row.name, request, selector })
        };
        rows(text, limits::JOBS as usize, task).map(Self)
    }

    /// The tasks in random order, followed by random copies until they request `gpus` in total.
    fn arrivals(&self, gpus: u64, seed: u64) -> Result<Vec<&Task>, Invalid> {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut arrivals = Vec::from_iter(&self.0);
        arrivals.shuffle(&mut random);
        let mut asked =
            arrivals.iter().fold(0u64, |sum, task| sum.saturating_add(task.request.get(&Resource::Gpu)));
        if asked == 0 {
            return Err(Invalid("no task asks for a GPU".into()));
        }
        while asked < gpus
            && let Some(copy) = self.0.choose(&mut random)
        {
            if arrivals.len() as u64 == limits::JOBS {
                let message = format!("with their copies, the tasks pass the limit of {}", limits::JOBS);
                return Err(Invalid(message));
            }
            asked += copy.request.get(&Resource::Gpu);
            arrivals.push(copy);
        }
        Ok(arrivals)
    }
}

pub fn pack(Nodes(nodes): &Nodes, tasks: &Tasks, seed: u64) -> Result<PackingReport, Invalid> {
    let capacity: u64 = nodes.iter().map(|node| node.capacity.get(&Resource::Gpu)).sum();
    if capacity == 0 {
        return Err(Invalid("no node has a GPU".into()));
    }
    let marks = [capacity, capacity * PRESSURE / 100];
    let arrivals = tasks.arrivals(marks[1], seed)?;
    let mut world = World::default();
    let plain = plain_job()?;
    nodes.iter().try_for_each(|node| world.join(node.clone()).map(drop))?;
    world.take_schedule();
    let mut schedule = Vec::new();
    let mut asked = 0u64;
    let mut allocated = 0;
    let mut at_marks = [0; 2];
    for task in arrivals {
        let mut spec = plain.clone();
        spec.groups[0].request = task.request.clone();
        spec.groups[0].filter.selector = task.selector.clone();
        // Time does not affect packing, but advancing it lets the state forget old requests.
        world.skip_to(world.now() + std::time::Duration::from_secs(1));
        let job = world.submit("user", spec, Behaviour::default())?;
        world.settle();
        world.take_events();
        let start = world.take_schedule().pop();
        let gpus = task.request.get(&Resource::Gpu);
        if start.is_some() {
            allocated += gpus;
        } else {
            world.cancel(job)?;
            world.decide(Decision::PurgeJobs(vec![job]));
        }
        at_marks.iter_mut().zip(marks).filter(|(_, mark)| asked < *mark).for_each(|(at, _)| *at = allocated);
        asked = asked.saturating_add(gpus);
        let time = start.as_ref().map(|_| Timestamp(0));
        schedule.push(Start { job: task.name.clone(), time, ..start.unwrap_or_default() });
    }
    let percent = |amount: u64| amount as f64 * 100.0 / capacity as f64;
    let placed = schedule.iter().filter(|start| start.node.is_some()).count();
    Ok(PackingReport {
        seed,
        nodes: nodes.len(),
        gpus: capacity / WHOLE_GPU,
        placed,
        dropped: schedule.len() - placed,
        requested_percent: percent(asked),
        allocated_percent: percent(allocated),
        allocated_percent_at_100: percent(at_marks[0]),
        allocated_percent_at_130: percent(at_marks[1]),
        schedule,
    })
}
