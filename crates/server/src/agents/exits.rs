//! Takes the exits of all this server's agents to the leader, one batch at a time.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use allot_api::{proto, required};
use allot_model::{AttemptId, Invalid, NodeId};
use allot_scheduler::EXITS_AT_ONCE;
use allot_state::Exit;
use tokio::sync::Notify;

use crate::server::Server;

const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, prost::Message)]
pub(crate) struct Exits {
    #[prost(message, repeated, tag = "1")]
    reports: Vec<Report>,
}

#[derive(Clone, prost::Message)]
struct Report {
    #[prost(uint32, tag = "1")]
    node: u32,
    #[prost(message, required, tag = "2")]
    exit: proto::Exit,
}

impl Report {
    fn keyed(self) -> (AttemptId, Self) {
        (self.exit.attempt.unwrap_or_default().into(), self)
    }
}

impl Exits {
    pub(crate) fn read(self) -> Result<Vec<(NodeId, Exit)>, Invalid> {
        self.reports.into_iter().map(|report| Ok((NodeId(report.node), read(&report.exit)?))).collect()
    }
}

pub(super) fn read(exit: &proto::Exit) -> Result<Exit, Invalid> {
    let attempt = required(exit.attempt, "attempt")?;
    let end = required(exit.end, "end")?;
    Ok(Exit { attempt, end, spent: exit.spent.unwrap_or_default().into() })
}

/// Only exits of live attempts enter, which bounds it.
#[derive(Default)]
pub(super) struct Outbox {
    waiting: Mutex<BTreeMap<AttemptId, Report>>,
    bell: Notify,
}

impl Outbox {
    pub(super) fn post(&self, node: NodeId, exits: Vec<Exit>) {
        if !exits.is_empty() {
            let report = |Exit { attempt, end, spent }| {
                let exit = proto::Exit {
                    attempt: Some(attempt.into()),
                    end: Some(end.into()),
                    spent: Some(spent.into()),
                };
                Report { node: node.0, exit }.keyed()
            };
            self.waiting().extend(exits.into_iter().map(report));
            self.bell.notify_one();
        }
    }

    fn take(&self) -> Exits {
        let mut waiting = self.waiting();
        let reports = std::iter::from_fn(|| waiting.pop_first()).map(|(_, report)| report);
        Exits { reports: reports.take(EXITS_AT_ONCE).collect() }
    }

    fn waiting(&self) -> MutexGuard<'_, BTreeMap<AttemptId, Report>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A batch that a leader has taken may still be lost, so each agent sends its exits again until a view shows them.
pub(crate) async fn relay_exits(server: Arc<Server>) {
    let outbox = &server.sessions.exits;
    let mut leadership = server.replica.leadership();
    loop {
        while outbox.waiting().is_empty() {
            outbox.bell.notified().await;
        }
        let leader = leadership.wait_for(|now| now.leader.is_some()).await.ok().and_then(|now| now.leader);
        let Some(leader) = leader else { return std::future::pending().await };
        let batch = outbox.take();
        let taken = tokio::select! {
            taken = server.report_exits(leader, batch.clone()) => taken,
            _ = leadership.wait_for(|now| now.leader != Some(leader)) => None,
        };
        if taken.is_none() {
            outbox.waiting().extend(batch.reports.into_iter().map(Report::keyed));
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}
