//! Takes the place of the servers' archiver for the audit log and past usage, which would otherwise fill the memory.
//! Nothing in a simulation reads them, so no blob is written.

use allot_model::Digest;
use allot_state::{Archiving, Chunk, Decision, Journal, State};

const ENTRIES_PER_CHUNK: usize = 4096;

/// The decision that moves a journal's entries out of memory, once it has enough for a chunk.
pub fn flush(state: &State) -> Option<Decision> {
    let history = state.history();
    let usage = chunk(&history.usage, state).map(Archiving::Usage);
    let step = usage.or_else(|| chunk(&history.audit, state).map(Archiving::Audit))?;
    Some(Decision::Archive(step.into()))
}

fn chunk<T>(journal: &Journal<T>, state: &State) -> Option<Chunk> {
    let count = journal.recent().len();
    (count >= ENTRIES_PER_CHUNK).then(|| Chunk {
        digest: Digest::default(),
        size: 0,
        from: journal.flushed(),
        count: u32::try_from(count).unwrap_or(u32::MAX),
        first: state.stamp(),
        last: state.stamp(),
    })
}
