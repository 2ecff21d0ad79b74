//! Builders for the changes that users make to jobs.

use allot_model::{AttemptId, End, JobChange, JobChanged, JobId, NodeId, Progress, TaskChoice};
use allot_state::{Change, Command, Decision, Exit, Job, Rejection, Reply, TaskPlacement, codec};

use crate::log::{ADMIN, Log, placement, snapshot};

pub const SUCCESS: End = End::Exited(0);
pub const FAILURE: End = End::Exited(1);

/// Spaces separate the choices.
fn choices(text: &str) -> Vec<TaskChoice> {
    text.split_whitespace().map(|choice| choice.parse().unwrap()).collect()
}

impl Log {
    /// A cluster with one node that has space for any number of tasks.
    pub fn with_node(version: u32) -> (Self, NodeId) {
        let mut log = Self::at_version(version);
        let node = log.join("n1", "cpu=1000000");
        (log, node)
    }

    pub fn job(&self, id: JobId) -> &Job {
        self.state.jobs().get(id).unwrap()
    }

    pub fn change(&mut self, job: JobId, change: JobChange) -> Result<JobChanged, Rejection> {
        match self.request(ADMIN, Change::Job { job: job.into(), change: change.into() })? {
            Reply::JobChanged(changed) => Ok(*changed),
            other => panic!("{other:?}"),
        }
    }

    pub fn cancel_tasks(&mut self, job: JobId, tasks: &str) -> Result<JobChanged, Rejection> {
        self.change(job, JobChange::CancelTasks { tasks: choices(tasks), grace: None })
    }

    pub fn retry(&mut self, job: JobId, tasks: &str) -> Result<JobChanged, Rejection> {
        self.change(job, JobChange::Retry { tasks: choices(tasks), memory: None, time_limit: None })
    }

    /// Starts at most `most` of the group's startable tasks. Returns whether any has started.
    pub fn start_group(&mut self, job: JobId, group: u32, node: NodeId, most: u32) -> bool {
        let count = self.job(job).groups[group as usize].startable().min(most);
        self.decide_one(Decision::Plan(vec![TaskPlacement { group, ..placement(job, node, count) }])).is_ok()
    }

    /// Ends each live attempt of the job for which `end` gives an exit reason.
    pub fn end_attempts(&mut self, job: JobId, mut end: impl FnMut(AttemptId) -> Option<End>) {
        let live = self.job(job).live_attempts();
        let exits = live.filter_map(|(id, live)| Some((live.node, Exit::unmeasured(id, end(id)?)))).collect();
        self.apply(Command::Exits { exits, refill: None }).unwrap();
    }

    pub fn live_indexes(&self, job: JobId) -> Vec<u32> {
        self.job(job).live_attempts().map(|(id, _)| id.task.index).collect()
    }

    /// The first indexes of the job's tasks in this state.
    pub fn listed(&self, job: JobId, state: Progress, most: usize) -> Vec<u32> {
        let tasks = self.job(job).tasks(self.state.nodes(), (0, 0), Some(state));
        tasks.map(|(_, task)| task.index).take(most).collect()
    }

    /// Continues from a snapshot, and returns its size.
    #[track_caller]
    pub fn reload(&mut self) -> usize {
        let bytes = snapshot(&self.state);
        let loaded = codec::read_snapshot(&mut &bytes[..]).unwrap();
        assert!(loaded == self.state && snapshot(&loaded) == bytes, "the snapshot gives another state");
        self.state = loaded;
        bytes.len()
    }
}
