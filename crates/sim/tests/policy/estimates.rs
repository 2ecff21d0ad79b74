//! The estimated starts of the jobs that have no reservation.

use allot_model::{JobChange, JobId};

use crate::script::Cluster;

/// In seconds.
fn estimates<const N: usize>(cluster: &Cluster, jobs: [JobId; N]) -> [Option<u64>; N] {
    let all = allot_policy::estimate_starts(cluster.0.state(), cluster.0.now());
    jobs.map(|job| all.get(&job).map(|start| start.0 / 1000))
}

#[test]
fn estimates_come_true_if_tasks_run_to_their_limits() {
    let queues =
        "[queue.a]\nmax.cpu = 6\n[queue.b]\n[queue.c]\nguaranteed.cpu = 2\n[queue.d]\nmax_running_jobs = 1";
    let mut cluster = Cluster::new(queues, &["cpu=4", "cpu=4"]);
    cluster.submit(["b 2x cpu=4 limit=10m for=10m"]);
    cluster.run_for("1m");
    let jobs = cluster.submit([
        "a 1x cpu=4 limit=20m for=20m",
        "a 1x cpu=4 limit=5m for=5m",
        "b 2x cpu=4 gang limit=7m for=7m user=bo",
        "b 1x cpu=1 limit=1m for=1m after=4",
        "c 1x cpu=2 limit=3m for=3m",
        "d 1x cpu=1 limit=9m for=9m",
        "d 1x cpu=1 limit=9m for=9m",
    ]);
    let estimated = estimates(&cluster, jobs);
    cluster.run_for("1d");
    assert!(estimated.iter().all(Option::is_some), "{estimated:?}");
    assert_eq!(estimated, jobs.map(|job| cluster.start_of(job)));
}

#[test]
fn a_job_whose_wait_has_no_known_end_has_none() {
    let mut cluster = Cluster::new("queue.default.order = 'fifo'", &["cpu=4"]);
    let jobs = cluster.submit([
        "- 1x cpu=4 limit=10m",
        "- 1x cpu=4 limit=1m",
        "- 1x cpu=9 limit=1m",
        "- 1x cpu=4",
        "- 1x cpu=4 limit=1m",
    ]);
    cluster.0.change_job(jobs[1], JobChange::Hold(true)).unwrap();
    cluster.0.settle();
    assert_eq!(estimates(&cluster, jobs), [None, None, None, Some(600), None]);
}

#[test]
fn behind_more_tasks_than_are_run_ahead_the_start_is_extrapolated() {
    let mut cluster = Cluster::new("queue.default.order = 'fifo'", &["cpu=200"]);
    let [_, last] = cluster.submit(["- 1000000x cpu=1 limit=1m", "- 1x cpu=1 limit=1m"]);
    let [Some(estimate)] = estimates(&cluster, [last]) else { panic!("there is no estimate") };
    assert!(estimate.abs_diff(1_000_000 / 200 * 60) <= 60, "{estimate}");
}
