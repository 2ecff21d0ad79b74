use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::io::{self, Read};
use std::path::Path;

use bytes::Bytes;
use futures_util::TryStreamExt;
use openraft::storage::{RaftLogStorage, RaftLogStorageExt};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{EntryPayload, RaftLogReader, StorageError};
use rand::Rng;
use tempfile::TempDir;

use super::*;
use crate::member::Binding;
use crate::traits::SnapshotWriter;
use crate::types::{
    Batch, Entry, MemberInfo, Membership, SnapshotMeta, StoredMembership, Types, log_id, vote,
};
use crate::{ClusterId, MAX_PROPOSAL_BYTES};

struct Stateless;

impl StateMachine for Stateless {
    fn apply(&mut self, _: u64, _: u64, proposals: &[Bytes]) -> io::Result<Vec<Bytes>> {
        Ok(proposals.to_vec())
    }

    fn publish(&mut self, _: u64) {}

    fn snapshot(&self) -> SnapshotWriter {
        Box::new(|out| out.write_all(b"state"))
    }

    fn restore(&mut self, _: u64, from: &mut dyn Read) -> io::Result<()> {
        assert_eq!(io::read_to_string(from)?, "state");
        Ok(())
    }
}

fn open(dir: &Path) -> Result<(Store, Lifecycle), OpenError> {
    let config = Config::new(dir.to_owned(), "a".into(), "a:1".into(), "http://a".into());
    let lifecycle = Lifecycle::default();
    Ok((Store::open(&config, Box::new(Stateless), &lifecycle)?, lifecycle))
}

fn entry(term: u64, index: u64, bytes: usize) -> Entry {
    let mut proposal = vec![0; bytes];
    rand::rng().fill_bytes(&mut proposal);
    let batch = Batch { time_ms: index, proposals: vec![proposal.into()] };
    Entry { log_id: log_id(term, 1, index), payload: EntryPayload::Normal(batch) }
}

/// Returns a closed directory whose log has been written to directly, bypassing the store.
async fn tampered(tamper: impl FnOnce(&Disk)) -> TempDir {
    let dir = TempDir::new().unwrap();
    let (store, lifecycle) = open(dir.path()).unwrap();
    store.close(&lifecycle).await;
    let disk = Disk::open(&dir.path().join("log")).unwrap();
    tamper(&disk);
    disk.sync().unwrap();
    dir
}

struct FreshStores;

impl StoreBuilder<Types, Log, StateMachineHandle, TempDir> for FreshStores {
    async fn build(&self) -> Result<(TempDir, Log, StateMachineHandle), StorageError<Types>> {
        let dir = TempDir::new().unwrap();
        let (store, _) = open(dir.path()).unwrap();
        Ok((dir, store.log.clone(), store.state_machine.clone()))
    }
}

#[tokio::test]
#[ignore = "the suite sleeps for 8 s; .ci/run runs it"]
async fn passes_the_storage_suite_of_openraft() {
    Suite::test_all(FreshStores).await.unwrap();
}

#[tokio::test]
async fn entries_of_every_size_survive_a_reopening_and_make_no_blobs() {
    let dir = TempDir::new().unwrap();
    let (mut store, lifecycle) = open(dir.path()).unwrap();
    let sizes = [0, 100, 8_170, 8_192, 20_000, 300_000, MAX_PROPOSAL_BYTES];
    let mut entries: Vec<_> =
        sizes.repeat(4).into_iter().zip(0..).map(|(size, i)| entry(1, i, size)).collect();
    store.log.blocking_append(entries.clone()).await.unwrap();

    // The truncation reaches below what is in memory, and short entries replace long ones.
    store.log.truncate_after(Some(entries[11].log_id)).await.unwrap();
    entries.splice(12.., (12..30).map(|index| entry(2, index, if index < 15 { 10 } else { 200_000 })));
    store.log.blocking_append(entries[12..].to_vec()).await.unwrap();
    store.log.save_vote(&vote(2, 1, true)).await.unwrap();
    store.log.save_committed(Some(entries[20].log_id)).await.unwrap();
    assert!(store.log.try_get_log_entries(..).await.unwrap() == entries);
    store.close(&lifecycle).await;

    let (mut store, lifecycle) = open(dir.path()).unwrap();
    let streamed: Vec<_> = store.log.entries_stream(..).await.try_collect().await.unwrap();
    assert!(streamed == entries);
    assert_eq!(store.log.read_vote().await.unwrap(), Some(vote(2, 1, true)));
    assert_eq!(store.log.read_committed().await.unwrap(), Some(entries[20].log_id));
    assert_eq!(store.log.limited_get_log_entries(15, 30).await.unwrap().len(), 6, "about a mebibyte");
    assert_eq!(dir.path().join("log/blobs").read_dir().unwrap().count(), 0, "sled never syncs a blob");
    store.close(&lifecycle).await;
}

#[tokio::test]
async fn a_purge_that_was_cut_short_is_finished_after_a_reopening() {
    let dir = tampered(|disk| {
        for index in 0..4 {
            disk.append(&entry(1, index, 400_000)).unwrap();
        }
        disk.set_purged(log_id(1, 1, 2)).unwrap();
        assert!(!disk.delete_before(3, 5).unwrap(), "half of an entry is left");
    })
    .await;
    let log_dir = dir.path().join("log");
    let disk = Disk::open(&log_dir).unwrap();
    let lifecycle = Lifecycle::default();
    let recovered = disk.recover().unwrap();
    let mut log = Log::start(disk, recovered, &lifecycle).unwrap();
    assert_eq!(log.try_get_log_entries(..).await.unwrap().len(), 1);
    // The writer deletes some purged chunks after every sync.
    for term in 1..5 {
        log.save_vote(&vote(term, 1, false)).await.unwrap();
    }
    log.close();
    lifecycle.join().await;
    let left: Vec<_> =
        Disk::open(&log_dir).unwrap().entries(0..u64::MAX).map(|e| e.unwrap().log_id).collect();
    assert_eq!(left, [log_id(1, 1, 3)]);
}

#[test]
fn the_tail_keeps_few_entries_however_small_they_are() {
    let empty = disk::Recovered { owner: None, vote: None, committed: None, purged: None, last: None };
    let mut tail = tail::Tail::new(empty);
    for index in 0..20_000 {
        tail.append(entry(1, index, 0));
        tail.written(index);
    }
    assert!((1024..=4096).contains(&tail.in_memory(&(0..u64::MAX)).count()));
}

#[tokio::test]
async fn an_opening_that_was_cut_short_does_no_harm() {
    let dir = tampered(|disk| _ = disk.append(&entry(1, 0, 9)).unwrap()).await;
    std::fs::write(dir.path().join("log/snap.00000000FFFFFFFF.generating"), "").unwrap();
    assert_eq!(open(dir.path()).unwrap().0.log.try_get_log_entries(..).await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_log_with_a_hole_is_refused() {
    let dir = tampered(|disk| _ = [0, 1, 3].map(|index| disk.append(&entry(1, index, 9)).unwrap())).await;
    assert!(matches!(open(dir.path()), Err(OpenError::Hole { index: 2, .. })));

    let dir = tampered(|disk| disk.set_committed(Some(log_id(1, 1, 5))).unwrap()).await;
    assert!(matches!(open(dir.path()), Err(OpenError::Hole { index: 0, .. })));
}

/// Opens a log whose sled has silently reverted to the point between two sets of writes.
async fn reverted(before: impl FnOnce(&Disk), after: impl FnOnce(&Disk)) -> Result<(), String> {
    let old = tampered(before).await;
    let new = TempDir::new().unwrap();
    let old_log = old.path().join("log");
    let new_log = new.path();
    for file in old_log.read_dir().unwrap().flatten().filter(|file| file.path().is_file()) {
        std::fs::copy(file.path(), new_log.join(file.file_name())).unwrap();
    }
    let disk = Disk::open(new_log).unwrap();
    after(&disk);
    disk.sync().unwrap();
    assert!(disk.recover().is_ok());
    std::fs::copy(new_log.join("watermark"), old_log.join("watermark")).unwrap();
    open(old.path()).map(drop).map_err(|error| error.to_string())
}

#[tokio::test]
async fn a_log_that_has_forgotten_an_entry_or_a_vote_is_refused() {
    let append = |disk: &Disk, term, index| _ = disk.append(&entry(term, index, 9)).unwrap();
    let before = |disk: &Disk| {
        disk.set_vote(&vote(2, 1, true)).unwrap();
        (0..5).for_each(|index| append(disk, 1, index));
    };
    let lost = reverted(before, |disk| append(disk, 1, 5)).await;
    assert!(lost.unwrap_err().contains("log is damaged: it has lost entries up to 5"));
    let lost = reverted(before, |disk| disk.set_vote(&vote(3, 2, false)).unwrap()).await;
    assert!(lost.unwrap_err().contains("latest vote"));
    let replace = |disk: &Disk| disk.remove_from(2).map(|()| append(disk, 2, 2)).unwrap();
    assert!(reverted(before, replace).await.unwrap_err().contains("up to 2"), "longer, but older");
    assert_eq!(reverted(before, |disk| disk.remove_from(2).unwrap()).await, Ok(()), "nothing is lost");
}

#[test]
fn a_snapshot_that_is_damaged_while_it_is_open_is_not_sent() {
    let dir = TempDir::new().unwrap();
    let meta = SnapshotMeta { last_log_id: Some(log_id(1, 1, 1)), ..Default::default() };
    let snapshot = Snapshots::open(dir.path()).unwrap().save(meta, Stateless.snapshot()).unwrap();
    let mut bytes = Vec::new();
    snapshot.contents().read_to_end(&mut bytes).unwrap();
    bytes[20] ^= 1;
    std::fs::write(dir.path().join("snapshot"), &bytes).unwrap();
    let error = snapshot.contents().read_to_end(&mut bytes).unwrap_err();
    assert!(error.to_string().ends_with("/snapshot is damaged: it fails its checksum"), "{error}");
}

#[tokio::test]
async fn a_slow_snapshot_does_not_replace_a_later_one() {
    let dir = TempDir::new().unwrap();
    let snapshots = Snapshots::open(dir.path()).unwrap();
    for index in [9, 5] {
        let meta = SnapshotMeta { last_log_id: Some(log_id(1, 1, index)), ..Default::default() };
        snapshots.save(meta, Stateless.snapshot()).unwrap();
    }
    let kept = Snapshots::open(dir.path()).unwrap().current().unwrap();
    assert_eq!(kept.meta.last_log_id, Some(log_id(1, 1, 9)));
    assert_eq!(dir.path().read_dir().unwrap().count(), 1, "nothing staged is left");
}

// The samples in `golden/` are what released servers have on their disks. `golden/README.md` describes them.

fn golden_path(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("golden").join(name)
}

fn golden(name: &str) -> Vec<u8> {
    let text = std::fs::read_to_string(golden_path(name)).unwrap();
    hex::decode(text.split_whitespace().collect::<String>()).unwrap()
}

/// Compares `value` with the readable file beside a sample. `ALLOT_BLESS=1` rewrites that file, and no other.
#[track_caller]
fn assert_meaning(sample: &str, value: &impl Debug) {
    let path = golden_path(sample).with_extension("txt");
    let actual = format!("{value:#?}\n");
    if std::env::var_os("ALLOT_BLESS").is_some() {
        std::fs::write(&path, &actual).unwrap();
    }
    assert_eq!(std::fs::read_to_string(path).unwrap(), actual, "see golden/README.md");
}

/// Checks that the sample decodes to `value`, and that `value` encodes to the sample.
#[track_caller]
fn check_sample<T: Debug + PartialEq>(
    name: &str,
    value: T,
    encode: impl Fn(&T) -> io::Result<Vec<u8>>,
    decode: impl Fn(&[u8]) -> io::Result<T>,
) {
    let decoded = decode(&golden(name)).unwrap();
    assert_eq!(decoded, value, "{name}");
    assert_meaning(name, &decoded);
    assert_eq!(hex::encode(encode(&value).unwrap()), hex::encode(golden(name)), "{name}");
}

#[test]
fn released_samples_are_never_edited() {
    let checksums = [
        ("entry-batch.v1.hex", 0xf03a_bbc8),
        ("entry-blank.v1.hex", 0x5e04_d1a6),
        ("entry-membership.v1.hex", 0x2e90_83cd),
        ("identity.v1.toml", 0x8c51_3580),
        ("owner.v1.hex", 0xd797_6b90),
        ("position.v1.hex", 0xb71d_6b1a),
        ("snapshot.v1.hex", 0x09a7_22e5),
        ("vote.v1.hex", 0x406e_0290),
        ("watermark.v1.hex", 0x63e4_e6eb),
    ];
    for (name, checksum) in checksums {
        assert_eq!(crc32fast::hash(&std::fs::read(golden_path(name)).unwrap()), checksum, "{name}");
    }
}

const A: u64 = 0x0123_4567_89ab_cdef;
const B: u64 = 0xfedc_ba98_7654_3210;

/// A membership halfway through a change from one voter to two.
fn membership() -> Membership {
    let info = |name: &str| MemberInfo {
        name: name.into(),
        peer_address: format!("{name}:7701"),
        client_address: format!("http://{name}:7700"),
    };
    let a = ServerId(A);
    let b = ServerId(B);
    let members = BTreeMap::from([(a, info("a")), (b, info("b"))]);
    Membership::new(vec![BTreeSet::from([a]), BTreeSet::from([a, b])], members).unwrap()
}

#[test]
fn version_1_records_keep_their_bytes() {
    let batch = Batch { time_ms: 1_700_000_000_000, proposals: vec!["one".into(), Bytes::new()] };
    for (name, payload) in [
        ("entry-blank.v1.hex", EntryPayload::Blank),
        ("entry-batch.v1.hex", EntryPayload::Normal(batch)),
        ("entry-membership.v1.hex", EntryPayload::Membership(membership())),
    ] {
        let entry = Entry { log_id: log_id(3, A, 300), payload };
        check_sample(name, entry, encode_entry, decode_entry);
    }
    let vote = vote(3, A, true);
    let position = Some(log_id(3, A, 300));
    check_sample("vote.v1.hex", vote, format::encode_vote, format::decode_vote);
    check_sample("position.v1.hex", position, |id| format::encode_position(*id), format::decode_position);
    check_sample("owner.v1.hex", ServerId(A), |id| format::encode_owner(*id), format::decode_owner);
    let flushed = watermark::FlushedPosition { vote: Some(vote), last: position };
    check_sample("watermark.v1.hex", flushed, |flushed| flushed.encode(), watermark::FlushedPosition::decode);
    let largest = watermark::FlushedPosition {
        vote: Some(crate::types::vote(B, B, true)),
        last: Some(log_id(B, B, B)),
    };
    assert!(watermark::FlushedPosition::decode(&largest.encode().unwrap()).unwrap() == largest);
}

#[test]
fn a_version_1_snapshot_keeps_its_bytes() {
    let dir = TempDir::new().unwrap();
    let last_membership = StoredMembership::new(Some(log_id(2, B, 7)), membership());
    let meta = SnapshotMeta { last_log_id: Some(log_id(3, A, 300)), last_membership };
    Snapshots::open(dir.path()).unwrap().save(meta.clone(), Stateless.snapshot()).unwrap();
    assert_eq!(
        hex::encode(std::fs::read(dir.path().join("snapshot")).unwrap()),
        hex::encode(golden("snapshot.v1.hex"))
    );

    let snapshot = Snapshots::open(dir.path()).unwrap().current().unwrap();
    assert_eq!(snapshot.meta, meta);
    let body = io::read_to_string(snapshot.body()).unwrap();
    assert_eq!(body, "state");
    assert_meaning("snapshot.v1.hex", &(snapshot.meta, body));
}

#[test]
fn a_version_1_identity_keeps_its_text() {
    let text = include_str!("../../golden/identity.v1.toml");
    let binding = Binding { cluster: ClusterId(0xc1), initial_members: vec![ServerId(A), ServerId(B)] };
    assert_eq!(identity::encode(ServerId(A), "a", Some(&binding)).unwrap(), text);
    assert_eq!(identity::decode(text).unwrap(), (ServerId(A), "a".into(), Some(binding)));
    assert_meaning("identity.v1.toml", &identity::decode(text).unwrap());
}

#[test]
fn every_envelope_of_an_unknown_version_is_refused_by_name() {
    let mut record = vec![2, 0xff, 0xff];
    record.extend(crc32fast::hash(&record).to_le_bytes());
    let error = OpenError::at(Path::new("data/log"))(decode_entry(&record).unwrap_err());
    assert_eq!(error.to_string(), "data/log has format version 2, which this release cannot read");

    let snapshot = [&b"ALLOTSNP"[..], &(record.len() as u32).to_le_bytes(), &record, &[0; 4]].concat();
    let mut watermark = [&[record.len() as u8][..], &record].concat();
    watermark.resize(64, 0);
    for (file, contents, named) in [
        ("snapshot", snapshot, "snapshot"),
        ("identity.toml", b"format = 2\nunknown = true".into(), "identity.toml"),
        ("log/watermark", watermark, "log"),
    ] {
        let dir = TempDir::new().unwrap();
        std::fs::create_dir(dir.path().join("log")).unwrap();
        std::fs::write(dir.path().join(file), contents).unwrap();
        let error = open(dir.path()).map(drop).unwrap_err().to_string();
        assert!(
            error.ends_with(&format!("/{named} has format version 2, which this release cannot read")),
            "{error}"
        );
    }
}

#[test]
fn a_record_that_claims_a_huge_length_is_refused() {
    // A batch at time 0, whose one proposal says that it has 2^60 bytes.
    let mut record = [&[1, 0, 0, 0, 1, 0, 1, 253][..], &(1_u64 << 60).to_le_bytes()].concat();
    record.extend(crc32fast::hash(&record).to_le_bytes());
    assert_eq!(decode_entry(&record).unwrap_err().kind(), io::ErrorKind::InvalidData);
}

#[test]
fn no_flipped_or_missing_byte_goes_unnoticed() {
    let corruptions = |whole: Vec<u8>| {
        (0..whole.len()).flat_map(move |at| {
            let mut flipped = whole.clone();
            flipped[at] ^= 0x10;
            [flipped, whole[..at].to_vec()]
        })
    };
    assert!(corruptions(golden("entry-membership.v1.hex")).all(|record| decode_entry(&record).is_err()));
    let mut identities = corruptions(include_bytes!("../../golden/identity.v1.toml").into());
    assert!(identities.all(|text| identity::decode(&String::from_utf8_lossy(&text)).is_err()));
    let dir = TempDir::new().unwrap();
    for file in corruptions(golden("snapshot.v1.hex")) {
        std::fs::write(dir.path().join("snapshot"), file).unwrap();
        assert!(matches!(Snapshots::open(dir.path()), Err(OpenError::Damaged { .. })));
    }
}
