//! The tables that follow the tree of queues: defaults and ceilings, budgets, and users' past usage.

use allot_model::{BudgetView, QueueView, format_duration};
use anyhow::Result;

use crate::show::{self, Cell, Table, from_now, left, note, optional, right, say};

/// How many users of each queue have their budgets shown without `--users`.
const USERS_SHOWN: usize = 5;

/// Prints the tables that have any row.
pub fn print(queues: &[QueueView], all_users: bool) -> Result<()> {
    print_table(queues.iter().filter_map(settings))?;
    let most = if all_users { usize::MAX } else { USERS_SHOWN };
    let mut rows = Vec::new();
    let mut is_cut = false;
    for queue in queues {
        let (of_users, general): (Vec<_>, Vec<_>) = queue.budgets.iter().partition(|it| it.user.is_some());
        is_cut |= of_users.len() > most;
        for budget in general.into_iter().chain(of_users.into_iter().take(most)) {
            rows.extend(budget_rows(queue, budget));
        }
    }
    print_table(rows)?;
    if is_cut {
        note!("`allot queues --users` shows more users' budgets");
    }
    print_table(queues.iter().filter(|_| all_users).flat_map(user_rows))
}

fn print_table(rows: impl IntoIterator<Item = Vec<Cell>>) -> Result<()> {
    let table = Table::default().render(rows);
    if table.is_empty() { Ok(()) } else { say!("\n{}", table.trim_end()) }
}

fn settings(queue: &QueueView) -> Option<Vec<Cell>> {
    let columns = [
        ("DEFAULT TIME LIMIT", queue.default_time_limit.map(format_duration)),
        ("MAX TIME LIMIT", queue.max_time_limit.map(format_duration)),
        ("DEFAULT MEMORY PER CPU", queue.default_memory_per_cpu.map(show::size)),
        ("USAGE HALF-LIFE", queue.usage_half_life.map(format_duration)),
    ];
    let has_any = columns.iter().any(|(_, value)| value.is_some());
    let cells = columns.map(|(title, value)| right(title, optional(value)));
    has_any.then(|| [left("QUEUE", &queue.path)].into_iter().chain(cells).collect())
}

fn budget_rows(queue: &QueueView, budget: &BudgetView) -> Vec<Vec<Cell>> {
    let whose = match &budget.user {
        Some(user) => format!("user {user}"),
        None if budget.per_user => "each user".into(),
        None => "the queue".into(),
    };
    let mut rows = Vec::new();
    for amount in &budget.amounts {
        rows.push(vec![
            left("QUEUE", &queue.path),
            left("BUDGET OF", &whose),
            left("LIMIT", format_args!("{} a {}", amount.unit.describe(amount.limit), budget.period)),
            right("SPENT", figure(amount.spent)),
            right("COMMITTED", figure(amount.committed)),
            right("LEFT", figure(amount.left)).red_if(amount.left <= 0.0),
            left("RENEWS", format_args!("{} ({})", budget.renews_at, from_now(budget.renews_at))),
        ]);
    }
    rows
}

fn user_rows(queue: &QueueView) -> impl Iterator<Item = Vec<Cell>> {
    queue.users.iter().map(|usage| {
        vec![
            left("QUEUE", &queue.path),
            left("USER", &usage.user),
            left("POOL", &usage.pool),
            right("PAST USAGE", percentage(usage.past_usage)),
        ]
    })
}

/// Only zero is shown as `0`, since whether anything is left decides whether a task starts.
fn figure(amount: f64) -> String {
    match amount {
        ..=0.0 => "0".into(),
        ..0.01 => "<0.01".into(),
        _ => format!("{amount:.2}"),
    }
}

pub fn percentage(fraction: f64) -> String {
    if fraction < 0.001 { "<0.1%".into() } else { format!("{:.1}%", fraction * 100.0) }
}
