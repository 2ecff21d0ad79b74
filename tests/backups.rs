//! Disaster recovery: from a backup, and from a single surviving server.

use std::fs;

use allot_api::Purpose;
use allot_model::Digest;
use futures_util::{StreamExt, stream};
use tokio::runtime::Runtime;

use crate::cache::{MIB, checksum, copy_on, listed, make_unreadable, random_file, submit};
use crate::failover::last_numbers;
use crate::harness::{Cluster, eventually, until_exists};

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_backup_taken_under_load_is_restored_on_new_servers_and_agents_carry_on() {
    let mut cluster = Cluster::start(3, "").with_agents(2, 3);
    let queues = "[queue.'root.default']\n[queue.'root.team']\nweight = 2\n";
    cluster.apply_queues(queues);
    let ana = cluster.user("ana");
    let made = ana.ok("submit --output result -- touch result");
    ana.ok(&format!("wait {made}"));
    let long = ana.submit("--queue team", &format!("echo $$ >> long; {}", until_exists("end")));
    cluster.home.pid("long");
    let sum = cluster.home.sh("head -c 3000000 /dev/urandom > data; sha256sum data");
    let reader = ana.ok("submit --pool later --file data -- sha256sum data");
    let script =
        format!("[ $ALLOT_TASK_INDEX -lt 100 ] || {}; echo $ALLOT_TASK_INDEX >> ran", until_exists("end"));
    let sweep = ana.submit("--count 120", &script);
    eventually("tasks are under way", || cluster.home.lines("ran").len() >= 10);

    let backup = cluster.json("cluster backup allot.tar");
    assert_eq!((&backup["jobs"], &backup["blobs"]), (&4.into(), &2.into()));
    let too_late = ana.submit("--pool later", "true");
    for name in &cluster.servers() {
        cluster.kill(name);
    }
    for name in &cluster.servers() {
        cluster.restart_empty(name);
    }
    cluster.init().ok("cluster restore allot.tar");

    assert_eq!(ana.ok("queues export"), queues);
    ana.output(&format!("status {too_late}")).refused(&["no job"]);
    assert!(ana.submit("", "true") > too_late);
    cluster.add_agent("later", "--pool later --resources cpu=1,memory=1Gi");
    ana.ok(&format!("wait {reader}"));
    assert_eq!(ana.ok(&format!("logs {reader}")), sum);
    ana.ok(&format!("fetch {made} fetched"));
    assert_eq!(cluster.home.sh("find fetched -name result | wc -l").trim(), "1");

    cluster.home.touch("end");
    ana.wait(long);
    ana.wait(sweep);
    assert_eq!(cluster.home.lines("long").len(), 1);
    let mut ran = last_numbers(&cluster.home.read("ran"));
    // Tasks that ended after the backup run again.
    ran.dedup();
    assert_eq!(ran, Vec::from_iter(0..120));
    assert_eq!(cluster.json("cluster verify")["agree"], true);
    cluster.output("cluster restore allot.tar").refused(&["has had jobs"]);
}

fn restored_from(old: &Cluster) -> Cluster {
    let new = Cluster::start(1, "");
    new.ok(&format!("cluster restore {}", old.home.path("allot.tar").display()));
    new
}

#[test]
fn a_backup_has_the_history_with_its_logs_and_outputs_and_the_audit_log() {
    let old = Cluster::start(1, "--keep-jobs-for 1s").with_agents(1, 1);
    let ana = old.user("ana");
    let job = submit(&ana, "--output out", "seq 300000 | tee out");
    ana.wait(job);
    eventually("the job is archived", || old.metric("s1", "allot_history_jobs") == 1.0);
    let audit = old.list("audit");
    assert!(old.json("cluster backup allot.tar")["blobs"].as_u64() >= Some(3));

    let small = Cluster::start(1, "--cache-limit 2Mi");
    small
        .output(&format!("cluster restore {}", old.home.path("allot.tar").display()))
        .refused(&["can hold 2Mi"]);

    let new = restored_from(&old);
    let ana = new.with_env("ALLOT_TOKEN", ana.token());
    let expected = new.home.sh("seq 300000");
    assert_eq!(ana.list("history")[0]["id"], job);
    assert!(ana.ok(&format!("logs {job}")) == expected);
    ana.ok(&format!("fetch {job} fetched"));
    assert!(new.home.read("fetched/0/out") == expected);
    assert_eq!(new.list("audit")[..audit.len()], audit);
    // The blobs of the log and the history are not listed, even for an admin.
    let [output] = new.list("cache ls").try_into().unwrap();
    assert_eq!(output["owners"][0], "ana");
}

#[test]
fn a_blob_that_is_deleted_during_a_backup_is_not_lost_but_one_that_is_needed_is_named() {
    let old = Cluster::start(1, "");
    let [removed, kept, late] = ["removed", "kept", "late"].map(|name| random_file(&old, name, MIB + 1));
    old.ok("cache put removed kept");
    // The backup cannot get past this blob until it has been removed.
    let _ = make_unreadable(&old, "s1", &removed);
    let backup = old.call("cluster backup allot.tar").spawn();
    eventually("the state is saved", || !old.home.sh("find . -name '.allot-backup-*' -size +0").is_empty());
    old.ok("cache put late");
    old.ok(&format!("cache rm {removed}"));
    backup.finish().ok();

    let new = restored_from(&old);
    assert!(listed(&new, &removed).is_null());
    for sum in [&kept, &late] {
        new.ok(&format!("cache get {sum} got"));
        assert_eq!(checksum(&new, "got"), *sum);
    }

    old.home.sh(&format!("rm {}", copy_on("s1", &kept)));
    old.output("cluster backup allot.tar").exits(1).says(&[&format!("no longer has blob {kept}")]);
}

#[test]
#[ignore = "slow"]
fn twenty_thousand_blobs_are_backed_up_and_restored() {
    const BLOBS: usize = 20_000;
    let old = Cluster::start(1, "");
    let api = old.api();
    let put = async |number: usize| {
        let bytes = number.to_string().into_bytes();
        let digest = Digest::of(&bytes);
        api.upload_bytes(bytes.into(), digest, Purpose::Input { label: "-".into() }, drop).await.unwrap();
        api.pin_blob(digest, false).await.unwrap();
    };
    Runtime::new().unwrap().block_on(stream::iter(0..BLOBS).for_each_concurrent(64, put));
    // These take longer than the harness waits for a command.
    let run = |cluster: &Cluster, line: &str| {
        let mut running = cluster.call(line).spawn();
        while !running.has_ended() {
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        running.finish().ok()
    };
    run(&old, "cluster backup allot.tar");
    let new = Cluster::start(1, "");
    run(&new, &format!("cluster restore {}", old.home.path("allot.tar").display()));
    assert_eq!(new.list("cache ls").len(), BLOBS);
    new.ok(&format!("cache get {} got", Digest::of(b"12345")));
    assert_eq!(new.home.read("got"), "12345");
}

#[test]
fn a_damaged_backup_is_refused_and_an_intact_one_can_follow() {
    let old = Cluster::start(1, "");
    old.home.write("data", &"payload ".repeat(1000));
    old.ok("submit --name marked --file data -- true");
    old.ok("cluster backup allot.tar");
    old.output("cluster backup nowhere/allot.tar").refused(&["cannot write"]);
    let whole = fs::read(old.home.path("allot.tar")).unwrap();
    let flipped = |word: &str| {
        let mut bytes = whole.clone();
        bytes[whole.windows(word.len()).position(|window| window == word.as_bytes()).unwrap()] ^= 2;
        bytes
    };

    let new = Cluster::start(1, "");
    let restore = |bytes: &[u8]| {
        fs::write(new.home.path("allot.tar"), bytes).unwrap();
        new.output("cluster restore allot.tar")
    };
    restore(b"").refused(&["not a backup"]);
    restore(&whole[..whole.len() / 2]).refused(&["cut short"]);
    restore(&flipped("marked")).refused(&["state is damaged"]);
    restore(&flipped("payload")).refused(&["cannot restore blob"]);
    assert!(new.list("jobs").is_empty());
    restore(&whole).exits(0).says(&["1 job and 1 blob"]);
    assert_eq!(new.status(1)["name"], "marked");
}

#[test]
fn a_lone_survivor_becomes_the_cluster_and_grows_again() {
    let mut cluster = Cluster::start(3, "").with_agents(1, 2);
    let long = cluster.submit("", &format!("echo $$ >> long; {}", until_exists("end")));
    cluster.home.pid("long");
    let survivor = cluster.leader();
    let lost = cluster.followers();
    let recover = format!("cluster recover --dir {survivor}/data");
    cluster.output(&recover).refused(&["locked by another process"]);
    cluster.output("cluster recover --dir n1/data").refused(&["not a server's directory"]);
    for name in [&survivor, &lost[0]] {
        cluster.kill(name);
    }
    cluster.output(&recover).refused(&[&format!("server {} still answers", lost[1])]);
    cluster.kill(&lost[1]);

    cluster.output(&recover).exits(0).says(&["is now the only member"]);
    cluster.try_restart(&survivor).unwrap();
    assert_eq!(cluster.run("", "echo alive").ok(), "alive\n");

    // A server that returns with its old directory cannot rejoin, and does no harm.
    cluster.restart(&lost[0]);
    cluster.output(&format!("cluster add {}", cluster.address(&lost[0]))).refused(&["before a recovery"]);
    cluster.kill(&lost[0]);
    for server in &lost {
        cluster.restart_empty(server);
        cluster.ok(&format!("cluster add {}", cluster.address(server)));
    }
    cluster.kill(&survivor);
    cluster.home.touch("end");
    cluster.wait(long);
    assert_eq!(cluster.home.lines("long").len(), 1);
}

#[test]
fn a_node_that_has_seen_a_later_copy_of_the_cluster_is_lost() {
    let mut cluster = Cluster::start(1, "--heartbeat 100ms --node-timeout 3s").with_agents(1, 1);
    cluster.stop("s1");
    cluster.home.sh("cp -a s1/data earlier");
    cluster.ok("cluster recover --dir s1/data");
    cluster.restart("s1");
    cluster.run("", "true").ok();
    cluster.kill("s1");
    cluster.home.sh("rm -r s1/data && mv earlier s1/data");
    cluster.restart("s1");
    cluster.await_node("n1", "lost");
}
