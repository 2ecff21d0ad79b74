//! How past usage affects the order of service, and what it leaves alone.

use allot_model::{JobId, Resource};

use crate::script::Cluster;

const WEEK: &str = "queue.root.usage_half_life = '7d'\n";

/// Lets the owner of `job` have the cluster for a day.
fn after_a_day_of(job: &str, queues: &str, node: &str) -> Cluster {
    let mut cluster = Cluster::new(queues, &[node]);
    cluster.submit([&format!("{job} for=1d")]);
    cluster.run_for("1d");
    cluster
}

#[test]
fn by_default_it_breaks_ties_before_age_and_does_no_more() {
    for [heavy, light] in [["a", "b"], ["a", "a"]] {
        let mut cluster = after_a_day_of(&format!("{heavy} 5x cpu=1"), "[queue.a]\n[queue.b]", "cpu=5");
        cluster.submit([&format!("{heavy} 9x cpu=1"), &format!("{light} 9x cpu=1 user=bo")]);
        assert_eq!(cluster.running(), [0, 2, 3]);
    }
}

#[test]
fn a_tie_goes_to_the_queue_that_has_used_less_for_its_weight() {
    let mut cluster = Cluster::new("queue.a.weight = 4\n[queue.b]", &["cpu=3"]);
    cluster.submit(["a 2x cpu=1 for=1d", "b 1x cpu=1 for=1d"]);
    cluster.run_for("1d");
    let [behind, _] = cluster.submit(["b 1x cpu=3", "a 1x cpu=3"]);
    assert_eq!(cluster.running(), [0, 0, 0, 1]);
    assert_eq!(cluster.start_of(behind), None);
}

#[test]
fn with_a_half_life_whoever_has_had_less_goes_first_until_they_are_even() {
    for [heavy, light] in [["a", "b"], ["a", "a"]] {
        let queues = format!("{WEEK}[queue.a]\n[queue.b]");
        let mut cluster = after_a_day_of(&format!("{heavy} 8x cpu=1"), &queues, "cpu=8");
        cluster
            .submit([&format!("{heavy} 999x cpu=1 for=2h"), &format!("{light} 999x cpu=1 for=2h user=bo")]);
        assert_eq!(cluster.running(), [0, 0, 8]);
        cluster.run_for("4d");
        assert_eq!(cluster.running(), [0, 4, 4]);
    }
}

#[test]
fn it_never_keeps_a_queue_from_its_guarantee_at_any_depth() {
    for guaranteed in ["p", "p.a"] {
        let queues =
            format!("{WEEK}queue.b = {{}}\nqueue.'p.c' = {{}}\nqueue.'{guaranteed}'.guaranteed.cpu = 3");
        let leaf = if guaranteed == "p" { "p.c" } else { "p.a" };
        let mut cluster = after_a_day_of(&format!("{leaf} 8x cpu=1"), &queues, "cpu=8");
        cluster.submit([&format!("{leaf} 99x cpu=1"), "b 99x cpu=1"]);
        cluster.run_for("1h");
        assert_eq!((cluster.running(), cluster.preempted()), (vec![0, 3, 5], vec![0; 3]), "{guaranteed}");
    }
}

#[test]
fn it_gives_away_nothing_that_preemption_would_take_back() {
    let cases = [
        ("queue.root.preemption.fair_share_timeout = '1s'\n[queue.p.a]\n[queue.b]", "b", [0, 2, 6]),
        ("queue.p.a.preemption.fair_share_timeout = '1s'\n[queue.b]", "b", [0, 2, 6]),
        ("queue.p.a.preemption.within_queue = true", "p.a", [0, 4, 4]),
    ];
    for (queues, light, running) in cases {
        let mut cluster = after_a_day_of("p.a 8x cpu=1", &format!("{WEEK}{queues}"), "cpu=8");
        cluster.submit(["p.a 99x cpu=1 for=1h", &format!("{light} 99x cpu=1 for=1h user=bo")]);
        cluster.run_for("210m");
        assert_eq!((cluster.running(), cluster.preempted()), (running.to_vec(), vec![0; 3]), "{queues}");
    }
}

#[test]
fn the_reservation_goes_to_whoever_has_had_less() {
    let mut cluster = Cluster::new(&format!("{WEEK}[queue.a]\n[queue.b]\n[queue.c]"), &["cpu=4"]);
    cluster.submit(["a 4x cpu=1 for=1d"]);
    cluster.run_for("1d");
    cluster.submit(["c 1x cpu=3 limit=1h"]);
    let [heavy, light] = cluster.submit(["a 1x cpu=4 limit=1h", "b 1x cpu=4 limit=1h"]);
    cluster.run_for("3h");
    assert!(cluster.start_of(light).unwrap() < cluster.start_of(heavy).unwrap());
}

/// Runs `steady` beside `burst`, which is submitted every week, for four weeks. Returns their CPU hours.
fn month(queues: &str, steady: &str, burst: &str) -> [f64; 2] {
    let mut cluster = Cluster::new(queues, &["cpu=16"; 2]);
    cluster.submit([steady]);
    let mut hours = [0.0; 2];
    for hour in 0..28 * 24 {
        if hour % (7 * 24) == 12 {
            cluster.submit([burst]);
        }
        let state = cluster.0.state();
        for (hours, queue) in hours.iter_mut().zip(["steady", "bursts"]) {
            let usage =
                state.queues().usage(state.queues().at(&queue.parse().unwrap()).unwrap().id, "default");
            *hours += usage.map_or(0, |usage| usage.get(&Resource::Cpu)) as f64 / 1000.0;
        }
        cluster.run_for("1h");
    }
    assert!(cluster.preempted().iter().all(|times| *times == 0));
    hours
}

#[test]
fn a_month_follows_the_weights_whatever_the_tasks_sizes_and_limits() {
    let cases = [
        (1.0, "cpu=2 for=3h", "60x cpu=2 for=1d"),
        (1.0, "cpu=4 for=4h limit=5h", "70x cpu=2 for=23h limit=2d"),
        (1.0, "cpu=1 for=7h", "20x cpu=8 for=1d"),
        (3.0, "cpu=2 for=3h", "50x cpu=4 for=1d"),
        (0.5, "cpu=4 for=4h", "50x cpu=2 for=23h"),
    ];
    for (weight, steady, burst) in cases {
        let queues = format!("{WEEK}[queue.steady]\n[queue.bursts]\nweight = {weight}");
        let [steady, bursts] = month(&queues, &format!("steady 99999x {steady}"), &format!("bursts {burst}"));
        let ratio = bursts / weight / steady;
        assert!((0.95..1.05).contains(&ratio), "{ratio} for {burst}");
    }
}

/// Queue `a` has filled four nodes for a day with tasks that end at different times, when `b` asks for whole nodes.
fn with_staggered_tasks(queues: &str) -> (Cluster, JobId) {
    let mut cluster = Cluster::new(&format!("{queues}[queue.a]\n[queue.b]"), &["cpu=2"; 4]);
    for hours in [24, 28, 25, 28, 26, 28, 27, 28] {
        cluster.submit([&format!("a 1x cpu=1 for={hours}h")]);
    }
    cluster.run_for("23h");
    let [small, _] = cluster.submit(["a 99x cpu=1 for=1d", "b 99x cpu=2 for=1d"]);
    cluster.run_for("270m");
    (cluster, small)
}

#[test]
fn gaps_grow_on_many_nodes_at_once_for_whoever_has_had_less() {
    let (mut cluster, small) = with_staggered_tasks(WEEK);
    assert_eq!(cluster.why(small)[0], "kept_for_another");
    cluster.run_for("1h");
    assert_eq!(cluster.running()[8..], [0, 4]);
    let (mut cluster, _) = with_staggered_tasks("");
    cluster.run_for("1h");
    assert!(cluster.running()[9] <= 2);
}

#[test]
fn a_gap_is_given_up_when_the_tasks_beside_it_do_not_end() {
    let mut cluster = Cluster::new(&format!("{WEEK}[queue.a]\n[queue.b]"), &["cpu=2"; 4]);
    (0..4).for_each(|_| _ = cluster.submit(["a 1x cpu=1", "a 1x cpu=1 for=1d"]));
    cluster.run_for("23h");
    cluster.submit(["a 99x cpu=1", "b 99x cpu=2"]);
    cluster.run_for("2d");
    assert_eq!(cluster.running()[8..], [0, 0]);
    cluster.run_for("1d");
    // One node stays reserved, as it would without past usage.
    assert_eq!(cluster.running()[8..], [3, 0]);
}
