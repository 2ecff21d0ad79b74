//! Asks every other member for its status, to learn the cluster time and the last commit.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::Member;
use crate::clock::{Readings, Span, Tracker, monotonic_ms};
use crate::server::Server;

const INTERVAL: Duration = Duration::from_secs(1);

/// A member's answer, with its times as offsets from this server's monotonic clock.
struct Answer {
    wall_clock: Option<Span>,
    cluster_time: Option<Span>,
}

pub async fn run(server: Arc<Server>, mut tracker: Tracker) {
    loop {
        let readings = read_clocks(&server).await;
        server.known_commit.note_peers_asked();
        tracker.update(&readings).await;
        // An election needs to know of commits, and a new leader needs the time.
        if server.clock.read().is_some() {
            timeout(INTERVAL, server.wait_for_leadership(|now| now.leader.is_none())).await.ok();
        }
        sleep(server.config.heartbeat).await;
    }
}

async fn read_clocks(server: &Server) -> Readings {
    let voters = server.voters();
    let others = Vec::from_iter(server.members().into_iter().filter(|member| member.id != server.me.id));
    let answers = join_all(others.iter().map(|member| ask(server, member))).await;
    let leader = server.leadership().leader;
    let mut readings = Readings::new(voters.len(), Span::of_wall_clock());
    if voters.contains(&server.me.id) {
        readings.wall_clocks.push(Some(readings.own));
    }
    for (member, answer) in others.iter().zip(answers) {
        let Some(Answer { wall_clock, cluster_time }) = answer else { continue };
        if leader == Some(member.id) {
            readings.leader = cluster_time;
        }
        if voters.contains(&member.id) {
            readings.wall_clocks.push(wall_clock);
            readings.peer = readings.peer.or(cluster_time);
        }
    }
    readings
}

async fn ask(server: &Server, member: &Member) -> Option<Answer> {
    let sent = monotonic_ms();
    let status = server.peers.get(member).report(server.config.lease()).await.ok()?;
    let answered = monotonic_ms();
    // On a copy from when it was the only server, a peer commits alone, to a log that is not the cluster's.
    if status.members.contains(&server.me.id) {
        server.known_commit.raise(status.committed);
    }
    let span = |time_ms| Span::read_between(time_ms, sent, answered);
    Some(Answer {
        wall_clock: status.wall_clock_ms.map(span),
        cluster_time: status.cluster_time_ms.map(span),
    })
}
