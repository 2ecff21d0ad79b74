//! Signing in at an OpenID provider, and through a login node.

mod links;
mod login_nodes;
mod provider;

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use allot_api::{Code, Error, new_token};
use allot_model::{LoginGrant, LoginProgress};
use provider::{Provider, SECRET, Signature, now};
use serde_json::{Value, json};

use crate::harness::{
    Client, Cluster, Port, Running, eventually, eventually_some, http_get, http_reply, http_send,
};

const REDIRECT: &str = "http://127.0.0.1:1/callback";
const QUEUES: &str = "[queue.'root.default']\n[queue.'root.ml']\nsubmit = ['@ml']";

fn start(servers: usize, issuer: &str, flags: &str) -> Cluster {
    let admin = Client::new();
    admin.home.write("secret", &format!("{SECRET}\n"));
    let settings = "--oidc-client-id allot --oidc-client-secret-file secret";
    let cluster = Cluster::start_with(admin, servers, &format!("--oidc-issuer {issuer} {settings} {flags}"));
    eventually("the cluster has users", || cluster.output("user ls").code == Some(0));
    cluster
}

fn without_token(client: &Client) -> Client {
    client.with_env("ALLOT_TOKEN", "")
}

fn anonymous(cluster: &Cluster, server: &str) -> allot_api::Client {
    allot_api::Client::new([cluster.url(server)]).unwrap()
}

/// Begins a sign-in on the first server, and finishes it on the last. `claims` go into the ID token.
fn sign_in(cluster: &Cluster, provider: &Provider, claims: Value) -> Result<Client, String> {
    provider.behaviour.lock().claims = claims;
    let token = new_token();
    let flow = async {
        let login = anonymous(cluster, "s1").begin_browser_login(REDIRECT).await?;
        let (code, _) = provider.authorize(&login.url);
        let grant = LoginGrant::Code { redirect_uri: REDIRECT.into(), code, verifier: login.verifier };
        let last = anonymous(cluster, cluster.servers().last().unwrap());
        last.finish_login(grant.clone(), &token).await?;
        // The provider takes a code only once, so this shows that a client can retry after a lost reply.
        last.finish_login(grant, &token).await
    };
    let progress = provider.runtime.block_on(flow).map_err(|error| error.to_string())?;
    assert!(matches!(progress, LoginProgress::Done(_)));
    Ok(cluster.with_env("ALLOT_TOKEN", &token))
}

#[track_caller]
fn assert_refused(outcome: Result<Client, String>, cause: &str) {
    let message = outcome.err().unwrap_or_else(|| panic!("a sign-in was not refused for {cause:?}"));
    assert!(message.contains(cause) && !message.contains("hush"), "expected {cause:?} in {message:?}");
}

fn groups(client: &Client) -> Vec<String> {
    let mut groups: Vec<String> = serde_json::from_value(client.json("whoami")["groups"].clone()).unwrap();
    groups.sort();
    groups
}

fn sign_ins(cluster: &Cluster) -> Vec<Value> {
    cluster.list("audit").into_iter().filter(|entry| entry["action"] == "user_signed_in").collect()
}

fn printed_url(login: &mut Running) -> String {
    eventually_some("the URL is printed", || {
        login.assert_running();
        let printed = login.stderr();
        let line = printed.split_inclusive('\n').find(|line| line.starts_with("http"))?;
        line.strip_suffix('\n').map(str::to_owned)
    })
}

#[test]
fn a_task_has_the_groups_of_a_user_who_signed_in() {
    let provider = Provider::start();
    let cluster = start(1, &provider.issuer(), "").with_agents(1, 2);
    cluster.apply_queues(QUEUES);
    let user = sign_in(&cluster, &provider, json!({ "groups": ["ml"] })).unwrap();
    assert_eq!(user.run("", "allot run --queue ml -- allot whoami --json").json(), user.json("whoami"));
}

#[test]
fn a_wrong_id_token_is_refused_and_new_keys_are_fetched() {
    let provider = Provider::start();
    let cluster = start(1, &provider.issuer(), "");
    for (claims, cause) in [
        (json!({ "iss": "http://127.0.0.1:1" }), "Invalid issuer"),
        (json!({ "aud": "other" }), "Invalid audiences"),
        (json!({ "aud": ["allot", "other"] }), "another client"),
        (json!({ "azp": "other" }), "another client"),
        (json!({ "exp": now() - 10 }), "expired"),
        (json!({ "nbf": now() + 3600 }), "not valid yet"),
        (json!({ "iat": now() + 3600 }), "not valid yet"),
        (json!({ "nonce": "another sign-in's" }), "nonce"),
        (json!({ "preferred_username": "" }), "no claim `preferred_username`"),
        (json!({ "preferred_username": "../a b" }), "must start with a letter"),
        (json!({ "preferred_username": "a@b.c", "email": "a@b.c", "email_verified": false }), "not verified"),
    ] {
        assert_refused(sign_in(&cluster, &provider, claims), cause);
    }
    for signature in [Signature::OtherKey, Signature::Unsigned, Signature::Hmac] {
        provider.behaviour.lock().signature = signature;
        assert_refused(sign_in(&cluster, &provider, json!({})), "Signature verification failed");
    }
    assert_eq!(cluster.list("token ls").len(), 1);
    assert!(sign_ins(&cluster).is_empty());

    provider.behaviour.lock().signature = Signature::Right;
    provider.behaviour.lock().key = 1;
    let ana = sign_in(&cluster, &provider, json!({})).unwrap();
    assert_eq!(ana.json("whoami"), json!({ "user": "ana", "groups": [], "role": "user" }));
}

#[test]
fn a_subject_gets_its_own_name_its_groups_and_no_lasting_token() {
    let provider = Provider::start();
    let cluster = start(1, &provider.issuer(), "");
    cluster.apply_queues(QUEUES);
    cluster.ok("user add ana --group staff");
    cluster.ok("token create n1 --node");
    cluster.ok("token create kube --adapter");
    for name in ["admin", "n1", "kube"] {
        assert_refused(
            sign_in(&cluster, &provider, json!({ "preferred_username": name })),
            "belongs to an admin",
        );
    }

    let ana = sign_in(&cluster, &provider, json!({ "groups": ["ml", "staff", "no good"] })).unwrap();
    assert_eq!(groups(&ana), ["ml", "staff"]);
    ana.ok("submit -q ml -- true");
    assert_refused(sign_in(&cluster, &provider, json!({ "sub": "2" })), "another account");
    ana.output("token create").refused(&["only an admin can create one"]);
    assert!(ana.list("token ls")[0]["expires_at"].is_string());

    let renamed =
        sign_in(&cluster, &provider, json!({ "preferred_username": "bo", "groups": "db" })).unwrap();
    assert_eq!(renamed.json("whoami")["user"], "ana");
    assert_eq!(groups(&ana), ["db", "staff"]);
    ana.output("submit -q ml -- true").refused(&["ml"]);
    cluster.ok("user update ana --group ops");
    assert_eq!(groups(&ana), ["db", "ops"]);
    let audited = sign_ins(&cluster);
    assert_eq!((audited.len(), &audited[0]["user"]), (2, &json!("ana")));

    cluster.ok("token create ana --admin");
    ana.output("whoami").refused(&["revoked"]);
    cluster.ok("user rm ana");
    assert!(groups(&sign_in(&cluster, &provider, json!({ "sub": "2" })).unwrap()).is_empty());
}

#[test]
fn login_saves_a_private_token_for_one_cluster_and_logout_revokes_it() {
    let provider = Provider::start();
    let cluster = start(1, &provider.issuer(), "");
    let user = without_token(&cluster).with_env("ALLOT_SERVERS", "");
    user.output("login").refused(&["--servers"]);

    let mut login = user.call(&format!("login --servers {}", cluster.url("s1"))).spawn();
    assert!(printed_url(&mut login).ends_with("/activate"));
    provider.behaviour.lock().is_device_approved = true;
    let printed = login.finish().exits(0).says(&["WDJB-MJHT", "signed in as ana"]);
    assert!(!printed.stderr.contains("hush") && !printed.stderr.contains("allot_"));
    let file = cluster.home.path(".config/allot/logins.json").metadata().unwrap();
    assert_eq!(file.permissions().mode() & 0o777, 0o600);
    assert_eq!(user.json("whoami")["user"], "ana");
    assert_eq!(cluster.json("whoami")["user"], "admin");
    let other = Port::reserve();
    user.with_env("ALLOT_SERVERS", &other.to_string()).output("whoami").refused(&["no token is configured"]);

    assert_eq!(user.json("logout")["signed_out"], true);
    assert_eq!(cluster.list("token ls").len(), 1);
    assert_eq!(user.json("logout")["signed_out"], false);

    cluster.home.write("browser", "echo \"$1\" > opened");
    let mut login = without_token(&cluster).with_env("BROWSER", "sh browser").call("login --browser").spawn();
    let page = printed_url(&mut login);
    eventually("the browser opens the page", || cluster.home.read("opened").trim_end() == page);
    let (code, back) = provider.authorize(&page);
    let forged = http_get(back.authority(), &format!("/callback?code={code}&state=guess"));
    assert_eq!(forged.unwrap().0, 400);
    assert_eq!(http_get(back.authority(), &format!("/callback?{}", back.query().unwrap())).unwrap().0, 200);
    login.finish().exits(0);
    assert_eq!(user.json("whoami")["user"], "ana");
}

#[test]
fn a_provider_that_is_down_stops_nothing_else_and_is_not_flooded() {
    let provider = Provider::start();
    provider.behaviour.lock().is_down = true;
    let cluster = start(1, &provider.issuer(), "");
    without_token(&cluster).output("login").refused(&["cannot use the OpenID provider", "502"]);
    cluster.ok("submit -- true");
    let client = anonymous(&cluster, "s1");
    for _ in 0..100 {
        assert!(provider.runtime.block_on(client.begin_browser_login(REDIRECT)).is_err());
    }
    assert!(provider.behaviour.lock().requests < 50);
    assert_eq!(cluster.home.read("s1/log").matches("OpenID provider").count(), 1);

    provider.behaviour.lock().is_down = false;
    eventually_some("the provider is used again", || sign_in(&cluster, &provider, json!({})).ok());
    let token = new_token();
    let grant = LoginGrant::Code { redirect_uri: REDIRECT.into(), code: "x".into(), verifier: "x".into() };
    let guesses =
        futures_util::future::join_all((0..300).map(|_| client.finish_login(grant.clone(), &token)));
    let outcomes = provider.runtime.block_on(guesses);
    assert!(outcomes.iter().all(Result::is_err));
    assert!(
        outcomes.iter().any(|it| matches!(it, Err(Error::Refused { code: Code::ResourceExhausted, .. })))
    );
    assert!(!cluster.home.read("s1/log").contains("invalid_grant"));
}

#[test]
#[ignore = "needs three servers and several seconds"]
fn a_sign_in_finishes_on_another_server_and_expires() {
    let provider = Provider::start();
    let cluster = start(3, &provider.issuer(), "--oidc-token-lifetime 5s");
    let ana = sign_in(&cluster, &provider, json!({})).unwrap();
    eventually("the sign-in expires", || ana.output("whoami").stderr.contains("`allot login`"));
}

#[test]
#[ignore = "needs oidc-provider-mock from PyPI on the PATH"]
fn a_group_from_a_real_provider_opens_a_queue() {
    let port = Port::reserve();
    let address = port.to_string();
    let ana = json!({ "sub": "1", "preferred_username": "ana", "groups": ["ml"] }).to_string();
    let bo = json!({ "sub": "2", "preferred_username": "bo" }).to_string();
    let line =
        format!("--host 127.0.0.1 --port {} --require-nonce true", address.rsplit(':').next().unwrap());
    let owner = Client::new();
    let call = owner.call_through(Command::new("oidc-provider-mock"), &line);
    let mut provider = call.args(["--user-claims", &ana, "--user-claims", &bo]).spawn();
    eventually("the provider listens", || {
        provider.assert_running();
        http_get(&address, "/jwks").is_some()
    });
    let cluster = start(1, &format!("http://{address}"), "");
    cluster.apply_queues(QUEUES);
    let user = without_token(&cluster);
    let choose = |form: &str| {
        let mut login = user.call("login").spawn();
        let request = format!("POST {}", printed_url(&mut login).split_once(&address).unwrap().1);
        let host = format!("Host: {address}");
        let headers = [host.as_str(), "Content-Type: application/x-www-form-urlencoded"];
        let (_, head, _) = http_reply(http_send(&address, &request, &headers, form).unwrap()).unwrap();
        let location = head.lines().find(|line| line.to_lowercase().starts_with("location:")).unwrap();
        let back = url::Url::parse(location.split_once(' ').unwrap().1).unwrap();
        http_get(back.authority(), &format!("/callback?{}", back.query().unwrap())).unwrap();
        login.finish()
    };
    choose("sub=2").exits(0);
    user.output("submit -q ml -- true").refused(&["bo"]);
    choose("sub=1").exits(0);
    assert_eq!(user.json("whoami"), json!({ "user": "ana", "groups": ["ml"], "role": "user" }));
    user.ok("submit -q ml -- true");
}
