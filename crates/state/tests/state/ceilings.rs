//! A queue's default time limit and memory, and its ceiling on time limits.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use allot_model::file::JobDraft;
use allot_model::{
    End, JobChange, JobId, JobSpec, JobUpdate, Overlap, Recurrence, Timestamp, format_duration,
};
use allot_state::{CeilingRefusal, Change, Decision, Firing, Rejection, Reply};

use crate::log::{ADMIN, Log, queues};

const QUEUES: &str = "
    [queue.default]
    [queue.batch]
    default_time_limit = '2h'
    max_time_limit = '10h'
    default_memory_per_cpu = '2Gi'
    [queue.'batch.long']
    [queue.'batch.short']
    max_time_limit = '30m'
    [queue.'batch.users'.template]
    default_memory_per_cpu = '1Gi'
    [[placement]]
    rule = 'requested'
    create = true
";

fn spec(file: &str) -> Arc<JobSpec> {
    JobDraft::parse(&format!("command = ['true']\n{file}"), Path::new("/")).unwrap().resolve().unwrap().into()
}

fn submit(log: &mut Log, file: &str) -> Result<JobId, Rejection> {
    log.request(ADMIN, Change::Submit(spec(file))).map(|reply| match reply {
        Reply::Submitted { job, .. } => job,
        other => panic!("{other:?}"),
    })
}

fn terms(log: &Log, job: JobId) -> String {
    let group = &log.job(job).spec.groups[0];
    format!("{} {}", group.request, group.time_limit.map_or("none".into(), format_duration))
}

fn move_to(log: &mut Log, job: JobId, queue: &str) -> Result<(), Rejection> {
    log.change(job, JobChange::Update(JobUpdate { queue: queue.parse().ok(), ..JobUpdate::default() }))
        .map(drop)
}

fn is_over_ceiling<T>(result: Result<T, Rejection>) -> bool {
    matches!(result, Err(Rejection::OverCeiling(refusal)) if matches!(*refusal, CeilingRefusal::TimeLimit { .. }))
}

#[test]
fn a_job_gets_only_the_defaults_that_it_leaves_open() {
    let mut log = Log::with_queues(QUEUES);
    for (file, expected) in [
        ("queue = 'default'\ncpu = 4", "cpu=4,memory=256Mi none"),
        ("queue = 'batch.long'\ncpu = 1.5", "cpu=1.5,memory=3Gi 2h"),
        ("queue = 'batch.long'\nmemory = '256Mi'\ntime_limit = '10h'", "cpu=1,memory=256Mi 10h"),
        ("queue = 'batch.long'\nmemory = 0", "cpu=1 2h"),
        ("queue = 'batch.long'\ncpu = 0", "memory=256Mi 2h"),
        ("queue = 'batch.short'", "cpu=1,memory=2Gi 30m"),
        ("queue = 'batch.users.ana'", "cpu=1,memory=1Gi 2h"),
    ] {
        let job = submit(&mut log, file).unwrap();
        assert_eq!(terms(&log, job), expected, "{file}");
    }
    assert!(is_over_ceiling(submit(&mut log, "queue = 'batch.users.bo'\ntime_limit = '11h'")));
    assert!(log.state.queues().at(&"batch.users.bo".parse().unwrap()).is_none());
    log.check_snapshot();
}

#[test]
fn a_job_that_moves_takes_the_new_defaults_and_must_fit_the_new_ceiling() {
    let mut log = Log::with_queues(QUEUES);
    let job = submit(&mut log, "queue = 'batch.long'").unwrap();
    for (queue, expected) in [("batch.short", "cpu=1,memory=2Gi 30m"), ("default", "cpu=1,memory=256Mi none")]
    {
        move_to(&mut log, job, queue).unwrap();
        assert_eq!(terms(&log, job), expected);
    }
    move_to(&mut log, job, "batch.long").unwrap();
    assert!(is_over_ceiling(log.set_time_limit(job, "11h")));
    log.set_time_limit(job, "2h").unwrap();
    assert!(is_over_ceiling(move_to(&mut log, job, "batch.short")), "the limit is now the user's own");
    log.check_snapshot();
}

#[test]
fn a_retry_meets_the_queue_as_it_is_now() {
    let mut log = Log::with_queues("[queue.default]");
    let node = log.join("n1", "cpu=8,memory=64Gi");
    let [open, long] = ["", "time_limit = '5h'"].map(|file| submit(&mut log, file).unwrap());
    log.request(ADMIN, queues("queue.root = { max_time_limit = '1h', default_memory_per_cpu = '1Gi' }"))
        .unwrap();
    for job in [open, long] {
        log.start(job, node, 1).unwrap();
        log.exit(node, (job, 0, 1), End::Exited(1));
    }
    let retry = |memory, hours: Option<u64>| JobChange::Retry {
        tasks: Vec::new(),
        memory,
        time_limit: hours.map(|hours| Duration::from_secs(hours * 3600)),
    };
    assert!(is_over_ceiling(log.change(open, retry(None, Some(2)))));
    assert!(is_over_ceiling(log.change(long, retry(None, None))));
    log.change(open, retry(None, None)).unwrap();
    log.change(long, retry(Some(3 << 30), Some(1))).unwrap();
    assert_eq!([open, long].map(|job| terms(&log, job)), ["cpu=1,memory=1Gi 1h", "cpu=1,memory=3Gi 1h"]);
    log.check_snapshot();
}

#[test]
fn a_schedule_takes_the_defaults_of_the_day_that_it_fires() {
    let mut log = Log::with_queues("queue.default.max_time_limit = '1h'");
    let recurrence = Recurrence {
        name: "nightly".into(),
        cron: "@daily".into(),
        time_zone: "UTC".into(),
        overlap: Overlap::Skip,
    };
    let first = Timestamp(log.now.0 + 1);
    let schedule = |file| Change::SetSchedule { recurrence: recurrence.clone(), spec: spec(file), first };
    assert!(is_over_ceiling(log.request(ADMIN, schedule("time_limit = '2h'"))));
    log.request(ADMIN, schedule("")).unwrap();
    log.request(ADMIN, queues("queue.default = { max_time_limit = '3h', default_memory_per_cpu = '1Gi' }"))
        .unwrap();
    log.decide_one(Decision::Fire(vec![Firing { schedule: 1, at: first, next: None }])).unwrap();
    assert_eq!(terms(&log, JobId(1)), "cpu=1,memory=1Gi 3h");
}

#[test]
fn a_grace_period_cannot_get_round_the_ceiling() {
    let mut log = Log::with_queues("queue.default.max_time_limit = '1h'");
    let refusal = submit(&mut log, "grace = '2h'").unwrap_err();
    assert!(refusal.to_string().ends_with("give a --grace of at most 1h"), "{refusal}");
    let (node, job) = (log.join("n1", "cpu=1"), log.submit(""));
    log.start(job, node, 1).unwrap();
    log.request(ADMIN, Change::Cancel { job: job.into(), grace: Some(Duration::MAX) }).unwrap();
    assert_eq!(log.job(job).groups[0].live(0).unwrap().stop.unwrap().grace.as_secs(), 3600);
}
