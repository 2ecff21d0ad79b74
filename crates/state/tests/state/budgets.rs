//! Budgets by calendar period.

use allot_model::{BudgetPeriod, End, JobId, Timestamp, UpdateError, UsageQuery};
use allot_state::{Command, Decision, Rejection, Reply, Stale, TaskPlacement};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::log::{ADMIN, Log, add_user, placement, preemption, queues};

const TEN_HOURS_A_DAY: &str = "queue.default.budget = { cpu_hours = 10, period = 'day' }";

/// What is spent, committed and left of the budget's first amount.
fn figures(log: &Log, queue: &str, user: Option<&str>) -> [f64; 3] {
    let now = log.state.clock_at(log.now);
    let amount =
        log.state.budget_view(log.queue(queue), user.map(Into::into).as_ref(), now).unwrap().amounts[0];
    [amount.spent, amount.committed, amount.left]
}

fn is_over_budget(result: Result<(), Stale>) -> bool {
    matches!(result, Err(Stale::OverBudget(_)))
}

#[test]
fn a_task_with_a_time_limit_starts_only_if_all_of_it_fits() {
    let mut log = Log::with_queues(TEN_HOURS_A_DAY);
    let node = log.join("n1", "cpu=64");
    let job = log.submit("count = 9\ncpu = 2\ntime_limit = '2h'");
    assert!(is_over_budget(log.start(job, node, 3)));
    log.start(job, node, 2).unwrap();
    log.wait("30m");
    assert_eq!(figures(&log, "default", None), [2.0, 6.0, 2.0]);
    assert!(is_over_budget(log.start(job, node, 1)));
    let charge = log.state.charge(&log.job(job).spec.groups[0], "default", None);
    assert_eq!(
        log.state.over_budget(log.job(job), charge, log.state.clock()).unwrap().message(),
        "it may use 4 CPU hours by its time limit, and the budget of root.default has 2 CPU hours left, of 10 CPU \
         hours a day, after setting aside 6 CPU hours for running tasks; the budget renews at 2027-01-01T00:00:00.000Z"
    );

    log.exit(node, (job, 0, 1), End::Exited(0));
    assert_eq!(figures(&log, "default", None), [2.0, 3.0, 5.0], "an early end gives the rest back");
    log.start(job, node, 1).unwrap();
    let exact = log.submit("time_limit = '1h'");
    log.start(exact, node, 1).unwrap();
    assert_eq!(figures(&log, "default", None), [2.0, 8.0, 0.0]);
    log.check_snapshot();
}

#[test]
fn a_task_with_no_time_limit_starts_while_anything_is_left_and_is_never_killed() {
    let mut log = Log::with_queues(TEN_HOURS_A_DAY);
    let node = log.join("n1", "cpu=64");
    let job = log.submit("count = 9\ncpu = 5");
    log.start(job, node, 1).unwrap();
    log.wait("119m 59s");
    log.start(job, node, 1).unwrap();
    log.wait("1s");
    assert!(is_over_budget(log.start(job, node, 1)));
    log.wait("21h");
    assert!(log.job(job).live_attempts().all(|(_, attempt)| attempt.stop.is_none()));

    log.now = log.now + std::time::Duration::from_secs(90 * 60);
    assert_eq!(figures(&log, "default", None), [5.0, 0.0, 5.0], "the new day needs no entry");
    log.start(job, node, 1).unwrap();
    assert_eq!(figures(&log, "default", None), [5.0, 0.0, 5.0]);
}

#[test]
fn the_order_of_a_plan_does_not_matter() {
    let mut log = Log::with_queues(TEN_HOURS_A_DAY);
    let node = log.join("n1", "cpu=64");
    let [all, open] = ["time_limit = '10h'", "count = 2"].map(|file| log.submit(file));
    let plan = Decision::Plan(vec![placement(all, node, 1), placement(open, node, 1)]);
    assert_eq!(log.decide(plan), Ok(Reply::Decided { stale: Vec::new() }));
    assert!(is_over_budget(log.start(open, node, 1)));
}

#[test]
fn a_task_past_its_time_limit_is_charged_as_it_runs() {
    let mut log = Log::with_queues(TEN_HOURS_A_DAY);
    let node = log.join("n1", "cpu=64");
    for file in ["time_limit = '1h'\ngrace = '1d'", "time_limit = '5h'"] {
        let job = log.submit(file);
        log.start(job, node, 1).unwrap();
    }
    log.wait("3h");
    assert_eq!(figures(&log, "default", None), [6.0, 2.0, 2.0]);
}

#[test]
fn a_budget_stops_only_the_tasks_that_use_what_it_counts() {
    let file = "queue.default.budget = { gpu_hours = 0, cost = 6, period = 'week' }\npool.default.cost = 12";
    let mut log = Log::with_queues(file);
    let node = log.join("n1", "cpu=12,gpu=1");
    let gpu = log.submit("gpu = 1");
    assert!(is_over_budget(
        log.decide_one(Decision::Plan(vec![TaskPlacement { devices: 1, ..placement(gpu, node, 1) }]))
    ));
    // Each task takes a third of the node, and so costs 4 an hour.
    let job = log.submit("count = 3\ncpu = 4\ntime_limit = '45m'");
    log.start(job, node, 2).unwrap();
    assert!(is_over_budget(log.start(job, node, 1)));

    log.request(ADMIN, queues(&file.replace("12", "6"))).unwrap();
    log.start(job, node, 1).unwrap();
    log.check_snapshot();
}

#[test]
fn a_user_budget_covers_the_subtree_and_outlasts_a_created_queue() {
    let mut log = Log::with_queues(
        "[queue.p]\nuser_budget = { cpu_hours = 5, period = 'month' }\ntemplate.budget = { cpu_hours = 3, period = 'day' }
         [[placement]]\nrule = 'requested'\ncreate = true",
    );
    let node = log.join("n1", "cpu=64");
    let [ana, bo] = ["ana", "bo"].map(|user| add_user(&mut log, user));
    let first = log.submit_as(ana, "queue = 'p.a'");
    log.start(first, node, 1).unwrap();
    log.wait("2h");
    log.exit(node, (first, 0, 1), End::Exited(0));
    log.decide_one(Decision::Retire(vec![log.queue("p.a")])).unwrap();
    log.check_snapshot();

    let mut start = |user, file| {
        let job = log.submit_as(user, file);
        log.start(job, node, 1).err().map(|stale| match stale {
            Stale::OverBudget(queue) => log.state.queues().get(queue).unwrap().path.to_string(),
            other => panic!("{other:?}"),
        })
    };
    assert_eq!(start(bo, "queue = 'p.a'\ntime_limit = '2h'").as_deref(), Some("root.p.a"));
    assert_eq!(start(ana, "queue = 'p.b'\ntime_limit = '2h'"), None);
    assert_eq!(start(ana, "queue = 'p.c'\ntime_limit = '2h'").as_deref(), Some("root.p"));
    assert_eq!(start(bo, "queue = 'p.c'\ntime_limit = '2h'"), None);
    let views = log.state.budget_views(log.queue("p"), log.state.clock());
    let left = Vec::from_iter(views.iter().map(|view| (view.user.as_deref(), view.amounts[0].left)));
    assert_eq!(left, [(None, 5.0), (Some("ana"), 1.0), (Some("bo"), 3.0)]);
}

#[test]
fn extending_a_time_limit_must_fit_too() {
    let mut log = Log::with_queues(TEN_HOURS_A_DAY);
    let node = log.join("n1", "cpu=64");
    let job = log.submit("count = 2\ntime_limit = '1h'");
    log.start(job, node, 2).unwrap();
    log.wait("30m");
    let why = UpdateError::OverBudget("default".parse().unwrap());
    assert_eq!(log.set_time_limit(job, "5h 1s"), Err(Rejection::UpdateRefused { job, why }));
    log.set_time_limit(job, "5h").unwrap();
    assert_eq!(figures(&log, "default", None), [1.0, 9.0, 0.0]);
    log.set_time_limit(job, "2h").unwrap();
    assert_eq!(figures(&log, "default", None), [1.0, 3.0, 6.0]);
    log.check_snapshot();
}

#[test]
fn a_first_time_limit_of_a_running_task_must_fit_too() {
    let mut log = Log::with_queues(TEN_HOURS_A_DAY);
    let (node, job) = (log.join("n1", "cpu=64"), log.submit(""));
    log.start(job, node, 1).unwrap();
    log.wait("1h");
    let why = UpdateError::OverBudget("default".parse().unwrap());
    assert_eq!(log.set_time_limit(job, "30d"), Err(Rejection::UpdateRefused { job, why }));
    log.set_time_limit(job, "10h").unwrap();
    assert_eq!(figures(&log, "default", None), [1.0, 9.0, 0.0]);
}

#[test]
fn no_task_is_preempted_for_one_that_its_budget_would_stop() {
    let mut log = Log::with_queues(&format!("{TEN_HOURS_A_DAY}\n[queue.other]"));
    let [node, spare] = ["n1", "n2"].map(|name| log.join(name, "cpu=1"));
    let victim = log.submit("queue = 'other'");
    log.start(victim, node, 1).unwrap();
    let [large, claimant, late] =
        ["11h", "8h", "3h"].map(|limit| log.submit(&format!("time_limit = '{limit}'")));
    let preempt =
        |log: &mut Log, job| log.decide_one(Decision::Preempt(vec![preemption(job, node, &[(victim, 0)])]));
    assert!(is_over_budget(preempt(&mut log, large)));
    preempt(&mut log, claimant).unwrap();
    assert!(is_over_budget(log.start(late, spare, 1)), "the nomination holds its part");
    log.check_snapshot();

    log.exit(node, (victim, 0, 1), End::Preempted);
    let nomination = log.state.nodes().nominations_of(claimant).next().map(|(_, nomination)| nomination.id);
    log.decide_one(Decision::Plan(vec![TaskPlacement { nomination, ..placement(claimant, node, 1) }]))
        .unwrap();
    assert_eq!(figures(&log, "default", None), [0.0, 8.0, 2.0]);
}

#[test]
fn a_new_budget_counts_its_period_from_the_start_even_across_the_upgrade() {
    let mut log = Log::new();
    log.now = Timestamp(20_818 * 86_400_000);
    let (node, job) = (log.join("n1", "cpu=8"), log.submit("cpu = 2"));
    log.start(job, node, 1).unwrap();
    log.wait("27h");
    log.apply(Command::RaiseVersion(2)).unwrap();
    log.wait("1h");
    for (period, spent) in [("day", 8.0), ("week", 56.0), ("month", 8.0)] {
        let budget = format!("{{ cpu_hours = 100, period = '{period}' }}");
        log.request(ADMIN, queues(&format!("queue.root = {{ budget = {budget}, user_budget = {budget} }}")))
            .unwrap();
        assert_eq!([None, Some("admin")].map(|user| figures(&log, "root", user)[0]), [spent; 2], "{period}");
    }
}

#[test]
fn spending_at_a_wrong_time_lapses_with_the_true_period() {
    let mut log = Log::with_queues(TEN_HOURS_A_DAY);
    let (node, job, today) = (log.join("n1", "cpu=8"), log.submit(""), log.now);
    log.wait("400d");
    log.start(job, node, 1).unwrap();
    log.wait("10h");
    log.exit(node, (job, 0, 1), End::Exited(0));
    log.now = today;
    log.wait("1h");
    assert_eq!(figures(&log, "default", None)[2], 0.0);
    log.wait("23h");
    assert_eq!(figures(&log, "default", None)[2], 10.0);
}

#[test]
fn what_a_budget_has_spent_is_what_the_report_of_usage_shows() {
    for (seed, &period) in (0..9).zip(BudgetPeriod::ALL.iter().cycle()) {
        let mut rng = StdRng::seed_from_u64(seed);
        let file = format!(
            "queue.root.budget = {{ cpu_hours = 1e9, cost = 1e9, period = '{period}' }}\npool.default.cost = 3"
        );
        let mut log = Log::with_queues(&file);
        let node = log.join("n1", "cpu=1000");
        let mut running: Vec<JobId> = Vec::new();
        for step in 0..150 {
            log.now = Timestamp(log.now.0 + (1 << rng.random_range(0..30)) + rng.random_range(0..1000));
            if rng.random_bool(0.4) && !running.is_empty() {
                log.exit(
                    node,
                    (running.swap_remove(rng.random_range(0..running.len())), 0, 1),
                    End::Exited(0),
                );
            } else if rng.random_bool(0.7) {
                // The report merges the attempts of one account, and is exact only if each has its own.
                running
                    .push(log.submit(&format!("cpu = {}\nlabels.step = '{step}'", rng.random_range(1..5))));
                log.start(running[running.len() - 1], node, 1).unwrap();
            }
            let query = UsageQuery { since: period.around(log.now).start, ..UsageQuery::default() };
            let report = log.state.recent_usage(query, log.now).finish().rows.pop().unwrap_or_default();
            let view = log.state.budget_view(log.queue("root"), None, log.state.clock_at(log.now)).unwrap();
            for (amount, expected) in view.amounts.iter().zip([report.cpu_hours, report.cost]) {
                assert!(
                    (amount.spent - expected).abs() < 1e-6,
                    "seed {seed}, step {step}: {amount:?}, not {expected}"
                );
            }
        }
        log.check_snapshot();
    }
}
