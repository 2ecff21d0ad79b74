//! Results and the history: what is kept, until when, and whose quota it counts against.

use std::time::Duration;

use allot_model::format::AgentVersion;
use allot_model::{AttemptId, End, JobChange, JobId, JobUpdate, NodeId, TaskId, Timestamp, TokenId};
use allot_state::{
    Archiving, Change, Command, CommandResult, Decision, Exit, Extent, Flush, Job, LogPack, NodeSpec,
    Purpose, Recall, Rejection, Reply, Run, SegmentSummary, StoreSettings, StoredBlob, codec,
};

use crate::log::{ADMIN, CACHE_LIMIT, Log, add_user, blob, node, submission, upload};

const DAY: Duration = Duration::from_secs(86_400);
pub const SETTINGS: StoreSettings = StoreSettings {
    keep_results_for: Duration::from_secs(90 * 86_400),
    capacity: CACHE_LIMIT,
    user_quota: CACHE_LIMIT / 4,
};

pub fn store(byte: u8, purpose: Purpose) -> Change {
    let (digest, size) = (blob(byte), byte.into());
    Change::StoreBlob(StoredBlob { digest, size, limit: CACHE_LIMIT, purpose, object: None })
}

/// Moves the jobs to a segment, which is the empty blob `blob(byte)`.
pub fn archive(byte: u8, jobs: &[Job], log_packs: Vec<LogPack>) -> Decision {
    let finished_at = jobs.iter().filter_map(|job| job.finished_at).max().unwrap_or_default();
    let segment = SegmentSummary {
        digest: blob(byte),
        size: 0,
        jobs: jobs.len() as u32,
        ids: jobs.iter().map(|job| job.id..=job.id).collect(),
        finished: finished_at..=finished_at,
        expires_at: jobs.iter().filter_map(|job| job.results.expires_at).max().unwrap_or_default(),
        has_keys: false,
        has_dependencies: false,
    };
    let jobs = jobs.iter().map(|job| (job.id, job.results.revision)).collect();
    Decision::Archive(Archiving::Jobs { segment, replaces: None, jobs, log_packs }.into())
}

pub fn recall(job: &Job, segment: u64) -> Command {
    let data = codec::encode_job(2, job).unwrap().into();
    Command::Recall(Recall { job: job.id, segment, piece: 0, pieces: 1, data })
}

pub fn expire(results: Timestamp, records: Timestamp) -> Decision {
    Decision::Archive(Archiving::Expire { results, records }.into())
}

const NODE: NodeId = NodeId(1);

fn cluster() -> Log {
    let mut log = Log::at_version(2);
    log.apply(Command::Configure(SETTINGS)).unwrap();
    log.apply(Command::Join(NodeSpec { agent_version: AgentVersion(2), ..node("n1", "cpu=8") })).unwrap();
    log
}

fn attempt(job: JobId, number: u32) -> AttemptId {
    AttemptId { task: TaskId { job, group: 0, index: 0 }, number }
}

fn job(log: &Log, id: JobId) -> Job {
    Job::clone(log.state.jobs().get(id).unwrap())
}

fn start(log: &mut Log, user: TokenId, file: &str) -> JobId {
    let Ok(Reply::Submitted { job, .. }) = log.request(user, submission(file)) else { panic!("{file}") };
    log.start(job, NODE, 1).unwrap();
    job
}

fn save_outputs(log: &mut Log, job: JobId, byte: u8, missing: u64) -> CommandResult {
    log.request(ADMIN, store(byte, Purpose::Outputs { attempt: attempt(job, 1), missing }))
}

/// Runs a job whose output is `blob(byte)`.
fn produce(log: &mut Log, user: TokenId, byte: u8) -> JobId {
    let job = start(log, user, "outputs = 'out'");
    save_outputs(log, job, byte, 0).unwrap();
    log.exit(NODE, (job, 0, 1), End::Exited(0));
    job
}

fn used(log: &Log, user: &str) -> u64 {
    log.state.blobs().by_user().get(user).map_or(0, |used| used.bytes)
}

fn is_kept(log: &Log, byte: u8) -> bool {
    log.state.blobs().retained().any(|(digest, _)| digest == blob(byte))
}

fn keep(job: JobId, keep: Duration) -> Change {
    let change = JobChange::Update(JobUpdate { keep: Some(keep), ..JobUpdate::default() });
    Change::Job { job: job.into(), change: change.into() }
}

#[test]
fn a_task_succeeds_only_with_every_required_output() {
    let mut log = cluster();
    let file = "outputs = 'a'\noptional_outputs = 'b'";
    for (missing, succeeded) in [(Some(0), 1), (Some(0b10), 1), (Some(0b01), 0), (None, 0)] {
        let job = start(&mut log, ADMIN, file);
        if let Some(missing) = missing {
            save_outputs(&mut log, job, 1, missing).unwrap();
        }
        log.exit(NODE, (job, 0, 1), End::Exited(0));
        assert_eq!(log.counts(job), [0, 0, succeeded, 1 - succeeded, 0], "{missing:?}");
    }
}

#[test]
fn the_outputs_of_a_job_from_version_1_stay_optional() {
    let mut log = Log::new();
    log.join("n1", "cpu=8");
    let job = start(&mut log, ADMIN, "outputs = 'a'");
    log.apply(Command::RaiseVersion(2)).unwrap();
    save_outputs(&mut log, job, 1, 1).unwrap();
    log.exit(NODE, (job, 0, 1), End::Exited(0));
    assert_eq!(log.counts(job), [0, 0, 1, 0, 0]);
}

#[test]
fn results_stay_until_their_date_whatever_the_settings_become() {
    let mut log = cluster();
    let id = produce(&mut log, ADMIN, 7);
    let date = log.now + 90 * DAY;
    log.apply(Command::Configure(StoreSettings { keep_results_for: DAY, ..SETTINGS })).unwrap();
    let finished = job(&log, id);
    assert_eq!(finished.results.expires_at, Some(date));
    log.decide_one(archive(200, &[finished], Vec::new())).unwrap();
    assert!(log.state.jobs().get(id).is_none());

    // The record outlasts the results, even if the history is to be kept for less long than they are.
    log.decide_one(expire(Timestamp(date.0 - 1), date)).unwrap();
    assert!(is_kept(&log, 7) && is_kept(&log, 200));
    log.decide_one(expire(date, Timestamp(0))).unwrap();
    assert!(!is_kept(&log, 7) && is_kept(&log, 200));
    log.decide_one(expire(date, date)).unwrap();
    assert!(!is_kept(&log, 200) && log.state.history().segments.is_empty());
}

#[test]
fn a_job_that_changed_while_its_segment_was_written_stays_in_memory() {
    let mut log = cluster();
    let id = produce(&mut log, ADMIN, 7);
    let before = job(&log, id);
    log.request(ADMIN, keep(id, 400 * DAY)).unwrap();
    log.decide_one(archive(200, &[before], Vec::new())).unwrap();
    assert_eq!(job(&log, id).results.expires_at, Some(log.now + 400 * DAY));
    assert_eq!(log.state.history().job_count(), 0);
}

#[test]
fn a_log_pack_is_released_with_the_last_of_its_jobs() {
    let mut log = cluster();
    let ana = add_user(&mut log, "ana");
    let jobs = [1, 2].map(|_| {
        let id = start(&mut log, ana, "");
        let exit = Exit::unmeasured(attempt(id, 1), End::Exited(0));
        let exit = Exit { log: Some([[1].into(), [].into()]), ..exit };
        log.apply(Command::exits(NODE, [exit])).unwrap();
        let mut job = job(&log, id);
        let extent = Extent { digest: blob(9), position: 0, length: 9 };
        let run = Run { first: attempt(id, 1).into(), last: attempt(id, 1).into(), extent };
        job.results.logs.flush(Flush { from: 0, count: 1, replaces_last: false, run }).unwrap();
        job.results.log_pack = Some((JobId(1), 0));
        job
    });
    let expires_at = log.now + 90 * DAY;
    let pack =
        LogPack { id: (JobId(1), 0), jobs: 2, digest: blob(9), size: 9, user: "ana".into(), expires_at };
    log.decide_one(archive(200, &jobs, vec![pack])).unwrap();

    for (stored, left) in jobs.iter().zip([9, 0]) {
        assert_eq!(used(&log, "ana"), 9);
        log.apply(recall(stored, 1)).unwrap();
        log.request(ana, keep(stored.id, Duration::ZERO)).unwrap();
        log.decide_one(archive(201, &[job(&log, stored.id)], Vec::new())).unwrap();
        log.decide_one(expire(log.now, Timestamp(0))).unwrap();
        assert_eq!(used(&log, "ana"), left);
    }
}

#[test]
fn a_checkpoint_lasts_until_its_task_succeeds_and_a_late_one_is_ignored() {
    let mut log = cluster();
    let id = start(&mut log, ADMIN, "checkpoints = 'c'\nretries = 1\nbackoff = '0s'");
    log.request(ADMIN, store(3, Purpose::Checkpoint(attempt(id, 1)))).unwrap();
    log.exit(NODE, (id, 0, 1), End::Exited(1));
    log.start(id, NODE, 1).unwrap();
    let _ = log.request(ADMIN, store(4, Purpose::Checkpoint(attempt(id, 1))));
    assert_eq!(job(&log, id).checkpoint(0, 0), Some(blob(3)));
    assert!(is_kept(&log, 3));
    log.exit(NODE, (id, 0, 2), End::Exited(0));
    assert!(!is_kept(&log, 3));
}

#[test]
fn a_user_over_quota_has_new_work_refused_and_loses_nothing() {
    let mut log = cluster();
    let [ana, bo] = ["ana", "bo"].map(|user| add_user(&mut log, user));
    let id = produce(&mut log, ana, 30);
    assert_eq!(used(&log, "ana"), 30);
    for change in [submission(""), upload(1, None)] {
        assert!(matches!(log.request(ana, change.clone()), Err(Rejection::OverQuota(_))));
        log.request(bo, change).unwrap();
    }
    assert!(is_kept(&log, 30));
    assert_eq!(log.state.largest_items(&"ana".into())[0].job, Some(id));

    produce(&mut log, ADMIN, 40);
    log.request(ADMIN, submission("")).unwrap();
}

#[test]
fn deleting_results_frees_their_space_without_a_write_to_the_store() {
    let mut log = cluster();
    let ana = add_user(&mut log, "ana");
    let id = produce(&mut log, ana, 30);
    let stored = job(&log, id);
    log.decide_one(archive(200, std::slice::from_ref(&stored), Vec::new())).unwrap();
    log.apply(recall(&stored, 1)).unwrap();
    log.request(ana, keep(id, Duration::ZERO)).unwrap();
    assert!(used(&log, "ana") == 0 && !is_kept(&log, 30));
    assert!(job(&log, id).expired_at(Timestamp(0)).is_some());
    log.request(ana, submission("")).unwrap();
}

#[test]
fn a_nearly_full_store_refuses_its_largest_users_first() {
    let mut log = cluster();
    let [ana, bo] = ["ana", "bo"].map(|user| add_user(&mut log, user));
    produce(&mut log, ana, 20);
    produce(&mut log, bo, 2);
    produce(&mut log, ADMIN, 67);
    assert!(!log.state.is_store_nearly_full());
    log.request(ana, submission("")).unwrap();
    produce(&mut log, ADMIN, 1);
    assert!(log.state.is_store_nearly_full());
    assert!(matches!(log.request(ana, submission("")), Err(Rejection::OverQuota(_))));
    log.request(bo, submission("")).unwrap();
}
