//! `exec` and `signal`.

use serde_json::{Value, json};

use crate::harness::{Cluster, Signal, eventually, is_alive};

const FOREVER: &str = "exec sleep 600";

#[test]
fn a_command_runs_in_the_task_with_its_own_output_and_exit_code() {
    let cluster = Cluster::with_cpus(1);
    cluster.home.sh("mkdir inner");
    let job = cluster.submit("-e A=task -e B=task", FOREVER);
    let exec = |flags: &str, script: &str| {
        cluster.call(&format!("exec {job} {flags} -- sh -c")).args([script]).output()
    };

    let output = exec("-e B=step", "echo $ALLOT_JOB_ID $A $B; pwd; echo oops >&2; exit 7").exits(7);
    assert_eq!(output.stdout, format!("{job} task step\n{}\n", cluster.home.root().display()));
    assert_eq!(output.stderr, "oops\n");
    assert!(exec("--workdir inner", "pwd").ok().ends_with("/inner\n"));
    exec("--workdir missing", "pwd").exits(1).says(&["missing"]);
    exec("", "kill -TERM $$").exits(143);
    cluster.output(&format!("exec {job} -- no-such-program")).exits(127).says(&["no-such-program"]);
    cluster.call(&format!("exec {job} -- yes")).into_closed_pipe().output().exits(141);
    assert_eq!(cluster.ok(&format!("logs {job}")), "");
    assert_eq!(cluster.status(job)["state"], "running");
}

#[test]
fn a_command_runs_in_the_tasks_that_are_chosen() {
    let cluster = Cluster::with_cpus(3);
    let job = cluster.submit("--count 4", FOREVER);
    cluster.await_tasks(job, 3, "running");
    let exec = |flags: &str| {
        let script = "echo $ALLOT_TASK_INDEX; exit $ALLOT_TASK_INDEX";
        cluster.call(&format!("exec {job} {flags} -- sh -c")).args([script]).output()
    };
    let sorted = |text: String| {
        let mut lines = Vec::from_iter(text.lines());
        lines.sort_unstable();
        lines.join(",")
    };

    assert_eq!(exec("").says(&["using task 0", "--task"]).ok(), "0\n");
    assert_eq!(exec("--task 1").exits(1).stdout, "1\n");
    assert_eq!(sorted(exec("--task 0-1").exits(1).stdout), "[0] 0,[1] 1");
    assert_eq!(sorted(exec("--all").exits(2).says(&["task 1", "task 2"]).stdout), "[0] 0,[1] 1,[2] 2");
    let line: Value = serde_json::from_str(&exec("--task 2 --json").stdout).unwrap();
    assert_eq!((&line["index"], &line["text"]), (&json!(2), &json!("2")));
    exec("--task 0-1 -t").refused(&["only one task"]);
    exec("--all -t").refused(&["--all"]);
    cluster.output(&format!("exec {job} ls -l")).refused(&["put -- before it"]);
}

#[test]
fn only_the_owner_and_admins_get_into_a_job_that_is_running() {
    let cluster = Cluster::with_cpus(1);
    let (ana, bob) = (cluster.user("ana"), cluster.user("bob"));
    let job = ana.submit("--port web", FOREVER);
    ana.ok(&format!("exec {job} -- true"));
    cluster.ok(&format!("exec {job} -- true"));
    let lines =
        [format!("exec {job} -- touch in"), format!("signal {job} KILL"), format!("port-forward {job} web")];
    for line in &lines {
        bob.output(line).refused(&["ana"]);
    }
    assert!(!cluster.home.path("in").exists());
    assert_eq!(cluster.status(job)["state"], "running");

    ana.ok(&format!("cancel {job}"));
    ana.await_tasks(job, 1, "cancelled");
    for line in &lines {
        ana.output(line).refused(&["has finished"]);
    }
    ana.output("exec 999 -- true").refused(&["999"]);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_task_that_is_not_running_is_refused() {
    let cluster = Cluster::with_cpus(1);
    let job = cluster.submit("--count 2", FOREVER);
    cluster.output(&format!("exec {job} --task 1 -- true")).refused(&["no running task 1"]);
    let waiting = cluster.submit("", "true");
    cluster.output(&format!("exec {waiting} -- true")).refused(&["is running", "allot why"]);
}

#[test]
fn a_step_gets_the_clients_signals_and_dies_with_its_task() {
    let cluster = Cluster::with_cpus(1);
    let job = cluster.submit("", FOREVER);
    let start = |name: &str, traps: &str| {
        let script = format!("{traps}; echo $$ > {name}; while :; do sleep 0.05; done");
        (cluster.call(&format!("exec {job} -- sh -c")).args([script]).spawn(), cluster.home.pid(name))
    };

    let (mut client, _) = start("a", "trap 'echo saved; exit 3' TERM");
    client.signal(Signal::TERM);
    assert_eq!(client.finish().exits(3).stdout, "saved\n");

    let (mut client, step) = start("b", "trap 'echo ignored' INT");
    client.signal(Signal::INT);
    eventually("the step has the first interrupt", || client.stdout() == "ignored\n");
    client.signal(Signal::INT);
    client.finish().exits(130);
    eventually("the step is hung up", || !is_alive(step));

    let (client, step) = start("c", "trap '' TERM");
    cluster.ok(&format!("cancel {job} --grace 0s"));
    assert_ne!(client.finish().says(&["has ended"]).code, Some(0));
    eventually("the step is killed", || !is_alive(step));
}

#[test]
fn a_signal_reaches_the_tasks_that_are_chosen() {
    let cluster = Cluster::with_cpus(2);
    let script = "trap 'echo got >> got$ALLOT_TASK_INDEX' USR1; echo $$ > pid$ALLOT_TASK_INDEX; \
                  while :; do sleep 0.05; done";
    let job = cluster.submit("--count 2", script);
    let _ = ["pid0", "pid1"].map(|name| cluster.home.pid(name));
    let counts = || ["got0", "got1"].map(|name| cluster.home.lines(name).len());

    let sent = cluster.json(&format!("signal {job} sigusr1 --task 1"));
    assert_eq!((&sent["signal"], &sent["tasks"][0]["index"]), (&json!("SIGUSR1"), &json!(1)));
    eventually("task 1 has it", || counts() == [0, 1]);
    cluster.output(&format!("signal {job} 10")).exits(0).says(&["SIGUSR1", "2 tasks"]);
    eventually("both have it", || counts() == [1, 2]);

    let step = cluster
        .call(&format!("exec {job} --task 0 -- sh -c"))
        .args(["echo $$ > step; exec sleep 600"])
        .spawn();
    cluster.home.pid("step");
    cluster.ok(&format!("signal {job} TERM --to steps"));
    step.finish().exits(143);
    assert_eq!(cluster.status(job)["tasks"]["running"], 2);
    cluster.output(&format!("signal {job} NOPE")).refused(&["NOPE"]);
}

#[test]
fn a_gang_that_follows_its_leader_looks_like_the_leader() {
    let cluster = Cluster::with_cpus(2);
    assert_eq!(cluster.run("--gang-size 2 --leader-only", "echo hi; exit 3").exits(3).stdout, "hi\n");
    assert_eq!(cluster.ok("logs 1"), "hi\n");
    assert!(cluster.ok("status 1").contains("2 tasks, of which only rank 0 runs the command"));
    assert!(cluster.ok("tasks 1").contains("INDEX  RANK  STATE"));

    let script = "[ $RANK = 0 ] || exec sleep 600; echo $ALLOT_GANG_INDEX > result";
    let line = "run --gang-size 2 --indexes 0-1 --end-with-leader --output result -- sh -c";
    cluster.call(line).args([script]).output().ok();
    let ranks = Vec::from_iter(cluster.tasks(2).iter().map(|task| task["rank"].clone()));
    assert_eq!(ranks, [0, 1, 0, 1]);
    cluster.ok("fetch 2 out");
    assert_eq!(cluster.home.sh("cat out/*/result"), "0\n1\n");
}
