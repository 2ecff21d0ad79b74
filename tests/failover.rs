//! Servers die, freeze and return, and jobs carry on.

use std::thread;
use std::time::Duration;

use serde_json::json;

use crate::harness::{Cluster, Output, Signal, eventually, is_alive, until_exists};

#[track_caller]
fn assert_says_only_that_it_waited(Output { stderr, .. }: &Output) {
    assert!(stderr.lines().all(|line| line.starts_with("still trying the cluster")), "{stderr}");
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn each_task_runs_once_while_the_leader_is_killed_three_times() {
    let mut cluster = Cluster::start(3, "").with_agents(2, 4);
    let client = cluster.clone();
    let long = cluster.submit("", &format!("echo $$ >> long; {}", until_exists("end")));
    let long_pid = cluster.home.pid("long");

    // Each hundred tasks wait for a file, so that the job cannot finish before the last kill.
    let gate = until_exists("gate$((ALLOT_TASK_INDEX / 100))");
    let script = format!("{gate}; echo $ALLOT_TASK_INDEX >> ran; echo task $ALLOT_TASK_INDEX");
    let run = cluster.call("run --key sweep --count 400").sh(&script).spawn();
    let waiter = cluster.call(&format!("wait {long}")).spawn();

    let mut small_jobs = Vec::new();
    for round in 0..3 {
        let leader = cluster.leader();
        cluster.home.touch(&format!("gate{round}"));
        eventually("tasks are under way", || cluster.home.lines("ran").len() >= round * 100 + 20);
        thread::scope(|scope| {
            let submit = || [(); 4].map(|()| client.submit("", "echo $ALLOT_JOB_ID >> small"));
            let submitter = scope.spawn(submit);
            cluster.kill(&leader);
            small_jobs.extend(submitter.join().unwrap());
        });
        cluster.restart(&leader);
    }
    cluster.home.touch("gate3");

    let run = run.finish().exits(0);
    assert_says_only_that_it_waited(&run);
    let all: Vec<u64> = (0..400).collect();
    assert_eq!(last_numbers(&run.stdout), all);
    assert_eq!(last_numbers(&cluster.home.read("ran")), all);
    assert!(cluster.list("tasks sweep").iter().all(|task| task["attempt"] == 1));
    assert!(cluster.events("leader_elected").len() > 3);
    for job in &small_jobs {
        cluster.wait(*job);
    }
    assert_eq!(last_numbers(&cluster.home.read("small")), small_jobs);

    let jobs = cluster.list("jobs --all");
    assert_eq!(jobs.len(), 2 + small_jobs.len());
    cluster.restart_servers();
    assert_eq!(cluster.list("jobs --all"), jobs);

    assert!(is_alive(long_pid));
    cluster.home.touch("end");
    assert_says_only_that_it_waited(&waiter.finish().exits(0));
    assert_eq!(cluster.home.lines("long").len(), 1);
    cluster.assert_idle();
}

/// The number that ends each line, sorted.
pub fn last_numbers(text: &str) -> Vec<u64> {
    let last = |line: &str| line.rsplit(' ').next().unwrap().parse().unwrap();
    let mut numbers: Vec<_> = text.lines().map(last).collect();
    numbers.sort_unstable();
    numbers
}

#[test]
fn a_lone_server_keeps_jobs_queues_and_tokens_across_restarts() {
    let mut cluster = Cluster::with_cpus(1);
    let file = "# Ours.\n[queue.'root.team']\n";
    cluster.apply_queues(file);
    let ana = cluster.user("ana");
    let job = ana.submit("--queue team --count 2", &format!("echo up >> ran; {}", until_exists("go")));
    cluster.await_tasks(job, 1, "running");

    cluster.restart_servers();
    assert_eq!(ana.ok("queues export"), file);
    cluster.stop("s1");
    cluster.home.touch("go");
    cluster.restart("s1");
    ana.wait(job);
    assert_eq!(cluster.home.lines("ran").len(), 2);
    assert!(ana.submit("--queue team", "true") > job);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn five_servers_survive_two_deaths_and_say_no_quorum_after_a_third() {
    lose_a_minority_and_then_the_quorum(Cluster::start(5, ""));
}

pub fn lose_a_minority_and_then_the_quorum(cluster: Cluster) {
    let mut cluster = cluster.with_agents(1, 2);
    let mut alive = cluster.servers();
    let mut dead = Vec::new();
    let script = format!("echo $$ >> long; {}; touch done", until_exists("end"));
    let long = cluster.submit("", &script);
    cluster.home.pid("long");
    loop {
        let leader = cluster.leader();
        cluster.kill(&leader);
        alive.retain(|name| *name != leader);
        dead.push(leader);
        if dead.len() > alive.len() {
            break;
        }
        assert_eq!(cluster.run("", "echo alive").ok(), "alive\n");
    }

    let impatient = cluster.with_env("ALLOT_RETRY_FOR", "300ms");
    eventually("no server is ready", || alive.iter().all(|name| !cluster.is_ready(name)));
    impatient.output("submit -- true").refused(&["no quorum"]);
    impatient.output("jobs").refused(&["no quorum"]);
    let status = cluster.json("cluster status");
    let silent =
        status["servers"].as_array().unwrap().iter().filter(|server| server["role"] == "unreachable");
    assert_eq!((&status["leader"], silent.count()), (&json!(null), dead.len()));
    let patient = cluster.with_env("ALLOT_RETRY_FOR", "1m").call("run -- echo resumed").spawn();
    cluster.home.touch("end");
    eventually("the task has run to its end", || cluster.home.path("done").exists());

    cluster.restart(&dead[0]);
    assert_eq!(patient.finish().ok(), "resumed\n");
    cluster.wait(long);
    assert_eq!(cluster.home.lines("long").len(), 1);
    assert_eq!(cluster.list("jobs --all").len(), dead.len() + 1);
    assert!(cluster.events("node_lost").is_empty());
}

#[test]
fn any_server_takes_a_change_and_every_other_shows_it_at_once() {
    let cluster = Cluster::start(3, "");
    for writer in cluster.servers() {
        for reader in cluster.servers() {
            let job = cluster.through(&writer).submit("", "true");
            assert_eq!(cluster.through(&reader).status(job)["state"], "waiting");
        }
    }
}

#[test]
fn a_frozen_leader_is_replaced_and_gives_no_stale_answer_when_it_wakes() {
    let mut cluster = Cluster::start(3, "");
    let old = cluster.leader();
    cluster.freeze(&old);
    let job = cluster.submit("", "true");

    let read = cluster.through(&old).call(&format!("status {job} --json")).spawn();
    cluster.thaw(&old);
    assert_eq!(read.finish().json()["id"], job);
    assert_eq!(cluster.list("jobs --all").len(), 1);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_follower_that_missed_a_purged_log_catches_up_by_snapshot() {
    let mut cluster = Cluster::start(3, "--snapshot-after 4Ki").with_agents(1, 4);
    let behind = cluster.followers().remove(0);
    let mut watcher = cluster.through(&behind).with_env("ALLOT_RETRY_FOR", "10m").call("events -f").spawn();
    eventually("the watcher follows", || watcher.stdout().contains("node_joined"));
    watcher.signal(Signal::STOP);
    let others: Vec<_> = cluster.servers().into_iter().filter(|name| *name != behind).collect();
    cluster.kill(&behind);
    cluster.run("", "true").ok();
    let applied = others.iter().map(|name| cluster.metric(name, "allot_raft_applied_index"));
    let missed = applied.fold(0.0, f64::max);
    eventually("the others have purged what it missed", || {
        cluster.run(&format!("--count 3 --env PADDING={}", "x".repeat(4096)), "true").ok();
        others.iter().all(|name| cluster.metric(name, "allot_raft_purged_index") > missed)
    });
    let held = cluster.submit("--count 6", &until_exists("go"));
    cluster.await_tasks(held, 4, "running");
    let jobs = cluster.list("jobs --all");

    cluster.restart(&behind);
    assert_eq!(cluster.through(&behind).list("jobs --all"), jobs);
    let received = r#"allot_raft_snapshots_total{source="leader"}"#;
    eventually("it has counted the snapshot", || cluster.metric(&behind, received) > 0.0);
    watcher.signal(Signal::CONT);
    eventually("the watcher is told of the gap", || watcher.stderr().contains("may have been missed"));

    // Now every server starts from a snapshot of its own.
    cluster.restart_servers();
    for server in cluster.servers() {
        assert_eq!(cluster.through(&server).list("jobs --all"), jobs);
    }
    cluster.home.touch("go");
    cluster.wait(held);
    cluster.assert_idle();
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_long_period_without_a_leader_loses_no_healthy_node() {
    outlast_the_node_timeout_without_a_quorum(Cluster::start(3, Cluster::SHORT_NODE_TIMEOUT));
}

pub fn outlast_the_node_timeout_without_a_quorum(cluster: Cluster) {
    let mut cluster = cluster.with_agents(10, 1);
    let job = cluster.submit("--count 10", "echo up >> ran; exec sleep 3600");
    eventually("every task is up", || cluster.home.lines("ran").len() == 10);
    cluster.submit("--on-disconnect stop --cpu 0", "[ -e leased ] || { echo $$ > leased; exec sleep 3600; }");
    let leased = cluster.home.pid("leased");
    cluster.add_agent("doomed", "--resources cpu=1,memory=1Gi");

    // The leader does not change, so this checks that it restarts its own liveness timers.
    let leader = cluster.leader();
    let followers = cluster.followers();
    for name in &followers {
        cluster.kill(name);
    }
    cluster.kill("doomed");
    eventually("the last server is not ready", || !cluster.is_ready(&leader));
    // With the wait above, the outage is longer than the nodes' timeout.
    thread::sleep(Duration::from_secs(2));
    eventually("a lease that no quorum confirms has run out", || !is_alive(leased));
    for name in &followers {
        cluster.restart(name);
    }

    // The loss of this node shows that a whole timeout has passed under the new leader.
    cluster.await_node("doomed", "lost");
    let lost: Vec<_> = cluster.events("node_lost").iter().map(|event| event["node"].clone()).collect();
    assert_eq!(lost, ["doomed"]);
    for task in cluster.tasks(job) {
        assert_eq!(json!([task["state"], task["attempt"]]), json!(["running", 1]));
    }
    assert_eq!(cluster.home.lines("ran").len(), 10);
    eventually("the server is ready again", || cluster.is_ready(&leader));
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_follower_on_an_older_copy_of_its_directory_catches_up_and_counts_in_the_quorum() {
    let mut cluster = Cluster::start(3, "");
    let copied = cluster.followers().remove(0);
    cluster.kill(&copied);
    cluster.home.sh(&format!("cp -a {copied}/data copy"));
    cluster.restart(&copied);
    let job = cluster.submit("", "true");
    cluster.through(&copied).status(job);

    cluster.kill(&copied);
    cluster.home.sh(&format!("rm -r {copied}/data; mv copy {copied}/data"));
    cluster.try_restart(&copied).unwrap();
    cluster.through(&copied).status(job);
    eventually("no server is behind", || {
        cluster.json("cluster status")["servers"].as_array().unwrap().iter().all(|it| it["behind"] == 0)
    });

    let other = cluster.followers().into_iter().find(|name| *name != copied).unwrap();
    cluster.kill(&other);
    assert_eq!(cluster.submit("", "true"), job + 1);

    cluster.kill(&copied);
    for name in cluster.servers().into_iter().filter(|name| ![&copied, &other].contains(&name)) {
        cluster.kill(&name);
    }
    cluster.restart(&copied);
    assert!(!cluster.is_ready(&copied) && cluster.metric(&copied, "allot_raft_lag_seconds") > 0.0);
}
