//! What a task's first process has as its standard input.

use serde::{Deserialize, Serialize};

use crate::name::require;
use crate::{Invalid, JobSpec};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stdin {
    /// `/dev/null`.
    #[default]
    Null,
    /// A pipe that the submitter writes to. In a gang, only rank 0 has it.
    Stream,
    /// A terminal, for all three streams. In a gang, only rank 0 has it.
    Terminal(TerminalSize),
    /// Every read fails. The submitter had input that cannot be delivered, and it must not look empty.
    Unreadable,
}

impl Stdin {
    /// Whether a client supplies the input while the task runs.
    pub fn needs_client(self) -> bool {
        matches!(self, Self::Stream | Self::Terminal(_))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

impl JobSpec {
    /// Whether the job has an obvious reader for input: its only task, or the leader of its only gang.
    pub fn can_take_input(&self) -> bool {
        let in_first_unit: u64 = self.unit_of(0).map(|group| u64::from(self.members_of(group))).sum();
        self.task_count() == in_first_unit
    }

    /// Gives the tasks this standard input. A session at a terminal cannot be replayed, so it never runs again.
    pub fn with_stdin(mut self, stdin: Stdin) -> Result<Self, Invalid> {
        require!(
            !stdin.needs_client() || self.can_take_input(),
            "only a job of one task, or of one gang, can have a terminal or standard input"
        );
        for group in &mut self.groups {
            if matches!(stdin, Stdin::Terminal(_)) {
                require!(
                    group.retry.limit == 0,
                    "a task with a terminal runs only once, so it takes no retries"
                );
                group.no_rerun = true;
            }
            if let Some(launch) = &mut group.launch {
                launch.stdin = stdin;
            }
            // An older agent gives `/dev/null` in place of an unreadable input, which is not worth waiting to avoid.
            if stdin.needs_client() {
                group.set_min_agent_version();
            }
        }
        Ok(self)
    }

    /// The standard input of the first task.
    pub fn stdin(&self) -> Stdin {
        self.groups.first().and_then(|group| group.launch.as_ref()).map_or(Stdin::Null, |launch| launch.stdin)
    }
}
