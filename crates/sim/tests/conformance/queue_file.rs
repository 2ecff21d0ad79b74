//! Writes a case's queues as a queue file. It is text, so that Allot's own parser applies inheritance.

use std::collections::BTreeMap;

use allot_model::{DEFAULT_POOL, QueuePath, Resource, Resources, Weight, format_amount, limits};
use toml::{Table, Value};

use crate::case::{Case, IntraOrder, Policy, Queue, Scheduler, Size};
use crate::setup::Options;

/// The queue that occupies the resources which must stay unused.
pub const FILLER_QUEUE: &str = "root.conformance-ballast";

/// Without `caps` the file has no `max`, so that a starting state may exceed one.
pub fn write(case: &Case, options: Options, caps: bool) -> String {
    let by_guarantee = options.weigh_by_guarantee || case.scheduler == Scheduler::Capacity;
    let mut queues = BTreeMap::from([(QueuePath::root(), plain(case, None))]);
    for queue in &case.queues {
        let mut table = plain(case, queue.policy);
        set(&mut table, &["weight"], weight(case, queue, by_guarantee).to_string());
        let partitions = queue.partitions.iter().map(|(pool, bounds)| (&**pool, &bounds.min, &bounds.max));
        for (pool, min, max) in partitions.chain([(DEFAULT_POOL, &queue.min, &queue.max)]) {
            set_bounds(&mut table, pool, &case.resources(min), caps.then_some(max));
        }
        queues.insert(queue.path.clone(), table);
    }
    // A queue that is not declared is made by the first job that names it.
    for app in case.apps.iter().filter(|app| case.queues.iter().all(|queue| queue.path != app.queue)) {
        let mut template = plain(case, None);
        set(&mut template, &["weight"], if by_guarantee { Weight(1) } else { Weight::ONE }.to_string());
        let parent = queues.entry(app.queue.parent().unwrap_or_else(QueuePath::root)).or_default();
        set(parent, &["template"], template);
    }
    set_defaults(queues.entry(QueuePath::root()).or_default(), case, options);
    for queue in &case.queues {
        set_preemption(queues.entry(queue.path.clone()).or_default(), queue);
    }
    let mut file = toml::toml! {
        [[placement]]
        rule = "requested"
        create = true
    };
    for (path, table) in queues {
        set(&mut file, &["queue", path.as_str()], table);
    }
    if options.fill_idle_resources {
        set(&mut file, &["queue", FILLER_QUEUE, "weight"], 0);
        set(&mut file, &["queue", FILLER_QUEUE, "preemption", "preemptable"], false);
    }
    file.to_string()
}

/// The settings that Allot does not inherit, and YARN takes from the whole cluster's.
fn plain(case: &Case, policy: Option<Policy>) -> Table {
    let default = if case.scheduler == Scheduler::Fair { Policy::Fair } else { Policy::Fifo };
    let is_fifo = policy.or(case.config.default_policy).unwrap_or(default) == Policy::Fifo;
    let mut table = Table::new();
    set(&mut table, &["order"], if is_fifo { "fifo" } else { "fair" });
    if case.config.intra_order == IntraOrder::PriorityFirst {
        set(&mut table, &["precedence"], "priority_first");
    }
    table
}

fn set_defaults(root: &mut Table, case: &Case, options: Options) {
    let mut put = |key, value: Value| set(root, &["preemption", key], value);
    put("guarantee_timeout", if case.scheduler == Scheduler::Fair { "never" } else { "0s" }.into());
    put("within_queue", case.config.intra.into());
    put("within_queue_timeout", "0s".into());
    put("observe_only", options.observe_only.into());
    if let Some(seconds) = case.config.kill_wait_s {
        put("grace", timeout(seconds));
    }
}

fn set_preemption(table: &mut Table, queue: &Queue) {
    let settings = [
        ("preemptable", queue.preemptable.map(Value::from)),
        ("guarantee_timeout", queue.min_timeout_s.map(timeout)),
        ("fair_share_threshold", queue.fair_threshold.map(Value::from)),
        ("fair_share_timeout", queue.fair_timeout_s.map(timeout)),
        // YARN's one fair-share clock also runs between the apps of a leaf.
        ("within_queue", queue.fair_timeout_s.map(|_| true.into())),
        ("within_queue_timeout", queue.fair_timeout_s.map(timeout)),
    ];
    for (key, value) in settings {
        if let Some(value) = value {
            set(table, &["preemption", key], value);
        }
    }
}

/// YARN writes "never" as the largest number that it has.
fn timeout(seconds: f64) -> Value {
    let is_never = seconds > limits::DURATION_SECS as f64;
    if is_never { "never".into() } else { format!("{}ms", (seconds * 1e3).round()).into() }
}

/// A zero in `min` names nothing, and a `min` above `max` raises it.
fn set_bounds(table: &mut Table, pool: &str, min: &Resources, max: Option<&Size>) {
    let mut put = |key, resource: Resource, amount| {
        let text = if resource == Resource::Memory {
            format!("{amount}B")
        } else {
            format_amount(&resource, amount)
        };
        set(table, &["pool", pool, key, resource.name()], text)
    };
    min.iter().for_each(|(resource, amount)| put("guaranteed", resource, amount));
    for (resource, amount) in max.into_iter().flat_map(Size::amounts) {
        let amount = amount.max(min.get(&resource));
        put("max", resource, amount);
    }
}

/// Scaled among its siblings into Allot's range, and exactly in proportion wherever that can be.
fn weight(case: &Case, queue: &Queue, by_guarantee: bool) -> Weight {
    let raw = |queue: &Queue| match (by_guarantee, queue.min.memory()) {
        (false, _) => (queue.weight.unwrap_or(1.0) * Weight::ONE.0 as f64).round() as u128,
        (true, 0) => queue.partitions.values().map(|bounds| u128::from(bounds.min.memory())).sum(),
        (true, memory) => memory.into(),
    };
    let siblings = case.queues.iter().filter(|other| other.path.parent() == queue.path.parent());
    let own = raw(queue);
    let largest = siblings.map(raw).max().unwrap_or(0).max(1);
    let most = u128::from(Weight::MAX.0);
    let scaled = match (largest > most, by_guarantee) {
        (true, _) => own / largest.div_ceil(most),
        (false, true) => own * (most / largest),
        (false, false) => own,
    };
    // A queue of weight zero gets only its guarantee, whereas YARN lets a queue with no guarantee use what is
    // spare.
    let may_borrow = by_guarantee || queue.weight.is_none_or(|weight| weight > 0.0);
    Weight((scaled as u64).max(may_borrow.into()))
}

fn set(table: &mut Table, keys: &[&str], value: impl Into<Value>) {
    match keys {
        [] => {}
        [key] => drop(table.insert((*key).into(), value.into())),
        [key, rest @ ..] => {
            if let Value::Table(inner) = table.entry(*key).or_insert_with(|| Table::new().into()) {
                set(inner, rest, value);
            }
        }
    }
}
