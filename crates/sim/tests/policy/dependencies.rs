//! Jobs that wait for jobs, and groups that wait for groups.

use allot_model::Progress::{Cancelled, Failed, Running, Succeeded, Waiting};
use allot_model::{End, JobId};

use crate::script::Cluster;

#[test]
fn each_condition_is_met_or_ends_the_job_whether_it_is_set_before_or_after() {
    for (end, expected) in [
        (End::Exited(0), [Running, Cancelled, Running]),
        (End::Exited(1), [Cancelled, Running, Running]),
        (End::Cancelled, [Cancelled, Cancelled, Running]),
    ] {
        let mut cluster = Cluster::new("", &["cpu=8"]);
        let followers = ["- 1x cpu=1 after=1", "- 1x cpu=1 after_failure=1", "- 1x cpu=1 after_any=1"];
        let [first] = cluster.submit(["- 1x cpu=1"]);
        let early = cluster.submit(followers);
        assert_eq!(early.map(|job| cluster.progress(job)), [Waiting; 3]);
        assert_eq!(
            (cluster.share("default"), cluster.says(early[1], "dependency")),
            ("cpu=1".into(), "it waits for job 1 to fail".into())
        );
        cluster.end(first, 0, end);
        let late = cluster.submit(followers);
        assert_eq!([early, late].map(|jobs| jobs.map(|job| cluster.progress(job))), [expected; 2]);
    }
}

#[test]
fn a_failure_ends_a_long_chain_with_the_reason() {
    let mut cluster = Cluster::new("", &["cpu=1"]);
    let [first] = cluster.submit(["- 1x cpu=1"]);
    (1..5000).for_each(|before| _ = cluster.enqueue(&format!("- 1x cpu=1 after={before}")));
    cluster.end(first, 0, End::Exited(1));
    assert_eq!(cluster.0.state().jobs().live_count(), 0);
    assert!(cluster.job(JobId(2)).summary().reason.unwrap().ends_with("job 1 to succeed, and that failed"));
    assert_eq!(cluster.tasks(JobId(5000))[0].end, Some(End::DependencyNotMet));
}

#[test]
fn a_job_that_waits_takes_no_place_under_a_limit_on_jobs() {
    let mut cluster = Cluster::new("queue.default.max_running_jobs = 1", &["cpu=8"]);
    let jobs =
        cluster.submit(["- 1x cpu=1 for=5s", "- 1x cpu=1 for=5s after=1 priority=9", "- 1x cpu=1 for=5s"]);
    cluster.run_for("1m");
    assert_eq!(jobs.map(|job| cluster.start_of(job)), [Some(0), Some(5), Some(10)]);
}

#[test]
fn groups_follow_each_other_and_one_that_is_skipped_does_not_spoil_the_job() {
    let file = "[[group]]\nname = 'map'\ncount = 2\n[[group]]\nname = 'reduce'\nafter = 'map'\n\
        [[group]]\nname = 'alert'\nafter_failure = 'map'\n[[group]]\nname = 'tidy'\nafter_any = ['reduce', 'alert']";
    for (code, states, outcome) in [
        (0, [Succeeded, Succeeded, Succeeded, Cancelled, Succeeded], Succeeded),
        (1, [Failed, Succeeded, Cancelled, Succeeded, Succeeded], Failed),
    ] {
        let mut cluster = Cluster::new("", &["cpu=8"]);
        let job = cluster.submit_file(file, Some("5s")).unwrap();
        cluster.end(job, 0, End::Exited(code));
        assert_eq!(cluster.running(), [1]);
        cluster.run_for("15s");
        assert_eq!(Vec::from_iter(cluster.tasks(job).iter().map(|task| task.state)), states);
        assert_eq!(cluster.progress(job), outcome);
    }
}

#[test]
fn a_cycle_or_an_unknown_group_is_refused() {
    let mut cluster = Cluster::new("", &[]);
    let mut refusal = |file| cluster.submit_file(file, None).unwrap_err().0;
    let cycle = "[[group]]\nname = 'z'\nafter = 'a'\n[[group]]\nname = 'a'\nafter = 'b'\n[[group]]\nname = 'b'\nafter_any = 'a'";
    assert!(refusal(cycle).ends_with("cycle: a after b after a"));
    assert!(refusal("[[group]]\nafter = 'mian'").contains("the nearest is `main`"));
    assert!(refusal("key = 'self'\nafter = 'self'").contains("there is no job"));
}
