//! Replays traces of real clusters.

use std::path::{Path, PathBuf};

use allot_model::Order;
use allot_model::file::ParseError;
use allot_sim::limits::TRACE_BYTES;
use allot_sim::traces::{self, Log, Nodes, Tasks};
use anyhow::{Context, Result};

use super::schedule::Schedule;
use crate::files;
use crate::show::{self, Format, say};

#[derive(clap::Args)]
#[command(next_help_heading = "Traces")]
pub struct Options {
    /// The number of processors of the machine in an SWF log [default: the MaxProcs in its header]
    #[arg(long, value_name = "N", conflicts_with_all = ["scenario", "openb_nodes"])]
    processors: Option<u64>,
    /// The order of the queue for an SWF log: shortest_first, fifo or fair [default: shortest_first]
    #[arg(long, conflicts_with_all = ["scenario", "openb_nodes"])]
    order: Option<Order>,
    /// The tasks to pack
    #[arg(long, value_name = "CSV", conflicts_with_all = ["scenario", "swf"])]
    pub openb_tasks: Option<PathBuf>,
    /// The random seed that chooses the tasks' order and which tasks are duplicated [default: 0]
    #[arg(long, value_name = "N", conflicts_with_all = ["scenario", "swf"])]
    seed: Option<u64>,
}

impl Options {
    pub fn replay(&self, path: &Path, schedule: Schedule, format: Format) -> Result<()> {
        let log = load(path, Log::parse)?;
        let processors = self.processors.or(log.processors);
        let processors = processors.with_context(|| {
            format!("{} has no MaxProcs in its header; give --processors", path.display())
        })?;
        let report = log.replay(processors, self.order.unwrap_or(Order::ShortestFirst))?;
        let written = schedule.write(&report.schedule);
        if format.json {
            return show::json(&report).and(written);
        }
        let figures = [
            ("jobs", format!("{}, and {} dropped", report.jobs, report.dropped)),
            ("processors", format!("{}, {:.1}% used", report.processors, report.utilisation * 100.0)),
            ("order", report.order.to_string()),
            ("mean wait", format!("{:.0} s", report.mean_wait.as_secs_f64())),
            ("longest wait", format!("{:.0} s", report.longest_wait.as_secs_f64())),
            ("mean bounded slowdown", format!("{:.2}", report.mean_bounded_slowdown)),
        ];
        print(&figures).and(written)
    }

    pub fn pack(&self, nodes: Option<&Path>, schedule: Schedule, format: Format) -> Result<()> {
        let (nodes, tasks) =
            nodes.zip(self.openb_tasks.as_deref()).context("give --openb-nodes and --openb-tasks")?;
        let report =
            traces::pack(&load(nodes, Nodes::parse)?, &load(tasks, Tasks::parse)?, self.seed.unwrap_or(0))?;
        let written = schedule.write(&report.schedule);
        if format.json {
            return show::json(&report).and(written);
        }
        let figures = [
            ("nodes", format!("{}, with {} GPUs", report.nodes, report.gpus)),
            ("tasks", format!("{} placed, and {} dropped", report.placed, report.dropped)),
            ("GPUs requested", format!("{:.2}%", report.requested_percent)),
            ("GPUs allocated", format!("{:.2}%", report.allocated_percent)),
            ("  at 100% requested", format!("{:.2}%", report.allocated_percent_at_100)),
            ("  at 130% requested", format!("{:.2}%", report.allocated_percent_at_130)),
        ];
        print(&figures).and(written)
    }
}

fn load<T>(path: &Path, parse: fn(&str) -> Result<T, ParseError>) -> Result<T> {
    // The comments in old logs are not always UTF-8.
    let bytes = files::read(path, TRACE_BYTES)?;
    Ok(parse(&String::from_utf8_lossy(&bytes)).map_err(|error| error.in_file(path.display()))?)
}

fn print(figures: &[(&str, String)]) -> Result<()> {
    figures.iter().try_for_each(|(name, figure)| say!("{name:<23}{figure}"))
}
