//! Logs that outlive their nodes.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::harness::{Cluster, Signal, eventually, http_reply, http_send, signal, until_exists};

const NODE: &str = "--resources cpu=4,memory=4Gi";

fn seq(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

/// Lists the attempts whose logs the node has yet to upload.
fn unsaved(cluster: &Cluster, node: &str) -> Vec<String> {
    let markers = fs::read_dir(cluster.home.path(&format!("{node}/data/unsaved-logs"))).unwrap();
    let names = markers.map(|marker| marker.unwrap().file_name().into_string().unwrap());
    names.filter(|name| name.starts_with(char::is_numeric)).collect()
}

fn uploaded_bytes(cluster: &Cluster) -> f64 {
    cluster.metric("s1", "allot_cache_uploaded_bytes_total")
}

#[test]
fn finished_tasks_logs_are_whole_when_their_node_dies_at_once() {
    let mut cluster = Cluster::with_cpus(4);
    let silent = cluster.submit("", "true");
    let brief = cluster.submit("", "echo out; echo err >&2");
    let retried = cluster.submit("--retries 1", "echo try $ALLOT_ATTEMPT; [ $ALLOT_ATTEMPT = 2 ]");
    cluster.ok(&format!("wait {silent} {brief} {retried}"));
    assert_eq!(uploaded_bytes(&cluster), 0.0, "a small log travels with its exit");
    let many = cluster.submit("--count 8", "seq 2000");
    let large = cluster.submit("", "seq 4000000; echo done >&2");
    cluster.ok(&format!("wait {many} {large}"));
    cluster.kill("n1");

    let logs = |job: u64, flags: &str| {
        let logs = cluster.output(&format!("logs {job} {flags}")).exits(0);
        (logs.stdout, logs.stderr)
    };
    assert_eq!(logs(silent, ""), (String::new(), String::new()));
    assert_eq!(logs(brief, ""), ("out\n".into(), "err\n".into()));
    assert_eq!(logs(retried, "").0, "try 1\ntry 2\n");
    assert_eq!(logs(many, "").0.lines().count(), 8 * 2000);
    assert_eq!(logs(many, "--task 7").0, seq(2000));
    let (stdout, stderr) = logs(large, "");
    assert!(stdout.len() > 30_000_000 && stdout == cluster.home.sh("seq 4000000"), "{} bytes", stdout.len());
    assert_eq!(stderr, "done\n");
    assert_eq!(logs(large, "--tail 1").0, "4000000\n");
    assert_eq!(logs(large, "--stderr").0, "done\n");
}

#[test]
fn logs_are_read_in_every_way_after_their_job_has_left_memory_until_they_expire() {
    let mut cluster = Cluster::start(1, "--keep-jobs-for 1s").with_agents(1, 4);
    assert_eq!(cluster.run("--keep 0s", "seq 3000").ok(), seq(3000));
    // These travel with the exit, share a blob, and have blobs of their own.
    let jobs = [3, 3000, 300_000].map(|last| (cluster.submit("", &format!("seq {last}")), last));
    eventually("the jobs have left memory", || cluster.metric("s1", "allot_history_jobs") == 4.0);
    cluster.kill("n1");
    cluster.restart_servers();

    let authorization = format!("Authorization: Bearer {}", cluster.token());
    for (job, last) in jobs {
        assert!(cluster.ok(&format!("logs {job}")) == seq(last));
        assert!(cluster.ok(&format!("logs {job} -f")) == seq(last));
        assert_eq!(cluster.ok(&format!("logs {job} --tail 1")), format!("{last}\n"));
        let request = format!("GET /api/v1/jobs/{job}/logs?tail=2");
        let reply = http_reply(http_send(&cluster.address("s1"), &request, &[&authorization], "").unwrap());
        let log: Value = serde_json::from_str(&reply.unwrap().2).unwrap();
        assert!(log["status"] == "ended" && log["stdout"]["text"] == format!("{}\n", last % 10), "{log}");
    }
    let expired = cluster.status(1)["expires_at"].as_str().unwrap().to_owned();
    cluster.output("logs 1").refused(&["expired at", &expired]);
}

#[test]
fn a_blob_that_the_store_has_lost_costs_only_its_own_bytes() {
    let mut cluster = Cluster::with_cpus(1);
    let job = cluster.submit("--count 2", "seq $((ALLOT_TASK_INDEX == 0 ? 3000 : 3))");
    cluster.wait(job);
    cluster.home.sh("rm $(grep -rlx 2999 s1/data/blobs)");
    assert_eq!(cluster.ok(&format!("logs {job} --task 0")), seq(3000), "the node still has it");
    cluster.kill("n1");
    let logs = cluster.output(&format!("logs {job}")).exits(125);
    assert_eq!(logs.stdout, "[1] 1\n[1] 2\n[1] 3\n");
    logs.says(&[&format!("[0] allot: {} bytes of stdout", seq(3000).len())]);
}

#[test]
fn past_the_limit_the_start_and_the_end_are_kept_and_the_gap_is_marked() {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", &format!("{NODE} --output-limit 64Ki"));
    let job = cluster.submit("", "seq 200000; echo fine >&2");
    cluster.wait(job);
    cluster.kill("n1");

    let all = seq(200_000);
    for flags in ["", "-f"] {
        let logs = cluster.output(&format!("logs {job} {flags}")).exits(125);
        let (start, end) = logs.stdout.split_at(16 << 10);
        assert!(all.starts_with(start) && all.ends_with(end) && (40 << 10..=48 << 10).contains(&end.len()));
        let gap = format!("allot: {} bytes of stdout", all.len() - logs.stdout.len());
        logs.says(&[&gap]);
    }
    assert_eq!(cluster.ok(&format!("logs {job} --tail 2")), "199999\n200000\n");
    assert_eq!(cluster.ok(&format!("logs {job} --stderr")), "fine\n");
}

#[test]
#[ignore = "waits for a node to be declared lost"]
fn a_running_tasks_log_outlives_its_node_and_is_completed_if_the_node_returns() {
    let mut cluster = Cluster::start(1, Cluster::SHORT_NODE_TIMEOUT);
    cluster.add_agent("n1", &format!("{NODE} --log-interval 100ms"));
    let script = format!("echo early; {}; echo late; touch printed; exec sleep 3600", until_exists("go"));
    let job = cluster.submit("--no-rerun --on-disconnect continue", &script);
    eventually("the first line is uploaded", || uploaded_bytes(&cluster) > 0.0);
    cluster.freeze("n1");
    cluster.home.touch("go");
    eventually("the task has printed", || cluster.home.path("printed").exists());
    cluster.await_node("n1", "lost");
    let logs = cluster.output(&format!("logs {job}")).exits(125).says(&["n1 is lost", "the end of the log"]);
    assert_eq!(logs.stdout, "early\n");

    cluster.thaw("n1");
    cluster.await_node("n1", "ready");
    cluster.ok("nodes drain n1 --wait");
    cluster.kill("n1");
    assert_eq!(cluster.ok(&format!("logs {job}")), "early\nlate\n");
}

#[test]
fn a_log_that_cannot_be_stored_waits_on_the_node_and_holds_up_only_a_drain() {
    let mut cluster = Cluster::start(1, "--cache-limit 64Ki");
    cluster.add_agent("n1", &format!("{NODE} --keep-tasks-for 1ms"));
    let job = cluster.submit("", "seq 100000");
    cluster.wait(job);
    assert_eq!(unsaved(&cluster, "n1"), ["1.0.0.1"]);
    cluster.kill("n1");
    cluster.restart("n1");
    cluster.ok("nodes drain n1");
    eventually("the next agent has tried too", || {
        cluster.home.read("n1/log").matches("logs wait").count() == 2
    });
    assert_eq!(cluster.node("n1")["state"], "draining");
    assert!(cluster.ok(&format!("logs {job}")) == seq(100_000));

    cluster.kill("s1");
    cluster.replace_flag("s1", "64Ki", "1Gi");
    cluster.restart("s1");
    cluster.await_node("n1", "drained");
    assert!(unsaved(&cluster, "n1").is_empty());
    cluster.kill("n1");
    assert!(cluster.ok(&format!("logs {job}")) == seq(100_000));
}

#[test]
fn a_log_is_whole_when_its_task_ends_while_the_agent_is_down() {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", &format!("{NODE} --log-interval 100ms"));
    let job =
        cluster.submit("", "seq 3000; trap 'seq 3001 6000; exit' USR1; echo $$ > pid; sleep 3600 & wait");
    let pid = cluster.home.pid("pid");
    eventually("the start is uploaded", || uploaded_bytes(&cluster) > 0.0);
    cluster.kill("n1");
    signal(pid, Signal::USR1);
    cluster.restart("n1");
    cluster.output(&format!("wait {job}"));
    cluster.kill("n1");
    assert!(cluster.ok(&format!("logs {job}")) == seq(6000));
}

struct Mount(PathBuf);

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
#[ignore = "needs the right to mount"]
fn floods_that_the_store_refuses_leave_a_small_disk_usable_by_others() {
    let mut cluster = Cluster::start(1, "--cache-limit 64Ki");
    cluster.home.sh("mkdir -p n1/data; mount -t tmpfs -o size=64m tmpfs n1/data");
    let _mount = Mount(cluster.home.path("n1/data"));
    cluster.add_agent("n1", NODE);
    let [ana, bob] = ["ana", "bob"].map(|name| cluster.user(name));
    let flood = ana.submit("--count 30 --cpu 2", "echo first; yes | head -c 70M; echo last");
    ana.wait(flood);
    let logs = ana.output(&format!("logs {flood} --task 29")).exits(125);
    assert!(logs.stdout.starts_with("first\n") && logs.stdout.ends_with("last\n"));

    let job = bob.submit("", "seq 200000");
    bob.wait(job);
    assert!(bob.ok(&format!("logs {job}")) == seq(200_000));
    assert!(cluster.events("node_faulty").is_empty());
}

#[test]
#[ignore = "needs the right to mount"]
fn a_log_that_is_larger_than_its_nodes_disk_is_whole_if_the_uploads_keep_up() {
    let mut cluster = Cluster::start(1, "");
    cluster.home.sh("mkdir -p n1/data; mount -t tmpfs -o size=8m tmpfs n1/data");
    let _mount = Mount(cluster.home.path("n1/data"));
    cluster.add_agent("n1", &format!("{NODE} --log-interval 100ms"));
    let round = format!("seq 300000; {}", until_exists("go$n"));
    let job = cluster.submit("", &format!("for n in 1 2 3 4 5; do {round}; done"));
    let lines = seq(300_000);
    for round in 1..=5 {
        eventually("the round is uploaded", || uploaded_bytes(&cluster) >= (round * lines.len()) as f64);
        assert!(cluster.ok(&format!("logs {job}")) == lines.repeat(round));
        cluster.home.touch(&format!("go{round}"));
    }
    cluster.wait(job);
    cluster.kill("n1");
    assert!(cluster.ok(&format!("logs {job}")) == lines.repeat(5));
}

#[test]
#[ignore = "writes 3 GiB, and takes a minute or more"]
fn a_stream_of_a_gibibyte_is_whole() {
    let mut cluster = Cluster::with_cpus(1);
    let job = cluster.submit("", "head -c 1073741824 /dev/zero");
    while cluster.status(job)["state"] != "succeeded" {
        let before = uploaded_bytes(&cluster);
        eventually("the upload goes on", || {
            uploaded_bytes(&cluster) > before || cluster.status(job)["state"] == "succeeded"
        });
    }
    cluster.kill("n1");
    let (logs, mut pipe) = cluster.call(&format!("logs {job}")).spawn_piped();
    assert_eq!(std::io::copy(&mut pipe, &mut std::io::sink()).unwrap(), 1 << 30);
    logs.finish().exits(0);
}
