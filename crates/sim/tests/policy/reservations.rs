//! Promised starts: when they are made, what cannot break them, and what is said when one slips.

use allot_model::{JobChange, JobId, JobUpdate, NodeId, SlipCause, parse_duration};
use allot_state::{Decision, NodeChange};

use crate::script::Cluster;

/// The start that `status` and `why` show as reserved, in seconds.
fn promise(cluster: &mut Cluster, job: JobId) -> Option<u64> {
    let view = cluster.0.explain(job).unwrap().job;
    assert_eq!(view.reserved, view.expected_start.is_some());
    view.expected_start.map(|start| start.0 / 1000)
}

fn slip(cluster: &Cluster, job: JobId) -> Option<(u64, SlipCause)> {
    cluster.job(job).slip.as_ref().map(|slip| (slip.promised.0 / 1000, slip.cause.clone()))
}

fn set_limit(cluster: &mut Cluster, job: JobId, limit: &str) -> Result<(), String> {
    let update = JobUpdate { time_limit: Some(parse_duration(limit).unwrap()), ..JobUpdate::default() };
    let result = cluster.0.change_job(job, JobChange::Update(update)).map_err(|error| error.0);
    cluster.0.settle();
    result
}

/// Two nodes of 4 CPUs, with n1 busy for 10 minutes, and a gang that is promised both.
fn with_a_promised_gang(queues: &str, queue: &str) -> (Cluster, JobId) {
    let mut cluster = Cluster::new(queues, &["cpu=4 name=a", "cpu=4 name=b"]);
    cluster.submit([&format!("{queue} 1x cpu=4 limit=10m on=name=a")]);
    let [gang] = cluster.submit([&format!("{queue} 2x cpu=4 gang limit=1h")]);
    assert_eq!(promise(&mut cluster, gang), Some(600), "{queues}");
    (cluster, gang)
}

#[test]
fn the_first_in_turn_starts_on_time_though_a_user_who_uses_less_arrives() {
    let cases = [
        ("", "-", "-"),
        ("queue.default.order = 'fifo'", "-", "-"),
        ("[queue.a]\n[queue.b]\nweight = 9", "a", "b"),
        ("queue.default.user_max.cpu = 8", "-", "-"),
        ("queue.a.max.cpu = '100%'\n[queue.b]", "a", "b"),
    ];
    for (queues, own, other) in cases {
        let (mut cluster, gang) = with_a_promised_gang(queues, own);
        cluster.0.change_leader();
        let [long] = cluster.submit([&format!("{other} 1x cpu=4 limit=2d user=bo priority=5")]);
        assert_eq!(cluster.why(long), ["kept_for_another"], "{queues}");
        cluster.run_for("15m");
        assert_eq!(cluster.start_of(gang), Some(600), "{queues}");
    }
}

#[test]
fn a_backfilled_task_cannot_be_extended_into_the_reservation() {
    let (mut cluster, gang) = with_a_promised_gang("", "-");
    let [short] = cluster.submit(["- 1x cpu=4 limit=1m user=bo"]);
    assert!(set_limit(&mut cluster, short, "2d").unwrap_err().contains(&format!("job {gang}")));
    assert!(set_limit(&mut cluster, JobId(1), "11m").is_err());
    assert_eq!(set_limit(&mut cluster, short, "10m"), Ok(()));
    cluster.run_for("15m");
    assert_eq!(cluster.start_of(gang), Some(600));
}

#[test]
fn nor_into_another_users_under_a_cap() {
    let mut cluster = Cluster::new("queue.default.max.cpu = 8", &["cpu=64"]);
    cluster.submit(["- 1x cpu=4 limit=10m"]);
    let [large, short] = cluster.submit(["- 1x cpu=8 user=bo", "- 1x cpu=4 limit=1m"]);
    assert!(set_limit(&mut cluster, short, "2d").unwrap_err().contains(&format!("job {large}")));
    cluster.run_for("2m");
    cluster.submit(["- 1x cpu=4 limit=2d user=cy"]);
    cluster.run_for("15m");
    assert_eq!(cluster.start_of(large), Some(600));
}

#[test]
fn a_task_that_uses_only_what_is_spare_may_be_extended() {
    let mut cluster = Cluster::new("", &["cpu=8"]);
    let [_, large, small] = cluster.submit(["- 1x cpu=4 limit=10m", "- 1x cpu=6", "- 1x cpu=2 limit=1m"]);
    assert_eq!(set_limit(&mut cluster, small, "2d"), Ok(()));
    cluster.run_for("15m");
    assert_eq!(cluster.start_of(large), Some(600));
}

#[test]
fn a_long_grace_period_counts_as_running_time() {
    let (mut cluster, gang) = with_a_promised_gang("", "-");
    let [lingering] = cluster.submit(["- 1x cpu=4 limit=1m grace=2d stubborn user=bo"]);
    cluster.run_for("15m");
    assert_eq!([gang, lingering].map(|job| cluster.start_of(job)), [Some(600), None]);
}

#[test]
fn with_no_promise_only_a_task_of_up_to_a_day_backfills() {
    let mut cluster = Cluster::new("queue.default.order = 'fifo'", &["cpu=8"]);
    cluster.submit(["- 1x cpu=4", "- 1x cpu=8"]);
    cluster.run_for("1m");
    cluster.submit(["- 1x cpu=1 limit=25h", "- 1x cpu=1 limit=24h"]);
    assert_eq!(cluster.running(), [1, 0, 0, 1]);
}

#[test]
fn preempting_ones_own_task_does_not_break_anothers_promise() {
    let queues = "[queue.a]\n[queue.b]\npreemption = { within_queue = true, within_queue_timeout = '0s' }";
    let (mut cluster, gang) = with_a_promised_gang(queues, "a");
    cluster.submit(["b 1x cpu=4 limit=9m user=bo"]);
    let [long] = cluster.submit(["b 1x cpu=4 limit=2d priority=1 user=bo"]);
    let [short] = cluster.submit(["b 1x cpu=4 limit=1m priority=2 user=bo"]);
    cluster.run_for("15m");
    assert_eq!([gang, long, short].map(|job| cluster.start_of(job)), [Some(600), None, Some(0)]);
}

#[test]
fn nor_does_it_take_the_room_under_a_cap_that_the_promise_needs() {
    let mut cluster = Cluster::new("[queue.a]\nmax.cpu = 6\npreemption.within_queue = true", &["cpu=6"]);
    cluster.submit(["a 1x cpu=4 limit=10m"]);
    let [promised] = cluster.submit(["a 1x cpu=4 user=cy"]);
    cluster.add_node("cpu=4");
    cluster.submit(["a 1x cpu=3 priority=1"]);
    cluster.run_for("15m");
    assert_eq!(cluster.start_of(promised), Some(600));
}

#[test]
fn nothing_is_promised_while_tasks_on_a_draining_node_fill_the_cap() {
    let mut cluster = Cluster::new("queue.a.max.cpu = 4\n[queue.b]", &["cpu=4", "cpu=8"]);
    cluster.submit(["b 1x cpu=4 limit=10m"]);
    cluster.submit(["a 1x cpu=4"]);
    cluster.0.change_node("n2", NodeChange::Drain { deadline: None }).unwrap();
    let [capped] = cluster.submit(["a 1x cpu=1"]);
    assert_eq!(promise(&mut cluster, capped), None);
}

#[test]
fn other_jobs_cannot_spend_the_budget_that_a_promise_needs() {
    let (mut cluster, gang) =
        with_a_promised_gang("queue.default.budget = { cpu_hours = 9, period = 'month' }", "-");
    cluster.submit(["- 1x cpu=4 limit=9m user=bo"]);
    cluster.run_for("15m");
    assert_eq!(cluster.start_of(gang), Some(600));
}

#[test]
fn a_promise_moves_earlier_when_a_task_ends_early_or_a_better_node_appears() {
    let mut cluster = Cluster::new("", &["cpu=4", "cpu=4"]);
    let [.., large] = cluster.submit([
        "- 1x cpu=4 limit=1h",
        "- 1x cpu=2 limit=2h for=1m",
        "- 1x cpu=2 limit=30m",
        "- 1x cpu=4",
    ]);
    assert_eq!(promise(&mut cluster, large), Some(3600));
    cluster.run_for("1m");
    assert_eq!(promise(&mut cluster, large), Some(1800));
    assert_eq!(slip(&cluster, large), None);
}

#[test]
fn the_node_that_frees_first_is_found_in_a_large_pool() {
    let mut cluster = Cluster::new("", &["cpu=4"; 300]);
    (0..300).for_each(|at| _ = cluster.enqueue(&format!("- 1x cpu=4 limit={}m", 10 + (at + 150) % 300)));
    cluster.0.settle();
    let [task, gang] = cluster.submit(["- 1x cpu=4 limit=1d", "- 20x cpu=4 gang"]);
    assert_eq!(promise(&mut cluster, task), Some(600));
    cluster.run_for("10m");
    assert_eq!(promise(&mut cluster, gang), Some(30 * 60));
}

#[test]
fn a_gang_within_a_rack_is_promised_the_rack_that_frees_first() {
    let nodes =
        ["cpu=4 rack=a name=a1", "cpu=4 rack=a name=a2", "cpu=4 rack=b name=b1", "cpu=4 rack=b name=b2"];
    let mut cluster = Cluster::new("", &nodes);
    cluster.submit(["- 1x cpu=4 limit=1h on=name=a1", "- 1x cpu=4 limit=10m on=name=b1"]);
    let [gang] = cluster.submit(["- 2x cpu=4 gang within=rack"]);
    assert_eq!(promise(&mut cluster, gang), Some(600));
    let [long] = cluster.submit(["- 2x cpu=4 limit=2d user=bo"]);
    cluster.run_for("10m");
    assert_eq!([gang, long].map(|job| cluster.places(job)), ["n3 n4", "n2"]);
}

#[test]
fn a_gang_of_two_kinds_that_fits_only_one_way_has_a_promise() {
    let mut cluster = Cluster::new("", &["cpu=64,gpu=8"; 2]);
    cluster.submit(["- 1x cpu=64 limit=10m"]);
    let [gang] = cluster.submit(["- 8x cpu=4,gpu=1 and=2xcpu=40 gang"]);
    assert_eq!(promise(&mut cluster, gang), Some(600));
    cluster.submit(["- 100x cpu=1 limit=2d user=bo"]);
    cluster.run_for("10m");
    assert_eq!(cluster.start_of(gang), Some(600));
}

#[test]
fn each_slip_names_its_cause() {
    let queues = "[queue.a]\n[queue.b]\nguaranteed.cpu = 4";
    type Disturbance = fn(&mut Cluster);
    let cases: [(Disturbance, SlipCause); 7] = [
        (|cluster| cluster.0.lose(&[NodeId(2)]), SlipCause::NodeUnavailable("n2".into())),
        (
            |cluster| cluster.0.change_node("n1", NodeChange::Drain { deadline: None }).unwrap(),
            SlipCause::NodeUnavailable("n1".into()),
        ),
        (
            |cluster| _ = cluster.0.add_node("n2", "default", "cpu=3".parse().unwrap()).unwrap(),
            SlipCause::NodeChanged("n2".into()),
        ),
        (|cluster| _ = cluster.enqueue("a 1x cpu=4 limit=1h priority=1"), SlipCause::Priority(JobId(3))),
        (|cluster| _ = cluster.enqueue("b 1x cpu=4 limit=1h user=bo"), SlipCause::Guarantee(JobId(3))),
        (|cluster| cluster.0.change_job(JobId(2), JobChange::Hold(true)).unwrap(), SlipCause::Withdrawn),
        (
            |cluster| _ = cluster.0.apply_queues("queue.a.max.cpu = 6\n[queue.b]").unwrap(),
            SlipCause::Cap("root.a".parse().unwrap()),
        ),
    ];
    for (disturb, cause) in cases {
        let (mut cluster, gang) = with_a_promised_gang(queues, "a");
        disturb(&mut cluster);
        cluster.0.change_leader();
        cluster.0.settle();
        assert!(cluster.says(gang, "slipped").ends_with(&format!("because {cause}")));
        assert_eq!(slip(&cluster, gang), Some((600, cause)));
    }
}

#[test]
fn a_task_that_uses_its_grace_period_is_named_and_the_nodes_stay_reserved() {
    let mut cluster = Cluster::new("", &["cpu=4", "cpu=4"]);
    let [late, gang] = cluster.submit(["- 1x cpu=4 limit=10m stubborn", "- 2x cpu=4 gang"]);
    cluster.submit(["- 1x cpu=4 limit=1h user=bo"]);
    cluster.run_for("605s");
    assert_eq!(slip(&cluster, gang), Some((600, SlipCause::Overrun(late))));
    assert_eq!(promise(&mut cluster, gang), Some(615));
    cluster.run_for("1m");
    assert_eq!((cluster.start_of(gang), slip(&cluster, gang)), (Some(615), None));
}

#[test]
fn a_higher_priority_leaves_a_promise_alone_if_it_can() {
    let mut cluster = Cluster::new("", &["cpu=4 name=a", "cpu=4 name=b", "cpu=2 name=c"]);
    cluster.submit(["- 1x cpu=3 limit=10m on=name=a", "- 1x cpu=4 limit=1h on=name=b"]);
    let [first] = cluster.submit(["- 1x cpu=4"]);
    let [small, large] = cluster.submit(["- 1x cpu=1 priority=1", "- 1x cpu=4 on=name=b priority=1"]);
    assert_eq!(cluster.places(small), "n3");
    assert_eq!([first, large].map(|job| promise(&mut cluster, job)), [Some(600), Some(3600)]);
    cluster.run_for("1h");
    assert_eq!([first, large].map(|job| cluster.start_of(job)), [Some(600), Some(3600)]);
}

#[test]
fn under_shortest_first_a_promise_has_slack_and_yields_only_to_the_owners_shorter_jobs() {
    let mut cluster = Cluster::new("queue.default.order = 'shortest_first'", &["cpu=8"]);
    let [_, large] = cluster.submit(["- 1x cpu=4 limit=10m", "- 1x cpu=8 limit=1h"]);
    let promised = 2 * 600 + 4 * 3600;
    assert_eq!(promise(&mut cluster, large), Some(promised));
    let [long, _] = cluster.submit(["- 1x cpu=2 limit=5h user=bo", "- 1x cpu=2 limit=4h user=bo"]);
    assert_eq!(cluster.running(), [1, 0, 0, 1]);
    cluster.0.cancel(long).unwrap();
    let [shorter] = cluster.submit(["- 1x cpu=8 limit=1m"]);
    assert_eq!(slip(&cluster, large), Some((promised, SlipCause::Shorter(shorter))));
}

#[test]
fn a_promise_that_nothing_threatens_is_logged_once() {
    let (mut cluster, _) = with_a_promised_gang("", "-");
    cluster.enqueue("- 1000x cpu=1 limit=10s for=3s user=bo");
    while let Some(next) = cluster.0.next_event().filter(|next| next.0 < 600_000) {
        cluster.0.skip_to(next);
        assert!(!cluster.0.step().iter().any(|decision| matches!(decision, Decision::Reserve(_))));
    }
    assert_eq!(cluster.0.state().jobs().get(JobId(2)).unwrap().counts().running, 0);
}
