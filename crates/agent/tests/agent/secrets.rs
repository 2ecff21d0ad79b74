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
