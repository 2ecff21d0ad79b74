//! The usage of attempts, by user, queue, pool and labels.
//!
//! Attempts of one account that start in the same minute, and end in the same minute, share a record. A report
//! counts a record in proportion to how much of its time lies inside the report's period.

use std::collections::{BTreeMap, BTreeSet};

use allot_model::{
    AttemptId, Dimension, Labels, Name, QueuePath, Timestamp, UsageQuery, UsageReport, UsageRow,
};
use serde::{Deserialize, Serialize};

use super::History;
use crate::constants::{MINUTE, OPEN_USAGE_RECORDS};
use crate::usage::Reading;
use crate::{Attempt, CompactMap, State};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Account {
    pub user: Name,
    pub queue: QueuePath,
    pub pool: Name,
    pub labels: Labels,
}

/// What an account used from `start` to `end`, which are wall-clock times.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsageRecord {
    pub account: Account,
    pub start: Timestamp,
    pub end: Timestamp,
    pub(crate) reading: Reading,
}

impl UsageRecord {
    /// Adds the usage of `other`, and widens the time to cover it.
    pub fn merge(&mut self, other: &Self) {
        self.start = self.start.min(other.start);
        self.end = self.end.max(other.end);
        self.reading.add(&other.reading);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct OpenUsage {
    /// The minute in which the attempts ended.
    minute: u64,
    /// The records by the minute of their start, and their account.
    records: CompactMap<(u64, Account), UsageRecord>,
}

impl History {
    pub(crate) fn add_usage(&mut self, record: UsageRecord) {
        let open = &mut self.open_usage;
        let minute = record.end.0 / MINUTE;
        if minute != open.minute || open.records.len() >= OPEN_USAGE_RECORDS {
            std::mem::take(&mut open.records).values().for_each(|closed| self.usage.push(closed.clone()));
            open.minute = minute;
        }
        let key = (record.start.0 / MINUTE, record.account.clone());
        match open.records.get_mut(&key) {
            Some(shared) => shared.merge(&record),
            None => open.records.insert(key, record),
        }
    }
}

impl State {
    /// The usage of a live attempt up to log time `until`.
    pub(crate) fn usage_of(&self, id: AttemptId, attempt: &Attempt, until: Timestamp) -> Option<UsageRecord> {
        let job = self.jobs.get(id.task.job)?;
        let node = &self.nodes.get(attempt.node)?.spec;
        let start = attempt.started_at.max(self.history.usage_since).min(until);
        let price = self.queues.rules().pools.get(&node.pool).filter(|pool| pool.cost.0 > 0).map(|pool| {
            (pool.cost, pool.scaling.as_ref().map_or(&node.capacity, |it| &it.node.resources).clone())
        });
        let request = &job.spec.groups.get(id.task.group as usize)?.request;
        let account = Account {
            user: job.user.clone(),
            queue: job.queue_path.clone(),
            pool: node.pool.clone(),
            labels: job.spec.labels.clone(),
        };
        let reading = Reading::of(request, until.0 - start.0).priced(price.as_ref());
        Some(UsageRecord { account, start: self.stamp_at(start), end: self.stamp_at(until), reading })
    }

    /// Sums the usage that is in memory, including tasks that still run. The caller adds the journal's chunks.
    pub fn recent_usage(&self, query: UsageQuery, now: Timestamp) -> UsageSums {
        let clock = self.clock_at(now);
        let until = query.until.map_or(now, |until| until.min(now)).max(query.since);
        let mut sums = UsageSums { query, until, rows: BTreeMap::new() };
        for mut record in self.usage.clone().records(clock, &self.queues, &self.nodes) {
            (record.start, record.end) = (self.stamp_at(record.start), self.stamp_at(record.end));
            sums.add(&record);
        }
        let history = &self.history;
        history.usage.recent().chain(history.open_usage.records.values()).for_each(|record| sums.add(record));
        if self.version() >= 2 {
            let live = self.nodes.all().values().flat_map(|node| node.attempts.keys());
            live.filter_map(|id| self.usage_of(*id, self.jobs.get(id.task.job)?.attempt(*id)?, clock))
                .for_each(|record| sums.add(&record));
        }
        sums
    }
}

type RowKey = (Option<QueuePath>, Option<Name>, Option<Name>, Labels);

/// A usage report that is being summed.
pub struct UsageSums {
    query: UsageQuery,
    until: Timestamp,
    rows: BTreeMap<RowKey, Reading>,
}

impl UsageSums {
    /// The start and the end of the report.
    pub fn period(&self) -> (Timestamp, Timestamp) {
        (self.query.since, self.until)
    }

    /// The keys of the labels that the report filters or groups by.
    pub fn label_keys(&self) -> BTreeSet<String> {
        self.query.labels.keys().chain(&self.query.by_labels).cloned().collect()
    }

    pub fn row_count(&self) -> usize {
        self.rows.len()
    }

    pub fn add(&mut self, UsageRecord { account, start, end, reading }: &UsageRecord) {
        let UsageQuery { since, by, by_labels, user, queue, pool, labels, .. } = &self.query;
        let inside = self.until.min(*end).0.saturating_sub(since.max(start).0);
        let matches = inside > 0
            && user.as_deref().is_none_or(|user| *user == *account.user)
            && pool.as_deref().is_none_or(|pool| *pool == *account.pool)
            && queue.as_ref().is_none_or(|queue| account.queue == *queue || account.queue.is_below(queue))
            && labels.iter().all(|(key, value)| account.labels.get(key) == Some(value));
        if matches {
            let label = |key: &String| Some((key.clone(), account.labels.get(key)?.clone()));
            let key = (
                by.contains(&Dimension::Queue).then(|| account.queue.clone()),
                by.contains(&Dimension::User).then(|| account.user.clone()),
                by.contains(&Dimension::Pool).then(|| account.pool.clone()),
                by_labels.iter().filter_map(label).collect(),
            );
            self.rows.entry(key).or_default().add_part(reading, inside, end.0 - start.0);
        }
    }

    pub fn finish(self) -> UsageReport {
        let row = |((queue, user, pool, labels), sum): (RowKey, Reading)| UsageRow {
            queue,
            user,
            pool,
            labels,
            ..sum.row()
        };
        UsageReport {
            since: self.query.since,
            until: self.until,
            rows: self.rows.into_iter().map(row).collect(),
        }
    }
}
