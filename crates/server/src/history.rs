//! Each queue's recent usage, as this server has seen it.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use allot_model::{HistoryView, QueueId, Resource, Sample, Timestamp};
use allot_raft::Clock;
use allot_state::{Queue, State};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::clock;

const STEP: Duration = Duration::from_secs(5);
const KEPT: Duration = Duration::from_secs(1800);
const CHILDREN_SHOWN: usize = 8;
const RESOURCES: [Resource; 3] = [Resource::Cpu, Resource::Memory, Resource::Gpu];

type Amounts = [u64; RESOURCES.len()];

/// A sample is stored only when it differs from the queue's previous sample.
#[derive(Default)]
pub struct History(Mutex<HashMap<QueueId, VecDeque<(Timestamp, Amounts)>>>);

fn usage(state: &State, queue: QueueId) -> Amounts {
    let pools = || state.queues().totals(queue).into_iter().flat_map(|totals| totals.pools.values());
    RESOURCES.map(|resource| pools().map(|pool| pool.live.get(&resource)).sum())
}

impl History {
    fn sample(&self, state: &State, now: Timestamp) {
        let mut all = self.0.lock();
        all.retain(|queue, _| state.queues().get(*queue).is_some());
        for &queue in state.queues().all().keys() {
            let changes = all.entry(queue).or_default();
            let amounts = usage(state, queue);
            if changes.back().is_none_or(|(_, last)| *last != amounts) {
                changes.push_back((now, amounts));
            }
            while changes.get(1).is_some_and(|(time, _)| *time + KEPT < now) {
                changes.pop_front();
            }
        }
    }

    /// Returns the history of the queue and of the children that have used the most CPU. Each history ends
    /// with the present usage.
    pub fn of(&self, state: &State, queue: &Queue, now: Timestamp) -> Vec<HistoryView> {
        let all = self.0.lock();
        let changes = |queue: &Queue| {
            all.get(&queue.id).into_iter().flatten().copied().chain([(now, usage(state, queue.id))])
        };
        let mut children = Vec::from_iter(state.queues().children(queue.id).map(|child| &**child));
        children.sort_by_cached_key(|child| Reverse(changes(child).map(|(_, [cpu, ..])| cpu).max()));
        children.truncate(CHILDREN_SHOWN);
        children.sort_by_key(|child| &child.path);
        let oldest = Timestamp(now.0.saturating_sub(allot_api::millis(KEPT)));
        let sample = |(time, amounts): (Timestamp, Amounts)| Sample {
            time: time.max(oldest),
            usage: RESOURCES.into_iter().zip(amounts).collect(),
        };
        let view = |queue: &Queue| HistoryView {
            queue: queue.path.clone(),
            samples: changes(queue).map(sample).collect(),
        };
        [queue].into_iter().chain(children).map(view).collect()
    }
}

/// Takes a sample every [`STEP`], for as long as the server runs.
pub async fn record(history: Arc<History>, states: watch::Receiver<Arc<State>>, clock: Clock) {
    loop {
        let state = states.borrow().clone();
        history.sample(&state, clock::now(&clock));
        drop(state);
        tokio::time::sleep(STEP).await;
    }
}
