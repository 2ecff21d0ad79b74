//! Steps on their way through the servers, with the Rust client.

mod access;
mod attempts;
mod failover;
mod memory;

use std::collections::BTreeMap;

use allot_api::{Code, Error, Step, StepEvent, StepOutput, StepSpec, Stream, TaskFilter};
use allot_model::{AttemptId, End, JobId};
use tokio::runtime::Runtime;

use crate::harness::{Client, Cluster, DEADLINE, eventually, until_exists};

/// One user's Rust client, for a test that is not asynchronous.
struct User {
    api: allot_api::Client,
    runtime: Runtime,
}

impl User {
    fn of(client: &Client) -> Self {
        Self { api: client.api().retrying_for(DEADLINE), runtime: Runtime::new().unwrap() }
    }

    #[track_caller]
    fn wait<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(async { tokio::time::timeout(DEADLINE, work).await }).unwrap()
    }

    #[track_caller]
    fn attempt_of(&self, job: u64) -> AttemptId {
        self.wait(self.api.next_attempt(JobId(job), &TaskFilter::default(), 0)).unwrap().unwrap().id
    }

    fn start(&self, attempt: AttemptId, script: &str) -> Result<Step, Error> {
        self.wait(self.api.steps().start(attempt, &shell(script)))
    }
}

/// A request for a call that is made without the Rust client.
fn authorised<T>(client: &Client, message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {}", client.token()).parse().unwrap());
    request
}

fn shell(script: &str) -> StepSpec {
    StepSpec { command: ["sh", "-c", script].map(Into::into).into(), has_input: true, ..StepSpec::default() }
}

/// Submits a job whose tasks run until the file `end` exists.
fn idle_job(client: &Client, flags: &str) -> u64 {
    client.submit(flags, &until_exists("end"))
}

/// Reads standard output, standard error and the end.
async fn read_to_end(output: &mut StepOutput) -> (Vec<u8>, Vec<u8>, End) {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    loop {
        match output.next().await.unwrap() {
            StepEvent::Output(Stream::Stdout, bytes) => stdout.extend(bytes),
            StepEvent::Output(Stream::Stderr, bytes) => stderr.extend(bytes),
            StepEvent::Ended(end) => return (stdout, stderr, end.end),
        }
    }
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T, Error>, expected: Code, cause: &str) {
    match outcome.map(drop) {
        Err(Error::Refused { code, message }) if code == expected && message.contains(cause) => {}
        other => panic!("expected {expected:?} with {cause:?}, not {other:?}"),
    }
}

#[test]
fn a_command_on_all_tasks_goes_through_a_follower_and_is_one_audit_entry() {
    let mut cluster = Cluster::start(3, "");
    let [first, second] = cluster.followers().try_into().unwrap();
    // One node's stream ends at the client's own server, and the other's does not.
    for (node, server) in [("n1", &first), ("n2", &second)] {
        cluster.add_agent_of(&cluster.through(server), node, "--resources cpu=2,memory=8Gi");
    }
    let job = idle_job(&cluster, "--count 4");
    cluster.await_tasks(job, 4, "running");
    let user = User::of(&cluster.through(&first));
    let attempts = user.wait(user.api.attempts(JobId(job), &TaskFilter::default())).unwrap();
    assert_eq!(Vec::from_iter(attempts.iter().map(|it| it.id.task.index)), [0, 1, 2, 3]);

    let script = "echo $ALLOT_TASK_INDEX $OWN; cat >&2; exit $ALLOT_TASK_INDEX";
    let spec = |own: &str| StepSpec { env: BTreeMap::from([("OWN".into(), own.into())]), ..shell(script) };
    // The last step is the second in its attempt.
    let wanted =
        Vec::from_iter(attempts.iter().map(|it| (it.id, &*it.node)).chain([(attempts[0].id, "again")]));
    let steps = user.wait(user.api.steps().start_all(wanted.iter().map(|(id, own)| (*id, spec(own)))));
    for (step, (id, own)) in steps.into_iter().zip(&wanted) {
        let mut step = step.unwrap();
        user.wait(step.input.write(own.to_string().into())).unwrap();
        user.wait(step.input.finish()).unwrap();
        let index = id.task.index;
        let expected = (format!("{index} {own}\n").into(), own.as_bytes().into(), End::Exited(index as u8));
        assert_eq!(user.wait(read_to_end(&mut step.output)), expected);
    }
    let entries = cluster.list("audit").into_iter().filter(|entry| entry["details"]["command"].is_string());
    assert_eq!(entries.count(), 2, "one for the four tasks, and one for the second step");
}

#[test]
fn a_missing_or_ended_attempt_is_refused_by_name_and_a_dropped_step_is_hung_up() {
    let cluster = Cluster::with_cpus(1);
    let job = idle_job(&cluster, "--port web");
    let user = User::of(&cluster);
    let attempt = user.attempt_of(job);
    let find = |group: Option<&str>, index| {
        user.wait(user.api.attempts(JobId(job), &TaskFilter { group: group.map(Into::into), index }))
    };
    assert_refused(find(Some("other"), None), Code::NotFound, "no group named \"other\"");
    assert_refused(find(None, Some(7)), Code::NotFound, "no task 7");
    assert_refused(user.start(AttemptId { number: 2, ..attempt }, "true"), Code::NotFound, "no attempt 2");
    assert_refused(user.start(attempt, "a\0b"), Code::InvalidArgument, "NUL");
    assert_refused(user.wait(user.api.steps().connect(attempt, "22")), Code::NotFound, "it has web");

    let step =
        user.start(attempt, &format!("trap 'touch hung-up; exit' HUP; echo; {}", until_exists("never")));
    user.wait(async { step.unwrap().output.next().await }).unwrap();
    eventually("the step is hung up", || cluster.home.path("hung-up").exists());

    let mut step = user.start(attempt, "echo last words; touch end; sleep 1000").unwrap();
    cluster.wait(job);
    assert_eq!(user.wait(read_to_end(&mut step.output)).0, b"last words\n");
    assert!(matches!(user.wait(step.output.next()), Ok(StepEvent::Ended(end)) if end.with_attempt));
    assert_refused(user.start(attempt, "true"), Code::FailedPrecondition, "has ended");
    assert!(find(None, None).unwrap().is_empty());
    assert_eq!(user.wait(user.api.next_attempt(JobId(job), &TaskFilter::default(), 1)).unwrap(), None);
}
