//! The rules of gangs, on real agents: nodes, whole nodes, leaders and sweeps of gangs.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::harness::{Cluster, eventually, until_exists};

fn two_nodes() -> Cluster {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", "--resources cpu=4,memory=4Gi");
    cluster.add_agent("n2", "--resources cpu=4,memory=4Gi");
    cluster
}

fn sorted_lines(cluster: &Cluster, file: &str) -> Vec<String> {
    let mut lines = cluster.home.lines(file);
    lines.sort();
    lines
}

fn column(cluster: &Cluster, job: u64, key: &str) -> Value {
    cluster.tasks(job).iter().map(|task| task[key].clone()).collect()
}

#[test]
fn a_gang_has_a_task_on_each_node_and_a_job_can_name_its_nodes() {
    let cluster = two_nodes();
    cluster.run("--nodes 2", "echo $ALLOT_RANK/$ALLOT_GANG_SIZE $ALLOT_NODE >> members").ok();
    assert_eq!(sorted_lines(&cluster, "members"), ["0/2 n1", "1/2 n2"]);
    let node = |flags| cluster.run(flags, "echo $ALLOT_NODE").ok();
    assert_eq!(
        [node("--on-node n2"), node("--not-on-node n1"), node("--on-node n1")],
        ["n2\n", "n2\n", "n1\n"]
    );

    let submitted = cluster.call("submit --key wide --nodes 3").sh("true").output().exits(0);
    submitted.says(&["warning", "the gang needs 3 nodes, and no pool has more than 2"]);
    assert!(cluster.ok("why wide").contains("ask for fewer nodes"));
    cluster.call("submit --on-node n9").sh("true").output().exits(0).says(&["warning", "node name=n9"]);
    cluster.run("--nodes 0", "true").refused(&["a gang has from 1 to"]);
    cluster.run("--nodes 2 --count 3", "true").refused(&["leave the count out"]);
    cluster.run("--nodes 2 --on-node n1", "true").refused(&["needs 2 nodes"]);
}

#[test]
fn an_exclusive_task_has_its_whole_node_and_is_charged_for_it() {
    let mut cluster = Cluster::start(1, "--snapshot-after 32Mi").with_agents(1, 1);
    cluster.add_agent("large", "--resources cpu=4,memory=4Gi");
    let script = format!("echo $ALLOT_CPUS $ALLOT_NODE > size; {}", until_exists("end"));
    let whole = cluster.submit("--exclusive --cpu 2", &script);
    cluster.await_tasks(whole, 1, "running");
    assert_eq!(cluster.queue("root")["usage"], json!({ "cpu": 4, "memory": 4_u64 << 30 }));
    // The usage and the closed node are both worked out again from the stored job.
    cluster.restart_from_snapshots();
    let beside = cluster.submit("--on-node large --cpu 0.1", "true");
    let second = cluster.submit("--exclusive --cpu 2", "true");
    eventually("it waits for a whole node", || {
        cluster.ok(&format!("why {second}")).contains("needs a whole node")
    });
    assert_eq!(cluster.status(beside)["state"], "waiting");
    cluster.home.touch("end");
    [whole, beside, second].into_iter().for_each(|job| cluster.wait(job));
    assert_eq!(cluster.home.lines("size"), ["4 large"]);
    let spec = cluster.ok(&format!("status {whole} --spec"));
    assert!(spec.contains("exclusive = true") && spec.contains(r#"cpu = "2""#), "{spec}");
    cluster.assert_idle();
}

#[test]
fn a_gang_can_end_with_its_leader_and_with_its_result() {
    let cluster = two_nodes();
    let leader = |code: u8| format!("[ $ALLOT_RANK = 0 ] || exec sleep 3600; exit {code}");
    let job = cluster.submit("--nodes 2 --end-with-leader", &leader(0));
    cluster.wait(job);
    assert_eq!(column(&cluster, job, "state"), json!(["succeeded", "succeeded"]));
    assert_eq!(cluster.tasks(job)[1]["reason"], "leader_ended");
    cluster.run("--nodes 2 --end-with-leader", &leader(7)).says(&["exited with code 7"]);

    let member_fails = "[ $ALLOT_RANK = 1 ] || exec sleep 3600; exit 5";
    let job = cluster.submit("--nodes 2 --end-with-leader", member_fails);
    cluster.output(&format!("wait {job}")).says(&["exited with code 5"]);
    assert_eq!(cluster.status(job)["state"], "failed");
    cluster.run("--end-with-leader", "true").refused(&["only for a gang"]);
    cluster.assert_idle();
}

#[test]
fn with_leader_only_the_other_members_keep_their_places_and_run_nothing() {
    let cluster = two_nodes();
    let script = format!("echo $ALLOT_RANK >> ran; echo out > result; {}", until_exists("end"));
    let job = cluster.submit("--nodes 2 --cpu 4 --leader-only --output result", &script);
    eventually("the leader has started", || cluster.home.path("ran").exists());
    assert_eq!(["n1", "n2"].map(|node| cluster.node(node)["usage"]["cpu"].clone()), [4, 4]);
    cluster.home.touch("end");
    cluster.wait(job);
    assert_eq!(cluster.home.lines("ran"), ["0"]);
    assert_eq!(cluster.run("--nodes 2 --leader-only", "echo $ALLOT_RANK; exit 3").exits(3).stdout, "0\n");
    cluster.assert_idle();
}

#[test]
fn each_point_of_a_sweep_is_a_gang_that_fails_and_is_retried_alone() {
    let cluster = two_nodes();
    let script = "echo {lr} {index} $ALLOT_GANG_INDEX $ALLOT_RANK/$ALLOT_GANG_SIZE >> members
        echo {lr} $ALLOT_NODE >> nodes
        [ {lr} != b ] || [ -e fixed ] && exit 0
        [ $ALLOT_RANK = 1 ] || exec sleep 3600
        until [ $(grep -c b nodes) = 2 ]; do sleep 0.05; done; exit 9";
    let job = cluster.submit("--nodes 2 --param lr=a,b,c --max-running 2", script);
    cluster.output(&format!("wait {job}")).exits(1).says(&["exited with code 9"]);
    let members = ["a 0 0 0/2", "a 0 0 1/2", "b 1 1 0/2", "b 1 1 1/2", "c 2 2 0/2", "c 2 2 1/2"];
    assert_eq!(sorted_lines(&cluster, "members"), members);
    assert_eq!(sorted_lines(&cluster, "nodes"), ["a n1", "a n2", "b n1", "b n2", "c n1", "c n2"]);
    let [ok, failed] = ["succeeded", "failed"];
    assert_eq!(column(&cluster, job, "state"), json!([ok, ok, failed, failed, ok, ok]));

    cluster.home.touch("fixed");
    cluster.ok(&format!("retry {job} --wait"));
    assert_eq!(column(&cluster, job, "attempt"), json!([1, 1, 2, 2, 1, 1]));
    cluster.assert_idle();
}

#[test]
fn gangs_of_a_sweep_that_share_nodes_each_have_their_own_port() {
    let cluster = two_nodes();
    let script = "echo {index} $MASTER_PORT >> ports; until [ $(wc -l < ports) = 4 ]; do sleep 0.05; done";
    cluster.run("--nodes 2 --indexes 3,7", script).ok();
    let mut ports = sorted_lines(&cluster, "ports");
    ports.dedup();
    let ports = Vec::from_iter(ports.iter().filter_map(|line| line.split_once(' ')));
    assert!(matches!(ports[..], [("3", first), ("7", second)] if first != second), "{ports:?}");
}

#[test]
fn exec_from_inside_a_sweep_reaches_only_the_callers_gang() {
    let cluster = two_nodes();
    let script = format!(
        "touch up$ALLOT_GANG_INDEX; {}; {}
        for all in --all ''; do allot exec $ALLOT_JOB_ID $all -- sh -c 'echo $0 $ALLOT_TASK_INDEX >> seen' $ALLOT_GANG_INDEX; done",
        until_exists("up0"),
        until_exists("up1")
    );
    cluster.run("--nodes 2 --indexes 0-1 --leader-only", &script).ok();
    assert_eq!(sorted_lines(&cluster, "seen"), ["0 0", "0 0", "0 1", "1 2", "1 2", "1 3"]);
}

#[test]
fn each_member_gets_the_script_of_its_interpreter_and_no_other_file() {
    let cluster = two_nodes();
    cluster
        .home
        .sh("mkdir src; echo 'echo $RANK *' > src/train.sh; echo 'echo other' > other.sh; touch data");
    let lines = |line: &str| BTreeSet::from_iter(cluster.ok(line).lines().map(String::from));
    assert_eq!(
        lines("run --nodes 2 -- sh -e src/train.sh data"),
        ["[0] 0 src", "[1] 1 src"].map(String::from).into()
    );
    assert_eq!(cluster.ok("run --file other.sh#src/train.sh -- sh src/train.sh"), "other\n");
}
