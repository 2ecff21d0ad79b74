//! What keepers measure, keepers that hang, and nodes whose disks fill.

use std::path::PathBuf;
use std::process::Command;

use crate::harness::{Cluster, Signal, eventually, signal, until_exists};

/// Unmounts a file system when the test ends.
struct Mount(PathBuf);

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = Command::new("umount").args(["--lazy", "--no-canonicalize"]).arg(&self.0).status();
    }
}

fn fault(cluster: &Cluster) -> String {
    cluster.events("node_faulty")[0]["message"].as_str().unwrap().into()
}

#[test]
fn a_running_task_shows_the_memory_that_it_uses_now() {
    let cluster = Cluster::with_cpus(1);
    // `dd` keeps its buffer until the reader of its pipe has gone.
    let script =
        format!("dd if=/dev/zero bs=40M count=1 | ({}); {}", until_exists("free"), until_exists("go"));
    let job = cluster.submit("--memory 200Mi", &script);
    let uses = |mib: std::ops::Range<u64>| {
        cluster.task(job)["memory"].as_u64().is_some_and(|bytes| mib.contains(&(bytes >> 20)))
    };
    eventually("the buffer counts", || uses(40..80));
    cluster.home.touch("free");
    eventually("the buffer no longer counts", || uses(0..20));
    cluster.home.touch("go");
    cluster.wait(job);
    assert!(cluster.task(job)["memory"].is_null());
}

#[test]
#[ignore = "takes 10 s"]
fn a_stopped_keeper_is_noticed_gives_back_its_new_tasks_and_loses_none() {
    let mut cluster = Cluster::with_cpus(3);
    let cancelled = cluster.submit("", "echo $PPID > keeper; exec sleep 3600");
    let survivor = cluster.submit("", &format!("echo $$ > survivor; {}", until_exists("go")));
    cluster.home.pid("survivor");
    signal(cluster.home.pid("keeper"), Signal::STOP);
    let swallowed = cluster.submit("--no-rerun", "echo $ALLOT_NODE >> ran");
    cluster.await_tasks(swallowed, 1, "running");
    cluster.ok(&format!("cancel {cancelled}"));
    cluster.add_agent("n2", "--resources cpu=1,memory=1Gi");

    cluster.wait(swallowed);
    assert!(fault(&cluster).contains("keeper does not answer"));
    cluster.await_node("n1", "ready");
    cluster.await_tasks(cancelled, 1, "cancelled");
    cluster.home.touch("go");
    cluster.wait(survivor);
    assert_eq!(cluster.task(survivor)["attempt"], 1);
    assert_eq!(cluster.home.read("ran"), "n2\n");
    cluster.assert_idle();
}

#[test]
#[ignore = "needs the right to mount"]
fn a_workdir_on_a_hung_mount_is_named_and_blocks_no_other_task() {
    let mut cluster = Cluster::start(1, "");
    // Nothing reads this file system's requests, so each waits for ever.
    let script = "exec 3<>/dev/fuse; mkdir hung
        mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 hung hung && echo $$ > mounted && exec sleep 120";
    let mut shell = Command::new("sh");
    shell.args(["-c", script]);
    let _mount = Mount(cluster.home.path("hung"));
    let _file_server = cluster.call_through(shell, "").spawn();
    cluster.home.pid("mounted");
    cluster.add_agent("n1", "--resources cpu=3,memory=4Gi");
    // The client must not touch the path, so the job comes from a file.
    let workdir = cluster.home.path("hung");
    cluster.home.write("job.toml", &format!("command = ['true']\nworkdir = {workdir:?}"));
    let [cancelled, hung] = [(); 2].map(|()| cluster.ok("submit job.toml").trim().parse::<u64>().unwrap());
    cluster.await_tasks(cancelled, 1, "running");
    cluster.run("", "true").ok();
    cluster.ok(&format!("cancel {cancelled}"));
    cluster.await_tasks(cancelled, 1, "cancelled");

    eventually("the hang is noticed", || !cluster.events("node_faulty").is_empty());
    assert!(fault(&cluster).contains(&format!("{workdir:?}")), "{}", fault(&cluster));
    cluster.run("", "true").ok();
    eventually("the task has another attempt", || cluster.task(hung)["attempt"].as_u64() > Some(1));
    cluster.ok("nodes drain n1 --deadline 0s");
    cluster.await_node("n1", "drained");
}

#[test]
#[ignore = "needs the right to mount"]
fn what_ended_tasks_leave_on_a_small_disk_goes_before_the_node_does() {
    let mut cluster = Cluster::start(1, "");
    cluster.home.sh("mkdir -p n1/data; mount -t tmpfs -o size=40m,nr_inodes=2000 tmpfs n1/data");
    let _mount = Mount(cluster.home.path("n1/data"));
    cluster.add_agent("n1", "--resources cpu=2,memory=4Gi");
    let run = |flags: &str, script| cluster.call(&format!("run {flags} -- sh -c")).args([script]).output();

    run("--count 30 --output out", "head -c 4M /dev/zero > left && echo $ALLOT_TASK_INDEX > out").ok();
    cluster.ok("fetch 1 results");
    assert_eq!(cluster.home.sh("cat results/*/out | sort -u | wc -l"), "30\n");
    run("--count 20", "mkdir left && cd left && seq 200 | xargs touch").ok();
    assert!(cluster.events("node_faulty").is_empty());

    for (job, filler) in (3..).zip(["cat /dev/zero > full", "cat /dev/zero > $TMPDIR/full"]) {
        run("--retries 3 --backoff 0s", filler).exits(1);
        assert_eq!(cluster.task(job)["exit_code"], 1);
    }
    run("", "head -c 20M /dev/zero > fits").ok();

    let flood = cluster.submit("", "head -c 50M /dev/zero");
    cluster.wait(flood);
    let fits = || run("", "head -c 8M /dev/zero > fits").code == Some(0);
    eventually("the log that filled the disk has gone", fits);
}
