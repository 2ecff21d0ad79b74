//! Checkpoints, which carry files from one attempt to the next.

use serde_json::json;

use crate::harness::{Client, Cluster, eventually, shipped};

/// Queue `b` takes its two CPUs from queue `a` at once, and a victim has all the time that it needs.
const QUEUES: &str = "queue.root.preemption = { guarantee_timeout = '0s', grace = '1h' }\n[queue.a]\n[queue.b]\nguaranteed.cpu = 2";
const ONE_CPU: &str = "--resources cpu=1,memory=64Gi";

/// Submits a script that runs in the task's own directory.
fn submit(client: &Client, flags: &str, script: &str) -> u64 {
    let call = client.call(&format!("submit {flags} -- sh -c")).args([script]);
    call.output().ok().trim_end().parse().unwrap()
}

fn await_line(client: &Client, job: u64, line: &str) {
    let has_line = || client.output(&format!("logs {job}")).stdout.lines().any(|found| found == line);
    eventually(&format!("job {job} prints {line:?}"), has_line);
}

#[test]
fn a_checkpoint_follows_its_task_through_preemption_a_drain_and_retries() {
    let mut cluster = Cluster::with_cpus(1);
    cluster.apply_queues(QUEUES);
    let script = r#"save() { echo "$ALLOT_ATTEMPT $1" >> state/history; }
        trap 'save stopped; exit 0' TERM
        case $ALLOT_ATTEMPT in
            1|2) rm -f state/seed; touch scratch; echo "up $ALLOT_ATTEMPT"; sleep 3600 & wait;;
            3|4) save failed; exit 1;;
            *) cat state/history; ls . state;;
        esac"#;
    cluster.home.sh("mkdir state; touch state/seed; echo shipped > state/history");
    let job = submit(&cluster, "--queue a --file state --checkpoint state --retries 1 --backoff 1ms", script);

    await_line(&cluster, job, "up 1");
    // The agent that saves a checkpoint need not be the one that started its attempt.
    cluster.kill("n1");
    cluster.restart("n1");
    cluster.ok("run --queue b -- true");

    await_line(&cluster, job, "up 2");
    let node = cluster.user("n2 --node");
    cluster.add_agent_of(&node, "n2", ONE_CPU);
    cluster.ok("nodes drain n1 --deadline 0s");
    cluster.output(&format!("wait {job}")).exits(1);
    cluster.ok(&format!("retry {job} --wait"));

    let expected =
        "up 1\nup 2\nshipped\n1 stopped\n2 stopped\n3 failed\n4 failed\n.:\nstate\n\nstate:\nhistory\n";
    assert_eq!(cluster.ok(&format!("logs {job}")), expected);
    assert_eq!(cluster.task(job)["node"], "n2");
}

#[test]
fn each_task_has_its_own_checkpoint_and_a_workdir_gets_it_back_too() {
    let cluster = Cluster::with_cpus(2);
    let script = "echo $ALLOT_TASK_INDEX >> kept; [ $ALLOT_ATTEMPT = 3 ]";
    let job = submit(&cluster, "--count 2 --checkpoint kept --output kept --retries 2 --backoff 1ms", script);
    cluster.wait(job);
    cluster.ok("fetch 1");
    assert_eq!(cluster.home.sh("cat job-1/*/kept | xargs"), "0 0 0 1 1 1\n");

    cluster.run("--checkpoint step", "[ -e step ] && cat step || { echo saved > step; exit 1; }").exits(1);
    cluster.home.sh("rm step");
    cluster.ok("retry 2 --wait");
    assert_eq!(cluster.ok("logs 2"), "saved\n");
}

#[test]
#[ignore = "needs a Python with PyTorch, in ALLOT_TORCH_PYTHON"]
fn a_training_loop_that_is_preempted_twice_ends_with_the_weights_of_an_undisturbed_run() {
    let python = std::env::var("ALLOT_TORCH_PYTHON").unwrap();
    let mut cluster = Cluster::with_cpus(1);
    cluster.apply_queues(QUEUES);
    let train = |client: &Client, arguments: &str| {
        let script = shipped("tests/fixtures/pytorch/train.py");
        let flags =
            format!("--queue a --memory 4Gi --file {script} --checkpoint checkpoint.pt --output weights.txt");
        submit(client, &flags, &format!("exec {python} train.py --steps 250 {arguments}"))
    };
    let undisturbed = train(&cluster, "");
    cluster.wait(undisturbed);

    let job = train(&cluster, "--wait-at ${ALLOT_ATTEMPT}00");
    await_line(&cluster, job, "waiting at step 100");
    let first = submit(&cluster, "--queue b", "exec sleep 3600");
    cluster.await_tasks(first, 1, "running");
    cluster.add_agent("n2", ONE_CPU);
    await_line(&cluster, job, "waiting at step 200");
    assert_eq!(cluster.task(job)["node"], "n2");
    let second = submit(&cluster, "--queue b", "exec sleep 3600");
    cluster.await_tasks(second, 1, "running");
    cluster.add_agent("n3", ONE_CPU);
    cluster.wait(job);

    assert_eq!(json!([cluster.task(job)["node"], cluster.status(job)["preemptions"]]), json!(["n3", 2]));
    let log = cluster.ok(&format!("logs {job}"));
    assert!(
        log.lines().filter_map(|line| line.strip_prefix("starting at step ")).eq(["0", "100", "200"]),
        "{log}"
    );
    let [expected, found] = [undisturbed, job].map(|job| {
        cluster.ok(&format!("fetch {job}"));
        cluster.home.lines(&format!("job-{job}/0/weights.txt"))
    });
    assert!(expected.len() > 1000 && found == expected);
}
