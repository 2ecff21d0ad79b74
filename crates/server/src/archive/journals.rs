//! Writes and reads the chunks of the audit log and of past usage.
//!
//! A chunk of the audit log has one section. A chunk of usage has three, so that a report reads only as much detail
//! as it needs: the totals without labels, the totals with the labels that have few values, and every record.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_model::{AuditEntry, Period, Timestamp};
use allot_state::{Account, Archiving, Chunk, Journal, State, UsageRecord, UsageSums};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::blob_format::{encode_section, join_sections};
use crate::error::{Error, Result};
use crate::server::Server;
use crate::service::Page;
use crate::threads::run_blocking;

const ENTRIES_IN_A_CHUNK: usize = 8192;
/// Users choose the length of labels, so a chunk also ends once its entries have this much text.
const TEXT_BYTES_IN_A_CHUNK: usize = 2 << 20;
/// A search of the audit log returns to its caller after this many chunks.
const CHUNKS_IN_A_CALL: usize = 16;
/// A label can have a different value for every job.
const ROWS_BY_LABEL: usize = 10_000;
/// A label with more values than this in a chunk is left out of the chunk's totals, which it would make as long as
/// the records.
const VALUES_IN_TOTALS: usize = 256;
/// Decoded records take about a kilobyte each, so a report has only this many chunks in memory.
const CHUNKS_AT_ONCE: usize = 2;

const TOTALS: u32 = 0;
const LABELLED_TOTALS: u32 = 1;
const RECORDS: u32 = 2;

/// The entries of the next chunk, once there are enough.
fn next_chunk<T: Clone>(journal: &Journal<T>, text_bytes: impl Fn(&T) -> usize) -> Option<Vec<T>> {
    let mut bytes = 0;
    let last = journal.recent().enumerate().position(|(at, entry)| {
        bytes += text_bytes(entry);
        at + 1 == ENTRIES_IN_A_CHUNK || bytes >= TEXT_BYTES_IN_A_CHUNK
    })?;
    Some(journal.recent().take(last + 1).cloned().collect())
}

fn totals(records: &[UsageRecord], account: impl Fn(&Account) -> Account) -> Vec<UsageRecord> {
    let mut totals = BTreeMap::<Account, UsageRecord>::new();
    for record in records {
        let total = totals.entry(account(&record.account)).and_modify(|total| total.merge(record));
        total.or_insert_with_key(|account| {
            let mut first = record.clone();
            first.account = account.clone();
            first
        });
    }
    totals.into_values().collect()
}

#[derive(Serialize, Deserialize)]
struct LabelledTotals {
    /// The keys of the labels that the totals leave out.
    omitted: BTreeSet<String>,
    totals: Vec<UsageRecord>,
}

impl LabelledTotals {
    fn of(records: &[UsageRecord]) -> Self {
        let mut values = BTreeMap::<&String, BTreeSet<&String>>::new();
        for (key, value) in records.iter().flat_map(|record| &record.account.labels) {
            values.entry(key).or_default().insert(value);
        }
        values.retain(|_, values| values.len() > VALUES_IN_TOTALS);
        let omitted = BTreeSet::from_iter(values.into_keys().cloned());
        let totals = totals(records, |account| {
            let mut account = account.clone();
            account.labels.retain(|key, _| !omitted.contains(key));
            account
        });
        Self { omitted, totals }
    }
}

/// Writing.
impl Server {
    pub(super) async fn flush_audit(self: &Arc<Self>, state: &State) -> Result<Option<Archiving>> {
        let journal = &state.history().audit;
        let text_bytes = |entry: &AuditEntry| entry.details.values().map(String::len).sum();
        let Some(entries) = next_chunk(journal, text_bytes) else { return Ok(None) };
        let times = entries.iter().map(|entry| (entry.at, entry.at)).collect();
        let version = state.version();
        let sections = vec![run_blocking(move || encode_section(version, &entries)).await??];
        Ok(Some(Archiving::Audit(self.store_chunk(journal.flushed(), times, sections).await?)))
    }

    pub(super) async fn flush_usage(self: &Arc<Self>, state: &State) -> Result<Option<Archiving>> {
        let journal = &state.history().usage;
        let text_bytes =
            |it: &UsageRecord| it.account.labels.iter().map(|(key, value)| key.len() + value.len()).sum();
        let Some(records) = next_chunk(journal, text_bytes) else { return Ok(None) };
        let times = records.iter().map(|record| (record.start, record.end)).collect();
        let version = state.version();
        let encode = move || {
            let labelled = LabelledTotals::of(&records);
            let plain =
                totals(&labelled.totals, |account| Account { labels: Default::default(), ..account.clone() });
            Result::<_>::Ok(vec![
                encode_section(version, &plain)?,
                encode_section(version, &labelled)?,
                encode_section(version, &records)?,
            ])
        };
        let sections = run_blocking(encode).await??;
        Ok(Some(Archiving::Usage(self.store_chunk(journal.flushed(), times, sections).await?)))
    }

    /// `times` has the start and the end of each entry.
    async fn store_chunk(
        self: &Arc<Self>,
        from: u64,
        times: Vec<(Timestamp, Timestamp)>,
        sections: Vec<Vec<u8>>,
    ) -> Result<Chunk> {
        let (digest, size) = self.store_archived(join_sections(&sections)).await?;
        let first = times.iter().map(|(start, _)| *start).min().unwrap_or_default();
        let last = times.iter().map(|(_, end)| *end).max().unwrap_or_default();
        Ok(Chunk { digest, size, from, count: times.len() as u32, first, last })
    }
}

/// Reading.
impl Server {
    /// Returns up to `size` entries, from the sequence number `from` on.
    pub async fn read_audit(
        &self,
        state: &State,
        (user, period): (Option<&str>, Period),
        from: u64,
        size: usize,
    ) -> Result<Page<AuditEntry, u64>> {
        let journal = &state.history().audit;
        let is_wanted = |(number, entry): &(u64, &AuditEntry)| {
            *number >= from && period.contains(entry.at) && user.is_none_or(|user| *user == *entry.user)
        };
        let may_have =
            |it: &&Chunk| it.from + u64::from(it.count) > from && period.overlaps(it.first, it.last);
        let chunks = Vec::from_iter(journal.chunks().filter(may_have).take(CHUNKS_IN_A_CALL + 1).copied());
        let mut found = Vec::new();
        let mut unread = None;
        for (read, chunk) in chunks.into_iter().enumerate() {
            if found.len() >= size || read == CHUNKS_IN_A_CALL {
                unread = Some(chunk.from);
                break;
            }
            let entries: Vec<AuditEntry> = self.read_section(chunk.digest, 0).await?;
            found.extend(
                (chunk.from..).zip(&entries).filter(is_wanted).map(|(at, entry)| (at, entry.clone())),
            );
        }
        if unread.is_none() {
            let recent = (journal.flushed()..).zip(journal.recent()).filter(is_wanted).take(size + 1);
            found.extend(recent.map(|(at, entry)| (at, entry.clone())));
        }
        let next = found.get(size).map(|(number, _)| *number).or(unread);
        Ok(Page { items: found.into_iter().take(size).map(|(_, entry)| entry).collect(), next })
    }

    /// Adds the usage that is in the blob store.
    pub async fn add_archived_usage(&self, state: &State, mut sums: UsageSums) -> Result<UsageSums> {
        let (since, until) = sums.period();
        let keys = sums.label_keys();
        let chunks = state.history().usage.chunks().filter(|chunk| since < chunk.last && chunk.first < until);
        let read = |chunk: Chunk| self.read_usage(chunk, since <= chunk.first && chunk.last <= until, &keys);
        let mut sections = stream::iter(Vec::from_iter(chunks.copied())).map(read).buffered(CHUNKS_AT_ONCE);
        loop {
            if !keys.is_empty() && sums.row_count() > ROWS_BY_LABEL {
                return Err(Error::invalid_argument(format!(
                    "the report would have more than {ROWS_BY_LABEL} rows; add a filter, or shorten the period"
                )));
            }
            let Some(records) = sections.try_next().await? else { return Ok(sums) };
            let add = move || {
                records.iter().for_each(|record| sums.add(record));
                sums
            };
            sums = run_blocking(add).await?;
        }
    }

    /// Reads the shortest section that can answer a report with these labels.
    async fn read_usage(
        &self,
        chunk: Chunk,
        is_whole: bool,
        keys: &BTreeSet<String>,
    ) -> Result<Vec<UsageRecord>> {
        if is_whole && keys.is_empty() {
            return self.read_section(chunk.digest, TOTALS).await;
        }
        if is_whole {
            let labelled: LabelledTotals = self.read_section(chunk.digest, LABELLED_TOTALS).await?;
            if labelled.omitted.is_disjoint(keys) {
                return Ok(labelled.totals);
            }
        }
        self.read_section(chunk.digest, RECORDS).await
    }
}
