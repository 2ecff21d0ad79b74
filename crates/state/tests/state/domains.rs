//! Gangs that must stay within one value of a label.

use allot_model::NodeId;
use allot_state::{Command, Decision, NodeSpec, Reply, Stale};

use crate::log::{Log, node, placement, preemption};

#[test]
fn a_gang_is_neither_started_nor_nominated_across_domains() {
    let mut log = Log::with_queues("[queue.default]");
    let [a1, a2, b1] = [("a1", "a"), ("a2", "a"), ("b1", "b")].map(|(name, rack)| {
        let labels = [("rack".into(), rack.into())].into();
        match log.apply(Command::Join(NodeSpec { labels, ..node(name, "cpu=1") })) {
            Ok(Reply::Joined(id)) => id,
            other => panic!("{other:?}"),
        }
    });
    let unlabelled = ["u1", "u2"].map(|name| log.join(name, "cpu=1"));
    let gang = log.submit("gang = true\ncount = 2\nwithin = 'rack'");
    let start = |log: &Log, nodes: [NodeId; 2]| {
        log.clone().decide_one(Decision::Plan(nodes.map(|node| placement(gang, node, 1)).into()))
    };
    assert_eq!([[a1, b1], unlabelled].map(|nodes| start(&log, nodes)), [Err(Stale::SelectorMismatch); 2]);
    assert_eq!(start(&log, [a1, a2]), Ok(()));

    let victim = log.submit("");
    log.start(victim, a1, 1).unwrap();
    let mut preempt = |other| {
        log.decide_one(Decision::Preempt(vec![
            preemption(gang, a1, &[(victim, 0)]),
            preemption(gang, other, &[]),
        ]))
    };
    assert_eq!([b1, a2].map(&mut preempt), [Err(Stale::SelectorMismatch), Ok(())]);
}
