use std::cell::Cell;

use allot_raft::{Error, Leadership, OpenError, Role};
use bytes::Bytes;
use futures_util::future::join_all;

use crate::harness::{Server, cluster, cluster_with, eventually, leader, members, transfer_leadership};
use crate::journal::{FAIL, PANIC, position};

#[tokio::test]
async fn writes_outlive_the_leader_and_a_restart_of_all() {
    let mut servers = cluster(3).await;
    let before = servers[0].write("before").await;
    let old = leader(&servers).await;
    servers[old].stop().await;
    let after = servers[(old + 1) % 3].write("after").await;
    servers[old].start().await.unwrap();

    join_all(servers.iter().map(Server::read)).await;
    join_all(servers.iter_mut().map(Server::stop)).await;
    for server in &mut servers {
        // The first server to start has no quorum to ask, so this comes from its own log.
        server.start().await.unwrap();
        assert_eq!(server.view().proposals[position(&before.reply)], "before");
        assert_eq!(server.view().proposals[position(&after.reply)], "after");
        assert_eq!(server.replica().members().len(), 3);
    }
    assert!(servers[old].write("again").await.index > after.index);
}

#[tokio::test]
async fn a_leader_period_ends_with_the_quorum_and_another_begins_when_it_returns() {
    let mut servers = cluster(2).await;
    let (first, leader_period) = eventually("a leader period", async || {
        let first = leader(&servers).await;
        Some((first, servers[first].leader_period()?))
    })
    .await;
    servers[1 - first].stop().await;
    let alone = servers[first].replica().clone();
    eventually("the end of the leader period", async || {
        alone.leadership().borrow().leader_period.is_none().then_some(())
    })
    .await;

    assert_eq!(*alone.leadership().borrow(), Leadership::default());
    assert_eq!(alone.propose_here("lost".into()).await, Err(Error::NotLeader));
    let refused = tokio::join!(alone.propose("lost".into()), alone.read_barrier());
    assert_eq!(refused, (Err(Error::NoLeader), Err(Error::NoLeader)));
    let statuses = alone.member_statuses().await;
    assert!(
        statuses[first].role.is_some_and(|role| role != Role::Leader) && statuses[first].applied.is_some()
    );
    assert_eq!((statuses[1 - first].role, statuses[1 - first].applied), (None, None));

    servers[1 - first].start().await.unwrap();
    let next = eventually("another leader period", async || {
        servers[1 - first].replica().transfer_leadership(Some(alone.me().id)).await.ok();
        servers[first].leader_period()
    });
    assert!(next.await > leader_period);
    assert!(servers[first].read().await.proposals.is_empty());
}

#[tokio::test]
async fn a_follower_forgets_a_leader_that_has_fallen_silent() {
    let mut servers = cluster(2).await;
    let leader = leader(&servers).await;
    servers[leader].stop().await;
    let leadership = servers[1 - leader].replica().leadership();
    eventually("no leader", async || leadership.borrow().leader.is_none().then_some(())).await;
    assert_eq!(servers[1 - leader].replica().propose("lost".into()).await, Err(Error::NoLeader));
}

#[tokio::test]
async fn a_forward_to_a_frozen_leader_is_given_up_and_not_sent_again() {
    let servers = cluster(3).await;
    let old = leader(&servers).await;
    let follower = &servers[(old + 1) % 3];
    let frozen = servers[old].freeze().await;
    let outcome = follower.replica().propose("once".into()).await;
    let applied = follower.write("later").await;

    drop(frozen);
    let view = servers[old].read().await;
    assert_eq!(view.proposals[position(&applied.reply)], "later", "the old leader serves no stale read");
    let copies = view.proposals.iter().filter(|proposal| *proposal == "once").count();
    assert!(matches!(
        (outcome, copies),
        (Ok(_), 1) | (Err(Error::NoLeader), 0) | (Err(Error::Unknown), 0 | 1)
    ));
}

#[tokio::test]
async fn every_outcome_matches_the_log_while_leaders_change() {
    let servers = cluster_with(3, |config| config.snapshot_after_bytes = 20_000).await;
    let done = Cell::new(false);
    let client = async |number: usize| {
        let mut history = Vec::new();
        while !done.get() {
            let proposal = Bytes::from(format!("{number}.{}", history.len()));
            history.push((proposal.clone(), servers[number % 3].replica().propose(proposal).await));
        }
        history
    };
    let faults = async {
        for _ in 0..3 {
            let old = leader(&servers).await;
            let frozen = servers[old].freeze().await;
            servers[(old + 1) % 3].write("fault").await;
            drop(frozen);
            servers[old].read().await;
            servers[leader(&servers).await]
                .replica()
                .transfer_leadership(Some(servers[old].replica().me().id))
                .await
                .ok();
        }
        done.set(true);
    };
    let (histories, ()) = tokio::join!(join_all((0..9).map(client)), faults);

    let end = position(&servers[0].write("end").await.reply);
    let views = join_all(servers.iter().map(Server::read)).await;
    let journal = &views[0].proposals[..end];
    assert!(views.iter().all(|view| view.proposals.starts_with(journal)));
    let mut copies = std::collections::HashMap::<_, usize>::new();
    for proposal in journal {
        *copies.entry(proposal).or_default() += 1;
    }
    for (proposal, outcome) in histories.concat() {
        match (outcome, copies.get(&proposal)) {
            (Ok(applied), Some(1)) => assert_eq!(journal[position(&applied.reply)], proposal),
            (Err(Error::Unknown), None | Some(1)) | (Err(Error::NoLeader), None) => {}
            wrong => panic!("{proposal:?}: {wrong:?}"),
        }
    }
}

#[tokio::test]
async fn leadership_is_transferred_on_request() {
    let servers = cluster(3).await;
    for transferee in 0..3 {
        transfer_leadership(&servers, transferee).await;
        servers[transferee].write("x").await;
    }
    let unknown = allot_raft::ServerId(7);
    let outcomes =
        join_all(servers.iter().map(|server| server.replica().transfer_leadership(Some(unknown)))).await;
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(Error::NotLeader | Error::Refused(_)))));
}

#[tokio::test]
async fn a_wiped_server_cannot_vote_or_be_bootstrapped_again() {
    let mut servers = cluster(3).await;
    let old_id = servers[2].replica().me().id;
    servers[1].stop().await;
    servers[2].stop().await;
    std::fs::remove_dir_all(&servers[2].config.dir).unwrap();
    servers[2].start().await.unwrap();
    let survivor = servers[0].replica();
    let wiped = servers[2].replica();
    assert_ne!(wiped.me().id, old_id);

    eventually("no leader", async || survivor.leadership().borrow().leader.is_none().then_some(())).await;
    assert_eq!(survivor.propose("lost".into()).await, Err(Error::NoLeader));
    let call = survivor.call(old_id, Bytes::new(), std::time::Duration::from_secs(60)).await;
    assert!(call.unwrap_err().to_string().contains("does not have this cluster's key"));

    servers[1].start().await.unwrap();
    for server in &servers {
        let refusal = server.replica().bootstrap(members(&servers)).await;
        assert!(matches!(refusal, Err(Error::Refused(_))), "{refusal:?}");
    }
    servers[0].write("two are a quorum").await;
    assert_eq!((servers[2].replica().cluster(), servers[2].view().index), (None, 0));
}

#[tokio::test]
async fn a_machine_that_fails_stops_the_replica_and_says_why() {
    for (proposal, cause) in [(FAIL, "cannot apply entry 2: unknown command"), (PANIC, "panicked: told to")] {
        let mut server = cluster(1).await.remove(0);
        assert_eq!(server.replica().propose(proposal.into()).await, Err(Error::Unknown));
        let fault = server.replica().failed().await;
        assert!(fault.ends_with(cause), "{fault}");
        assert_eq!(server.replica().propose("more".into()).await, Err(Error::Stopped));

        server.stop().await;
        let error = server.start().await.unwrap_err();
        assert!(matches!(error, OpenError::Replay { .. }) && error.to_string().ends_with(cause), "{error}");
    }
}

#[tokio::test]
async fn a_replica_that_has_shut_down_refuses_work_and_has_not_failed() {
    let mut server = cluster(1).await.remove(0);
    let replica = server.replica().clone();
    server.stop().await;
    assert_eq!(replica.propose_here("late".into()).await, Err(Error::Stopped));
    assert_eq!(replica.read_barrier().await, Err(Error::Stopped));
    assert_eq!(*replica.leadership().borrow(), Leadership::default());
    assert_eq!(futures_util::FutureExt::now_or_never(replica.failed()), None);
    server.start().await.expect("a leftover clone holds neither the directory nor the port");
}
