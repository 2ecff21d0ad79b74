use std::collections::BTreeSet;

use allot_raft::{Error, MAX_PROPOSAL_BYTES};
use bytes::Bytes;
use futures_util::future::join_all;

use crate::harness::{
    cluster, cluster_with, eventually, leader, members, transfer_leadership, unless_electing,
};
use crate::journal::position;

async fn every_server_reads_what_any_server_wrote(count: usize) {
    let servers = cluster(count).await;
    for writer in &servers {
        let proposal = format!("through {}", writer.config.name);
        let applied = writer.write(proposal.clone()).await;
        for view in join_all(servers.iter().map(|reader| reader.read())).await {
            assert!(view.index >= applied.index);
            assert_eq!(view.proposals[position(&applied.reply)], proposal);
        }
        assert_eq!(writer.replica().members(), members(&servers));
    }
}

#[tokio::test]
async fn one_server() {
    every_server_reads_what_any_server_wrote(1).await;
}

#[tokio::test]
async fn three_servers() {
    every_server_reads_what_any_server_wrote(3).await;
}

#[tokio::test]
async fn five_servers() {
    every_server_reads_what_any_server_wrote(5).await;
}

#[tokio::test]
async fn concurrent_proposals_share_entries_and_each_gets_its_own_reply() {
    let servers = cluster(3).await;
    let writes = (0..1500).map(|number| servers[number % 3].write(number.to_string()));
    let acknowledged = join_all(writes).await;
    let view = servers[0].read().await;
    for (number, applied) in acknowledged.iter().enumerate() {
        assert_eq!(view.proposals[position(&applied.reply)], number.to_string());
    }
    let entries: BTreeSet<_> = acknowledged.iter().map(|applied| applied.index).collect();
    assert!(entries.len() < 750, "{} entries", entries.len());
}

#[tokio::test]
async fn reads_that_overlap_other_reads_and_writes_are_never_stale() {
    let servers = &cluster(3).await;
    let client = async |number: usize| {
        for round in 0..15 {
            let applied = servers[(number + round) % 3].write("x").await;
            assert!(servers[number % 3].read().await.index >= applied.index);
        }
    };
    join_all((0..12).map(client)).await;
}

#[tokio::test]
async fn only_the_leader_proposes_here_and_it_publishes_before_it_answers() {
    let servers = cluster(3).await;
    eventually("a steady leader", async || {
        let leader = leader(&servers).await;
        let applied = unless_electing(servers[leader].replica().propose_here("here".into()).await)?;
        assert_eq!(servers[leader].view().proposals[position(&applied.reply)], "here");
        let elsewhere = servers[(leader + 1) % 3].replica().propose_here("there".into()).await;
        (elsewhere == Err(Error::NotLeader)).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_follower_catches_up_on_more_than_fits_in_a_message() {
    let mut servers = cluster(3).await;
    let too_large = servers[0].replica().propose(vec![0; MAX_PROPOSAL_BYTES + 1].into()).await;
    assert_eq!(too_large, Err(Error::TooLarge { bytes: MAX_PROPOSAL_BYTES + 1, limit: MAX_PROPOSAL_BYTES }));

    servers[2].stop().await;
    join_all((0..6).map(|fill| servers[usize::from(fill % 2)].write(vec![fill; MAX_PROPOSAL_BYTES]))).await;
    servers[2].start().await.unwrap();
    let view = servers[2].read().await;
    assert_eq!(view.proposals.iter().map(|proposal| proposal[0]).collect::<BTreeSet<_>>().len(), 6);
    assert_eq!(view.restores, 0);
}

#[tokio::test]
async fn a_follower_behind_the_purge_catches_up_by_a_snapshot_of_many_chunks() {
    let mut servers = cluster_with(3, |config| config.snapshot_after_bytes = 200_000).await;
    servers[2].stop().await;
    // A leader delays purging the entries that it is trying to send, so only the follower is certain to have
    // purged them.
    let transferee =
        eventually("a follower", async || servers[..2].iter().position(|s| s.leader_period().is_none()))
            .await;
    // A server has purged its log for one snapshot before it takes the next.
    let snapshot_bytes = |dir: &std::path::Path| dir.join("snapshot").metadata().map_or(0, |file| file.len());
    for size in [1_000_000, 1_500_000] {
        eventually("snapshots", async || {
            servers[0].write(vec![rand::random(); 100_000]).await;
            servers[..2].iter().all(|server| snapshot_bytes(&server.config.dir) > size).then_some(())
        })
        .await;
    }
    transfer_leadership(&servers, transferee).await;
    let last = servers[1].write("last").await;
    let expected: Vec<Bytes> = servers[1].read().await.proposals[..=position(&last.reply)].to_vec();

    servers[2].start().await.unwrap();
    let view = servers[2].read().await;
    assert!(view.restores > 0 && view.proposals.starts_with(&expected));

    servers[2].stop().await;
    servers[2].start().await.unwrap();
    assert!(servers[2].view().proposals.starts_with(&expected), "the snapshot was kept");
}
