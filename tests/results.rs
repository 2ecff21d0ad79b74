//! Outputs that must be whole, or else fail their task.

use serde_json::json;

use crate::harness::{Client, Cluster, Output, eventually, until_exists};

/// Runs `allot LINE` with a script that runs in the task's own directory.
fn with_script(client: &Client, line: &str, script: &str) -> Output {
    client.call(line).args(["--", "sh", "-c", script]).output()
}

/// Every file and link below `dir`, on one line.
fn files(client: &Client, dir: &str) -> String {
    client
        .home
        .sh(&format!("cd {dir}; find . ! -type d | cut -c 3- | LC_ALL=C sort | xargs"))
        .trim_end()
        .into()
}

fn await_file(client: &Client, name: &str) {
    eventually(&format!("{name} exists"), || client.home.path(name).exists());
}

#[test]
fn what_a_preempted_or_cancelled_task_saves_on_sigterm_can_be_fetched() {
    let cluster = Cluster::with_cpus(1);
    cluster.apply_queues(
        "queue.root.preemption = { guarantee_timeout = '0s', grace = '1h' }\n[queue.a]\n[queue.b]\nguaranteed.cpu = 1",
    );
    let home = cluster.home.root().display();
    let script = format!(
        "trap 'echo $ALLOT_ATTEMPT > ckpt; exit 0' TERM; touch {home}/up-$ALLOT_ATTEMPT; sleep 3600 & wait"
    );
    with_script(&cluster, "submit --queue a --grace 1h --output ckpt", &script).ok();
    await_file(&cluster, "up-1");
    let claimant = cluster.submit("--queue b", &until_exists("go"));
    cluster.await_tasks(claimant, 1, "running");
    cluster.output("fetch 1").exits(0).says(&["1 task yet to finish"]);
    assert_eq!(cluster.home.read("job-1/0/ckpt"), "1\n");

    cluster.home.touch("go");
    await_file(&cluster, "up-2");
    cluster.ok("cancel 1");
    cluster.await_tasks(1, 1, "cancelled");
    cluster.ok("fetch 1");
    assert_eq!(cluster.home.read("job-1/0/ckpt"), "2\n");
}

#[test]
fn a_missing_output_fails_its_task_and_its_pipeline_unless_it_is_optional() {
    let cluster = Cluster::with_cpus(3);
    let file = r#"
        [[group]]
        name = "map"
        count = 3
        command = ["sh", "-c", "[ $ALLOT_TASK_INDEX = 1 ] || echo 10 > part"]
        outputs = ["part"]
        [[group]]
        name = "sum"
        command = ["sh", "-c", "cat map/*/part"]
        outputs_of = "map""#;
    cluster.home.write("job.toml", file);
    cluster.output("run job.toml").exits(1).says(&[r#"the output "part" matched nothing"#]);
    let tasks = cluster.tasks(1);
    assert_eq!(json!([tasks[1]["state"], tasks[1]["reason"]]), json!(["failed", "output_missing"]));
    assert_eq!(cluster.status(1)["tasks"]["succeeded"], 2);

    cluster.output("run --output *.csv -- touch result.txt").exits(1);
    cluster.ok("run --output result --optional-output core.* -- touch result");
    assert_eq!(cluster.list("fetch 3")[0]["missing"], json!([]));
    assert_eq!(files(&cluster, "job-3"), "0/result");
}

#[test]
fn an_odd_entry_costs_only_itself_and_is_named() {
    let cluster = Cluster::with_cpus(1);
    let _socket = std::os::unix::net::UnixListener::bind(cluster.home.path("socket")).unwrap();
    let script = r#"mkdir out; cd out; echo kept > kept; ln -s kept link; mv ../socket .; mkfifo pipe
        ln -s nowhere dangling; ln -s /etc/passwd outside; ln -s loop loop; echo odd > "$(printf 'a\n\377')""#;
    let odd = ["out/socket", "out/pipe", "out/dangling", "out/outside", "out/loop"];
    cluster.run("--output out", script).exits(0).says(&odd);
    let fetched = cluster.output("fetch 1 --json").says(&odd).json();
    assert_eq!(fetched[0]["left_out"].as_array().unwrap().len(), odd.len());
    assert_eq!(cluster.home.sh("cat job-1/0/out/*"), "odd\nkept\nkept\n");

    // A file's contents are a result, so their loss fails the task. The other files are still saved.
    let script = "mkdir out; echo kept > out/kept; truncate -s 65G out/huge";
    with_script(&cluster, "run --output out", script).exits(1).says(&["out/huge"]);
    assert_eq!(cluster.task(2)["reason"], "outputs_not_saved");
    cluster.output("fetch 2").exits(1).says(&["out/huge"]);
    assert_eq!(files(&cluster, "job-2"), "0/out/kept");
}

#[test]
fn fetch_replaces_only_what_it_wrote_unless_it_is_forced() {
    let cluster = Cluster::with_cpus(2);
    with_script(&cluster, "run --count 2 --output *.txt", "echo first > a.txt; touch old.txt").ok();
    with_script(&cluster, "run --output *.txt", "echo second > a.txt").ok();
    let cases = [
        ("mkdir 1; echo mine > 1/cat.jpg", "data/1/cat.jpg"),
        ("mkdir 1; echo mine > 1/a.txt", "data/1/a.txt"),
        ("echo mine > 1", "data/1"),
        ("mkdir empty; ln -s empty 1", "data/1"),
    ];
    for (make, named) in cases {
        cluster.home.sh(&format!("rm -rf data; mkdir data; cd data; {make}"));
        let look = || cluster.home.sh("find data | sort; grep -r mine data || true");
        let before = look();
        cluster.output("fetch 1 data").refused(&[named, "--force"]);
        assert_eq!(look(), before);
    }
    cluster.ok("fetch 1 data --force");
    cluster.ok("fetch 1 data");
    assert_eq!(files(&cluster, "data"), "0/a.txt 0/old.txt 1/a.txt 1/old.txt");

    // A copy has no record, like a directory that release 0.1 fetched.
    cluster.home.sh("cp -r data copy");
    cluster.ok("fetch 1 copy");
    cluster.home.sh("cp -p copy/0/a.txt time; echo FIRST > copy/0/a.txt; touch -r time copy/0/a.txt");
    cluster.output("fetch 1 copy").refused(&["copy/0/a.txt"]);

    cluster.output("fetch 2 data").exits(0).says(&["an earlier fetch left 1 folder", "data/1"]);
    assert_eq!(files(&cluster, "data"), "0/a.txt 1/a.txt 1/old.txt");
    assert_eq!(cluster.home.read("data/0/a.txt"), "second\n");
}

#[test]
fn shipped_and_fetched_folders_keep_the_times_that_make_compares() {
    let cluster = Cluster::with_cpus(1);
    // The target `a` is newer than its source by a nanosecond, and comes before it by name.
    cluster.home.sh("mkdir -p project/sub; cd project; touch -d '2020-01-01 00:00:00.000000002' a
        touch -d '2020-01-01 00:00:00.000000001' z sub; touch -d 2019-01-01 out-of-date");
    let times = "cd project; stat -c '%n %.9Y' *";
    let before = cluster.home.sh(times);
    assert_eq!(with_script(&cluster, "run --file project --output project", times).ok(), before);
    cluster.ok("fetch 1");
    assert_eq!(cluster.home.sh(&format!("cd job-1/0; {times}")), before);
}

#[test]
fn a_file_that_was_in_the_workdir_before_is_no_output() {
    let cluster = Cluster::with_cpus(1);
    cluster.run("--output result", "echo same > result; mkdir out; touch out/old").ok();
    cluster.run("--output result", "true").exits(1).says(&["result", "the task did not write it"]);
    assert_eq!(cluster.task(2)["reason"], "output_missing");
    cluster.output("fetch 2").exits(1);
    assert_eq!(files(&cluster, "job-2"), "");

    cluster.run("--output result --output out", "echo same > result; touch out/new").ok();
    cluster.output("fetch 3").exits(0).says(&["out/old"]);
    assert_eq!(files(&cluster, "job-3"), "0/out/new 0/result");

    let half_written = "[ $ALLOT_ATTEMPT = 2 ] || { echo half > partial; exit 1; }";
    cluster.run("--output partial --retries 1 --backoff 1ms", half_written).exits(1);
    assert_eq!(cluster.task(4)["reason"], "output_missing");
}

#[test]
fn what_an_interrupted_attempt_wrote_in_the_workdir_counts_for_the_next() {
    let cluster = Cluster::with_cpus(1);
    let job = cluster.submit("--output done", "[ -e done ] || { echo whole > done; exec sleep 3600; }");
    eventually("it is written", || cluster.home.read("done") == "whole\n");
    cluster.ok("nodes drain n1 --deadline 0s --wait");
    cluster.ok("nodes resume n1");
    cluster.wait(job);
    cluster.ok("fetch 1");
    assert_eq!(cluster.home.read("job-1/0/done"), "whole\n");
}

#[test]
fn outputs_wait_on_the_node_while_the_store_is_down_or_full() {
    let mut cluster = Cluster::start(1, "--cache-limit 4Mi").with_agents(1, 1);
    let home = cluster.home.root().display().to_string();
    let gate = until_exists(&format!("{home}/go"));
    let script = format!("touch {home}/up; {gate}; head -c 2M /dev/urandom | tee result > {home}/copy");
    with_script(&cluster, "submit --output result", &script).ok();
    cluster.home.sh("head -c 3M /dev/urandom > filler");
    let filler = cluster.ok("cache put filler");
    await_file(&cluster, "up");
    cluster.kill("s1");
    cluster.home.touch("go");
    await_file(&cluster, "copy");
    cluster.restart("s1");

    let is_waiting = || cluster.output("logs 1").stderr.contains("can be stored: the ");
    eventually("the task says that it waits for space", is_waiting);
    assert_eq!(cluster.task(1)["state"], "running");
    cluster.kill("n1");
    cluster.ok(&format!("cache rm {filler}"));
    cluster.restart("n1");
    cluster.wait(1);
    cluster.ok("fetch 1");
    cluster.home.sh("cmp copy job-1/0/result");
    assert_eq!(cluster.task(1)["attempt"], 1);
}

#[test]
fn a_cancelled_tasks_files_wait_for_space_unless_it_is_cancelled_with_no_grace() {
    let cluster = Cluster::start(1, "--cache-limit 4Mi").with_agents(1, 2);
    cluster.home.sh("head -c 3M /dev/urandom > filler");
    let filler = cluster.ok("cache put filler");
    let home = cluster.home.root().display();
    let script = format!(
        "trap 'head -c 2M /dev/zero > result; exit 0' TERM; touch {home}/up-$ALLOT_JOB_ID; sleep 3600 & wait"
    );
    for job in [1, 2] {
        with_script(&cluster, "submit --grace 1h --output result", &script).ok();
        await_file(&cluster, &format!("up-{job}"));
        cluster.ok(&format!("cancel {job}"));
        let is_waiting = || cluster.output(&format!("logs {job}")).stderr.contains("can be stored: the ");
        eventually("the task says that it waits for space", is_waiting);
    }
    cluster.ok("cancel 2 --grace 0s");
    cluster.await_tasks(2, 1, "cancelled");
    cluster.output("logs 2").says(&["cannot save the outputs"]);
    cluster.output("fetch 2").refused(&["task 0: it left no outputs"]);

    cluster.ok(&format!("cache rm {filler}"));
    cluster.await_tasks(1, 1, "cancelled");
    cluster.ok("fetch 1");
    assert_eq!(cluster.home.sh("wc -c < job-1/0/result").trim(), (2 << 20).to_string());
}

#[test]
fn a_task_whose_transfer_plan_is_damaged_or_gone_fails() {
    let mut cluster = Cluster::with_cpus(2);
    let script = format!("touch up-$ALLOT_JOB_ID; {}; touch result-$ALLOT_JOB_ID", until_exists("go"));
    let jobs = [1, 2].map(|job| cluster.submit(&format!("--output result-{job}"), &script));
    jobs.iter().for_each(|job| await_file(&cluster, &format!("up-{job}")));
    cluster.kill("n1");
    cluster.home.sh("set -- n1/data/transfers/*; for plan in $1/plan*; do echo x > $plan; done; rm -r $2");
    cluster.home.touch("go");
    cluster.restart("n1");
    for job in jobs {
        cluster.output(&format!("wait {job}")).exits(1);
        assert_eq!(cluster.task(job)["reason"], "outputs_not_saved");
        cluster.output(&format!("logs {job}")).says(&["transfer plan cannot be read"]);
    }
}
