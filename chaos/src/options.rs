//! The command line, and the settings that the launcher passes to the driver.

use std::path::PathBuf;
use std::time::Duration;

use allot_model::parse_duration;
use clap::Parser;
use serde::{Deserialize, Serialize};

use crate::history::FaultKind;
use crate::task::Task;

/// Run a real Allot cluster through faults, and check that it kept its promises
///
/// Exits 0 if it did, 1 on a violation, and 2 if the run itself could not be carried out.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Options {
    /// Chooses the cluster's size, the faults and the workload [default: a random one]
    #[arg(long)]
    pub seed: Option<u64>,
    /// How long new faults begin
    #[arg(long, default_value = "120s", value_parser = parse_duration)]
    pub duration: Duration,
    /// Only these kinds of fault [default: all that this machine allows]
    #[arg(long, value_delimiter = ',', value_name = "KINDS")]
    pub faults: Vec<FaultKind>,
    /// How many servers [default: by the seed]
    #[arg(long, value_parser = ["3", "5"])]
    pub servers: Option<String>,
    /// The `allot` to test [default: this workspace's, built first]
    #[arg(long, value_name = "PATH")]
    pub binary: Option<PathBuf>,
    /// A new folder for the history, the timeline and the logs [default: target/chaos/SEED-PID]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Run nothing, and judge the history in this folder again
    #[arg(long, value_name = "DIR", exclusive = true)]
    pub check: Option<PathBuf>,
    #[command(subcommand)]
    pub role: Option<Role>,
}

/// The roles in which this program starts itself.
#[derive(clap::Subcommand)]
pub enum Role {
    #[command(hide = true)]
    Drive { settings: String },
    #[command(hide = true)]
    Task(Task),
}

#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub seed: u64,
    pub duration: Duration,
    /// The kinds of fault to inject. An empty list means every kind.
    pub kinds: Vec<FaultKind>,
    pub servers: Option<usize>,
    pub binary: PathBuf,
    pub out: PathBuf,
    /// Whether the driver is in namespaces of its own.
    pub isolated: bool,
}
