use std::time::Duration;

use allot_raft::{Error, MAX_CALL_BYTES, Role, ServerId};
use bytes::Bytes;

use crate::harness::{cluster, eventually, members};

const LONG: Duration = Duration::from_secs(60);

#[tokio::test]
async fn a_call_behaves_the_same_locally_and_remotely() {
    let servers = cluster(2).await;
    let caller = servers[0].replica();
    let too_large = Err(Error::TooLarge { bytes: MAX_CALL_BYTES + 1, limit: MAX_CALL_BYTES });
    for member in members(&servers) {
        let call = |request: Bytes| caller.call(member.id, request, LONG);
        assert_eq!(call(" hello".into()).await.unwrap(), format!("{} hello", member.name));
        assert_eq!(call("refuse".into()).await, Err(Error::Refused("told to".into())));
        assert_eq!(call(vec![0; MAX_CALL_BYTES - 2].into()).await.unwrap().len(), MAX_CALL_BYTES);
        assert_eq!(call(vec![0; MAX_CALL_BYTES - 1].into()).await, too_large, "the reply");
        assert_eq!(call(vec![0; MAX_CALL_BYTES + 1].into()).await, too_large, "the request");
        let hung = caller.call(member.id, "hang".into(), Duration::from_millis(10)).await;
        assert!(matches!(hung, Err(Error::Unreachable(_))));
    }
    assert!(matches!(caller.call(ServerId(7), Bytes::new(), LONG).await, Err(Error::Refused(_))));
}

#[tokio::test]
async fn a_call_from_another_cluster_is_refused() {
    let mut servers = cluster(2).await;
    let cluster = servers[1].replica().cluster().unwrap();
    servers[1].stop().await;
    servers[1].edit_identity(|text| text.replace(&cluster.to_string(), "00000000000000c1"));
    servers[1].start().await.unwrap();

    let error =
        servers[0].replica().call(servers[1].replica().me().id, Bytes::new(), LONG).await.unwrap_err();
    assert!(error.to_string().ends_with("it belongs to another cluster, 00000000000000c1"), "{error}");
}

#[tokio::test]
async fn member_statuses_show_roles_and_progress_and_do_not_wait_for_a_frozen_server() {
    let servers = cluster(3).await;
    let _frozen = servers[2].freeze().await;
    let index = servers[0].write("x").await.index;
    eventually("up-to-date statuses", async || {
        let statuses = servers[1].replica().member_statuses().await;
        assert!(statuses.iter().map(|status| &status.member).eq(&members(&servers)));
        assert_eq!(statuses[2].role, None);
        let has =
            |role| statuses.iter().any(|status| status.role == Some(role) && status.applied >= Some(index));
        (has(Role::Leader) && has(Role::Follower)).then_some(())
    })
    .await;
}
