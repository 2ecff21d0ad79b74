//! Servers that start on an older copy of their directory.

use std::process::Command;
use std::time::Duration;

use allot_raft::Error;

use crate::harness::{Server, cluster, cluster_with, eventually, leader, transfer_leadership};
use crate::journal::position;

async fn take_copy(server: &mut Server) {
    server.stop().await;
    let dir = &server.config.dir;
    assert!(
        Command::new("cp").arg("-a").arg(dir).arg(dir.with_extension("copy")).status().unwrap().success()
    );
    server.start().await.unwrap();
}

/// The server must be stopped.
fn put_copy_back(server: &Server) {
    let dir = &server.config.dir;
    std::fs::remove_dir_all(dir).unwrap();
    std::fs::rename(dir.with_extension("copy"), dir).unwrap();
}

async fn await_applied(server: &Server, index: u64) {
    eventually("it to catch up", async || (server.view().index >= index).then_some(())).await;
}

async fn failure(server: &Server) -> String {
    eventually("it to stop", async || Some(server.replica().failed().await)).await
}

/// Leaves three stopped servers. Only the first has the entry "acknowledged": the second was down when it was
/// written, and the third is back on a copy from before it.
async fn with_one_copy_of_a_commit() -> Vec<Server> {
    let mut servers = cluster(3).await;
    take_copy(&mut servers[2]).await;
    servers[1].stop().await;
    let index = servers[0].write("acknowledged").await.index;
    await_applied(&servers[0], index).await;
    servers[0].stop().await;
    servers[2].stop().await;
    put_copy_back(&servers[2]);
    servers
}

#[tokio::test]
async fn a_follower_or_a_leader_catches_up_from_the_log_or_a_snapshot_and_counts_in_the_quorum() {
    let roll_back = async |snapshot_after_bytes, is_leading: bool| {
        let mut servers = cluster_with(3, |config| config.snapshot_after_bytes = snapshot_after_bytes).await;
        transfer_leadership(&servers, usize::from(!is_leading)).await;
        take_copy(&mut servers[0]).await;
        transfer_leadership(&servers, usize::from(!is_leading)).await;
        for _ in 0..20 {
            servers[1].write(vec![7; 500]).await;
        }
        let last = servers[1].write("last").await;
        await_applied(&servers[0], last.index).await;
        servers[0].stop().await;
        put_copy_back(&servers[0]);
        servers[0].start().await.unwrap();
        await_applied(&servers[0], last.index).await;

        let other = if leader(&servers).await == 1 { 2 } else { 1 };
        servers[other].stop().await;
        servers[0].write("after").await;
        assert_eq!(servers[0].read().await.proposals[position(&last.reply)], "last");
    };
    tokio::join!(roll_back(u64::MAX >> 8, false), roll_back(2000, false), roll_back(u64::MAX >> 8, true));
}

#[tokio::test]
async fn servers_that_have_heard_of_a_commit_elect_no_leader_without_it() {
    let mut servers = with_one_copy_of_a_commit().await;
    // The first server answers its peers, but is too slow to stand for election.
    let usual = servers[0].config.election_timeout.clone();
    servers[0].config.election_timeout = Duration::from_secs(3000)..Duration::from_secs(3001);
    for server in &mut servers {
        server.start().await.unwrap();
    }
    assert_eq!(servers[1].replica().propose("other".into()).await, Err(Error::NoLeader));
    servers[0].stop().await;
    servers[0].config.election_timeout = usual;
    servers[0].start().await.unwrap();
    for server in &servers {
        assert!(server.read().await.proposals.contains(&"acknowledged".into()));
    }
}

#[tokio::test]
async fn a_server_stops_if_the_others_have_gone_on_without_its_commit() {
    let mut servers = with_one_copy_of_a_commit().await;
    servers[1].start().await.unwrap();
    servers[2].start().await.unwrap();
    servers[1].write("another history").await;
    servers[0].start().await.unwrap();
    let cause = failure(&servers[0]).await;
    assert!(cause.contains("older copy of its directory"), "{cause}");
    assert!(servers[0].view().proposals.contains(&"acknowledged".into()));
}

#[tokio::test]
async fn a_copy_from_when_it_was_the_only_server_does_not_take_the_cluster_over() {
    let mut servers = cluster(1).await;
    take_copy(&mut servers[0]).await;
    for name in ["s1", "s2"] {
        servers.push(Server::started(name).await);
        let new = servers.last().unwrap().replica().me();
        eventually("it to vote", async || {
            let leader = servers[leader(&servers).await].replica();
            leader.add_learner(new.clone()).await.ok()?;
            leader.promote(new.id).await.ok()?.then_some(())
        })
        .await;
    }
    let kept = servers[1].write("kept").await;
    for server in &mut servers {
        await_applied(server, kept.index).await;
    }
    for server in &mut servers {
        server.stop().await;
    }
    put_copy_back(&servers[0]);
    servers[0].start().await.unwrap();
    servers[0].write("alone").await;
    servers[1].start().await.unwrap();
    servers[2].start().await.unwrap();
    assert!(failure(&servers[0]).await.contains("older copy of its directory"));
    servers[1].write("after").await;
    assert_eq!(servers[2].read().await.proposals[position(&kept.reply)], "kept");
}
