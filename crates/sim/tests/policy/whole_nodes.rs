//! Exclusive tasks have their nodes to themselves, and are charged for them.

use allot_model::{End, NodeId, NodeTemplate, Progress, Start};
use allot_policy::estimate_starts;

use crate::gang_rules::{dry_run, guaranteeing};
use crate::script::Cluster;

fn usage(cluster: &mut Cluster, queue: &str) -> String {
    cluster.queue(queue).usage.to_string()
}

#[test]
fn an_exclusive_task_is_charged_for_its_node_and_nothing_runs_beside_it() {
    let mut cluster = Cluster::new("[queue.a]\n[queue.b]", &["cpu=4,memory=8k,gpu=2,fpga=1"]);
    let job = cluster.enqueue("a 1x cpu=1 exclusive for=1m");
    assert_eq!(dry_run(&cluster, job), (Start::Now, 1));
    cluster.0.settle();
    assert_eq!(
        (usage(&mut cluster, "a"), cluster.places(job)),
        ("cpu=4,memory=8k,gpu=2".into(), "n1:0:1".into())
    );
    let [other] = cluster.submit(["b 1x fpga=1"]);
    assert!(cluster.says(other, "no_room").contains("free on any is fpga=0"));
    cluster.run_for("2m");
    assert_eq!(cluster.start_of(other), Some(60));
}

#[test]
fn it_waits_for_a_task_that_uses_none_of_what_it_asks_for() {
    let mut cluster = Cluster::new("[queue.a]", &["cpu=4,fpga=2"]);
    cluster.submit(["a 1x fpga=1 for=5m limit=5m"]);
    let [job] = cluster.submit(["a 1x cpu=1 exclusive for=1m"]);
    assert_eq!(cluster.says(job, "no_room"), "it needs a whole node with cpu=4, and none is idle");
    assert_eq!(estimate_starts(cluster.0.state(), cluster.0.now())[&job].0, 300_000);
    let [long, short] = cluster.submit(["a 1x fpga=1 for=1h limit=1h", "a 1x fpga=1 for=1m limit=1m"]);
    cluster.run_for("10m");
    assert_eq!([short, job, long].map(|job| cluster.start_of(job)), [0, 300, 360].map(Some));
}

#[test]
fn it_takes_the_smallest_node_that_suits_it_and_then_any_idle_one_without_gpus() {
    let mut cluster = Cluster::new("[queue.a]", &["cpu=16", "cpu=4", "cpu=8", "cpu=2,gpu=1"]);
    let jobs = cluster.submit([
        "a 1x cpu=5 exclusive",
        "a 1x cpu=1 exclusive",
        "a 1x cpu=1 exclusive",
        "a 1x cpu=1 exclusive",
    ]);
    assert_eq!(jobs.map(|job| cluster.places(job)), ["n3", "n2", "n1", ""]);
    assert_eq!(usage(&mut cluster, "a"), "cpu=28");
    cluster.end(jobs[0], 0, End::Exited(0));
    assert_eq!((cluster.places(jobs[3]), usage(&mut cluster, "a")), ("n3".into(), "cpu=28".into()));
}

#[test]
fn machines_whose_memory_differs_a_little_are_of_one_size() {
    let nodes = ["cpu=2,memory=1k", "cpu=8,memory=16000", "cpu=8,memory=16010", "cpu=8,memory=15990"];
    let mut cluster = Cluster::new("[queue.a]", &nodes);
    cluster.submit(["a 3x cpu=1 nodes exclusive"]);
    assert_eq!(usage(&mut cluster, "a"), "cpu=24,memory=47970");
}

#[test]
fn a_gang_takes_nodes_of_several_sizes_only_if_it_must() {
    let mut cluster = Cluster::new("[queue.a]", &["cpu=2", "cpu=4", "cpu=8", "cpu=8,gpu=1", "cpu=8,gpu=1"]);
    let [job] = cluster.submit(["a 2x cpu=3 nodes exclusive"]);
    assert_eq!((cluster.places(job), usage(&mut cluster, "a")), ("n2 n3".into(), "cpu=8".into()));
    let [other] = cluster.submit(["a 1x cpu=1 only=n3"]);
    assert_eq!(cluster.progress(other), Progress::Waiting);
}

#[test]
fn each_group_of_a_gang_gets_its_own_size() {
    let mut cluster = Cluster::new("[queue.a]", &["cpu=4", "cpu=16"]);
    let [job] = cluster.submit(["a 1x cpu=1 gang exclusive and=1xcpu=6"]);
    assert_eq!((cluster.places(job), usage(&mut cluster, "a")), ("n1 n2".into(), "cpu=20".into()));
}

#[test]
fn it_waits_for_a_first_node_and_gets_another_size_when_its_own_has_gone() {
    let mut cluster = Cluster::new("[queue.a]\nmax_running_jobs = 1", &[]);
    let [job] = cluster.submit(["a 1x cpu=1 exclusive"]);
    ["cpu=8", "cpu=4"].into_iter().for_each(|node| cluster.add_node(node));
    cluster.0.settle();
    assert_eq!(usage(&mut cluster, "a"), "cpu=4");
    cluster.0.lose(&[NodeId(2)]);
    cluster.0.settle();
    assert_eq!((cluster.places(job), usage(&mut cluster, "a")), ("n1".into(), "cpu=8".into()));
}

#[test]
fn caps_and_budgets_count_whole_nodes() {
    let file = "[queue.a]\nmax.cpu = 6\n[queue.b]\nmax.cpu = 3\n[queue.c]\nbudget = { cpu_hours = 3, period = 'day' }";
    let mut cluster = Cluster::new(file, &["cpu=4"; 3]);
    let too_large = cluster.enqueue("b 1x cpu=1 exclusive");
    assert!(cluster.warnings(too_large).contains("asks for cpu=4, more than the max"));
    assert_eq!(dry_run(&cluster, too_large), (Start::Never, 0));
    let [capped, too_dear] = cluster.submit(["a 2x cpu=1 exclusive", "c 1x cpu=1 exclusive limit=1h"]);
    assert_eq!(cluster.running(), [0, 1, 0]);
    assert_eq!([capped, too_dear].map(|job| cluster.why(job)[0].clone()), ["queue_max", "budget"]);
}

#[test]
fn two_queues_share_by_whole_nodes() {
    let mut cluster = Cluster::new("[queue.a]\n[queue.b]", &["cpu=4"; 4]);
    cluster.submit(["b 1000x cpu=4 for=1m"]);
    cluster.submit(["a 100x cpu=1 exclusive for=1m"]);
    cluster.run_for("5m");
    assert_eq!(cluster.running(), [2, 2]);
}

#[test]
fn it_preempts_everything_on_one_node_and_nothing_slips_in_meanwhile() {
    let mut cluster = Cluster::new(&guaranteeing(4), &["cpu=4,fpga=2"]);
    cluster.submit(["a 2x cpu=1 stubborn and=1xfpga=1"]);
    let [job] = cluster.submit(["b 1x cpu=1 exclusive"]);
    cluster.run_for("11s");
    cluster.submit(["a 1x fpga=1"]);
    cluster.run_for("1m");
    assert_eq!((cluster.running(), cluster.start_of(job)), (vec![0, 1, 0], Some(25)));
}

#[test]
fn it_is_preempted_whole_for_a_small_task() {
    let mut cluster = Cluster::new(&guaranteeing(2), &["cpu=4"]);
    cluster.submit(["a 1x cpu=1 exclusive"]);
    cluster.submit(["b 2x cpu=1"]);
    cluster.run_for("1h");
    assert_eq!((cluster.running(), cluster.preempted()), (vec![0, 2], vec![1, 0]));
}

#[test]
fn a_guarantee_smaller_than_a_node_wins_no_node() {
    let mut cluster = Cluster::new(&guaranteeing(2), &["cpu=4"]);
    cluster.submit(["a 4x cpu=1"]);
    cluster.submit(["b 1x cpu=1 exclusive"]);
    cluster.run_for("1h");
    assert_eq!(cluster.preempted(), [0, 0]);
}

#[test]
fn a_node_that_grows_keeps_its_exclusive_task_alone() {
    let mut cluster = Cluster::new(&guaranteeing(4), &["cpu=4"]);
    cluster.submit(["a 4x cpu=1 stubborn"]);
    cluster.submit(["b 1x cpu=1 exclusive"]);
    cluster.run_for("11s");
    cluster.0.add_node("n1", "default", "cpu=16".parse().unwrap()).unwrap();
    cluster.run_for("15s");
    assert_eq!(cluster.running(), [0, 1]);
}

#[test]
fn the_autoscaler_orders_a_node_for_each_task_and_they_are_used_whatever_their_size() {
    let file = "[queue.a]\n[pool.cloud]\nprovider = 'p'\nmax_nodes = 9\nnode = { cpu = 8 }";
    let mut cluster = Cluster::new(file, &[]);
    cluster
        .0
        .deliver("cloud", NodeTemplate { resources: "cpu=12".parse().unwrap(), ..NodeTemplate::default() });
    let [job] = cluster.submit(["a 3x cpu=1 exclusive"]);
    assert!(cluster.why(job).contains(&"pool_growing".into()));
    cluster.run_for("3m");
    assert_eq!((cluster.0.state().nodes().all().len(), usage(&mut cluster, "a")), (3, "cpu=36".into()));
}

#[test]
fn a_sweep_that_outgrows_its_first_nodes_is_given_more() {
    let file = "[queue.a]\n[pool.cloud]\nprovider = 'p'\nmin_nodes = 1\nmax_nodes = 3\nnode = { cpu = 8 }";
    let mut cluster = Cluster::new(file, &[]);
    cluster
        .0
        .deliver("cloud", NodeTemplate { resources: "cpu=12".parse().unwrap(), ..NodeTemplate::default() });
    cluster.run_for("3m");
    cluster.submit(["a 5x cpu=1 exclusive"]);
    cluster.run_for("3m");
    assert_eq!(cluster.running(), [3]);
}

#[test]
fn a_node_with_a_faulty_gpu_can_still_be_taken_whole() {
    let mut cluster = Cluster::new("[queue.a]", &["cpu=4,gpu=2"]);
    let mut spec = allot_state::NodeSpec::clone(&cluster.0.state().nodes().named("n1").unwrap().spec);
    spec.gpu_faults.insert(0, "lost".into());
    cluster.0.join(spec).unwrap();
    let [job] = cluster.submit(["a 1x cpu=1,gpu=1 exclusive"]);
    assert_eq!(cluster.places(job), "n1:1");
}

#[test]
fn a_sweep_takes_the_size_that_has_most_nodes_and_waits_for_it() {
    let mut cluster = Cluster::new("[queue.a]", &["cpu=2", "cpu=8", "cpu=8", "cpu=8"]);
    cluster.submit(["a 3x cpu=8 for=1m"]);
    let [sweep] = cluster.submit(["a 30x cpu=1 exclusive"]);
    assert_eq!(cluster.places(sweep), "");
    cluster.run_for("1m");
    assert_eq!(cluster.places(sweep), "n2 n3 n4");
}

#[test]
fn a_job_with_a_promised_start_takes_another_size_that_is_idle_sooner() {
    let mut cluster = Cluster::new("[queue.a]", &["cpu=4", "cpu=8"]);
    cluster.submit(["a 1x cpu=8 for=1m limit=20h", "a 1x cpu=4 for=10h limit=10h"]);
    let [job] = cluster.submit(["a 1x cpu=1 exclusive"]);
    assert!(cluster.says(job, "reserved").contains("within 10h"));
    cluster.run_for("2m");
    assert_eq!((cluster.start_of(job), cluster.places(job)), (Some(60), "n2".into()));
}

#[test]
fn a_pool_grows_for_a_job_that_was_sized_for_its_busy_machines() {
    let file = "[queue.a]\n[pool.cloud]\nprovider = 'p'\nmin_nodes = 1\nmax_nodes = 3\nnode = { cpu = 8 }";
    let mut cluster = Cluster::new(file, &[]);
    cluster
        .0
        .deliver("cloud", NodeTemplate { resources: "cpu=12".parse().unwrap(), ..NodeTemplate::default() });
    cluster.run_for("3m");
    cluster.submit(["a 1x cpu=1 for=10h limit=10h", "a 1x cpu=1 exclusive"]);
    cluster.run_for("3m");
    assert_eq!(cluster.running(), [1, 1]);
}
