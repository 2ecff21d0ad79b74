//! What `apply` checks of whole nodes, of nodes by name, and of gangs with one task on each node.

use allot_model::{End, Hardware, JobId, NodeId};
use allot_state::{Decision, GroupSize, Stale, TaskPlacement};

use crate::log::{Log, placement, preemption};

fn size(log: &mut Log, job: JobId, group: u32, cpus: u64) {
    let hardware = Hardware { cpu: cpus * 1000, ..Hardware::default() };
    let size = GroupSize { job, group, smallest: hardware, largest: hardware };
    log.decide_one(Decision::SizeWholeNodes(vec![size])).unwrap();
}

fn request(log: &Log, job: JobId) -> String {
    log.state.jobs().get(job).unwrap().spec.groups[0].request.to_string()
}

#[test]
fn an_exclusive_task_starts_only_on_an_idle_node_of_its_size_and_closes_it() {
    let mut log = Log::at_version(2);
    let [small, large] =
        [("small", "cpu=2,fpga=2"), ("large", "cpu=8")].map(|(name, size)| log.join(name, size));
    let [whole, other] =
        ["exclusive = true", "count = 2\ncpu = 0\nresources.fpga = 1"].map(|file| log.submit(file));
    assert_eq!(log.start(whole, small, 1), Err(Stale::SelectorMismatch));
    size(&mut log, whole, 0, 2);
    log.start(other, small, 1).unwrap();
    let starts = [large, small].map(|node| log.start(whole, node, 1));
    assert_eq!(starts, [Err(Stale::SelectorMismatch), Err(Stale::InsufficientResources)]);

    log.decide_one(Decision::Preempt(vec![preemption(whole, small, &[(other, 0)])])).unwrap();
    log.check_snapshot();
    log.exit(small, (other, 0, 1), End::Preempted);
    assert_eq!(log.start(other, small, 1), Err(Stale::InsufficientResources));
    size(&mut log, whole, 0, 8);
    let nomination = log.state.nodes().nominations_of(whole).map(|(_, own)| own.id).next();
    log.decide_one(Decision::Plan(vec![TaskPlacement { nomination, ..placement(whole, small, 1) }])).unwrap();
    size(&mut log, whole, 0, 8);
    assert_eq!(
        (request(&log, whole), log.start(other, small, 1)),
        ("cpu=2".into(), Err(Stale::InsufficientResources))
    );
    log.check_snapshot();
    log.exit(small, (whole, 0, 1), End::Exited(0));
    assert_eq!(log.start(other, small, 2), Ok(()));
}

#[test]
fn a_size_replaces_the_last_and_one_that_makes_no_sense_is_ignored() {
    let mut log = Log::at_version(2);
    let [whole, plain] = ["exclusive = true\ncpu = 3", ""].map(|file| log.submit(file));
    let sizes = [8, 4, 2].map(|cpus| {
        size(&mut log, whole, 0, cpus);
        request(&log, whole)
    });
    assert_eq!(sizes, ["cpu=8", "cpu=4", "cpu=3"]);
    for (job, group, cpus) in [(plain, 0, 8), (whole, 1, 8), (JobId(9), 0, 8), (whole, 0, 1 << 50)] {
        size(&mut log, job, group, cpus);
    }
    assert_eq!([whole, plain].map(|job| request(&log, job)), ["cpu=3", "cpu=1"]);
}

#[test]
fn members_start_on_different_nodes_that_their_job_names() {
    let mut log = Log::at_version(2);
    let [n1, n2, n3] = ["n1", "n2", "n3"].map(|name| log.join_current(name, "cpu=8"));
    let job = log.submit("nodes = 2\nindexes = '0-2'\nnot_on_nodes = ['n3']");
    let mut start = |nodes: &[NodeId]| {
        log.decide_one(Decision::Plan(nodes.iter().map(|node| placement(job, *node, 1)).collect()))
    };
    let outcomes = [&[n1, n1][..], &[n1], &[n1, n3], &[n1, n2, n2, n1]].map(&mut start);
    assert_eq!(
        outcomes,
        [Err(Stale::PartOfAGang), Err(Stale::PartOfAGang), Err(Stale::SelectorMismatch), Ok(())]
    );
    assert_eq!((log.start(job, n1, 2), log.counts(job)), (Err(Stale::PartOfAGang), [2, 4, 0, 0, 0]));
}
