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
    let ordinary = cluster.submit("", "[ -e ordinary ] || { echo $$ > ordinary; exec sleep 3600; }");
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

#[test]
fn a_task_with_no_rerun_fails_when_its_node_is_lost_and_cannot_be_retried() {
    let mut cluster = Cluster::start(1, Cluster::SHORT_NODE_TIMEOUT).with_agents(1, 1);
    cluster.output("submit --no-rerun --retries 1 -- true").refused(&["no_rerun forbids retries"]);
    let job = cluster.submit("--no-rerun", "echo started >> starts; exec sleep 3600");
    eventually("the task has started", || cluster.home.lines("starts").len() == 1);
    cluster.add_agent("n2", "--resources cpu=1,memory=1Gi");
    cluster.freeze("n1");

    eventually("the task has failed", || cluster.task(job)["state"] == "failed");
    assert_eq!(cluster.task(job)["reason"], "node_lost");
    cluster.output(&format!("retry {job}")).refused(&["has no_rerun"]);
    assert_eq!(cluster.task(job)["attempt"], 1);
}
