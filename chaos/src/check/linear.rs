//! Checks linearizability with porcupine. Each key, each job without a key, and the queue file is a separate
//! object. A history is linearizable if the history of every object is.

use std::collections::BTreeMap;
use std::time::Duration;

use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};

use super::{Checker, Property};
use crate::history::{Call, JobStatus, NEVER, Op, Reply};

const SEARCH_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone)]
struct Object;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct State {
    /// The newest job of that key or name.
    job: Option<JobState>,
    /// The version of the queue file.
    version: u32,
}

/// A running job makes progress without any call, so this records only the progress that has been observed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct JobState {
    name: String,
    /// The id is unknown if the submitter gave up.
    id: Option<u64>,
    parked: bool,
    cancelled: bool,
    finished: bool,
    succeeded: u32,
}

impl JobState {
    fn identified(self, id: u64) -> Option<Self> {
        self.id.is_none_or(|known| known == id).then_some(Self { id: Some(id), ..self })
    }

    fn cancel(self) -> Self {
        Self { cancelled: self.cancelled || !self.finished, finished: self.finished || self.parked, ..self }
    }

    /// Whether a call may find the job finished, or unfinished, given what has been observed.
    fn may_be(&self, finished: bool) -> bool {
        finished == self.finished || (finished && !self.parked)
    }

    fn show(self, seen: &JobStatus) -> Option<Self> {
        let is_valid = seen.name == self.name
            && self.may_be(seen.is_finished())
            && seen.succeeded >= self.succeeded
            && if self.cancelled { seen.waiting == 0 } else { seen.cancelled == 0 };
        let job = self.identified(seen.id).filter(|_| is_valid)?;
        Some(Self { finished: seen.is_finished(), succeeded: seen.succeeded, ..job })
    }
}

/// Returns the next state, or `None` if the call could not have had that reply in that state.
fn step(state: &State, call: &Call, reply: &Reply) -> Option<State> {
    let job = state.job.clone();
    let same = Some(state.clone());
    let with = |job| Some(State { job: Some(job), ..State::default() });
    let taken = job.as_ref().is_some_and(|job| !job.finished);
    match (call, reply) {
        (Call::Submit(_), Reply::KeyInUse | Reply::Unknown(_)) if taken => same,
        (Call::Submit(new), Reply::Submitted(_) | Reply::Unknown(_)) if !taken => {
            let id = if let Reply::Submitted(id) = reply { Some(*id) } else { None };
            with(JobState { name: new.name.clone(), id, parked: new.parked, ..JobState::default() })
        }
        (Call::Cancel(_), Reply::Cancelled { id, already_finished }) => {
            let job = job?.identified(*id).filter(|job| job.may_be(*already_finished))?;
            with(JobState { finished: *already_finished, ..job }.cancel())
        }
        (Call::Cancel(_), Reply::Unknown(_)) => job.map_or(same, |job| with(job.cancel())),
        (Call::Status(_), Reply::Job(seen)) => with(job?.show(seen)?),
        (Call::Cancel(_) | Call::Status(_), Reply::NoSuchJob) if job.is_none() => same,
        (Call::ApplyQueues { version, .. }, _) => Some(State { version: *version, job: None }),
        (Call::ExportQueues, Reply::Version(version)) if *version == state.version => same,
        _ => None,
    }
}

impl Model for Object {
    type State = State;
    type Op = (Call, Reply);
    type Metadata = ();

    fn init() -> State {
        State::default()
    }

    fn step(state: &State, (call, reply): &Self::Op) -> (bool, State) {
        step(state, call, reply).map_or_else(|| (false, state.clone()), |next| (true, next))
    }
}

/// A change of unknown outcome never returns. It may then be ordered last, which is the same as never taking
/// effect.
fn operation(op: &Op) -> Operation<Object> {
    Operation {
        client_id: None,
        call_time: op.from,
        return_time: if op.reply.is_answer() { op.to } else { NEVER },
        op: (op.call.clone(), op.reply.clone()),
        metadata: None,
    }
}

fn check_history(ops: &[Operation<Object>]) -> CheckResult {
    check_operations_timeout(ops, SEARCH_LIMIT)
}

impl Checker<'_> {
    pub(super) fn check_linearizability(&mut self) {
        let mut objects = BTreeMap::<&str, Vec<Op>>::new();
        for op in
            self.history.ops.iter().filter(|op| !matches!(op.reply, Reply::Failed(_) | Reply::Refused(_)))
        {
            let object = match &op.call {
                Call::Submit(job) => job.key.as_ref().unwrap_or(&job.name),
                Call::Cancel(name) | Call::Status(name) => name,
                Call::ApplyQueues { .. } | Call::ExportQueues => "the queue file",
                _ => continue,
            };
            objects.entry(object).or_default().push(op.clone());
        }
        // The last listing is also a read of each job that has no key.
        for op in &self.history.ops {
            let Reply::Jobs(jobs) = &op.reply else { continue };
            for job in jobs {
                if let Some(ops) = objects.get_mut(job.name.as_str()) {
                    let call = Call::Status(job.name.clone());
                    let reply = Reply::Job(job.clone());
                    ops.push(Op { client: op.client.clone(), from: op.from, to: op.to, call, reply });
                }
            }
        }
        for (object, ops) in objects {
            self.check_object(object, &ops);
        }
        self.check_order_of_ids();
    }

    fn check_object(&mut self, object: &str, ops: &[Op]) {
        let (at, evidence) = match check_history(&ops.iter().map(operation).collect::<Vec<_>>()) {
            CheckResult::Ok => return,
            CheckResult::Unknown => {
                (self.history.end, format!("{object}: no order was found in {SEARCH_LIMIT:?}"))
            }
            CheckResult::Illegal => {
                let op = first_impossible(ops);
                (op.to, format!("{object}: no order explains that {} was told {:?}", op.client, op.reply))
            }
        };
        self.report(Property::Linearizable, at, evidence);
    }

    /// Checks that ids rise in the order of submission, which is the one rule that spans objects.
    fn check_order_of_ids(&mut self) {
        // The highest id so far, at each acknowledgement.
        let mut highest: Vec<(_, u64)> = Vec::new();
        for (job, op) in self.history.submissions() {
            let Reply::Submitted(id) = op.reply else { continue };
            let earlier = &highest[..highest.partition_point(|(to, _)| *to < op.from)];
            if let Some((_, earlier)) = earlier.last().filter(|(_, earlier)| *earlier >= id) {
                let evidence = format!("{} became job {id} after job {earlier} was acknowledged", job.name);
                self.report(Property::Linearizable, op.to, evidence);
            }
            highest.push((op.to, highest.last().map_or(id, |(_, highest)| id.max(*highest))));
        }
    }
}

/// Returns the first call whose reply makes the history impossible, whatever the calls then in flight are
/// told.
fn first_impossible(ops: &[Op]) -> &Op {
    let possible_until = |last: &Op| {
        let known = ops.iter().filter(|op| op.from <= last.to).filter_map(|op| match op.call {
            _ if op.to <= last.to => Some(operation(op)),
            Call::Status(_) | Call::ExportQueues => None,
            _ => Some(operation(&Op { reply: Reply::Unknown(String::new()), ..op.clone() })),
        });
        check_history(&known.collect::<Vec<_>>()) != CheckResult::Illegal
    };
    &ops[ops.partition_point(possible_until).min(ops.len() - 1)]
}
