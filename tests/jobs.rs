//! What a job's flags and files do.

use serde_json::json;

use crate::harness::{Cluster, Signal, eventually, is_alive, until_exists};

#[test]
fn run_prints_the_output_and_exits_with_the_code() {
    let cluster = Cluster::with_cpus(1);
    let run = cluster.call("run -- sh -c").args(["echo hi; exit 7"]).output().exits(7);
    assert_eq!(run.stdout, "hi\n");

    let run = cluster.run("", "printf out; printf err >&2").exits(0);
    assert_eq!((&*run.stdout, &*run.stderr), ("out", "err"));
    cluster.run("", "kill -9 $$").exits(137).says(&["signal 9"]);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_sweep_checksums_two_hundred_files_and_logs_shows_each_result() {
    let cluster = Cluster::start(3, "").with_agents(2, 4);
    let files: Vec<_> = (0..200).map(|index| format!("input-{index}")).collect();
    for file in &files {
        cluster.home.write(file, &file.repeat(100));
    }
    let sums = std::process::Command::new("cksum").args(&files).current_dir(cluster.home.root()).output();
    let sums = String::from_utf8(sums.unwrap().stdout).unwrap();
    let sums: Vec<_> = sums.lines().collect();

    let job = cluster.submit("--count 200", "cksum input-$ALLOT_TASK_INDEX");
    cluster.wait(job);

    let logs = cluster.ok(&format!("logs {job}"));
    let labelled: Vec<_> = (0..200).map(|index| format!("[{index}] {}", sums[index])).collect();
    let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(logs.lines().map(words).collect::<Vec<_>>(), labelled);
    assert_eq!(cluster.ok(&format!("logs {job} --task 137")).trim_end(), sums[137]);
    cluster.assert_idle();
}

#[test]
fn arguments_reach_the_task_exactly() {
    let cluster = Cluster::with_cpus(1);
    let arguments =
        ["two words", "", "$HOME", "*", "'\"\\", "a;b|c", "--json", "--", "-h", "line\nbreak", " é✓ "];
    let printed = cluster.call("run -- printf <%s>").args(arguments).output().ok();
    assert_eq!(printed, arguments.map(|argument| format!("<{argument}>")).concat());
}

#[test]
fn a_task_gets_its_own_variables_and_none_of_the_clients_or_the_agents() {
    let cluster = Cluster::with_cpus(2);
    let client = cluster.with_env("PRIVATE", "1");
    client.ok("run --key shown --count 2 --env COLOUR=a=b,c --env EMPTY= -- env");
    let printed = cluster.ok("logs shown --task 1");
    let variables: Vec<_> = printed.lines().collect();

    let status = cluster.json("status shown");
    for expected in [
        &format!("ALLOT_JOB_ID={}", status["id"]),
        &format!("ALLOT_GROUP={}", status["groups"][0]["name"].as_str().unwrap()),
        "ALLOT_TASK_INDEX=1",
        "ALLOT_TASK_COUNT=2",
        "ALLOT_ATTEMPT=1",
        "ALLOT_NODE=n1",
        "COLOUR=a=b,c",
        "EMPTY=",
    ] {
        assert!(variables.contains(&expected), "no {expected} in {variables:?}");
    }
    assert!(!printed.contains("PRIVATE") && !printed.contains(cluster.token()), "{printed}");
}

#[test]
fn a_task_may_have_huge_pages_although_the_agent_has_none() {
    let own = std::fs::read_to_string("/proc/self/status").unwrap();
    let own = own.lines().find(|line| line.starts_with("THP_enabled")).unwrap();
    assert_eq!(Cluster::with_cpus(1).ok("run -- grep THP_enabled /proc/self/status").trim_end(), own);
}

#[test]
fn each_task_starts_in_an_empty_directory_of_its_own() {
    let cluster = Cluster::with_cpus(1);
    let script = "ls -A | wc -l; touch left-behind";
    let printed = cluster.call("run --count 3 -- sh -c").args([script]).output().ok();
    let counts: Vec<_> = printed.lines().map(|line| line.split_whitespace().last().unwrap()).collect();
    assert_eq!(counts, ["0", "0", "0"]);
    assert!(!cluster.home.path("left-behind").exists());
}

#[test]
fn a_file_describes_several_groups_and_flags_override_it() {
    let cluster = Cluster::with_cpus(4);
    cluster.home.write(
        "job.toml",
        r#"
        key = "pair"
        env = { WHO = "file" }

        [[group]]
        name = "map"
        count = 2
        command = ["sh", "-c", "echo $ALLOT_GROUP $ALLOT_TASK_INDEX/$ALLOT_TASK_COUNT $WHO"]

        [[group]]
        name = "reduce"
        command = ["echo", "done"]
        "#,
    );
    cluster.ok("run --env WHO=flag job.toml");
    assert_eq!(cluster.ok("logs pair --task map.1"), "map 1/2 flag\n");
    assert_eq!(cluster.ok("logs pair --task reduce.0"), "done\n");
    assert_eq!(cluster.json("status pair")["tasks"]["succeeded"], 3);
}

#[test]
fn a_failed_task_is_retried_until_it_succeeds_or_has_no_retries_left() {
    let cluster = Cluster::with_cpus(1);
    let script = "echo try $ALLOT_ATTEMPT; [ $ALLOT_ATTEMPT = 3 ] || exit 4";
    assert_eq!(cluster.run("--retries 5 --backoff 10ms", script).ok(), "try 1\ntry 2\ntry 3\n");

    let run = cluster.run("--retries 1 --backoff 10ms", script).exits(4).says(&["2 attempts"]);
    assert_eq!(run.stdout, "try 1\ntry 2\n");
}

#[test]
fn a_task_that_is_backing_off_uses_no_resources() {
    let cluster = Cluster::with_cpus(1);
    let job = cluster.submit("--retries 1 --backoff 5m", "exit 1");
    eventually("it has failed once", || cluster.events("task_ended").len() == 1);
    cluster.run("", "true").ok();
    let task = cluster.task(job);
    assert_eq!((&task["state"], &task["attempt"]), (&json!("waiting"), &json!(1)));
}

#[test]
fn a_job_with_one_failed_task_fails_and_says_why() {
    let cluster = Cluster::with_cpus(4);
    let job = cluster.submit("--count 4", "[ $ALLOT_TASK_INDEX != 2 ] || { echo no disk >&2; exit 9; }");
    let fine = cluster.submit("", "true");
    cluster.output(&format!("wait {fine} {job}")).exits(1).says(&["task 2", "code 9", "no disk"]);

    assert_eq!(cluster.status(job)["tasks"]["succeeded"], 3);
    let [failed] = cluster.list(&format!("tasks {job} --state failed")).try_into().unwrap();
    assert_eq!((&failed["index"], &failed["exit_code"]), (&json!(2), &json!(9)));
}

#[test]
fn a_task_is_stopped_at_its_time_limit() {
    let cluster = Cluster::with_cpus(1);
    cluster.output("run --key slow --time-limit 200ms -- sleep 3600").exits(124).says(&["timed out"]);
    assert_eq!(cluster.list("tasks slow")[0]["reason"], "timed_out");
    cluster.assert_idle();
}

#[test]
fn a_key_is_unique_among_live_jobs_and_names_the_newest() {
    let cluster = Cluster::with_cpus(2);
    let first = cluster.submit("--key nightly", &until_exists("go"));
    cluster.output("submit --key nightly -- true").refused(&["nightly"]);
    cluster.output("submit --key 123 -- true").refused(&["digits"]);
    assert_eq!(cluster.json("status nightly")["id"], first);

    cluster.home.touch("go");
    cluster.ok("wait nightly");
    let second = cluster.submit("--key nightly", "true");
    assert_ne!(first, second);
    assert_eq!(cluster.json("status nightly")["id"], second);
}

#[test]
fn higher_priorities_start_first_and_tasks_in_order_of_index() {
    let mut cluster = Cluster::start(1, "");
    let jobs = [("usual", 0), ("low", -5), ("high", 10)].map(|(name, priority)| {
        let script = format!("echo {name}$ALLOT_TASK_INDEX >> order");
        cluster.submit(&format!("--count 2 --priority {priority}"), &script)
    });
    cluster.add_agent("n1", "--resources cpu=1,memory=1Gi");
    for job in jobs {
        cluster.wait(job);
    }
    assert_eq!(cluster.home.lines("order"), ["high0", "high1", "usual0", "usual1", "low0", "low1"]);
}

#[test]
fn cancel_stops_running_tasks_and_drops_waiting_ones() {
    let cluster = Cluster::with_cpus(2);
    let script = "trap 'echo term >> seen; exit 1' TERM; echo up >> seen; while :; do sleep 0.05; done";
    let job = cluster.submit("--count 5 --retries 3 --grace 1h", script);
    eventually("two tasks are up", || cluster.home.lines("seen").len() == 2);

    cluster.ok(&format!("cancel {job}"));
    cluster.output(&format!("wait {job}")).exits(1).says(&["cancelled"]);
    assert_eq!(cluster.home.lines("seen"), ["up", "up", "term", "term"]);
    assert_eq!(cluster.status(job)["tasks"]["cancelled"], 5);
    cluster.output(&format!("cancel {job}")).exits(0).says(&["already finished"]);
    cluster.assert_idle();
}

#[test]
fn interrupting_run_cancels_its_job() {
    let cluster = Cluster::with_cpus(1);
    for (signal, code) in [(Signal::INT, 130), (Signal::TERM, 143), (Signal::HUP, 129)] {
        let script = format!("echo $$ > pid{code}; exec sleep 3600");
        let mut run = cluster.call("run --key held").sh(&script).spawn();
        let task = cluster.home.pid(&format!("pid{code}"));
        run.signal(signal);
        run.finish().exits(code);
        assert_eq!(cluster.json("status held")["state"], "cancelled");
        assert!(!is_alive(task));
    }
}

#[test]
fn a_million_tasks_are_accepted_and_cancelled_as_one() {
    let cluster = Cluster::with_cpus(2);
    let job = cluster.submit("--count 1000000", "exec sleep 3600");
    cluster.await_tasks(job, 2, "running");
    assert_eq!(cluster.status(job)["tasks"]["waiting"], 999_998);
    cluster.ok(&format!("cancel {job}"));
    cluster.await_tasks(job, 1_000_000, "cancelled");
}

#[test]
fn finished_jobs_and_their_directories_are_cleaned_up() {
    let mut cluster = Cluster::start(1, "--keep-jobs-for 1s");
    cluster.add_agent("n1", "--resources cpu=2,memory=1Gi --keep-tasks-for 1s");
    let live = cluster.submit("", "exec sleep 3600");
    cluster.call("submit -- sh -c").args(["pwd > $HOME/where; touch result"]).output().ok();

    eventually("the task has run", || cluster.home.read("where").ends_with('\n'));
    let directory = std::path::PathBuf::from(cluster.home.read("where").trim_end());
    eventually("its directory is removed", || !directory.exists());
    eventually("its job is forgotten", || cluster.list("jobs --all").len() == 1);
    assert_eq!(cluster.status(live)["state"], "running");
}

#[test]
fn a_job_with_no_rerun_is_not_told_to_retry() {
    let cluster = Cluster::with_cpus(2);
    for (flags, is_told) in [("", true), ("--no-rerun", false)] {
        let output = cluster.output(&format!("run --count 2 {flags} -- false"));
        assert!(output.stderr.contains("--failed"), "{}", output.stderr);
        assert_eq!(output.stderr.contains("allot retry"), is_told);
    }
}

#[test]
fn a_spec_has_the_labels_that_were_given_and_not_those_that_allot_set() {
    let cluster = Cluster::start(1, "");
    let labels = String::from_iter((0..16).map(|number| format!(" --label k{number}=v")));
    let flags =
        format!("{labels} --keep 7d --optional-output a --checkpoint b --workdir . --on-disconnect continue");
    cluster
        .call("schedule add often --cron")
        .args(["* * * * * *"])
        .args(flags.split_whitespace())
        .args(["--", "true"])
        .output()
        .ok();
    eventually("it has fired", || !cluster.list("jobs").is_empty());
    cluster.ok("schedule rm often");
    assert_eq!(cluster.status(1)["labels"]["schedule"], "often");
    let spec = cluster.ok("status 1 --spec");
    for line in [
        r#"labels.k15 = "v""#,
        r#"keep = "7days""#,
        r#"optional_outputs = ["a"]"#,
        r#"checkpoints = ["b"]"#,
        r#"on_disconnect = "continue""#,
    ] {
        assert!(spec.lines().any(|own| own == line), "no {line} in\n{spec}");
    }
    cluster.home.write("again.toml", &spec);
    let again = cluster.ok("submit again.toml");
    assert_eq!(cluster.ok(&format!("status {again} --spec")), spec);
}

#[test]
fn a_schedule_may_wait_for_a_job_that_has_left_memory() {
    let cluster = Cluster::start(1, "--keep-jobs-for 1s").with_agents(1, 1);
    cluster.run("", "true").ok();
    eventually("no job is in memory", || cluster.list("jobs --all").is_empty());
    cluster.call("schedule add often --after 1 --cron").args(["* * * * * *"]).sh("touch ran").output().ok();
    eventually("a run has started", || cluster.home.path("ran").exists());
}
