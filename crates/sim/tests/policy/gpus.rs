//! GPUs as devices.

use allot_model::End;
use allot_state::NodeSpec;

use crate::script::Cluster;

const GUARANTEED: &str =
    "[queue.a]\n[queue.b]\nguaranteed = { gpu = 2 }\npreemption.guarantee_timeout = '0s'";

#[test]
fn a_part_must_fit_on_one_gpu() {
    let mut cluster = Cluster::new("", &["gpu=2"]);
    let [_, half] = cluster.submit(["- 2x gpu=0.7 priority=1", "- 1x gpu=0.5"]);
    assert_eq!(cluster.running(), [2, 0]);
    assert!(cluster.says(half, "no_room").ends_with("the most that is free on any is gpu=0.3"));
    let [rest] = cluster.submit(["- 2x gpu=0.3"]);
    assert_eq!(cluster.places(rest), "n1:0 n1:1");
}

#[test]
fn parts_share_a_gpu_and_leave_whole_ones_whole() {
    let mut cluster = Cluster::new("", &["cpu=8,gpu=4"]);
    let [parts] = cluster.submit(["- 4x cpu=1,gpu=0.25"]);
    let [whole] = cluster.submit(["- 1x cpu=1,gpu=3"]);
    assert_eq!([parts, whole].map(|job| cluster.places(job)), ["n1:0 n1:0 n1:0 n1:0", "n1:1:2:3"]);
}

#[test]
fn free_capacity_that_moves_between_gpus_is_noticed() {
    let mut cluster = Cluster::new("", &["gpu=2"]);
    let [parts] = cluster.submit(["- 3x gpu=0.5"]);
    let [whole] = cluster.submit(["- 1x gpu=1"]);
    cluster.end(parts, 2, End::Exited(0));
    assert_eq!(cluster.places(whole), "n1:1");
}

#[test]
fn a_faulty_gpu_keeps_its_task_and_takes_no_other_until_it_is_healthy() {
    let mut cluster = Cluster::new("", &["gpu=2"]);
    let [first] = cluster.submit(["- 1x gpu=0.5"]);
    let healthy = NodeSpec::clone(&cluster.0.state().nodes().named("n1").unwrap().spec);
    cluster.0.join(NodeSpec { gpu_faults: [(0, "GPU-aa: lost".into())].into(), ..healthy.clone() }).unwrap();
    let [second] = cluster.submit(["- 3x gpu=0.5"]);
    assert_eq!([first, second].map(|job| cluster.places(job)), ["n1:0", "n1:1 n1:1"]);
    assert!(cluster.says(second, "gpu_fault").contains("GPU-aa: lost"));
    cluster.0.join(healthy).unwrap();
    cluster.run_for("1s");
    assert_eq!(cluster.running(), [1, 3]);
}

#[test]
fn work_with_no_gpu_does_not_strand_one() {
    let mut cluster = Cluster::new("", &["cpu=8,gpu=2", "cpu=64,gpu=2", "cpu=16"]);
    cluster.submit(["- 1x cpu=4,gpu=1"]);
    let [plain] = cluster.submit(["- 6x cpu=4"]);
    assert!(cluster.places(plain).starts_with("n3 n3 n3 n3 n2"), "{}", cluster.places(plain));
    cluster.submit(["- 3x cpu=4,gpu=1"]);
    assert_eq!(cluster.running(), [1, 6, 3]);
}

#[test]
fn a_claim_clears_one_gpu_and_not_parts_of_several() {
    let mut cluster = Cluster::new(GUARANTEED, &["gpu=2"]);
    let [parts] = cluster.submit(["a 8x gpu=0.25"]);
    for position in [7, 6, 0] {
        cluster.end(parts, position, End::Exited(0));
    }
    let [whole] = cluster.submit(["b 1x gpu=1"]);
    assert_eq!((cluster.places(whole), cluster.preempted()), ("n1:1".into(), vec![2, 0]));
}

#[test]
fn a_gpu_and_a_half_is_refused() {
    assert!(
        Cluster::new("", &[])
            .submit_file("gpu = 1.5", None)
            .unwrap_err()
            .0
            .contains("whole GPUs, or part of one")
    );
}

#[test]
fn a_part_goes_where_what_it_leaves_can_be_filled() {
    let mut cluster = Cluster::new("", &["gpu=1 host=a", "gpu=1 host=b", "gpu=1 host=c"]);
    cluster.submit(["- 1x gpu=0.55 on=host=a", "- 1x gpu=0.4 on=host=b", "- 1x gpu=0.3 on=host=c"]);
    // The fullest GPU has 0.45 free, and no task is as small as the 0.15 that this one would leave there.
    let [job] = cluster.submit(["- 1x gpu=0.3"]);
    assert_ne!(cluster.places(job), "n1:0");
}
