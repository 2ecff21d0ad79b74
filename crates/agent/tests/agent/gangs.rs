//! A gang's ports and variables.

use allot_api::proto;
use allot_model::{End, StartFailure};

use crate::node::Node;
use crate::server::{Peer, Task, full, task};

const PRINT: &str =
    "echo $ALLOT_RANK/$ALLOT_GANG_SIZE $ALLOT_PEERS $RANK/$WORLD_SIZE $MASTER_ADDR:$MASTER_PORT";

/// A desired state in which the task is rank 0 of two.
fn leading(index: u64, task: &Task, ports: Option<proto::GangPorts>) -> proto::View {
    let mut view = full(index, &[task]);
    let member = |address: &str| proto::gang::Member { address: address.into(), ..Default::default() };
    view.gangs = vec![proto::Gang { members: vec![member("a"), member("b")], key: None }];
    let assignment = &mut view.assigned[0];
    (assignment.gang, assignment.gang_ports) = (Some(0), ports);
    (assignment.awaits_gang_ports, assignment.picks_gang_ports) = (ports.is_none(), ports.is_none());
    view
}

async fn offered(peer: &mut Peer) -> proto::GangPorts {
    loop {
        if let Some(picked) = peer.heartbeat().await.gang_ports.pop() {
            return picked.ports.unwrap();
        }
    }
}

#[tokio::test]
async fn a_leader_offers_ports_and_starts_only_with_those_that_were_committed() {
    let mut node = Node::new().await;
    let leader = task(1, &["sh", "-c", PRINT]);
    node.start();
    let mut peer = node.server.accept(leading(1, &leader, None)).await;
    let first = offered(&mut peer).await;
    assert!(first.master != first.pmi && node.config.port_range.contains(&(first.master as u16)));
    peer.catch_up().await;
    assert_eq!(offered(&mut peer).await, first);
    assert!(peer.read(leader.id, 0).await.missing);

    // The next agent knows nothing of the first offer, which the servers then commit.
    node.stop_agent().await;
    node.start();
    let mut peer = node.server.accept(leading(5, &leader, None)).await;
    offered(&mut peer).await;
    peer.send_state(leading(6, &leader, Some(first))).await;
    assert_eq!(peer.end_of(&leader).await, End::Exited(0));
    assert_eq!(peer.text(&leader).await[0], format!("0/2 a,b 0/2 a:{}\n", first.master));
    assert_eq!(peer.heartbeat().await.gang_ports, []);
}

#[tokio::test]
async fn a_leader_that_can_have_no_ports_fails_and_leaves_the_node_healthy() {
    let mut node = Node::new().await;
    node.config.port_range = 15_000..=15_000;
    let leader = task(1, &["true"]);
    node.start();
    let mut peer = node.server.accept(leading(1, &leader, None)).await;
    assert_eq!(peer.end_of(&leader).await, End::CouldNotStart(StartFailure::Other));
    assert!(peer.text(&leader).await[1].contains("port_range, 15000-15000"));
    assert_eq!(peer.heartbeat().await.fault, None);
}

#[tokio::test]
async fn a_member_starts_at_once_under_a_server_of_the_previous_release() {
    let (_node, mut peer) = Node::connected().await;
    let member = task(1, &["sh", "-c", PRINT]);
    let mut view = full(2, &[&member]);
    (view.groups[0].peers, view.groups[0].first_rank) = (vec!["a".into(), "b".into()], 1);
    peer.send_state(view).await;
    assert_eq!(peer.end_of(&member).await, End::Exited(0));
    assert_eq!(peer.text(&member).await[0], "1/2 a,b / :\n");
}
