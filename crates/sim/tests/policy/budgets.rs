//! What budgets let start, and what a task that a budget stops may not cause.

use crate::script::Cluster;

const DAY: u64 = 86_400;

fn with_budget(budget: &str, more: &str, nodes: &[&str]) -> Cluster {
    Cluster::new(&format!("[queue.a]\nbudget = {{ {budget}, period = 'day' }}\n{more}\n[queue.b]"), nodes)
}

#[test]
fn a_task_with_a_limit_starts_only_if_all_of_it_fits_what_is_left() {
    let mut cluster = with_budget("cpu_hours = 10", "", &["cpu=100"]);
    let [long, _] = cluster.submit(["a 9x cpu=2 limit=2h", "a 1x cpu=1 limit=1h"]);
    assert_eq!(cluster.running(), [2, 1]);
    assert_eq!(cluster.why(long), ["budget"]);
    cluster.run_for("23h");
    assert_eq!(cluster.running(), [0, 0]);
    cluster.run_for("1h");
    assert_eq!(cluster.running(), [2, 0]);
}

#[test]
fn only_a_task_that_exceeds_the_whole_budget_gets_a_warning() {
    let mut cluster = with_budget("cpu_hours = 10", "", &["cpu=100"]);
    let [_, later, never] =
        cluster.submit(["a 1x cpu=1 limit=8h", "a 1x cpu=1 limit=8h", "a 1x cpu=1 limit=11h"]);
    assert_eq!(cluster.warnings(later), "");
    assert!(cluster.warnings(never).contains("the budget of root.a"), "{}", cluster.warnings(never));
}

#[test]
fn a_task_that_ends_early_gives_back_the_rest_of_its_limit() {
    let mut cluster = with_budget("cpu_hours = 10", "", &["cpu=100"]);
    let jobs = cluster.submit(["a 1x cpu=1 limit=8h for=1h"; 4]);
    cluster.run_for("2d");
    assert_eq!(jobs.map(|job| cluster.start_of(job).unwrap()), [0, 3600, 7200, DAY]);
}

#[test]
fn a_task_with_no_limit_starts_while_anything_is_left_and_is_not_killed() {
    let mut cluster = with_budget("cpu_hours = 1", "", &["cpu=100"]);
    cluster.submit(["a 1x cpu=1 for=5h"]);
    cluster.run_for("59m");
    cluster.submit(["a 1x cpu=50 for=1h"]);
    cluster.run_for("2m");
    let [late] = cluster.submit(["a 1x cpu=1"]);
    assert_eq!(cluster.running(), [1, 1, 0]);
    cluster.run_for("1d");
    assert_eq!(cluster.start_of(late), Some(DAY));
}

#[test]
fn a_budget_counts_one_rounds_starts_in_every_pool() {
    let mut cluster = with_budget("cpu_hours = 3", "", &["cpu=2", "other:cpu=8"]);
    cluster.submit(["a 9x cpu=1 limit=1h"]);
    assert_eq!(cluster.running(), [3]);
}

#[test]
fn a_gang_needs_the_budget_for_all_its_members() {
    let mut cluster = with_budget("cpu_hours = 3", "", &["cpu=8"]);
    cluster.submit(["a 4x cpu=1 limit=1h gang", "a 3x cpu=1 limit=1h gang"]);
    assert_eq!(cluster.running(), [0, 3]);
}

#[test]
fn a_budget_of_gpu_hours_stops_no_task_without_gpus() {
    let mut cluster = with_budget("gpu_hours = 0", "", &["cpu=8,gpu=1"]);
    cluster.submit(["a 1x cpu=1,gpu=1", "a 1x cpu=1"]);
    assert_eq!(cluster.running(), [0, 1]);
}

#[test]
fn a_budget_of_cost_leaves_a_free_pool_open_and_holds_on_nodes_of_any_size() {
    let mut cluster = with_budget("cost = 4", "[pool.dear]\ncost = 4", &["dear:cpu=2", "dear:cpu=8"]);
    // A task costs 2 on the small node, and 0.5 on the large.
    cluster.submit(["a 9x cpu=1 limit=1h"]);
    assert_eq!(cluster.running(), [2]);
    cluster.add_node("cpu=3");
    cluster.0.settle();
    assert_eq!(cluster.running(), [5]);
}

#[test]
fn a_users_budget_covers_the_subtree_and_stops_nobody_else() {
    let queues = "[queue.p]\nuser_budget = { cpu_hours = 2, period = 'week' }\n[queue.'p.a']\n[queue.'p.b']";
    let mut cluster = Cluster::new(queues, &["cpu=100"]);
    cluster.submit(["p.a 5x cpu=1 limit=1h", "p.b 5x cpu=1 limit=1h", "p.b 5x cpu=1 limit=1h user=bo"]);
    assert_eq!(cluster.running(), [1, 1, 2]);
}

#[test]
fn stopped_work_has_no_share_and_neither_preempts_nor_reserves() {
    let mut cluster = with_budget("cpu_hours = 1", "guaranteed.cpu = 4", &["cpu=4"]);
    cluster.submit(["b 99x cpu=1 limit=10m"]);
    cluster.submit(["a 1x cpu=4 limit=1h"]);
    cluster.run_for("1h");
    assert_eq!((cluster.running(), cluster.preempted()), (vec![4, 0], vec![0, 0]));
    assert_eq!((cluster.share("a"), cluster.share("b")), ("cpu=0".into(), "cpu=4".into()));
    assert!(cluster.0.state().reservations_in("default").iter().all(|reservation| reservation.job.0 == 1));
}

#[test]
fn no_more_tasks_are_preempted_than_the_budget_lets_start() {
    let mut cluster = with_budget("cpu_hours = 2", "guaranteed.cpu = 8", &["cpu=8"]);
    cluster.submit(["b 8x cpu=1 stubborn"]);
    cluster.submit(["a 8x cpu=1 limit=1h"]);
    cluster.run_for("30m");
    assert_eq!((cluster.running(), cluster.preempted()), (vec![6, 2], vec![2, 0]));
}

#[test]
fn waiting_work_leaves_the_demand_when_running_tasks_use_the_budget_up() {
    let mut cluster = with_budget("cpu_hours = 1", "", &["cpu=1"]);
    cluster.submit(["a 3x cpu=1"]);
    let demand = |cluster: &mut Cluster| cluster.queue("a").pools["default"].demand.to_string();
    cluster.run_for("59m");
    assert_eq!(demand(&mut cluster), "cpu=3");
    cluster.run_for("2m");
    assert_eq!(demand(&mut cluster), "cpu=1");
}

#[test]
fn a_task_that_no_period_can_cover_wakes_nobody() {
    let mut cluster = with_budget("cpu_hours = 1", "", &["cpu=4"]);
    cluster.submit(["a 1x cpu=1 limit=2h"]);
    assert!(cluster.running() == [0] && cluster.0.is_at_rest());
}

#[test]
fn a_stopped_job_does_not_use_up_the_limit_on_running_jobs() {
    let queues = "[queue.a]\nmax_running_jobs = 1\nuser_budget = { cpu_hours = 1, period = 'day' }";
    let mut cluster = Cluster::new(queues, &["cpu=4"]);
    let jobs = cluster.submit(["a 1x cpu=1 limit=1h", "a 1x cpu=1 limit=1h", "a 1x cpu=1 limit=1h user=bo"]);
    cluster.run_for("2d");
    assert_eq!(jobs.map(|job| cluster.start_of(job).unwrap()), [0, DAY, 3600]);
}

#[test]
fn a_pool_grows_only_for_what_the_budget_allows() {
    let pool = "[pool.cloud]\nprovider = 'p'\nmax_nodes = 9\nnode = { cpu = 1 }";
    let mut cluster = with_budget("cpu_hours = 2", pool, &[]);
    cluster.submit(["a 9x cpu=1 limit=1h"]);
    cluster.run_for("30m");
    assert_eq!((cluster.running(), cluster.0.state().pool_size("cloud")), (vec![2], 2));
    cluster.run_for("12h");
    assert_eq!(cluster.0.state().pool_size("cloud"), 0);
    cluster.run_for("12h");
    assert_eq!(cluster.running(), [2]);
}
