//! Relays the exits that this server's agents report to the leader, one batch at a time.

use std::sync::Arc;
use std::time::Duration;

use allot_api::{proto, required};
use allot_model::{Invalid, NodeId, limits};
use allot_state::Exit;

use crate::peer_proto::{Exits, NodeExit};
use crate::server::Server;

const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub fn parse_exits(batch: Exits) -> Result<Vec<(NodeId, Exit)>, Invalid> {
    let parse = |entry: NodeExit| Ok((NodeId(entry.node), parse_exit(&entry.exit.unwrap_or_default())?));
    batch.exits.into_iter().map(parse).collect()
}

pub fn parse_exit(exit: &proto::Exit) -> Result<Exit, Invalid> {
    Ok(Exit {
        attempt: required(exit.attempt, "attempt")?,
        end: required(exit.end, "end")?,
        spent: exit.spent.unwrap_or_default().into(),
        log: (exit.log.as_ref())
            .filter(|log| log.stdout.len() + log.stderr.len() <= limits::INLINE_LOG_BYTES)
            .map(|log| [log.stdout[..].into(), log.stderr[..].into()]),
    })
}

fn encode_exit((node, exit): &(NodeId, Exit)) -> NodeExit {
    let Exit { attempt, end, spent, log } = exit.clone();
    let log =
        log.map(|[stdout, stderr]| proto::InlineLog { stdout: stdout.to_vec(), stderr: stderr.to_vec() });
    let exit =
        proto::Exit { attempt: Some(attempt.into()), end: Some(end.into()), spent: Some(spent.into()), log };
    NodeExit { node: node.0, exit: Some(exit) }
}

/// A batch that the leader has accepted may still be lost, so an agent repeats each exit until the attempt leaves
/// its desired state.
pub async fn relay_exits(server: Arc<Server>) {
    let outbox = &server.agents.exits;
    let mut leadership = server.replica.leadership();
    loop {
        while outbox.waiting.lock().is_empty() {
            outbox.not_empty.notified().await;
        }
        let leader = leadership.wait_for(|now| now.leader.is_some()).await.ok().and_then(|now| now.leader);
        let Some(leader) = leader else { return std::future::pending().await };
        let batch = outbox.take_batch();
        let exits = batch.iter().map(encode_exit).collect();
        let is_sent = tokio::select! {
            sent = server.send_exits(leader, Exits { exits }) => sent.is_ok(),
            _ = leadership.wait_for(|now| now.leader != Some(leader)) => false,
        };
        if !is_sent {
            outbox.waiting.lock().extend(batch.into_iter().map(|(node, exit)| (exit.attempt, (node, exit))));
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}
