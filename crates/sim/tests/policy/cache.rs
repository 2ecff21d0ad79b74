//! Eviction, and placement near blobs.

use std::time::Duration;

use allot_model::{Digest, JobId, RequestId, TokenId};
use allot_policy::CacheLimits;
use allot_state::{Change, Command, Decision, Purpose, Request, StoredBlob};

use crate::script::Cluster;

/// Public blobs of ten bytes each, uploaded a second apart.
fn with_blobs(nodes: &[&str], pinned: bool, count: u8) -> Cluster {
    let mut cluster = Cluster::new("[queue.a]\n[queue.b]", nodes);
    for digest in (1..=count).map(|byte| Digest([byte; 32])) {
        let store = Change::StoreBlob(StoredBlob {
            object: None,
            digest,
            size: 10,
            limit: u64::MAX,
            purpose: Purpose::Input { label: "f".into() },
        });
        for change in [store].into_iter().chain(pinned.then_some(Change::PinBlob { digest, public: true })) {
            let id = RequestId(cluster.0.state().index().into());
            cluster.0.apply(Command::Request(Request { id, author: TokenId(1), change })).unwrap();
        }
        cluster.run_for("1s");
    }
    cluster
}

fn nodes_of(cluster: &Cluster, job: JobId) -> Vec<u32> {
    cluster.0.state().jobs().get(job).unwrap().live_attempts().map(|(_, attempt)| attempt.node.0).collect()
}

#[test]
fn the_least_recently_used_go_until_both_limits_hold() {
    let mut cluster = with_blobs(&[], false, 4);
    cluster.run_for("1h");
    let evicted = |bytes, age| match (CacheLimits { bytes, age: Duration::from_secs(age) })
        .evict(cluster.0.state(), cluster.0.now())
    {
        Some(Decision::Evict(blobs)) => blobs.iter().map(|(_, digest)| digest.0[0]).collect(),
        _ => Vec::new(),
    };
    assert_eq!(
        [evicted(40, 9999), evicted(25, 9999), evicted(40, 3602)],
        [vec![], vec![1, 2], vec![1, 2, 3]]
    );

    let mut pinned = with_blobs(&[], true, 4);
    pinned.run_for("1h");
    assert_eq!(CacheLimits { bytes: 0, age: Duration::ZERO }.evict(pinned.0.state(), pinned.0.now()), None);
}

#[test]
fn a_task_goes_where_its_blob_has_been_and_elsewhere_at_once_if_that_is_full() {
    let mut cluster = with_blobs(&["cpu=2", "cpu=2", "cpu=4"], true, 2);
    cluster.submit(["a 1x cpu=3 blob=1 for=1s"]);
    cluster.run_for("1s");
    cluster.0.change_leader();
    let [warm, cold] = cluster.submit(["a 5x cpu=1 blob=1", "b 1x cpu=1 blob=2"]);
    assert_eq!((nodes_of(&cluster, warm), nodes_of(&cluster, cold)), (vec![3, 3, 3, 3, 1], vec![1]));
}
