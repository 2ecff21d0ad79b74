//! Commands that name millions of tasks, and what a retry does to the jobs that follow.

use crate::harness::{Cluster, eventually, until_exists};

#[test]
fn a_server_cancels_and_retries_millions_of_tasks_in_little_memory_and_restarts() {
    let mut cluster = Cluster::start(1, "");
    let job = cluster.submit("--count 5000000", "true");
    for (command, state) in [("cancel", "cancelled"), ("retry", "waiting")] {
        cluster.output(&format!("{command} {job} --task 0-4999999")).says(&["5000000 tasks"]).ok();
        assert_eq!(cluster.status(job)["tasks"][state], 5_000_000);
    }
    cluster.restart_servers();
    cluster.ok(&format!("cancel {job} --task 1-4999998"));
    let waiting = cluster.list(&format!("tasks {job} --state waiting"));
    assert_eq!(Vec::from_iter(waiting.iter().map(|task| task["index"].clone())), [0, 4_999_999]);

    let status = std::fs::read_to_string(format!("/proc/{}/status", cluster.pid("s1"))).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).unwrap();
    assert!(peak.trim().parse::<u64>().unwrap() < 256 << 10, "the server took {peak} KiB");

    cluster.add_agent("n1", "--resources cpu=2,memory=64Gi");
    cluster.await_tasks(job, 2, "succeeded");
}

#[test]
fn a_job_that_is_retried_under_a_limit_of_one_finishes_and_so_does_its_running_follower() {
    let cluster = Cluster::with_cpus(4);
    cluster.apply_queues("queue.default.max_running_jobs = 1");
    let first = cluster.submit("--count 2", "[ $ALLOT_TASK_INDEX = 0 ] || [ $ALLOT_ATTEMPT = 2 ]");
    let follower = cluster.submit(&format!("--count 2 --after-each {first}"), &until_exists("go"));
    cluster.await_tasks(follower, 1, "running");
    cluster.ok(&format!("retry {first}"));
    cluster.home.touch("go");
    cluster.wait(first);
    cluster.wait(follower);
}

#[test]
fn a_follower_that_summed_partial_results_runs_again_even_from_the_history() {
    let cluster = Cluster::start(1, "--keep-jobs-for 1s").with_agents(1, 4);
    let script = "[ $ALLOT_TASK_INDEX != 1 ] || [ $ALLOT_ATTEMPT = 2 ] && echo 10 > part$ALLOT_TASK_INDEX";
    let parts = cluster.submit("--count 3", script);
    let script = format!("{}; cat part? | awk '{{ sum += $1 }} END {{ print sum }}'", until_exists("go"));
    let sum = cluster.submit(&format!("--after-any {parts}"), &script);
    cluster.await_tasks(sum, 1, "running");
    cluster.output(&format!("retry {parts}")).refused(&["job 2 has used results", "wait until it ends"]);

    cluster.home.touch("go");
    cluster.wait(sum);
    assert_eq!(cluster.ok(&format!("logs {sum}")), "20\n");
    eventually("no job is in memory", || cluster.list("jobs --all").is_empty());
    cluster.output(&format!("retry {parts}")).says(&["job 2 had used the earlier results"]).ok();
    cluster.wait(sum);
    assert_eq!(cluster.ok(&format!("logs {sum} --attempt 2")), "30\n");
}
