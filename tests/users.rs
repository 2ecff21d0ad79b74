//! Users, their groups and their own tokens, and the nodes and pools that are closed to some of them.

use allot_api::proto::agents_client::AgentsClient;
use allot_api::proto::{AgentMessage, Hello, agent_message, server_message};
use allot_model::Resources;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::harness::{Cluster, http_reply, http_send};

#[test]
fn groups_belong_to_the_user_and_removing_the_user_says_what_still_runs() {
    let cluster = Cluster::with_cpus(1);
    cluster.apply_queues("[queue.default]\n[queue.ml]\nsubmit = ['@ml']");
    cluster.ok("user add ana --group eng");
    let ana = cluster.user("ana");
    assert_eq!(ana.json("whoami"), json!({ "user": "ana", "groups": ["eng"], "role": "user" }));
    ana.output("submit --queue ml -- true").refused(&["may not submit"]);
    ana.ok("schedule add yearly --cron @yearly -- true");

    cluster.ok("user update ana --group ml");
    let job = ana.submit("--queue ml", "exec sleep 3600");
    cluster.await_tasks(job, 1, "running");
    cluster.ok("user update ana --no-groups");
    ana.output("submit --queue ml -- true").refused(&["may not submit"]);
    assert_eq!([cluster.list("user ls").len(), ana.list("user ls").len()], [2, 1]);

    for line in ["user add eve", "user update ana --group ml", "user rm admin"] {
        ana.output(line).refused(&["admin"]);
    }
    cluster.output("user add ana").refused(&["exists already"]);
    cluster.output("user add a*b").refused(&["must start with a letter"]);
    cluster.output("user update eve --group ml").refused(&["no user eve"]);
    cluster.output("user rm admin").refused(&["last admin"]);

    let removed = json!({ "tokens": 1, "schedules": ["yearly"], "jobs": [job], "live_jobs": 1 });
    assert_eq!(cluster.json("user rm ana"), removed);
    ana.output("whoami").refused(&["revoked"]);
    assert!(cluster.list("schedule ls").is_empty());
    assert_eq!(cluster.status(job)["state"], "running");
    let audit = cluster.ok("audit --json");
    assert!(["user_added", "user_updated", "user_removed"].iter().all(|action| audit.contains(action)));
}

#[test]
fn a_later_user_with_the_same_name_inherits_nothing() {
    let cluster = Cluster::with_cpus(1);
    let ana = cluster.user("ana");
    cluster.home.write("data", "private");
    ana.ok("cache put data");
    let job = ana.submit("--output out", "echo private | tee out");
    ana.wait(job);
    cluster.ok("user rm ana");

    let later = cluster.user("ana");
    for command in ["logs", "fetch", "retry", "cancel"] {
        let output = later.output(&format!("{command} {job}")).says(&["belongs to ana (removed)"]);
        assert!(output.code != Some(0) && output.stdout.is_empty(), "{output:?}");
    }
    assert!(later.list("cache ls").is_empty());
    assert!(!later.ok("audit --json").contains("job_submitted"));
    assert_eq!(cluster.ok(&format!("logs {job}")), "private\n");
    assert_eq!(later.run("", "echo own").ok(), "own\n");
}

#[test]
fn users_rotate_their_own_tokens() {
    let cluster = Cluster::start(1, "");
    let old = cluster.user("ana --group ml --expires 1h");
    let id = old.list("token ls")[0]["id"].clone();
    old.output("token create --expires 2h").refused(&["lasts longer"]);
    for flags in ["bo", "ana --group eng", "--admin", "ana --node"] {
        old.output(&format!("token create {flags}")).refused(&["admin"]);
    }
    let new = old.user("");
    new.ok(&format!("token revoke {id}"));
    old.output("whoami").refused(&["revoked"]);
    assert_eq!(new.json("whoami")["groups"], json!(["ml"]));
    assert!(new.list("token ls")[0]["expires_at"].is_string());

    cluster.output("token create ana --group eng").exits(0).says(&["ana is in groups ml, eng"]);
    assert_eq!(new.json("whoami")["groups"], json!(["ml", "eng"]));
}

#[test]
fn users_are_managed_over_http() {
    let cluster = Cluster::start(1, "");
    let call = |token: &str, request: &str, body: &str| {
        let (request, header) =
            (request.replacen(' ', " /api/v1", 1), format!("Authorization: Bearer {token}"));
        let (status, _, body) =
            http_reply(http_send(&cluster.address("s1"), &request, &[&header], body).unwrap()).unwrap();
        (status, serde_json::from_str::<Value>(&body).unwrap())
    };
    let admin = cluster.token();
    assert_eq!(call(admin, "POST /users", r#"{"user": "ana"}"#).0, 200);
    assert_eq!(call(admin, "POST /users", r#"{"user": "ana"}"#).0, 409);
    assert_eq!(call(admin, "POST /users", r#"{"user": "bo", "group": []}"#).0, 400);
    let (_, session) = call(cluster.user("ana").token(), "POST /session", "");
    let session = session["token"].as_str().unwrap();

    assert_eq!(call(session, "POST /users/ana/update", r#"{"groups": ["ml"]}"#).0, 403);
    assert_eq!(call(admin, "POST /users/ana/update", r#"{"groups": ["ml"]}"#).0, 200);
    assert_eq!(call(session, "GET /whoami", "").1["groups"], json!(["ml"]));
    assert_eq!(call(admin, "GET /users", "").1["items"], cluster.json("user ls"));
    cluster.with_env("ALLOT_TOKEN", session).output("token create").refused(&["may not"]);

    assert_eq!(call(admin, "DELETE /users/ana", "").1["tokens"], 2);
    assert_eq!([call(session, "GET /whoami", "").0, call(admin, "DELETE /users/ana", "").0], [401, 404]);
}

#[test]
fn a_misspelt_pool_is_closed_and_named() {
    let mut cluster = Cluster::start(1, "");
    cluster.add_agent("n1", "--pool gpu");
    let ana = cluster.user("ana");
    cluster.home.write("queues.toml", "[pool.gpus]\nallow = ['@ml']");
    cluster.output("queues apply queues.toml").exits(0).says(&["pool gpu has nodes", "closed", "pool gpus"]);
    ana.output("submit --pool gpu -- true").refused(&["not open"]);
    let job = ana.submit("", "true");
    assert!(ana.ok(&format!("why {job}")).contains("not open to its owner"));
}

/// The test plays the agent, so that it does not depend on who runs it.
#[test]
fn a_node_that_is_not_shared_gets_only_the_tasks_of_admins_and_of_its_user() {
    let cluster = Cluster::start(1, "");
    let [ana, bo] = ["ana", "bo"].map(|name| cluster.user(name));
    let bos = bo.submit("", "true");
    ana.submit("", "true");
    cluster.submit("", "true");

    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (_stream, mut owners) = runtime.block_on(async {
        let hello = Hello {
            name: "n1".into(),
            pool: "default".into(),
            capacity: Some((&"cpu=8,memory=64Gi".parse::<Resources>().unwrap()).into()),
            boot_id: "first".into(),
            version: 2,
            only_user: Some("ana".into()),
            ..Default::default()
        };
        let heartbeats = stream::repeat(()).then(|()| async {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            agent_message::Message::Heartbeat(Default::default())
        });
        let messages = stream::iter([agent_message::Message::Hello(hello)]).chain(heartbeats);
        let mut request =
            tonic::Request::new(messages.map(|message| AgentMessage { message: Some(message) }));
        request
            .metadata_mut()
            .insert("authorization", format!("Bearer {}", cluster.token()).parse().unwrap());
        let endpoint =
            tonic::transport::Endpoint::try_from(format!("http://{}", cluster.address("s1"))).unwrap();
        let mut agents = AgentsClient::new(endpoint.connect().await.unwrap());
        let mut inbound = agents.attend(request).await.unwrap().into_inner();
        let mut owners = Vec::new();
        while owners.len() < 2 {
            let next = tokio::time::timeout(std::time::Duration::from_secs(30), inbound.message());
            if let Some(server_message::Message::View(view)) = next.await.unwrap().unwrap().unwrap().message {
                owners.extend(view.groups.into_iter().map(|it| (it.user, it.user_number, it.by_admin)));
            }
        }
        (inbound, owners)
    });
    owners.sort();
    assert_eq!(owners, [("admin".to_owned(), 1, true), ("ana".to_owned(), 2, false)]);

    let why = bo.json(&format!("why {bos}"));
    assert_eq!(why["reasons"][0]["kind"], "not_shared");
    assert!(why["reasons"][0]["remedy"].as_str().unwrap().contains("shared = true"));
    let dry_run = bo.output("submit --dry-run -- true");
    assert!((dry_run.stdout + &dry_run.stderr).contains("not `shared`"));
    assert_eq!(cluster.list("nodes")[0]["only_user"], "ana");
    assert!(cluster.ok("nodes").contains("only admins and ana"));
}
