//! What people are told about jobs that wait, and about queue files that they have not yet applied.

use allot_model::file::QueueFile;
use allot_model::{Identity, Role};
use allot_state::Change;

use crate::across_queues::in_turn;
use crate::script::Cluster;

/// The reasons why the newest job waits.
fn reasons(cluster: &mut Cluster) -> Vec<String> {
    let job = cluster.0.state().jobs().all().keys().next_back().copied().unwrap();
    cluster.0.explain(job).unwrap().reasons.into_iter().map(|reason| reason.message).collect()
}

#[test]
fn each_limit_is_named_with_its_figures() {
    let cases = [
        (
            "max.cpu = 2",
            "q 1x cpu=1,memory=1",
            "root.q uses cpu=2, and cpu=1 more would pass its cap (max), cpu=2",
        ),
        (
            "user_max.cpu = 2",
            "q 1x cpu=1",
            "ana uses cpu=2, and cpu=1 more would pass the user limit (user_max) of root.q, cpu=2",
        ),
        ("max_running_jobs = 1", "q 1x cpu=1", "root.q is at its limit of 1 running job"),
        ("user_max_running_jobs = 1", "q 1x cpu=1", "ana is at the user limit of 1 running job in root.q"),
        (
            "",
            "q 1x cpu=9,gpu=1",
            "no node is large enough: a task asks for cpu=9,gpu=1, and the most on any is cpu=8,gpu=0",
        ),
        ("", "q 1x cpu=1 pool=gpu", "pool gpu has no ready node"),
    ];
    for (limit, job, reason) in cases {
        let mut cluster = in_turn(
            &format!("[queue.q]\norder = 'fifo'\n{limit}"),
            &["cpu=8,memory=8"],
            &["q 2x cpu=1", job],
        );
        assert_eq!(reasons(&mut cluster), [reason]);
    }
}

#[test]
fn a_starving_job_is_told_its_share_its_clock_and_then_its_nomination() {
    let mut cluster = Cluster::new("[queue.a]\n[queue.b]\nguaranteed.cpu = 2", &["cpu=8"]);
    cluster.submit(["a 8x cpu=1 stubborn"]);
    cluster.submit(["b 1x cpu=1 priority=1 user=bo", "b 1x cpu=1"]);
    cluster.run_for("10s");
    assert_eq!(
        reasons(&mut cluster),
        [
            "no node has room: a task asks for cpu=1, and the most that is free on any is cpu=0",
            "root.b uses cpu=0, and its share is cpu=2",
            "it is behind job 2 of bo in root.b, which has a higher priority",
            "root.b is under its guarantee (cpu=0 against cpu=2); its starvation clock fires in 20s, and it may then preempt",
        ]
    );
    assert!(!cluster.queue("b").starved);
    cluster.run_for("20s");
    assert_eq!(reasons(&mut cluster), ["room for 1 task is held on n1, until 1 preempted task has stopped"]);
}

#[test]
fn a_job_that_cannot_preempt_is_told_what_spares_the_others() {
    let queues =
        "queue.safe.preemption.preemptable = false\nqueue.a.guaranteed.cpu = 3\nqueue.b.guaranteed.cpu = 2";
    let mut cluster = in_turn(queues, &["cpu=8"], &["safe 5x cpu=1", "a 3x cpu=1", "b 1x cpu=1"]);
    assert_eq!(
        reasons(&mut cluster).last().unwrap(),
        "preempting cannot make room; of the running tasks, 5 cannot be preempted (preemptable = false); 3 lie within a guarantee"
    );
    assert!(cluster.queue("b").starved);
}

#[test]
fn a_job_with_no_clock_is_told_so() {
    let mut cluster = in_turn(
        "queue.a.order = 'fifo'\n[queue.b]\n[queue.c]",
        &["cpu=3"],
        &["a 2x cpu=1", "c 1x cpu=1", "b 1x cpu=1", "a 1x cpu=1"],
    );
    assert_eq!(
        reasons(&mut cluster)[2..],
        [
            "it is behind job 3 of ana in root.b, which is in a queue that uses less for its weight",
            "it will not preempt: root.a is not starved"
        ]
    );
    let remedy = cluster.0.explain(allot_model::JobId(3)).unwrap().reasons.pop().unwrap().remedy;
    assert_eq!(remedy.unwrap(), "set preemption.fair_share_timeout for root.b");
}

#[test]
fn a_forecast_names_the_very_tasks_that_applying_then_preempts() {
    let mut cluster = in_turn("[queue.a]\n[queue.b]", &["cpu=8"], &["a 8x cpu=1", "b 8x cpu=1"]);
    let file = "[queue.a]\n[queue.b]\nguaranteed.cpu = 6";
    let admin = Identity { user: "admin".into(), groups: Vec::new(), role: Role::Admin };
    let change = Change::ApplyQueues { tree: QueueFile::parse(file).unwrap().tree, source: file.into() };
    let (_, state) = cluster.0.state().dry_run(&admin, change).unwrap();
    let forecast = allot_policy::forecast(&cluster.0.queues(), state, cluster.0.now());
    let moves =
        forecast.shares.iter().map(|moved| format!("{} {} {}", moved.queue, moved.before, moved.after));
    assert_eq!(moves.collect::<Vec<_>>(), ["root.a cpu=4 cpu=2", "root.b cpu=4 cpu=6"]);
    assert_eq!((forecast.preemptions, forecast.partial), (6, false));

    cluster.0.apply_queues(file).unwrap();
    cluster.run_for("1h");
    assert_eq!(cluster.0.explain(allot_model::JobId(1)).unwrap().preemptions, forecast.victims);
}

#[test]
fn a_job_is_told_only_of_what_could_help_it() {
    let mut cluster = in_turn(
        "queue.q.max_running_jobs = 2",
        &["cpu=2"],
        &["q 2x cpu=1", "q 1x cpu=1 priority=9", "q 1x cpu=99"],
    );
    assert_eq!(cluster.why(allot_model::JobId(2)), ["no_room", "share", "within_queue_off"]);
    assert_eq!(cluster.why(allot_model::JobId(3)), ["max_running_jobs", "too_large"]);
}

#[test]
fn a_job_that_is_behind_by_past_usage_is_told_that_usage() {
    let mut cluster = Cluster::new("", &["cpu=1"]);
    cluster.submit(["- 1x cpu=1 for=1d"]);
    cluster.run_for("1d");
    cluster.submit(["- 1x cpu=1 user=cy"]);
    let [own, other] = cluster.submit(["- 1x cpu=1", "- 1x cpu=1 user=bo"]);
    assert!(cluster.says(own, "behind").starts_with(&format!("it is behind job {other} of bo")));
    assert!(cluster.says(own, "past_usage").starts_with("the past usage of ana in root.default is 9.4%"));
}

#[test]
fn a_job_over_its_budget_is_told_when_that_renews() {
    let mut cluster = Cluster::new("queue.default.budget = { cpu_hours = 3, period = 'day' }", &["cpu=8"]);
    let [_, second] = cluster.submit(["- 1x cpu=2 limit=1h", "- 1x cpu=2 limit=1h"]);
    assert_eq!(cluster.why(second), ["budget"]);
    assert!(cluster.says(second, "budget").contains("renews at 1970-01-02T00:00:00"));
}
