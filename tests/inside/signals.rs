//! Signals before the time limit and at preemption, and requeues.

use serde_json::json;

use crate::harness::{Client, Cluster, eventually};

/// Queue `b` takes its CPU from queue `a` at once.
fn queues(grace: &str) -> String {
    format!(
        "queue.root.preemption = {{ guarantee_timeout = '0s', grace = '{grace}' }}\n[queue.a]\n[queue.b]\nguaranteed.cpu = 1"
    )
}

/// Says that the attempt's traps are set, and then waits for signals.
const WAIT: &str = "touch up-$ALLOT_ATTEMPT; while :; do sleep 3600 & wait; done";

fn await_file(client: &Client, name: &str) {
    eventually(&format!("{name} exists"), || client.home.path(name).exists());
}

/// The exit reasons of the job's attempts, in order.
fn reasons(client: &Client, job: u64) -> Vec<String> {
    let ends = client.events("task_ended").into_iter().filter(|event| event["job"] == job);
    ends.map(|event| event["reason"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_task_is_warned_before_its_limit_as_that_limit_is_changed_and_can_finish_in_time() {
    let mut cluster = Cluster::with_cpus(1);
    let job = cluster
        .submit("--time-limit 2h --signal USR1@1h", &format!("trap 'echo saved; exit 0' USR1; {WAIT}"));
    await_file(&cluster, "up-1");
    // The keeper times the signal, so the agent that started the task need not be there.
    cluster.kill("n1");
    cluster.restart("n1");
    assert_eq!(cluster.status(job)["state"], "running");
    cluster.ok(&format!("update {job} --time-limit 1h1s"));
    cluster.wait(job);
    assert_eq!(cluster.ok(&format!("logs {job}")), "saved\n");
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_task_that_ignores_the_warning_gets_it_once_and_then_reaches_its_limit() {
    let cluster = Cluster::with_cpus(1);
    let script = format!("trap 'echo USR2' USR2; trap 'echo TERM; exit 0' TERM; {WAIT}");
    assert_eq!(cluster.run("--time-limit 4s --signal USR2@2s", &script).exits(124).stdout, "USR2\nTERM\n");
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_queues_shorter_limit_does_not_bring_the_warning_to_the_very_start() {
    let cluster = Cluster::with_cpus(1);
    cluster.apply_queues("[queue.default]\ndefault_time_limit = '6s'");
    let script = format!("sleep 0.5; trap 'echo saved; exit 0' USR1; {WAIT}");
    assert_eq!(cluster.run("--signal USR1@1h", &script).ok(), "saved\n");
}

#[test]
fn a_victim_is_warned_first_and_may_requeue_itself_as_submitit_does() {
    let cluster = Cluster::with_cpus(1);
    cluster.apply_queues(&queues("1h"));
    let script = format!(
        r#"[ -e state ] && exec cat state
        trap 'echo TERM > state; exit 1' TERM
        trap 'echo warned > state; allot requeue $ALLOT_JOB_ID && touch asked; exit 255' USR2; {WAIT}"#
    );
    let job = cluster.submit("--queue a --signal USR2", &script);
    await_file(&cluster, "up-1");
    cluster.ok("run --queue b -- true");
    cluster.wait(job);
    assert!(cluster.ok(&format!("logs {job}")).contains("warned\n") && cluster.home.path("asked").exists());
    assert_eq!(reasons(&cluster, job), ["preempted", "exited"]);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn at_a_preemption_or_a_drain_sigterm_follows_the_warning_and_at_a_cancellation_there_is_none() {
    let cluster = Cluster::with_cpus(1);
    cluster.apply_queues(&queues("3s"));
    let traps = "trap 'echo $ALLOT_ATTEMPT USR1' USR1; trap 'echo $ALLOT_ATTEMPT TERM; exit 0' TERM";
    let job = cluster.submit("--queue a --signal USR1 --grace 3s", &format!("{traps}; {WAIT}"));
    await_file(&cluster, "up-1");
    cluster.ok("run --queue b -- true");
    await_file(&cluster, "up-2");
    cluster.ok("nodes drain n1 --deadline 0s");
    cluster.await_node("n1", "drained");
    cluster.ok("nodes resume n1");
    await_file(&cluster, "up-3");
    cluster.ok(&format!("cancel {job}"));
    cluster.await_tasks(job, 1, "cancelled");
    assert_eq!(cluster.ok(&format!("logs {job}")), "1 USR1\n1 TERM\n2 USR1\n2 TERM\n3 TERM\n");
}

#[test]
fn a_requeued_task_saves_its_checkpoint_spends_no_retry_and_is_not_warned() {
    let cluster = Cluster::with_cpus(1);
    // The checkpoint alone carries the file, because each attempt has a directory of its own.
    let script = r#"trap 'echo USR1 >> state' USR1; trap 'echo "$ALLOT_ATTEMPT stopped" >> state; exit 0' TERM
        case $ALLOT_ATTEMPT in
            1) echo up;;
            2) trap '' TERM; echo "2 asked" >> state; allot requeue $ALLOT_JOB_ID 2>/dev/null; exit 255;;
            *) exec cat state;;
        esac
        while :; do sleep 3600 & wait; done"#;
    cluster.call("submit --key train --checkpoint state --signal USR1 -- sh -c").args([script]).output().ok();
    eventually("the task is up", || cluster.output("logs train").stdout == "up\n");

    cluster.user("bo").output("requeue 1").refused(&["belongs to"]);
    assert_eq!(cluster.json("requeue train")["tasks"], 1);
    cluster.wait(1);
    assert_eq!(cluster.ok("logs 1"), "up\n1 stopped\n2 asked\n");
    assert_eq!(reasons(&cluster, 1), ["requeued", "requeued", "exited"]);
    assert_eq!(cluster.status(1)["preemptions"], 0);
    let audit = cluster.list("audit").into_iter().filter(|entry| entry["action"] == "job_requeued");
    let details = Vec::from_iter(audit.map(|entry| entry["details"].clone()));
    assert_eq!(json!(details), json!([{ "tasks": "1" }, { "tasks": "1", "from_attempt": "1.0.0.2" }]));
    cluster.output("requeue 1").refused(&["has finished"]);
}

#[test]
fn a_gang_is_requeued_whole_and_stays_waiting_while_it_is_held() {
    let cluster = Cluster::with_cpus(3);
    let script = "touch up-$ALLOT_RANK-$ALLOT_ATTEMPT; [ $ALLOT_ATTEMPT = 2 ] || exec sleep 3600";
    let job = cluster.submit("--gang-size 2 --port web", script);
    let once = cluster.submit("--no-rerun", "exec sleep 3600");
    ["up-0-1", "up-1-1"].into_iter().for_each(|name| await_file(&cluster, name));
    cluster.await_tasks(once, 1, "running");
    cluster.output(&format!("requeue {once}")).refused(&["no_rerun"]);

    cluster.ok(&format!("hold {job}"));
    cluster.output(&format!("requeue {job} --task 1")).says(&["requeued 2 tasks"]).ok();
    cluster.await_tasks(job, 2, "waiting");
    assert!(cluster.tasks(job).iter().all(|task| task["reason"] == "requeued"));
    let status = cluster.ok(&format!("status {job}"));
    assert!(status.contains("Gang       2 tasks\n") && status.contains("Ports      web\n"), "{status}");
    cluster.output(&format!("requeue {job}")).refused(&["none of those tasks is running"]);
    cluster.ok(&format!("release {job}"));
    cluster.wait(job);
    assert_eq!(cluster.status(once)["state"], "running");
}
