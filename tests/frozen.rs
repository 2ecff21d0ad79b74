//! Data stored by release 0.1 opens, gives the answers that 0.1 gave, and runs the jobs that were waiting in it.
//!
//! `fixtures/0.1/README.md` describes the data. If a test here fails, mend the program and not the fixtures.

use std::fs;
use std::time::{Duration, UNIX_EPOCH};

use allot_model::Digest;
use serde_json::{Map, Value};

use crate::harness::{Client, Cluster, eventually, shipped};

const CHECKSUMS: [(&str, &str); 7] = [
    ("agent.tar.gz", "3b671967491ae9f5b692e1472e1f98b60a2cdda96ac8011fce7b0107426bf76d"),
    ("backup.tar.gz", "4e5cdad40fa13f4da4ba7ae7d7a1a2fb78d78ed93c902916863cc10051132901"),
    ("restored.tar.gz", "3be95baec7a78a3767370331c66a704ba4294c85bf6253d4b4a063d695f4bb1c"),
    ("server.tar.gz", "c6bfb274bba99476ae13dba96a8fcba8822d92465fffccccc536372ab96f3d7d"),
    ("expected.json", "443ed6e723b2ffdf09494348a02093b9e7702af83bd7b78764cab676735efff5"),
    ("files.json", "316325b4209988ba1e5a7a3418dce46608c2ab231d3de9106508d4b83e14c3d9"),
    ("tokens.json", "faf4b326a4dc0ad6b69e909bb0743dc798841e396f6f40043871b5a817f230be"),
];

/// The start of the day on which the data was stored, since the Unix epoch.
const FROZEN_AT: Duration = Duration::from_secs(1_798_588_800);
/// A server keeps usage for 400 days.
const USAGE_KEPT_FOR: Duration = Duration::from_secs(399 * 86_400);
const USAGE: &str = "usage --since 3650d --by queue,user,pool";

/// With these settings no job or blob expires, and the nodes that have no agent are not declared lost.
const PATIENT: &str = "--heartbeat 1s --node-timeout 1h";
const SERVER_CONFIG: &str = r#"
keep_jobs_for = "3650d"
keep_blobs_for = "3650d"
keep_history_for = "3650d"
stop_notice = "0s"
providers = { script = ["true"], broken = ["false"] }
"#;
/// What the script `greet.sh` prints and saves, from one input of each kind.
const GREETING: &str = "from a file\nfrom an archive\nfrom a folder\n";

/// Answers by the command line that gives them.
type Answers = Map<String, Value>;

#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// The directory of the original server.
    Server,
    /// The directory of a server into which 0.1 restored the backup.
    Restored,
    /// The backup, which the test restores.
    Backup,
}

#[test]
fn the_fixtures_are_unchanged() {
    for (name, checksum) in CHECKSUMS {
        let found = Digest::of(&fs::read(fixture(name)).unwrap());
        assert_eq!(found.to_string(), checksum, "{name} must never be regenerated or edited");
    }
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_servers_snapshot_and_log_open_and_run_their_jobs() {
    check(reopen("server.tar.gz"), Source::Server);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_log_with_a_restore_and_a_recovery_opens_and_runs_its_jobs() {
    check(reopen("restored.tar.gz"), Source::Restored);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_backup_is_restored_into_new_servers_and_runs_its_jobs() {
    let cluster = Cluster::start_with(client(), 3, &server_flags());
    cluster.home.sh(&format!("gzip -dc '{}' > backup.tar", fixture("backup.tar.gz")));
    cluster.ok("cluster restore backup.tar");
    check(cluster, Source::Backup);
}

fn check(mut cluster: Cluster, source: Source) {
    let expected = expected_answers(source);
    assert_answers(&cluster, &expected);

    // The data is now written in the current format, and read back.
    eventually("the cluster version rises", || cluster.json("cluster status")["version"].as_u64() > Some(1));
    cluster.restart_from_snapshots();
    assert_answers(&cluster, &expected);
    assert_job_and_queue_files(&cluster);
    // The default of `keep_results_for` does not shorten what `keep_jobs_for` promised.
    let expires_at = cluster.json("status files-a")["expires_at"].as_str().map(str::to_owned);
    assert!(expires_at.as_deref() > Some("2036"), "{expires_at:?}");

    replace_nodes(&mut cluster);
    assert_answers(&cluster, read_json("expected.json")["agent"].as_object().unwrap());
    for round in ["a", "b"] {
        assert_old_outputs(&cluster, round);
        run_live_jobs(&cluster, round, source);
    }
    cluster.ok("wait unreported");
    assert_eq!(fetch(&cluster, "unreported", "0/out/all.txt"), GREETING);
    assert_eq!(cluster.json("cluster verify")["agree"], true);
}

fn fixture(name: &str) -> String {
    shipped(&format!("tests/fixtures/0.1/{name}"))
}

fn read_json(name: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture(name)).unwrap()).unwrap()
}

fn with_frozen_token(client: &Client, user: &str) -> Client {
    client.with_env("ALLOT_TOKEN", read_json("tokens.json")[user].as_str().unwrap())
}

fn client() -> Client {
    let client = Client::new();
    client.home.write("server.toml", SERVER_CONFIG);
    client
}

fn server_flags() -> String {
    format!("--config server.toml {PATIENT} --snapshot-after 32Mi")
}

fn unpack(client: &Client, archive: &str, member: &str) {
    let archive = fixture(archive);
    client.home.sh(&format!("mkdir -p {member}/data; tar --no-same-owner -xzf '{archive}' -C {member}/data"));
}

fn reopen(archive: &str) -> Cluster {
    let admin = with_frozen_token(&client(), "admin");
    unpack(&admin, archive, "s1");
    Cluster::reopen(admin, &server_flags())
}

/// Returns what 0.1 answered, less the values that depend on the clock or on this run.
fn expected_answers(source: Source) -> Answers {
    let recorded = read_json("expected.json");
    let mut answers = recorded["server"].as_object().unwrap().clone();
    if source != Source::Server {
        answers.extend(recorded["restored"].as_object().unwrap().clone());
    }

    // The schedules are due on each leap day. They then skip their run, since their owners have no token.
    for schedule in rows(&mut answers, "schedule ls") {
        exempt(schedule, &["next", "skipped", "trouble"]);
    }
    for row in rows(&mut answers, USAGE) {
        exempt(row, &["since", "until"]);
        let has_running_tasks = row["user"] == "runner" || row["queue"] == "root.batch";
        if has_running_tasks {
            exempt(row, &["cpu_hours", "memory_gib_hours", "gpu_hours", "cost"]);
        }
    }

    if source == Source::Backup {
        // Log time resumes from the backup's, so times that are stored in log time are shown later by its age.
        for blob in rows(&mut answers, "cache ls") {
            exempt(blob, &["used_at"]);
        }
        for node in rows(&mut answers, "nodes").filter(|node| node["drain"].is_object()) {
            exempt(&mut node["drain"], &["deadline"]);
        }
        // The newest token is that of the admin who restored the backup.
        exempt(rows(&mut answers, "token ls").last().unwrap(), &["id", "created_at"]);
    } else if UNIX_EPOCH.elapsed().unwrap() > FROZEN_AT + USAGE_KEPT_FOR {
        // The directories' usage has expired. The backup's never does, so it is still compared.
        answers.remove(USAGE);
    }
    answers
}

fn rows<'a>(answers: &'a mut Answers, line: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    answers[line].as_array_mut().unwrap().iter_mut()
}

fn exempt(object: &mut Value, keys: &[&str]) {
    for key in keys {
        object.as_object_mut().unwrap().remove(*key).unwrap();
    }
}

fn assert_answers(client: &Client, expected: &Answers) {
    for (line, expected) in expected {
        let found = if line.starts_with("logs") {
            let lines = client.ok(&format!("{line} --json"));
            lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect()
        } else {
            client.json(line)
        };
        assert_includes(&found, expected, line);
    }
}

fn assert_job_and_queue_files(client: &Client) {
    let parse = |text: &str| toml::from_str::<Value>(text).unwrap();
    for (line, expected) in read_json("files.json").as_object().unwrap() {
        // Every output was optional in 0.1, so a job file with the same meaning now says so.
        let expected = expected.as_str().unwrap().replace("\noutputs = ", "\noptional_outputs = ");
        assert_includes(&parse(&client.ok(line)), &parse(&expected), line);
    }
}

/// Asserts equality, except that `found` may have keys that were added after 0.1.
fn assert_includes(found: &Value, expected: &Value, path: &str) {
    match (found, expected) {
        (Value::Object(found), Value::Object(expected)) => {
            for (key, expected) in expected {
                let found = found.get(key).unwrap_or_else(|| panic!("`{path}` has lost the key {key}"));
                assert_includes(found, expected, &format!("{path} .{key}"));
            }
        }
        (Value::Array(found), Value::Array(expected)) => {
            assert_eq!(found.len(), expected.len(), "the length of `{path}`, which is now {found:#?}");
            for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
                assert_includes(found, expected, &format!("{path} [{index}]"));
            }
        }
        (Value::Number(found), Value::Number(expected)) if expected.is_f64() => {
            // Two spellings of one number may be parsed differently in the last digit.
            let ratio = found.as_f64().unwrap() / expected.as_f64().unwrap();
            assert!(found == expected || (ratio - 1.0).abs() < 1e-12, "`{path}` is {found}, not {expected}");
        }
        _ => assert_eq!(found, expected, "`{path}`"),
    }
}

/// Starts agents for the live jobs, among them `n1` with its frozen directory.
///
/// A copied directory is another incarnation of its node, as after a reboot, so the node must first be lost.
fn replace_nodes(cluster: &mut Cluster) {
    let impatient = "--heartbeat 100ms --node-timeout 300ms";
    cluster.restart_servers_with(PATIENT, impatient);
    for node in ["n1", "tight-a", "tight-b"] {
        cluster.await_node(node, "lost");
    }
    cluster.restart_servers_with(impatient, PATIENT);

    unpack(cluster, "agent.tar.gz", "n1");
    let flags = "--resources cpu=8,memory=16Gi,gpu=4 --keep-tasks-for 3650d \
                 --label os=linux --label host=n1 --label a=yes --label b=yes";
    cluster.add_agent_of(&with_frozen_token(cluster, "n1"), "n1", flags);
    for node in ["tight-a", "tight-b"] {
        cluster.add_agent(node, &format!("--pool {node} --resources cpu=2,memory=2Gi --label os=linux"));
    }
}

/// Fetches a job's outputs, and returns the text of one file.
fn fetch(client: &Client, job: &str, file: &str) -> String {
    client.ok(&format!("fetch {job} fetched-{job}"));
    client.home.read(&format!("fetched-{job}/{file}"))
}

fn assert_old_outputs(cluster: &Cluster, round: &str) {
    let owner = with_frozen_token(cluster, "ana");
    assert_eq!(fetch(&owner, &format!("files-{round}"), "0/out/all.txt"), GREETING);
    assert_eq!(fetch(&owner, &format!("params-{round}"), "1/o-2"), "2x\n");
    assert_eq!(fetch(&owner, &format!("pipeline-{round}"), "reduce.0/all"), "part 0\npart 1\n");
}

fn run_live_jobs(cluster: &Cluster, round: &str, source: Source) {
    let held = cluster.json(&format!("status held-{round}"));
    assert!(held["held"] == true && held["state"] == "waiting", "{held}");
    cluster.ok(&format!("release held-{round}"));

    let outputs = [
        ("plain", "plain world\n"),
        ("inputs", GREETING),
        ("sweep", "1-x\n1-y\n2-x\n2-y\n"),
        ("list", "line-0007\nline-0598\nline-0599\n"),
        ("after", "after\n"),
        ("after-each", "follows 0\nfollows 1\nfollows 2\nfollows 3\n"),
        ("team", "member 0\nmember 1\nmember 2\n"),
        ("stages", "each 0\neach 1\npart 0\npart 1\n"),
        ("updated", "updated 0\nupdated 1\n"),
        ("held", "released\n"),
        ("nominated", "nominated\n"),
        ("reserving", "reserved\n"),
    ];
    for (job, expected) in outputs {
        cluster.ok(&format!("wait {job}-{round}"));
        let printed = cluster.ok(&format!("logs {job}-{round}"));
        let unlabelled = printed.lines().map(|line| line.split_once("] ").map_or(line, |(_, text)| text));
        assert_eq!(unlabelled.collect::<Vec<_>>(), expected.lines().collect::<Vec<_>>(), "{job}-{round}");
    }

    // These jobs had an attempt under 0.1, and succeed in their next one.
    for job in ["orphan", "leased", "stubborn", "running"] {
        cluster.ok(&format!("wait {job}-{round}"));
    }
    // In the backup, this job's back-off still has over a minute of log time to run.
    if source != Source::Backup {
        cluster.ok(&format!("wait backoff-{round}"));
    }
    for job in ["inputs", "running"] {
        assert_eq!(fetch(cluster, &format!("{job}-{round}"), "0/out/all.txt"), GREETING);
    }
}
