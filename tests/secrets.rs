//! Secrets: who gets them, where they never appear, and what becomes of their key.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use allot_api::proto::allot_client::AllotClient;
use allot_api::{Code, proto};
use allot_model::{Digest, Identity, JobSpec, Role};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use walkdir::WalkDir;

use crate::harness::{BINARY, Client, Cluster, Output, eventually, http_reply, http_send, until_exists};

const VALUE: &str = "hush-7f3a9c-Value";
/// The variable `TOKEN` as a checksum, so that no task's output has the value.
const SUM: &str = r#"printf %s "$TOKEN" | sha256sum"#;
const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";

/// Runs `secret set ARGUMENTS` on what `printf FORMAT` prints.
fn try_set(client: &Client, arguments: &str, format: &str) -> Output {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!(r#"printf '{format}' | "$0" "$@""#), &binary()]);
    client.call_through(shell, &format!("secret set {arguments}")).output()
}

fn binary() -> String {
    std::env::var("ALLOT_TEST_BINARY").unwrap_or_else(|_| BINARY.into())
}

#[track_caller]
fn set(client: &Client, name: &str, format: &str) {
    try_set(client, name, format).ok();
}

/// The value that a task gets.
#[track_caller]
fn seen(client: &Client, name: &str) -> String {
    client.run(&format!("--secret {name}"), &format!(r#"printf '[%s]\n' "${name}""#)).ok()
}

/// Each secret as `USER NAME AVAILABLE`.
#[track_caller]
fn listed(client: &Client, flags: &str) -> Vec<String> {
    let line = |it: &Value| format!("{} {} {}", it["user"], it["name"], it["available"]).replace('"', "");
    client.list(&format!("secret ls {flags}")).iter().map(line).collect()
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

/// The files below `path` that have the text, in the clear or in a zstd frame. A backup is a plain tar.
fn files_with(cluster: &Cluster, path: &str, text: &[u8]) -> Vec<String> {
    let has_text = |bytes: &[u8]| {
        let in_frame = |at: usize| {
            let mut decoded = Vec::new();
            // This fails at whatever follows the frame, and keeps what it has decoded until then.
            let _ = zstd::stream::copy_decode(&bytes[at..], &mut decoded);
            contains(&decoded, text)
        };
        let mut frames = bytes.windows(4).enumerate().filter(|(_, window)| *window == ZSTD_MAGIC);
        contains(bytes, text) || frames.any(|(at, _)| in_frame(at))
    };
    let entries = WalkDir::new(cluster.home.path(path)).into_iter().flatten();
    let files = entries.filter(|entry| entry.file_type().is_file());
    let found = files.filter(|file| fs::read(file.path()).is_ok_and(|bytes| has_text(&bytes)));
    found.map(|file| file.path().display().to_string()).collect()
}

fn key_of(cluster: &Cluster, server: &str) -> String {
    cluster.home.read(&format!("{server}/data/secrets.key"))
}

#[test]
fn a_secret_reaches_its_task_and_is_nowhere_in_the_clear() {
    let client = Client::new().with_env("ALLOT_LOG", "allot=trace");
    let cluster = Cluster::start_with(client, 1, "--snapshot-after 2Ki --keep-jobs-for 1s").with_agents(1, 2);
    let ana = cluster.user("ana");
    set(&ana, "TOKEN", &format!(r"{VALUE}\n"));
    let expected = cluster.home.sh(&format!("TOKEN={VALUE}; {SUM}"));
    let assert_hidden = |paths: &[&str]| {
        for path in paths {
            assert_eq!(files_with(&cluster, path, VALUE.as_bytes()), [""; 0]);
        }
    };

    // An output makes the node write a transfer plan, which lasts while the task runs.
    let script = format!("{SUM} | tee sum; echo $$ > pid; {}", until_exists("end"));
    let job = ana.submit("--secret TOKEN --output sum", &script);
    cluster.home.pid("pid");
    assert_hidden(&["n1"]);
    for pid in cluster.home.processes() {
        assert!(!contains(&fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default(), VALUE.as_bytes()));
    }
    cluster.home.touch("end");
    ana.wait(job);
    assert_eq!(ana.ok(&format!("logs {job}")), expected);
    assert!(ana.ok(&format!("status --spec {job}")).contains(r#"secrets = ["TOKEN"]"#));

    let body = json!({ "command": ["sh", "-c", SUM], "secrets": ["TOKEN"] }).to_string();
    let authorization = format!("Authorization: Bearer {}", ana.token());
    let sent = http_send(&cluster.address("s1"), "POST /api/v1/jobs", &[&authorization], &body);
    let (_, _, reply) = http_reply(sent.unwrap()).unwrap();
    let over_http = serde_json::from_str::<Value>(&reply).unwrap()["id"].as_u64().unwrap();
    ana.wait(over_http);
    assert_eq!(ana.ok(&format!("logs {over_http}")), expected);

    eventually("the jobs are in the history", || ana.list("jobs --all").is_empty());
    eventually("there is a snapshot", || {
        cluster.ok("cluster verify");
        cluster.home.path("s1/data/snapshot").exists()
    });
    cluster.output("cluster backup allot.tar").exits(0).says(&["secrets_key"]);
    assert_hidden(&["s1", "n1", "allot.tar"]);
    assert!(
        !files_with(&cluster, "allot.tar", b"sha256sum").is_empty(),
        "the search can see into the history"
    );
    let key = key_of(&cluster, "s1");
    let raw_key = key.trim().parse::<Digest>().unwrap().0;
    assert_eq!(files_with(&cluster, "", key.trim().as_bytes()).len(), 1);
    assert_eq!(files_with(&cluster, "", &raw_key), [""; 0]);
    let mode = fs::metadata(cluster.home.path("s1/data/secrets.key")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);

    let about_job = ["status", "status --spec", "tasks", "why"].map(|line| format!("{line} {job}"));
    for line in about_job.iter().map(String::as_str).chain(["events", "audit", "secret ls --all"]) {
        assert!(!cluster.ok(line).contains(VALUE), "{line}");
    }
    ana.ok("secret rm TOKEN");
    let audit = cluster.list("audit");
    for action in ["secret_set", "secret_removed"] {
        let entry = audit.iter().find(|entry| entry["action"] == action).unwrap();
        assert_eq!((&entry["user"], &entry["details"]), (&json!("ana"), &json!({ "secret": "TOKEN" })));
    }
}

#[test]
fn a_value_is_taken_as_it_was_meant_and_bad_input_is_refused() {
    let cluster = Cluster::with_cpus(2);
    for (flags, input, value) in [
        ("", r" {index} $x \r\n", "[ {index} $x ]\n"),
        ("", r"one\ntwo\n", "[one\ntwo\n]\n"),
        ("--raw", r"one\n", "[one\n]\n"),
    ] {
        set(&cluster, &format!("A {flags}"), input);
        assert_eq!(seen(&cluster, "A"), value);
    }
    set(&cluster, "LARGEST", r"\377%065535d\r\n");
    assert_eq!(cluster.run("--secret LARGEST", r#"printf %s "$LARGEST" | wc -c"#).ok().trim(), "65536");

    for (input, cause) in [("", "empty"), (r"\n", "empty"), (r"a\000b", "NUL"), ("%065537d", "64 KiB")] {
        try_set(&cluster, "B", input).refused(&[cause]);
    }
    for (name, cause) in [
        ("1A", "like a variable"),
        ("A-B", "like a variable"),
        ("PATH", "reserved"),
        ("ALLOT_NODE", "reserved"),
    ] {
        try_set(&cluster, name, "x").refused(&[cause]);
        cluster.run(&format!("--secret {name}"), "true").refused(&[cause]);
    }
    assert!(!try_set(&cluster, "B=hunter2", "x").exits(1).stderr.contains("hunter2"));
    cluster.run("--secret A --env A=1", "true").refused(&["both a secret"]);
    cluster.run("--secret B", "true").refused(&["admin has no secret B"]);
    cluster.output("secret rm B").refused(&["no secret B"]);
    assert_eq!(listed(&cluster, ""), ["admin A true", "admin LARGEST true"]);

    Runtime::new().unwrap().block_on(async {
        let api = cluster.api();
        for number in 0..6 {
            api.set_secret(&format!("S{number}"), &[b'x'; 64 << 10]).await.unwrap();
        }
        let refusal = api.set_secret("S6", &[b'x'; 64 << 10]).await.unwrap_err();
        assert!(refusal.to_string().contains("512 KiB"), "{refusal}");

        // A server makes the client's checks too, and a late copy of a request does not undo a newer one.
        let mut rpc = AllotClient::connect(format!("http://{}", cluster.address("s1"))).await.unwrap();
        let mut send = async |id: u8, name: &str, value: &str| {
            let mut request = tonic::Request::new(proto::SetSecretRequest {
                request_id: vec![id; 16],
                name: name.into(),
                value: Some(value.as_bytes().into()),
            });
            request
                .metadata_mut()
                .insert("authorization", format!("Bearer {}", cluster.token()).parse().unwrap());
            rpc.set_secret(request).await.map(drop).map_err(|status| status.code())
        };
        for (name, value) in [("PATH", "x"), ("A", ""), ("A", "a\0b")] {
            assert_eq!(send(0, name, value).await, Err(Code::InvalidArgument));
        }
        for (id, value) in [(1, "old"), (2, "new"), (1, "old")] {
            send(id, "A", value).await.unwrap();
        }
    });
    assert_eq!(seen(&cluster, "A"), "[new]\n");
}

#[test]
fn only_its_owner_gets_a_secret_into_a_task() {
    let mut cluster = Cluster::with_cpus(2);
    cluster.apply_queues("[queue.'root.default']\nadmin = ['lead']\n[queue.'root.other']");
    let [ana, bo, lead, kube] = ["ana", "bo", "lead", "kube --adapter"].map(|user| cluster.user(user));
    set(&ana, "TOKEN", "of-ana");
    for other in [&bo, &*cluster] {
        other.run("--secret TOKEN", "true").refused(&["has no secret TOKEN"]);
        assert!(listed(other, "").is_empty());
    }
    bo.output("secret ls --all").refused(&["only an admin"]);
    bo.output("secret rm TOKEN --user ana").refused(&["only an admin"]);
    set(&bo, "TOKEN", "of-bo");
    assert_eq!([&ana, &bo].map(|user| seen(user, "TOKEN")), ["[of-ana]\n", "[of-bo]\n"]);

    for client in [&kube, &*cluster] {
        let launch = proto::Launch {
            command: vec!["env".into()],
            secrets: vec!["TOKEN".into()],
            ..Default::default()
        };
        let groups = vec![proto::GroupSpec { launch: Some(launch), ..Default::default() }];
        let spec = JobSpec::try_from(proto::JobSpec { groups, ..Default::default() }).unwrap();
        let owner = Identity { user: "ana".into(), groups: Vec::new(), role: Role::User };
        let submitted =
            Runtime::new().unwrap().block_on(async { client.api().submit_for(Some(&owner), &spec).await });
        assert!(submitted.unwrap_err().to_string().contains("only ana may"));
    }
    let job = ana.submit("--secret TOKEN --pool later", "true");
    for manager in [&lead, &*cluster] {
        for change in ["--count 2", "--queue other"] {
            manager.output(&format!("update {job} {change}")).refused(&["only ana may"]);
        }
    }
    lead.ok(&format!("cancel {job}"));
    for manager in [&lead, &*cluster] {
        manager.output(&format!("retry {job}")).refused(&["only ana may"]);
    }
    ana.ok(&format!("retry {job}"));

    cluster.ok("user rm ana");
    assert_eq!(listed(&cluster, "--all"), ["bo TOKEN true"]);
    cluster.ok("secret rm TOKEN --user bo");
    assert!(listed(&bo, "").is_empty());

    // The removed user's job still waits, and a new user has her name.
    let namesake = cluster.user("ana");
    set(&namesake, "TOKEN", "of-another-ana");
    cluster.add_agent("later", "--pool later --resources cpu=1,memory=1Gi");
    cluster.output(&format!("wait {job}")).says(&["secret TOKEN has been removed"]);
}

#[test]
fn a_task_whose_secret_has_gone_fails_to_start_and_one_that_has_it_continues() {
    let mut cluster = Cluster::with_cpus(1);
    set(&cluster, "TOKEN", "first");
    let script = r#"echo "$TOKEN" >> ran"#;
    let running =
        cluster.submit("--secret TOKEN", &format!("echo $$ > pid; {}; {script}", until_exists("end")));
    cluster.home.pid("pid");
    let waiting = cluster.submit("--secret TOKEN", script);
    cluster.ok("secret rm TOKEN");
    cluster.kill("n1");
    cluster.restart("n1");
    cluster.home.touch("end");
    cluster.wait(running);
    let failed = cluster.output(&format!("wait {waiting}"));
    assert_ne!(failed.code, Some(0));
    failed.says(&["one of its secrets is missing", "secret TOKEN has been removed"]);

    set(&cluster, "TOKEN", "second");
    cluster.ok(&format!("retry {waiting}"));
    cluster.wait(waiting);
    assert_eq!(cluster.home.lines("ran"), ["first", "second"]);
}

#[test]
fn a_restore_without_the_key_names_the_secrets_and_the_old_key_brings_them_back() {
    let old = Cluster::start(1, "--secrets-key elsewhere.key");
    set(&old.user("ana"), "OLD", "old");
    old.ok("cluster backup allot.tar");
    assert_eq!(key_of(&old, "s1"), "");

    let mut new = Cluster::start(1, "");
    let restored = new.output(&format!("cluster restore --json {}", old.home.path("allot.tar").display()));
    let restored = restored.says(&["secret OLD of ana is unavailable"]).json();
    assert_eq!(restored["unavailable_secrets"][0]["name"], "OLD");
    new.add_agent("n1", "--resources cpu=1,memory=1Gi");
    let ana = new.user("ana");
    assert!(ana.ok("secret ls").contains("unavailable"));
    let failed = ana.run("--secret OLD", "touch ran").says(&["secret OLD is unavailable", "lack its key"]);
    assert!(failed.code != Some(0) && !new.home.path("ran").exists());
    set(&ana, "NEW", "new");
    assert_eq!(listed(&ana, ""), ["ana NEW true", "ana OLD false"]);

    // The old file replaces the new one while no server is there to notice.
    new.kill("s1");
    new.home.write("s1/data/secrets.key", &old.home.read("elsewhere.key"));
    new.restart("s1");
    assert_eq!(["OLD", "NEW"].map(|name| seen(&ana, name)), ["[old]\n", "[new]\n"]);
    eventually("the file has both keys", || key_of(&new, "s1").lines().count() == 2);
}

#[test]
#[ignore = "takes many seconds"]
fn the_key_outlasts_every_server_that_first_had_it() {
    let mut cluster = Cluster::start(3, "").with_agents(1, 1);
    let absent = cluster.followers().remove(0);
    cluster.kill(&absent);
    set(&cluster, "TOKEN", "kept");
    let key = key_of(&cluster, &cluster.leader());
    assert_eq!(cluster.servers().iter().filter(|server| key_of(&cluster, server) == key).count(), 2);
    cluster.restart(&absent);
    eventually("the absent server has fetched the key", || key_of(&cluster, &absent) == key);

    for server in cluster.servers() {
        cluster.kill(&server);
        assert_eq!(seen(&cluster, "TOKEN"), "[kept]\n");
        cluster.restart_empty(&server);
        cluster.ok(&format!("cluster add {}", cluster.address(&server)));
        assert_eq!(key_of(&cluster, &server), key);
    }
    let address = cluster.spare_server("s4", "");
    cluster.ok(&format!("cluster add {address}"));
    assert_eq!(key_of(&cluster, "s4"), key);

    cluster
        .call("schedule add often --secret TOKEN --cron")
        .args(["* * * * * *"])
        .sh("echo $TOKEN >> ran")
        .output()
        .ok();
    eventually("the schedule has run", || cluster.home.read("ran").starts_with("kept\n"));
    assert_eq!(cluster.json("cluster verify")["agree"], true);
}

#[test]
#[ignore = "takes many seconds"]
fn no_secret_is_set_while_a_majority_cannot_store_the_key() {
    let mut cluster = Cluster::start(3, "--secrets-key one.key");
    for server in ["s2", "s3"] {
        cluster.kill(server);
        cluster.replace_flag(server, "one.key", &format!("{server}/keys/key"));
        cluster.restart(server);
    }
    try_set(&cluster, "TOKEN", "x").refused(&["cannot write secrets_key"]);
    assert!(listed(&cluster, "").is_empty());
    cluster.home.sh("mkdir s2/keys");
    set(&cluster, "TOKEN", "x");
}

#[test]
#[ignore = "needs python3"]
fn a_terminal_does_not_show_what_is_typed() {
    let cluster = Cluster::with_cpus(1);
    let script = r#"
import os, pty, subprocess, sys, termios
for typed, code in (b"hush\n", 0), (b"one\ntwo", 1):
    ours, theirs = pty.openpty()
    child = subprocess.Popen([sys.argv[1], "secret", "set", "TOKEN"], stdin=theirs, stderr=theirs)
    shown = b""
    while b"Value of TOKEN" not in shown:
        shown += os.read(ours, 999)
    os.write(ours, typed)
    assert child.wait() == code
    assert typed[:3] not in os.read(ours, 999).replace(b"takes one", b"")
    assert termios.tcgetattr(theirs)[3] & termios.ECHO
"#;
    let mut python = Command::new("python3");
    python.args(["-c", script, &binary()]);
    cluster.call_through(python, "").output().ok();
    assert_eq!(seen(&cluster, "TOKEN"), "[hush]\n");
}
