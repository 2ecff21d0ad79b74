use allot_raft::{ClusterId, Error, Member};
use futures_util::future::join_all;

use crate::harness::{Server, cluster, empty_servers, eventually, members};

#[tokio::test]
async fn an_empty_server_does_nothing_by_itself() {
    let server = Server::started("a").await;
    let replica = server.replica();
    assert_eq!(replica.propose("x".into()).await, Err(Error::NotBootstrapped));
    assert_eq!(replica.propose_here("x".into()).await, Err(Error::NotBootstrapped));
    assert_eq!(replica.read_barrier().await, Err(Error::NotBootstrapped));
    assert_eq!(
        (replica.cluster(), replica.members(), replica.member_statuses().await),
        (None, vec![], vec![])
    );
}

#[tokio::test]
async fn simultaneous_and_repeated_bootstraps_make_one_cluster() {
    let servers = empty_servers(3, |_| {}).await;
    let bootstrap_all =
        || join_all(servers.iter().map(|server| server.replica().bootstrap(members(&servers))));
    let outcomes = [bootstrap_all().await, bootstrap_all().await].concat();
    let cluster = servers[0].replica().cluster().unwrap();
    assert_eq!(outcomes, vec![Ok(cluster); 6]);
    let applied = servers[1].write("x").await;
    assert!(servers[2].read().await.index >= applied.index);
}

#[tokio::test]
async fn nobody_is_bound_until_everybody_answers() {
    let mut servers = empty_servers(3, |_| {}).await;
    let members = members(&servers);
    servers[2].stop().await;
    let error = servers[0].replica().bootstrap(members.clone()).await.unwrap_err();
    assert!(matches!(&error, Error::Unreachable(why) if why.starts_with("cannot reach s2 at")), "{error}");
    assert!(servers[..2].iter().all(|server| server.replica().cluster().is_none()));

    servers[2].start().await.unwrap();
    let cluster = servers[1].replica().bootstrap(members).await.unwrap();
    assert!(servers.iter().all(|server| server.replica().cluster() == Some(cluster)));
}

#[tokio::test]
async fn an_interrupted_bootstrap_is_finished() {
    let mut servers = empty_servers(2, |_| {}).await;
    let mut members = members(&servers);
    members.sort_by_key(|member| member.id);
    servers[1].stop().await;
    let binding =
        format!("[cluster]\nid = '00000000000000c1'\nfounders = ['{}', '{}']", members[0].id, members[1].id);
    servers[1].edit_identity(|text| text + &binding);
    servers[1].start().await.unwrap();

    assert_eq!(servers[0].replica().bootstrap(members).await, Ok(ClusterId(0xc1)));
    eventually("a write", async || servers[1].replica().propose("x".into()).await.ok()).await;
}

#[tokio::test]
async fn a_member_of_another_cluster_is_refused_by_name() {
    let taken = cluster(1).await.remove(0);
    let free = Server::started("free").await;
    let refusal = format!("s0 belongs to another cluster, {}", taken.replica().cluster().unwrap());
    let outcome = free.replica().bootstrap(vec![free.replica().me(), taken.replica().me()]).await;
    assert_eq!((outcome, free.replica().cluster()), (Err(Error::Refused(refusal)), None));
}

#[tokio::test]
async fn a_configured_cluster_id_is_used_and_two_of_them_clash() {
    let servers = empty_servers(3, |config| {
        config.cluster = (config.name != "s0").then(|| ClusterId(config.name[1..].parse().unwrap()));
    })
    .await;
    assert!(matches!(servers[0].replica().bootstrap(members(&servers)).await, Err(Error::Refused(_))));
    assert_eq!(servers[0].replica().bootstrap(members(&servers[..2])).await, Ok(ClusterId(1)));
}

#[tokio::test]
async fn a_bad_list_of_members_is_refused() {
    let servers = empty_servers(2, |_| {}).await;
    let me = servers[0].replica().me();
    let other = servers[1].replica().me();
    let with = |member: Member| vec![me.clone(), member];
    for (members, problem) in [
        (vec![], "leaves it out"),
        (vec![other.clone()], "leaves it out"),
        (with(me.clone()), "s0 is listed twice"),
        (with(Member { peer_address: me.peer_address.clone(), ..other.clone() }), "two servers have"),
        (with(Member { peer_address: "no port".into(), ..other.clone() }), "is not host:port"),
        (with(Member { name: "s9".into(), ..other.clone() }), "is s1, not s9"),
        (with(Member { id: allot_raft::ServerId(7), ..other.clone() }), "cluster's key"),
    ] {
        let error = servers[0].replica().bootstrap(members).await.unwrap_err().to_string();
        assert!(error.contains(problem), "{error}");
    }
    assert!(servers.iter().all(|server| server.replica().cluster().is_none()));
}
