//! Login nodes: what the servers let them vouch for, and the agent's socket.

use std::fs;
use std::process::Command;

use allot_model::Name;
use serde_json::json;
use tokio::runtime::Runtime;

use super::{QUEUES, groups, sign_ins, without_token};
use crate::harness::{BINARY, Client, Cluster, Output, Running, eventually, is_root};

const PASSWD: &str = "root:x:0:0::/:/bin/sh\ndaemon:x:1:1::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n\
    ana:x:4242:4242::/:/bin/sh\nadmin:x:4243:4243::/:/bin/sh\nbatch:x:4244:4244::/:/bin/sh\n\
    task:x:2100000001:2100000001::/:/bin/sh\n";
const GROUP: &str = "staff:x:4242:\nml:x:5000:\n";

fn await_users(cluster: &Cluster) {
    eventually("the cluster has users", || cluster.output("user ls").code == Some(0));
}

#[test]
fn only_a_marked_node_vouches_and_only_until_its_token_is_revoked() {
    let cluster = Cluster::start(1, "");
    await_users(&cluster);
    let runtime = Runtime::new().unwrap();
    let vouch = |node: &Client, user: &str| {
        let vouched = runtime.block_on(node.api().vouch(user, &[Name::from("ml")]));
        vouched.map(|token| cluster.with_env("ALLOT_TOKEN", &token)).map_err(|error| error.to_string())
    };
    let refusal = |node: &Client, user: &str| vouch(node, user).err().unwrap();
    assert!(refusal(&cluster.user("n1 --node"), "ana").contains("may not vouch"));
    assert!(refusal(&cluster, "ana").contains("may not vouch"));
    assert!(refusal(&cluster.user("bo"), "ana").contains("a node's token"));
    cluster.output("token create ana --login-node").refused(&["node"]);

    let own = cluster.user("ana --group staff");
    let node = cluster.user("login1 --node --login-node");
    assert!(refusal(&node, "admin").contains("belongs to an admin"));
    assert!(refusal(&node, "a b").contains("must start with a letter"));
    let ana = vouch(&node, "ana").unwrap();
    assert_eq!(ana.json("whoami"), json!({ "user": "ana", "groups": ["staff", "ml"], "role": "user" }));
    assert_eq!(sign_ins(&cluster)[0]["details"]["node"], "login1");
    ana.output("token create").refused(&["only an admin can create one"]);
    let link = ana.ok("ui");
    let link = cluster.with_env("ALLOT_TOKEN", link.trim_end().rsplit('=').next().unwrap());
    for _ in 0..33 {
        vouch(&node, "cy").unwrap();
    }
    assert_eq!(cluster.list("token ls").iter().filter(|token| token["user"] == "cy").count(), 32);

    cluster.ok("token revoke --user login1");
    ana.output("whoami").refused(&["revoked"]);
    link.output("whoami").refused(&["revoked"]);
    assert_eq!(groups(&own), ["staff"]);
}

/// Prepares the copy of the binary that every account can run, as `uid` with the further groups `gids`.
fn setpriv(client: &Client, uid: u32, gids: &str) -> Command {
    let mut command = Command::new("setpriv");
    command.args([format!("--reuid={uid}"), format!("--regid={uid}"), format!("--groups={gids}")]);
    command.arg(client.home.path("allot"));
    command
}

/// Starts an agent in a mount namespace that has the test's own accounts.
fn start_agent(node: &Client, flags: &str) -> Running {
    let script = r#"mount --bind passwd /etc/passwd && mount --bind group /etc/group && exec ./allot "$@""#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script, "sh"]);
    await_socket(node.call_through(command, &format!("agent --login-node {flags}")).spawn())
}

fn await_socket(mut agent: Running) -> Running {
    eventually("the socket is served", || {
        agent.assert_running();
        agent.stderr().contains("vouching for")
    });
    agent
}

#[test]
#[ignore = "needs root, to act as other uids and to make a mount namespace"]
fn allot_needs_no_configuration_on_a_login_node() {
    assert!(is_root());
    let cluster = Cluster::secure(1);
    await_users(&cluster);
    cluster.apply_queues(QUEUES);
    cluster.home.write("passwd", PASSWD);
    cluster.home.write("group", GROUP);
    fs::copy(BINARY, cluster.home.path("allot")).unwrap();
    cluster.home.sh("chmod 755 . allot; chmod 700 certs; mkdir -m 777 open");
    let node = cluster.user("login1 --node --login-node");
    let agent = start_agent(&node, "--task-user batch");
    let bare = without_token(&cluster).with_env("ALLOT_SERVERS", "").with_env("ALLOT_CA", "");
    let run = |uid: u32, gids: &str, line: &str| -> Output {
        bare.call_through(setpriv(&bare, uid, gids), line).output()
    };

    let whoami = run(4242, "5000", "whoami --json").json();
    assert_eq!(whoami, json!({ "user": "ana", "groups": ["staff", "ml"], "role": "user" }));
    let at_once =
        Vec::from_iter((0..24).map(|_| bare.call_through(setpriv(&bare, 4242, "5000"), "jobs").spawn()));
    at_once.into_iter().for_each(|command| drop(command.finish().exits(0)));
    run(4242, "5000", "submit -q ml -- true").exits(0);
    assert_eq!(sign_ins(&cluster).len(), 1);
    assert!(cluster.list("nodes").is_empty());
    run(4242, "4242", "submit -q ml -- true").refused(&["ml"]);

    for uid in [0, 1, 65534] {
        run(uid, "5000", "whoami").refused(&["system account"]);
    }
    for uid in [4244, 2_100_000_001] {
        run(uid, "5000", "whoami").refused(&["tasks run under it"]);
    }
    run(4243, "5000", "whoami").refused(&["belongs to an admin"]);
    run(4245, "5000", "whoami").refused(&["has no account"]);
    let elsewhere = bare.with_env("ALLOT_SERVERS", "127.0.0.1:1");
    elsewhere
        .call_through(setpriv(&bare, 4242, "5000"), "whoami")
        .output()
        .refused(&["no token is configured"]);

    cluster.ok("token revoke --user ana");
    run(4242, "5000", "whoami").exits(0);
    drop(agent);
    run(4242, "5000", "whoami").refused(&["its agent is not running"]);
    let _agent = start_agent(&node, "");
    run(4242, "5000", "whoami").exits(0);

    let other = bare.with_env("ALLOT_LOGIN_SOCKET", "open/login.sock");
    let of_a_user = other.with_env("ALLOT_SERVERS", "127.0.0.1:1").with_env("ALLOT_TOKEN", "unused");
    let _other =
        await_socket(of_a_user.call_through(setpriv(&bare, 4244, "5000"), "agent --login-node").spawn());
    other.call_through(setpriv(&bare, 4242, "5000"), "whoami").output().refused(&["uid 4244 serves it"]);

    cluster.ok("token revoke --user login1");
    run(4242, "5000", "whoami").refused(&["the node's own token"]);
}
