//! Runs a command as a step in each of some tasks, and stays with the steps until they end.

use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use allot_api::{Client, Step, StepControl, StepEnd, StepSpec, TaskAttempt};
use allot_model::{AttemptId, End, Signal};
use allot_stdio::Input;
use anyhow::Result;
use futures_util::future::{join_all, try_join_all};
use tokio::select;
use tokio::time::{sleep, timeout};

use super::{DISCONNECTED_CODE, LAST_INPUT_TIMEOUT, describe, interact, output};
use crate::show::{PipeClosed, note, print_error};
use crate::signals::{PIPE_CLOSED_CODE, StopSignals};
use crate::watch::{Printer, shell_code};

/// If a signal cannot be passed on in this time, it ends this program instead.
const FORWARD_TIMEOUT: Duration = Duration::from_secs(10);
/// After a signal, steps that have not started within this time are given up.
const INTERRUPTED_START_TIMEOUT: Duration = Duration::from_secs(1);
const CLOSE_DELAY: Duration = Duration::from_millis(250);
const FAILURES_SHOWN: usize = 10;

/// What steps with no terminal read, and how their output is shown. By default they have no input, and their
/// output is unchanged.
#[derive(Default)]
pub struct Streams {
    pub input: Option<Input>,
    pub printer: Option<Printer>,
}

/// Returns the highest exit code. A step with a terminal must be the only one.
pub async fn exec(
    client: &Client,
    tasks: &[TaskAttempt],
    mut spec: StepSpec,
    streams: Streams,
) -> Result<ExitCode> {
    let has_terminal = spec.terminal.is_some();
    spec.has_input = streams.input.is_some();
    let mut signals =
        if has_terminal { StopSignals::catch_with_hangup()? } else { StopSignals::catch_to_forward()? };
    let relay = client.steps();
    let mut starting = Box::pin(relay.start_all(tasks.iter().map(|task| (task.id, spec.clone()))));
    let (started, interrupted) = select! {
        started = &mut starting => (started, None),
        // The steps may exist already, and must get the signal.
        number = signals.next_number() => match timeout(INTERRUPTED_START_TIMEOUT, starting).await.ok() {
            Some(started) => (started, Some(Signal(number))),
            None => {
                // The starts have been dropped, which closes their steps in the background, so that none runs later.
                sleep(CLOSE_DELAY).await;
                return Ok((128 + number).into());
            }
        },
    };
    let (mut steps, mut refused) = (Vec::new(), 0);
    for (task, result) in tasks.iter().zip(started) {
        match result {
            Ok(step) => steps.push(step),
            Err(error) if tasks.len() == 1 => return Err(error.into()),
            Err(error) => {
                refused += 1;
                if refused <= FAILURES_SHOWN {
                    print_error(&anyhow::Error::from(error).context(describe(task)));
                }
            }
        }
    }
    if refused > FAILURES_SHOWN {
        note!("it could not start in {} other tasks either", refused - FAILURES_SHOWN);
    }

    let controls = Vec::from_iter(steps.iter().map(|step| step.control.clone()));
    let code =
        |ends: Vec<(AttemptId, StepEnd)>| ExitCode::from(report(tasks, &ends).max(u8::from(refused > 0)));
    let outcome = match interrupted {
        Some(signal) if has_terminal => Ok((128 + signal.0).into()),
        None if has_terminal && let Some(step) = steps.pop() => {
            let attempt = step.control.attempt();
            select! {
                ended = interact(step) => ended.map(|end| match end {
                    Some(end) => code(vec![(attempt, end)]),
                    None => DISCONNECTED_CODE.into(),
                }),
                code = signals.next() => Ok(code),
            }
        }
        _ => select! {
            ends = copy(steps, streams) => ends.map(code),
            code = forward(interrupted, &mut signals, &controls) => Ok(code),
        },
    };
    join_all(controls.iter().map(StepControl::close)).await;
    Ok(outcome.unwrap_or_else(|error| {
        if error.is::<PipeClosed>() {
            return PIPE_CLOSED_CODE.into();
        }
        print_error(&error);
        DISCONNECTED_CODE.into()
    }))
}

async fn copy(steps: Vec<Step>, streams: Streams) -> Result<Vec<(AttemptId, StepEnd)>> {
    let parts =
        steps.into_iter().map(|step| ((step.control.attempt(), step.output), (step.input, step.control)));
    let (outputs, inputs): (Vec<_>, Vec<_>) = parts.unzip();
    let mut printing = pin!(output::print(outputs, streams.printer));
    let Some(input) = streams.input else { return printing.await };
    let mut feeding = pin!(input.feed(inputs));
    select! {
        ends = &mut printing => {
            if ends.is_ok() {
                let _ = timeout(LAST_INPUT_TIMEOUT, feeding).await;
            }
            ends
        }
        fed = &mut feeding => {
            fed?;
            printing.await
        }
    }
}

/// Passes signals on to the steps. It returns an exit code at a second SIGINT, or if a signal cannot be passed on.
async fn forward(first: Option<Signal>, signals: &mut StopSignals, controls: &[StepControl]) -> ExitCode {
    let mut was_interrupted = false;
    let mut signal = match first {
        Some(signal) => signal,
        None => Signal(signals.next_number().await),
    };
    while signal != Signal::INT || !std::mem::replace(&mut was_interrupted, true) {
        let sends = controls
            .iter()
            .map(move |control| async move { allot_stdio::unless_ended(control.signal(signal).await) });
        let mut sending = pin!(timeout(FORWARD_TIMEOUT, try_join_all(sends)));
        let mut queued = None;
        let sent = select! {
            sent = &mut sending => sent,
            next = signals.next_number() => {
                if Signal(next) == Signal::INT && was_interrupted {
                    break;
                }
                queued = Some(next);
                sending.await
            }
        };
        if !matches!(sent, Ok(Ok(_))) {
            break;
        }
        signal = Signal(match queued {
            Some(next) => next,
            None => signals.next_number().await,
        });
    }
    (128 + signal.0).into()
}

/// Prints the failures that an exit code does not explain, and returns the highest code.
fn report(tasks: &[TaskAttempt], ends: &[(AttemptId, StepEnd)]) -> u8 {
    let code = |step: &StepEnd| {
        let otherwise = if matches!(step.end, End::CouldNotStart(_)) { 1 } else { DISCONNECTED_CODE };
        shell_code(step.end).unwrap_or(otherwise).max(step.with_attempt.into())
    };
    let is_plain = |step: &StepEnd| {
        !step.with_attempt && matches!(step.end, End::Exited(_) | End::Signalled(_) | End::CouldNotStart(_))
    };
    let failures = Vec::from_iter(
        ends.iter().filter(|(_, step)| code(step) != 0 && (tasks.len() > 1 || !is_plain(step))),
    );
    for (attempt, step) in failures.iter().take(FAILURES_SHOWN) {
        let task = tasks.iter().find(|task| task.id == *attempt).map(describe).unwrap_or_default();
        match step.end {
            _ if step.with_attempt => note!("{task} has ended, and the command with it"),
            End::NodeLost => note!("lost the command in {task}, whose node or attempt has gone"),
            end => note!("the command in {task}: {end}"),
        }
    }
    if failures.len() > FAILURES_SHOWN {
        note!("it failed in {} other tasks too", failures.len() - FAILURES_SHOWN);
    }
    ends.iter().map(|(_, step)| code(step)).max().unwrap_or_default()
}
