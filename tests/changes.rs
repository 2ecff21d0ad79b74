//! Changing jobs that have been submitted.

use std::process::Command;

use crate::harness::{Cluster, eventually, until_exists};

#[test]
fn a_retry_may_have_more_time_and_memory() {
    let cluster = Cluster::with_cpus(2);
    cluster.run("--count 2 --time-limit 100ms", "[ $ALLOT_ATTEMPT = 2 ] || sleep 3600").exits(1);
    cluster.output("retry 1 --task 1 --time-limit 1h --memory 300Mi --wait").exits(1);
    let states = Vec::from_iter(cluster.tasks(1).iter().map(|task| task["state"].clone()));
    assert_eq!(states, ["failed", "succeeded"]);
    assert_eq!(cluster.status(1)["groups"][0]["request"]["memory"], 300 << 20);
    cluster.output("retry 1 --task 2").refused(&["no task 2"]);
    cluster.output("retry 1 --memory 100Ti").says(&["warning", "100Ti"]).ok();
}

#[test]
fn a_held_job_is_moved_grown_and_released() {
    let cluster = Cluster::with_cpus(1);
    cluster.apply_queues("[queue.default]\n[queue.other]");
    let blocker = cluster.submit("", &until_exists("go"));
    cluster.await_tasks(blocker, 1, "running");
    let job = cluster.submit("--count 2", "echo $ALLOT_TASK_INDEX/$ALLOT_TASK_COUNT >> ran");
    cluster.ok(&format!("hold {job}"));
    cluster.output(&format!("update {blocker} --queue other")).refused(&["while none of those tasks runs"]);
    cluster.home.touch("go");
    cluster.run("", "true").ok();
    assert!(cluster.ok(&format!("why {job}")).contains("allot release"));
    cluster.ok(&format!("update {job} --queue other --count 4 --priority -2"));
    cluster.ok(&format!("cancel {job} --task 1"));
    let status = cluster.status(job);
    assert!(
        status["held"] == true && status["queue"] == "root.other" && status["priority"] == -2,
        "{status}"
    );
    cluster.ok(&format!("release {job}"));
    cluster.await_tasks(job, 3, "succeeded");
    assert_eq!(cluster.home.lines("ran"), ["0/4", "2/4", "3/4"]);
    cluster.assert_idle();
}

#[test]
fn a_new_time_limit_reaches_a_running_task() {
    let cluster = Cluster::with_cpus(1);
    let job = cluster.submit("--time-limit 1h", "echo $$ > pid; exec sleep 3600");
    cluster.home.pid("pid");
    cluster.ok(&format!("update {job} --time-limit 10ms"));
    cluster.output(&format!("wait {job}")).exits(1);
    assert_eq!(cluster.task(job)["reason"], "timed_out");
}

#[test]
fn filters_choose_jobs_and_cancel_asks_on_a_terminal() {
    let cluster = Cluster::start(1, "");
    let ana = cluster.user("ana");
    let bob = cluster.user("bob");
    for (user, name) in [(&ana, "train-a"), (&ana, "train-b"), (&ana, "etl"), (&bob, "train-c")] {
        user.submit(&format!("--name {name}"), "true");
    }
    let ids = |filters: &str| {
        Vec::from_iter(ana.list(&format!("jobs {filters}")).iter().map(|job| job["id"].as_u64().unwrap()))
    };
    assert_eq!(
        [ids("--name train-*"), ids("--user bob --queue default"), ids("--state failed")],
        [vec![1, 2, 4], vec![4], vec![]]
    );

    // `script` gives the command a terminal.
    let answer = |word: &str| {
        let line = format!(
            "echo {word} | script -qec \"{} cancel --name 'train-*'\" /dev/null",
            env!("CARGO_BIN_EXE_allot")
        );
        ana.call_through(Command::new("sh"), "-c").args([line]).output()
    };
    assert!(answer("n").exits(1).stdout.contains("Cancel 2 jobs?"));
    assert_eq!(ids("--state waiting").len(), 4);
    assert!(answer("y").ok().contains("cancelled job 2 (train-b of ana)"));
    assert_eq!(ids("--state waiting"), [3, 4]);
    cluster.output("cancel --queue default").says(&["cancelled job 3", "cancelled job 4"]).ok();
    cluster.output("cancel").refused(&["JOB"]);
}

#[test]
fn a_drain_has_a_reason() {
    let cluster = Cluster::with_cpus(1);
    cluster.call("nodes drain n1 --reason").args(["new disk"]).output().ok();
    eventually("it is drained", || cluster.ok("nodes").contains("drained (new disk)"));
    assert!(cluster.ok("events").contains("n1: new disk"));
}

#[test]
fn a_retry_names_the_followers_that_it_cannot_revive() {
    let cluster = Cluster::with_cpus(1);
    let first = cluster.submit("", "[ $ALLOT_ATTEMPT = 2 ] && sleep 3600");
    let revived = cluster.submit(&format!("--after {first}"), "true");
    let followers = [(first, "a"), (revived, "b")].map(|(on, key)| {
        let follower = cluster.submit(&format!("--after {on} --key {key}"), "true");
        eventually("the follower gives up", || cluster.status(follower)["state"] == "cancelled");
        // A job cannot become live again once a newer one has its key.
        cluster.submit(&format!("--key {key}"), "true");
        format!("job {follower} gave up on job {on}")
    });
    cluster.output(&format!("retry {first}")).says(&[&followers[0], &followers[1], "has passed to job"]).ok();
    assert_eq!(cluster.status(revived)["state"], "waiting");
}
