//! Going on from an earlier point of a history: from a backup, or from the log of a lone survivor.
//!
//! The rest of that history is unknown here, but agents and users have seen it. So what it may have numbered is
//! skipped, and its views and cursors are outranked.

use std::time::Duration;

use allot_model::{Digest, Event, Name};

use super::Step;
use crate::{LeaderEpoch, Rejection, Restore, State, codec};

/// More are skipped the older a backup is, so that a second restore of it passes those that the first gave out.
const IDS_PER_SECOND: u64 = 1000;
const ATTEMPTS_PER_SECOND: u64 = 10;

impl Step<'_> {
    pub(super) fn restore(&mut self, by: Name, step: Restore) -> Result<(), Rejection> {
        let state = &mut *self.state;
        if state.jobs.has_had_any() {
            return Err(Rejection::NotNew);
        }
        match step {
            Restore::Piece { offset, data } => {
                if offset == 0 {
                    state.arriving.clear();
                }
                if offset != state.arriving.iter().map(|piece| piece.len() as u64).sum::<u64>() {
                    return Err(Rejection::BackupIncomplete);
                }
                state.arriving.push_back(data);
            }
            Restore::Finish { checksum, cluster, skip_ids } => {
                let bytes = Vec::from_iter(state.arriving.iter().map(|piece| &**piece)).concat();
                if Digest::of(&bytes) != checksum {
                    return Err(Rejection::BackupIncomplete);
                }
                let backup =
                    codec::read_snapshot(&mut &bytes[..]).map_err(|_| Rejection::BackupUnreadable)?;
                if backup.version() > state.version() {
                    return Err(Rejection::BackupTooNew {
                        backup: backup.version(),
                        cluster: state.version(),
                    });
                }
                let taken_at = backup.stamp;
                let new = std::mem::replace(state, backup);
                state.take_over_from(&new, cluster);
                self.begin_epoch(skip_ids, new.stamp.since(taken_at));
                self.state.tokens.adopt(&new.tokens);
                self.events.push(Event::Restored { by, taken_at });
            }
        }
        Ok(())
    }

    /// `age` is how long ago the history was left.
    pub(super) fn begin_epoch(&mut self, skip_ids: u32, age: Duration) {
        let for_age = |per_second: u64| age.as_secs().saturating_mul(per_second);
        let skip_ids = for_age(IDS_PER_SECOND).saturating_add(skip_ids.into());
        let state = &mut *self.state;
        // By the clock, so that a second restore of one backup outranks the first.
        state.epoch = state.epoch.saturating_add(1).max(state.stamp.0 / 1000);
        state.leader_epoch = LeaderEpoch::default();
        state.jobs.skip_ahead(skip_ids, for_age(ATTEMPTS_PER_SECOND).try_into().unwrap_or(u32::MAX));
        state.tokens.skip_ahead(skip_ids);
        state.provisioning.last_serial = state.provisioning.last_serial.saturating_add(skip_ids);
        self.next_generation();
    }
}

impl State {
    /// Gives a backup the place in the log, and the blobs, of the new cluster's own state.
    fn take_over_from(&mut self, new: &Self, cluster: u64) {
        self.origin.get_or_insert(cluster);
        self.upgrades = new.upgrades;
        self.stamp = new.stamp;
        self.epoch = self.epoch.max(new.epoch);
        self.index_base = self.index.saturating_add(new.index_base);
        self.index = self.index.saturating_add(new.index);
        self.arriving.clear();
        self.blobs.keep_only(&new.blobs);
    }
}
