use std::sync::{Arc, Mutex};
use std::time::Duration;

use allot_model::file::JobDraft;
use allot_model::{Identity, JobId, JobSpec, Role, TokenHash};
use tonic::{Code, Status};

use super::mock::{Mock, dying_at, listen, refusing};
use crate::{Client, Error, proto};

type RequestIds = Arc<Mutex<Vec<Vec<u8>>>>;

fn spec() -> JobSpec {
    JobDraft::parse("command = ['the-program']", "/".as_ref()).unwrap().resolve().unwrap()
}

async fn answering(answer: Result<u64, Status>, seen: &RequestIds) -> String {
    let seen = seen.clone();
    let submit = move |request: proto::SubmitRequest| {
        seen.lock().unwrap().push(request.request_id);
        answer.clone().map(|id| proto::SubmitResponse { id, ..Default::default() })
    };
    Mock::default().on("Submit", submit).serve().await
}

#[tokio::test]
async fn a_change_passes_every_kind_of_bad_server_under_one_id_and_the_good_one_is_kept() {
    let seen = RequestIds::default();
    let (_socket, refusing) = refusing();
    let (_listener, frozen) = listen().await;
    let leaderless = answering(Err(Status::unavailable("no leader")), &seen).await;
    let servers =
        [refusing, frozen, dying_at("the-program").await, leaderless, answering(Ok(7), &seen).await];
    let client = Client { try_timeout: Duration::from_secs(1), ..Client::new(servers).unwrap() };

    assert_eq!(client.submit(&spec()).await.unwrap().id, JobId(7));
    assert_eq!(client.clone().submit(&spec()).await.unwrap().id, JobId(7));
    let [first, again, second] = seen.lock().unwrap().clone().try_into().unwrap();
    assert!(first == again && first != second && first.len() == 16);
}

#[tokio::test]
async fn a_balancers_error_page_is_no_refusal() {
    for status in [502, 503, 504] {
        let balancer = Mock::default().gateway_error("Submit", status).serve().await;
        let client = Client::new([balancer, answering(Ok(7), &RequestIds::default()).await]).unwrap();
        assert_eq!(client.submit(&spec()).await.unwrap().id, JobId(7));
    }
}

#[tokio::test]
async fn no_quorum_is_not_hidden_by_a_later_answer_from_the_same_address() {
    let mut alone = Status::unavailable("alone");
    alone.metadata_mut().insert(proto::REASON_KEY, proto::NO_QUORUM_REASON.parse().unwrap());
    let answers = Mutex::new(vec![alone]);
    let submit = move |_: proto::SubmitRequest| -> Result<proto::SubmitResponse, _> {
        Err(answers.lock().unwrap().pop().unwrap_or_else(|| Status::unavailable("the server is stopping")))
    };
    let client = Client::new([Mock::default().on("Submit", submit).serve().await]).unwrap();
    let error = client.retrying_for(Duration::from_millis(200)).submit(&spec()).await.unwrap_err();
    assert!(error.to_string().ends_with(": alone; the change may or may not have been made"), "{error}");
}

#[tokio::test]
async fn a_refusal_is_final_and_keeps_its_message() {
    let seen = RequestIds::default();
    let servers =
        [answering(Err(Status::not_found("no such queue")), &seen).await, answering(Ok(1), &seen).await];
    let error = Client::new(servers).unwrap().submit(&spec()).await.unwrap_err();
    assert!(matches!(error, Error::Refused { code: Code::NotFound, .. }));
    assert_eq!((error.to_string().as_str(), seen.lock().unwrap().len()), ("no such queue", 1));
}

#[tokio::test]
async fn the_outcome_is_unknown_only_for_a_change_that_may_have_arrived() {
    let impatient = |address: &str| Client::new([address]).unwrap().retrying_for(Duration::from_millis(50));
    let (_socket, refusing) = refusing();
    let error = impatient(&refusing).submit(&spec()).await.unwrap_err();
    assert_eq!(
        error.to_string(),
        format!("gave up on the cluster after 50ms: {refusing}: connection refused")
    );

    let dying = impatient(&dying_at("the-program").await);
    assert!(dying.submit(&spec()).await.unwrap_err().outcome_unknown());
    let error = dying.job(&"the-program".parse().unwrap()).await.unwrap_err();
    assert!(matches!(error, Error::Unavailable { outcome_unknown: false, .. }));
}

#[tokio::test]
async fn pages_are_joined() {
    let list = |request: proto::ListTasksRequest| {
        let index = request.from.unwrap().index;
        let task = proto::Task { index, state: proto::Progress::Waiting.into(), ..Default::default() };
        let next = (index < 2).then_some(proto::TaskPosition { group: 0, index: index + 1 });
        Ok(proto::ListTasksResponse { tasks: vec![task], next })
    };
    let client = Client::new([Mock::default().on("ListTasks", list).serve().await]).unwrap();
    let tasks = client.tasks(JobId(1), None).all().await.unwrap();
    assert_eq!(tasks.iter().map(|task| task.index).collect::<Vec<_>>(), [0, 1, 2]);
}

#[tokio::test]
async fn only_the_hash_of_a_new_token_is_sent() {
    let (sender, received) = std::sync::mpsc::channel();
    let create = move |request: proto::CreateTokenRequest| {
        sender.send(request.token_sha256).unwrap();
        Ok(proto::CreateTokenResponse { id: 1 })
    };
    let client = Client::new([Mock::default().on("CreateToken", create).serve().await]).unwrap();
    let identity = Identity { user: "ana".into(), groups: Vec::new(), role: Role::User };
    let (_, token) = client.create_token(&identity, &Default::default()).await.unwrap();
    assert_eq!(token.strip_prefix("allot_").map(str::len), Some(64));
    assert_eq!(received.recv().unwrap(), TokenHash::of(&token).0);
}
