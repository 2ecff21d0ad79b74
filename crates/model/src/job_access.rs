//! The ways in which a user reaches into a running job. Each is recorded in the audit log.

use serde::{Deserialize, Serialize};

use crate::{JobId, Name, Signal, SignalTarget};

/// This type is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobAccess {
    /// `command` is the start of the command line. Only the audit log has it, since every user can read events.
    Exec {
        command: Name,
        terminal: bool,
    },
    Signal(Signal, SignalTarget),
    /// A connection to the port of this name.
    PortForward(Name),
    /// The standard input or the terminal of the task's first process.
    Attach,
}

impl JobAccess {
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Exec { .. } => "step_started",
            Self::Signal(..) => "job_signalled",
            Self::PortForward(_) => "port_forwarded",
            Self::Attach => "job_attached",
        }
    }

    pub(crate) fn describe(&self, job: JobId) -> String {
        match self {
            Self::Exec { .. } => format!("started a step in job {job}"),
            Self::Signal(signal, _) => format!("sent {signal} to job {job}"),
            Self::PortForward(port) => format!("forwarded port {port} of job {job}"),
            Self::Attach => format!("attached to the input of job {job}"),
        }
    }
}
