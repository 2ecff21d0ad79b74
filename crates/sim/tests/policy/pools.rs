//! Which nodes a job may use: selectors, taints and pools.

use allot_model::file::JobDraft;
use allot_model::format::AgentVersion;
use allot_state::NodeSpec;

use crate::script::Cluster;

const PRICED: &str = "[queue.default]\n[pool.dear]\ncost = 9\nallow = ['@ml']\n[pool.middling]\ncost = 2.5";

#[test]
fn a_selector_applies_to_every_group_and_a_groups_own_adds_to_it() {
    let nodes = ["cpu=1 role=gpu zone=a", "cpu=2 role=worker zone=a", "cpu=3 role=worker zone=b"];
    let mut cluster = Cluster::new("", &nodes);
    let file = "selector = { role = 'worker' }\n[[group]]\n[[group]]\nselector = 'zone notin (a)'\ncount = 4";
    let job = cluster.submit_file(file, None).unwrap();
    assert_eq!(cluster.places(job), "n2 n3 n3 n3");
}

#[test]
fn a_taint_keeps_out_all_that_do_not_tolerate_it() {
    let mut cluster = Cluster::new("", &["cpu=4 ~team=ml"]);
    let [plain, ..] =
        cluster.submit(["- 1x cpu=1", "- 1x cpu=1 tolerate=team=bi", "- 1x cpu=1 tolerate=team"]);
    assert_eq!(cluster.running(), [0, 0, 1]);
    assert!(cluster.says(plain, "unmatched").ends_with("does not tolerate: team=ml"));
}

#[test]
fn a_queues_default_selector_yields_to_the_jobs_and_its_required_one_does_not() {
    let queues =
        "[queue.p]\nrequired_selector = '!spot'\n[queue.'p.q']\ndefault_selector = { role = 'worker' }";
    let mut cluster =
        Cluster::new(queues, &["cpu=1 role=worker spot=yes", "cpu=2 role=big", "cpu=3 role=worker"]);
    let jobs = cluster.submit(["p.q 1x cpu=1", "p.q 1x cpu=1 on=role=big", "p.q 1x cpu=1 on=spot"]);
    assert_eq!(jobs.map(|job| cluster.places(job)), ["n3", "n2", ""]);
}

#[test]
fn a_job_uses_the_pools_that_are_open_to_it_cheapest_first() {
    let mut cluster = Cluster::new(PRICED, &["dear:cpu=2", "middling:cpu=2", "cpu=2"]);
    cluster.0.add_user("insider", &["ml"]).unwrap();
    let [outsider] = cluster.submit(["- 5x cpu=1 user=outsider"]);
    assert_eq!(cluster.places(outsider), "n3 n3 n2 n2");
    let [insider] = cluster.submit(["- 1x cpu=1 user=insider"]);
    assert_eq!(cluster.places(insider), "n1");
    assert!(
        cluster
            .try_enqueue("- 1x cpu=1 user=outsider pool=dear")
            .unwrap_err()
            .0
            .contains("pool dear is not open")
    );
}

#[test]
fn closing_a_pool_stops_new_starts_there_and_still_counts_what_runs() {
    let mut cluster = Cluster::new("", &["dear:cpu=2"]);
    let [job] = cluster.submit(["- 3x cpu=1"]);
    cluster.0.apply_queues(PRICED).unwrap();
    cluster.end(job, 0, allot_model::End::Exited(0));
    assert_eq!((cluster.running(), cluster.share("default")), (vec![1], "cpu=1".into()));
    assert_eq!(cluster.why(job), ["no_nodes", "pool_closed"]);
}

#[test]
fn what_can_never_run_is_warned_of_as_why_says_it_and_blocks_nobody() {
    let mut cluster = Cluster::new("queue.default.order = 'fifo'", &["cpu=4 role=worker", "cpu=16 role=big"]);
    let cases = [
        ("- 1x cpu=1 on=role=wroker", "unmatched", "matches the selector role=wroker"),
        ("- 1x cpu=8 on=role=worker", "too_large", "asks for cpu=8, and the most on any is cpu=4"),
        (
            "- 6x cpu=4 gang",
            "gang_too_large",
            "6 tasks ask for cpu=24 in all, and no pool can hold more than 5",
        ),
    ];
    for (job, kind, words) in cases {
        let [job] = cluster.submit([job]);
        let said = cluster.says(job, kind);
        assert!(said.contains(words) && cluster.warnings(job).contains(&said), "{said}");
    }
    cluster.run_for("1h");
    cluster.submit(["- 20x cpu=1"]);
    assert_eq!(cluster.running(), [0, 0, 0, 20]);
}

#[test]
fn a_node_that_gains_a_label_takes_the_work_that_waited_for_it() {
    let mut cluster = Cluster::new("", &["cpu=4"]);
    let [job] = cluster.submit(["- 1x cpu=1 on=ssd"]);
    let mut spec = (*cluster.0.state().nodes().named("n1").unwrap().spec).clone();
    spec.labels.insert("ssd".into(), "yes".into());
    cluster.0.join(spec).unwrap();
    cluster.0.settle();
    assert_eq!(cluster.places(job), "n1");
}

#[test]
fn a_pool_can_spread_instead_of_packing() {
    let mut cluster = Cluster::new("pool.default.packing = 'spread'", &["cpu=8,gpu=2", "cpu=8,gpu=2"]);
    let [tasks] = cluster.submit(["- 4x cpu=1,gpu=0.25"]);
    assert_eq!(cluster.places(tasks), "n2:0 n1:0 n2:1 n1:1");
    let [gang] = cluster.submit(["- 2x cpu=1 gang"]);
    assert_eq!(cluster.places(gang), "n2 n1");
}

#[test]
fn more_selectors_than_are_kept_all_find_their_nodes() {
    let mut cluster = Cluster::new("", &["cpu=500 zone=a", "cpu=500 zone=b"]);
    for round in 0..200 {
        let (zone, node) = [("a", "n1"), ("b", "n2")][round % 2];
        let [job] = cluster.submit([&format!("- 1x cpu=1 on=zone={zone},!x{}", round % 70)]);
        assert_eq!(cluster.places(job), node);
    }
}

#[test]
fn a_task_waits_for_an_agent_that_knows_its_fields() {
    let mut cluster = Cluster::new("", &["cpu=4"]);
    let upgraded = NodeSpec::clone(&cluster.0.state().nodes().named("n1").unwrap().spec);
    cluster.0.join(NodeSpec { agent_version: AgentVersion(1), ..upgraded.clone() }).unwrap();
    let draft = JobDraft::parse("command = ['true']\nmemory = 0", "/".as_ref()).unwrap();
    let mut spec = draft.resolve().unwrap();
    spec.groups[0].filter.min_agent_version = AgentVersion(2);
    let job = cluster.0.submit("ana", spec, Default::default()).unwrap();
    cluster.submit(["- 1x cpu=1"]);
    assert_eq!(cluster.running(), [0, 1]);
    assert!(cluster.says(job, "agents_too_old").contains("too old"));

    cluster.0.join(upgraded).unwrap();
    cluster.0.settle();
    assert_eq!(cluster.running(), [1, 1]);
}
