//! Disaster recovery: from a backup, and from a single surviving server.

use std::fs;

use crate::failover::last_numbers;
use crate::harness::{Cluster, eventually, until_exists};

#[test]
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
