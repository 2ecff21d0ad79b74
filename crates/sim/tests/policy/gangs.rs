//! Gangs start, fail, retry and are preempted as one.

use allot_model::{End, NodeId, Progress};

use crate::script::Cluster;

fn guaranteeing(cpus: u32) -> String {
    format!(
        "[queue.a]\n[queue.safe]\npreemption.preemptable = false\n[queue.b]\nguaranteed.cpu = {cpus}\npreemption.guarantee_timeout = '0s'"
    )
}

#[test]
fn two_gangs_never_occupy_half_the_cluster_each() {
    let mut cluster = Cluster::new("[queue.a]\n[queue.b]", &["cpu=4"; 4]);
    let [first, second] = cluster.submit(["a 4x cpu=4 gang for=60s", "b 4x cpu=4 gang for=60s"]);
    assert_eq!(cluster.running(), [4, 0]);
    assert_eq!(cluster.queue("b").usage.to_string(), "cpu=0");
    cluster.run_for("2m");
    assert_eq!([first, second].map(|job| cluster.start_of(job)), [Some(0), Some(60)]);
}

#[test]
fn nothing_is_evicted_for_a_gang_that_would_still_not_fit() {
    let mut cluster = Cluster::new(&guaranteeing(8), &["cpu=4"; 2]);
    cluster.submit(["a 1x cpu=4", "safe 1x cpu=4"]);
    let [gang] = cluster.submit(["b 2x cpu=4 gang"]);
    cluster.run_for("10m");
    assert_eq!((cluster.running(), cluster.preempted()), (vec![1, 1, 0], vec![0; 3]));
    assert!(cluster.says(gang, "no_victims").contains("1 cannot be preempted"));
}

#[test]
fn nothing_is_evicted_from_a_node_that_fails_the_selector() {
    let mut cluster =
        Cluster::new(&guaranteeing(8), &["cpu=4 role=worker", "cpu=4 role=worker", "cpu=4 role=gpu"]);
    cluster.submit(["a 1x cpu=4 on=role=gpu", "a 1x cpu=4 on=role=worker", "safe 1x cpu=4 on=role=worker"]);
    let [gang] = cluster.submit(["b 2x cpu=4 gang on=role=worker"]);
    cluster.run_for("10m");
    assert_eq!(cluster.preempted(), [0; 4]);
    assert!(cluster.why(gang).contains(&"no_victims".into()));
}

#[test]
fn a_gang_claims_all_its_resources_and_starts_when_the_last_victim_has_gone() {
    let mut cluster = Cluster::new(&guaranteeing(12), &["cpu=4"; 3]);
    cluster.submit(["a 1x cpu=4", "a 1x cpu=4 stubborn"]);
    let [gang] = cluster.submit(["b 3x cpu=4 gang"]);
    cluster.run_for("14s");
    assert_eq!(cluster.running(), [0, 1, 0]);
    cluster.run_for("1s");
    assert_eq!((cluster.running(), cluster.start_of(gang)), (vec![0, 0, 3], Some(15)));
}

#[test]
fn a_gang_gives_up_all_its_nominations_with_one_node() {
    let mut cluster = Cluster::new(&guaranteeing(8), &["cpu=4"; 2]);
    cluster.submit(["a 2x cpu=4 stubborn"]);
    let [gang] = cluster.submit(["b 2x cpu=4 gang"]);
    assert_eq!(cluster.0.state().nodes().nominations_of(gang).count(), 2);
    cluster.0.lose(&[NodeId(1)]);
    assert_eq!(cluster.0.state().nodes().nominations_of(gang).count(), 0);
}

#[test]
fn a_gang_is_preempted_whole_and_last_and_uses_no_retry() {
    let mut cluster = Cluster::new(&guaranteeing(8), &["cpu=4"; 4]);
    let [_, gang] = cluster.submit(["a 1x cpu=4", "a 3x cpu=4 gang"]);
    cluster.submit(["b 1x cpu=4"]);
    assert_eq!(cluster.preempted(), [1, 0, 0]);
    cluster.submit(["b 1x cpu=4 for=10s"]);
    assert_eq!((cluster.preempted()[1], cluster.running()[1]), (3, 0));
    cluster.0.cancel(allot_model::JobId(1)).unwrap();
    cluster.run_for("10s");
    assert!(cluster.tasks(gang).iter().all(|task| (task.state, task.attempt) == (Progress::Running, 2)));
}

#[test]
fn one_failure_stops_the_rest_and_all_retry_even_one_that_had_succeeded() {
    let mut cluster = Cluster::new("", &["cpu=3"]);
    let [gang] = cluster.submit(["- 3x cpu=1 gang retries=1"]);
    cluster.end(gang, 0, End::Exited(0));
    assert_eq!(cluster.running(), [3]);
    cluster.end(gang, 0, End::Exited(7));
    assert_eq!((cluster.running(), cluster.why(gang)), (vec![0], vec!["backing_off".into()]));
    cluster.run_for("1s");
    cluster.end(gang, 2, End::Exited(7));
    let ends: Vec<_> = cluster.tasks(gang).iter().map(|task| (task.attempt, task.end.unwrap())).collect();
    assert_eq!(ends, [(2, End::GangFailed), (2, End::GangFailed), (2, End::Exited(7))]);
    assert_eq!(cluster.progress(gang), Progress::Failed);
}

#[test]
fn a_member_that_dies_of_its_peers_lost_node_costs_no_retry() {
    let mut cluster = Cluster::new("", &["cpu=1"; 3]);
    let [gang] = cluster.submit(["- 2x cpu=1 gang stubborn"]);
    cluster.end(gang, 0, End::Exited(1));
    cluster.0.lose(&[NodeId(2)]);
    cluster.0.settle();
    assert_eq!(cluster.places(gang), "n1 n3");
}

#[test]
fn unlike_groups_start_as_one_gang_in_one_pool() {
    let mut cluster = Cluster::new("", &["cpu=2", "other:cpu=4,gpu=2"]);
    let file =
        "gang = true\n[[group]]\nname = 'server'\ncpu = 2\n[[group]]\nname = 'worker'\ncount = 2\ngpu = 1";
    let [blocker] = cluster.submit(["- 1x cpu=1 pool=other"]);
    let gang = cluster.submit_file(file, None).unwrap();
    assert_eq!(cluster.places(gang), "");
    cluster.end(blocker, 0, End::Exited(0));
    assert_eq!(cluster.places(gang), "n2 n2:0 n2:1");
    cluster.end(gang, 0, End::Exited(1));
    assert_eq!(cluster.job(gang).counts().failed, 3);
}

#[test]
fn a_cap_counts_the_whole_gang() {
    let mut cluster = Cluster::new("queue.default.max.cpu = 3", &["cpu=8"]);
    let [gang, _] = cluster.submit(["- 4x cpu=1 gang", "- 3x cpu=1 gang"]);
    assert_eq!(cluster.running(), [0, 3]);
    assert!(cluster.warnings(gang).contains("the gang of group main asks for cpu=4, more than the max"));
}

#[test]
fn the_members_with_the_least_choice_get_their_nodes() {
    let mut cluster = Cluster::new("", &["cpu=4 role=head", "cpu=5"]);
    let file = "gang = true\n[[group]]\ncpu = 2\nselector = 'role=head'\n[[group]]\ncpu = 4";
    let job = cluster.submit_file(file, None).unwrap();
    assert_eq!(cluster.places(job), "n1 n2");
}

#[test]
fn groups_that_fit_each_but_not_together_get_a_warning() {
    let mut cluster = Cluster::new("", &["cpu=8"; 2]);
    let job =
        cluster.submit_file("gang = true\n[[group]]\ncpu = 5\ncount = 2\n[[group]]\ncpu = 4", None).unwrap();
    assert!(cluster.warnings(job).contains(&cluster.says(job, "gang_too_large")));
}
