//! Gangs start, fail, retry and are preempted as one.

use std::fmt::Write;
use std::ops::Range;

use allot_model::file::JobDraft;
use allot_model::{End, NodeId, NodeTemplate, Progress, Resource, Resources};
use allot_sim::Behaviour;
use allot_state::{NodeSpec, WHOLE_GPU, device_count, per_device};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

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

#[test]
fn a_gang_starts_though_placing_one_kind_after_another_fails() {
    let mut cluster = Cluster::new("", &["cpu=64,gpu=8"; 2]);
    let file = "gang = true\n[[group]]\ncount = 8\ngpu = 1\ncpu = 4\n[[group]]\ncount = 2\ncpu = 40";
    let job = cluster.submit_file(file, None).unwrap();
    assert_eq!((cluster.running(), cluster.warnings(job)), (vec![10], String::new()));
}

fn within_rack(count: u32, cpu: u32) -> String {
    format!("gang = true\nwithin = 'rack'\ncount = {count}\ncpu = {cpu}")
}

#[test]
fn a_gang_takes_the_tightest_rack_that_holds_it() {
    let nodes = ["a", "a", "a", "b", "b", "c"].map(|rack| format!("cpu=4 rack={rack}"));
    let mut cluster = Cluster::new("", &nodes.each_ref().map(String::as_str));
    cluster.add_node("cpu=8");
    let jobs = [(); 3].map(|()| cluster.submit_file(&within_rack(2, 4), None).unwrap());
    assert_eq!(jobs.map(|job| cluster.places(job)), ["n4 n5", "n1 n2", ""]);
    assert!(cluster.says(jobs[2], "no_room").starts_with("no one rack has room"));
    cluster.0.cancel(jobs[0]).unwrap();
    cluster.run_for("1s");
    assert_eq!(cluster.places(jobs[2]), "n4 n5");
}

#[test]
fn a_rack_with_enough_in_total_is_passed_over_if_the_members_do_not_fit() {
    let mut cluster = Cluster::new("", &["cpu=5 rack=a", "cpu=3 rack=a", "cpu=5 rack=b", "cpu=5 rack=b"]);
    let job = cluster.submit_file(&within_rack(2, 4), None).unwrap();
    assert_eq!(cluster.places(job), "n3 n4");
}

#[test]
fn a_gang_that_no_rack_could_hold_is_told_so_and_starts_when_one_can() {
    let mut cluster = Cluster::new("", &["cpu=64"]);
    let job = cluster.submit_file(&within_rack(3, 4), None).unwrap();
    assert!(cluster.says(job, "gang_too_large").ends_with("has the label rack"));
    ["cpu=8 rack=a", "cpu=8 rack=b"].into_iter().for_each(|node| cluster.add_node(node));
    cluster.0.settle();
    assert!(cluster.warnings(job).contains("no rack can hold more than 2"), "{}", cluster.warnings(job));
    cluster.add_node("cpu=4 rack=b");
    cluster.0.settle();
    assert_eq!(cluster.places(job), "n4 n3 n3");
}

/// What is left of a node while it is split among random tasks.
struct Remainder {
    free: Resources,
    slots: u32,
    devices: Vec<u64>,
}

impl Remainder {
    /// Takes a task, on the first GPUs that have room.
    fn take(&mut self, request: &Resources) -> bool {
        let has_room = |free: &&mut u64| **free >= per_device(request);
        let devices = Vec::from_iter(self.devices.iter_mut().filter(has_room).take(device_count(request)));
        let fits = self.slots > 0 && request.fits_in(&self.free) && devices.len() == device_count(request);
        if fits {
            devices.into_iter().for_each(|free| *free -= per_device(request));
            self.free.subtract(request);
            self.slots -= 1;
        }
        fits
    }
}

fn random_request(rng: &mut SmallRng, has_gpus: bool) -> Resources {
    let gpus = [0, 0, 200, 250, 300, 500, 700, 1000, 1000, 2000, 4000].choose(rng).filter(|_| has_gpus);
    let most = *[4, 12, 40].choose(rng).unwrap();
    Resources::from_iter([
        (Resource::Cpu, rng.random_range(1..=most) * 1000),
        (Resource::Memory, rng.random_range(0..=2 * most) << 30),
        (Resource::Gpu, gpus.copied().unwrap_or(0)),
    ])
}

/// Makes random nodes, runs some tasks on them, and fills what is free with members of up to three kinds. Returns
/// the job file of the gang of all those members, unless there are none.
fn split_free_nodes(cluster: &mut Cluster, rng: &mut SmallRng) -> Option<String> {
    let has_gpus = rng.random_bool(0.6);
    let is_within = rng.random_bool(0.2);
    let kind =
        |_| (random_request(rng, has_gpus), *[None, None, None, Some(0), Some(1)].choose(rng).unwrap(), 0);
    let mut kinds = Vec::from_iter((0..3).map(kind));
    kinds.truncate(rng.random_range(2..=5));
    let most_nodes = *[3, 6, 12, 40].choose(rng).unwrap();
    for number in 1..=rng.random_range(2..=most_nodes) {
        let gpus = if has_gpus { *[0, 1, 2, 4, 8].choose(rng).unwrap() } else { 0 };
        let (cpus, gib) =
            *[(8, 32), (16, 30), (32, 128), (48, 64), (64, 256), (96, 190)].choose(rng).unwrap();
        let resources = format!("cpu={cpus},memory={gib}Gi,gpu={gpus}").parse().unwrap();
        let (zone, rack) = (rng.random_range(0..2), rng.random_range(0..2));
        let labels = [("host", number), ("zone", zone), ("rack", rack)];
        let labels = labels.map(|(key, value)| (key.to_owned(), value.to_string())).into();
        let template = NodeTemplate { resources, labels, ..NodeTemplate::default() };
        let spec = NodeSpec::from_template(&template, format!("n{number}").into(), "default".into());
        let slots = *[2, 5, 48, 48].choose(rng).unwrap();
        let mut rest = Remainder { free: template.resources, slots, devices: vec![WHOLE_GPU; gpus] };
        cluster.0.join(NodeSpec { max_tasks: slots, ..spec }).unwrap();
        let busy = random_request(rng, has_gpus);
        if rng.random_bool(0.2) && rest.take(&busy) {
            cluster.enqueue(&format!("- 1x {busy} on=host={number}"));
        }
        // Each node favours other kinds, so that the gang needs different mixes on equal nodes.
        let weights = Vec::from_iter(kinds.iter().map(|_| *[1, 4, 30].choose(rng).unwrap()));
        let mut open =
            Vec::from_iter((0..kinds.len()).filter(|at| kinds[*at].1.is_none_or(|own| own == zone)));
        open.retain(|_| !is_within || rack == 0);
        while let Ok(&at) = open.choose_weighted(rng, |at| weights[*at]) {
            if rest.take(&kinds[at].0) { kinds[at].2 += 1 } else { open.retain(|other| *other != at) }
        }
    }
    cluster.0.settle();
    kinds.retain(|(.., count)| *count > 0);
    let mut file = format!("gang = true\n{}", if is_within { "within = 'rack'\n" } else { "" });
    for (request, zone, count) in &kinds {
        let [cpu, memory, gpu] = [Resource::Cpu, Resource::Memory, Resource::Gpu].map(|it| request.get(&it));
        let (gib, gpus) = (memory >> 30, gpu as f64 / 1000.0);
        writeln!(file, "[[group]]\ncount = {count}\ncpu = '{cpu}m'\nmemory = '{gib}Gi'\ngpu = {gpus}")
            .unwrap();
        zone.iter().for_each(|zone| writeln!(file, "selector = 'zone={zone}'").unwrap());
    }
    (!kinds.is_empty()).then_some(file)
}

fn start_gangs_split_from_free_nodes(seeds: Range<u64>) {
    for seed in seeds {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let (mut cluster, file) = loop {
            let mut cluster =
                Cluster::new(["", "pool.default.packing = 'spread'"][usize::from(seed % 5 == 0)], &[]);
            if let Some(file) = split_free_nodes(&mut cluster, rng) {
                break (cluster, file);
            }
        };
        let draft = JobDraft::parse(&format!("command = ['true']\n{file}"), "/".as_ref()).unwrap();
        let job = cluster.0.submit("ana", draft.resolve().unwrap(), Behaviour::default()).unwrap();
        assert_eq!(cluster.warnings(job), "", "seed {seed}:\n{file}");
        cluster.0.settle();
        assert_eq!(cluster.job(job).counts().waiting, 0, "seed {seed}:\n{file}");
    }
}

#[test]
fn every_gang_split_from_free_nodes_starts() {
    start_gangs_split_from_free_nodes(0..60);
}

#[test]
#[ignore = "takes minutes even when optimised"]
fn a_hundred_thousand_gangs_split_from_free_nodes_start() {
    start_gangs_split_from_free_nodes(0..100_000);
}
