//! Restoring a backup.

use allot_model::{Digest, End, JobId, TokenHash, TokenId};
use allot_state::{AttemptLocation, Change, Command, CommandResult, Decision, Rejection, Restore, codec};

use crate::log::{ADMIN, Log, blob, snapshot, upload};

fn backup(log: &Log) -> Vec<u8> {
    snapshot(&log.state)
}

fn send(log: &mut Log, offset: usize, data: &[u8]) -> CommandResult {
    log.request(ADMIN, Change::Restore(Restore::Piece { offset: offset as u64, data: data.into() }))
}

fn finish(log: &mut Log, bytes: &[u8]) -> CommandResult {
    log.request(
        ADMIN,
        Change::Restore(Restore::Finish { checksum: Digest::of(bytes), cluster: 7, skip_ids: 1000 }),
    )
}

fn restore(log: &mut Log, bytes: &[u8]) -> CommandResult {
    for (at, piece) in bytes.chunks(50).enumerate() {
        send(log, at * 50, piece)?;
    }
    finish(log, bytes)
}

#[test]
fn a_restore_reuses_no_id_no_attempt_and_no_index() {
    let mut old = Log::new();
    let node = old.join("n1", "cpu=2");
    let job = old.submit("count = 2");
    old.start(job, node, 1).unwrap();
    for _ in 0..100 {
        let _ = old.decide(Decision::Tick);
    }

    let mut new = Log::new();
    new.apply(Command::BeginLeaderEpoch { leader: "s1".into() }).unwrap();
    let leader_epoch = new.state.leader_epoch();
    restore(&mut new, &backup(&old)).unwrap();
    assert!(new.state.epoch() > old.state.epoch() && new.state.index() > old.state.index());
    assert_eq!(new.state.origin(), Some(7));
    assert_eq!(
        new.apply(Command::Decide { leader_epoch, decision: Decision::Tick }),
        Err(Rejection::StaleLeaderEpoch)
    );
    assert_eq!(new.submit(""), JobId(1002));

    new.exit(node, (job, 0, 1), End::NodeLost);
    new.start(job, node, 2).unwrap();
    let job = new.state.jobs().get(job).unwrap();
    let live = Some(AttemptLocation::Live { attempt: 100_001, node });
    assert!(matches!(job.attempt_location(0, 0, 1), Some(AttemptLocation::Ended { last: false, .. })));
    assert_eq!(
        [job.attempt_location(0, 0, 2), job.attempt_location(0, 1, 1)],
        [live, live],
        "readers step over the gap"
    );
    assert!(codec::read_snapshot(&mut &backup(&new)[..]).unwrap() == new.state);
}

#[test]
fn a_later_restore_of_the_same_backup_goes_past_the_first() {
    let mut old = Log::new();
    let node = old.join("n1", "cpu=2");
    let job = old.submit("");
    let next_after = |seconds| {
        let mut new = Log::new();
        new.now = old.now + std::time::Duration::from_secs(seconds);
        restore(&mut new, &backup(&old)).unwrap();
        new.start(job, node, 1).unwrap();
        (new.submit("").0, new.state.jobs().get(job).unwrap().groups[0].live(0).unwrap().number)
    };
    assert_eq!([next_after(10), next_after(70)], [(11_002, 100_101), (71_002, 100_701)]);
}

#[test]
fn a_restore_keeps_the_tokens_of_both_and_only_the_blobs_that_arrived() {
    let mut old = Log::new();
    let mut new = Log::new();
    let identity = old.state.tokens().get(ADMIN).unwrap().identity.clone();
    for (log, secret) in [(&mut old, "old"), (&mut new, "new")] {
        let identity = identity.clone();
        let hash = TokenHash::of(secret);
        log.request(ADMIN, Change::CreateToken { identity, hash, terms: Default::default() }).unwrap();
        log.request(ADMIN, upload(1, None)).unwrap();
    }
    old.request(ADMIN, upload(2, None)).unwrap();
    restore(&mut new, &backup(&old)).unwrap();
    let id = |secret| new.state.tokens().find(&TokenHash::of(secret)).unwrap().id;
    assert_eq!((id("old"), id("new")), (TokenId(2), TokenId(1003)));
    assert!(new.state.blobs().all().keys().eq([&blob(1)]));
}

#[test]
fn a_restored_cluster_refers_to_no_object_of_the_old_one() {
    let [mut old, mut new] = [2, 2].map(Log::at_version);
    for log in [&mut old, &mut new] {
        log.request(ADMIN, upload(1, None)).unwrap();
        log.request(ADMIN, upload(2, None)).unwrap();
    }
    let moved = |byte, id| (blob(byte), allot_state::ObjectId(id));
    old.decide(Decision::MoveBlobs(vec![moved(1, 10), moved(2, 20)])).unwrap();
    new.decide(Decision::MoveBlobs(vec![moved(1, 11), moved(1, 12), moved(3, 30)])).unwrap();
    restore(&mut new, &backup(&old)).unwrap();
    let objects = new.state.blobs().all().values().map(|blob| blob.object.map(|id| id.0));
    assert_eq!((Vec::from_iter(objects), new.state.blobs().count_in_s3()), (vec![Some(11), None], 1));
}

#[test]
fn only_a_whole_and_readable_backup_is_restored_and_only_into_a_new_cluster() {
    let old = Log::new();
    let mut new = Log::new();
    let bytes = backup(&old);
    send(&mut new, 0, &bytes[..10]).unwrap();
    assert_eq!(send(&mut new, 20, &bytes[20..]), Err(Rejection::BackupIncomplete));
    assert_eq!(finish(&mut new, &bytes), Err(Rejection::BackupIncomplete));
    assert_eq!(restore(&mut new, b"S\x01"), Err(Rejection::BackupUnreadable));

    restore(&mut new, &bytes).unwrap();
    assert_eq!(restore(&mut new, &bytes), Err(Rejection::ClusterNotNew));
}

#[test]
fn a_backup_from_a_later_version_is_refused_as_the_oldest_server_would_refuse_it() {
    let mut version_1 = Log::new();
    let mut version_2 = Log::at_version(2);
    assert_eq!(restore(&mut version_1, &backup(&version_2)), Err(Rejection::BackupUnreadable));
    assert_eq!(restore(&mut version_2, b"S\x09"), Err(Rejection::BackupTooNew { backup: 9, cluster: 2 }));
}

#[test]
fn the_cluster_version_never_falls_not_even_at_a_restore() {
    let mut log = Log::at_version(2);
    log.apply(Command::RaiseVersion(1)).unwrap();
    restore(&mut log, &backup(&Log::new())).unwrap();
    assert_eq!(log.state.version(), 2);
}
