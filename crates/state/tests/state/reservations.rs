//! Reservations, which no user's change may break.

use std::time::Duration;

use allot_model::{End, JobChange, JobId, NodeId, SlipCause, Timestamp, UpdateError};
use allot_state::{Change, Decision, Rejection, Reservation, ReservationTerms, Slip};

use crate::log::{ADMIN, Log, add_user, placement};

const TEN_MINUTES: Duration = Duration::from_secs(600);

/// Reserves `nodes` for the job, or room under a cap if there are none, from ten minutes on.
fn reserve(log: &mut Log, job: JobId, nodes: &[NodeId]) -> Timestamp {
    let start = log.state.clock() + TEN_MINUTES;
    let places = nodes.iter().map(|node| placement(job, *node, 1)).collect();
    let terms =
        ReservationTerms { start: Some(start), is_open_ended: false, places, capacity: Default::default() };
    let reservation = Reservation { job, group: 0, nodes: nodes.into(), terms: Some(terms.into()) };
    log.decide_one(Decision::Reserve(vec![("default".into(), vec![reservation])])).unwrap();
    start
}

fn start(log: &mut Log, file: &str, node: NodeId) -> JobId {
    let job = log.submit(file);
    log.start(job, node, 1).unwrap();
    job
}

fn refusal(job: JobId, reserver: JobId) -> Result<(), Rejection> {
    Err(Rejection::UpdateRefused { job, why: UpdateError::IntoReservation(reserver) })
}

#[test]
fn a_time_limit_is_extended_only_into_what_the_reservation_leaves_over() {
    let mut log = Log::with_queues("[queue.default]");
    let [node, other] = ["n1", "n2"].map(|name| log.join(name, "cpu=4"));
    let [first, second, elsewhere] =
        [node, node, other].map(|node| start(&mut log, "time_limit = '1m'", node));
    let reserver = log.submit("cpu = 3");
    let promise = reserve(&mut log, reserver, &[node]);
    assert_eq!([reserver, first].map(|job| log.state.reserved_start(log.job(job))), [Some(promise), None]);

    log.set_time_limit(elsewhere, "2d").unwrap();
    log.set_time_limit(first, "2d").unwrap();
    assert_eq!(log.set_time_limit(second, "2d"), refusal(second, reserver));
    log.set_time_limit(second, "10m").unwrap();
    log.change(reserver, JobChange::Hold(true)).unwrap();
    log.set_time_limit(second, "2d").unwrap();
}

#[test]
fn neither_a_retry_nor_a_long_grace_gets_round_a_reservation() {
    let mut log = Log::with_queues("[queue.default]");
    let (node, job) = (log.join("n1", "cpu=2"), log.submit("count = 2\ntime_limit = '1m'"));
    log.start(job, node, 2).unwrap();
    log.exit(node, (job, 0, 1), End::Exited(1));
    let reserver = log.submit("cpu = 2");
    let promise = reserve(&mut log, reserver, &[node]);
    let long = Some(Duration::from_secs(86_400));
    let retry = JobChange::Retry { tasks: Vec::new(), memory: None, time_limit: long };
    assert_eq!(log.change(job, retry).map(drop), refusal(job, reserver));

    log.request(ADMIN, Change::Cancel { job: job.into(), grace: long }).unwrap();
    let job = log.job(job);
    assert_eq!(job.groups[0].live(1).unwrap().ends_by(&job.spec.groups[0]), Some(promise));
}

#[test]
fn a_reservation_under_a_cap_binds_the_jobs_under_that_cap() {
    let mut log = Log::with_queues("queue.default.max.cpu = 4\n[queue.other]");
    let node = log.join("n1", "cpu=64");
    let [inside, outside] = ["default", "other"]
        .map(|queue| start(&mut log, &format!("queue = '{queue}'\ntime_limit = '1m'"), node));
    let ana = add_user(&mut log, "ana");
    let reserver = log.submit_as(ana, "queue = 'default'\ncpu = 4");
    reserve(&mut log, reserver, &[]);
    assert_eq!(log.state.reserved_start(log.job(reserver)), None);
    assert_eq!(
        [inside, outside].map(|job| log.set_time_limit(job, "2d")),
        [refusal(inside, reserver), Ok(())]
    );
}

#[test]
fn a_capped_sweep_may_be_extended_into_its_own_reservation() {
    let mut log = Log::with_queues("queue.default.user_max.cpu = 1");
    let node = log.join("n1", "cpu=64");
    let sweep = start(&mut log, "count = 2\ntime_limit = '1m'", node);
    reserve(&mut log, sweep, &[]);
    log.set_time_limit(sweep, "2d").unwrap();
}

#[test]
fn a_slip_is_kept_until_the_group_starts() {
    let mut log = Log::with_queues("[queue.default]");
    let (node, job) = (log.join("n1", "cpu=1"), log.submit(""));
    let slip = Slip { job, group: 0, promised: log.now, cause: SlipCause::NodeUnavailable("n0".into()) };
    log.decide_one(Decision::Slips(vec![slip.clone(), Slip { job: JobId(9), ..slip.clone() }])).unwrap();
    assert_eq!(log.job(job).slip.as_deref(), Some(&slip));
    log.check_snapshot();
    log.start(job, node, 1).unwrap();
    assert_eq!(log.job(job).slip, None);
}
