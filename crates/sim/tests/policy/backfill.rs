//! Reservations for large tasks, and which tasks may backfill meanwhile.

use allot_model::JobId;

use crate::script::Cluster;

fn stream(cluster: &mut Cluster, job: &str, every: &str, times: usize) {
    for _ in 0..times {
        cluster.submit([job]);
        cluster.run_for(every);
    }
}

#[test]
fn a_large_task_does_not_starve_behind_small_ones() {
    let mut cluster = Cluster::new("", &["cpu=8"]);
    stream(&mut cluster, "- 1x cpu=1 limit=60s for=60s", "5s", 8);
    cluster.enqueue("- 100x cpu=1 limit=60s for=60s");
    let [large] = cluster.submit(["- 1x cpu=8 priority=1 for=10s"]);
    assert!(cluster.says(large, "reserved").ends_with("on n1, and it is expected to start within 55s"));

    cluster.run_for("25s");
    cluster.0.change_leader();
    let [short, long] = cluster.submit(["- 1x cpu=1 limit=30s for=30s", "- 1x cpu=1 limit=31s for=1s"]);
    assert!(cluster.says(long, "kept_for_another").contains(&format!("kept for job {large}")));
    cluster.run_for("1m");
    assert_eq!([short, large].map(|job| cluster.start_of(job)), [Some(65), Some(95)]);
    assert!(cluster.start_of(long) > Some(95));
}

#[test]
fn what_the_large_task_will_not_need_is_free_for_any() {
    let mut cluster = Cluster::new("queue.default.order = 'fifo'", &["cpu=8"]);
    cluster.submit(["- 1x cpu=4 limit=60s for=60s", "- 1x cpu=6", "- 4x cpu=1"]);
    assert_eq!(cluster.running(), [1, 0, 2]);
    cluster.run_for("60s");
    assert_eq!(cluster.running(), [0, 1, 2]);
}

#[test]
fn a_gang_has_a_reservation_on_all_its_nodes() {
    let mut cluster = Cluster::new("", &["cpu=2"; 4]);
    stream(&mut cluster, "- 1x cpu=1 limit=60s for=60s", "5s", 8);
    let [gang, _] = cluster.submit(["- 3x cpu=2 gang", "- 100x cpu=1 limit=60s for=60s"]);
    cluster.run_for("5m");
    assert_eq!(cluster.start_of(gang), Some(85));
}

#[test]
fn with_no_limits_a_reservation_is_made_after_a_while_unless_the_queue_says_never() {
    let start = |queues| {
        let mut cluster = Cluster::new(queues, &["cpu=4"]);
        stream(&mut cluster, "- 1x cpu=1 for=8s", "2s", 4);
        let [large] = cluster.submit(["- 1x cpu=4 priority=1"]);
        stream(&mut cluster, "- 1x cpu=1 for=8s", "2s", 100);
        cluster.start_of(large)
    };
    assert_eq!((start(""), start("queue.root.reserve_after = 'never'")), (Some(30), None));
}

#[test]
fn a_task_that_never_ends_does_not_pin_the_reservation_to_its_node() {
    let mut cluster = Cluster::new("", &["cpu=4 name=a", "cpu=4 name=b"]);
    cluster.submit(["- 1x cpu=1 on=name=a"]);
    stream(&mut cluster, "- 1x cpu=1 for=40s on=name=b", "10s", 4);
    let [large] = cluster.submit(["- 1x cpu=4 priority=1"]);
    stream(&mut cluster, "- 1x cpu=1 for=40s on=name=b", "10s", 30);
    assert_eq!(cluster.places(large), "n2");
}

#[test]
fn one_that_waits_for_an_endless_task_does_not_leave_the_next_unprotected() {
    for on in ["on=name=b", ""] {
        let mut cluster = Cluster::new("queue.default.order = 'fifo'", &["cpu=8 name=a", "cpu=4 name=b"]);
        cluster.submit(["- 1x cpu=1 on=name=a"]);
        stream(&mut cluster, "- 1x cpu=1 for=40s on=name=b", "10s", 4);
        cluster.submit(["- 1x cpu=8"]);
        stream(&mut cluster, "- 1x cpu=1 for=40s on=name=b", "10s", 2);
        let [large] = cluster.submit([&format!("- 1x cpu=4 {on}")]);
        stream(&mut cluster, "- 1x cpu=1 for=40s on=name=b", "10s", 30);
        assert_eq!(cluster.places(large), "n2", "{on}");
    }
}

#[test]
fn a_gang_does_not_starve_because_its_own_driver_runs() {
    let mut cluster = Cluster::new("", &["cpu=5"]);
    stream(&mut cluster, "- 1x cpu=1 limit=40s for=40s", "10s", 4);
    let job = cluster.submit_file("cpu = 1\n[[group]]\n[[group]]\ncount = 4\ngang = true", None).unwrap();
    stream(&mut cluster, "- 1x cpu=1 limit=40s for=40s", "10s", 10);
    assert_eq!(cluster.job(job).counts().running, 5);
}

#[test]
fn the_reserver_keeps_its_reservation_when_another_user_comes_to_use_less() {
    let mut cluster = Cluster::new("", &["cpu=8"]);
    cluster.submit(["- 1x cpu=2 user=ana"]);
    stream(&mut cluster, "- 1x cpu=1 user=bo limit=60s for=60s", "10s", 6);
    let [large, _] = cluster.submit(["- 1x cpu=6 user=ana", "- 100x cpu=1 user=bo limit=60s for=60s"]);
    cluster.run_for("5m");
    assert_eq!(cluster.start_of(large), Some(110));
}

#[test]
fn a_guarantee_goes_before_a_reservation() {
    let mut cluster = Cluster::new("[queue.a]\n[queue.b]\nguaranteed.cpu = 2", &["cpu=8"]);
    cluster.submit(["a 1x cpu=4 limit=1h"]);
    cluster.submit(["a 1x cpu=8", "a 1x cpu=1"]);
    cluster.run_for("1m");
    cluster.submit(["b 3x cpu=1"]);
    assert_eq!(cluster.running(), [1, 0, 0, 2]);
}

#[test]
fn a_large_task_does_not_starve_under_a_cap_either() {
    let mut cluster = Cluster::new("queue.default.max.cpu = 4", &["cpu=64"]);
    stream(&mut cluster, "- 1x cpu=1 limit=60s for=60s", "10s", 4);
    let [large, small] = cluster.submit(["- 1x cpu=4 priority=1", "- 100x cpu=1 limit=60s for=60s"]);
    cluster.run_for("30s");
    assert_eq!(cluster.why(small), ["kept_for_another"]);
    cluster.run_for("5m");
    assert_eq!(cluster.start_of(large), Some(90));
}

#[test]
fn whole_gpus_are_reserved_against_fractional_tasks() {
    let mut cluster = Cluster::new("", &["gpu=2"]);
    stream(&mut cluster, "- 1x gpu=0.5 limit=60s for=60s", "10s", 4);
    let [whole, _] = cluster.submit(["- 1x gpu=1 priority=1", "- 100x gpu=0.5 limit=60s for=60s"]);
    cluster.run_for("5m");
    assert_eq!(cluster.start_of(whole), Some(70));
}

#[test]
fn shortest_first_lets_short_jobs_pass_but_not_for_ever() {
    let start_of_long = |queues| {
        let mut cluster = Cluster::new(queues, &["cpu=1"]);
        cluster.submit(["- 1x cpu=1 limit=10s for=10s"]);
        cluster.submit(["- 1x cpu=1 limit=100s for=1s"]);
        stream(&mut cluster, "- 1x cpu=1 limit=10s for=10s", "10s", 100);
        cluster.start_of(JobId(2))
    };
    assert_eq!(start_of_long("queue.default.order = 'fifo'"), Some(10));
    assert_eq!(start_of_long("queue.default.order = 'shortest_first'"), Some(730));
    assert_eq!(start_of_long("queue.default = { order = 'shortest_first', ageing = '140s' }"), Some(70));
}

#[test]
fn a_sweep_of_large_tasks_wins_its_share_from_small_ones() {
    for limit in ["", "limit=2h"] {
        let mut cluster = Cluster::new("", &["cpu=16"; 2]);
        let small = cluster.enqueue(&format!("- 10000x cpu=1 for=40m user=bo {limit}"));
        cluster.0.spread(small, std::time::Duration::from_secs(3600));
        cluster.run_for("5h");
        let [large] = cluster.submit([&format!("- 10000x cpu=4 for=10m {}", limit.replace("2h", "10m"))]);
        cluster.run_for("12h");
        assert!(cluster.job(large).counts().running >= 3, "{limit} {:?}", cluster.running());
    }
}
