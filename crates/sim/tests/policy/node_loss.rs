//! When silent nodes are declared lost, as in a network partition, and when their leases expire.

use std::time::Duration;

use allot_model::NodeId;
use allot_model::format::AgentVersion;
use allot_policy::{FailureDetector, Leases};
use allot_state::{Command, Decision, NodeChange, NodeSpec};

use crate::script::Cluster;

const STEP: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(30);

fn cluster_of(nodes: usize) -> Cluster {
    Cluster::new("[queue.a]", &vec!["cpu=1"; nodes])
}

/// Each step at which nodes are lost, with their number. `is_silent` is called with a step and a node's id.
fn losses(mut cluster: Cluster, is_silent: impl Fn(u32, u32) -> bool) -> Vec<(u32, usize)> {
    let mut detector = FailureDetector::default();
    let mut losses = Vec::new();
    for step in 0..500 {
        let nodes = cluster.0.state().nodes().all().keys().copied();
        detector.record_heartbeats(&Vec::from_iter(nodes.filter(|node| !is_silent(step, node.0))));
        let lost = detector.step(cluster.0.state(), STEP, TIMEOUT).lost;
        losses.extend((!lost.is_empty()).then_some((step, lost.len())));
        cluster.0.decide(Decision::MarkLost(lost));
    }
    losses
}

#[test]
fn a_node_that_is_lost_and_back_between_two_steps_has_a_whole_timeout_again() {
    let mut cluster = cluster_of(1);
    let mut detector = FailureDetector::default();
    let node = NodeId(1);
    for _ in 0..2 {
        let steps = (0..99).position(|_| !detector.step(cluster.0.state(), STEP, TIMEOUT).lost.is_empty());
        assert_eq!(steps, Some(30));
        cluster.0.lose(&[node]);
        cluster.0.apply(Command::NodeRejoined { node, settled: u64::MAX }).unwrap();
    }
}

#[test]
fn one_node_or_up_to_a_third_is_lost_on_time() {
    for (silent, nodes) in [(1, 1), (1, 2), (2, 6), (10, 30)] {
        assert_eq!(losses(cluster_of(nodes), |_, node| node <= silent), [(30, silent as usize)]);
    }
}

#[test]
fn in_a_partition_of_more_than_a_third_nodes_wait_four_timeouts_and_then_go_in_tenths() {
    assert_eq!(
        losses(cluster_of(30), |_, _| true),
        Vec::from_iter((0..10).map(|batch| (120 + 30 * batch, 3)))
    );
    assert_eq!(losses(cluster_of(30), |_, node| node <= 11), [(120, 3), (150, 8)]);
    assert_eq!(losses(cluster_of(2), |_, _| true), [(120, 1), (150, 1)]);
}

#[test]
fn nodes_that_go_and_return_a_little_apart_are_not_lost_and_one_that_stays_away_is() {
    let is_silent = |step, node| (node % 10..100 + node).contains(&step) && node <= 15 || node == 16;
    let [(step, 1)] = losses(cluster_of(16), is_silent)[..] else { panic!("not just one was lost") };
    assert!((130..150).contains(&step), "at step {step}");
}

#[test]
fn emptied_nodes_that_are_switched_off_together_delay_no_loss() {
    let mut cluster = cluster_of(4);
    for name in ["n1", "n2"] {
        cluster.0.change_node(name, NodeChange::Drain { deadline: None }).unwrap();
    }
    assert_eq!(losses(cluster, |_, node| node <= 3), [(30, 3)]);
}

#[test]
fn a_lease_is_waited_out_from_its_last_renewal_and_again_in_each_leader_epoch() {
    let mut cluster = cluster_of(1);
    let node = NodeId(1);
    cluster.submit(["a 1x cpu=1 leased"]);
    let steps_until_expiry = |leases: &mut Leases, cluster: &Cluster| {
        (0..99).position(|_| !leases.expired(cluster.0.state(), STEP).is_empty())
    };
    let mut leases = Leases::default();
    assert_eq!(steps_until_expiry(&mut leases, &cluster), None, "the node is not lost");
    leases.renew(&[node]);
    let period = cluster.0.state().nodes().get(node).unwrap().ready_period().unwrap();
    cluster.0.decide(Decision::MarkLost(vec![period]));
    // 15 s of lease, 15 s of grace, and a margin of 3.33 s.
    assert_eq!(steps_until_expiry(&mut leases, &cluster), Some(34));
    assert_eq!(steps_until_expiry(&mut Leases::default(), &cluster), Some(34));
}

#[test]
fn a_task_that_pauses_is_replaced_without_waiting_for_its_grace_unless_its_agent_cannot_pause() {
    let steps_until_expiry = |version| {
        let mut cluster = cluster_of(1);
        let spec = NodeSpec::clone(&cluster.0.state().nodes().get(NodeId(1)).unwrap().spec);
        cluster.0.join(NodeSpec { agent_version: AgentVersion(version), ..spec }).unwrap();
        cluster.submit_file("queue = 'a'\nworkdir = '/'\ngrace = '60s'", None).unwrap();
        let period = cluster.0.state().nodes().get(NodeId(1)).unwrap().ready_period().unwrap();
        cluster.0.decide(Decision::MarkLost(vec![period]));
        let mut leases = Leases::default();
        (0..99).position(|_| !leases.expired(cluster.0.state(), STEP).is_empty())
    };
    // 15 s of lease, 10 s to pause or 60 s of grace, and a margin of 3 s and 1%.
    assert_eq!([2, 1].map(steps_until_expiry), [Some(29), Some(79)]);
}
