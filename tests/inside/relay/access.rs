//! Who may work inside a job, and what the audit log says of it.

use allot_api::{Code, StepEvent, TaskFilter};
use allot_model::{JobId, Signal, SignalTarget};
use serde_json::{Value, json};

use super::{User, assert_refused, idle_job, read_to_end};
use crate::harness::{Client, Cluster, eventually};

/// The user and the details of each entry about the job, after its submission.
fn audited(client: &Client, job: u64) -> Vec<Value> {
    let entries = client.list("audit").into_iter().filter(|entry| entry["job"] == job).skip(1);
    entries.map(|entry| json!([entry["user"], entry["details"]])).collect()
}

#[test]
fn only_the_owner_and_admins_may_and_each_command_is_audited() {
    let cluster = Cluster::with_cpus(1);
    cluster.apply_queues("[queue.default]\nadmin = ['cy']\n");
    let [ana, bo, cy] = ["ana", "bo", "cy"].map(|name| cluster.user(name));
    let job = idle_job(&ana, "--port web");
    let owner = User::of(&ana);
    let attempt = owner.attempt_of(job);

    for line in [
        format!("exec {job} -- touch intruded"),
        format!("signal {job} KILL"),
        format!("port-forward {job} web"),
    ] {
        bo.output(&line).says(&["belongs to ana"]);
    }
    // The commands above stop at the search for attempts, which a program can leave out. cy is the queue's admin.
    for other in [&bo, &cy].map(User::of) {
        let steps = other.api.steps();
        let refusals = [
            other.wait(other.api.attempts(JobId(job), &TaskFilter::default())).map(drop),
            other.start(attempt, "touch intruded").map(drop),
            other.wait(steps.attach(attempt, None)).map(drop),
            other.wait(steps.connect(attempt, "web")).map(drop),
            other.wait(steps.signal_tasks([attempt], Signal::KILL, SignalTarget::All)).remove(0),
        ];
        refusals.into_iter().for_each(|it| assert_refused(it, Code::PermissionDenied, "belongs to ana"));
    }

    for user in [&owner, &owner, &User::of(&cluster)] {
        let mut step = user.start(attempt, "echo private").unwrap();
        assert_eq!(user.wait(read_to_end(&mut step.output)).0, b"private\n");
    }
    let steps = owner.api.steps();
    owner.wait(steps.signal_tasks([attempt], Signal::CONT, SignalTarget::Task)).remove(0).unwrap();
    for _ in 0..2 {
        assert_refused(owner.wait(steps.connect(attempt, "web")), Code::FailedPrecondition, "listen");
    }
    let command = json!({"command": "sh -c echo private"});
    let expected = [
        json!(["ana", command]),
        json!(["ana", command]),
        json!(["admin", command]),
        json!(["ana", {"signal": "18", "to": "task"}]),
        json!(["ana", {"port": "web"}]),
    ];
    assert_eq!(audited(&cluster, job), expected);
    assert!(!bo.ok("events --json").contains("private") && !bo.ok("audit --json").contains("private"));
    assert!(!cluster.home.path("intruded").exists());
    assert_eq!(cluster.task(job)["state"], "running");
}

#[test]
fn a_session_continues_with_the_token_that_replaces_its_first() {
    let cluster = Cluster::with_cpus(1);
    let ana = cluster.user("ana");
    let (replace, token) = tokio::sync::watch::channel(ana.token().to_owned());
    let mut user = User::of(&ana);
    user.api = user.api.with_token_source(move || token.borrow().clone());
    let mut step = user.start(user.attempt_of(idle_job(&ana, "")), "cat").unwrap();
    user.wait(step.input.write("one ".into())).unwrap();

    let first = cluster.list("token ls").into_iter().find(|token| token["user"] == "ana").unwrap();
    replace.send_replace(cluster.user("ana").token().to_owned());
    cluster.ok(&format!("token revoke {}", first["id"]));
    user.wait(step.input.write("two".into())).unwrap();
    user.wait(step.input.finish()).unwrap();
    assert_eq!(user.wait(read_to_end(&mut step.output)).0, b"one two");
}

#[test]
fn a_revoked_token_ends_its_open_session() {
    let cluster = Cluster::with_cpus(1);
    let ana = cluster.user("ana");
    let user = User::of(&ana);
    let mut step = user.start(user.attempt_of(idle_job(&ana, "")), "tee typed").unwrap();
    user.wait(step.input.write("before\n".into())).unwrap();
    assert!(matches!(user.wait(step.output.next()), Ok(StepEvent::Output(..))));
    assert_eq!(cluster.metric("s1", "allot_step_streams"), 1.0);

    cluster.ok("token revoke --user ana");
    assert_refused(user.wait(step.input.write("after\n".into())), Code::Unauthenticated, "revoked");
    assert_refused(user.wait(step.output.next()), Code::Unauthenticated, "revoked");
    eventually("the stream has ended", || cluster.metric("s1", "allot_step_streams") == 0.0);
    eventually("the first line is written", || cluster.home.read("typed") == "before\n");
}
