//! Agents restart, fall silent and return.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::{Cluster, Proxy, eventually, is_alive, until_exists};

#[test]
fn an_agent_detects_the_resources_that_it_is_not_given() {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", "--resources licence=2");
    let capacity = &cluster.node("n1")["capacity"];
    assert!(
        capacity["cpu"].as_f64() > Some(0.0) && capacity["memory"].as_u64() > Some(1 << 20),
        "{capacity}"
    );
    assert_eq!(capacity["licence"], 2);
}

#[test]
fn a_job_runs_only_in_the_pool_that_it_names() {
    let mut cluster = Cluster::with_cpus(4);
    cluster.add_agent("big", "--pool highmem --resources cpu=1,memory=1Gi");
    let job = cluster.submit("--pool highmem --count 3", "true");
    cluster.wait(job);
    assert!(cluster.tasks(job).iter().all(|task| task["node"] == "big"));
}

#[test]
fn a_lost_nodes_task_runs_elsewhere_and_does_not_count_as_a_retry() {
    let mut cluster = Cluster::start(1, Cluster::SHORT_NODE_TIMEOUT).with_agents(1, 1);
    let job = cluster.submit(
        "--retries 0 --on-disconnect continue",
        "[ $ALLOT_NODE = n2 ] || { echo $$ > pid; exec sleep 3600; }",
    );
    let stranded = cluster.home.pid("pid");
    cluster.add_agent("n2", "--resources cpu=1,memory=1Gi");
    cluster.kill("n1");

    cluster.wait(job);
    let task = cluster.task(job);
    assert!(task["node"] == "n2" && task["attempt"].as_u64() > Some(1), "{task}");
    assert_eq!(cluster.node("n1")["state"], "lost");
    cluster.assert_idle();

    cluster.restart("n1");
    cluster.await_node("n1", "ready");
    assert!(!is_alive(stranded));
    assert_eq!(cluster.task(job), task);
}

#[test]
fn a_node_that_was_partitioned_never_runs_two_copies_nor_reports_a_late_result() {
    let mut cluster = Cluster::start(1, Cluster::SHORT_NODE_TIMEOUT);
    let proxy = Proxy::to(&cluster.address("s1"));
    // The node has capacity for second copies, so only the rule for a returning node prevents them.
    cluster.add_agent("n1", &format!("--resources cpu=4,memory=4Gi --servers {}", proxy.address));
    let lingering = cluster.submit(
        "--grace 500ms --on-disconnect continue",
        "if [ ! -e lingering ]; then trap '' TERM; echo $$ > lingering; exec sleep 3600; fi
         ! kill -0 $(cat lingering)",
    );
    let late = format!("[ -e late ] && exit 0; echo $$ > late; {}; exit 5", until_exists("go"));
    let late = cluster.submit("--on-disconnect continue", &late);
    let lingering_pid = cluster.home.pid("lingering");
    let late_pid = cluster.home.pid("late");

    proxy.partition();
    cluster.await_node("n1", "lost");
    assert_eq!(cluster.task(lingering)["state"], "waiting");
    assert!(is_alive(lingering_pid), "a node that is cut off keeps its tasks running");
    cluster.home.touch("go");
    eventually("one task has failed, unheard", || !is_alive(late_pid));

    proxy.heal();
    for job in [lingering, late] {
        cluster.wait(job);
        let task = cluster.task(job);
        assert!(task["exit_code"] == 0 && task["attempt"].as_u64() > Some(1), "{task}");
    }
    cluster.assert_idle();
}

#[test]
fn no_restart_runs_a_finished_task_again() {
    let mut cluster = Cluster::start(3, "").with_agents(1, 1);
    let job = cluster.submit("--retries 3", &format!("echo $$ > pid; {}; echo x >> ran", until_exists("go")));
    let pid = cluster.home.pid("pid");

    cluster.kill("n1");
    cluster.home.touch("go");
    eventually("the task has ended", || !is_alive(pid));
    assert_eq!(cluster.task(job)["state"], "running");
    cluster.restart("n1");
    cluster.wait(job);

    // There is one slot, so each of these jobs shows that the agent has caught up.
    cluster.kill("n1");
    cluster.restart("n1");
    cluster.run("", "true").ok();
    cluster.restart_servers();
    cluster.run("", "true").ok();

    assert_eq!(cluster.home.read("ran"), "x\n");
    let task = cluster.task(job);
    assert_eq!(json!([task["state"], task["attempt"]]), json!(["succeeded", 1]));
    cluster.assert_idle();
}

#[test]
fn a_task_outlives_a_stopped_agent_and_keeps_its_exit_code() {
    let mut cluster = Cluster::with_cpus(1);
    let job = cluster.submit("", &format!("echo $$ > pid; {}; exit 42", until_exists("go")));
    let pid = cluster.home.pid("pid");
    cluster.stop("n1");
    assert!(is_alive(pid));

    cluster.home.touch("go");
    eventually("the task has ended", || !is_alive(pid));
    cluster.restart("n1");
    cluster.output(&format!("wait {job}")).exits(1);
    assert_eq!(cluster.task(job)["exit_code"], 42);
}

#[test]
fn resources_are_freed_only_when_every_process_of_a_cancelled_task_has_exited() {
    let mut cluster = Cluster::with_cpus(1);
    let job = cluster.submit("", "trap '' TERM; sleep 3600 & echo $! > child; echo $$ > script; wait");
    let pids = [cluster.home.pid("script"), cluster.home.pid("child")];
    let next = cluster.submit("", "! kill -0 $(cat script) && ! kill -0 $(cat child)");
    cluster.kill("n1");
    cluster.restart("n1");

    let asked = Instant::now();
    cluster.ok(&format!("cancel {job} --grace 1s"));
    cluster.await_tasks(job, 1, "cancelled");
    assert_eq!(pids.map(is_alive), [false, false]);
    assert!(asked.elapsed() >= Duration::from_secs(1), "the grace period was cut short");
    cluster.wait(next);
}
