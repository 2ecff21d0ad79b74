//! Tasks' output on its way to the user.

use std::fs;
use std::io::read_to_string;

use crate::harness::{Cluster, Signal, eventually, until_exists};

const SMALL_LIMIT: &str = "--resources cpu=4,memory=4Gi --output-limit 512Ki";

fn seq(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

#[test]
fn a_short_tasks_output_reaches_a_follower_and_a_later_reader() {
    let cluster = Cluster::start(3, "").with_agents(1, 1);
    // This job takes the only slot, so that the followers attach before the task starts.
    cluster.submit("", &until_exists("go"));
    let job = cluster.submit("", "echo one; echo two; echo three");
    let follow = |server: &String| cluster.through(server).call(&format!("logs {job} -f")).spawn();
    let mut followers: Vec<_> = cluster.servers().iter().map(follow).collect();
    assert_eq!(cluster.ok(&format!("logs {job}")), "");
    for follower in &mut followers {
        follower.assert_running();
    }

    cluster.home.touch("go");
    for follower in followers {
        assert_eq!(follower.finish().ok(), "one\ntwo\nthree\n");
    }
    for server in cluster.servers() {
        assert_eq!(cluster.through(&server).ok(&format!("logs {job}")), "one\ntwo\nthree\n");
    }
}

#[test]
fn output_is_streamed_once_and_whole_across_an_agents_restart() {
    let mut cluster = Cluster::with_cpus(1);
    let script = format!("echo before; {}; echo after; touch printed", until_exists("go"));
    let run = cluster.call("run").sh(&script).spawn();
    eventually("the first line is shown", || run.stdout() == "before\n");

    cluster.kill("n1");
    cluster.home.touch("go");
    eventually("the task has printed", || cluster.home.path("printed").exists());
    cluster.restart("n1");
    assert_eq!(run.finish().ok(), "before\nafter\n");
}

#[test]
fn run_gets_every_byte_of_output_far_past_the_limit() {
    let mut cluster = Cluster::start(3, "");
    cluster.add_agent("n1", SMALL_LIMIT);
    let run = cluster.run("", "seq 1000000 >&2 & seq 1000000; wait");
    assert!(run.code == Some(0) && run.stdout == seq(1_000_000) && run.stderr == run.stdout);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_task_waits_for_a_run_that_is_blocked_but_not_for_one_that_has_gone() {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", SMALL_LIMIT);
    let (blocked, pipe) = cluster.call("run").sh("echo $$ > blocked; exec seq 1000000").spawn_piped();
    cluster.home.pid("blocked");
    let (mut gone, _unread) = cluster.call("run").sh("echo $$ > gone; exec seq 1000000").spawn_piped();
    cluster.home.pid("gone");
    gone.signal(Signal::KILL);

    // By then the first task has been blocked for longer than the timeout for a silent reader.
    cluster.wait(2);
    assert_eq!(cluster.task(1)["state"], "running");
    let files = fs::read_dir(cluster.home.path("n1/data/tasks/1.0.0.1")).unwrap();
    assert!(files.map(|file| file.unwrap().metadata().unwrap().len()).sum::<u64>() <= 512 << 10);
    assert!(read_to_string(pipe).unwrap() == seq(1_000_000));
    blocked.finish().exits(0);
}

#[test]
fn output_that_cannot_be_had_shows_in_the_exit_code_unless_the_task_failed() {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", SMALL_LIMIT);
    let runs = [(0, 125), (7, 7)].map(|(own, expected)| {
        let script = format!("echo $$ > pid{own}; {}; echo unseen; exit {own}", until_exists("go"));
        let mut run = cluster.call("run").sh(&script).spawn();
        cluster.home.pid(&format!("pid{own}"));
        run.signal(Signal::STOP);
        (run, expected)
    });
    cluster.home.sh("rm -r n1/data/tasks/*");
    cluster.home.touch("go");
    cluster.output("wait 1 2").exits(1);

    for (mut run, expected) in runs {
        run.signal(Signal::CONT);
        run.finish().exits(expected).says(&["n1 no longer keeps it"]);
    }
    cluster.output("logs 1").exits(125).says(&["n1 no longer keeps it"]);
}

#[test]
fn run_gets_its_output_from_the_cluster_if_the_node_dies_first() {
    let mut cluster = Cluster::with_cpus(1);
    let mut run = cluster.call("run").sh(&format!("echo $$ > pid; {}; seq 2000", until_exists("go"))).spawn();
    cluster.home.pid("pid");
    run.signal(Signal::STOP);
    cluster.home.touch("go");
    cluster.wait(1);
    cluster.kill("n1");
    run.signal(Signal::CONT);
    assert_eq!(run.finish().ok(), seq(2000));
}

#[test]
fn a_closed_pipe_causes_no_error_message() {
    let cluster = Cluster::with_cpus(1);
    cluster.run("--key said", "echo hi").ok();
    for line in [
        "jobs",
        "jobs --json",
        "status said",
        "tasks said",
        "logs said",
        "queues",
        "queues export",
        "nodes",
        "events",
        "events -f",
        "token ls",
        "cluster status",
        "completions bash",
        "--help",
    ] {
        assert_eq!(cluster.call(line).into_closed_pipe().output().exits(0).stderr, "", "from `{line}`");
    }
}

#[test]
fn closing_the_output_of_run_cancels_its_job() {
    let cluster = Cluster::with_cpus(1);
    let run = cluster.call("run --key chatty").sh("while echo more; do sleep 0.05; done");
    assert_eq!(run.into_closed_pipe().output().exits(141).stderr, "");
    eventually("the job is cancelled", || cluster.json("status chatty")["state"] == "cancelled");
}
