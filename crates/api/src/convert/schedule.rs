//! Recurring jobs.

use allot_model::{Overlap, Recurrence, ScheduleView};

use super::field::{by_reference, messages};
use super::same_variants;
use crate::proto;

same_variants!(Overlap, proto::recurrence::Overlap, "rule for overlap", [Allow, Skip, Wait, Replace]);

messages! {
    Recurrence as proto::Recurrence { name, cron, time_zone, overlap } check Recurrence::check;
    ScheduleView as proto::Schedule { recurrence, user, next, runs, skipped, last_job, trouble };
}

by_reference!(Recurrence as proto::Recurrence);
