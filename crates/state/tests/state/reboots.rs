//! A node that reports its own reboot.

use allot_model::{JobId, NodeId};
use allot_state::{Command, Incarnation, NodeSpec, Reboot, Rejection, Reply};

use crate::log::{Log, node};

/// Returns a node that runs an ordinary task and a leased one.
fn busy_node() -> (Log, NodeId, [JobId; 2]) {
    let mut log = Log::at_version(2);
    let id = log.join("n1", "cpu=2");
    let jobs = [log.submit(""), log.submit("on_disconnect = 'stop'")];
    for job in jobs {
        log.start(job, id, 1).unwrap();
    }
    (log, id, jobs)
}

fn reboot(id: NodeId, has_stopped_tasks: bool) -> Command {
    Command::Rebooted(Reboot { node: id, earlier: node("n1", "cpu=2").incarnation, has_stopped_tasks })
}

fn join_again() -> Command {
    let incarnation = Incarnation { directory: 1, boot: "second".into() };
    Command::Join(NodeSpec { incarnation, ..node("n1", "cpu=2") })
}

const WAITING: [u32; 5] = [1, 0, 0, 0, 0];
const RUNNING: [u32; 5] = [0, 1, 0, 0, 0];

#[test]
fn only_a_shutdown_that_stopped_the_tasks_ends_their_leases() {
    let (mut log, id, jobs) = busy_node();
    log.apply(reboot(id, false)).unwrap();
    assert_eq!(jobs.map(|job| log.counts(job)), [WAITING, RUNNING]);
    assert_eq!(log.apply(join_again()), Err(Rejection::NameInUse("n1".into())));

    log.apply(reboot(id, true)).unwrap();
    assert_eq!(jobs.map(|job| log.counts(job)), [WAITING, WAITING]);
    assert_eq!(log.apply(join_again()), Ok(Reply::Joined(id)));
}

#[test]
fn a_late_report_leaves_the_new_boots_tasks_alone() {
    let (mut log, id, [job, _]) = busy_node();
    log.apply(reboot(id, true)).unwrap();
    log.apply(join_again()).unwrap();
    let new = log.submit("");
    log.start(new, id, 1).unwrap();
    for late in [id, NodeId(99)] {
        log.apply(reboot(late, true)).unwrap();
    }
    assert_eq!([job, new].map(|job| log.counts(job)), [WAITING, RUNNING]);
}
