//! What an autoscaled pool learns about the machines that its provider delivers.

use allot_model::Resource;
use allot_state::{Command, Decision, NodeSpec, Scale};

use crate::log::{ADMIN, Log, node, queues};

const POOL: &str =
    "pool.default = { provider = 'cloud', max_nodes = 9, node = { cpu = 4, memory = '16Gi' } }";

#[test]
fn a_pool_remembers_its_last_machine_until_its_node_setting_changes() {
    let mut log = Log::with_queues(POOL);
    log.decide_one(Decision::Scale(vec![Scale::Provision { pool: "default".into(), count: 4 }])).unwrap();
    for (serial, wait, memory, hours_to_retry) in
        [(1, "0s", 15, 1), (2, "0s", 15, 1), (3, "1h", 15, 4), (4, "0s", 16, 1)]
    {
        log.wait(wait);
        log.join(&format!("default-{serial}"), &format!("cpu=4,memory={memory}Gi"));
        let delivery = log.state.delivery("default").unwrap();
        assert_eq!(delivery.node.capacity.get(&Resource::Memory), memory << 30);
        assert_eq!(delivery.retry_at.since(log.state.clock()).as_secs(), hours_to_retry * 3600);
    }
    log.check_snapshot();
    for file in [&POOL.replace("16Gi", "15Gi"), POOL] {
        log.request(ADMIN, queues(file)).unwrap();
        assert_eq!(log.state.delivery("default"), None);
    }
}

#[test]
fn a_faulty_gpu_is_no_part_of_its_pool() {
    let mut log = Log::with_queues("[queue.default]");
    for (faults, expected) in [(&[1, 7][..], "cpu=1,gpu=3"), (&[], "cpu=1,gpu=4")] {
        let gpu_faults = faults.iter().map(|at| (*at, "fell off the bus".into())).collect();
        log.apply(Command::Join(NodeSpec { gpu_faults, ..node("n1", "cpu=1,gpu=4") })).unwrap();
        assert_eq!(log.state.nodes().pools()["default"].to_string(), expected);
    }
}
