use std::time::Duration;

use allot_model::{
    Clock, ClockView, Forecast, Invalid, PreemptionSettings, QueueChanges, QueuePath, QueuePoolView,
    QueueView, ShareMove, Threshold, Timeout, Timestamp, Weight,
};

use super::{all, millis, required, same_variants};
use crate::proto;

same_variants!(Clock, proto::starvation_clock::Kind, "clock", [Guarantee, FairShare]);

impl From<QueueView> for proto::Queue {
    fn from(queue: QueueView) -> Self {
        Self {
            path: queue.path.to_string(),
            leaf: queue.leaf,
            draining: queue.draining,
            created: queue.created,
            starved: queue.starved,
            preemption: Some(queue.preemption.into()),
            weight_millionths: queue.weight.0,
            running: queue.running,
            waiting: queue.waiting,
            running_jobs: queue.running_jobs,
            waiting_jobs: queue.waiting_jobs,
            usage: Some((&queue.usage).into()),
            share: Some((&queue.share).into()),
            pools: queue.pools.into_iter().map(|(name, pool)| (name.to_string(), pool.into())).collect(),
        }
    }
}

impl TryFrom<proto::Queue> for QueueView {
    type Error = Invalid;

    fn try_from(queue: proto::Queue) -> Result<Self, Invalid> {
        let pools = queue.pools.into_iter().map(|(name, pool)| Ok((name.into(), pool.try_into()?)));
        Ok(Self {
            path: queue.path.parse()?,
            leaf: queue.leaf,
            draining: queue.draining,
            created: queue.created,
            starved: queue.starved,
            preemption: required(queue.preemption, "preemption")?,
            weight: Weight(queue.weight_millionths),
            running: queue.running,
            waiting: queue.waiting,
            running_jobs: queue.running_jobs,
            waiting_jobs: queue.waiting_jobs,
            usage: required(queue.usage, "usage")?,
            share: required(queue.share, "share")?,
            pools: pools.collect::<Result<_, Invalid>>()?,
        })
    }
}

impl From<QueuePoolView> for proto::QueuePool {
    fn from(pool: QueuePoolView) -> Self {
        Self {
            usage: Some((&pool.usage).into()),
            demand: Some((&pool.demand).into()),
            share: Some((&pool.share).into()),
            guaranteed: pool.guaranteed,
            max: pool.max,
            guaranteed_now: Some((&pool.guaranteed_now).into()),
            max_now: Some((&pool.max_now).into()),
            clocks: pool.clocks.into_iter().map(Into::into).collect(),
        }
    }
}

impl TryFrom<proto::QueuePool> for QueuePoolView {
    type Error = Invalid;

    fn try_from(pool: proto::QueuePool) -> Result<Self, Invalid> {
        Ok(Self {
            usage: required(pool.usage, "usage")?,
            demand: required(pool.demand, "demand")?,
            share: required(pool.share, "share")?,
            guaranteed: pool.guaranteed,
            max: pool.max,
            guaranteed_now: required(pool.guaranteed_now, "guarantee")?,
            max_now: required(pool.max_now, "max")?,
            clocks: all(pool.clocks)?,
        })
    }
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

impl From<ClockView> for proto::StarvationClock {
    fn from(ClockView { clock, since, fires_at, left }: ClockView) -> Self {
        Self {
            kind: proto::starvation_clock::Kind::from(clock).into(),
            since: since.0,
            fires_at: fires_at.0,
            left_ms: millis(left),
        }
    }
}

impl TryFrom<proto::StarvationClock> for ClockView {
    type Error = Invalid;

    fn try_from(clock: proto::StarvationClock) -> Result<Self, Invalid> {
        let since = Timestamp(clock.since);
        let fires_at = Timestamp(clock.fires_at);
        Ok(Self {
            clock: clock.kind().try_into()?,
            since,
            fires_at,
            left: Duration::from_millis(clock.left_ms),
        })
    }
}

impl From<Forecast> for proto::Forecast {
    fn from(Forecast { shares, preemptions, victims, partial }: Forecast) -> Self {
        let shares = shares.into_iter().map(|moved| proto::forecast::ShareMove {
            queue: moved.queue.to_string(),
            pool: moved.pool.to_string(),
            usage: Some((&moved.usage).into()),
            before: Some((&moved.before).into()),
            after: Some((&moved.after).into()),
        });
        Self {
            shares: shares.collect(),
            preemptions,
            victims: victims.into_iter().map(Into::into).collect(),
            partial,
        }
    }
}

impl TryFrom<proto::forecast::ShareMove> for ShareMove {
    type Error = Invalid;

    fn try_from(moved: proto::forecast::ShareMove) -> Result<Self, Invalid> {
        Ok(Self {
            queue: moved.queue.parse()?,
            pool: moved.pool.into(),
            usage: required(moved.usage, "usage")?,
            before: required(moved.before, "before")?,
            after: required(moved.after, "after")?,
        })
    }
}

impl TryFrom<proto::Forecast> for Forecast {
    type Error = Invalid;

    fn try_from(
        proto::Forecast { shares, preemptions, victims, partial }: proto::Forecast,
    ) -> Result<Self, Invalid> {
        Ok(Self { shares: all(shares)?, preemptions, victims: all(victims)?, partial })
    }
}
