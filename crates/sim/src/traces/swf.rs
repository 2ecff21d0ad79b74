//! A log in the Standard Workload Format: rigid jobs on a machine of identical processors.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_model::file::ParseError;
use allot_model::{
    DEFAULT_POOL, Event, Invalid, JobId, NodeTemplate, Order, QueueTree, Resource, Resources, Timestamp,
};
use allot_state::{Decision, NodeSpec};
use serde::Serialize;

use super::{parse_error, plain_job};
use crate::report::seconds;
use crate::{Behaviour, Start, World, limits};

const FIELDS: usize = 18;
/// A shorter job counts as this long when its slowdown is computed.
const SLOWDOWN_BOUND: Duration = Duration::from_secs(10);
/// All processors are interchangeable, so the machine is simulated as one node.
const MACHINE: &str = "machine";

pub struct Log {
    /// The number of processors according to the log's header.
    pub processors: Option<u64>,
    /// The jobs, sorted by time of submission.
    jobs: Vec<Job>,
}

struct Job {
    number: u64,
    /// This is `None` if the log lacks something that a replay needs.
    facts: Option<Facts>,
}

#[derive(Clone, Copy)]
struct Facts {
    submitted: Timestamp,
    processors: u64,
    run_time: Duration,
    limit: Option<Duration>,
}

#[derive(Debug, Serialize)]
pub struct LogReport {
    pub order: Order,
    pub processors: u64,
    /// How many jobs ran.
    pub jobs: u64,
    /// How many jobs were wider than the machine, or had no submission time, run time or width in the log.
    pub dropped: u64,
    /// The utilisation from the first submission to the last job's end.
    pub utilisation: f64,
    #[serde(rename = "mean_wait_s", serialize_with = "seconds")]
    pub mean_wait: Duration,
    #[serde(rename = "longest_wait_s", serialize_with = "seconds")]
    pub longest_wait: Duration,
    pub mean_bounded_slowdown: f64,
    #[serde(skip)]
    pub schedule: Vec<Start>,
}

impl Log {
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        let mut header = BTreeMap::new();
        let mut jobs = Vec::new();
        for (line, number) in text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..) {
            if let Some(comment) = line.strip_prefix(';') {
                let (key, value) = comment.split_once(':').unwrap_or_default();
                let count = value.split_whitespace().next().and_then(|count| count.parse::<u64>().ok());
                if let Some(count @ 1..) = count {
                    header.insert(key.trim().to_lowercase(), count);
                }
            } else if jobs.len() as u64 == limits::JOBS && !line.is_empty() {
                let message = format!("the log passes the limit of {} jobs", limits::JOBS);
                return Err(parse_error(number, message));
            } else if !line.is_empty() {
                jobs.push(Job::parse(line).map_err(|message| parse_error(number, message))?);
            }
        }
        if jobs.is_empty() {
            return Err(Invalid("the log has no job".into()).into());
        }
        jobs.sort_by_key(|job| job.facts.map(|facts| facts.submitted));
        Ok(Self { processors: header.get("maxprocs").or(header.get("maxnodes")).copied(), jobs })
    }

    /// Replays the log in one queue, as one user.
    pub fn replay(&self, processors: u64, order: Order) -> Result<LogReport, Invalid> {
        if !(1..=limits::PROCESSORS).contains(&processors) {
            let limit = limits::PROCESSORS;
            return Err(Invalid(format!("{processors} processors are not from 1 to the limit of {limit}")));
        }
        let runnable = |job: &Job| job.facts.filter(|facts| facts.processors <= processors);
        let facts: Vec<_> = self.jobs.iter().filter_map(runnable).collect();
        if facts.is_empty() {
            return Err(Invalid(format!("no job in the log can run on {processors} processors")));
        }
        let starts = run(&facts, processors, order)?;
        let waits = || facts.iter().zip(&starts).map(|(job, start)| start.since(job.submitted));
        let slowdown = |(job, wait): (&Facts, Duration)| {
            (wait + job.run_time).div_duration_f64(job.run_time.max(SLOWDOWN_BOUND)).max(1.0)
        };
        let end =
            facts.iter().zip(&starts).map(|(job, start)| *start + job.run_time).max().unwrap_or_default();
        let work: f64 = facts.iter().map(|job| job.run_time.as_secs_f64() * job.processors as f64).sum();
        let mut times = starts.iter().copied();
        let row = |job: &Job| {
            let time = runnable(job).and_then(|_| times.next());
            Start { job: job.number.to_string(), time, node: time.map(|_| MACHINE.into()), gpus: Vec::new() }
        };
        Ok(LogReport {
            order,
            processors,
            jobs: facts.len() as u64,
            dropped: (self.jobs.len() - facts.len()) as u64,
            utilisation: work
                / (processors as f64 * end.since(facts[0].submitted).as_secs_f64()).max(f64::MIN_POSITIVE),
            mean_wait: waits().sum::<Duration>() / facts.len() as u32,
            longest_wait: waits().max().unwrap_or_default(),
            mean_bounded_slowdown: facts.iter().zip(waits()).map(slowdown).sum::<f64>() / facts.len() as f64,
            schedule: self.jobs.iter().map(row).collect(),
        })
    }
}

impl Job {
    fn parse(line: &str) -> Result<Self, String> {
        let fields: Vec<_> = line.split_whitespace().take(FIELDS + 1).collect();
        if fields.len() < FIELDS {
            return Err(format!("a job has {FIELDS} fields, and this line has {}", fields.len()));
        }
        // Fields are counted from 1, as in the format's description. A negative value means unknown.
        let field = |at: usize| match fields[at - 1].parse::<f64>() {
            Ok(value) if value < 0.0 => Ok(None),
            Ok(value) if value < 1e11 => Ok(Some(value)),
            _ => Err(format!("field {at} is not a number below 10^11")),
        };
        let time = |at| {
            Ok::<_, String>(field(at)?.map(|seconds| Duration::from_millis((seconds * 1e3).round() as u64)))
        };
        let count =
            |at| Ok::<_, String>(field(at)?.map(|count| count.ceil() as u64).filter(|count| *count > 0));
        let limit = time(9)?.filter(|limit| !limit.is_zero());
        let known = time(2)?.zip(time(4)?).zip(count(8)?.or(count(5)?));
        let facts = known.map(|((submitted, run_time), processors)| {
            let run_time = run_time.min(limit.unwrap_or(run_time));
            Facts { submitted: Timestamp(0) + submitted, processors, run_time, limit }
        });
        Ok(Self { number: fields[0].parse().map_err(|_| "field 1 is not a job's number")?, facts })
    }
}

/// Returns when each job starts.
fn run(jobs: &[Facts], processors: u64, order: Order) -> Result<Vec<Timestamp>, Invalid> {
    let cores = |count: u64| Resources::from_iter([(Resource::Cpu, count * Resource::Cpu.scale())]);
    let mut world = World::default();
    let mut tree = QueueTree::default();
    let plain = plain_job()?;
    tree.queues.values_mut().for_each(|queue| queue.order = order);
    world.apply_tree(tree, "")?;
    let template = NodeTemplate { resources: cores(processors), ..NodeTemplate::default() };
    let machine = NodeSpec::from_template(&template, MACHINE.into(), DEFAULT_POOL.into());
    world.join(NodeSpec { max_tasks: u32::MAX, ..machine })?;

    let mut starts = vec![Timestamp(0); jobs.len()];
    let mut coming = jobs.iter().peekable();
    while let Some(next) = coming.peek().map(|job| job.submitted).into_iter().chain(world.next_event()).min()
    {
        world.skip_to(next);
        while let Some(job) = coming.next_if(|job| job.submitted <= next) {
            let mut spec = plain.clone();
            spec.groups[0].request = cores(job.processors);
            spec.groups[0].time_limit = job.limit;
            world.submit("user", spec, Behaviour { runs_for: Some(job.run_time), ..Behaviour::default() })?;
        }
        world.settle();
        let mut finished = Vec::<JobId>::new();
        for (time, event) in world.take_events() {
            match event {
                // Job ids are assigned in order, from 1.
                Event::TaskStarted { attempt, .. } => starts[attempt.task.job.0 as usize - 1] = time,
                Event::JobFinished { job, .. } => finished.push(job),
                _ => {}
            }
        }
        world.decide(Decision::PurgeJobs(finished));
    }
    Ok(starts)
}
