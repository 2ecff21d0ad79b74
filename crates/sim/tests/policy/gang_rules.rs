//! One task on each node, nodes by name, leaders, and sweeps of gangs.

use allot_model::{End, JobId, NodeId, Progress, Start};
use allot_policy::{Planner, estimate_starts};

use crate::script::Cluster;

pub fn guaranteeing(cpus: u32) -> String {
    format!("[queue.a]\n[queue.b]\nguaranteed.cpu = {cpus}\npreemption.guarantee_timeout = '10s'")
}

/// What a dry run says of a job that has just been submitted.
pub fn dry_run(cluster: &Cluster, job: JobId) -> (Start, u64) {
    let rehearsal = Planner::default().dry_run(cluster.0.state(), cluster.job(job), cluster.0.now());
    (rehearsal.starts, rehearsal.tasks_now)
}

fn live_indexes(cluster: &Cluster, job: JobId) -> Vec<u32> {
    cluster.job(job).live_attempts().map(|(id, _)| id.task.index).collect()
}

#[test]
fn a_gang_has_one_task_on_each_node_and_shares_the_nodes_with_others() {
    let mut cluster = Cluster::new("[queue.a]", &["cpu=8"; 3]);
    let [first, second, packed] = cluster.submit(["a 3x cpu=1 nodes", "a 2x cpu=1 nodes", "a 2x cpu=1 gang"]);
    assert_eq!([first, second, packed].map(|job| cluster.places(job)), ["n1 n2 n3", "n1 n2", "n1 n1"]);
}

#[test]
fn the_groups_of_one_gang_keep_off_each_others_nodes() {
    let mut cluster = Cluster::new("[queue.a]", &["cpu=8", "cpu=2", "cpu=1"]);
    let [job] = cluster.submit(["a 2x cpu=1 nodes and=1xcpu=4"]);
    assert_eq!(cluster.places(job), "n3 n2 n1");
}

#[test]
fn a_gang_with_too_few_nodes_is_warned_of_and_starts_when_one_joins() {
    let mut cluster = Cluster::new("[queue.a]", &["cpu=8"; 2]);
    let job = cluster.enqueue("a 3x cpu=1 nodes");
    assert_eq!(dry_run(&cluster, job), (Start::Never, 0));
    assert!(cluster.warnings(job).contains("needs 3 nodes, and no pool has more than 2"));
    cluster.0.settle();
    assert_eq!(cluster.share("a"), "cpu=0");
    cluster.add_node("cpu=1");
    cluster.0.settle();
    assert_eq!(cluster.running(), [3]);
}

#[test]
fn a_gang_is_promised_its_second_node_though_one_has_room_for_all_of_it() {
    let mut cluster = Cluster::new("[queue.a]", &["cpu=4"; 2]);
    cluster.submit(["a 1x cpu=4 for=10m limit=10m"]);
    let [gang] = cluster.submit(["a 2x cpu=2 nodes for=1m"]);
    assert!(cluster.says(gang, "no_room").contains("room on 2 different nodes"));
    assert!(cluster.says(gang, "reserved").contains("within 10m"));
    assert_eq!(estimate_starts(cluster.0.state(), cluster.0.now())[&gang].0, 600_000);
    let [late] = cluster.submit(["a 1x cpu=3 for=1h limit=1h"]);
    cluster.run_for("20m");
    assert_eq!([gang, late].map(|job| cluster.start_of(job)), [Some(600), Some(660)]);
}

#[test]
fn a_gang_preempts_on_as_many_nodes_as_it_has_members() {
    let mut cluster = Cluster::new(&guaranteeing(3), &["cpu=4"; 3]);
    let [victim] = cluster.submit(["a 3x cpu=4"]);
    let [gang] = cluster.submit(["b 3x cpu=1 nodes"]);
    cluster.run_for("11s");
    assert_eq!((cluster.running(), cluster.job(victim).preemptions), (vec![0, 3], 3));
    assert_eq!(cluster.places(gang).matches("n1").count(), 1);
}

#[test]
fn the_autoscaler_orders_a_node_for_each_member() {
    let file = "[queue.a]\n[pool.cloud]\nprovider = 'p'\nmax_nodes = 9\nnode = { cpu = 8 }";
    let mut cluster = Cluster::new(file, &[]);
    cluster.submit(["a 3x cpu=1 nodes gangs=2"]);
    cluster.run_for("3m");
    assert_eq!((cluster.running(), cluster.0.state().nodes().all().len()), (vec![6], 3));
}

#[test]
fn a_job_keeps_to_the_nodes_that_it_names() {
    let mut cluster = Cluster::new(&guaranteeing(4), &["cpu=2"; 3]);
    let [only, never] = cluster.submit(["a 3x cpu=1 only=n3", "a 3x cpu=1 never=n1,n3"]);
    assert_eq!([only, never].map(|job| cluster.places(job)), ["n3 n3", "n2 n2"]);
    let [claimant, nowhere] = cluster.submit(["b 1x cpu=2 only=n2", "b 1x cpu=1 only=n4"]);
    assert!(cluster.warnings(nowhere).contains("node name=n4"));
    cluster.run_for("11s");
    assert_eq!((cluster.places(claimant), cluster.preempted()), ("n2".into(), vec![0, 2, 0, 0]));
    cluster.add_node("cpu=1");
    cluster.0.settle();
    assert_eq!(cluster.places(nowhere), "n4");
}

#[test]
fn a_sweep_starts_whole_gangs_in_order_in_as_many_pools_as_it_needs() {
    let mut cluster = Cluster::new("[queue.a]", &["cpu=5", "other:cpu=3"]);
    let job = cluster.enqueue("a 2x cpu=1 gangs=5 for=1m");
    assert_eq!(dry_run(&cluster, job), (Start::Now, 6));
    cluster.0.settle();
    assert_eq!(cluster.places(job), "n1 n1 n1 n1 n2 n2");
    cluster.run_for("1m");
    assert_eq!(live_indexes(&cluster, job), [6, 7, 8, 9]);
    cluster.run_for("1m");
    assert_eq!(cluster.progress(job), Progress::Succeeded);
}

#[test]
fn one_gang_of_a_sweep_fails_and_is_retried_alone() {
    let mut cluster = Cluster::new("[queue.a]", &["cpu=3"; 2]);
    let [job] = cluster.submit(["a 2x cpu=1 nodes gangs=3 retries=1"]);
    cluster.end(job, 3, End::Exited(1));
    assert_eq!(live_indexes(&cluster, job), [0, 1, 4, 5]);
    cluster.run_for("1m");
    let attempts = cluster.job(job).live_attempts().map(|(id, _)| id.number);
    assert_eq!(Vec::from_iter(attempts), [1, 1, 2, 2, 1, 1]);
}

#[test]
fn preemption_takes_only_as_many_gangs_of_a_sweep_as_it_needs() {
    let mut cluster = Cluster::new(&guaranteeing(2), &["cpu=3"; 2]);
    let [sweep] = cluster.submit(["a 2x cpu=1 nodes gangs=3"]);
    cluster.submit(["b 1x cpu=1"]);
    cluster.run_for("11s");
    assert_eq!((live_indexes(&cluster, sweep), cluster.running()), (vec![0, 1, 2, 3], vec![4, 1]));
}

#[test]
fn a_starved_sweep_wins_all_its_gangs_at_once_and_loses_only_those_on_a_lost_node() {
    let mut cluster = Cluster::new(&guaranteeing(6), &["cpu=2"; 4]);
    cluster.submit(["a 8x cpu=1 stubborn"]);
    let [sweep] = cluster.submit(["b 2x cpu=1 nodes gangs=3"]);
    cluster.run_for("11s");
    let nominated = |cluster: &Cluster| {
        Vec::from_iter(cluster.0.state().nodes().nominations_of(sweep).map(|(node, _)| node.id))
    };
    let before = nominated(&cluster);
    assert_eq!(before.len(), 6);
    let lost: NodeId = before[5];
    cluster.0.lose(&[lost]);
    let kept = before.chunks(2).filter(|gang| !gang.contains(&lost)).flatten().copied();
    assert_eq!(nominated(&cluster), Vec::from_iter(kept));
    cluster.run_for("2m");
    assert!(cluster.job(sweep).counts().running >= 4);
}

#[test]
fn a_budget_is_charged_for_one_gang_of_a_sweep_at_a_time() {
    let mut cluster = Cluster::new("[queue.a]\nbudget = { cpu_hours = 5, period = 'day' }", &["cpu=8"]);
    let [job] = cluster.submit(["a 2x cpu=1 gangs=4 limit=1h"]);
    assert_eq!(cluster.running(), [4]);
    assert!(cluster.why(job).contains(&"budget".into()));
}

#[test]
fn members_that_only_keep_their_places_end_with_their_leader() {
    let mut cluster = Cluster::new("", &["cpu=1"; 2]);
    let job = cluster.submit_file("nodes = 2\nleader_only = true\nindexes = '0-1'", Some("1m")).unwrap();
    cluster.run_for("1m");
    assert_eq!(live_indexes(&cluster, job), [2, 3]);
    cluster.run_for("1m");
    assert_eq!(cluster.progress(job), Progress::Succeeded);
}
