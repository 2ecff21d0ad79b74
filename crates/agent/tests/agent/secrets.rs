//! A task starts with all of its secrets, or not at all.

use allot_api::proto;
use allot_model::{End, StartFailure};

use crate::node::Node;
use crate::server::{full, task};

#[tokio::test]
async fn a_task_gets_only_its_owners_secrets_that_it_names_and_never_starts_without_one() {
    let (_node, mut peer) = Node::connected().await;
    let [mut given, mut lacking] = [1, 2].map(|job| task(job, &["sh", "-c", "echo $A-$B-$C"]));
    given.launch.secrets = vec!["A".into()];
    lacking.launch.secrets = vec!["A".into(), "C".into()];
    let secrets = [("ana", "A"), ("ana", "B"), ("bo", "C")].map(|(user, name)| proto::TaskSecret {
        user: user.into(),
        name: name.into(),
        value: Some(user.as_bytes().into()),
    });
    peer.send_state(proto::View { secrets: secrets.into(), ..full(9, &[&given, &lacking]) }).await;

    assert_eq!(peer.end_of(&given).await, End::Exited(0));
    assert_eq!(peer.text(&given).await[0], "ana--\n");
    assert_eq!(peer.end_of(&lacking).await, End::CouldNotStart(StartFailure::NoSecret(())));
    assert_eq!(peer.text(&lacking).await, ["", "allot: the servers sent no value for secret C\n"]);
}

#[tokio::test]
async fn a_task_gets_its_credential_and_the_way_to_its_cluster_unless_the_job_has_its_own() {
    let mut node = Node::new().await;
    let certificate = "-----BEGIN CERTIFICATE-----\nabc\n-----END CERTIFICATE-----\n";
    std::fs::write(node.path("ca"), format!("a private key\n{certificate}")).unwrap();
    node.config.ca_file = Some(node.path("ca"));
    let mut peer = node.connect(1, &[]).await;
    let url = &node.server.url;
    let cases = [
        (&[][..], format!("signed {url}\n{certificate}")),
        (&["ALLOT_TOKEN"], format!("own {url}\n{certificate}")),
        (&["ALLOT_SERVERS"], format!("signed own\n{certificate}")),
        (&["ALLOT_SERVERS", "ALLOT_TOKEN"], "own own\n".into()),
        (&["ALLOT_CONFIG"], "\n".into()),
    ];
    for (job, (own, expected)) in (2..).zip(cases) {
        let mut task = task(job, &["sh", "-c", "echo $ALLOT_TOKEN $ALLOT_SERVERS; cat $ALLOT_CA"]);
        task.launch.env = own.iter().map(|name| (name.to_string(), "own".into())).collect();
        let mut view = full(job, &[&task]);
        view.assigned[0].credential = Some("signed".as_bytes().into());
        peer.send_state(view).await;
        assert_eq!(peer.end_of(&task).await, End::Exited(0));
        assert_eq!(peer.text(&task).await[0], expected, "{own:?}");
    }
}
