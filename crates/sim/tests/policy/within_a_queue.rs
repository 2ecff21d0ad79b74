//! Preemption between the jobs and users of one leaf.

use allot_model::JobId;

use crate::across_queues::in_turn;
use crate::script::Cluster;

fn leaf(settings: &str) -> String {
    format!("queue.root.preemption.within_queue = true\n[queue.empty]\n[queue.p.q]\n{settings}")
}

#[test]
fn it_is_off_unless_asked_for() {
    assert_eq!(
        in_turn("[queue.q]", &["cpu=4"], &["q 4x cpu=1", "q 4x cpu=1 priority=9 user=bo"]).running(),
        [4, 0]
    );
}

#[test]
fn a_higher_priority_waits_its_timeout_and_takes_from_the_lowest() {
    let mut cluster = Cluster::new(&leaf(""), &["cpu=4"]);
    cluster.submit(["p.q 2x cpu=1 priority=1", "p.q 2x cpu=1 priority=2"]);
    cluster.run_for("1h");
    cluster.submit(["p.q 3x cpu=1 priority=3"]);
    cluster.run_for("29s");
    assert_eq!(cluster.running(), [2, 2, 0]);
    cluster.0.change_leader();
    cluster.run_for("1s");
    assert_eq!(cluster.running(), [0, 1, 3]);
}

#[test]
fn under_a_cap_priority_takes_and_then_a_second_user_gets_half() {
    let queues = leaf("guaranteed.cpu = 4\nmax.cpu = '20%'");
    let jobs = ["p.q 4x cpu=1", "p.q 4x cpu=1 priority=5", "p.q 4x cpu=1 user=bo"];
    let cluster = in_turn(&queues, &["cpu=10", "cpu=10"], &jobs);
    assert_eq!((cluster.running(), cluster.preempted()), (vec![0, 2, 2], vec![4, 2, 0]));
}

#[test]
fn how_much_of_its_guarantee_the_queue_uses_plays_no_part() {
    let queues = leaf("guaranteed.cpu = 100\n[queue.safe]\npreemption.preemptable = false");
    let jobs = ["safe 98x cpu=1", "p.q 2x cpu=1", "p.q 2x cpu=1 priority=1"];
    assert_eq!(in_turn(&queues, &["cpu=100"], &jobs).running(), [98, 0, 2]);
}

#[test]
fn precedence_says_whether_priority_beats_an_even_split() {
    let jobs = ["p.q 8x cpu=1", "p.q 8x cpu=1 priority=1 user=bo"];
    assert_eq!(in_turn(&leaf(""), &["cpu=8"], &jobs).running(), [4, 4]);
    assert_eq!(in_turn(&leaf("precedence = 'priority_first'"), &["cpu=8"], &jobs).running(), [0, 8]);
}

#[test]
fn one_users_jobs_are_evened_out_under_fair_and_not_under_fifo() {
    let jobs = ["p.q 9x cpu=1"; 3];
    assert_eq!(in_turn(&leaf(""), &["cpu=9"], &jobs).running(), [3, 3, 3]);
    assert_eq!(in_turn(&leaf("order = 'fifo'"), &["cpu=9"], &jobs).running(), [9, 0, 0]);
}

#[test]
fn a_user_at_the_even_split_and_one_who_cannot_start_cost_a_newcomer_nothing() {
    let jobs = ["p.q 6x cpu=1", "p.q 3x cpu=1 user=bo", "p.q 1x cpu=99 user=cy", "p.q 9x cpu=1 user=di"];
    assert_eq!(in_turn(&leaf("order = 'fifo'"), &["cpu=9"], &jobs).running(), [3, 3, 0, 3]);
}

#[test]
fn a_driver_is_never_taken() {
    let jobs = ["p.q 1x cpu=1 driver", "p.q 3x cpu=1", "p.q 4x cpu=1 priority=1"];
    assert_eq!(in_turn(&leaf(""), &["cpu=4"], &jobs).running(), [1, 0, 3]);
}

#[test]
fn a_user_at_their_own_cap_takes_only_from_themselves() {
    let jobs = ["p.q 2x cpu=1", "p.q 2x cpu=1 user=bo", "p.q 9x cpu=1 priority=1"];
    let queues = leaf("user_max.cpu = 2\nprecedence = 'priority_first'");
    assert_eq!(in_turn(&queues, &["cpu=8"], &jobs).running(), [0, 2, 2]);
}

#[test]
fn a_cap_is_freed_from_several_nodes_for_one_large_task() {
    let nodes = ["cpu=1", "cpu=1", "cpu=1", "cpu=3"];
    let cluster =
        in_turn(&leaf("max.cpu = 3"), &nodes, &["p.q 3x cpu=1 stubborn", "p.q 1x cpu=3 priority=1"]);
    assert_eq!((cluster.running(), cluster.preempted()), (vec![0, 1], vec![3, 0]));
}

#[test]
fn each_pool_is_evened_out_on_its_own() {
    let jobs = [
        "p.q 4x cpu=1 pool=default",
        "p.q 4x cpu=1 pool=x user=bo",
        "p.q 4x cpu=1 pool=x",
        "p.q 4x cpu=1 pool=default user=bo",
    ];
    assert_eq!(in_turn(&leaf(""), &["cpu=4", "x:cpu=4"], &jobs).running(), [2; 4]);
}

#[test]
fn past_usage_makes_nobody_a_victim() {
    let mut cluster = Cluster::new(&leaf("usage_half_life = '7d'"), &["cpu=8"]);
    cluster.submit(["p.q 8x cpu=1 for=1d"]);
    cluster.run_for("1d");
    cluster.submit(["p.q 900x cpu=1 for=7m", "p.q 900x cpu=1 for=3m user=bo"]);
    cluster.run_for("2h");
    assert_eq!((cluster.running(), cluster.preempted()), (vec![0, 4, 4], vec![0; 3]));
}

#[test]
fn evening_out_users_does_not_delay_another_queues_reserved_start() {
    let mut cluster = Cluster::new(&leaf(""), &["cpu=4"]);
    cluster.submit(["p.q 4x cpu=1 limit=10m for=10m"]);
    let [reserver] = cluster.submit(["empty 1x cpu=4 for=1m"]);
    cluster.submit(["p.q 1x cpu=1 limit=2d user=bo", "p.q 1x cpu=1 limit=1m for=1m user=cy"]);
    cluster.run_for("10m");
    assert_eq!((cluster.start_of(reserver), cluster.start_of(JobId(3))), (Some(600), None));
    assert_eq!(cluster.start_of(JobId(4)), Some(30));
}
