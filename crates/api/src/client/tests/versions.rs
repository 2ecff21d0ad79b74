use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use allot_model::file::JobDraft;
use allot_model::format::Since;
use serde::Serialize;
use tonic::{Code, Status};

use super::mock::Mock;
use crate::{Client, Error, proto};

#[derive(Serialize)]
struct Spec {
    #[serde(with = "Since::<2>")]
    new_field: bool,
}

#[tokio::test]
async fn the_cluster_version_is_fetched_only_for_a_new_field_and_only_until_it_suffices() {
    let calls = Arc::new(AtomicU32::new(0));
    let counted = calls.clone();
    // The first call finds version 1, and the second finds version 2.
    let get_cluster = move |_: proto::GetClusterRequest| {
        Ok(proto::Cluster { version: counted.fetch_add(1, SeqCst) + 1, ..Default::default() })
    };
    let client = Client::new([Mock::default().on("GetCluster", get_cluster).serve().await]).unwrap();
    client.check_version(&Spec { new_field: false }).await.unwrap();
    assert_eq!(calls.load(SeqCst), 0);

    let error = client.check_version(&Spec { new_field: true }).await.unwrap_err();
    assert!(matches!(error, Error::Refused { code: Code::FailedPrecondition, .. }));
    assert!(error.to_string().starts_with("`new_field` needs cluster version 2"), "{error}");

    client.check_version(&Spec { new_field: true }).await.unwrap();
    client.clone().check_version(&Spec { new_field: true }).await.unwrap();
    assert_eq!(calls.load(SeqCst), 2);
}

#[tokio::test]
async fn a_server_that_does_not_know_a_call_is_reported_as_too_old() {
    let unknown = |_: proto::ListPoolsRequest| Err::<(), _>(Status::unimplemented("there is no such call"));
    let client = Client::new([Mock::default().on("ListPools", unknown).serve().await]).unwrap();
    let error = client.pools().await.unwrap_err();
    assert!(error.to_string().contains("is too old for this command"), "{error}");
}

#[tokio::test]
async fn an_old_cluster_takes_a_workdir_with_its_own_meaning_and_no_field_that_it_would_ignore() {
    let get_cluster = |_: proto::GetClusterRequest| Ok(proto::Cluster { version: 1, ..Default::default() });
    let submit = |request: proto::SubmitRequest| {
        assert!(!request.spec.unwrap().groups[0].stop_on_disconnect);
        Ok(proto::SubmitResponse::default())
    };
    let server = Mock::default().on("GetCluster", get_cluster).on("Submit", submit).serve().await;
    let client = Client::new([server]).unwrap();
    let job = |keys: &str| {
        JobDraft::parse(&format!("command = ['echo', '{{index}}']\n{keys}"), "/".as_ref())
            .unwrap()
            .resolve()
            .unwrap()
    };
    client.submit(&job("workdir = '.'\ncount = 2\noptional_outputs = '{index}'")).await.unwrap();
    for (keys, field) in [
        ("labels.a = 'b'", "labels"),
        ("keep = '1d'", "keep"),
        ("checkpoints = 'a'", "checkpoints"),
        ("on_disconnect = 'pause'", "pauses"),
        ("count = 2\nenv.I = '{index}'", "placeholders"),
    ] {
        let error = client.submit(&job(keys)).await.unwrap_err().to_string();
        assert!(error.starts_with(&format!("`{field}` needs cluster version 2")), "{error}");
    }
}
