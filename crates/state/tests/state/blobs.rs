//! The index of the shared cache.

use std::time::Duration;

use allot_model::{AttemptId, End, JobId, TaskId};
use allot_state::{Change, Decision, Rejection};

use crate::log::{ADMIN, Log, add_user, blob, submission_with, upload};

fn idle_after_an_hour(log: &mut Log) -> Vec<u8> {
    log.now = log.now + Duration::from_secs(3600);
    log.decide(Decision::Tick).unwrap();
    log.state.blobs().evictable().map(|(_, digest)| digest.0[0]).collect()
}

#[test]
fn a_checksum_grants_nothing_until_its_bytes_are_sent_or_made_public() {
    let mut log = Log::new();
    let [ana, bo, cy] = ["ana", "bo", "cy"].map(|user| add_user(&mut log, user));
    log.request(ana, upload(1, None)).unwrap();
    let pin = Change::PinBlob { digest: blob(1), public: true };
    assert_eq!(log.request(bo, submission_with(1)), Err(Rejection::NoSuchBlob(blob(1))));
    assert_eq!(log.request(bo, Change::RemoveBlob(blob(1))), Err(Rejection::NoSuchBlob(blob(1))));
    assert_eq!(log.request(bo, pin.clone()), Err(Rejection::NotYourBlob(blob(1))));
    log.request(bo, upload(1, None)).unwrap();
    log.request(bo, submission_with(1)).unwrap();

    log.request(ana, pin).unwrap();
    log.request(cy, submission_with(1)).unwrap();
    assert_eq!(log.request(cy, Change::RemoveBlob(blob(1))), Err(Rejection::NotYourBlob(blob(1))));
    log.request(ana, Change::RemoveBlob(blob(1))).unwrap();
    assert_eq!(log.request(cy, submission_with(1)), Err(Rejection::NoSuchBlob(blob(1))));
    assert_eq!(
        log.request(bo, Change::RemoveBlob(blob(1))),
        Err(Rejection::BlobInUse { digest: blob(1), jobs: 2 })
    );
}

#[test]
fn an_eviction_misses_a_blob_that_was_submitted_or_uploaded_since_it_was_chosen() {
    let mut log = Log::new();
    for byte in 1..=3 {
        log.request(ADMIN, upload(byte, None)).unwrap();
    }
    assert_eq!(log.state.blobs().evictable().count(), 0, "an upload waits for its submission");
    assert_eq!(idle_after_an_hour(&mut log), [1, 2, 3]);
    let eviction = Decision::Evict(log.state.blobs().evictable().collect());
    log.request(ADMIN, submission_with(1)).unwrap();
    log.cancel(JobId(1));
    log.request(ADMIN, upload(2, None)).unwrap();
    log.decide(eviction).unwrap();
    assert!(log.state.blobs().all().keys().eq(&[blob(1), blob(2)]));
    assert_eq!(log.request(ADMIN, submission_with(3)), Err(Rejection::NoSuchBlob(blob(3))));
}

#[test]
fn only_what_cannot_be_evicted_makes_the_cache_full() {
    let mut log = Log::new();
    log.request(ADMIN, upload(60, None)).unwrap();
    log.request(ADMIN, submission_with(60)).unwrap();
    assert_eq!(
        log.request(ADMIN, upload(50, None)),
        Err(Rejection::CacheFull { size: 50, kept: 60, limit: 100 })
    );
    log.cancel(JobId(1));
    log.request(ADMIN, upload(50, None)).unwrap();
}

#[test]
fn outputs_are_those_of_the_latest_attempt_and_last_as_long_as_their_job() {
    let mut log = Log::new();
    let node = log.join("n1", "cpu=1");
    let job = JobId(1);
    let attempt = |number| Some(AttemptId { task: TaskId { job, group: 0, index: 0 }, number });
    log.request(ADMIN, upload(1, None)).unwrap();
    log.request(ADMIN, submission_with(1)).unwrap();
    for (number, byte, code) in [(1, 2, 1), (2, 3, 0)] {
        log.start(job, node, 1).unwrap();
        log.request(ADMIN, upload(byte, attempt(number))).unwrap();
        log.exit(node, (job, 0, number), End::Exited(code));
    }
    log.request(ADMIN, upload(4, attempt(1))).unwrap();
    log.cancel(job);
    let (_, outputs) = log.state.output_views(log.state.jobs().get(job).unwrap(), (0, 0)).next().unwrap();
    assert_eq!((outputs.sha256, outputs.missing), (blob(3), vec!["b".to_owned()]));
    assert_eq!(idle_after_an_hour(&mut log), [1, 2]);
    log.decide(Decision::PurgeJobs(vec![job])).unwrap();
    assert_eq!(idle_after_an_hour(&mut log), [1, 2, 3]);
}
