//! Feeds log entries to the state, and publishes each new version of it.

use std::io;
use std::sync::Arc;

use allot_model::{Cursor, Timestamp, format};
use allot_state::{EntryHeader, Reply, State, codec};
use bytes::Bytes;
use tokio::sync::watch;

use crate::checkpoints::Checkpoints;
use crate::events::{EventLog, Record};
use crate::metrics::EventCounters;

/// Readers take a published version and never hold up the thread that applies.
pub(crate) struct Machine {
    state: State,
    published: watch::Sender<Arc<State>>,
    events: Arc<EventLog>,
    unpublished: Vec<Record>,
    pub(crate) checkpoints: Checkpoints,
    pub(crate) counts: EventCounters,
}

impl Machine {
    pub(crate) fn new() -> (Self, watch::Receiver<Arc<State>>, Arc<EventLog>) {
        let (published, states) = watch::channel(Arc::default());
        let events = Arc::new(EventLog::default());
        (
            Self {
                state: State::default(),
                published,
                events: events.clone(),
                unpublished: Vec::new(),
                checkpoints: Checkpoints::default(),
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

impl allot_raft::Machine for Machine {
    fn apply(&mut self, index: u64, time_ms: u64, proposals: &[Bytes]) -> io::Result<Vec<Bytes>> {
        let moment = EntryHeader { index, stamp: Timestamp(time_ms) };
        let mut events = Vec::new();
        let mut answers = Vec::with_capacity(proposals.len());
        let mut is_checkpoint = false;
        for proposal in proposals {
            let answer = self.state.apply(moment, codec::decode_command(proposal)?, &mut events);
            self.check_version()?;
            is_checkpoint |= matches!(answer, Ok(Reply::ConsistencyCheck(_)));
            answers.push(codec::encode_result(self.state.version(), &answer)?.into());
        }
        if is_checkpoint {
            self.checkpoints.add(&self.state);
        }
        self.counts.note(&self.state, &events);
        let epoch = self.state.epoch();
        let index = self.state.index();
        self.unpublished.extend(events.into_iter().zip(0..).map(|(event, ordinal)| Record {
            cursor: Cursor { epoch, index, ordinal },
            time: moment.stamp,
            event,
        }));
        // A long replay must not gather every event before it drops the old ones.
        if self.unpublished.len() > EventLog::CAPACITY / 16 {
            self.events.append(std::mem::take(&mut self.unpublished), &self.state);
        }
        Ok(answers)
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
