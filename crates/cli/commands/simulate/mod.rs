//! `allot simulate`. Running a scenario produces a report, which `table` and `plot` show.

mod plot;
mod schedule;
mod table;
mod traces;

use std::path::{Path, PathBuf};

use allot_model::{Invalid, Resource};
use allot_sim::Scenario;
use anyhow::{Context, Result, ensure};

use self::schedule::Schedule;
use crate::show::{self, Format};
use crate::{files, queue_file};

/// Simulate queues and jobs, or replay a trace, with a virtual clock and no cluster
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot simulate config/scenarios/lending.toml
  allot simulate config/scenarios/lending.toml --plot lending.svg
  allot simulate config/scenarios/busy-day.toml --resource memory
  allot simulate --swf KTH-SP2.swf --order fifo --schedule starts.csv
  allot simulate --openb-nodes nodes.csv --openb-tasks tasks.csv --seed 1")]
pub struct Simulate {
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    traces: traces::Options,
    /// Write when and where each job started to this file
    #[arg(long, value_name = "FILE.csv")]
    schedule: Option<PathBuf>,
    /// Plot each queue's usage against its fair share over time
    #[arg(long, value_name = "FILE.svg", value_parser = svg_path, conflicts_with_all = ["swf", "openb_nodes"])]
    plot: Option<PathBuf>,
    /// The resource that the table and the plot show [default: the one most in demand]
    #[arg(long, value_name = "NAME", conflicts_with_all = ["swf", "openb_nodes"])]
    resource: Option<Resource>,
}

/// What to simulate.
#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Input {
    /// A file of nodes, queues and arriving jobs
    #[arg(value_name = "SCENARIO.toml")]
    scenario: Option<PathBuf>,
    /// Replay a log in the Standard Workload Format, in one queue and as one user
    #[arg(long, value_name = "LOG", help_heading = "Traces")]
    swf: Option<PathBuf>,
    /// Pack the tasks of --openb-tasks onto these nodes, in the format of Alibaba's GPU trace
    #[arg(long, value_name = "CSV", requires = "openb_tasks", help_heading = "Traces")]
    openb_nodes: Option<PathBuf>,
}

impl Simulate {
    pub fn run(self, format: Format) -> Result<()> {
        let Input { scenario, swf, openb_nodes } = &self.input;
        let read = [scenario, swf, openb_nodes, &self.traces.openb_tasks];
        let schedule = Schedule::to(self.schedule.as_deref(), read.into_iter().flatten())?;
        match (scenario, swf, openb_nodes) {
            (Some(path), ..) => self.run_scenario(path, schedule, format),
            (_, Some(log), _) => self.traces.replay(log, schedule, format),
            (.., nodes) => self.traces.pack(nodes.as_deref(), schedule, format),
        }
    }

    fn run_scenario(&self, path: &Path, schedule: Schedule, format: Format) -> Result<()> {
        let scenario = files::load(path, |text, _| {
            // The path starts from the scenario's path as it was typed, so that an error names a short path.
            Scenario::parse(text, |queues| match queue_file::load(&path.with_file_name(queues)) {
                Ok(import) => Ok(import.file),
                Err(error) => Err(Invalid(format!("{error:#}"))),
            })
        })?;
        let resource = self.resource.clone().unwrap_or_else(|| scenario.scarcest());
        ensure!(scenario.capacity().get(&resource) > 0, "no node in {} has any {resource}", path.display());
        let traced = self.plot.is_some().then(|| resource.clone());
        let report =
            scenario.run(traced, self.schedule.is_some()).map_err(|error| error.in_file(path.display()))?;
        show::warn(&report.warnings);
        // The simulation may have taken a long time, so its figures are printed even if a file cannot be written.
        let drawn = self.plot.as_ref().map_or(Ok(()), |file| {
            let svg = plot::draw(&report, &resource, scenario.title.as_deref())?;
            std::fs::write(file, svg).with_context(|| format!("cannot write {}", file.display()))
        });
        let written = drawn.and(schedule.write(&report.schedule));
        written.and(if format.json { show::json(&report) } else { table::print(&report, &resource) })
    }
}

/// Requiring `.svg` also prevents a typing mistake from overwriting the scenario.
fn svg_path(text: &str) -> Result<PathBuf, &'static str> {
    let is_svg = Path::new(text).extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
    is_svg.then(|| text.into()).ok_or("the plot is SVG, so its name must end in .svg")
}
