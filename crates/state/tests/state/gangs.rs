//! Gangs that run: their ports, their leaders, and sweeps of them.

use std::time::Duration;

use allot_model::{End, JobId, NodeId, Progress};
use allot_state::{AttemptFact, Command, Decision, GangPorts};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::changes::{FAILURE, SUCCESS};
use crate::invariants::{check_counts, check_usage};
use crate::log::{Log, placement};
use crate::requeues::{REQUEUED, attempt};

const PORTS: GangPorts = GangPorts { master: 20_001, pmi: 20_002 };
const LEADER_ENDED: End = End::LeaderEnded(());

fn report(log: &mut Log, node: NodeId, (job, index, number): (JobId, u32, u32), ports: GangPorts) {
    log.apply(Command::Fact(AttemptFact::GangPorts { node, attempt: attempt(job, index, number), ports }))
        .unwrap();
}

/// Whether each live member waits for ports, and those that it has.
fn ports(log: &Log, job: JobId) -> Vec<(bool, Option<GangPorts>)> {
    log.job(job).live_attempts().map(|(_, it)| (it.awaits_gang_ports, it.gang_ports)).collect()
}

#[test]
fn the_first_ports_that_the_leaders_node_reports_reach_every_member() {
    let mut log = Log::at_version(2);
    let [first, second] = ["n1", "n2"].map(|name| log.join_current(name, "cpu=1"));
    let job = log.submit("nodes = 2");
    let plan = Decision::Plan(vec![placement(job, first, 1), placement(job, second, 1)]);
    log.decide_one(plan.clone()).unwrap();
    let revision = |log: &Log| log.state.nodes().get(second).unwrap().revision;
    let (before, other) = (revision(&log), GangPorts { master: 1, pmi: 2 });

    report(&mut log, second, (job, 1, 1), other);
    report(&mut log, second, (job, 0, 1), other);
    report(&mut log, first, (job, 0, 2), other);
    assert_eq!(ports(&log, job), [(true, None); 2]);
    report(&mut log, first, (job, 0, 1), PORTS);
    report(&mut log, first, (job, 0, 1), other);
    assert_eq!((ports(&log, job), revision(&log)), (vec![(false, Some(PORTS)); 2], before + 1));

    log.exit(first, (job, 0, 1), SUCCESS);
    log.reload();
    let gang = log.job(job).gang(attempt(job, 1, 1)).unwrap();
    assert_eq!(
        (gang.rank, gang.leader, ports(&log, job)),
        (1, attempt(job, 0, 1), vec![(false, Some(PORTS))])
    );
    assert!(gang.members.iter().map(|member| member.node).eq([first, second]));

    log.exit(second, (job, 1, 1), End::Preempted);
    log.decide_one(plan).unwrap();
    assert_eq!(ports(&log, job), [(true, None); 2]);
}

#[test]
fn no_member_waits_for_ports_that_will_never_come() {
    let mut log = Log::at_version(2);
    let [old, new] = [log.join("old", "cpu=9"), log.join_current("new", "cpu=9")];
    let [old_leads, new_leads] = [[old, new], [new, old]].map(|nodes| {
        let job = log.submit("gang_size = 2");
        log.decide_one(Decision::Plan(nodes.map(|node| placement(job, node, 1)).into())).unwrap();
        job
    });
    assert_eq!(ports(&log, old_leads), [(false, None); 2]);
    log.exit(new, (new_leads, 0, 1), SUCCESS);
    assert_eq!(ports(&log, new_leads), [(false, None)]);
}

#[test]
fn a_leader_that_succeeds_ends_its_gang_in_success_however_the_others_stop() {
    for key in ["end_with_leader", "leader_only"] {
        let (mut log, job, node) = Log::running(&format!("gang_size = 5\nretries = 1\n{key} = true"));
        log.exit(node, (job, 1, 1), SUCCESS);
        assert_eq!(log.stops(job), [None; 4]);
        log.exit(node, (job, 0, 1), SUCCESS);
        assert_eq!(log.stops(job), [Some(LEADER_ENDED); 3]);
        assert!(log.requeue(job, "").is_err());
        for (index, end) in [(2, LEADER_ENDED), (3, FAILURE), (4, End::NodeLost)] {
            log.exit(node, (job, index, 1), end);
        }
        assert_eq!(log.ends(job), [SUCCESS, SUCCESS, LEADER_ENDED, LEADER_ENDED, LEADER_ENDED].map(Some));
        assert_eq!(log.job(job).progress(), Progress::Succeeded);
    }
}

#[test]
fn a_gang_that_ends_with_its_leader_still_fails_if_a_member_does_first_or_an_output_is_lost() {
    let cases = [
        [(0, End::Exited(3)), (1, End::GangFailed)],
        [(1, FAILURE), (0, End::GangFailed)],
        [(0, SUCCESS), (1, End::OutputsNotSaved)],
    ];
    for exits in cases {
        let (mut log, job, node) = Log::running("gang_size = 2\nend_with_leader = true");
        exits.into_iter().for_each(|(index, end)| log.exit(node, (job, index, 1), end));
        assert_eq!(log.job(job).progress(), Progress::Failed, "{exits:?}");
    }
}

#[test]
fn each_gang_of_a_sweep_has_its_own_ports_fate_and_retries() {
    let (mut log, job, node) = Log::running("gang_size = 2\nindexes = '1,3,4'\nmax_running = 2\nretries = 1");
    assert_eq!(log.live_indexes(job), [2, 3, 6, 7]);
    report(&mut log, node, (job, 6, 1), PORTS);
    assert_eq!(ports(&log, job), [(true, None), (true, None), (false, Some(PORTS)), (false, Some(PORTS))]);

    log.exit(node, (job, 3, 1), FAILURE);
    assert_eq!(
        (log.stops(job), log.job(job).groups[0].startable()),
        (vec![Some(End::GangFailed), None, None], 0)
    );
    log.exit(node, (job, 2, 1), End::GangFailed);
    log.start_all(job, node);
    assert_eq!(log.live_indexes(job), [6, 7, 8, 9]);
    log.end_attempts(job, |_| Some(SUCCESS));
    log.wait("1s");
    log.start_all(job, node);
    log.exit(node, (job, 2, 2), SUCCESS);
    log.exit(node, (job, 3, 2), FAILURE);
    assert_eq!(log.counts(job), [0, 0, 5, 1, 0]);

    assert_eq!(log.retry(job, "").unwrap().tasks, 2);
    log.start_all(job, node);
    assert_eq!(log.live_indexes(job), [2, 3]);
}

#[test]
fn cancelling_a_task_of_a_sweep_cancels_its_gang_and_max_failures_counts_gangs() {
    let (mut log, job, node) =
        Log::running("gang_size = 2\nindexes = '0-4'\nmax_running = 1\nmax_failures = 2");
    assert_eq!(log.cancel_tasks(job, "1 2").unwrap().tasks, 4);
    log.end_attempts(job, |_| Some(End::Preempted));
    for expected in [[4, 0, 0, 2, 4], [0, 0, 0, 4, 6]] {
        log.start_all(job, node);
        log.end_attempts(job, |_| Some(FAILURE));
        assert_eq!(log.counts(job), expected);
    }
}

#[test]
fn a_gang_in_which_only_one_member_fails_is_one_of_max_failures() {
    let (mut log, job, node) =
        Log::running("gang_size = 3\nindexes = '0-4'\nmax_running = 1\nmax_failures = 2");
    for (first, cancelled) in [(0, 0), (3, 9)] {
        log.start_all(job, node);
        for (rank, end) in [SUCCESS, SUCCESS, FAILURE].into_iter().enumerate() {
            log.exit(node, (job, first + rank as u32, 1), end);
        }
        assert_eq!(log.job(job).counts().cancelled, cancelled);
    }
}

#[test]
fn more_back_offs_than_one_command_ends_leave_no_gang_partly_ready() {
    let (mut log, job, _) = Log::running("gang_size = 1500\nindexes = '0-3'\nretries = 1");
    log.end_attempts(job, |_| Some(FAILURE));
    log.wait("1s");
    assert_eq!(log.job(job).groups[0].startable(), 4500);
}

const SWEEPS: [&str; 4] = [
    "gang_size = 3\nindexes = '0-5,84-87'\nretries = 1",
    "gang_size = 2\nindexes = '0-7'\nmax_running = 3\nend_with_leader = true\nretries = 2\nbackoff = '0s'",
    "gang_size = 4\nindexes = '0-3'\nafter_any = 1\nmax_failures = 3",
    "gang_size = 3\nend_with_leader = true\nretries = 3",
];

#[test]
fn in_random_histories_a_gang_always_waits_runs_and_finishes_whole() {
    let mut finished = 0;
    for seed in 0..40 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut log = Log::at_version(2);
        let nodes = ["n1", "n2"].map(|name| log.join_current(name, "cpu=1000"));
        let jobs = SWEEPS.map(|file| log.submit(file));
        for step in 0..200 {
            log.now = log.now + Duration::from_millis(400);
            let (job, node) = (*jobs.choose(&mut rng).unwrap(), *nodes.choose(&mut rng).unwrap());
            let tasks = *["", "0", "1-2", "4,7", "10-13", "255-256"].choose(&mut rng).unwrap();
            match rng.random_range(0..40) {
                0..14 => {
                    let size = log.job(job).spec.members_of(0);
                    _ = log.start(job, node, *[size, size, size, 1, size + 1].choose(&mut rng).unwrap());
                }
                14..28 => {
                    let ends = [SUCCESS, SUCCESS, SUCCESS, FAILURE, End::NodeLost, End::GangFailed, REQUEUED];
                    log.end_attempts(job, |_| rng.random_bool(0.5).then(|| *ends.choose(&mut rng).unwrap()));
                }
                28..30 => report(&mut log, node, (job, rng.random_range(0..7), 1), PORTS),
                30..33 => _ = log.requeue(job, tasks),
                33..35 => _ = log.cancel_tasks(job, tasks),
                35 => log.cancel(job),
                _ => _ = log.retry(job, tasks),
            }
            let case = format!("seed {seed}, step {step}");
            jobs.iter().for_each(|job| check_gangs(&log, *job, &case));
            if step % 40 == 0 {
                check_usage(&log.state, &case);
                check_counts(&log.state, &case);
                log.reload();
            }
        }
        finished += jobs.iter().map(|job| log.job(*job).counts().succeeded).sum::<u32>();
    }
    assert!(finished > 100, "only {finished} tasks succeeded");
}

fn check_gangs(log: &Log, job: JobId, case: &str) {
    let job = log.job(job);
    let size = job.spec.members_of(0);
    assert!(job.groups[0].startable().is_multiple_of(size), "{case}: part of a gang could start");
    assert!(job.counts().running <= job.spec.groups[0].max_running.unwrap_or(u32::MAX), "{case}");
    let tasks = Vec::from_iter(job.tasks(log.state.nodes(), (0, 0), None).map(|(_, task)| task));
    for gang in tasks.chunks(size as usize) {
        let stage = |at: usize| (gang[at].attempt, Some(gang[at].state).filter(|state| !state.is_finished()));
        assert!((1..gang.len()).all(|at| stage(at) == stage(0)), "{case}: {gang:?}");
    }
    for (id, attempt) in job.live_attempts() {
        let leader = job.attempt(job.gang(id).unwrap().leader);
        assert_eq!(attempt.awaits_gang_ports, leader.is_some_and(|it| it.awaits_gang_ports), "{case}: {id}");
        assert!(leader.is_none_or(|leader| leader.gang_ports == attempt.gang_ports), "{case}: {id}");
        let ends_with_leader = job.spec.ends_with_leader(0);
        assert!(
            !ends_with_leader || leader.is_some() || attempt.stop.is_some(),
            "{case}: {id} outlives its leader"
        );
    }
}
