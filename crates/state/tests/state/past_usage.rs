//! The decayed past usage of queues and users.

use allot_model::{End, Weight};
use allot_state::PastUsage;

use crate::log::{Log, add_user};

const QUEUES: &str = "[queue.root]\nusage_half_life = '1d'\n[queue.'p.a']\n[queue.'p.b']";

fn past(log: &Log, queue: &str, user: Option<&str>) -> PastUsage {
    log.state.past_usage(log.queue(queue), user.map(Into::into).as_ref(), "default")
}

fn assert_fraction(log: &Log, queue: &str, user: Option<&str>, expected: f64) {
    let fraction = past(log, queue, user).fraction(log.state.clock());
    assert!((fraction - expected).abs() < 1e-9, "{queue} {user:?} has {fraction}, and not {expected}");
}

#[test]
fn a_running_task_is_charged_alike_however_many_entries_there_are() {
    for (entries, gap) in [(1, "1d"), (24, "1h"), (4320, "20s")] {
        let mut log = Log::with_queues(QUEUES);
        let (node, job) = (log.join("n1", "cpu=8"), log.submit("queue = 'p.a'\ncpu = 4"));
        log.start(job, node, 1).unwrap();
        (0..entries).for_each(|_| log.wait(gap));
        assert_fraction(&log, "p.a", Some("admin"), 0.25);
        log.exit(node, (job, 0, 1), End::Exited(0));
        log.wait("2d");
        assert_fraction(&log, "p", None, 0.0625);
        assert_eq!(log.state.next_timer(), None);
    }
}

#[test]
fn a_parent_is_charged_for_the_dominant_resource_of_the_sum() {
    let mut log = Log::with_queues(QUEUES);
    let node = log.join("n1", "cpu=8,fpga=4");
    for file in ["queue = 'p.a'\ncpu = 4", "queue = 'p.b'\nresources.fpga = 3"] {
        let job = log.submit(file);
        log.start(job, node, 1).unwrap();
    }
    log.wait("1d");
    for (queue, share) in [("p.a", 0.5), ("p.b", 0.75), ("p", 0.75)] {
        assert_fraction(&log, queue, None, share / 2.0);
    }
    log.check_snapshot();
}

#[test]
fn a_task_between_two_steps_counts_and_only_its_accounts_change() {
    let mut log = Log::with_queues("[queue.'p.a']\n[queue.'p.b']");
    let node = log.join("n1", "cpu=8");
    let ana = add_user(&mut log, "ana");
    let old = log.submit("queue = 'p.b'");
    log.start(old, node, 1).unwrap();
    log.wait("1m");
    log.exit(node, (old, 0, 1), End::Exited(0));
    log.wait("1m");
    let (before, rank) = (log.state.clone(), past(&log, "p.b", None).rank(Weight::ONE));

    let short = log.submit_as(ana, "queue = 'p.a'");
    log.start(short, node, 1).unwrap();
    log.wait("10ms");
    log.exit(node, (short, 0, 1), End::Exited(0));
    assert_eq!(log.state.past_usage_changed_since(&before), []);
    log.wait("1h");
    let changed = [("root", None), ("p", None), ("p.a", None), ("p.a", Some("ana".into()))];
    assert_eq!(
        log.state.past_usage_changed_since(&before),
        changed.map(|(queue, user)| (log.queue(queue), user))
    );
    assert_eq!(past(&log, "p.b", None).rank(Weight::ONE), rank);
    assert!((1..rank).contains(&past(&log, "p.a", None).rank(Weight::ONE)));
    assert_eq!(log.state.user_usage_views(log.queue("p.a"), log.state.clock())[0].user.as_ref(), "ana");

    log.wait("500d");
    assert_eq!(
        past(&log, "p.b", None).rank(Weight::ONE),
        0,
        "a figure that has decayed to nothing is dropped"
    );
    log.check_snapshot();
}
