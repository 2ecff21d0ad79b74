//! Among the eligible victims, preemption chooses those that lose the least work.

use allot_model::{Event, JobId};

use crate::across_queues::{eager, in_turn};
use crate::script::Cluster;

/// Queue `b` has this guarantee, and the tasks of `safe` cannot be preempted.
fn guaranteeing(amounts: &str) -> String {
    format!(
        "[queue.a]\n[queue.c]\n[queue.safe]\npreemption.preemptable = false\n\
         [queue.b]\nguaranteed = {{ {amounts} }}\npreemption.guarantee_timeout = '0s'"
    )
}

/// Adds each node and then starts its jobs, which must fill it.
fn node_by_node(queues: &str, nodes: &[(&str, &[&str])]) -> Cluster {
    let mut cluster = Cluster::new(queues, &[]);
    for (node, jobs) in nodes {
        cluster.add_node(node);
        jobs.iter().for_each(|job| _ = cluster.submit([job]));
    }
    cluster
}

#[test]
fn a_small_victim_is_preferred_whoever_owns_the_large_one() {
    for large in ["a 1x gpu=8", "a 1x gpu=8 user=bo", "c 1x gpu=8"] {
        let jobs = ["a 1x gpu=2", large, "a 1x gpu=2", "safe 1x gpu=1", "b 1x gpu=5"];
        let cluster = in_turn(&guaranteeing("gpu = 5"), &["gpu=8"; 2], &jobs);
        assert_eq!(cluster.preempted(), [0, 0, 1, 0, 0], "{large}");
    }
}

#[test]
fn work_is_size_times_run_time() {
    for (head_start, preempted) in
        [("0s", [1, 0, 0]), ("2m", [1, 0, 0]), ("4m", [0, 1, 0]), ("9h", [0, 1, 0])]
    {
        for nodes in [&["cpu=10"][..], &["cpu=2", "cpu=8"]] {
            let mut cluster = Cluster::new(&guaranteeing("cpu = 2"), nodes);
            cluster.submit(["a 1x cpu=2"]);
            cluster.run_for(head_start);
            cluster.submit(["a 1x cpu=8"]);
            cluster.submit(["b 1x cpu=2"]);
            assert_eq!(cluster.preempted(), preempted, "{head_start} on {nodes:?}");
        }
    }
}

#[test]
fn several_young_tasks_go_before_one_old_one() {
    let mut cluster = node_by_node(&guaranteeing("cpu = 4"), &[("cpu=4", &["a 1x cpu=4"])]);
    cluster.run_for("1h");
    cluster.add_node("cpu=4");
    cluster.submit(["a 1x cpu=1"; 4]);
    cluster.submit(["b 1x cpu=4"]);
    assert_eq!(cluster.preempted(), [0, 1, 1, 1, 1, 0]);
}

#[test]
fn a_gang_counts_whole() {
    let nodes = [("cpu=3", &["a 1x cpu=3"][..]), ("cpu=2", &[]), ("cpu=2", &["a 2x cpu=2 gang"])];
    let mut cluster = node_by_node(&guaranteeing("cpu = 2"), &nodes);
    cluster.submit(["b 1x cpu=2"]);
    assert_eq!(cluster.preempted(), [1, 0, 0]);

    let nodes = [("cpu=5", &["a 1x cpu=5"][..]), ("cpu=2", &[]), ("cpu=2", &["a 2x cpu=2 gang"])];
    let mut cluster = node_by_node(&guaranteeing("cpu = 2"), &nodes);
    cluster.submit(["b 1x cpu=2"]);
    assert_eq!(cluster.preempted(), [0, 2, 0]);
}

#[test]
fn a_gang_takes_one_young_gang_rather_than_an_older_task_for_each_member() {
    let mut cluster = Cluster::new(&guaranteeing("cpu = 12"), &["cpu=4"; 6]);
    cluster.submit(["a 3x cpu=4"]);
    cluster.run_for("1m");
    cluster.submit(["a 3x cpu=4 gang"]);
    cluster.submit(["b 3x cpu=4 gang"]);
    assert_eq!(cluster.preempted(), [0, 3, 0]);
}

#[test]
fn the_one_cheap_victim_is_found_among_hundreds_of_nodes() {
    let mut cluster = Cluster::new(&guaranteeing("cpu = 2"), &["cpu=8"]);
    cluster.submit(["a 1x cpu=2", "safe 1x cpu=6"]);
    (0..300).for_each(|_| cluster.add_node("cpu=8"));
    cluster.submit(["a 300x cpu=8"]);
    cluster.submit(["b 1x cpu=2"]);
    assert_eq!(cluster.preempted(), [1, 0, 0, 0]);
}

#[test]
fn a_cap_is_relieved_by_the_cheapest_task_on_any_node() {
    let queues = eager("queue.p.max.cpu = 7\n[queue.p.a]\n[queue.p.b]\nguaranteed.cpu = 1");
    let nodes = [("cpu=1", &["p.a 1x cpu=1"][..]), ("cpu=8 role=large", &["p.a 1x cpu=6"])];
    let mut cluster = node_by_node(&queues, &nodes);
    cluster.submit(["p.b 1x cpu=1 on=role=large"]);
    assert_eq!((cluster.preempted(), cluster.running()), (vec![1, 0, 0], vec![0, 1, 1]));
}

#[test]
fn a_users_lower_priority_goes_first_but_shields_nothing_from_another_user() {
    for (user, preempted) in [("ana", [1, 0, 0]), ("bo", [0, 1, 0])] {
        let urgent = format!("a 1x cpu=2 priority=1 user={user}");
        let cluster =
            in_turn(&guaranteeing("cpu = 2"), &["cpu=4", "cpu=2"], &["a 1x cpu=4", &urgent, "b 1x cpu=2"]);
        assert_eq!(cluster.preempted(), preempted, "{user}");
    }
}

#[test]
fn a_newcomer_within_its_share_does_not_pay_for_being_young() {
    for newcomer in ["c 1x cpu=1", "a 1x cpu=1 user=bo"] {
        let cluster = in_turn(&guaranteeing("cpu = 1"), &["cpu=8"], &["a 7x cpu=1", newcomer, "b 1x cpu=1"]);
        assert_eq!(cluster.preempted(), [1, 0, 0], "{newcomer}");
    }
}

/// Every running task is eligible here, so the best victims are found by trying each subset of each node's tasks.
#[test]
fn no_other_victims_would_lose_less_in_random_clusters() {
    const SIZE: [u64; 2] = [12, 24];
    let mut contested = 0;
    for seed in 0..300_u64 {
        let mut state = seed;
        let mut up_to = |most: u64| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            1 + (state >> 33) % most
        };
        let request = |[cpu, memory]: [u64; 2]| format!("cpu={cpu},memory={memory}Mi");
        let wanted = [2 + up_to(8), up_to(16)];
        let nodes = vec![request(SIZE); 1 + up_to(4) as usize];
        let queues =
            guaranteeing(&format!("cpu = {}", wanted[0])).replace("[queue.b]\n", "[queue.b]\nweight = 99\n");
        let mut cluster = Cluster::new(&queues, &Vec::from_iter(nodes.iter().map(String::as_str)));
        let mut tasks = Vec::<(JobId, [u64; 2])>::new();
        for _ in 0..6 * nodes.len() {
            let size = [up_to(5), up_to(9)];
            let [job] = cluster.submit([&format!("a 1x {}", request(size))]);
            if cluster.start_of(job).is_some() {
                tasks.push((job, size));
            } else {
                cluster.0.cancel(job).unwrap();
            }
            cluster.run_for(&format!("{}s", up_to(40)));
        }
        let now = cluster.0.now().0 / 1000;
        let work = |(job, [cpu, memory]): &(JobId, [u64; 2])| {
            (2 * cpu + memory) * (60 + now - cluster.start_of(*job).unwrap())
        };
        let works = Vec::from_iter(tasks.iter().map(work));
        let on_each_node = (1..=nodes.len()).flat_map(|node| {
            let here = Vec::from_iter(
                (0..tasks.len()).filter(|at| cluster.places(tasks[*at].0) == format!("n{node}")),
            );
            let (tasks, works) = (&tasks, &works);
            (0..1_u32 << here.len()).filter_map(move |lost| {
                let with = |bit| here.iter().enumerate().filter(move |(at, _)| lost >> at & 1 == bit);
                let fits = |of: usize| {
                    with(0).map(|(_, task)| tasks[*task].1[of]).sum::<u64>() + wanted[of] <= SIZE[of]
                };
                (fits(0) && fits(1)).then(|| with(1).map(|(_, task)| works[*task]).sum::<u64>())
            })
        });
        let least = on_each_node.min().unwrap();
        cluster.0.take_events();
        cluster.submit([&format!("b 1x {}", request(wanted))]);
        let lost = cluster.0.take_events().into_iter().filter_map(|(_, event)| match event {
            Event::TaskPreempted(record) => tasks.iter().position(|(job, _)| *job == record.job),
            _ => None,
        });
        assert_eq!(lost.map(|at| works[at]).sum::<u64>(), least, "seed {seed}");
        contested += usize::from(least > 0);
    }
    assert!(contested > 150, "only {contested} clusters needed a victim");
}

const RACKS: [&str; 4] = ["cpu=4 rack=x", "cpu=4 rack=x", "cpu=4 rack=y", "cpu=4 rack=y"];
const GANG_IN_A_RACK: &str = "queue = 'b'\ngang = true\nwithin = 'rack'\ncount = 2\ncpu = 4";

#[test]
fn a_gang_preempts_in_the_one_domain_that_loses_least() {
    // The youngest task is in rack x, but the two in rack y have together run for less time.
    let jobs = ["a 1x cpu=4 on=rack=x", "a 2x cpu=4 on=rack=y stubborn", "a 1x cpu=4 on=rack=x"];
    let mut cluster = Cluster::new(&guaranteeing("cpu = 8"), &RACKS);
    for (job, time) in jobs.into_iter().zip(["1h", "1m", "0s"]) {
        cluster.submit([job]);
        cluster.run_for(time);
    }
    let gang = cluster.submit_file(GANG_IN_A_RACK, None).unwrap();
    // Room in the other rack, while the victims stop, tempts no member away.
    cluster.add_node("cpu=4 rack=z");
    cluster.run_for("15s");
    assert_eq!((cluster.preempted(), cluster.places(gang)), (vec![0, 2, 0, 0], "n4 n3".into()));
}

#[test]
fn nothing_is_preempted_for_a_gang_that_no_one_domain_could_hold() {
    let mut cluster = Cluster::new(&guaranteeing("cpu = 8"), &RACKS);
    cluster.submit([
        "a 1x cpu=4 on=rack=x",
        "a 1x cpu=4 on=rack=y",
        "safe 1x cpu=4 on=rack=x",
        "safe 1x cpu=4 on=rack=y",
    ]);
    let gang = cluster.submit_file(GANG_IN_A_RACK, None).unwrap();
    cluster.run_for("10m");
    assert_eq!(cluster.preempted(), [0; 5]);
    assert!(cluster.why(gang).contains(&"no_victims".into()));
}

#[test]
fn a_gang_waits_for_a_domain_that_is_already_emptying() {
    let mut cluster = Cluster::new(&guaranteeing("cpu = 8"), &RACKS);
    let [_, cancelled] = cluster.submit(["a 2x cpu=4 on=rack=x", "a 2x cpu=4 on=rack=y stubborn"]);
    cluster.0.cancel(cancelled).unwrap();
    let gang = cluster.submit_file(GANG_IN_A_RACK, None).unwrap();
    cluster.run_for("15s");
    assert_eq!((cluster.preempted(), cluster.places(gang)), (vec![0; 3], "n3 n4".into()));
}

#[test]
fn a_gang_of_unlike_members_preempts_where_only_a_search_can_place_it() {
    let mut cluster = Cluster::new(&guaranteeing("cpu = 112, gpu = 8"), &["cpu=64,gpu=8"; 2]);
    cluster.submit(["a 2x cpu=64"]);
    let file =
        "queue = 'b'\ngang = true\n[[group]]\ncount = 8\ncpu = 4\ngpu = 1\n[[group]]\ncount = 2\ncpu = 40";
    cluster.submit_file(file, None).unwrap();
    assert_eq!((cluster.preempted(), cluster.running()), (vec![2, 0], vec![0, 10]));
}
