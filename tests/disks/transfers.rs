//! Inputs, outputs and checkpoints on nodes whose disks are small.

use std::path::PathBuf;
use std::process::Command;

use crate::harness::Cluster;

/// An agent's directory, on a file system of 40 MiB.
pub struct SmallNode(PathBuf);

impl SmallNode {
    pub fn add(cluster: &mut Cluster, name: &str) -> Self {
        cluster
            .home
            .sh(&format!("mkdir -p {name}/data; mount -t tmpfs -o size=40m,mode=755 tmpfs {name}/data"));
        let node = Self(cluster.home.path(&format!("{name}/data")));
        cluster.add_agent(name, "--resources cpu=1,memory=64Gi");
        node
    }
}

impl Drop for SmallNode {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
#[ignore = "needs the right to mount"]
fn an_output_and_a_checkpoint_may_take_more_than_half_of_the_disk() {
    let mut cluster = Cluster::start(1, "");
    let _node = SmallNode::add(&mut cluster, "n1");
    let script = "[ -e big ] || { head -c 22M /dev/urandom > big; sha256sum < big > sum; exit 1; }";
    let line = "run --output big --output sum --checkpoint big --checkpoint sum --retries 1 --backoff 1ms";
    cluster.call(line).args(["--", "sh", "-c", script]).output().ok();
    cluster.ok("fetch 1");
    assert_eq!(cluster.home.sh("sha256sum < job-1/0/big"), cluster.home.read("job-1/0/sum"));
}

#[test]
#[ignore = "needs the right to mount"]
fn an_input_that_does_not_fit_fails_its_task_and_no_node() {
    let mut cluster = Cluster::start(1, "");
    let _nodes = ["n1", "n2"].map(|name| SmallNode::add(&mut cluster, name));
    cluster.home.sh("for node in n1 n2; do head -c 15M /dev/zero > $node/data/filler; done
        head -c 50M /dev/zero > over-disk; head -c 30M /dev/zero > over-free; tar czf packed.tgz over-free
        mkdir copied; for part in 1 2 3 4; do head -c 4M /dev/urandom > copied/$part; done; echo fine > small");
    let copies = "--file copied/1 --file copied/2 --file copied/3 --file copied/4";
    for (job, input) in (1..).zip(["--file over-disk", "--file over-free", "--archive packed.tgz", copies]) {
        let run = cluster.output(&format!("run {input} -- true"));
        assert!(run.code != Some(0) && run.stderr.contains("disk"), "{run:?}");
        let task = cluster.task(job);
        assert!(task["state"] == "failed" && task["attempt"] == 1, "{task}");
        assert!(cluster.list("nodes").iter().all(|node| node["state"] == "ready"), "{input}");
    }
    assert_eq!(cluster.ok("run --file small -- cat small"), "fine\n");
}
