//! Nodes that cannot start tasks, and agents that are copies of each other.

use std::fs;
use std::process::Command;

use crate::harness::{Cluster, eventually, is_alive, until_exists};

#[test]
fn a_faulty_node_counts_no_retry_takes_no_work_and_comes_back_by_itself() {
    let cluster = Cluster::start(1, "").with_agents(1, 4);
    let earlier = cluster.submit("", &format!("echo $$ > pid; {}", until_exists("go")));
    cluster.home.pid("pid");
    let tasks = cluster.home.path("n1/data/tasks");
    let aside = cluster.home.path("aside");
    fs::rename(&tasks, &aside).unwrap();
    cluster.home.touch("n1/data/tasks");

    let job = cluster.submit("--count 20 --retries 0", "true");
    cluster.await_node("n1", "faulty");
    cluster.await_tasks(job, 20, "waiting");
    let cause = "cannot write to the agent's directory";
    assert!(cluster.node("n1")["fault"].as_str().unwrap().contains(cause));
    assert!(cluster.ok("nodes").contains(cause) && cluster.ok("events").contains(cause));
    cluster.home.touch("go");
    cluster.wait(earlier);
    assert_eq!(cluster.events("task_started").len(), 4);

    fs::remove_file(&tasks).unwrap();
    cluster.wait(job);
    assert_eq!(cluster.node("n1")["state"], "ready");
    assert_eq!(["node_faulty", "node_recovered"].map(|kind| cluster.events(kind).len()), [1, 1]);
    cluster.assert_idle();
}

#[test]
fn a_task_that_no_node_could_start_is_not_the_nodes_fault() {
    let cluster = Cluster::with_cpus(1);
    // Each value is within the kernel's limit on a program's arguments, but the two together are not.
    let _agent = cluster.call_limited("-s 900", "agent --name small --dir small --pool small").spawn();
    cluster.await_node("small", "ready");
    let long = "x".repeat(120 << 10);
    let run = cluster.call("run --pool small -- true").args([&long, &long]).output();
    assert!(run.code == Some(1) && run.stderr.contains("too long"), "{}", run.stderr);
    assert_eq!(cluster.task(1)["attempt"], 1);
    assert!(cluster.events("node_faulty").is_empty());
}

#[test]
fn tasks_past_an_agents_limit_on_open_files_wait() {
    let cluster = Cluster::start(1, "");
    let _agent =
        cluster.call_limited("-n 80", "agent --name n1 --dir n1 --resources cpu=32,memory=64Gi").spawn();
    cluster.await_node("n1", "ready");
    assert_eq!(cluster.node("n1")["max_tasks"], 8);
    let job = cluster.submit("--count 32", &format!("echo out; echo error >&2; {}", until_exists("go")));
    cluster.await_tasks(job, 8, "running");
    assert!(cluster.ok("nodes").contains("8/8"));

    cluster.home.touch("go");
    cluster.wait(job);
    assert!(cluster.tasks(job).iter().all(|task| task["attempt"] == 1));
}

fn copy_directory(cluster: &Cluster) {
    let copied = Command::new("cp").args(["-r", "n1/data", "copy"]).current_dir(cluster.home.root()).status();
    assert!(copied.unwrap().success());
}

#[test]
fn a_copy_of_an_agents_directory_is_refused_on_every_server_and_harms_no_task() {
    let mut cluster = Cluster::start(3, "").with_agents(1, 1);
    let job = cluster.submit("", &format!("echo $$ >> pids; {}", until_exists("go")));
    cluster.home.pid("pids");
    cluster.stop("n1");
    copy_directory(&cluster);
    cluster.restart("n1");

    for server in cluster.servers() {
        let copy =
            cluster.through(&server).output("agent --name n1 --dir copy --resources cpu=1,memory=64Gi");
        copy.exits(1).says(&["another agent is running as node n1", "copy", "--name"]);
    }
    cluster.home.touch("go");
    cluster.wait(job);
    assert_eq!(cluster.home.lines("pids").len(), 1);
}

#[test]
fn a_copy_takes_over_a_lost_node_for_good() {
    let mut cluster = Cluster::start(1, Cluster::SHORT_NODE_TIMEOUT).with_agents(1, 1);
    let job = cluster.submit("--on-disconnect continue", "[ -e pid ] || { echo $$ > pid; exec sleep 3600; }");
    let stranded = cluster.home.pid("pid");
    cluster.stop("n1");
    copy_directory(&cluster);
    let mut copy = cluster.call("agent --name n1 --dir copy").spawn();
    cluster.wait(job);

    cluster.output("agent --name n1 --dir n1/data").refused(&["another agent is running as node n1"]);
    eventually("the first attempt is gone", || !is_alive(stranded));
    cluster.run("", "true").ok();
    copy.assert_running();
}
