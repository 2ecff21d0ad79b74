//! Starvation, and preemption across queues. Many of these are faults that other schedulers have had.

use allot_model::{Event, Resource, Rule};
use allot_state::{Decision, NodeSpec};

use crate::script::Cluster;

/// Every clock fires at once, and every queue may preempt for its whole fair share.
pub fn eager(queues: &str) -> String {
    format!(
        "{queues}\n[queue.root.preemption]\nguarantee_timeout = '0s'\nfair_share_timeout = '0s'\nfair_share_threshold = 1.0\n"
    )
}

/// Submits each job once the cluster has come to rest after the one before.
pub fn in_turn(queues: &str, nodes: &[&str], jobs: &[&str]) -> Cluster {
    let mut cluster = Cluster::new(queues, nodes);
    for job in jobs {
        cluster.enqueue(job);
        cluster.run_for("10m");
    }
    cluster
}

#[test]
fn a_guarantee_is_taken_back_on_time_and_its_victims_get_their_grace() {
    let mut cluster = Cluster::new("[queue.a]\n[queue.b]\nguaranteed.cpu = 3", &["cpu=8"]);
    cluster.submit(["a 8x cpu=1 stubborn"]);
    cluster.submit(["b 8x cpu=1"]);
    cluster.run_for("44s 999ms");
    assert_eq!(cluster.running(), [8, 0]);
    cluster.run_for("1ms");
    assert_eq!(cluster.running(), [5, 3]);
    // Its share is 4, but it has no fair-share timeout.
    cluster.run_for("1h");
    assert_eq!(cluster.preempted(), [3, 0]);
}

#[test]
fn a_parent_is_made_whole_and_its_users_are_lifted_to_their_own_threshold() {
    let queues = "queue.root.preemption.fair_share_timeout = '1s'\n[queue.batch]\n[queue.users]\nweight = 4\n\
        preemption.fair_share_threshold = 1.0\ntemplate.preemption.fair_share_threshold = 0.5\n\
        [[placement]]\nrule = 'requested'\n[[placement]]\nrule = 'user'\nparent = 'users'\ncreate = true";
    let cluster =
        in_turn(queues, &["cpu=20"], &["batch 20x cpu=1", "- 20x cpu=1 user=bo", "- 20x cpu=1 user=cy"]);
    assert_eq!((cluster.running(), cluster.preempted()), (vec![4, 12, 4], vec![16, 4, 0]));
}

#[test]
fn two_queues_do_not_evict_each_other_for_ever() {
    let queues = eager("queue.a.guaranteed.cpu = 3\nqueue.b.guaranteed.cpu = 3\n[queue.c]");
    let cluster = in_turn(&queues, &["cpu=6"], &["a 1x cpu=5", "c 1x cpu=1", "a 1x cpu=1 priority=5"]);
    assert_eq!((cluster.running(), cluster.preempted()), (vec![1, 1, 0], vec![0, 0, 0]));
}

#[test]
fn nobody_is_killed_for_a_task_that_would_still_not_fit() {
    let queues =
        eager("[queue.a]\n[queue.safe]\npreemption.preemptable = false\n[queue.b]\nguaranteed.cpu = 8");
    let mut cluster = Cluster::new(&queues, &["cpu=4"]);
    cluster.submit(["a 2x cpu=1", "safe 1x cpu=2"]);
    cluster.add_node("cpu=4");
    cluster.submit(["a 2x cpu=1", "safe 1x cpu=2"]);
    // Here the resources could be freed, but the job may not use them.
    cluster.add_node("other:cpu=4");
    cluster.submit(["a 1x cpu=4 pool=other"]);
    let [job] = cluster.submit(["b 2x cpu=4 pool=default"]);
    cluster.run_for("10m");
    assert_eq!(cluster.preempted(), [0; 6]);
    assert_eq!(cluster.why(job).last().unwrap(), "no_victims");
}

#[test]
fn a_queue_takes_only_what_it_asks_for() {
    let cluster =
        in_turn(&eager("[queue.a]\n[queue.b]\nweight = 10"), &["cpu=11"], &["a 11x cpu=1", "b 1x cpu=1"]);
    assert_eq!((cluster.running(), cluster.preempted()), (vec![10, 1], vec![1, 0]));
}

#[test]
fn idle_siblings_do_not_dilute_what_a_busy_one_takes_back() {
    let children: String = (0..10).map(|at| format!("[queue.high.c{at}]\n")).collect();
    let queues = eager(&format!("[queue.low]\nweight = 2\n[queue.high]\nweight = 8\n{children}"));
    let cluster = in_turn(&queues, &["cpu=100"], &["low 95x cpu=1", "high.c3 100x cpu=1"]);
    assert_eq!((cluster.running(), cluster.preempted()), (vec![20, 80], vec![75, 0]));
}

#[test]
fn tasks_larger_than_their_shares_take_turns_and_not_each_other() {
    let mut cluster = Cluster::new(&eager("queue.a.max.gpu = 10\nqueue.b.max.gpu = 10"), &["gpu=10"]);
    cluster.submit(["a 1x gpu=6 for=1h", "b 1x gpu=6"]);
    cluster.run_for("59m");
    assert_eq!(cluster.running(), [1, 0]);
    cluster.run_for("1m");
    assert_eq!((cluster.running(), cluster.preempted()), (vec![0, 1], vec![0, 0]));
}

#[test]
fn freed_resources_are_nominated_while_the_other_victims_stop() {
    let mut cluster = Cluster::new(&eager("[queue.a]\n[queue.b]\nguaranteed.cpu = 4"), &["cpu=4"]);
    cluster.submit(["a 1x cpu=1 stubborn", "a 9x cpu=1"]);
    cluster.submit(["b 1x cpu=4"]);
    assert_eq!(cluster.running(), [1, 0, 0]);
    cluster.run_for("15s");
    assert_eq!((cluster.running(), cluster.preempted()), (vec![0, 0, 1], vec![1, 3, 0]));
}

#[test]
fn a_slow_victim_delays_no_other_claimant() {
    let mut cluster = Cluster::new(&eager("[queue.a]\n[queue.b]\nguaranteed.cpu = 4"), &["cpu=4"]);
    cluster.submit(["a 1x cpu=2 stubborn", "a 2x cpu=1"]);
    cluster.submit(["b 4x cpu=1"]);
    assert_eq!(cluster.running(), [1, 0, 2]);
}

#[test]
fn a_nominated_task_takes_idle_resources_elsewhere_and_a_cancelled_one_loses_its_nomination() {
    let mut cluster = Cluster::new(&eager("[queue.a]\n[queue.b]\nguaranteed.cpu = 4"), &["cpu=2"]);
    cluster.submit(["a 2x cpu=1 stubborn"]);
    let [_, second] = cluster.submit(["b 1x cpu=1", "b 1x cpu=1"]);
    cluster.add_node("cpu=1");
    cluster.0.cancel(second).unwrap();
    cluster.0.settle();
    assert_eq!(cluster.running(), [2, 1, 0]);
    cluster.run_for("15s");
    assert_eq!(cluster.running(), [2, 1, 0]);
    assert!(cluster.0.state().nodes().all().values().all(|node| node.nominations.is_empty()));
}

#[test]
fn a_nomination_that_a_lowered_cap_makes_useless_is_released() {
    let mut cluster = Cluster::new(&eager("[queue.a]\n[queue.b]\nguaranteed.cpu = 2"), &["cpu=2"]);
    cluster.submit(["a 2x cpu=1 stubborn"]);
    cluster.submit(["b 2x cpu=1"]);
    cluster.0.apply_queues("[queue.a]\n[queue.b]\nmax.cpu = 1").unwrap();
    cluster.run_for("15s");
    assert_eq!(cluster.running(), [1, 1]);
}

#[test]
fn one_large_victim_serves_every_small_claimant_that_fits_in_it() {
    let queues = eager("[queue.a]\n[queue.b]\nguaranteed.cpu = 4");
    let cluster = in_turn(&queues, &["cpu=4"; 4], &["a 4x cpu=4 stubborn", "b 4x cpu=1"]);
    assert_eq!((cluster.running(), cluster.preempted()), (vec![3, 4], vec![1, 0]));
}

#[test]
fn victims_for_a_large_task_come_from_the_one_node_that_needs_fewest() {
    let mut cluster = Cluster::new(&eager("[queue.a]\n[queue.b]\nguaranteed.cpu = 4"), &["cpu=4"]);
    cluster.submit(["a 2x cpu=2"]);
    (0..3).for_each(|_| cluster.add_node("cpu=4"));
    cluster.submit(["a 12x cpu=1"]);
    cluster.submit(["b 1x cpu=4"]);
    assert_eq!((cluster.running(), cluster.preempted()), (vec![0, 12, 1], vec![2, 0, 0]));
}

#[test]
fn a_victim_that_a_later_one_makes_needless_is_spared() {
    let queues = eager("[queue.a]\norder = 'fifo'\n[queue.b]\nguaranteed.cpu = 3");
    let cluster = in_turn(&queues, &["cpu=4"], &["a 1x cpu=3", "a 1x cpu=1", "b 1x cpu=3"]);
    assert_eq!(cluster.preempted(), [1, 0, 0]);
}

#[test]
fn a_small_victim_does_not_protect_the_large_one_that_would_have_done() {
    // Only taking the task of 1 CPU and then the task of 3 leaves `a` over its guarantee before each
    // preemption.
    let queues = "[queue.a]\norder = 'fifo'\nguaranteed.cpu = 4\n[queue.b]\nguaranteed.cpu = 4\n[queue.c]\nguaranteed.cpu = 2";
    let mut cluster = in_turn(queues, &["cpu=6"], &["a 1x cpu=3", "a 1x cpu=1", "a 1x cpu=2"]);
    cluster.add_node("cpu=2");
    cluster.submit(["b 1x cpu=4"]);
    cluster.run_for("1m");
    assert_eq!(cluster.preempted(), [1, 1, 0, 0]);
}

#[test]
fn nothing_is_killed_for_demand_that_a_limit_forbids() {
    for limit in ["max.cpu = 2", "user_max.cpu = 2", "max_running_jobs = 1", "user_max_running_jobs = 1"] {
        let queues = eager(&format!("[queue.a]\n[queue.b]\nweight = 9\n{limit}"));
        let cluster = in_turn(&queues, &["cpu=10"], &["a 10x cpu=1", "b 2x cpu=1", "b 5x cpu=1"]);
        assert_eq!(cluster.preempted(), [2, 0, 0], "{limit}");
    }
}

#[test]
fn nothing_is_killed_while_any_open_pool_has_resources() {
    let queues = eager("[queue.a]\n[queue.b]\nguaranteed.cpu = 4");
    let cluster = in_turn(&queues, &["cpu=4", "spare:cpu=3"], &["a 4x cpu=1 pool=default", "b 4x cpu=1"]);
    assert_eq!((cluster.running(), cluster.preempted()), (vec![3, 4], vec![1, 0]));
}

#[test]
fn resources_that_a_cancelled_job_is_freeing_are_waited_for_unless_its_grace_is_long() {
    for (grace, running) in [("15s", [2, 2, 0]), ("1s", [0, 2, 2])] {
        let queues =
            eager(&format!("[queue.a]\npreemption.grace = '{grace}'\n[queue.b]\nguaranteed.cpu = 2"));
        let mut cluster = Cluster::new(&queues, &["cpu=4"]);
        let [cancelled, _] = cluster.submit(["a 2x cpu=1 stubborn", "a 2x cpu=1"]);
        cluster.0.cancel(cancelled).unwrap();
        cluster.submit(["b 2x cpu=1"]);
        cluster.run_for("2s");
        assert_eq!(cluster.running(), running);
        cluster.run_for("1m");
        assert_eq!((cluster.running(), cluster.preempted()), (vec![0, 2, 2], vec![0, 0, 0]));
    }
}

#[test]
fn a_batch_of_victims_never_pushes_its_queue_under_its_guarantee() {
    let queues = eager("queue.a.guaranteed.cpu = 5\nqueue.b.guaranteed.cpu = 4\nqueue.c.guaranteed.cpu = 1");
    let mut cluster = Cluster::new(&queues, &["cpu=8"]);
    cluster.submit(["a 8x cpu=1"]);
    cluster.add_node("cpu=2");
    cluster.submit(["b 1x cpu=4"]);
    assert_eq!(cluster.preempted(), [0, 0]);
}

#[test]
fn a_badly_starved_queue_is_made_whole_in_one_round() {
    let mut cluster = Cluster::new(&eager("[queue.a]\n[queue.b]"), &["cpu=100"; 10]);
    cluster.submit(["a 1000x cpu=1"]);
    cluster.enqueue("b 1000x cpu=1");
    cluster.0.step();
    assert!(matches!(&cluster.0.step()[..], [Decision::Preempt(all)] if all.len() == 500));
}

#[test]
fn a_resource_that_nobody_lacks_or_uses_stops_no_claim() {
    let queues = eager("[queue.a]\n[queue.b]");
    let by_cpu =
        in_turn(&queues, &["cpu=8,memory=64,gpu=4"], &["a 8x cpu=1,memory=1", "b 8x cpu=1,memory=1"]);
    let by_memory =
        in_turn(&queues, &["cpu=64,memory=8,gpu=4"], &["a 8x cpu=1,memory=1", "b 8x cpu=1,memory=1"]);
    assert_eq!([by_cpu.running(), by_memory.running()], [[4, 4]; 2]);
}

#[test]
fn queues_that_lean_on_different_resources_do_not_thrash() {
    let mut cluster = in_turn(
        &eager("[queue.a]\n[queue.b]"),
        &["cpu=9,memory=18"],
        &["a 9x cpu=1,memory=4", "b 9x cpu=3,memory=1"],
    );
    let at_rest = cluster.preempted();
    // Each arrival ends the protection of the tasks that earlier claims started.
    (0..5).for_each(|_| cluster.add_node("elsewhere:fpga=1"));
    cluster.run_for("1h");
    assert_eq!(cluster.preempted(), at_rest);
    assert!(at_rest.iter().sum::<u64>() <= 1 && cluster.running().iter().all(|running| *running > 0));
}

#[test]
fn a_queue_that_has_its_gpus_still_starves_for_its_cpus() {
    let queues = "[queue.a]\n[queue.b]\nguaranteed = { cpu = 4, gpu = 1 }";
    let cluster = in_turn(queues, &["cpu=8,gpu=1"], &["b 5x cpu=1,gpu=1", "a 7x cpu=1", "b 9x cpu=1"]);
    assert_eq!(cluster.running(), [1, 4, 3]);
}

#[test]
fn claims_reach_across_a_deep_tree_and_under_a_shared_cap() {
    let queues = eager("queue.p.max.cpu = 4\n[queue.p.a.b.c.d]\n[queue.p.a.x.y.z]");
    let cluster = in_turn(&queues, &["cpu=20"], &["p.a.b.c.d 9x cpu=1", "p.a.x.y.z 9x cpu=1"]);
    assert_eq!((cluster.running(), cluster.preempted()), (vec![2, 2], vec![2, 0]));
}

#[test]
fn protection_covers_a_subtree_on_every_path_and_still_lets_it_claim() {
    let queues = eager(
        "[queue.safe]\npreemption = { preemptable = false, within_queue = true }\n[queue.safe.x]\npreemption.preemptable = true\n\
         [queue.safe.y]\nguaranteed.cpu = 2\n[queue.b]\nguaranteed.cpu = 4",
    );
    let jobs = ["safe.x 8x cpu=1", "b 4x cpu=1", "safe.y 2x cpu=1", "safe.x 1x cpu=1 priority=9"];
    assert_eq!(in_turn(&queues, &["cpu=8"], &jobs).preempted(), [0; 4]);
    assert_eq!(in_turn(&queues, &["cpu=8"], &["b 8x cpu=1", "safe.x 8x cpu=1"]).running(), [4, 4]);
}

#[test]
fn priority_is_no_protection_against_another_queue_but_says_who_pays() {
    let jobs = ["a 3x cpu=1 priority=1", "a 5x cpu=1 priority=99", "b 9x cpu=1"];
    assert_eq!(in_turn(&eager("[queue.a]\n[queue.b]"), &["cpu=8"], &jobs).running(), [0, 4, 4]);
}

#[test]
fn drivers_go_last_even_at_the_cost_of_more_victims() {
    let mut cluster = Cluster::new(&eager("[queue.a]\n[queue.b]\nguaranteed.cpu = 4"), &["cpu=2"]);
    cluster.submit(["a 2x cpu=1"]);
    cluster.add_node("cpu=2");
    cluster.submit(["a 1x cpu=2 driver"]);
    cluster.submit(["b 1x cpu=2"]);
    assert_eq!(cluster.preempted(), [2, 0, 0]);
    cluster.submit(["b 1x cpu=2"]);
    assert_eq!(cluster.running(), [0, 0, 1, 1]);
}

#[test]
fn a_victim_uses_no_retry_and_knows_who_took_its_resources() {
    let mut cluster = Cluster::new(&eager("[queue.a]\n[queue.b]"), &["cpu=2"]);
    let [victim] = cluster.submit(["a 2x cpu=1 for=1h"]);
    cluster.submit(["b 1x cpu=1 for=1s user=bo"]);
    cluster.run_for("2h");
    let explanation = cluster.0.explain(victim).unwrap();
    assert_eq!(
        (explanation.job.tasks.succeeded, explanation.preemptions[0].grounds.rule),
        (2, Rule::FairShare)
    );
    assert_eq!(
        explanation.preemptions[0].to_string(),
        "job 1 task main.1 attempt 1 on n1 was preempted for job 2 of bo, by fair share: root.b used nothing against a \
         share of cpu=1, and root.a used cpu=2 against a share of cpu=1"
    );
}

#[test]
fn a_task_larger_than_the_threshold_still_claims() {
    let queues = "queue.root.preemption.fair_share_timeout = '1s'\n[queue.a]\n[queue.b]";
    assert_eq!(in_turn(queues, &["cpu=8"], &["a 8x cpu=1", "b 2x cpu=3"]).running(), [5, 1]);
}

#[test]
fn weight_zero_and_huge_guarantees_upset_nothing() {
    let huge = "guaranteed.memory = 9223372036854775807";
    let queues =
        eager(&format!("queue.z.weight = 0\n[queue.a]\nweight = 0\n{huge}\n[queue.b]\nweight = 0\n{huge}"));
    let cluster = in_turn(&queues, &["memory=8"], &["z 8x memory=1", "a 8x memory=1", "b 8x memory=1"]);
    assert_eq!(cluster.running(), [0, 4, 4]);
}

#[test]
fn a_clock_restarts_after_a_quiet_period_and_outlives_a_leader() {
    let mut cluster = Cluster::new("[queue.a]\n[queue.b]\nguaranteed.cpu = 1", &["cpu=2"]);
    cluster.submit(["a 2x cpu=1"]);
    let [early] = cluster.submit(["b 1x cpu=1"]);
    cluster.run_for("29s");
    cluster.0.cancel(early).unwrap();
    cluster.run_for("1h");
    cluster.submit(["b 1x cpu=1"]);
    cluster.run_for("29s");
    assert_eq!(cluster.running(), [2, 0, 0]);
    cluster.0.change_leader();
    cluster.run_for("1s");
    assert_eq!(cluster.running(), [1, 0, 1]);
}

#[test]
fn a_queue_whose_tasks_turn_over_at_its_share_never_starves() {
    let mut cluster = Cluster::new(&eager("[queue.a]\n[queue.b]"), &["cpu=8"]);
    cluster.submit(["a 900x cpu=1 for=3s", "b 900x cpu=1 for=7s"]);
    for _ in 0..60 {
        cluster.run_for("1s");
        assert!(cluster.0.state().queues().clocks().is_empty());
    }
}

#[test]
fn a_draining_queue_gives_resources_back_and_then_goes() {
    let mut cluster = Cluster::new(&eager("[queue.a]\n[queue.b]"), &["cpu=4"]);
    let [old] = cluster.submit(["a 4x cpu=1 stubborn"]);
    cluster.0.apply_queues(&eager("[queue.b]")).unwrap();
    cluster.submit(["b 4x cpu=1"]);
    cluster.0.cancel(old).unwrap();
    cluster.run_for("15s");
    assert_eq!((cluster.running(), cluster.0.queues().len()), (vec![0, 4], 2));
}

#[test]
fn observing_records_each_victim_once_and_kills_nothing() {
    for observer in ["a", "b"] {
        let queues =
            eager(&format!("[queue.a]\n[queue.b]\n[queue.{observer}.preemption]\nobserve_only = true"));
        let mut cluster = in_turn(&queues, &["cpu=8"], &["a 8x cpu=1", "b 3x cpu=1", "a 1x cpu=1"]);
        let events = cluster.0.take_events();
        let observed = events
            .iter()
            .filter(|(_, event)| matches!(event, Event::TaskPreempted(record) if record.observed));
        assert_eq!((observed.count(), cluster.running()), (3, vec![8, 0, 0]), "{observer}");
    }
}

#[test]
fn a_node_that_is_full_of_tiny_tasks_can_be_taken_back() {
    let cluster =
        in_turn("[queue.a]\n[queue.b]\nguaranteed.cpu = 2", &["cpu=8"], &["a 5000x cpu=1m", "b 2x cpu=1"]);
    assert_eq!(cluster.running(), [4094, 2]);
}

#[test]
fn new_protection_covers_a_queue_that_drains_below_it() {
    for setting in ["preemptable = false", "observe_only = true"] {
        let mut cluster = in_turn("[queue.p.old]\n[queue.b]", &["cpu=4"], &["p.old 4x cpu=1", "b 4x cpu=1"]);
        cluster
            .0
            .apply_queues(&eager(&format!("queue.p.preemption.{setting}\n[queue.p.new]\n[queue.b]")))
            .unwrap();
        cluster.run_for("1m");
        assert_eq!(cluster.running(), [4, 0], "{setting}");
        cluster.0.apply_queues(&eager("[queue.p.new]\n[queue.b]")).unwrap();
        cluster.run_for("1m");
        assert_eq!(cluster.running(), [2, 2], "no longer {setting}");
    }
}

#[test]
fn the_one_node_that_will_do_is_found_behind_hundreds_that_will_not() {
    // On the other nodes the victims add up to enough, but the second victim would be within its queue's
    // guarantee.
    let queues = "queue.old.weight = 1000\nqueue.a.guaranteed.cpu = 599\nqueue.b.guaranteed.cpu = 2";
    let mut cluster = Cluster::new(queues, &["cpu=2"]);
    cluster.submit(["old 2x cpu=1"]);
    (0..300).for_each(|_| cluster.add_node("cpu=2"));
    cluster.submit(["a 600x cpu=1"]);
    cluster.submit(["b 1x cpu=2"]);
    cluster.run_for("1m");
    assert_eq!(cluster.running(), [0, 600, 1]);
}

#[test]
fn a_fair_share_claim_never_hands_its_victim_a_guarantee_claim() {
    let queues = eager("queue.a.guaranteed.cpu = 6\nqueue.b.weight = 3");
    let jobs = ["a 2x cpu=1", "a 2x cpu=3", "b 9x cpu=4", "b 1x cpu=99", "b 1x cpu=99"];
    assert_eq!(in_turn(&queues, &["cpu=8"], &jobs).preempted(), [0; 5]);
}

#[test]
fn one_user_in_many_leaves_wins_their_parent_no_more_than_its_user_max() {
    let queues =
        eager("queue.p.user_max.cpu = 4\n[queue.p.x]\n[queue.p.y]\n[queue.p.z]\n[queue.a]\n[queue.b]");
    let jobs = ["p.x 9x cpu=1", "p.y 9x cpu=1", "p.z 9x cpu=1", "a 20x cpu=1", "b 20x cpu=1"];
    let mut cluster = in_turn(&queues, &["cpu=20"], &jobs);
    assert_eq!((cluster.share("p"), &cluster.running()[3..]), ("cpu=4".to_owned(), &[8, 8][..]));
}

#[test]
fn a_claim_with_no_timeout_comes_before_any_within_the_queue() {
    let queues = "queue.root.preemption = { guarantee_timeout = '0s', within_queue = true, within_queue_timeout = '0s' }\n\
        [queue.a]\n[queue.b]\nguaranteed.cpu = 4";
    let cluster = in_turn(queues, &["cpu=8"], &["b 2x cpu=1", "a 6x cpu=1", "b 2x cpu=1 priority=1"]);
    assert_eq!(cluster.preempted(), [0, 2, 0]);
}

#[test]
fn past_usage_causes_no_preemption_and_weakens_no_guarantee() {
    let half_life = "queue.root.usage_half_life = '7d'";
    let mut cluster = Cluster::new(&eager(&format!("{half_life}\n[queue.a]\n[queue.b]")), &["cpu=8"]);
    cluster.submit(["a 8x cpu=1 for=1d"]);
    cluster.run_for("1d");
    cluster.submit(["a 900x cpu=1 for=7m", "b 900x cpu=1 for=3m"]);
    cluster.run_for("2h");
    assert_eq!((cluster.running(), cluster.preempted()), (vec![0, 4, 4], vec![0; 3]));

    let mut cluster =
        Cluster::new(&format!("{half_life}\nqueue.a.guaranteed.cpu = 6\n[queue.b]"), &["cpu=8"]);
    cluster.submit(["a 8x cpu=1 for=1d"]);
    cluster.run_for("1d");
    cluster.submit(["b 9x cpu=1"]);
    cluster.submit(["a 9x cpu=1"]);
    cluster.run_for("1h");
    assert_eq!((cluster.running(), cluster.preempted()), (vec![0, 2, 6], vec![0, 6, 0]));
}

#[test]
fn only_the_tasks_that_a_budget_allows_have_a_claim() {
    let queues =
        eager("[queue.a]\n[queue.b]\nguaranteed.cpu = 4\nbudget = { cpu_hours = 2, period = 'day' }");
    let mut cluster = Cluster::new(&queues, &["cpu=4"]);
    cluster.submit(["a 4x cpu=1 stubborn"]);
    cluster.submit(["b 1x cpu=1 limit=3h", "b 3x cpu=1 limit=1h for=1h"]);
    cluster.run_for("30m");
    assert_eq!((cluster.running(), cluster.preempted()), (vec![2, 0, 2], vec![2, 0, 0]));
    cluster.run_for("23h");
    assert_eq!((cluster.running(), cluster.preempted()), (vec![4, 0, 0], vec![2, 0, 0]));
    cluster.run_for("1h");
    assert_eq!((cluster.running(), cluster.preempted()), (vec![3, 0, 1], vec![3, 0, 0]));
}

#[test]
fn a_faulty_gpu_is_in_no_share() {
    let mut cluster = Cluster::new(&eager("[queue.a]\n[queue.b]"), &["gpu=8"]);
    let mut spec = NodeSpec::clone(&cluster.0.state().nodes().named("n1").unwrap().spec);
    spec.gpu_faults = (0..4).map(|at| (at, "fell off the bus".into())).collect();
    cluster.0.join(spec).unwrap();
    cluster.submit(["a 8x gpu=1"]);
    cluster.submit(["b 8x gpu=1"]);
    assert_eq!((cluster.running(), cluster.queue("b").share.get(&Resource::Gpu)), (vec![2, 2], 2000));
}

#[test]
fn claimants_with_the_same_victims_each_get_one_of_the_few_nodes_in_one_pass() {
    let guaranteed = ["b", "c", "d"].map(|queue| format!("queue.{queue}.guaranteed.cpu = 2\n")).concat();
    let queues = format!("queue.a.order = 'fifo'\nqueue.safe.preemption.preemptable = false\n{guaranteed}");
    let mut cluster = Cluster::new(&queues, &["cpu=2"; 2]);
    cluster.submit(["a 4x cpu=1"]);
    for _ in 0..40 {
        cluster.add_node("cpu=2");
        cluster.submit(["a 1x cpu=1", "safe 1x cpu=1"]);
    }
    cluster.submit(["b 1x cpu=2", "c 1x cpu=2", "d 1x cpu=2"]);
    cluster.0.skip_to(cluster.0.next_event().unwrap());
    let claims = cluster.0.step().into_iter().filter_map(|decision| match decision {
        Decision::Preempt(all) => Some(all.len()),
        _ => None,
    });
    assert_eq!(Vec::from_iter(claims), [2]);
    cluster.run_for("1m");
    assert_eq!((cluster.preempted()[0], cluster.preempted().iter().sum::<u64>()), (4, 4));
}
