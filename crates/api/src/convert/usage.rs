//! Usage over time.

use allot_model::{HistoryView, Sample, UsageReport, UsageRow};

use super::field::messages;
use crate::proto;

messages! {
    HistoryView as proto::History { queue, samples };
    Sample as proto::history::Sample { time, usage };
    UsageReport as proto::Usage { since, until, rows };
    UsageRow as proto::usage::Row {
        queue, user, pool, labels, cpu_hours, memory_gib_hours, gpu_hours, other_hours, cost,
    };
}
