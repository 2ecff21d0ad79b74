//! Network partitions between nodes and servers: leased tasks, and many nodes that fall silent at once.

use crate::harness::{Cluster, Proxy, eventually, is_alive, until_exists};

const LEASED: &str = "--on-disconnect stop --grace 200ms --retries 0";
/// The first attempt ignores SIGTERM. A later attempt fails if the first is still alive.
const EXCLUSIVE: &str = "if [ ! -e leased ]; then trap '' TERM; echo $$ > leased; exec sleep 3600; fi
                         ! kill -0 $(cat leased)";

#[test]
fn a_leased_task_is_replaced_only_when_it_is_gone_and_delays_no_other() {
    let mut cluster = Cluster::start(1, Cluster::SHORT_NODE_TIMEOUT).with_agents(1, 2);
    let leased = cluster.submit(LEASED, EXCLUSIVE);
    let ordinary = cluster
        .submit("--on-disconnect continue", "[ -e ordinary ] || { echo $$ > ordinary; exec sleep 3600; }");
    let [_, stranded] = ["leased", "ordinary"].map(|name| cluster.home.pid(name));
    cluster.add_agent("n2", "--resources cpu=2,memory=1Gi");
    cluster.freeze("n1");

    cluster.ok(&format!("wait {leased} {ordinary}"));
    assert!(is_alive(stranded));
    let loss = cluster.events("node_lost").remove(0);
    let ended_with_the_loss = |job| {
        let ends = cluster.events("task_ended");
        ends.iter().any(|end| end["job"] == job && end["cursor"]["index"] == loss["cursor"]["index"])
    };
    assert_eq!([ordinary, leased].map(ended_with_the_loss), [true, false]);
}

#[test]
fn when_the_balancer_dies_no_node_is_lost_and_only_leased_tasks_stop() {
    let mut cluster = Cluster::start(1, Cluster::SHORT_NODE_TIMEOUT);
    let proxy = Proxy::to(&cluster.address("s1"));
    for name in ["n1", "n2", "n3"] {
        cluster.add_agent(name, &format!("--resources cpu=1,memory=1Gi --servers {}", proxy.address));
    }
    let ordinary = cluster.submit("--count 2", &format!("echo up >> ran; {}", until_exists("go")));
    let leased = cluster.submit(LEASED, EXCLUSIVE);
    let first = cluster.home.pid("leased");
    eventually("the others are up", || cluster.home.lines("ran").len() == 2);

    proxy.partition();
    eventually("every loss is held back", || cluster.metric("s1", "allot_node_losses_deferred") == 3.0);
    eventually("the lease has run out", || !is_alive(first));
    proxy.heal();
    cluster.home.touch("go");
    cluster.ok(&format!("wait {leased} {ordinary}"));
    assert!(cluster.events("node_lost").is_empty() && cluster.home.lines("ran").len() == 2);
    assert!(cluster.ok("events").contains("its node was cut off; it will run again"));
    assert!(cluster.home.read("s1/log").contains("losses are delayed"));
}

#[test]
fn a_lease_is_renewed_after_an_election_and_a_restart_of_the_agent() {
    let mut cluster = Cluster::start(3, "--heartbeat 200ms").with_agents(1, 1);
    let job = cluster.submit(LEASED, &format!("echo $$ > pid; {}", until_exists("go")));
    cluster.home.pid("pid");
    let leader = cluster.leader();
    let others = cluster.followers();
    cluster.kill("n1");
    cluster.kill(&leader);
    let renewals = |cluster: &Cluster| {
        others.iter().map(|name| cluster.metric(name, "allot_lease_renewals_total")).sum::<f64>()
    };
    let before = renewals(&cluster);
    cluster.restart("n1");
    eventually("the new leader renews it", || renewals(&cluster) > before + 1.0);

    cluster.home.touch("go");
    cluster.wait(job);
    assert_eq!(cluster.task(job)["attempt"], 1);
}

/// Appends its node's name to `trace` until it is told to end. So does a daemon of it, and a handler of SIGTERM.
const WRITER: &str = r#"write='until [ -e go ]; do echo $ALLOT_NODE >> trace; sleep 0.05; done'
    trap 'echo $ALLOT_NODE >> trace' TERM
    (setsid sh -c "$write" >&- 2>&- &)
    echo $$ > $ALLOT_NODE.pid
    eval "$write""#;

#[test]
fn a_task_with_a_workdir_is_paused_before_it_is_replaced_and_never_writes_again() {
    // The lease outlasts the node's timeout, as it does by default.
    let mut cluster = Cluster::start(1, &format!("{} --pause-after 5s", Cluster::SHORT_NODE_TIMEOUT));
    let proxy = Proxy::to(&cluster.address("s1"));
    cluster.add_agent("n1", &format!("--resources cpu=1,memory=1Gi --servers {}", proxy.address));
    let job = cluster.submit("--grace 200ms --retries 0", WRITER);
    let first = cluster.home.pid("n1.pid");
    cluster.add_agent("n2", "--resources cpu=1,memory=1Gi");

    proxy.partition();
    cluster.home.pid("n2.pid");
    assert!(is_alive(first));
    proxy.heal();
    cluster.await_node("n1", "ready");
    assert!(!is_alive(first));
    cluster.home.touch("go");
    cluster.wait(job);
    let mut writers = cluster.home.lines("trace");
    writers.dedup();
    assert_eq!(writers, ["n1", "n2"]);
}

#[test]
fn an_outage_of_the_servers_pauses_a_task_with_a_workdir_and_kills_nothing() {
    let mut cluster = Cluster::start(1, "--heartbeat 200ms --pause-after 2s").with_agents(1, 2);
    let pausing = cluster.submit("", WRITER);
    let script = format!("echo $$ > other; {}; touch finished", until_exists("go"));
    let continuing = cluster.submit("--on-disconnect continue", &script);
    let [paused, _] = ["n1.pid", "other"].map(|name| cluster.home.pid(name));
    let attempts = |cluster: &Cluster| [pausing, continuing].map(|job| cluster.task(job)["attempt"].clone());
    let before = attempts(&cluster);

    cluster.kill("s1");
    let pauses = |cluster: &Cluster| cluster.home.read("n1/log").matches("pausing attempt").count();
    let resumptions = |cluster: &Cluster| cluster.home.read("n1/log").matches("resuming attempt").count();
    eventually("the task is paused", || pauses(&cluster) > resumptions(&cluster));
    // The agent that comes back knows nothing of the pause.
    cluster.kill("n1");
    cluster.home.touch("go");
    eventually("the task that opted out has finished", || cluster.home.path("finished").exists());
    assert!(is_alive(paused));

    cluster.restart("s1");
    cluster.restart("n1");
    cluster.ok(&format!("wait {pausing} {continuing}"));
    assert_eq!(attempts(&cluster), before);
}

#[test]
fn a_task_with_no_rerun_fails_when_its_node_is_lost_and_cannot_be_retried() {
    let mut cluster = Cluster::start(1, Cluster::SHORT_NODE_TIMEOUT).with_agents(1, 1);
    cluster.output("submit --no-rerun --retries 1 -- true").refused(&["no_rerun forbids retries"]);
    let job =
        cluster.submit("--no-rerun --on-disconnect continue", "echo started >> starts; exec sleep 3600");
    eventually("the task has started", || cluster.home.lines("starts").len() == 1);
    cluster.add_agent("n2", "--resources cpu=1,memory=1Gi");
    cluster.freeze("n1");

    eventually("the task has failed", || cluster.task(job)["state"] == "failed");
    assert_eq!(cluster.task(job)["reason"], "node_lost");
    cluster.output(&format!("retry {job}")).refused(&["has no_rerun"]);
    assert_eq!(cluster.task(job)["attempt"], 1);
}
