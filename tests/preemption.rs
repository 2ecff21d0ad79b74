//! Preemption of real processes, and how it is reported to users.

use serde_json::{Value, json};

use crate::harness::{Client, Cluster, eventually, until_exists};

const FOREVER: &str = "exec sleep 3600";

/// Waits until these jobs run that many tasks each, no victim is still stopping, and no starvation clock
/// runs.
fn await_steady_state<const N: usize>(client: &Client, running: [(u64, u64); N]) {
    eventually("the cluster is at rest", || {
        let queues = client.list("queues");
        queues.iter().all(|queue| queue["pools"]["default"]["clocks"] == json!([]))
            && running.iter().all(|(job, count)| {
                let why = client.json(&format!("why {job}"));
                let is_busy = |reason: &Value| {
                    ["held", "within_queue", "starting"].iter().any(|kind| reason["kind"] == *kind)
                };
                why["job"]["tasks"]["running"] == *count
                    && !why["reasons"].as_array().unwrap().iter().any(is_busy)
            })
    });
}

fn kinds(client: &Client, job: u64) -> Vec<String> {
    let reasons = client.json(&format!("why {job}"))["reasons"].as_array().unwrap().clone();
    reasons.iter().map(|reason| reason["kind"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_parent_takes_its_whole_share_and_a_second_user_half_of_theirs() {
    let cluster = Cluster::start(1, "").with_agents(2, 10);
    cluster.apply_queues(
        "queue.root.preemption.fair_share_timeout = '200ms'\n[queue.batch]\n\
         [queue.users]\nweight = 4\npreemption.fair_share_threshold = 1.0\ntemplate.preemption.fair_share_threshold = 0.5\n\
         [[placement]]\nrule = 'requested'\n[[placement]]\nrule = 'user'\nparent = 'root.users'\ncreate = true",
    );
    let batch = cluster.submit("--queue batch --count 20", FOREVER);
    cluster.await_tasks(batch, 20, "running");
    let first = cluster.user("ana").submit("--count 20", FOREVER);
    await_steady_state(&cluster, [(batch, 4), (first, 16)]);
    let second = cluster.user("bo").submit("--count 20", FOREVER);
    await_steady_state(&cluster, [(batch, 4), (first, 12), (second, 4)]);

    assert_eq!([batch, first, second].map(|job| cluster.status(job)["preemptions"].clone()), [16, 4, 0]);
    assert_eq!(cluster.events("task_preempted").len(), 20);
    let thresholds = ["root.users", "root.users.bo"]
        .map(|path| cluster.queue(path)["preemption"]["fair_share_threshold"].clone());
    assert_eq!(thresholds, [1.0, 0.5]);
    let why = cluster.ok(&format!("why {first}"));
    assert!(
        why.contains(&format!("preempted for job {second} of bo, by fair share: root.users.bo used")),
        "{why}"
    );
}

#[test]
fn in_a_capped_queue_priority_preempts_and_a_second_user_gets_half() {
    let cluster = Cluster::start(1, "").with_agents(2, 10);
    cluster.apply_queues("[queue.org.team]\nmax.cpu = '20%'\npreemption = { within_queue = true, within_queue_timeout = '200ms' }");
    let ana = cluster.user("ana");
    let low = ana.submit("--queue org.team --count 4", FOREVER);
    cluster.await_tasks(low, 4, "running");
    let high = ana.submit("--queue org.team --count 4 --priority 5", FOREVER);
    await_steady_state(&cluster, [(low, 0), (high, 4)]);
    let other = cluster.user("bo").submit("--queue org.team --count 4", FOREVER);
    await_steady_state(&cluster, [(low, 0), (high, 2), (other, 2)]);

    assert_eq!(cluster.events("task_preempted").len(), 6);
    assert_eq!(kinds(&cluster, low)[0], "queue_max");
}

#[test]
fn a_new_leader_keeps_the_nominations_and_kills_no_more() {
    let mut cluster = Cluster::start(3, "").with_agents(1, 4);
    cluster.apply_queues("queue.root.preemption = { guarantee_timeout = '0s', grace = '1h' }\n[queue.a]\n[queue.b]\nguaranteed.cpu = 2");
    // A victim records its signal, and stops only when the test lets it.
    let script = format!(
        "trap 'echo $ALLOT_TASK_INDEX >> told; {}; exit 0' TERM; echo >> up; sleep 3600 & wait",
        until_exists("go")
    );
    let borrower = cluster.submit("--queue a --count 4", &script);
    eventually("every task has set its trap", || cluster.home.lines("up").len() == 4);
    let claimant = cluster.submit("--queue b --count 2", FOREVER);
    eventually("the victims are told", || cluster.home.lines("told").len() == 2);

    let leader = cluster.leader();
    cluster.kill(&leader);
    assert_eq!(kinds(&cluster, claimant), ["held"]);
    cluster.restart(&leader);
    cluster.restart_servers();
    assert_eq!(kinds(&cluster, claimant), ["held"]);
    cluster.home.touch("go");
    await_steady_state(&cluster, [(borrower, 2), (claimant, 2)]);

    assert_eq!(cluster.home.lines("told").len(), 2);
    let status = cluster.status(borrower);
    assert_eq!(
        [&status["preemptions"], &status["tasks"]["waiting"]],
        [2, 2],
        "a victim that exits 0 still runs again"
    );
}

#[test]
fn a_victim_that_ignores_its_signal_is_killed_and_runs_again_without_counting_a_retry() {
    let cluster = Cluster::with_cpus(1);
    cluster.apply_queues("queue.root.preemption = { guarantee_timeout = '0s', grace = '100ms' }\n[queue.a]\n[queue.b]\nguaranteed.cpu = 1");
    let victim =
        cluster.submit("--queue a", "trap '' TERM; touch up; [ $ALLOT_ATTEMPT = 2 ] || exec sleep 3600");
    eventually("the task ignores its signal", || cluster.home.path("up").exists());
    cluster.run("--queue b", "true").ok();
    cluster.wait(victim);
    assert_eq!([&cluster.task(victim)["attempt"], &cluster.status(victim)["preemptions"]], [2, 1]);
}

#[test]
fn a_dry_run_and_observing_name_the_victims_and_kill_nothing() {
    let cluster = Cluster::with_cpus(4);
    cluster.apply_queues("[queue.a]\n[queue.b]");
    let borrower = cluster.submit("--queue a --count 4", FOREVER);
    cluster.await_tasks(borrower, 4, "running");
    let mut waiter = cluster.call("run --queue b --count 4").sh(FOREVER).spawn();
    eventually("run says why it waits", || waiter.stderr().contains("its fair_share_timeout is never"));

    let file = "[queue.a]\n[queue.b]\nguaranteed.cpu = 3\npreemption.guarantee_timeout = '0s'\n";
    cluster.home.write("new.toml", file);
    let forecast = cluster.json("queues apply new.toml --dry-run");
    assert_eq!([&forecast["preemptions"], &forecast["shares"][1]["after"]["cpu"]], [3, 3]);
    assert!(cluster.ok("queues apply new.toml --dry-run").contains("3 tasks would be preempted"));

    cluster.apply_queues(&format!("{file}preemption.observe_only = true"));
    eventually("the victims are on record", || cluster.events("preemption_observed").len() == 3);
    assert!(cluster.ok("queues").lines().any(|line| line.contains("root.b") && line.ends_with("starved")));
    assert_eq!(cluster.status(borrower)["tasks"]["running"], 4);
    waiter.assert_running();
}

#[test]
fn lists_say_who_may_submit_and_who_may_cancel() {
    let cluster = Cluster::with_cpus(1);
    cluster.apply_queues("[queue.prod]\nsubmit = ['@eng']\nadmin = ['boss']\nmax_running_jobs = 1");
    let ana = cluster.user("ana --group eng");
    let bo = cluster.user("bo");
    let boss = cluster.user("boss");
    bo.output("submit --queue prod -- true").refused(&["bo may not submit to root.prod"]);
    let [first, second] = [FOREVER, "true"].map(|script| ana.submit("--queue prod --cpu 100m", script));
    cluster.await_tasks(first, 1, "running");
    assert_eq!(kinds(&bo, second), ["max_running_jobs"]);
    bo.output(&format!("cancel {first}")).refused(&["belongs to ana"]);
    boss.ok(&format!("logs {first}"));
    boss.ok(&format!("cancel {first}"));
    cluster.wait(second);
}
