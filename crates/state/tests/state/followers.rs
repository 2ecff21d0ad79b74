//! What a retry does to the groups and jobs that depend on the retried tasks.

use allot_model::{End, JobChange, JobId, NodeId, Overlap, Progress, Recurrence, Timestamp};
use allot_state::{Change, Command, Decision, Firing, Rejection, RetryWithRelatives, Stale};

use crate::changes::{FAILURE, SUCCESS};
use crate::log::{ADMIN, Log, queues, submission};

/// Runs every task that can start in the group. Returns their indexes and attempt numbers.
fn run(log: &mut Log, (job, group): (JobId, u32), node: NodeId, end: fn(u32) -> End) -> Vec<(u32, u32)> {
    log.start_group(job, group, node, u32::MAX);
    let mut ran = Vec::new();
    log.end_attempts(job, |id| {
        ran.extend((id.task.group == group).then_some((id.task.index, id.number)));
        (id.task.group == group).then(|| end(id.task.index))
    });
    ran
}

fn all_succeed(_: u32) -> End {
    SUCCESS
}

fn second_fails(index: u32) -> End {
    if index == 1 { FAILURE } else { SUCCESS }
}

/// A job of three tasks, of which the second has failed.
fn partly_failed(version: u32) -> (Log, JobId, NodeId) {
    let (mut log, node) = Log::with_node(version);
    let job = log.submit("count = 3");
    run(&mut log, (job, 0), node, second_fails);
    (log, job, node)
}

#[test]
fn a_group_that_succeeded_on_partial_outputs_runs_again_and_so_do_those_after_it() {
    let (mut log, node) = Log::with_node(2);
    let job = log.submit(
        "[[group]]\nname = 'report'\nafter = 'sum'\n[[group]]\nname = 'map'\ncount = 3\noutputs = ['o']\n\
         [[group]]\nname = 'sum'\nafter_any = 'map'\noutputs_of = 'map'\n\
         [[group]]\nname = 'alert'\nafter_failure = 'map'",
    );
    run(&mut log, (job, 1), node, |_| FAILURE);
    log.start_group(job, 2, node, 1);
    let before = log.counts(job);
    let refusal = log.retry(job, "").unwrap_err().to_string();
    assert!(refusal.contains("group sum is running on results that the retry would replace"), "{refusal}");
    assert_eq!(log.counts(job), before);
    [2, 0, 3].into_iter().for_each(|group| _ = run(&mut log, (job, group), node, all_succeed));

    assert_eq!(log.retry(job, "").unwrap().tasks, 5);
    assert_eq!(log.counts(job), [5, 0, 1, 0, 0]);
    log.reload();
    assert!([0, 2, 3].into_iter().all(|group| !log.start_group(job, group, node, 1)));
    run(&mut log, (job, 1), node, |_| FAILURE);
    assert_eq!(run(&mut log, (job, 2), node, all_succeed), [(0, 2)]);
    assert_eq!(run(&mut log, (job, 0), node, all_succeed), [(0, 2)]);
    assert!(!log.job(job).is_live());
}

#[test]
fn jobs_that_succeeded_after_a_partly_failed_job_run_again_in_order() {
    let (mut log, first, node) = partly_failed(2);
    let sum = log.submit(&format!("count = 2\nafter_any = {first}"));
    let each = log.submit(&format!("count = 2\nafter_each = {sum}"));
    let last = log.submit(&format!("after = {each}"));
    let alert = log.submit(&format!("after_failure = {first}"));
    [sum, each, last, alert].into_iter().for_each(|job| _ = run(&mut log, (job, 0), node, all_succeed));

    assert_eq!(log.retry(first, "").unwrap().rerun, [sum, each, last]);
    log.reload();
    assert!([sum, each, last].into_iter().all(|job| !log.start_group(job, 0, node, 1)));
    run(&mut log, (first, 0), node, all_succeed);

    // While the new run fails, the old results do not come back.
    assert_eq!(run(&mut log, (sum, 0), node, second_fails), [(0, 2), (1, 2)]);
    assert_eq!(run(&mut log, (each, 0), node, all_succeed), [(0, 2)]);
    assert_eq!([each, last].map(|job| log.job(job).progress()), [Progress::Cancelled; 2]);
    assert_eq!(log.retry(sum, "").unwrap().revived, [each, last]);
    assert!(!log.start_group(last, 0, node, 1));
    run(&mut log, (sum, 0), node, all_succeed);
    assert_eq!(run(&mut log, (each, 0), node, all_succeed), [(1, 2)]);
    assert_eq!(run(&mut log, (last, 0), node, all_succeed), [(0, 2)]);
    assert_eq!([sum, each, last, alert].map(|job| log.job(job).progress()), [Progress::Succeeded; 4]);
}

#[test]
fn a_follower_that_has_not_started_waits_again() {
    let (mut log, first, node) = partly_failed(2);
    let follower = log.submit(&format!("after_any = {first}"));
    log.retry(first, "").unwrap();
    assert!(!log.start_group(follower, 0, node, 1));
    run(&mut log, (first, 0), node, all_succeed);
    assert_eq!(run(&mut log, (follower, 0), node, all_succeed), [(0, 1)]);
}

#[test]
fn a_retry_is_refused_whole_if_a_follower_runs_or_cannot_run_again() {
    let (mut log, first, node) = partly_failed(2);
    let follower = log.submit(&format!("after_any = {first}\nno_rerun = true"));
    log.start(follower, node, 1).unwrap();
    for cause in ["wait until it ends, or cancel it", "has no_rerun"] {
        let (jobs, events) = (log.state.jobs().clone(), log.events.len());
        let refusal = log.retry(first, "").unwrap_err().to_string();
        assert!(refusal.starts_with("job 2 has used results") && refusal.contains(cause), "{refusal}");
        assert!(*log.state.jobs() == jobs && log.events.len() == events);
        log.end_attempts(follower, |_| Some(SUCCESS));
    }
}

#[test]
fn a_cancelled_follower_stays_cancelled_and_repeats_its_stale_tasks_if_it_is_retried() {
    let (mut log, first, node) = partly_failed(2);
    let follower = log.submit(&format!("count = 2\nafter_any = {first}"));
    log.start(follower, node, 1).unwrap();
    log.end_attempts(follower, |_| Some(SUCCESS));
    log.cancel(follower);
    let last = log.submit(&format!("count = 2\nafter_each = {follower}"));
    run(&mut log, (last, 0), node, all_succeed);
    log.retry(first, "").unwrap();
    assert_eq!([follower, last].map(|job| log.counts(job)), [[0, 0, 0, 0, 2]; 2]);

    log.retry(follower, "").unwrap();
    assert!(!log.start_group(follower, 0, node, 1));
    run(&mut log, (first, 0), node, all_succeed);
    assert_eq!(run(&mut log, (follower, 0), node, all_succeed), [(0, 2), (1, 1)]);
}

#[test]
fn a_task_that_is_cancelled_and_retried_still_waits_for_its_upstream_task() {
    let (mut log, node) = Log::with_node(2);
    let first = log.submit("count = 2");
    let follower = log.submit(&format!("count = 2\nafter_each = {first}"));
    log.cancel_tasks(follower, "1").unwrap();
    log.retry(follower, "1").unwrap();
    assert!(!log.start_group(follower, 0, node, 1));
    run(&mut log, (first, 0), node, all_succeed);
    assert_eq!(run(&mut log, (follower, 0), node, all_succeed), [(0, 1), (1, 1)]);
}

#[test]
fn a_schedules_later_run_is_no_follower_of_an_earlier_one() {
    let (mut log, node) = Log::with_node(2);
    let Change::Submit(spec) = submission("") else { unreachable!() };
    let recurrence = Recurrence {
        name: "s".into(),
        cron: "* * * * *".into(),
        time_zone: "UTC".into(),
        overlap: Overlap::Wait,
    };
    let times = [1, 2, 3].map(Timestamp);
    log.request(ADMIN, Change::SetSchedule { recurrence, spec, first: times[0] }).unwrap();
    let firings = times.windows(2).map(|pair| Firing { schedule: 1, at: pair[0], next: Some(pair[1]) });
    log.decide_one(Decision::Fire(firings.collect())).unwrap();
    assert_eq!(log.job(JobId(2)).awaits.len(), 1);
    run(&mut log, (JobId(1), 0), node, |_| FAILURE);
    run(&mut log, (JobId(2), 0), node, all_succeed);
    log.retry(JobId(1), "").unwrap();
    assert_eq!(log.job(JobId(2)).progress(), Progress::Succeeded);
}

#[test]
fn a_retry_fails_if_a_relative_has_left_memory() {
    let (mut log, first, node) = partly_failed(2);
    let follower = log.submit(&format!("after_any = {first}"));
    run(&mut log, (follower, 0), node, all_succeed);
    log.decide(Decision::PurgeJobs(vec![follower])).unwrap();
    let change = JobChange::Retry { tasks: Vec::new(), memory: None, time_limit: None }.into();
    let retry = RetryWithRelatives { job: first.into(), change, relatives: vec![first, follower] };
    assert_eq!(log.request(ADMIN, Change::Retry(retry.into())), Err(Rejection::NoSuchJob(follower.into())));
}

#[test]
fn at_version_1_a_server_can_see_that_a_retry_would_leave_a_stale_result() {
    let (mut log, first, node) = partly_failed(1);
    let follower = log.submit(&format!("after_any = {first}"));
    run(&mut log, (follower, 0), node, all_succeed);
    assert!(!log.state.has_stale_tasks(log.job(follower)));
    log.retry(first, "").unwrap();
    assert!(log.state.has_stale_tasks(log.job(follower)));
}

/// The follower has the queue's only admission when its upstream job is retried, and then ends its tasks.
fn retried_under_a_limit(version: u32) -> (Log, [JobId; 2], NodeId) {
    let (mut log, first, node) = partly_failed(version);
    log.request(ADMIN, queues("queue.default.max_running_jobs = 1")).unwrap();
    let follower = log.submit(&format!("count = 3\nafter_each = {first}"));
    log.decide_one(Decision::Admit(vec![follower])).unwrap();
    log.start(follower, node, 2).unwrap();
    log.retry(first, "").unwrap();
    assert_eq!(log.decide_one(Decision::Admit(vec![first])), Err(Stale::JobLimit));
    log.end_attempts(follower, |_| Some(SUCCESS));
    (log, [first, follower], node)
}

#[test]
fn a_follower_that_only_waits_gives_its_admission_to_the_job_that_it_waits_for() {
    for version in [1, 2] {
        let (mut log, jobs, node) = retried_under_a_limit(version);
        assert_eq!(log.job(jobs[1]).admitted, version == 1);
        log.apply(Command::RaiseVersion(2)).unwrap();
        assert_eq!(log.decide_one(Decision::Admit(vec![jobs[1]])), Err(Stale::NotWaiting));
        for job in jobs {
            log.decide_one(Decision::Admit(vec![job])).unwrap();
            run(&mut log, (job, 0), node, all_succeed);
            assert_eq!(log.job(job).progress(), Progress::Succeeded);
        }
    }
}
