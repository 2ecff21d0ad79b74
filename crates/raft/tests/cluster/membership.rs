//! Servers that join, leave, move, or are recovered alone.

use allot_raft::{Error, Replica, Role};

use crate::harness::{Server, cluster, cluster_with, eventually, leader};

/// Asks the current leader, and retries after the errors that an election can cause.
async fn on_leader<T>(
    servers: &[Server],
    ask: impl AsyncFn(&Replica) -> Result<T, Error>,
) -> Result<T, Error> {
    eventually("the leader's answer", async || match ask(servers[leader(servers).await].replica()).await {
        Err(Error::NotLeader | Error::Unknown | Error::Busy) => None,
        outcome => Some(outcome),
    })
    .await
}

async fn add(servers: &[Server], new_member: &Server) {
    let member = new_member.replica().me();
    on_leader(servers, async |leader| leader.add_learner(member.clone()).await).await.unwrap();
    let promote = async || on_leader(servers, async |leader| leader.promote(member.id).await).await;
    eventually("its vote", async || (promote().await == Ok(true)).then_some(())).await;
}

fn names(server: &Server) -> Vec<String> {
    server.replica().members().into_iter().map(|member| member.name).collect()
}

#[tokio::test]
async fn a_learner_has_no_vote_until_it_has_caught_up() {
    let mut servers = cluster_with(1, |config| config.snapshot_after_bytes = 4 << 10).await;
    for _ in 0..40 {
        servers[0].write("before").await;
    }
    let new_member = Server::started("s1").await;
    let member = new_member.replica().me();
    servers[0].replica().add_learner(member.clone()).await.unwrap();

    let frozen = new_member.freeze().await;
    servers[0].write("needs no learner").await;
    assert_ne!(servers[0].replica().promote(member.id).await, Ok(true));
    let refusal = servers[0].replica().transfer_leadership(Some(member.id)).await.unwrap_err();
    assert_eq!(refusal.to_string(), "s1 is a learner, and cannot lead");
    drop(frozen);

    add(&servers, &new_member).await;
    assert!(new_member.view().proposals.len() >= 41);
    servers.push(new_member);
    assert_eq!(servers[0].replica().voters().len(), 2);
}

#[tokio::test]
async fn a_leader_that_is_removed_transfers_leadership_and_stops() {
    let servers = cluster(3).await;
    let leaving = &servers[leader(&servers).await];
    let id = leaving.replica().me().id;
    on_leader(&servers, async |leader| leader.remove_member(id).await).await.unwrap();
    assert!(leaving.replica().failed().await.contains("has been removed"));
    let transferee = &servers[leader(&servers).await];
    transferee.write("after").await;
    assert_eq!(names(transferee).len(), 2);
}

#[tokio::test]
async fn a_removal_that_would_lose_the_quorum_is_refused() {
    let mut servers = cluster(3).await;
    let ids: Vec<_> = servers.iter().map(|server| server.replica().me().id).collect();
    servers[2].stop().await;
    let refusal = on_leader(&servers, async |leader| leader.remove_member(ids[1]).await).await.unwrap_err();
    assert!(refusal.to_string().starts_with("removing s1 would lose the quorum"), "{refusal}");

    on_leader(&servers, async |leader| leader.remove_member(ids[2]).await).await.unwrap();
    servers[2].start().await.unwrap();
    assert!(servers[2].replica().failed().await.contains("has been removed"), "though it was down");
    on_leader(&servers, async |leader| leader.remove_member(ids[1]).await).await.unwrap();
    let refusal = on_leader(&servers, async |leader| leader.remove_member(ids[0]).await).await.unwrap_err();
    assert_eq!(refusal.to_string(), "removing s0 would leave the cluster with no server");
}

#[tokio::test]
async fn a_wiped_server_replaces_its_old_member_but_not_a_live_one_of_the_same_name() {
    let mut servers = cluster(3).await;
    servers[0].write("kept").await;
    let same_name = Server::started("s2").await;
    let add_learner = async |leader: &Replica| leader.add_learner(same_name.replica().me()).await;
    assert!(on_leader(&servers, add_learner).await.unwrap_err().to_string().starts_with("s2 is running at"));
    assert_eq!(same_name.replica().cluster(), None);

    servers[2].stop().await;
    std::fs::remove_dir_all(&servers[2].config.dir).unwrap();
    servers[2].start().await.unwrap();
    add(&servers, &servers[2]).await;
    servers[0].stop().await;
    assert_eq!(servers[2].read().await.proposals[0], "kept");
    assert_eq!(names(&servers[2]), ["s0", "s1", "s2"]);
}

#[tokio::test]
async fn a_member_moves_with_its_directory() {
    let mut servers = cluster(3).await;
    servers[2].stop().await;
    let mut moved = Server::new("s2");
    moved.config.dir = servers[2].config.dir.clone();
    moved.start().await.unwrap();
    add(&servers, &moved).await;
    servers[0].stop().await;
    moved.write("needs its vote").await;
}

#[tokio::test]
async fn a_survivor_is_recovered_alone_and_its_old_peers_cannot_reach_it() {
    let mut servers = cluster_with(3, |config| config.snapshot_after_bytes = 4 << 10).await;
    for _ in 0..20 {
        servers[0].write("before").await;
    }
    let before = servers[0].read().await.proposals;
    let dir = servers[0].config.dir.clone();
    assert!(
        allot_raft::recover(&dir, "recovered".into(), |_| true).unwrap_err().to_string().contains("locked")
    );
    servers[0].stop().await;
    servers[1].write("on the other side").await;

    let recovery = allot_raft::recover(&dir, "recovered".into(), |_| true).unwrap();
    assert_eq!((recovery.survivor.name.as_str(), recovery.others.len()), ("s0", 2));
    servers[0].start().await.unwrap();
    servers[0].write("after").await;
    assert_eq!(
        servers[0].read().await.proposals,
        [before, vec!["recovered".into(), "after".into()]].concat()
    );
    assert_eq!(servers[0].replica().member_statuses().await[0].role, Some(Role::Leader));

    let refusal = servers[0].replica().add_learner(servers[1].replica().me()).await.unwrap_err();
    assert_eq!(refusal.to_string(), "s1 is from before a recovery; empty its directory first");
}
