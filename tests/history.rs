//! Finished jobs of any age: their records and results, reports on them, and the audit log.

use std::fs;
use std::time::{Duration, SystemTime};

use allot_api::proto::{self, allot_client::AllotClient};
use allot_model::file::JobDraft;
use allot_model::{Identity, JobSpec, Role, Timestamp, TokenTerms};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::harness::{Client, Cluster, eventually};

const DAY: Duration = Duration::from_secs(86_400);

/// Submits a script that runs in its task's own directory.
#[track_caller]
fn submit(client: &Client, flags: &str, script: &str) -> u64 {
    let call = client.call(&format!("submit {flags}")).args(["--", "sh", "-ec", script]);
    call.output().ok().trim_end().parse().unwrap()
}

fn spec(file: &str) -> JobSpec {
    JobDraft::parse(file, "/".as_ref()).unwrap().resolve().unwrap()
}

#[track_caller]
fn ids(client: &Client, line: &str) -> Vec<u64> {
    client.list(line).iter().map(|job| job["id"].as_u64().unwrap()).collect()
}

/// Runs a command that prints CSV, and returns the named column.
#[track_caller]
fn column(client: &Client, line: &str, title: &str) -> Vec<String> {
    let text = client.ok(&format!("{line} --csv"));
    let mut reader = csv::Reader::from_reader(text.as_bytes());
    let at = reader.headers().unwrap().iter().position(|it| it == title).unwrap();
    reader.records().map(|record| record.unwrap()[at].to_owned()).collect()
}

fn time(value: &Value) -> jiff::Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

/// Waits until every job has finished and has left the servers' memory.
#[track_caller]
fn await_empty_memory(client: &Client) {
    eventually("no job is in memory", || client.list("jobs --all").is_empty());
}

/// Takes a backup, empties every server, and restores it.
#[track_caller]
fn restore_to_empty_servers(cluster: &mut Cluster) {
    cluster.ok("cluster backup allot.tar");
    cluster.servers().iter().for_each(|server| cluster.kill(server));
    cluster.servers().iter().for_each(|server| cluster.restart_empty(server));
    cluster.init().ok("cluster restore allot.tar");
}

/// All that a user can get of a finished job whose tasks each leave a file `out`.
#[derive(Debug, PartialEq)]
struct Results {
    status: Value,
    tasks: Vec<Value>,
    spec: String,
    logs: Vec<String>,
    outputs: String,
}

impl Results {
    #[track_caller]
    fn of(client: &Client, job: u64) -> Self {
        client.home.sh("rm -rf fetched");
        client.ok(&format!("fetch {job} fetched"));
        let tasks = client.tasks(job);
        let log = |index| {
            let output = client.output(&format!("logs {job} --task {index}")).exits(0);
            output.stdout + &output.stderr
        };
        Self {
            status: client.status(job),
            spec: client.ok(&format!("status {job} --spec")),
            logs: (0..tasks.len()).map(log).collect(),
            outputs: client.home.sh("cat $(find fetched -name out | sort)"),
            tasks,
        }
    }
}

#[test]
fn a_job_that_has_left_memory_is_shown_and_fetched_until_its_date() {
    let cluster = Cluster::start(1, "--keep-jobs-for 1s").with_agents(1, 2);
    let ana = cluster.user("ana");
    let flags = "--key made --label project=atlas -n 2 --output out";
    let job = submit(&ana, flags, "echo said $ALLOT_TASK_INDEX; echo left $ALLOT_TASK_INDEX > out");
    ana.wait(job);
    let fresh = Results::of(&ana, job);
    assert_eq!(fresh.logs, ["said 0\n", "said 1\n"]);
    assert_eq!(fresh.outputs, "left 0\nleft 1\n");
    assert_eq!(fresh.status["labels"], json!({ "project": "atlas" }));
    let kept_for = |status: &Value| time(&status["expires_at"]).duration_since(time(&status["finished_at"]));
    assert_eq!(kept_for(&fresh.status).unsigned_abs(), 90 * DAY);
    for task in &fresh.tasks {
        assert!(time(&task["started_at"]) <= time(&task["finished_at"]) && task["node"] == "n1", "{task}");
        assert!(task["cpu_time_us"].is_u64() && task["peak_memory"].is_u64(), "{task}");
    }

    await_empty_memory(&ana);
    assert_eq!(Results::of(&ana, job), fresh);
    assert_eq!(ana.list("history"), [ana.json("status made")]);
    assert!(ana.ok("status made").contains("kept until"));
    ana.ok("wait made");
    ana.ok("why made");
    ana.output("status mdae").refused(&["no job"]);
    let bo = cluster.user("bo");
    assert!(!bo.ok("history --json").contains("echo"));
    for line in ["logs", "fetch", "status --spec", "update --keep 0s", "retry"] {
        bo.output(&format!("{line} {job}")).refused(&["belongs to ana"]);
    }

    ana.output("update made --keep 365d").exits(0).says(&["kept until"]);
    assert_eq!(kept_for(&ana.status(job)).unsigned_abs(), 365 * DAY);
    assert_eq!(ana.list("history"), [ana.status(job)]);
    let quota = ana.json("quota");
    assert!(quota["users"][0]["used"].as_u64() > Some(0) && quota["largest"][0]["job"] == job, "{quota}");
    assert!(ana.ok("quota").contains(&format!("allot update {job} --keep 0s")));

    ana.output("update made --keep 0s").exits(0);
    eventually("the results are deleted", || ana.json("quota")["largest"] == json!([]));
    let expired = ana.status(job)["expires_at"].as_str().unwrap().to_owned();
    assert!(ana.ok("status made").contains(&format!("expired at {expired}")));
    for line in ["logs made", "fetch made later"] {
        assert_ne!(ana.output(line).says(&["expired", &expired]).code, Some(0));
    }
    assert_eq!(ana.tasks(job), fresh.tasks);

    // A user who has left is known from the history, so an empty answer about them is not taken for a typo.
    cluster.ok("token revoke --user ana");
    await_empty_memory(&cluster);
    assert_eq!(ids(&cluster, "history --user ana"), [job]);
    for line in
        ["history --user ana --state failed", "usage --user ana --until 2d", "audit --user ana --until 2d"]
    {
        assert!(cluster.list(line).is_empty());
    }
}

#[test]
fn a_job_that_has_left_memory_can_be_waited_for_and_retried() {
    let cluster = Cluster::start(1, "--keep-jobs-for 1s").with_agents(1, 4);
    let good = cluster.submit("--key good", "true");
    let bad = cluster.submit("--key bad -n 2", "echo try; [ $ALLOT_TASK_INDEX = 0 ] || [ -e mended ]");
    let follower = cluster.submit("--after bad", "true");
    await_empty_memory(&cluster);
    // A key names the caller's own job, even if only another user's is in memory.
    cluster.user("bo").submit("--key good --pool none", "true");

    for flags in [format!("--after {good}"), "--after good".into(), "--after-failure bad".into()] {
        cluster.wait(cluster.submit(&flags, "true"));
    }
    for flags in [format!("--after {bad}"), "--after bad".into(), "--after-failure good".into()] {
        let job = cluster.submit(&flags, "touch ran");
        cluster.output(&format!("wait {job}")).exits(1);
        assert_eq!(cluster.status(job)["state"], "cancelled");
    }
    assert!(!cluster.home.path("ran").exists());
    cluster.output("submit --after 999 -- true").refused(&["no job"]);

    cluster.home.touch("mended");
    cluster.output("retry bad --wait").exits(0).says(&[&format!("job {follower} had given up")]);
    cluster.wait(follower);
    assert_eq!(Vec::from_iter(cluster.tasks(bad).iter().map(|task| task["attempt"].clone())), [1, 2]);
    assert_eq!(cluster.ok("logs bad --task 1 --attempt 1"), "try\n");
    // The record from before the retry must not show beside the new one, or in its place.
    eventually("it leaves memory again", || !ids(&cluster, "jobs --all").contains(&bad));
    let records = cluster.list("history").into_iter().filter(|job| job["id"] == bad);
    assert_eq!(Vec::from_iter(records.map(|job| job["state"].clone())), ["succeeded"]);
    assert!(!ids(&cluster, "history --state failed").contains(&bad));
}

#[test]
fn a_retry_names_the_inputs_that_the_cache_no_longer_has() {
    let cluster = Cluster::start(1, "");
    let ana = cluster.user("ana");
    ana.home.sh("echo 1 > data.txt");
    let job = submit(&ana, "--file data.txt", "true");
    ana.ok(&format!("cancel {job}"));
    ana.ok(&format!("cache rm {}", ana.list("cache ls")[0]["sha256"].as_str().unwrap()));
    ana.output(&format!("retry {job}")).refused(&["data.txt", "allot cache put"]);
    ana.ok("cache put data.txt");
    ana.ok(&format!("retry {job}"));
}

#[test]
fn reports_take_dates_filters_and_labels_and_refuse_unknown_names() {
    let cluster = Cluster::with_cpus(4);
    cluster.apply_queues("[queue.default]\n[queue.prod]\n[queue.idle]");
    let ana = cluster.user("ana");
    let name = "=HYPERLINK(\"a\",\"b\")";
    let first = submit(&ana, &format!("--name {name} --label team=@red -q prod"), "sleep 0.01");
    ana.wait(first);
    let second = submit(&cluster, "--label team=blue", "sleep 0.01; false");
    cluster.output(&format!("wait {second}")).exits(1);
    let [live, other] =
        ["blue", "green"].map(|team| submit(&ana, &format!("--pool none --label team={team}"), ""));

    let [began, ended] = [first, second].map(|job| cluster.status(job)["finished_at"].clone());
    let [began, ended] = [began.as_str().unwrap(), ended.as_str().unwrap()];
    let later = Timestamp::from(SystemTime::now() + 2 * DAY).to_string();
    let cases: [(String, &[u64]); 11] = [
        ("".into(), &[first, second]),
        ("-n 1".into(), &[second]),
        ("--since 1h".into(), &[first, second]),
        (format!("--since {} --until {}", &began[..10], &ended[..10]), &[first, second]),
        (format!("--since {ended}"), &[second]),
        (format!("--until {ended}"), &[first]),
        (format!("--since {}", &later[..10]), &[]),
        ("--label team=blue".into(), &[second]),
        ("--user ana --queue prod".into(), &[first]),
        ("--state failed".into(), &[second]),
        ("--queue idle".into(), &[]),
    ];
    for (flags, expected) in cases {
        assert_eq!(ids(&cluster, &format!("history {flags}")), expected, "{flags}");
    }
    assert_eq!(column(&cluster, "history", "name")[0], format!("'{name}"));
    assert!(column(&cluster, "history --queue idle", "id").is_empty());

    let teams = |flags: &str| column(&cluster, &format!("usage --by label:team {flags}"), "label:team");
    assert_eq!(teams(""), ["'@red", "blue"]);
    assert_eq!(teams(&format!("--since {} --until today --pool default", &began[..10])), ["'@red", "blue"]);
    assert_eq!(
        [teams("--user ana"), teams("--queue prod"), teams("--label team=blue")].concat(),
        ["'@red", "'@red", "blue"]
    );
    assert!(teams("--until 2d").is_empty() && teams(&format!("--since {}", &later[..10])).is_empty());
    assert_eq!(cluster.list("usage --by user,label:team --user ana")[0]["labels"], json!({ "team": "@red" }));

    for command in ["jobs", "cancel", "history", "history --csv", "usage"] {
        cluster.output(&format!("{command} --queue prdo")).refused(&["no queue", "prdo"]);
        cluster.output(&format!("{command} --user anna")).refused(&["no user", "anna"]);
    }
    cluster.output("audit --user anna").refused(&["no user", "anna"]);
    cluster.output("usage --pool defualt").refused(&["no pool", "defualt"]);
    cluster.output("cancel --schedule nightyl").refused(&["no schedule", "nightyl"]);
    cluster.output("cancel --label team=blue --label team=green").refused(&["none has both"]);
    cluster.output("history --state running").refused(&["finished"]);
    cluster.output("history --since 12/01/2026").refused(&["2026-12-01"]);
    cluster.output("usage --since today --until 3d").refused(&["is later than"]);

    assert_eq!(ids(&cluster, "jobs --label team=blue"), [second, live]);
    assert_eq!(ids(&cluster, "cancel --label team=blue"), [live]);
    assert_eq!(cluster.status(other)["state"], "waiting");
}

#[test]
#[ignore = "submits 70 MB of jobs"]
fn another_users_large_jobs_delete_nobodys_results() {
    const JOBS: usize = 700;
    let cluster = Cluster::with_cpus(1);
    let ana = cluster.user("ana");
    let job = submit(&ana, "--output out", "echo said; echo left > out");
    ana.wait(job);
    let before = Results::of(&ana, job);

    let bo = cluster.user("bo").api();
    let large = spec(&format!("command = ['true']\npool = 'none'\nenv.BIG = '{}'", "x".repeat(100_000)));
    let finish_one = async |_| bo.cancel(&bo.submit(&large).await.unwrap().id.into(), None).await.unwrap();
    Runtime::new().unwrap().block_on(stream::iter(0..JOBS).map(finish_one).buffer_unordered(8).count());
    eventually("the oldest jobs leave memory", || cluster.metric("s1", "allot_history_jobs") > 0.0);

    assert_eq!(Results::of(&ana, job), before);
    for line in ["history", "jobs --all"] {
        assert_eq!(ids(&cluster, line), Vec::from_iter(1..=JOBS as u64 + 1));
    }
}

#[test]
fn the_audit_log_survives_a_snapshot_a_restart_and_a_restore() {
    let mut cluster = Cluster::start(1, "--snapshot-after 32Mi");
    // These entries are long enough to move to the blob store, and the later ones stay in memory.
    let groups = (0..128).map(|number| format!("{number:0250}").into()).collect();
    let holder = Identity { user: "cy".into(), groups, role: Role::User };
    let admin = cluster.api();
    let create = async |_| admin.create_token(&holder, &TokenTerms::default()).await.unwrap();
    Runtime::new().unwrap().block_on(stream::iter(0..70).map(create).buffer_unordered(8).count());
    eventually("a chunk is stored", || cluster.metric("s1", "allot_store_used_bytes") > 0.0);

    let ana = cluster.user("ana");
    let job = submit(&ana, "", "true");
    cluster.ok(&format!("cancel {job}"));
    cluster.user("bo");
    cluster.ok("token revoke --user bo");
    let log = cluster.list("audit");
    let actions = |log: &[Value], user: &str| {
        let own = log.iter().filter(|entry| entry["user"] == user);
        Vec::from_iter(own.map(|entry| entry["action"].as_str().unwrap())).join(" ")
    };
    let expected = "cluster_founded ".to_owned()
        + &"token_created ".repeat(71)
        + "job_cancelled token_created token_revoked";
    assert_eq!(actions(&log, "admin"), expected);
    assert!(log.is_sorted_by_key(|entry| time(&entry["at"])));
    assert!(!cluster.ok("audit --json").contains(ana.token()));

    cluster.restart_from_snapshots();
    assert!(cluster.list("audit") == log);
    assert_eq!(ana.list("audit"), cluster.list("audit --user ana"));
    assert_eq!(actions(&ana.list("audit"), "admin"), "");
    ana.output("audit --user admin").refused(&["admin"]);
    assert_eq!(column(&cluster, "audit --since 1h", "action").len(), log.len());
    assert!(cluster.list("audit --until 1h").is_empty());

    restore_to_empty_servers(&mut cluster);
    let restored = cluster.list("audit");
    assert!(restored.starts_with(&log));
    assert!(actions(&restored, "admin").ends_with("cluster_restored"));
}

#[test]
fn a_request_id_belongs_to_its_caller() {
    let cluster = Cluster::start(1, "");
    let [ana, bo] = ["ana", "bo"].map(|name| cluster.user(name));
    let runtime = Runtime::new().unwrap();
    let grpc = runtime.block_on(AllotClient::connect(format!("http://{}", cluster.address("s1")))).unwrap();
    let submit_as = |user: &Client| {
        let spec = Some((&spec("command = ['true']")).into());
        let mut request =
            tonic::Request::new(proto::SubmitRequest { request_id: vec![7; 16], spec, owner: None });
        request.metadata_mut().insert("authorization", format!("Bearer {}", user.token()).parse().unwrap());
        runtime.block_on(grpc.clone().submit(request)).unwrap().into_inner().id
    };
    assert_eq!([&ana, &bo, &ana, &bo].map(submit_as), [1, 2, 1, 2]);
    assert_eq!(cluster.status(2)["user"], "bo");
}

#[test]
#[ignore = "needs the previous release"]
fn usage_that_an_old_server_would_get_wrong_is_refused() {
    let previous = fs::canonicalize(std::env::var("ALLOT_PREVIOUS_BINARY").unwrap()).unwrap();
    let cluster = Cluster::start_with(Client::new().with_binary(&previous), 1, "").with_agents(1, 1);
    cluster.run("", "sleep 0.01").ok();
    let new = cluster.with_binary(crate::harness::BINARY.as_ref());
    assert_eq!(new.list("usage --since 1h --by user")[0]["user"], "admin");
    for flags in ["--since 2020-01-01", "--until 1h", "--by label:team", "--user ana", "--label team=red"] {
        new.output(&format!("usage {flags}")).refused(&["needs cluster version 2"]);
    }
    new.output("history").refused(&["too old"]);
}

/// `ALLOT_TEST_JOBS` sets the number of other jobs.
#[test]
#[ignore = "runs 100,000 jobs"]
fn a_job_outlives_its_node_many_other_jobs_a_restart_and_a_restore() {
    let others: u64 = std::env::var("ALLOT_TEST_JOBS").map_or(100_000, |jobs| jobs.parse().unwrap());
    let flags = format!("--snapshot-after 32Mi --keep-jobs-for 1s {}", Cluster::SHORT_NODE_TIMEOUT);
    let mut cluster = Cluster::start(3, &flags).with_agents(1, 2);
    let ana = cluster.user("ana");
    // The first task's log travels with its exit, and the second's is too long for that.
    let script = "seq $((1 + ALLOT_TASK_INDEX * 200000)); echo warned >&2; seq 1000 > out";
    let job = submit(&ana, "--key first --label project=atlas -n 2 --output out", script);
    ana.wait(job);
    let whole = Results::of(&ana, job);
    assert_eq!(whole.logs, ["1\nwarned\n".into(), cluster.home.sh("seq 200001; echo warned")]);
    assert_eq!(whole.outputs, cluster.home.sh("seq 1000; seq 1000"));

    cluster.kill("n1");
    cluster.home.sh("rm -rf n1/data");
    cluster.await_node("n1", "lost");
    // Simulated agents share one thread, so they need the default timeout.
    for server in cluster.servers() {
        cluster.replace_flag(&server, Cluster::SHORT_NODE_TIMEOUT, "");
    }
    cluster.restart_servers();
    let target =
        allot_bench::Target { client: cluster.api(), token: cluster.token(), dir: cluster.home.root() };
    Runtime::new().unwrap().block_on(allot_bench::fill_history(&target, others, |_| {})).unwrap();
    await_empty_memory(&cluster);

    let cpu_hours = |cluster: &Cluster| column(cluster, "usage --by label:project", "cpu_hours");
    let usage = cpu_hours(&cluster);
    assert_eq!(usage.len() as u64, others.min(100) + 1);
    // The label `run` has too many values for a chunk's totals, so this report has to read the records.
    assert_eq!(column(&cluster, "usage --label run=107 --by label:project", "label:project"), ["p7"]);
    let check = |cluster: &Cluster| {
        for server in cluster.servers() {
            let ana = cluster.through(&server).with_env("ALLOT_TOKEN", ana.token());
            assert!(Results::of(&ana, job) == whole, "{server} has other results");
        }
        let states = column(cluster, "history", "state");
        assert_eq!(states.len() as u64, others + 1);
        assert!(states.iter().all(|state| state == "succeeded"));
        assert_eq!(cluster.json("status first"), whole.status);
        cluster.output("history --queue prdo").refused(&["no queue"]);

        let actions = column(cluster, "audit", "action");
        assert_eq!(actions.iter().filter(|action| *action == "job_submitted").count() as u64, others + 1);
        assert_eq!(cpu_hours(cluster), usage);
    };
    cluster.restart_from_snapshots();
    check(&cluster);
    restore_to_empty_servers(&mut cluster);
    check(&cluster);
}
