//! Prints a simulation's figures, with a row for each queue.

use std::time::Duration;

use allot_model::{Resource, Resources, round_amount};
use allot_sim::{QueueReport, Report};
use anyhow::Result;

use crate::show::{Cell, Table, left, optional, plural, right, say, span};

pub fn print(report: &Report, resource: &Resource) -> Result<()> {
    let table = Table::default().render(report.queues.iter().map(|queue| row(queue, resource)));
    let tasks = report.queues.first().map(|root| root.tasks).unwrap_or_default();
    let counts = [
        (tasks.succeeded, "succeeded"),
        (tasks.failed, "failed"),
        (tasks.cancelled, "cancelled"),
        (tasks.running, "still running"),
        (tasks.waiting, "still waiting"),
    ];
    let states =
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, state)| format!(", {count} {state}"));
    say!(
        "{table}\n{} after {}: {}{}.\nUsage and share are means of {resource}, of which the cluster had {}.",
        if report.at_rest { "At rest" } else { "Stopped" },
        time(report.duration),
        plural(tasks.total(), "task"),
        String::from_iter(states),
        amount(&report.capacity, resource),
    )
}

fn row(queue: &QueueReport, resource: &Resource) -> Vec<Cell> {
    let unless_zero = |duration: Duration| if duration.is_zero() { String::new() } else { span(duration) };
    vec![
        left("QUEUE", format_args!("{}{}", "  ".repeat(queue.path.depth()), queue.path.name())),
        right("TASKS", queue.tasks.total()),
        right("MEAN WAIT", optional(queue.waiting.map(|waiting| time(waiting.mean)))),
        right("P95", optional(queue.waiting.map(|waiting| time(waiting.p95)))),
        right("LONGEST", optional(queue.waiting.map(|waiting| time(waiting.longest)))),
        right("USAGE", amount(&queue.usage, resource)),
        right("SHARE", amount(&queue.share, resource)),
        right("SHORT", unless_zero(queue.short)),
        right("STARVED", unless_zero(queue.starved)).red_if(!queue.starved.is_zero()),
        right("PREEMPTED", optional(Some(queue.preemptions).filter(|count| *count > 0))),
        right("LOST CPU", unless_zero(queue.lost_cpu)),
    ]
}

fn time(duration: Duration) -> String {
    if duration.is_zero() { "0s".into() } else { span(duration) }
}

fn amount(amounts: &Resources, resource: &Resource) -> String {
    match (amounts.get(resource), resource.scale()) {
        (amount, 1) => round_amount(resource, amount),
        (amount, scale) => format!("{:.1}", amount as f64 / scale as f64),
    }
}
