//! A running task that fills a node's disk.

use super::transfers::SmallNode;
use crate::harness::{Cluster, eventually, until_exists};

#[test]
#[ignore = "needs the right to mount"]
fn a_task_that_fills_the_disk_is_killed_and_another_users_task_goes_on() {
    let mut cluster = Cluster::start(1, "");
    let _node = SmallNode::add(&mut cluster, "n1");
    let [ana, bo] = ["ana", "bo"].map(|name| cluster.user(name));
    let script = format!(
        "head -c 5M /dev/zero > $ALLOT_TASK_DIR/own; {}; head -c 8M /dev/zero > $ALLOT_TASK_DIR/more",
        until_exists("end")
    );
    let neighbour = bo.submit("--cpu 0.5", &script);
    eventually("the neighbour has written its file", || free_mebibytes(&cluster) < 35);

    for file in ["full", "$TMPDIR/full"] {
        // Long paths put TMPDIR in /tmp, which is not this test's to fill.
        let script = format!(
            "cd $ALLOT_TASK_DIR || exit; [ $(stat -c %d $TMPDIR) = $(stat -c %d .) ] || TMPDIR=.
            head -c 50M /dev/zero > {file}; exec sleep 3600"
        );
        let job = ana.submit("--cpu 0.5", &script);
        cluster.await_tasks(job, 1, "failed");
        assert!(ana.output(&format!("logs {job}")).stderr.contains("filling the node's disk"));
        eventually("its files have gone", || free_mebibytes(&cluster) > 30);
    }
    cluster.home.touch("end");
    bo.wait(neighbour);
    assert_eq!(cluster.task(neighbour)["attempt"], 1);
}

#[test]
#[ignore = "needs the right to mount"]
fn a_task_may_use_nearly_all_of_the_disk_until_another_user_needs_the_node() {
    let mut cluster = Cluster::start(1, "");
    let _node = SmallNode::add(&mut cluster, "n1");
    let [ana, bo] = ["ana", "bo"].map(|name| cluster.user(name));
    let job = ana.submit("--cpu 0.5", "head -c 39200K /dev/zero > $ALLOT_TASK_DIR/large; exec sleep 3600");
    eventually("the disk is nearly full", || free_mebibytes(&cluster) < 2);
    // This task of the same user outlasts the time that the keeper gives the agent to free space.
    ana.wait(ana.submit("--cpu 0.5", "sleep 3"));
    assert_eq!(cluster.task(job)["state"], "running");

    bo.submit("--cpu 0.5", "exec sleep 3600");
    cluster.await_tasks(job, 1, "failed");
}

fn free_mebibytes(cluster: &Cluster) -> u64 {
    cluster.home.sh("df -k --output=avail n1/data | tail -1").trim().parse::<u64>().unwrap() / 1024
}
