//! Queues, their settings and changes to them.

use std::time::Duration;

use allot_model::{
    BudgetAmount, BudgetPeriod, BudgetUnit, BudgetView, Clock, ClockView, Forecast, Invalid,
    PreemptionSettings, QueueChanges, QueuePath, QueuePoolView, QueueView, ShareMove, Threshold, Timeout,
    UserUsageView, Weight,
};

use super::field::messages;
use super::{millis, same_variants};
use crate::proto;

same_variants!(Clock, proto::starvation_clock::Kind, "clock", [Guarantee, FairShare]);
same_variants!(BudgetPeriod, proto::budget::Period, "period of a budget", [Day, Week, Month]);
same_variants!(BudgetUnit, proto::budget::Unit, "unit of a budget", [CpuHours, GpuHours, Cost]);

messages! {
    QueueView as proto::Queue {
        path, leaf, draining, created, starved, preemption, weight as weight_millionths,
        running, waiting, running_jobs, waiting_jobs, usage, share, pools, budgets, users,
        default_time_limit as default_time_limit_ms, max_time_limit as max_time_limit_ms, default_memory_per_cpu,
        usage_half_life as usage_half_life_ms,
    };
    QueuePoolView as proto::QueuePool {
        usage, demand, share, guaranteed, max, guaranteed_now, max_now, clocks, past_usage,
    };
    BudgetView as proto::Budget { per_user, user, period, renews_at, amounts };
    BudgetAmount as proto::budget::Amount { unit, limit, spent, committed, left };
    UserUsageView as proto::UserUsage { user, pool, past_usage };
    ClockView as proto::StarvationClock { clock as kind, since, fires_at, left as left_ms };
    Forecast as proto::Forecast { shares, preemptions, victims, partial };
    ShareMove as proto::forecast::ShareMove { queue, pool, usage, before, after };
}

impl From<QueueChanges> for proto::ApplyQueuesResponse {
    fn from(changes: QueueChanges) -> Self {
        let names = |paths: Vec<QueuePath>| paths.iter().map(ToString::to_string).collect();
        Self {
            added: names(changes.added),
            changed: names(changes.changed),
            removed: names(changes.removed),
            draining: names(changes.draining),
            other: changes.other,
            ..Self::default()
        }
    }
}

impl TryFrom<&proto::ApplyQueuesResponse> for QueueChanges {
    type Error = Invalid;

    fn try_from(reply: &proto::ApplyQueuesResponse) -> Result<Self, Invalid> {
        let paths = |names: &[String]| names.iter().map(|name| name.parse()).collect::<Result<_, _>>();
        Ok(Self {
            added: paths(&reply.added)?,
            changed: paths(&reply.changed)?,
            removed: paths(&reply.removed)?,
            draining: paths(&reply.draining)?,
            other: reply.other.clone(),
        })
    }
}

impl From<PreemptionSettings> for proto::PreemptionSettings {
    fn from(settings: PreemptionSettings) -> Self {
        Self {
            guarantee_timeout_ms: settings.guarantee_timeout.0.map(millis),
            fair_share_timeout_ms: settings.fair_share_timeout.0.map(millis),
            fair_share_threshold_millionths: settings.fair_share_threshold.0.0,
            grace_ms: millis(settings.grace),
            preemptable: settings.preemptable,
            within_queue: settings.within_queue,
            within_queue_timeout_ms: settings.within_queue_timeout.0.map(millis),
            observe_only: settings.observe_only,
        }
    }
}

impl From<proto::PreemptionSettings> for PreemptionSettings {
    fn from(settings: proto::PreemptionSettings) -> Self {
        let timeout = |ms: Option<u64>| Timeout(ms.map(Duration::from_millis));
        Self {
            guarantee_timeout: timeout(settings.guarantee_timeout_ms),
            fair_share_timeout: timeout(settings.fair_share_timeout_ms),
            fair_share_threshold: Threshold(Weight(settings.fair_share_threshold_millionths)),
            grace: Duration::from_millis(settings.grace_ms),
            preemptable: settings.preemptable,
            within_queue: settings.within_queue,
            within_queue_timeout: timeout(settings.within_queue_timeout_ms),
            observe_only: settings.observe_only,
        }
    }
}
