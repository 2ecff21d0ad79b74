//! Who may do what.

use serde_json::json;

use crate::harness::{Cluster, eventually, http_get};

#[test]
fn every_command_needs_a_token_that_the_cluster_knows() {
    let cluster = Cluster::start(1, "");
    cluster.submit("--key kept", "true");
    cluster.home.write("queues.toml", "[queue.'root.other']");
    let foreign = Cluster::start(1, "").ok("token create admin --admin");
    let before = cluster.changes();

    for line in [
        "submit -- true",
        "run -- true",
        "wait kept",
        "cancel kept",
        "status kept",
        "tasks kept",
        "logs kept",
        "fetch kept",
        "cache ls",
        "cache put queues.toml",
        "jobs",
        "queues",
        "queues export",
        "queues apply queues.toml",
        "nodes",
        "events",
        "token ls",
        "token create eve",
        "token revoke --user admin",
        "cluster status",
        "agent --name n1 --dir n1",
    ] {
        cluster.with_env("ALLOT_TOKEN", "").output(line).refused(&["no token"]);
        cluster.with_env("ALLOT_TOKEN", foreign.trim_end()).output(line).refused(&["token is unknown"]);
    }
    assert_eq!(cluster.changes(), before);
}

#[test]
fn a_revoked_token_is_refused_by_every_server_at_once() {
    let cluster = Cluster::start(3, "");
    let made = cluster.json("token create ana");
    let laptop = cluster.with_env("ALLOT_TOKEN", made["token"].as_str().unwrap());
    let desktop = cluster.user("ana");
    laptop.ok("jobs");

    cluster.ok(&format!("token revoke {}", made["id"]));
    for server in cluster.servers() {
        let laptop = laptop.with_env("ALLOT_SERVERS", &cluster.address(&server));
        laptop.output("jobs").refused(&["revoked"]);
        laptop.output("submit -- true").refused(&["revoked"]);
    }
    desktop.ok("jobs");
    cluster.ok("token revoke --user ana");
    desktop.output("jobs").refused(&["revoked"]);
    cluster.output("token revoke --user admin").refused(&["last admin"]);
}

#[test]
fn only_an_admin_manages_the_cluster() {
    let cluster = Cluster::start(1, "");
    let ana = cluster.user("ana --group data --group ml");
    let ops = cluster.user("ops --admin");
    cluster.home.write("queues.toml", "[queue.'root.other']");
    for line in [
        "queues apply queues.toml",
        "token create ana --admin",
        "token revoke --user ops",
        "agent --name n1 --dir n1",
    ] {
        ana.output(line).refused(&["admin"]);
    }
    let [own] = ana.list("token ls").try_into().unwrap();
    assert_eq!(json!([own["user"], own["groups"]]), json!(["ana", ["data", "ml"]]));
    assert_eq!(ops.list("token ls").len(), 3);
    ops.ok("queues apply queues.toml");
}

#[test]
fn a_job_is_its_owners_and_the_admins() {
    let cluster = Cluster::with_cpus(2);
    let ana = cluster.user("ana");
    let bob = cluster.user("bob");
    let [anas, bobs] = [&ana, &bob].map(|user| user.submit("--key work", "exec sleep 3600"));
    assert_eq!(bob.json("status work")["id"], bobs);
    assert_eq!(bob.status(anas)["user"], "ana");
    cluster.await_tasks(anas, 1, "running");

    bob.output(&format!("cancel {anas}")).refused(&["belongs to ana"]);
    bob.output(&format!("logs {anas}")).refused(&["belongs to ana"]);
    assert!(!bob.ok(&format!("status {anas}")).contains("3600"));
    assert_eq!(ana.status(anas)["state"], "running");

    ana.ok("cancel work");
    cluster.ok(&format!("cancel {bobs}"));
    for job in [anas, bobs] {
        cluster.await_tasks(job, 1, "cancelled");
    }
}

#[test]
fn a_key_that_several_other_users_have_is_not_guessed_at() {
    let cluster = Cluster::start(1, "");
    let [ana, bo] = ["ana", "bo"].map(|name| cluster.user(name));
    let [anas, bos] = [&ana, &bo].map(|user| user.submit("--key nightly", "true"));
    for line in ["cancel nightly", "status nightly"] {
        cluster.output(line).refused(&["nightly", &format!("{anas} (ana), {bos} (bo)")]);
    }

    bo.ok("cancel nightly");
    assert_eq!(bo.json("status nightly")["id"], bos);
    assert_eq!(cluster.status(anas)["state"], "waiting");
    cluster.ok("cancel nightly");
    assert_eq!(cluster.status(anas)["state"], "cancelled");
}

#[test]
fn revoking_a_token_ends_its_open_streams() {
    let mut cluster = Cluster::start(3, "");
    let ana = cluster.user("ana");
    let node = cluster.user("n1 --node");
    cluster.add_agent_of(&node, "n1", "");
    let job = ana.submit("", "echo started; exec sleep 3600");
    let [logs, events, wait] = [format!("logs -f {job}"), "events -f".into(), format!("wait {job}")]
        .map(|line| ana.call(&line).spawn());
    eventually("they follow", || logs.stdout().contains("started") && events.stdout().contains("submitted"));

    cluster.ok("token revoke --user ana");
    for follower in [logs, events, wait] {
        assert_ne!(follower.finish().says(&["revoked"]).code, Some(0));
    }
    cluster.ok("token revoke --user n1");
    cluster.await_exit("n1").exits(1).says(&["revoked"]);
}

#[test]
fn a_token_that_expires_ends_its_open_streams_too() {
    let cluster = Cluster::start(1, "");
    let follower = cluster.user("ana --expires 1s").call("events -f").spawn();
    follower.finish().exits(1).says(&["the token expired at"]);
    let [_, token] = cluster.list("token ls").try_into().unwrap();
    assert!(token["expires_at"].is_string());
    cluster.output("token create ana --pool gpu").refused(&["only a node's token"]);
}

#[test]
fn a_queue_puts_a_ceiling_on_priority() {
    let cluster = Cluster::start(1, "");
    cluster.apply_queues("[queue.'root.team']\nmax_priority = 5\n[queue.'root.team.a']\nmax_priority = 9");
    let ana = cluster.user("ana");
    ana.submit("--queue team.a --priority 5", "true");
    ana.output("submit --queue team.a --priority 6 -- true").refused(&["above 5", "root.team"]);
    cluster.submit("--queue team.a --priority 6", "true");
}

#[test]
fn administrative_acts_are_events_with_their_author() {
    let mut cluster = Cluster::start(3, "").with_agents(1, 1);
    let ops = cluster.user("ops --admin");
    let spare = cluster.spare_server("s4", "");
    ops.apply_queues("[queue.'root.default']");
    for line in [
        "token create ana",
        "token revoke --user ana",
        "nodes drain n1",
        "nodes resume n1",
        "cluster backup b.tar",
    ] {
        ops.ok(line);
    }
    ops.ok("cluster transfer");
    ops.ok(&format!("cluster add {spare}"));
    ops.ok("cluster remove s4");

    let by = |author: &str| {
        let events = cluster.list("events").into_iter().filter(|event| event["by"] == author);
        Vec::from_iter(events.map(|event| event["kind"].as_str().unwrap().to_owned())).join(" ")
    };
    assert_eq!(by("admin"), "cluster_founded token_created");
    let expected = "queues_applied token_created token_revoked node_draining node_resumed backup_taken \
                    leadership_transferred server_added server_removed";
    assert_eq!(by("ops"), expected);
}

#[test]
fn no_secret_reaches_a_log_a_metric_or_an_error() {
    let mut cluster = Cluster::start(1, "");
    cluster.kill("s1");
    let chatty = cluster.with_env("ALLOT_LOG", "debug,allot=trace");
    cluster.restart_as(&chatty, "s1");
    let ana = cluster.user("ana");
    let node = chatty.user("n1 --node");
    cluster.add_agent_of(&node, "n1", "");
    ana.run("--env KEY=hush-env", "exit 3").exits(3);
    let wrong = allot_api::new_token();
    cluster.home.write("broken.toml", &format!("token = {wrong}"));
    let errors = [
        ana.with_env("ALLOT_TOKEN", &wrong).output("jobs"),
        ana.with_env("ALLOT_TOKEN", &format!("{wrong}\u{7}")).output("jobs"),
        ana.with_env("ALLOT_CONFIG", "broken.toml").output("jobs"),
        ana.output("run --env KEY=hush-env -- no-such-program"),
        node.output("agent --help"),
    ];

    let mut seen = Vec::from_iter(errors.into_iter().map(|output| output.stdout + &output.stderr));
    seen.extend(["s1/log", "n1/log", "n1/data/keeper/log"].map(|log| cluster.home.read(log)));
    seen.extend([http_get(&cluster.address("s1"), "/metrics").unwrap().1, cluster.ok("events --json")]);
    for secret in [cluster.token(), ana.token(), node.token(), &wrong, "hush-env"] {
        assert!(!seen.iter().any(|text| text.contains(secret.trim_start_matches("allot_"))), "{secret}");
    }
    assert_eq!(cluster.home.sh(&format!("grep -rl {} s1 n1 || true", ana.token())), "");
}
