//! What an adapter and the servers say to each other. An adapter, such as `allot kube`, mirrors another system's
//! nodes, and drives jobs on them: it sizes their groups, and starts and stops the work that is granted room.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::job::check_key;
use crate::name::require;
use crate::{
    AttemptId, End, Filter, GroupSpec, Identity, Invalid, JobId, JobSpec, Labels, Name, QueuePath, Resources,
    Retry, Role, Selector, Taints, Timestamp, check_identifier, check_text, limits,
};

/// The label that has the Kubernetes namespace of a job.
pub const NAMESPACE: &str = "namespace";

/// Only its adapter's jobs run on it, and they run nowhere else.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MirroredNode {
    pub name: Name,
    pub pool: Name,
    pub labels: Labels,
    pub taints: Taints,
    /// Less what others use of it.
    pub capacity: Resources,
    pub max_tasks: u32,
}

/// What is fixed for the life of a driven job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Application {
    pub owner: Identity,
    pub name: Name,
    pub key: Name,
    pub queue: Option<QueuePath>,
    pub priority: i32,
    pub labels: Labels,
}

/// The rest of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Demand {
    /// All its tasks start together. Once they have, each is on its own.
    pub gang: bool,
    /// They keep their positions. One with no live task may be replaced.
    pub groups: Vec<DrivenGroup>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DrivenGroup {
    pub name: Name,
    /// With those that have started or ended, so that a grant which crosses a change on its way is not made twice.
    pub count: u32,
    pub request: Resources,
    pub selector: Selector,
    pub tolerations: Taints,
    /// It is preempted last.
    pub driver: bool,
}

/// One of an adapter's changes. These are stored: append variants, and never change one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Move {
    Mirror(MirroredNode),
    /// Its attempts are lost with it.
    Unmirror(Name),
    Open(Application, Demand),
    Resize(JobId, Demand),
    /// A further task of the group runs there already, whether or not there is room.
    Adopt {
        job: JobId,
        group: u32,
        node: Name,
    },
    /// It is not replaced.
    End(AttemptId, End),
    /// Whether it must not be preempted. Protecting a victim calls its claim off.
    Protect(AttemptId, bool),
    /// Ends the job, and gives back whatever it has.
    Close(JobId),
}

/// A driven job, as its adapter is shown it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DrivenJob {
    pub id: JobId,
    pub key: Name,
    pub queue: QueuePath,
    pub finished: bool,
    pub cancelled: bool,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub demand: Demand,
    /// How many of each group's tasks have had an attempt.
    pub started: Vec<u32>,
    /// In order of id.
    pub grants: Vec<Grant>,
}

/// A live attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    pub id: AttemptId,
    pub node: Name,
    /// Why it must stop.
    pub stop: Option<End>,
    pub protected: bool,
}

/// How an adapter's nodes and jobs differ from a version that it knows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AdapterNews {
    /// The epoch and the index.
    pub version: (u64, u64),
    /// It differs from nothing: what is not listed is gone.
    pub whole: bool,
    /// How long the tenure certainly lasts, from when this was asked for.
    pub lease: Duration,
    pub nodes: Vec<MirroredNode>,
    pub gone_nodes: Vec<Name>,
    pub jobs: Vec<DrivenJob>,
}

/// Why one group of a driven job waits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    pub job: JobId,
    pub group: u32,
    /// How many more of its tasks limits would let run on a cluster that was large enough, after those of the
    /// jobs before it.
    pub headroom: u64,
    /// As `allot why` has them.
    pub kind: String,
    pub message: String,
}

/// Where a job would go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Preview {
    pub queue: QueuePath,
    /// Of the pools that are known. Any other is open.
    pub open_pools: Vec<Name>,
    pub closed_pools: Vec<Name>,
    pub required_selector: Selector,
    pub default_selector: Selector,
}

impl Move {
    pub fn check(&self) -> Result<(), Invalid> {
        match self {
            Self::Mirror(node) => node.check(),
            Self::Unmirror(node) | Self::Adopt { node, .. } => check_identifier("node", node),
            Self::Open(application, demand) => application.check().and_then(|()| demand.check()),
            Self::Resize(_, demand) => demand.check(),
            Self::End(..) | Self::Protect(..) | Self::Close(_) => Ok(()),
        }
    }
}

/// A value may be empty.
fn check_labels(labels: &Labels, most: usize) -> Result<(), Invalid> {
    require!(labels.len() <= most, "more than {most} labels");
    labels.keys().try_for_each(|key| check_text("a label's key", key))?;
    labels
        .values()
        .filter(|value| !value.is_empty())
        .try_for_each(|value| check_text("a label's value", value))
}

impl MirroredNode {
    fn check(&self) -> Result<(), Invalid> {
        check_identifier("node", &self.name)?;
        check_identifier("pool", &self.pool)?;
        check_labels(&self.labels, limits::MIRRORED_LABELS)?;
        require!(
            self.max_tasks as usize <= limits::TASKS_PER_NODE,
            "more than {} tasks",
            limits::TASKS_PER_NODE
        );
        self.capacity.check_node()
    }
}

impl Application {
    pub fn check(&self) -> Result<(), Invalid> {
        require!(self.owner.role == Role::User, "the owner is not a user");
        self.owner.check()?;
        check_text("the job's name", &self.name)?;
        check_key(&self.key)?;
        check_labels(&self.labels, limits::JOB_LABELS)
    }

    pub fn spec(&self, demand: &Demand, adapter: &Name) -> JobSpec {
        JobSpec {
            name: self.name.clone(),
            key: Some(self.key.clone()),
            queue: self.queue.clone(),
            priority: self.priority,
            labels: self.labels.clone(),
            gang: demand.gang,
            driven: true,
            groups: demand.groups.iter().map(|group| group.spec(adapter)).collect(),
            ..JobSpec::default()
        }
    }
}

impl Demand {
    pub fn of(spec: &JobSpec) -> Self {
        let group = |group: &GroupSpec| DrivenGroup {
            name: group.name.clone(),
            count: group.count,
            request: group.request.clone(),
            selector: group.filter.selector.clone(),
            tolerations: group.filter.tolerations.clone(),
            driver: group.driver,
        };
        Self { gang: spec.gang, groups: spec.groups.iter().map(group).collect() }
    }

    fn check(&self) -> Result<(), Invalid> {
        require!(!self.groups.is_empty(), "the job has no group of tasks");
        require!(self.groups.len() <= limits::GROUPS_PER_JOB, "more than {} groups", limits::GROUPS_PER_JOB);
        let tasks: u64 = self.groups.iter().map(|group| u64::from(group.count)).sum();
        require!(tasks <= limits::TASKS_PER_JOB.into(), "more than {} tasks", limits::TASKS_PER_JOB);
        require!(!self.gang || tasks <= limits::GANG, "a gang has more than {} tasks", limits::GANG);
        let mut names = BTreeSet::new();
        for group in &self.groups {
            check_identifier("group", &group.name)?;
            require!(names.insert(&group.name), "two groups are named `{}`", group.name);
            require!(!self.gang || group.count > 0, "group `{}` of the gang has no task", group.name);
            group.spec(&Name::default()).check_asks()?;
        }
        Ok(())
    }
}

impl DrivenGroup {
    pub fn spec(&self, adapter: &Name) -> GroupSpec {
        let Self { name, count, request, selector, tolerations, driver } = self.clone();
        GroupSpec {
            name,
            count,
            request,
            filter: Filter { selector, tolerations, adapter: Some(adapter.clone()) },
            retry: Retry { backoff: Duration::ZERO, ..Retry::default() },
            grace: Duration::ZERO,
            driver,
            ..GroupSpec::default()
        }
    }
}
