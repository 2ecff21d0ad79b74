//! Where a step runs, and how it ends.

use std::fs;
use std::time::Duration;

use allot_api::proto::step_request::Operation;
use allot_api::proto::{self, StepStart};
use allot_model::{End, StartFailure};
use rustix::process::Signal;
use tonic::Code;

use super::{Step, run, shell};
use crate::node::Node;
use crate::server::{full, task};
use crate::{FOREVER, soon};

/// Prints all that a step must have in common with its attempt.
const SURROUNDINGS: &str = "pwd -P; id; umask; echo $TMPDIR $HOME $ALLOT_JOB_ID; readlink /proc/self/ns/mnt; \
    cat /proc/self/cgroup /proc/self/limits; grep Cpus_allowed: /proc/self/status";

#[tokio::test]
async fn a_step_has_its_attempts_surroundings_and_its_own_variables_directory_and_exit() {
    let mut node = Node::new().await;
    let mut task =
        task(1, &["sh", "-c", &format!("mkdir sub; ({SURROUNDINGS}) > it; mv it seen; sleep 600")]);
    task.launch.env = [("A", "task"), ("B", "task")].map(|(name, value)| (name.into(), value.into())).into();
    let mut peer = node.connect(1, &[&task]).await;
    let expected = run(&mut peer, &task, "until cat seen; do sleep 0.01; done").await;
    assert_eq!(run(&mut peer, &task, SURROUNDINGS).await, expected);

    let start = StepStart {
        env: [("A".into(), "step".into())].into(),
        unset: vec!["B".into()],
        workdir: Some("sub".into()),
        ..shell("echo $A ${B-none} ${PWD##*/}; ls /proc/$$/fd; cat; echo oops > /dev/stderr; exit 7")
    };
    let mut step = Step::start(&mut peer, &task, start).await;
    assert_eq!(step.finish(&mut peer).await, End::Exited(7));
    assert_eq!([step.text(0), step.text(1)], ["step none sub\n0\n1\n2\n", "oops\n"]);
    assert!(!step.end.unwrap().with_attempt);
    assert_eq!(peer.text(&task).await, ["", ""]);
}

#[tokio::test]
#[ignore = "needs root and unshare; .ci/run runs it"]
async fn a_step_under_another_account_shares_only_a_mount_namespace_that_the_keeper_made() {
    let mut node = Node::new().await;
    node.config.task_user = Some("nobody".into());
    let script = "echo shared > /dev/shm/file; echo $$ > pid; exec sleep 600";
    let plain = task(1, &["sh", "-c", &format!("({SURROUNDINGS}) > seen; {script}")]);
    let covering =
        task(2, &["unshare", "-Urm", "sh", "-c", &format!("mount -t tmpfs own /usr/share; {script}")]);
    let mut peer = node.connect(1, &[&plain, &covering]).await;
    for task in ["1.0.0.1", "2.0.0.1"] {
        let pid = node.config.dir.join("tasks").join(task).join("work/pid");
        node.lines(pid.to_str().unwrap()).await;
    }
    let expected = run(&mut peer, &plain, "cat seen").await;
    assert!(expected.contains("(nobody)"), "{expected}");
    assert_eq!(run(&mut peer, &plain, SURROUNDINGS).await, expected);
    assert_eq!(run(&mut peer, &plain, "cat /dev/shm/file > /dev/stdout").await, "shared\n");

    assert_ne!(run(&mut peer, &covering, "ls /usr/share; echo new > /dev/shm/later").await, "");
    assert_eq!(run(&mut peer, &covering, "ls /dev/shm").await, "later\n");
}

#[tokio::test]
async fn a_step_that_cannot_start_says_why_and_harms_neither_the_task_nor_the_node() {
    let mut node = Node::new().await;
    let task = node.script(1, "await release");
    let mut peer = node.connect(1, &[&task]).await;
    let missing = StepStart { command: vec!["no-such-program".into()], ..Default::default() };
    let astray = StepStart { workdir: Some("nowhere".into()), ..shell("true") };
    for (start, kind, text) in [
        (missing, StartFailure::ProgramNotFound, "not in the task's PATH"),
        (astray, StartFailure::NoWorkdir, "/nowhere"),
        (shell("nul\0"), StartFailure::Other, "nul byte"),
    ] {
        let mut step = Step::start(&mut peer, &task, start).await;
        assert_eq!(step.finish(&mut peer).await, End::CouldNotStart(kind));
        assert!(step.text(1).contains(text), "{}", step.text(1));
    }
    node.write("release");
    assert_eq!(peer.end_of(&task).await, End::Exited(0));
    assert_eq!(peer.heartbeat().await.fault, None);
}

#[tokio::test]
async fn steps_and_what_they_left_behind_die_with_the_attempt_and_their_output_remains() {
    let mut node = Node::new().await;
    let task = node.script(1, "await release");
    let mut peer = node.connect(1, &[&task]).await;
    let mut parent = Step::start(&mut peer, &task, shell("sleep 600 & echo $! > daemon; echo left")).await;
    assert_eq!((parent.finish(&mut peer).await, parent.text(0)), (End::Exited(0), "left\n".into()));
    assert_eq!(parent.text(1).matches("a background process still has").count(), 1);
    let daemon = node.process("daemon").await;
    let mut step = Step::start(&mut peer, &task, shell("echo last; echo $$ > step; exec sleep 600")).await;
    let process = node.process("step").await;
    assert!(daemon.is_running());

    node.write("release");
    assert_eq!(peer.end_of(&task).await, End::Exited(0));
    assert!(!daemon.is_running() && !process.is_running());
    let late = Step::new(&task).refusal(&mut peer, Operation::Start(shell("true"))).await;
    assert_eq!(late.0, Code::FailedPrecondition);
    peer.change(&[], &[task.id]).await;
    peer.catch_up().await;
    assert_eq!(step.finish(&mut peer).await, End::Signalled(15));
    assert_eq!((step.text(0), step.end.unwrap().with_attempt), ("last\n".into(), true));
}

#[tokio::test]
async fn a_step_that_exits_just_after_the_first_process_keeps_its_own_result() {
    let mut node = Node::new().await;
    let task = node.script(1, "echo $PPID > keeper; echo $$ > first; await release");
    let mut peer = node.connect(1, &[&task]).await;
    let script = "echo $$ > step; until [ -s release ]; do sleep 0.01; done";
    let mut step = Step::start(&mut peer, &task, shell(script)).await;
    let keeper = node.process("keeper").await;
    keeper.signal(Signal::STOP);
    node.write("release");
    for name in ["first", "step"] {
        node.process(name).await.gone().await;
    }
    keeper.signal(Signal::CONT);
    assert_eq!(step.finish(&mut peer).await, End::Exited(0));
    assert!(!step.end.unwrap().with_attempt);
}

#[tokio::test]
async fn a_step_whose_output_is_not_read_blocks_and_loses_nothing() {
    let mut node = Node::new().await;
    let task = node.script(1, "await release");
    let mut peer = node.connect(1, &[&task]).await;
    let mut step = Step::start(&mut peer, &task, shell("seq 500000; seq 200000 >&2; echo > printed")).await;
    soon("the buffer to fill", async {
        while step.peek(&mut peer, 0).await.stdout.unwrap().written < 512 << 10 {}
    })
    .await;
    peer.catch_up().await;
    assert_eq!(step.peek(&mut peer, 0).await.stdout.unwrap().written, 512 << 10);
    assert!(!node.path("printed").exists());

    assert_eq!(step.finish(&mut peer).await, End::Exited(0));
    let lines = |count: u32| String::from_iter((1..=count).map(|number| format!("{number}\n")));
    assert!(step.text(0) == lines(500_000) && step.text(1) == lines(200_000));
}

#[tokio::test]
async fn a_closed_step_is_hung_up_and_never_starts_again() {
    let mut node = Node::new().await;
    let task = node.script(1, "await release");
    let mut peer = node.connect(1, &[&task]).await;
    let start = shell("echo ran >> log; echo $$ > step; exec sleep 600");
    let step = Step::start(&mut peer, &task, start.clone()).await;
    let process = node.process("step").await;
    step.close(&mut peer).await;
    process.gone().await;

    let overtaken = Step::new(&task);
    overtaken.close(&mut peer).await;
    for step in [step, overtaken] {
        step.done(&mut peer, Operation::Start(start.clone())).await;
        assert_eq!(step.refusal(&mut peer, Operation::Read(Default::default())).await.0, Code::NotFound);
    }
    assert_eq!(run(&mut peer, &task, "cat log").await, "ran\n");
}

#[tokio::test]
#[ignore = "slow; .ci/run runs it"]
async fn what_ignores_the_hang_up_is_killed_without_seeing_the_end_of_its_input() {
    let mut node = Node::new().await;
    let task = node.script(1, "await release");
    let mut peer = node.connect(1, &[&task]).await;
    let script = r#"sh -c 'trap "" HUP; echo $$ > reader; cat; echo > ended'; exit"#;
    let step = Step::start(&mut peer, &task, StepStart { has_input: true, ..shell(script) }).await;
    let reader = node.process("reader").await;
    step.close(&mut peer).await;
    reader.gone().await;
    assert_eq!(run(&mut peer, &task, "ls ended 2> /dev/null; true").await, "");
}

#[tokio::test]
#[ignore = "waits for a minute; .ci/extended runs it"]
async fn a_silent_clients_step_is_hung_up_and_an_active_clients_is_not() {
    let mut node = Node::new().await;
    let task = node.script(1, "sleep 600");
    let mut peer = node.connect(1, &[&task]).await;
    let active = Step::start(&mut peer, &task, shell("echo $$ > active; exec sleep 600")).await;
    Step::start(&mut peer, &task, shell("echo $$ > silent; exec sleep 600")).await;
    let silent = node.process("silent").await;
    for _ in 0..12 {
        if silent.is_running() {
            assert_eq!(active.peek(&mut peer, 1).await.end, None);
        }
    }
    assert!(!silent.is_running() && node.process("active").await.is_running());
}

#[tokio::test]
async fn steps_past_the_limit_are_refused_until_one_is_closed() {
    let mut node = Node::new().await;
    node.config.keeper_command.splice(0..0, ["sh", "-c", r#"ulimit -n 86; exec "$0" "$1""#].map(Into::into));
    let task = node.script(1, "await release");
    let mut peer = node.connect(1, &[&task]).await;
    let mut first = Step::start(&mut peer, &task, shell("true")).await;
    Step::start(&mut peer, &task, shell("sleep 600")).await;
    let (code, why) = Step::new(&task).refusal(&mut peer, Operation::Start(shell("true"))).await;
    assert_eq!((code, why.contains("may have 2 steps")), (Code::ResourceExhausted, true), "{why}");
    first.finish(&mut peer).await;
    first.close(&mut peer).await;
    assert_eq!(run(&mut peer, &task, "echo again").await, "again\n");
}

#[tokio::test]
async fn a_step_under_a_lease_dies_with_its_keeper() {
    let (node, mut peer) = Node::connected().await;
    let mut task = node.script(1, "echo $PPID > keeper; await release");
    task.lease = Some(Duration::from_secs(600));
    peer.change(&[&task], &[]).await;
    while peer.read(task.id, 0).await.missing {
        crate::leases::renew(&mut peer).await;
    }
    Step::start(&mut peer, &task, shell("echo $$ > step; exec sleep 600")).await;
    let (keeper, step) = (node.process("keeper").await, node.process("step").await);
    let mut node = node;
    node.stop_agent().await;
    keeper.signal(Signal::KILL);
    step.gone().await;
}

#[tokio::test]
async fn a_member_without_a_command_runs_only_steps_until_it_is_stopped() {
    let (node, mut peer) = Node::connected().await;
    let mut member = node.script(1, "echo > ran");
    member.launch.leader_only = true;
    let mut view = full(2, &[&member]);
    view.gangs = vec![proto::Gang { members: vec![Default::default(); 2], key: None }];
    (view.assigned[0].gang, view.assigned[0].rank) = (Some(0), 1);
    peer.send_state(view).await;

    assert_eq!(run(&mut peer, &member, "echo $ALLOT_RANK").await, "1\n");
    let mut step = Step::start(&mut peer, &member, shell("sleep 600")).await;
    peer.catch_up().await;
    assert!(!peer.exits.contains_key(&member.id));
    assert_eq!(peer.run(&member.stopped(End::Cancelled, FOREVER)).await, End::Cancelled);
    assert_eq!(step.finish(&mut peer).await, End::Signalled(15));
    assert!(!fs::exists(node.path("ran")).unwrap());
}
