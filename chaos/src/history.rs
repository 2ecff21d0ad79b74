//! The history that a run leaves for the checker. The driver and the tasks append one JSON record on each
//! line.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

const FILE: &str = "history.jsonl";

/// Microseconds on the machine's monotonic clock, which every process shares and no fault changes.
pub type Time = i64;
pub const SECOND: Time = 1_000_000;
/// A time that is later than any run, and that does not overflow when a duration is added.
pub const NEVER: Time = Time::MAX / 2;

pub fn now() -> Time {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec * SECOND + time.tv_nsec / 1000
}

pub fn micros(duration: Duration) -> Time {
    duration.as_micros() as Time
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Setup(Setup),
    Op(Op),
    Fault(Fault),
    Mark(Mark),
    Exit(Exit),
    /// The leader, as the servers report it. Only the timeline uses this, since the checker does not trust
    /// the servers.
    Leader(Time, Option<String>),
    /// Something that had to happen did not happen before its timeout.
    Stuck(Time, String),
    /// The run reached its end.
    End(Time),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Setup {
    pub at: Time,
    pub seed: u64,
    pub servers: usize,
    pub node_cpus: u32,
    pub node_timeout: Time,
    pub left_out: Vec<String>,
}

/// One call by a client, with all of its retries.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Op {
    pub client: String,
    pub from: Time,
    pub to: Time,
    pub call: Call,
    pub reply: Reply,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    Submit(Job),
    /// Has the job's key, or its name if it has no key. A job with no key is looked up by its id.
    Cancel(String),
    Status(String),
    ListJobs,
    ApplyQueues {
        version: u32,
        cap: u32,
    },
    ExportQueues,
    Upload(String),
    Download(String),
    Outputs(String),
    Logs(String),
    Drain(String),
    Resume(String),
    Verify,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    Submitted(u64),
    KeyInUse,
    Cancelled {
        id: u64,
        already_finished: bool,
    },
    Job(JobStatus),
    NoSuchJob,
    Jobs(Vec<JobStatus>),
    Version(u32),
    /// The checksum of the bytes that arrived.
    Checksum(String),
    Texts(Vec<Text>),
    /// The digest of each server that answered.
    Digests(BTreeMap<String, String>),
    Refused(String),
    /// The client gave up, and says that nothing was changed.
    Failed(String),
    /// The client gave up, and the change may yet be made.
    Unknown(String),
}

impl Reply {
    pub fn is_answer(&self) -> bool {
        !matches!(self, Self::Failed(_) | Self::Unknown(_))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// Each call of submit has a new name. The servers accept two jobs of one name, so a doubled submission
    /// is visible.
    pub name: String,
    pub key: Option<String>,
    pub queue: Queue,
    pub tasks: u32,
    pub cpus: u32,
    /// A parked job asks for a resource that no node has, so it changes only when a client cancels it.
    pub parked: bool,
    /// Whether the job has `on_disconnect = "stop"`.
    pub stop: bool,
    /// The checksum of its input. Such a job also leaves outputs.
    pub input: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Queue {
    #[default]
    Plain,
    /// This queue has a `max`, which changes during the run.
    Capped,
    /// This is the only queue whose tasks may be preempted.
    Batch,
    /// This is the only queue that preempts.
    Urgent,
}

/// A job as a client was shown it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobStatus {
    pub id: u64,
    pub name: String,
    pub waiting: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub cancelled: u32,
}

impl JobStatus {
    pub fn is_finished(&self) -> bool {
        self.waiting + self.running == 0
    }
}

/// What was read of one attempt's output file or standard output.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Text {
    pub index: u32,
    pub attempt: u32,
    pub text: String,
    /// Whether the reader was told that some of the text was unavailable.
    pub partial: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum FaultKind {
    Kill,
    Terminate,
    Freeze,
    Partition,
    LostReplies,
    Delay,
    FullDisk,
    Wipe,
    Damage,
    PowerLoss,
    Clock,
    Membership,
    Transfer,
    /// This kind is never injected. The machine itself did not run the driver for a while.
    #[value(skip)]
    Stall,
}

impl fmt::Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().as_ref().map_or("stall", |value| value.get_name()))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub kind: FaultKind,
    pub from: Time,
    pub to: Time,
    /// Servers, nodes, or the balancer.
    pub targets: Vec<String>,
    pub detail: String,
}

/// A task's own record that it was alive.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Mark {
    pub at: Time,
    /// A random number that tells two starts of one attempt apart.
    pub process: u64,
    pub step: Step,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Start(Origin),
    #[default]
    Alive,
    Terminated,
    Done,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    pub job: String,
    pub id: u64,
    pub index: u32,
    pub attempt: u32,
    pub node: String,
    /// The checksum of the input that it found.
    pub input: Option<String>,
}

/// One process of a task, put together from its marks. It was alive at least from `from` to `to`.
#[derive(Clone, Debug, Default)]
pub struct Attempt {
    pub origin: Origin,
    pub from: Time,
    pub to: Time,
    pub terminated: Option<Time>,
    pub done: bool,
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Origin { job, id, index, attempt, node, .. } = &self.origin;
        write!(f, "{job} (job {id}) task {index} attempt {attempt} on {node}")
    }
}

/// The exit of a server, an agent or the balancer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Exit {
    pub at: Time,
    pub member: String,
    /// The last SIGTERM or SIGKILL that the driver sent to the process.
    pub sent: Option<i32>,
    pub code: Option<i32>,
    pub signal: Option<i32>,
    /// The member's directory, which a message about a disk failure must name.
    pub dir: String,
    pub panic: Option<String>,
    pub last_words: String,
}

pub struct Recorder(File);

impl Recorder {
    pub fn open(folder: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(folder.join(FILE));
        file.map(Self).context("cannot open the history")
    }

    /// Appends the record in one write, so that the records of different processes do not interleave.
    pub fn record(&self, record: Record) {
        let mut line = serde_json::to_vec(&record).expect("a record is plain data");
        line.push(b'\n');
        (&self.0).write_all(&line).expect("a history with a gap cannot be judged");
    }
}

#[derive(Clone, Debug, Default)]
pub struct History {
    pub setup: Setup,
    /// These are in the order in which they returned.
    pub ops: Vec<Op>,
    pub faults: Vec<Fault>,
    /// These are in the order in which they started.
    pub attempts: Vec<Attempt>,
    pub exits: Vec<Exit>,
    pub leaders: Vec<(Time, Option<String>)>,
    pub stuck: Vec<(Time, String)>,
    pub end: Time,
}

impl History {
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut history = Self::default();
        let mut attempts = BTreeMap::<u64, Attempt>::new();
        let mut end = None;
        for (line, number) in text.lines().zip(1..) {
            match serde_json::from_str(line).with_context(|| format!("{}:{number}", path.display()))? {
                Record::Setup(setup) => history.setup = setup,
                Record::Op(op) => history.ops.push(op),
                Record::Fault(fault) => history.faults.push(fault),
                Record::Exit(exit) => history.exits.push(exit),
                Record::Leader(at, leader) => history.leaders.push((at, leader)),
                Record::Stuck(at, what) => history.stuck.push((at, what)),
                Record::End(at) => end = Some(at),
                Record::Mark(Mark { at, process, step }) => {
                    let attempt = attempts.entry(process).or_default();
                    attempt.to = at;
                    match step {
                        Step::Start(origin) => {
                            attempt.origin = origin;
                            attempt.from = at;
                        }
                        Step::Alive => {}
                        Step::Terminated => attempt.terminated = Some(at),
                        Step::Done => attempt.done = true,
                    }
                }
            }
        }
        history.end = end.with_context(|| format!("{} is of a run that was cut short", path.display()))?;
        history.attempts = attempts.into_values().collect();
        history.attempts.sort_by_key(|attempt| attempt.from);
        history.ops.sort_by_key(|op| op.to);
        history.faults.sort_by_key(|fault| fault.from);
        Ok(history)
    }

    /// Converts a time to seconds since the workload began.
    pub fn seconds(&self, at: Time) -> f64 {
        (at - self.setup.at) as f64 / SECOND as f64
    }

    pub fn submissions(&self) -> impl Iterator<Item = (&Job, &Op)> {
        self.ops.iter().filter_map(|op| if let Call::Submit(job) = &op.call { Some((job, op)) } else { None })
    }

    pub fn summary(&self) -> String {
        format!(
            "Seed {}, {} servers, {:.0} s: {} faults, {} changes of leader, {} calls ({} given up), {} jobs, \
             {} attempts ({} stopped, {} repeats)",
            self.setup.seed,
            self.setup.servers,
            self.seconds(self.end),
            self.faults.len(),
            self.leaders.iter().filter(|(_, leader)| leader.is_some()).count().saturating_sub(1),
            self.ops.len(),
            self.ops.iter().filter(|op| !op.reply.is_answer()).count(),
            self.submissions().filter(|(_, op)| matches!(op.reply, Reply::Submitted(_))).count(),
            self.attempts.len(),
            self.attempts.iter().filter(|attempt| !attempt.done).count(),
            self.attempts.iter().filter(|attempt| attempt.origin.attempt > 1).count(),
        )
    }
}
