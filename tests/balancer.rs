//! Clients and agents that know only the address of a real HAProxy.

use std::thread;

use crate::failover::{
    last_numbers, lose_a_minority_and_then_the_quorum, outlast_the_node_timeout_without_a_quorum,
};
use crate::harness::{Cluster, eventually, until_exists};

const TASKS_IN_A_ROUND: usize = 30;

/// Disturbs the cluster so many times while jobs are submitted, files shipped and output followed, and checks that
/// nothing fails, is lost or happens twice.
fn under_load(rounds: usize, mut disturb: impl FnMut(&mut Cluster, usize)) {
    let mut cluster = Cluster::start(3, "").behind_haproxy().with_agents(3, 4);
    let client = cluster.clone();
    let script = format!("echo $$ >> long; echo before; {}; echo after", until_exists("end"));
    let long = cluster.submit("", &script);
    cluster.home.pid("long");
    let follower = cluster.call(&format!("logs -f {long}")).spawn();
    let count = rounds * TASKS_IN_A_ROUND;
    let gate = until_exists(&format!("gate$((ALLOT_TASK_INDEX / {TASKS_IN_A_ROUND}))"));
    let script = format!("{gate}; sleep 0.1; echo $ALLOT_TASK_INDEX >> ran; echo task $ALLOT_TASK_INDEX");
    cluster.add_agent("apart", "--pool apart --resources cpu=2,memory=8Gi");
    let sweep = cluster.call(&format!("run --pool default --count {count}")).sh(&script).spawn();

    let mut small_jobs = Vec::new();
    for round in 0..rounds {
        cluster.home.touch(&format!("gate{round}"));
        thread::scope(|scope| {
            // The other threads stop when this one does, so they also end if it panics.
            let (disturbing, is_over) = tokio::sync::watch::channel(());
            let client = &client;
            let also_over = is_over.clone();
            let submitter = scope.spawn(move || {
                let submit = || client.submit("--pool apart", "echo $ALLOT_JOB_ID >> small");
                std::iter::from_fn(|| is_over.has_changed().is_ok().then(submit)).collect::<Vec<_>>()
            });
            scope.spawn(move || {
                while also_over.has_changed().is_ok() {
                    let sum = client.home.sh("head -c 2500000 /dev/urandom > data; sha256sum data");
                    assert_eq!(client.ok("run --pool apart --file data -- sha256sum data"), sum);
                }
            });
            eventually("tasks are under way", || cluster.home.lines("ran").len() > round * TASKS_IN_A_ROUND);
            disturb(&mut cluster, round);
            drop(disturbing);
            small_jobs.extend(submitter.join().unwrap());
        });
    }

    let sweep = sweep.finish().exits(0);
    let all = Vec::from_iter(0..count as u64);
    assert_eq!(last_numbers(&sweep.stdout), all);
    assert_eq!(last_numbers(&cluster.home.read("ran")), all);
    cluster.home.touch("end");
    assert_eq!(follower.finish().ok(), "before\nafter\n");
    eventually("every job has ended", || cluster.list("jobs").iter().all(|job| job["state"] == "succeeded"));
    assert_eq!(last_numbers(&cluster.home.read("small")), small_jobs);
    assert_eq!(cluster.home.lines("long").len(), 1);
    assert!(cluster.events("node_lost").is_empty());
}

#[test]
#[ignore = "needs HAProxy"]
fn a_rolling_restart_loses_nothing() {
    under_load(3, |cluster, round| {
        let server = cluster.servers().remove(round);
        cluster.stop(&server);
        cluster.try_restart(&server).unwrap();
    });
}

#[test]
#[ignore = "needs HAProxy"]
fn a_killed_leader_a_frozen_one_and_a_restart_of_the_balancer_lose_nothing() {
    under_load(3, |cluster, round| {
        let leader = cluster.leader();
        match round {
            0 => {
                cluster.kill(&leader);
                cluster.submit("--pool apart", "true");
                cluster.try_restart(&leader).unwrap();
            }
            1 => {
                cluster.freeze(&leader);
                let others: Vec<_> = cluster.servers().into_iter().filter(|name| *name != leader).collect();
                let streams =
                    || others.iter().map(|name| cluster.metric(name, "allot_agent_streams")).sum::<f64>();
                eventually("every agent is with another server", || streams() >= 4.0);
                cluster.run("--pool apart", "true").ok();
                cluster.thaw(&leader);
            }
            _ => cluster.restart_haproxy(),
        }
    });
}

#[test]
#[ignore = "needs HAProxy"]
fn three_or_five_servers_survive_a_minoritys_loss_and_say_no_quorum_after_that() {
    for servers in [3, 5] {
        lose_a_minority_and_then_the_quorum(Cluster::start(servers, "").behind_haproxy());
    }
}

#[test]
#[ignore = "needs HAProxy"]
fn a_long_period_without_a_quorum_loses_no_healthy_node() {
    outlast_the_node_timeout_without_a_quorum(
        Cluster::start(3, Cluster::SHORT_NODE_TIMEOUT).behind_haproxy(),
    );
}

#[test]
#[ignore = "needs HAProxy"]
fn replacing_each_disk_in_turn_loses_nothing() {
    under_load(3, |cluster, round| {
        let server = cluster.servers().remove(round);
        cluster.kill(&server);
        cluster.restart_empty(&server);
        cluster.ok(&format!("cluster add {}", cluster.address(&server)));
        eventually("the new server is ready", || cluster.is_ready(&server));
    });
}

#[test]
#[ignore = "needs HAProxy"]
fn tls_passes_through_the_balancer_or_ends_there() {
    for cluster in [Cluster::secure(3).behind_haproxy(), Cluster::start(3, "").behind_haproxy_with_tls()] {
        let mut cluster = cluster.with_agents(1, 2);
        let sum = cluster.home.sh("head -c 2500000 /dev/urandom > data; sha256sum data");
        assert_eq!(cluster.ok("run --file data -- sha256sum data"), sum);
        cluster.with_env("ALLOT_CA", "").output("jobs").refused(&["not from a trusted authority"]);

        cluster.kill(&cluster.leader());
        assert_eq!(cluster.run("", "echo after").ok(), "after\n");
    }
}
