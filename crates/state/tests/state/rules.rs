//! Each test checks one rule of `apply`.

use std::time::Duration;

use allot_model::{End, JobId, JobRef, NominationId, Progress, RequestId, Resource, Timestamp, TokenHash};
use allot_state::{
    Change, Command, CommandResult, Decision, Incarnation, NodeSpec, Rejection, Reply, Request, Stale,
    TaskPlacement, TokenChoice,
};

use crate::log::{ADMIN, Log, add_user, node, placement, preemption, queues, submission};

const FAILURE: End = End::Exited(1);
const SUCCESS: End = End::Exited(0);

fn submitted(job: u64) -> CommandResult {
    Ok(Reply::Submitted { job: JobId(job), queue: "default".parse().unwrap() })
}

#[test]
fn a_request_sent_twice_happens_once_until_it_is_forgotten() {
    let mut log = Log::new();
    let request = Command::Request(Request { id: RequestId(77), author: ADMIN, change: submission("") });
    assert_eq!(log.apply(request.clone()), submitted(1));
    // However far the leader's clock jumps, that counts as five seconds.
    log.now = log.now + Duration::from_secs(86_400);
    assert_eq!(log.apply(request.clone()), submitted(1));
    for _ in 0..594 {
        log.now = log.now + Duration::from_secs(1);
        assert_eq!(log.apply(request.clone()), submitted(1));
    }
    log.now = log.now + Duration::from_secs(1);
    assert_eq!(log.apply(request), submitted(2));
}

#[test]
fn every_part_of_a_plan_is_checked_again() {
    let mut log = Log::new();
    log.request(ADMIN, queues("queue.default.max.cpu = 3")).unwrap();
    let small = log.join("small", "cpu=2");
    let large = log.join("large", "cpu=8");
    let job = log.submit("count = 5");
    let elsewhere = log.submit("pool = 'gpu'");
    assert_eq!(log.start(job, large, 6), Err(Stale::NotWaiting));
    assert_eq!(log.start(job, small, 3), Err(Stale::InsufficientResources));
    assert!(matches!(log.start(job, large, 4), Err(Stale::OverCap(_))));
    assert_eq!(log.start(elsewhere, large, 1), Err(Stale::WrongPool));
    log.lose(large);
    assert_eq!(log.start(job, large, 1), Err(Stale::NodeNotReady));
    assert_eq!((log.start(job, small, 2), log.counts(job)), (Ok(()), [3, 2, 0, 0, 0]));
}

#[test]
fn speculative_exits_match_real_ones_and_exits_apply_even_if_their_refill_is_stale() {
    let mut log = Log::new();
    let node = log.join("n1", "cpu=1,memory=1Gi");
    let job = log.submit("count = 3");
    let old_epoch = log.state.leader_epoch();
    log.start(job, node, 1).unwrap();
    let exits = |index| {
        let attempt =
            allot_model::AttemptId { task: allot_model::TaskId { job, group: 0, index }, number: 1 };
        vec![(node, allot_state::Exit::unmeasured(attempt, End::Exited(0)))]
    };
    let refill = Some((old_epoch, vec![placement(job, node, 1)]));
    log.apply(Command::Exits { exits: exits(0), refill: refill.clone() }).unwrap();
    assert_eq!(log.counts(job), [1, 1, 1, 0, 0]);

    log.apply(Command::BeginLeaderEpoch { leader: "s2".into() }).unwrap();
    let speculated = log.state.apply_speculatively(&exits(1), log.now);
    assert_eq!(log.apply(Command::Exits { exits: exits(1), refill }), Err(Rejection::StaleLeaderEpoch));
    assert_eq!(log.counts(job), [1, 0, 2, 0, 0]);
    assert_eq!((speculated.jobs(), speculated.nodes()), (log.state.jobs(), log.state.nodes()));
}

#[test]
fn a_decision_from_an_earlier_leader_epoch_is_rejected() {
    let mut log = Log::new();
    let node = log.join("n1", "cpu=1");
    let leader_epoch = log.state.leader_epoch();
    log.apply(Command::BeginLeaderEpoch { leader: "s2".into() }).unwrap();
    assert_eq!(
        log.apply(Command::Decide {
            leader_epoch,
            decision: Decision::MarkLost(vec![log.ready_period(node)])
        }),
        Err(Rejection::StaleLeaderEpoch)
    );
    assert!(log.state.nodes().get(node).unwrap().is_ready());
}

#[test]
fn a_loss_from_an_earlier_ready_period_is_rejected() {
    let mut log = Log::new();
    let node = log.join("n1", "cpu=1");
    let earlier_period = log.ready_period(node);
    log.lose(node);
    log.apply(Command::NodeRejoined { node, settled: u64::MAX }).unwrap();
    assert_eq!(log.decide_one(Decision::MarkLost(vec![earlier_period])), Err(Stale::ReadyPeriodOver));
    assert!(log.state.nodes().get(node).unwrap().is_ready());
}

#[test]
fn a_failure_backs_off_and_counts_as_a_retry_and_a_loss_does_neither() {
    let mut log = Log::new();
    let first = log.join("n1", "cpu=1");
    let second = log.join("n2", "cpu=1");
    let job = log.submit("retries = 1\nbackoff = '5s'");
    log.start(job, first, 1).unwrap();
    log.lose(first);
    log.start(job, second, 1).unwrap();
    log.exit(second, (job, 0, 2), FAILURE);
    log.now = log.now + Duration::from_millis(4999);
    assert_eq!(log.start(job, second, 1), Err(Stale::NotWaiting));
    log.now = log.now + Duration::from_millis(1);
    log.start(job, second, 1).unwrap();
    log.exit(second, (job, 0, 3), FAILURE);
    assert_eq!(log.counts(job), [0, 0, 0, 1, 0]);
}

#[test]
fn a_back_off_outlives_a_clock_that_is_put_back() {
    let mut log = Log::new();
    let node = log.join("n1", "cpu=1");
    let job = log.submit("retries = 1");
    log.start(job, node, 1).unwrap();
    log.exit(node, (job, 0, 1), FAILURE);
    log.now = Timestamp(0);
    assert_eq!(log.start(job, node, 1), Err(Stale::NotWaiting));
    log.now = Timestamp(1000);
    assert_eq!(log.start(job, node, 1), Ok(()));
}

#[test]
fn a_lost_attempts_late_result_changes_nothing() {
    let mut log = Log::new();
    let node = log.join("n1", "cpu=1");
    let job = log.submit("");
    log.start(job, node, 1).unwrap();
    let before_the_loss = log.state.index();
    log.lose(node);
    log.apply(Command::NodeRejoined { node, settled: before_the_loss }).unwrap();
    assert_eq!(log.start(job, node, 1), Err(Stale::NodeNotReady));
    log.apply(Command::NodeRejoined { node, settled: before_the_loss + 1 }).unwrap();
    log.start(job, node, 1).unwrap();
    log.exit(node, (job, 0, 1), FAILURE);
    assert_eq!(log.counts(job), [0, 1, 0, 0, 0]);
    log.exit(node, (job, 0, 2), SUCCESS);
    log.exit(node, (job, 0, 2), FAILURE);
    assert_eq!(log.counts(job), [0, 0, 1, 0, 0]);
}

#[test]
fn another_boot_or_directory_gets_the_name_only_once_the_node_is_lost() {
    let mut log = Log::new();
    let id = log.join("n1", "cpu=1");
    let job = log.submit("");
    log.start(job, id, 1).unwrap();
    let new_incarnation = |directory| NodeSpec {
        incarnation: Incarnation { directory, boot: "second".into() },
        ..node("n1", "cpu=1")
    };
    for directory in [1, 2] {
        assert_eq!(
            log.apply(Command::Join(new_incarnation(directory))),
            Err(Rejection::NameInUse("n1".into()))
        );
    }
    log.lose(id);
    assert_eq!(
        (log.apply(Command::Join(new_incarnation(1))), log.counts(job)),
        (Ok(Reply::Joined(id)), [1, 0, 0, 0, 0])
    );
}

#[test]
fn a_cancelled_task_keeps_its_resources_until_it_exits_and_is_never_retried() {
    let mut log = Log::new();
    let node = log.join("n1", "cpu=3");
    let job = log.submit("count = 5\nretries = 3");
    log.start(job, node, 3).unwrap();
    log.cancel(job);
    assert_eq!(
        (log.counts(job), log.state.nodes().get(node).unwrap().free().is_zero()),
        ([0, 3, 0, 0, 2], true)
    );
    for (index, end) in [(0, End::Cancelled), (1, FAILURE), (2, SUCCESS)] {
        log.exit(node, (job, index, 1), end);
    }
    assert_eq!(
        (log.counts(job), log.state.jobs().get(job).unwrap().progress()),
        ([0, 0, 1, 0, 4], Progress::Cancelled)
    );
}

#[test]
fn a_queue_that_is_removed_in_use_drains() {
    let mut log = Log::new();
    log.request(ADMIN, queues("[queue.'team.a']\n[queue.b]")).unwrap();
    let node = log.join("n1", "cpu=2");
    let jobs: Vec<_> = (0..5).map(|_| log.submit("queue = 'team.a'")).collect();
    jobs[..2].iter().for_each(|job| log.start(*job, node, 1).unwrap());
    log.request(ADMIN, queues("[queue.b]")).unwrap();
    log.cancel(jobs[4]);
    let queue = log.state.queues().at(&"team.a".parse().unwrap()).unwrap().clone();
    let totals = log.state.queues().totals(queue.id).unwrap();
    assert_eq!((queue.draining, totals.running_jobs, totals.waiting_jobs), (true, 2, 2));
    assert_eq!(
        log.request(ADMIN, submission("queue = 'team.a'")),
        Err(Rejection::Draining(queue.path.clone()))
    );
    jobs.iter().for_each(|job| log.cancel(*job));
    jobs[..2].iter().for_each(|job| log.exit(node, (*job, 0, 1), End::Cancelled));
    let left: Vec<_> = log.state.queues().in_tree_order().map(|queue| queue.path.as_str()).collect();
    assert_eq!(left, ["root", "root.b"]);
}

#[test]
fn a_leaf_with_jobs_cannot_become_a_parent() {
    let mut log = Log::new();
    log.submit("");
    let before = log.state.queues().clone();
    let result = log.request(ADMIN, queues("[queue.new]\n[queue.'default.child']"));
    assert_eq!(
        (result, log.state.queues()),
        (Err(Rejection::LeafInUse("default".parse().unwrap())), &before)
    );
}

#[test]
fn amounts_that_could_wrap_round_are_rejected() {
    let mut log = Log::new();
    let Change::Submit(mut spec) = submission("count = 2") else { unreachable!() };
    std::sync::Arc::make_mut(&mut spec).groups[0]
        .request
        .set(&Resource::Named("fpga".into()), i64::MAX as u64);
    assert_eq!(log.request(ADMIN, Change::Submit(spec)), Err(Rejection::Malformed));
    assert_eq!(log.state.jobs().live_count(), 0);
}

#[test]
fn a_key_is_unique_among_its_owners_live_jobs_and_names_the_newest() {
    let mut log = Log::new();
    let ana = add_user(&mut log, "ana");
    let first = log.submit("key = 'etl'");
    assert_eq!(
        log.request(ADMIN, submission("key = 'etl'")),
        Err(Rejection::KeyInUse { key: "etl".into(), job: first })
    );
    log.cancel(first);
    let second = log.submit("key = 'etl'");
    assert_eq!(log.request(ana, submission("key = 'etl'")), submitted(3));
    let found = |user: &str| log.state.jobs().find(&JobRef::Key("etl".into()), &user.into()).unwrap().id;
    assert_eq!([found("admin"), found("ana")], [second, JobId(3)]);

    let for_a_third =
        |log: &Log| log.state.jobs().find(&JobRef::Key("etl".into()), &"bo".into()).map(|job| job.id);
    let first = vec![(second, "admin".into()), (JobId(3), "ana".into())];
    let ambiguous = Err(Rejection::AmbiguousKey { key: "etl".into(), users: 2, first });
    assert_eq!(for_a_third(&log), ambiguous);
    log.cancel(JobId(3));
    assert_eq!(for_a_third(&log), Ok(second));
    log.cancel(second);
    assert_eq!(for_a_third(&log), ambiguous);
}

#[test]
fn only_finished_jobs_are_purged_and_their_ids_are_not_reused() {
    let mut log = Log::new();
    let live = log.submit("");
    let finished = log.submit("");
    log.cancel(finished);
    log.decide(Decision::PurgeJobs(vec![live, finished])).unwrap();
    assert_eq!(log.state.jobs().all().keys().collect::<Vec<_>>(), [&live]);
    assert_eq!(log.submit(""), JobId(3));
}

#[test]
fn users_manage_only_their_own_and_an_admin_always_remains() {
    let mut log = Log::new();
    let ana = add_user(&mut log, "ana");
    let job = log.submit("");
    let cancel = Change::Cancel { job: job.into(), grace: None };
    let revoke = |token| Change::RevokeTokens(TokenChoice::Id(token));
    assert_eq!(log.request(ana, cancel), Err(Rejection::NotOwner { job, owner: "admin".into() }));
    assert_eq!(log.request(ana, queues("[queue.a]")), Err(Rejection::NotAdmin));
    assert_eq!(log.request(ana, revoke(ADMIN)), Err(Rejection::NotAdmin));
    assert_eq!(log.request(ADMIN, revoke(ADMIN)), Err(Rejection::LastAdmin));
    assert_eq!(log.request(ana, revoke(ana)), Ok(Reply::TokensRevoked(vec![ana])));
    assert_eq!(log.request(ana, submission("")), Err(Rejection::UnknownAuthor));
    let second_bootstrap = Command::Bootstrap { admin: "eve".into(), token: TokenHash::of("eve") };
    assert_eq!(log.apply(second_bootstrap), Err(Rejection::AlreadyBootstrapped));
}

#[test]
fn a_preemption_is_checked_again_and_happens_whole_or_not_at_all() {
    let mut log = Log::new();
    log.request(ADMIN, queues("[queue.default]\n[queue.safe]\npreemption.preemptable = false")).unwrap();
    let n1 = log.join("n1", "cpu=4");
    let [small, safe, large] = ["count = 9", "queue = 'safe'", "cpu = 2"].map(|file| log.submit(file));
    log.start(small, n1, 3).unwrap();
    log.start(safe, n1, 1).unwrap();
    let preempt = |log: &mut Log, victims: &[(JobId, u32)]| {
        let before = log.state.nodes().clone();
        let outcome = log.decide_one(Decision::Preempt(vec![preemption(large, n1, victims)]));
        assert_eq!(outcome.is_err(), *log.state.nodes() == before);
        outcome
    };
    assert_eq!(preempt(&mut log, &[(small, 0)]), Err(Stale::InsufficientResources));
    assert_eq!(preempt(&mut log, &[(small, 0), (small, 0)]), Err(Stale::VictimGone));
    assert_eq!(preempt(&mut log, &[(small, 0), (small, 7)]), Err(Stale::VictimGone));
    assert_eq!(preempt(&mut log, &[(small, 0), (safe, 0)]), Err(Stale::Protected));
    let mut meanwhile = log.clone();
    (0..2).for_each(|index| meanwhile.exit(n1, (small, index, 1), End::Exited(0)));
    assert_eq!(preempt(&mut meanwhile, &[(small, 2)]), Err(Stale::Unnecessary));

    assert_eq!(preempt(&mut log, &[(small, 0), (small, 1)]), Ok(()));
    assert_eq!(preempt(&mut log, &[(small, 2)]), Err(Stale::NotWaiting));
    let nominated =
        Decision::Plan(vec![TaskPlacement { nomination: Some(NominationId(1)), ..placement(large, n1, 1) }]);
    log.exit(n1, (small, 0, 1), End::Preempted);
    assert_eq!(
        (log.start(small, n1, 1), log.decide_one(nominated.clone())),
        (Err(Stale::InsufficientResources), Err(Stale::InsufficientResources))
    );
    log.exit(n1, (small, 1, 1), End::Preempted);
    assert_eq!(
        (log.decide_one(nominated.clone()), log.decide_one(nominated)),
        (Ok(()), Err(Stale::NominationGone))
    );
    assert_eq!(log.counts(small), [8, 1, 0, 0, 0]);
}

#[test]
fn a_queues_admins_manage_its_jobs_and_no_others() {
    let mut log = Log::new();
    log.request(ADMIN, queues("[queue.default]\n[queue.p]\nadmin = ['ana']\n[queue.p.q]")).unwrap();
    let ana = add_user(&mut log, "ana");
    let cancelled = ["queue = 'p.q'", ""].map(|file| {
        let job = log.submit(file).into();
        log.request(ana, Change::Cancel { job, grace: None }).is_ok()
    });
    assert_eq!(cancelled, [true, false]);
}
