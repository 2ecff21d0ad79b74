//! A step's bytes stay intact while servers, agents and balancers fail.

use allot_api::{StepEvent, Stream};
use allot_model::End;

use super::{User, idle_job};
use crate::harness::{Cluster, eventually};

const ROUND_BYTES: usize = 3 << 20;

/// No run of bytes repeats, so one that is lost, doubled or moved shows.
fn bytes_from(offset: usize, size: usize) -> Vec<u8> {
    (offset / 4..(offset + size) / 4).flat_map(|word| (word as u32).to_le_bytes()).collect()
}

/// Sends bytes through `cat` without a pause, and disturbs the cluster so many times while they are on their way.
fn echo_through(
    mut cluster: Cluster,
    user: User,
    rounds: usize,
    mut disturb: impl FnMut(&mut Cluster, usize),
) {
    let job = idle_job(&cluster, "");
    let step = user.start(user.attempt_of(job), "echo >> starts; cat; exit 3").unwrap();
    let (mut input, mut output) = (step.input, step.output);
    let (is_over, over) = tokio::sync::watch::channel(false);
    let writer = user.runtime.spawn(async move {
        let mut sent = 0;
        while !*over.borrow() {
            input.write(bytes_from(sent, 1 << 20).into()).await.unwrap();
            sent += 1 << 20;
        }
        input.finish().await.unwrap();
        sent
    });
    let (progress, checked) = tokio::sync::watch::channel(0);
    let reader = user.runtime.spawn(async move {
        let mut read = 0;
        loop {
            match output.next().await.unwrap() {
                StepEvent::Output(stream, bytes) => {
                    let expected = bytes_from(read / 4 * 4, bytes.len() + 8);
                    assert!(
                        stream == Stream::Stdout && expected[read % 4..].starts_with(&bytes),
                        "at {read}"
                    );
                    read += bytes.len();
                    progress.send_replace(read);
                }
                StepEvent::Ended(end) => return (read, end.end),
            }
        }
    });
    for round in 0..=rounds {
        let before = *checked.borrow();
        eventually("more bytes have come back", || {
            assert!(!reader.is_finished() && !writer.is_finished());
            *checked.borrow() >= before + ROUND_BYTES
        });
        if round < rounds {
            disturb(&mut cluster, round);
        }
    }
    is_over.send_replace(true);
    assert_eq!(user.wait(reader).unwrap(), (user.wait(writer).unwrap(), End::Exited(3)));
    assert_eq!(cluster.home.lines("starts").len(), 1);
    let entries = cluster.list("audit").into_iter().filter(|entry| entry["details"]["command"].is_string());
    assert_eq!(entries.count(), 1);
}

/// The server for which this gauge is above 0.
fn server_with(cluster: &Cluster, gauge: &str) -> String {
    cluster.servers().into_iter().find(|server| cluster.metric(server, gauge) > 0.0).unwrap()
}

fn kill_and_restart(cluster: &mut Cluster, name: &str) {
    cluster.kill(name);
    cluster.restart(name);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn bytes_stay_intact_when_a_server_or_the_agent_dies() {
    let cluster = Cluster::start(3, "").with_agents(1, 1);
    let user = User::of(&cluster);
    echo_through(cluster, user, 6, |cluster, round| match round {
        0 => kill_and_restart(cluster, &server_with(cluster, "allot_step_streams")),
        1 => kill_and_restart(cluster, &server_with(cluster, "allot_agent_streams")),
        2 => kill_and_restart(cluster, &cluster.leader()),
        3 => kill_and_restart(cluster, "n1"),
        4 => cluster.restart_servers(),
        _ => cluster.stop(&server_with(cluster, "allot_step_streams")),
    });
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn a_session_leaves_a_frozen_server() {
    let cluster = Cluster::start(3, "").with_agents(1, 1);
    let user = User::of(&cluster);
    echo_through(cluster, user, 1, |cluster, _| cluster.freeze(&server_with(cluster, "allot_step_streams")));
}

#[test]
#[ignore = "needs HAProxy"]
fn bytes_stay_intact_behind_haproxy() {
    let cluster = Cluster::start(3, "").behind_haproxy().with_agents(1, 1);
    let user = User::of(&cluster);
    echo_through(cluster, user, 3, |cluster, round| match round {
        0 => kill_and_restart(cluster, &server_with(cluster, "allot_step_streams")),
        1 => cluster.restart_haproxy(),
        _ => cluster.kill(&cluster.leader()),
    });
}
