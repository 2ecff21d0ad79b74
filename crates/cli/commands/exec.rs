use std::process::ExitCode;

use allot_api::StepSpec;
use allot_model::{JobRef, TaskChoice};
use allot_stdio::{Input, window_size};
use anyhow::{Result, ensure};

use crate::connection::connect;
use crate::session::{self, Streams};
use crate::show::Format;
use crate::watch::{Layout, Printer};

/// Run a command inside a running task, and exit with its exit code
///
/// The command is a step of the task: it has the task's account, directory, variables, devices and limits, and ends
/// when the task does. It gets piped input and this command's signals, and a second Ctrl-C hangs it up. With several
/// tasks, each gets the whole input, each line of output has a label, and the exit code is the highest. If the command
/// is lost, the exit code is 255.
#[derive(clap::Args)]
#[command(override_usage = "allot exec [OPTIONS] JOB -- CMD...")]
#[command(after_help = "Examples:
  allot exec 12 -t -- bash
  allot exec train --task 3 -- nvidia-smi
  allot exec train --all -- ps x
  allot exec 12 -- tar -c results | tar -x")]
pub struct Exec {
    /// A job id or key
    job: JobRef,
    /// These tasks, such as 3, 3-5,9 or GROUP.3 [default: the first that is running]
    #[arg(long, value_name = "N")]
    task: Option<TaskChoice>,
    /// Every running task
    #[arg(long, conflicts_with = "task")]
    all: bool,
    /// Run it on a terminal, as ssh does. To disconnect, type ~. at the start of a line
    #[arg(long, short = 't', conflicts_with_all = ["all", "json"])]
    tty: bool,
    /// Set a variable, or pass it on from here (repeatable)
    #[arg(long, short, value_name = "K[=V]", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// Run it in this directory of the node. A relative path starts at the task's directory
    #[arg(long, value_name = "DIR")]
    workdir: Option<String>,
    /// The program and its arguments, passed through no shell
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<String>,
    #[command(flatten)]
    format: Format,
}

impl Exec {
    pub async fn run(self) -> Result<ExitCode> {
        let count = self.task.as_ref().map_or(1, |choice| choice.indexes.count());
        ensure!(!self.tty || count == 1, "a terminal reaches only one task");
        let client = connect()?;
        let mut tasks = session::running_tasks(&client, &self.job, self.task.as_ref()).await?;
        if self.task.is_none() {
            session::keep_own_gang(&mut tasks);
        }
        if !self.all && self.task.is_none() {
            tasks = session::first_of(tasks);
        }
        let mut spec = StepSpec { command: self.command, workdir: self.workdir, ..StepSpec::default() };
        let mut streams = Streams::default();
        if self.tty {
            spec.terminal = Some(window_size());
            spec.env = session::terminal_variables();
        } else {
            streams.input = Input::from_stdin()?;
        }
        spec.env.extend(self.env);
        if self.all || count > 1 || self.format.json {
            let layout = if self.format.json { Layout::Json } else { Layout::Labelled };
            streams.printer = Some(Printer::new(&client.job(&self.job).await?, layout));
        }
        session::exec(&client, &tasks, spec, streams).await
    }
}

fn parse_variable(text: &str) -> Result<(String, String), String> {
    let (name, value) = match text.split_once('=') {
        Some(("", _)) => return Err("the variable has no name".into()),
        Some((name, value)) => (name, value.into()),
        None => (text, std::env::var(text).map_err(|error| format!("{error}; set it, or write NAME=VALUE"))?),
    };
    Ok((name.into(), value))
}
