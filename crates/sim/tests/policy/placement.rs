//! Placement rules, queues made on the fly, lists of users, limits on running jobs, and the choice of a node.

use allot_model::{End, NodeId};

use crate::script::Cluster;

/// The queue of a new job, or why it is refused.
fn placed(cluster: &mut Cluster, queue: &str, user: &str) -> String {
    match cluster.try_enqueue(&format!("{queue} 1x cpu=1 for=1s user={user}")) {
        Ok(job) => cluster.0.state().jobs().get(job).unwrap().queue_path.to_string(),
        Err(error) => error.0,
    }
}

const PER_USER: &str = "[[placement]]\nrule = 'user'\nparent = 'users'\ncreate = true\n";

#[test]
fn the_first_rule_that_answers_wins() {
    let file = "[queue.prod]\n[queue.teams.ml]\n[queue.users.ana]\n[queue.rest]\nsubmit = ['@staff']\n\
        [[placement]]\nrule = 'requested'\n[[placement]]\nrule = 'group'\nparent = 'teams'\n\
        [[placement]]\nrule = 'user'\nparent = 'users'\n[[placement]]\nrule = 'fixed'\nqueue = 'rest'\n[[placement]]\nrule = 'reject'";
    let mut cluster = Cluster::new(file, &[]);
    cluster.0.add_user("bo", &["staff", "ml"]).unwrap();
    cluster.0.add_user("cy", &["staff"]).unwrap();
    let cases = [
        ("prod", "bo", "root.prod"),
        ("-", "bo", "root.teams.ml"),
        ("-", "ana", "root.users.ana"),
        ("-", "cy", "root.rest"),
        ("-", "di", "di may not submit to root.rest"),
        ("prdo", "bo", "there is no queue root.prdo"),
    ];
    for (queue, user, outcome) in cases {
        assert_eq!(placed(&mut cluster, queue, user), outcome);
    }
}

#[test]
fn rules_make_queues_only_where_they_are_told_to() {
    let file = "[[placement]]\nrule = 'requested'\nparent = 'adhoc'\ncreate = true\n\
        [[placement]]\nrule = 'group'\nparent = 'teams'\ncreate = true\n[[placement]]\nrule = 'reject'";
    let mut cluster = Cluster::new(file, &[]);
    cluster.0.add_user("bo", &["a.b"]).unwrap();
    cluster.0.add_user("cy", &["new", "a.b"]).unwrap();
    let cases = [
        ("x", "ana", "root.adhoc.x"),
        ("adhoc.x", "ana", "root.adhoc.x"),
        ("x.y", "ana", "there is no queue root.adhoc.x.y"),
        ("-", "bo", "root.teams.a_dot_b"),
        ("-", "cy", "root.teams.a_dot_b"),
        ("-", "ana", "the placement rules give ana no queue for this job"),
    ];
    for (queue, user, outcome) in cases {
        assert_eq!(placed(&mut cluster, queue, user), outcome);
    }
}

#[test]
fn hundreds_of_created_queues_take_the_template_and_go_when_long_empty() {
    let file = |threshold| {
        format!(
            "[queue.users]\npreemption = {{ fair_share_threshold = 1.0, grace = '7s' }}\n\
             template = {{ keep_for = '1m', preemption.fair_share_threshold = {threshold} }}\n{PER_USER}"
        )
    };
    let mut cluster = Cluster::new(&file(0.5), &["cpu=1000"]);
    (0..300).for_each(|at| _ = placed(&mut cluster, "-", &format!("u{at}")));
    cluster.enqueue("- 1x cpu=1 user=busy");
    let threshold =
        |cluster: &mut Cluster, path| cluster.queue(path).preemption.fair_share_threshold.0.as_f64();
    assert_eq!([threshold(&mut cluster, "users"), threshold(&mut cluster, "users.u7")], [1.0, 0.5]);
    assert_eq!(cluster.queue("users.u7").preemption.grace.as_secs(), 7);
    cluster.0.apply_queues(&file(0.25)).unwrap();
    assert_eq!(threshold(&mut cluster, "users.u7"), 0.25);
    cluster.run_for("60s");
    assert_eq!(cluster.0.queues().len(), 303);
    cluster.run_for("1s");
    assert_eq!(cluster.0.queues().len(), 3);
    assert_eq!(cluster.0.apply_queues("[queue.other]").unwrap().draining.len(), 2);
}

#[test]
fn a_queues_own_list_replaces_its_parents() {
    let file =
        "[queue.p]\nsubmit = ['ana', '@ml']\nadmin = 'boss'\n[queue.p.same]\n[queue.p.own]\nsubmit = ['cy']";
    let mut cluster = Cluster::new(file, &[]);
    cluster.0.add_user("bo", &["ml"]).unwrap();
    let mut may = |queue, user| placed(&mut cluster, queue, user).starts_with("root.");
    assert_eq!(["ana", "bo", "cy", "boss"].map(|user| may("p.same", user)), [true, true, false, true]);
    assert_eq!(["ana", "bo", "cy", "boss"].map(|user| may("p.own", user)), [false, false, true, true]);
}

#[test]
fn a_users_cap_applies_across_the_subtree() {
    let mut cluster = Cluster::new("queue.p.user_max.cpu = 4\n[queue.p.a]\n[queue.p.b]", &["cpu=20"]);
    cluster.submit(["p.a 9x cpu=1", "p.b 9x cpu=1", "p.a 9x cpu=1 user=bo"]);
    let running = cluster.running();
    assert_eq!([running[0] + running[1], running[2]], [4, 4]);
}

#[test]
fn jobs_past_a_limit_wait_their_turn_by_user_and_priority() {
    let mut cluster = Cluster::new("queue.q.max_running_jobs = 2", &["cpu=20"]);
    let jobs = [
        "q 1x cpu=99",
        "q 1x cpu=1 for=1s",
        "q 1x cpu=1",
        "q 1x cpu=1 priority=1 for=1s",
        "q 1x cpu=1 user=bo",
    ];
    cluster.submit(jobs);
    assert_eq!(cluster.running(), [0, 0, 0, 1, 1]);
    cluster.run_for("1s");
    assert_eq!(cluster.running(), [0, 1, 0, 0, 1]);
}

#[test]
fn a_named_users_limit_replaces_the_roots() {
    let mut cluster = Cluster::new(
        "queue.root.user_max_running_jobs = 1\nuser.bo.max_running_jobs = 2\n[queue.a]\n[queue.b]",
        &["cpu=20"],
    );
    cluster.submit([
        "a 1x cpu=1",
        "b 1x cpu=1",
        "a 1x cpu=1 user=bo",
        "b 1x cpu=1 user=bo",
        "b 1x cpu=1 user=bo",
    ]);
    assert_eq!(cluster.running(), [1, 0, 1, 1, 0]);
}

#[test]
fn a_changed_limit_binds_the_jobs_that_wait_and_stops_none_that_runs() {
    let mut cluster = Cluster::new("[queue.q]", &["cpu=2"]);
    cluster.submit(["q 1x cpu=1"; 5]);
    cluster.0.apply_queues("queue.q.max_running_jobs = 1").unwrap();
    cluster.add_node("cpu=9");
    cluster.0.settle();
    assert_eq!(cluster.running(), [1, 1, 0, 0, 0]);
    cluster.0.apply_queues("queue.q.max_running_jobs = 4").unwrap();
    cluster.0.settle();
    assert_eq!(cluster.running(), [1, 1, 1, 1, 0]);
}

#[test]
fn a_task_goes_where_it_strands_neither_cpu_nor_memory() {
    let mut cluster = Cluster::new("", &["cpu=8,memory=32Gi host=a", "cpu=8,memory=32Gi host=b"]);
    cluster.submit(["- 1x cpu=4,memory=4Gi on=host=a", "- 1x cpu=2,memory=20Gi on=host=b"]);
    // The first node has the least CPU left, but this task would leave its memory with no CPU.
    let [much_cpu] = cluster.submit(["- 1x cpu=4,memory=4Gi"]);
    let [much_memory] = cluster.submit(["- 1x cpu=4,memory=28Gi"]);
    assert_eq!([much_cpu, much_memory].map(|job| cluster.places(job)), ["n2", "n1"]);
}

#[test]
fn balance_is_no_reason_to_use_an_idle_node() {
    let mut cluster = Cluster::new("", &["cpu=8,memory=32Gi"; 2]);
    cluster.submit(["- 1x cpu=1,memory=16Gi"]);
    cluster.submit(["- 1x cpu=4,memory=1Gi"]);
    let [last] = cluster.submit(["- 1x cpu=2,memory=1Gi"]);
    assert_eq!(cluster.places(last), "n1");
}

#[test]
fn a_retry_goes_to_another_node_and_returns_once_there_is_no_other() {
    let mut cluster = Cluster::new("", &["cpu=1", "other:cpu=1"]);
    let [job] = cluster.submit(["- 1x cpu=1 retries=3"]);
    let [_] = cluster.submit(["- 1x cpu=1"]);
    cluster.end(job, 0, End::Exited(1));
    cluster.run_for("2s");
    assert!(cluster.says(job, "avoids_nodes").contains("n1"));
    cluster.0.lose(&[NodeId(2)]);
    cluster.0.settle();
    assert_eq!(cluster.places(job), "n1");
}

#[test]
fn a_task_that_has_failed_everywhere_goes_where_it_failed_longest_ago() {
    let mut cluster = Cluster::new("", &["cpu=1"; 3]);
    let [job] = cluster.submit(["- 1x cpu=1 retries=9"]);
    let mut places = vec![cluster.places(job)];
    for backoff in ["1s", "2s", "4s"] {
        cluster.end(job, 0, End::Exited(1));
        cluster.run_for(backoff);
        places.push(cluster.places(job));
    }
    assert_eq!(places, ["n1", "n2", "n3", "n1"]);
}

#[test]
fn a_gang_that_needs_the_node_on_which_it_failed_does_not_wait_for_another() {
    let mut cluster = Cluster::new("", &["cpu=1"; 2]);
    let [gang] = cluster.submit(["- 2x cpu=1 gang retries=1"]);
    cluster.end(gang, 0, End::Exited(1));
    cluster.run_for("1s");
    assert_eq!(cluster.running(), [2]);
}
