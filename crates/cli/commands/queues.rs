use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use allot_import::Import;
use allot_model::file::QueueFile;
use allot_model::{
    DEFAULT_POOL, Forecast, Preempted, QueueChanges, QueuePoolView, QueueView, Resources, ShareMove,
};
use anyhow::Result;
use serde_json::json;

use crate::connection::connect;
use crate::files;
use crate::show::Column::{Left, Right};
use crate::show::{self, Cell, Column, Format, Listing, Row, amounts, from_now, note, plural, say, span};

/// Show the tree of queues, or change it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot queues
  allot queues export > queues.toml
  allot queues apply queues.toml --dry-run
  allot queues import fair-scheduler.xml > queues.toml")]
pub struct Queues {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Replace the queues with those of a file, while jobs run
    #[command(after_help = "Examples:
  allot queues apply queues.toml --dry-run
  allot queues apply queues.toml")]
    Apply {
        /// A queue file, or one that `import` takes
        file: PathBuf,
        /// Only say what would change: the queues, their shares, and the tasks that would be preempted
        #[arg(long)]
        dry_run: bool,
    },
    /// Print the queue file that is in force
    #[command(after_help = "Example:\n  allot queues export > queues.toml")]
    Export,
    /// Print the queue file that matches YARN's or YuniKorn's, and say what differs; it needs no cluster
    #[command(after_help = "Example:\n  allot queues import fair-scheduler.xml > queues.toml")]
    Import {
        /// A fair-scheduler.xml, a capacity-scheduler.xml, or a queues.yaml, bare or in its ConfigMap
        file: PathBuf,
    },
}

impl Queues {
    pub async fn run(self) -> Result<()> {
        match self.action {
            None => Listing::print(&branches(&connect()?.queues().await?), self.format, "no queues"),
            Some(Action::Apply { file, dry_run }) => apply(&file, dry_run, self.format).await,
            Some(Action::Import { file }) => import(&file, self.format),
            Some(Action::Export) => {
                let file = connect()?.export_queues().await?;
                if self.format.json {
                    show::json(&json!({ "file": file }))
                } else {
                    show::write_stdout(file.as_bytes())
                }
            }
        }
    }
}

/// A queue file's text and meaning. It is checked here, where a mistake can be given its file's name.
pub fn load_queues(path: &Path) -> Result<(String, QueueFile)> {
    load(path).map(|import| (import.text, import.file))
}

/// Ours as it is, and another scheduler's translated.
fn load(path: &Path) -> Result<Import> {
    let import = files::load(path, |text, _| match allot_import::is_foreign(text) {
        true => allot_import::import(text),
        false => Ok(Import { text: text.to_owned(), file: QueueFile::parse(text)?, remarks: Vec::new() }),
    })?;
    show::warn(&Vec::from_iter(import.remarks.iter().map(|remark| remark.in_file(path.display()).0)));
    Ok(import)
}

fn import(path: &Path, format: Format) -> Result<()> {
    let Import { text, file, remarks } = load(path)?;
    show::warn(&file.warnings);
    if !format.json {
        return show::write_stdout(text.as_bytes());
    }
    let remarks = remarks.into_iter().map(|remark| (remark.line, remark.message));
    let all = remarks.chain(file.warnings.into_iter().map(|warning| (None, warning)));
    show::json(
        &json!({ "file": text, "warnings": Vec::from_iter(all.map(|(line, message)| json!({ "line": line, "message": message }))) }),
    )
}

async fn apply(path: &Path, dry_run: bool, format: Format) -> Result<()> {
    let (text, _) = load_queues(path)?;
    let applied = connect()?.apply_queues(&text, dry_run).await?;
    show::warn(&applied.warnings);
    let changes = applied.changes;
    let forecast = applied.forecast;
    if format.json {
        #[derive(serde::Serialize)]
        struct Outcome {
            #[serde(flatten)]
            changes: QueueChanges,
            #[serde(flatten)]
            forecast: Option<Forecast>,
        }
        return show::json(&Outcome { changes, forecast });
    }
    let kinds = [
        ("added", changes.added),
        ("changed", changes.changed),
        ("removed", changes.removed),
        ("draining", changes.draining),
    ];
    for (kind, paths) in &kinds {
        paths.iter().try_for_each(|path| say!("{kind:<8}  {path}"))?;
    }
    changes.other.iter().try_for_each(|setting| say!("changed   {setting}"))?;
    if changes.other.is_empty() && kinds.iter().all(|(_, paths)| paths.is_empty()) {
        note!("nothing differs");
    }
    if let Some(forecast) = forecast {
        print_forecast(&forecast, format)?;
        note!("this was a dry run: nothing was applied");
    }
    Ok(())
}

fn print_forecast(
    Forecast { shares, preemptions, victims, partial }: &Forecast,
    format: Format,
) -> Result<()> {
    say!("")?;
    Listing::print(shares, format, "no share would move")?;
    let count = match (preemptions, partial) {
        (0, false) => "no task".to_owned(),
        (_, false) => plural(*preemptions, "task"),
        (_, true) => format!("at least {}", plural(*preemptions, "task")),
    };
    say!("\n{count} would be preempted, if nothing else arrived or ended")?;
    if !victims.is_empty() {
        Listing::print(victims, format, "")?;
    }
    Ok(())
}

impl Row for ShareMove {
    const COLUMNS: &[Column] =
        &[Left("QUEUE"), Left("POOL"), Left("USAGE"), Left("SHARE NOW"), Left("SHARE THEN")];

    fn cells(&self) -> Vec<Cell> {
        let figures = [&self.usage, &self.before, &self.after].map(|figure| Cell::new(amounts(figure)));
        [Cell::new(&self.queue), Cell::new(&self.pool)].into_iter().chain(figures).collect()
    }
}

/// As a forecast has it.
impl Row for Preempted {
    const COLUMNS: &[Column] = &[
        Right("JOB"),
        Left("TASK"),
        Left("NODE"),
        Left("FROM"),
        Left("TO"),
        Right("FOR JOB"),
        Left("RULE"),
        Left("WHEN"),
    ];

    fn cells(&self) -> Vec<Cell> {
        vec![
            Cell::new(self.job),
            Cell::new(format_args!("{}.{}", self.group, self.index)),
            Cell::new(&self.node),
            Cell::new(&self.grounds.victim.name),
            Cell::new(&self.grounds.claimant.name),
            Cell::new(self.by_job),
            Cell::new(self.grounds.rule),
            Cell::new(if self.observed { "only observed".into() } else { from_now(self.time) }),
        ]
    }
}

/// A queue with the lines that join it to the tree.
#[derive(serde::Serialize)]
#[serde(transparent)]
struct Branch<'a> {
    queue: &'a QueueView,
    #[serde(skip)]
    lines: String,
}

fn branches(queues: &[QueueView]) -> Vec<Branch<'_>> {
    // From the bottom up: the depths at which a line comes up from a later sibling.
    let mut open = BTreeSet::new();
    let mut branches = Vec::new();
    for queue in queues.iter().rev() {
        let depth = queue.path.depth();
        let line = |level| match (level == depth, open.contains(&level)) {
            (true, true) => "├─ ",
            (true, false) => "└─ ",
            (false, true) => "│  ",
            (false, false) => "   ",
        };
        branches.push(Branch { queue, lines: (1..=depth).map(line).collect() });
        open.retain(|level| *level < depth);
        open.insert(depth);
    }
    branches.reverse();
    branches
}

impl Row for Branch<'_> {
    const COLUMNS: &'static [Column] = &[
        Left("QUEUE"),
        Right("WEIGHT"),
        Right("JOBS"),
        Right("RUNNING"),
        Right("WAITING"),
        Left("USAGE"),
        Left("SHARE"),
        Left("OF SHARE"),
        Left("GUARANTEED"),
        Left("MAX"),
        Left("STATE"),
    ];

    fn cells(&self) -> Vec<Cell> {
        let Self { queue, lines } = self;
        vec![
            Cell::new(format_args!("{lines}{}", queue.path)),
            Cell::optional((queue.path.depth() > 0).then_some(queue.weight)),
            Cell::new(queue.running_jobs + queue.waiting_jobs),
            Cell::new(queue.running),
            Cell::new(queue.waiting),
            Cell::new(amounts(&queue.usage)),
            Cell::new(amounts(&queue.share)),
            Cell::new(gauge(&queue.usage, &queue.share)),
            Cell::new(bounds(queue, |pool| &pool.guaranteed)),
            Cell::new(bounds(queue, |pool| &pool.max)),
            Cell::alarming_if(state(queue), queue.starved),
        ]
    }
}

/// Usage against share, in the resource where that is highest.
fn gauge(usage: &Resources, share: &Resources) -> String {
    const CELLS: usize = 10;
    let part = |(resource, share)| usage.get(&resource) as f64 / share as f64;
    let Some(part) = share.iter().map(part).reduce(f64::max) else { return String::new() };
    let full = ((part * CELLS as f64).round() as usize).min(CELLS);
    format!("{}{} {:.0}%", "█".repeat(full), "░".repeat(CELLS - full), part * 100.0)
}

fn state(queue: &QueueView) -> String {
    let soonest = queue.pools.values().flat_map(|pool| &pool.clocks).map(|clock| clock.left).min();
    let starving = soonest
        .map(|left| if left.is_zero() { "starved".into() } else { format!("clock fires in {}", span(left)) });
    Vec::from_iter(starving.into_iter().chain(queue.draining.then(|| "draining".into()))).join(", ")
}

/// As in `cpu=8 gpu:gpu=4`, where only the default pool goes unnamed.
fn bounds(queue: &QueueView, which: impl Fn(&QueuePoolView) -> &BTreeMap<String, String>) -> String {
    let pools = queue.pools.iter().filter(|(_, pool)| !which(pool).is_empty()).map(|(name, pool)| {
        let bounds: Vec<_> =
            which(pool).iter().map(|(resource, bound)| format!("{resource}={bound}")).collect();
        if &**name == DEFAULT_POOL { bounds.join(",") } else { format!("{name}:{}", bounds.join(",")) }
    });
    pools.collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use allot_model::Weight;

    use super::*;

    #[test]
    fn the_gauge_shows_the_resource_that_is_furthest_into_its_share() {
        let gauge = |usage: &str, share: &str| gauge(&usage.parse().unwrap(), &share.parse().unwrap());
        assert_eq!(gauge("cpu=1,memory=3", "cpu=10,memory=10"), "███░░░░░░░ 30%");
        assert_eq!(gauge("cpu=20", "cpu=4"), "██████████ 500%");
        assert_eq!(gauge("cpu=1", ""), "");
    }

    #[test]
    fn lines_join_each_queue_to_its_parent() {
        let queues = ["root", "a", "a.x", "a.y", "b", "b.z"].map(|path| QueueView {
            path: path.parse().unwrap(),
            leaf: false,
            draining: false,
            created: false,
            starved: false,
            preemption: Default::default(),
            weight: Weight::ONE,
            running: 0,
            waiting: 0,
            running_jobs: 0,
            waiting_jobs: 0,
            usage: Resources::ZERO,
            share: Resources::ZERO,
            pools: BTreeMap::new(),
        });
        let lines: Vec<_> = branches(&queues).into_iter().map(|branch| branch.lines).collect();
        assert_eq!(lines, ["", "├─ ", "│  ├─ ", "│  └─ ", "└─ ", "   └─ "]);
    }
}
