//! Checks the values in a step request, so that an agent gets none that it cannot use.

use allot_api::proto::step_request::Operation;
use allot_api::proto::{self, FIRST_PROCESS, STEP_CHUNK_BYTES, StepRequest};
use allot_api::required;
use allot_model::{AttemptId, Invalid, Signal, limits};
use bytes::Bytes;

const LONGEST_WAIT_MS: u32 = 10_000;
/// A variable or an argument takes this much memory besides its text.
const BYTES_PER_STRING: usize = 32;
/// What a request takes besides its data: its task, its entries in tables, and a call to a peer.
const BYTES_PER_REQUEST: usize = 4 << 10;

/// A valid request.
pub struct Checked {
    pub attempt: AttemptId,
    pub step: [u8; 16],
    pub wait_ms: u32,
    pub operation: Operation,
}

impl Checked {
    pub fn new(request: StepRequest) -> Result<Self, Invalid> {
        let attempt: AttemptId = required(request.attempt, "attempt")?;
        if attempt.number == 0 {
            return Err(Invalid("attempts are numbered from 1".into()));
        }
        let step = request.step.try_into().map_err(|_| Invalid("a step's id must be 16 bytes".into()))?;
        let unknown = || Invalid("the request has no operation that this release knows".into());
        let mut operation = request.operation.ok_or_else(unknown)?;
        check_operation(&mut operation, step == FIRST_PROCESS)?;
        Ok(Self { attempt, step, wait_ms: request.wait_ms.min(LONGEST_WAIT_MS), operation })
    }

    /// The most memory that the request and its reply can take.
    pub fn cost(&self) -> usize {
        let data = match &self.operation {
            Operation::Start(start) => strings(start).map(|text| text.len() + BYTES_PER_STRING).sum(),
            Operation::Write(write) => write.data.len(),
            Operation::Read(read) => read.max_bytes as usize,
            _ => 0,
        };
        BYTES_PER_REQUEST + data
    }

    /// The label of the operation in metrics.
    pub fn name(&self) -> &'static str {
        match self.operation {
            Operation::Start(_) => "start",
            Operation::Attach(_) => "attach",
            Operation::Connect(_) => "connect",
            Operation::Write(_) => "write",
            Operation::WatchInput(_) => "watch_input",
            Operation::Read(_) => "read",
            Operation::Resize(_) => "resize",
            Operation::Signal(_) => "signal",
            Operation::Close(_) => "close",
            Operation::SignalTask(_) => "signal_task",
        }
    }
}

impl From<Checked> for StepRequest {
    fn from(Checked { attempt, step, wait_ms, operation }: Checked) -> Self {
        Self { id: 0, attempt: Some(attempt.into()), step: step.into(), wait_ms, operation: Some(operation) }
    }
}

fn check_operation(operation: &mut Operation, is_first_process: bool) -> Result<(), Invalid> {
    match operation {
        Operation::Start(_) | Operation::Connect(_) | Operation::SignalTask(_) if is_first_process => {
            Err(Invalid("that step id names the task's first process".into()))
        }
        Operation::Attach(_) if !is_first_process => {
            Err(Invalid("only the task's first process can be attached to".into()))
        }
        Operation::Start(start) => check_start(start),
        Operation::Attach(attach) => attach.terminal.map_or(Ok(()), check_size),
        Operation::Connect(connect) => {
            ensure(connect.forward.len() == 16, "`forward` must be 16 random bytes")?;
            ensure(connect.port.len() <= limits::NAME_BYTES, "the port's name is too long")
        }
        Operation::Write(write) => {
            ensure(write.data.len() <= STEP_CHUNK_BYTES, "a write has over 512 KiB")?;
            // A slice would keep the whole buffer that it arrived in, which is not reserved.
            write.data = Bytes::copy_from_slice(&write.data);
            ensure(write.offset.checked_add(write.data.len() as u64).is_some(), "the offset is too large")
        }
        Operation::Read(read) => {
            read.max_bytes = read.max_bytes.min(STEP_CHUNK_BYTES as u32);
            Ok(())
        }
        Operation::Resize(size) => check_size(*size),
        Operation::Signal(signal) => Signal::new(signal.signal).map(drop),
        Operation::SignalTask(signal) => {
            ensure(proto::SignalTarget::try_from(signal.target).is_ok(), "the signal's target is unknown")?;
            Signal::new(signal.signal).map(drop)
        }
        Operation::WatchInput(_) | Operation::Close(_) => Ok(()),
    }
}

fn check_start(start: &proto::StepStart) -> Result<(), Invalid> {
    ensure(start.command.first().is_some_and(|program| !program.is_empty()), "the step has no command")?;
    let bytes: usize = strings(start).map(|text| text.len() + 1).sum();
    if bytes > limits::LAUNCH_BYTES {
        let most = limits::LAUNCH_BYTES >> 10;
        return Err(Invalid(format!("the step's command and variables take over {most} KiB")));
    }
    ensure(strings(start).all(|text| !text.contains('\0')), "the step's command or variables have a NUL")?;
    let is_name = |name: &String| !name.is_empty() && !name.contains('=');
    ensure(start.env.keys().chain(&start.unset).all(is_name), "a variable's name is empty, or has a `=`")?;
    start.terminal.map_or(Ok(()), check_size)
}

fn strings(start: &proto::StepStart) -> impl Iterator<Item = &String> {
    let variables = start.env.iter().flat_map(|(name, value)| [name, value]);
    start.command.iter().chain(variables).chain(&start.unset).chain(&start.workdir)
}

fn check_size(size: proto::TerminalSize) -> Result<(), Invalid> {
    ensure(size.rows.max(size.columns) <= u16::MAX.into(), "the terminal is too large")
}

fn ensure(is_valid: bool, fault: &str) -> Result<(), Invalid> {
    if is_valid { Ok(()) } else { Err(Invalid(fault.into())) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(step: &[u8], operation: Operation) -> Result<Checked, Invalid> {
        let attempt = Some(proto::AttemptId { job: 1, group: 0, index: 0, number: 1 });
        Checked::new(StepRequest {
            id: 1,
            attempt,
            step: step.into(),
            wait_ms: u32::MAX,
            operation: Some(operation),
        })
    }

    fn start(program: &str, variable: &str) -> Operation {
        let env = [(variable.into(), String::new())].into();
        Operation::Start(proto::StepStart { command: vec![program.into()], env, ..Default::default() })
    }

    #[test]
    fn bad_values_are_refused() {
        let step = [1; 16];
        assert!(check(&step, start("true", "A")).is_ok());
        assert!(check(&FIRST_PROCESS, start("true", "A")).is_err());
        assert!(check(&[1; 15], start("true", "A")).is_err());
        let write = |offset, size| proto::StepWrite { offset, data: vec![0; size].into(), end: false };
        for operation in [
            start("", "A"),
            start("tr\0ue", "A"),
            start("true", "A=B"),
            start(&"x".repeat(limits::LAUNCH_BYTES), "A"),
            Operation::Attach(proto::StepAttach::default()),
            Operation::Connect(proto::StepConnect::default()),
            Operation::Write(write(0, STEP_CHUNK_BYTES + 1)),
            Operation::Write(write(u64::MAX, 1)),
            Operation::Resize(proto::TerminalSize { rows: 1, columns: 1 << 16 }),
            Operation::Signal(proto::StepSignal { signal: 0, sequence: 1 }),
            Operation::SignalTask(proto::TaskSignal { signal: 65, target: 0 }),
            Operation::SignalTask(proto::TaskSignal { signal: 1, target: 99 }),
        ] {
            assert!(check(&step, operation).is_err());
        }
    }

    #[test]
    fn a_read_is_capped_and_pays_for_its_reply() {
        let read = Operation::Read(proto::StepRead { max_bytes: u32::MAX, ..Default::default() });
        let read = check(&[1; 16], read).unwrap();
        assert_eq!((read.wait_ms, read.cost()), (LONGEST_WAIT_MS, BYTES_PER_REQUEST + STEP_CHUNK_BYTES));
    }
}
