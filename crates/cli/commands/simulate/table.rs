//! Prints a simulation's figures, with a row for each queue.

use std::time::Duration;

use allot_model::{DEFAULT_POOL, Name, Resource, Resources, round_amount};
use allot_sim::{BudgetReport, QueueReport, Report};
use anyhow::Result;

use crate::show::{Cell, Table, join, left, optional, plural, right, say, span};

pub fn print(report: &Report, resource: &Resource) -> Result<()> {
    let queues = || report.queues.iter();
    let past_usage_counts = queues().any(|queue| queue.half_life.is_some());
    let budgets =
        queues().flat_map(|queue| queue.budgets.iter().map(move |budget| budget_row(queue, budget)));
    let tables = [
        Table::default().render(queues().map(|queue| row(queue, resource, past_usage_counts))),
        Table::default().render(queues().flat_map(user_rows)),
        Table::default().render(budgets),
    ];
    let table = join(tables.iter().filter(|table| !table.is_empty()), "\n");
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
    )?;
    if let Some(root) = report.queues.first().filter(|root| root.slips > 0) {
        say!("{} slipped.", plural(root.slips, "reserved start"))?;
    }
    if report.nodes_ordered > 0 {
        say!("The pools ordered {}.", plural(report.nodes_ordered, "node"))?;
    }
    Ok(())
}

fn row(queue: &QueueReport, resource: &Resource, with_past_usage: bool) -> Vec<Cell> {
    let unless_zero = |duration: Duration| if duration.is_zero() { String::new() } else { span(duration) };
    let mut cells = vec![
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
    ];
    let past_usage = queue.past_usage.iter().map(|(pool, fraction)| part_of(pool, *fraction));
    cells.extend(with_past_usage.then(|| right("PAST USAGE", join(past_usage, " "))));
    cells
}

/// Users are listed only where past usage decides between several.
fn user_rows(queue: &QueueReport) -> impl Iterator<Item = Vec<Cell>> {
    let are_several = queue.users.windows(2).any(|pair| pair[0].user != pair[1].user);
    queue.users.iter().filter(move |_| are_several && queue.orders_users_by_past_usage).map(|usage| {
        vec![
            left("QUEUE", &queue.path),
            left("USER", &usage.user),
            right("PAST USAGE", part_of(&usage.pool, usage.past_usage)),
        ]
    })
}

fn budget_row(queue: &QueueReport, budget: &BudgetReport) -> Vec<Cell> {
    let spent = || budget.periods.iter().map(|period| period.spent);
    vec![
        left("QUEUE", &queue.path),
        left("BUDGET OF", budget.user.as_ref().map_or("the queue".into(), |user| format!("user {user}"))),
        left("LIMIT", format_args!("{} a {}", budget.unit.describe(budget.limit), budget.period)),
        right("PERIODS", budget.periods.len()),
        right("MOST SPENT", format_args!("{:.2}", spent().fold(0.0, f64::max))),
        right("IN ALL", format_args!("{:.2}", spent().fold(0.0, |sum, spent| sum + spent))),
        right("RENEWS AT", optional(budget.periods.last().map(|period| time(period.renews)))),
    ]
}

/// Only the default pool's name is omitted.
fn part_of(pool: &Name, fraction: f64) -> String {
    let prefix = if **pool == *DEFAULT_POOL { String::new() } else { format!("{pool}:") };
    format!("{prefix}{:.1}%", fraction * 100.0)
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
