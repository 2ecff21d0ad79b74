//! Raft's state machine: applies log entries to the state, and publishes a copy of the state after each
//! batch.

use std::io;
use std::sync::Arc;

use allot_model::{Cursor, Timestamp, format};
use allot_raft::{ClusterTime, Preamble};
use allot_state::{Command, EntryHeader, Reply, State, codec};
use bytes::Bytes;
use tokio::sync::watch;

use crate::digests::ConsistencyChecks;
use crate::events::{EventLog, Record};
use crate::metrics::EventCounters;

/// Readers use a published copy, so they never block the thread that applies the log.
pub struct StateMachine {
    state: State,
    published: watch::Sender<Arc<State>>,
    events: Arc<EventLog>,
    unpublished: Vec<Record>,
    pub consistency_checks: ConsistencyChecks,
    pub counts: EventCounters,
}

impl StateMachine {
    pub fn new() -> (Self, watch::Receiver<Arc<State>>, Arc<EventLog>) {
        let (published, states) = watch::channel(Arc::default());
        let events = Arc::new(EventLog::default());
        (
            Self {
                state: State::default(),
                published,
                events: events.clone(),
                unpublished: Vec::new(),
                consistency_checks: ConsistencyChecks::default(),
                counts: EventCounters::new(),
            },
            states,
            events,
        )
    }

    fn check_version(&self) -> io::Result<()> {
        let version = self.state.version();
        if version > format::LATEST {
            return Err(io::Error::other(format!(
                "the cluster has version {version}, and this release knows only {}; upgrade it",
                format::LATEST
            )));
        }
        Ok(())
    }
}

impl allot_raft::StateMachine for StateMachine {
    fn apply(&mut self, index: u64, time_ms: u64, proposals: &[Bytes]) -> io::Result<Vec<Bytes>> {
        let header = EntryHeader { index, stamp: Timestamp(time_ms) };
        let mut events = Vec::new();
        let mut results = Vec::with_capacity(proposals.len());
        let mut is_consistency_check = false;
        for proposal in proposals {
            let result = self.state.apply(header, codec::decode_command(proposal)?, &mut events);
            self.check_version()?;
            is_consistency_check |= matches!(result, Ok(Reply::ConsistencyCheck(_)));
            results.push(codec::encode_result(self.state.version(), &result)?.into());
        }
        if is_consistency_check {
            self.consistency_checks.add(&self.state);
        }
        self.counts.note(&self.state, &events);
        let epoch = self.state.epoch();
        let index = self.state.index();
        self.unpublished.extend(events.into_iter().zip(0..).map(|(event, ordinal)| Record {
            cursor: Cursor { epoch, index, ordinal },
            time: header.stamp,
            event,
        }));
        // Events are flushed early so that a long replay does not collect all of them in memory.
        if self.unpublished.len() > EventLog::CAPACITY / 16 {
            self.events.append(std::mem::take(&mut self.unpublished), &self.state);
        }
        Ok(results)
    }

    fn stamp_ms(&self) -> Option<u64> {
        Some(self.state.stamp().0).filter(|stamp| *stamp > 0)
    }

    fn preamble(&self) -> Preamble {
        let states = self.published.subscribe();
        Box::new(move |time: ClusterTime| {
            let state = states.borrow().clone();
            // Entries may be in flight, so a total that the published state already has is sent again.
            if state.version() < 2 || (time.unconfirmed_ms == 0 && state.unconfirmed_ms() == 0) {
                return None;
            }
            let command = Command::UnconfirmedTime(time.unconfirmed_ms);
            codec::encode_command(state.version(), &command).ok().map(Bytes::from)
        })
    }

    fn publish(&mut self, index: u64) {
        self.state.advance_to(index);
        self.events.append(std::mem::take(&mut self.unpublished), &self.state);
        self.published.send_replace(Arc::new(self.state.clone()));
    }

    fn snapshot(&self) -> Box<dyn FnOnce(&mut dyn io::Write) -> io::Result<()> + Send> {
        let state = self.state.clone();
        Box::new(move |mut to| Ok(codec::write_snapshot(&state, &mut to)?))
    }

    fn restore(&mut self, index: u64, mut from: &mut dyn io::Read) -> io::Result<()> {
        self.state = codec::read_snapshot(&mut from)?;
        self.check_version()?;
        self.state.advance_to(index);
        self.unpublished.clear();
        self.events.restart_at(&self.state);
        Ok(())
    }
}
