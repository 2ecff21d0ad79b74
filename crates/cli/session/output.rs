//! Prints what steps write.

use allot_api::{LogEvent, LogItem, StepEnd, StepEvent, StepOutput};
use allot_model::{AttemptId, End};
use anyhow::Result;
use futures_util::{StreamExt, stream};

use crate::watch::{Printer, Sink};

/// Each event may hold half a mebibyte.
const EVENTS_AT_ONCE: usize = 16;

/// Prints until every step has ended, and returns how they did. With no printer the bytes are unchanged.
pub async fn print(
    outputs: Vec<(AttemptId, StepOutput)>,
    mut printer: Option<Printer>,
) -> Result<Vec<(AttemptId, StepEnd)>> {
    let streams = outputs.into_iter().map(|(attempt, output)| {
        Box::pin(stream::unfold(Some(output), move |output| async move {
            let mut output = output?;
            let event = next_event(&mut output).await;
            let has_more = matches!(event, Ok(StepEvent::Output(..)));
            Some(((attempt, event), has_more.then_some(output)))
        }))
    });
    let mut batches = stream::select_all(streams).ready_chunks(EVENTS_AT_ONCE);
    let mut ends = Vec::new();
    while let Some(batch) = batches.next().await {
        let mut items = Vec::new();
        for (attempt, event) in batch {
            let event = match event? {
                StepEvent::Output(stream, bytes) => LogEvent::Output(stream, bytes),
                StepEvent::Ended(end) => {
                    ends.push((attempt, end));
                    LogEvent::Done
                }
            };
            items.push(LogItem { attempt, event });
        }
        let pieces = match &mut printer {
            Some(printer) => printer.render(items)?,
            None => items.into_iter().filter_map(unchanged).collect(),
        };
        Sink::write_all(pieces).await?;
    }
    ends.sort_by_key(|(attempt, _)| *attempt);
    Ok(ends)
}

/// A step that the cluster has forgotten is one failure among the others, which go on.
async fn next_event(output: &mut StepOutput) -> allot_api::Result<StepEvent> {
    let lost = StepEvent::Ended(StepEnd { end: End::NodeLost, with_attempt: false });
    Ok(allot_stdio::unless_ended(output.next().await)?.unwrap_or(lost))
}

fn unchanged(item: LogItem) -> Option<(Sink, Vec<u8>)> {
    let LogEvent::Output(stream, bytes) = item.event else { return None };
    Some((Sink::Task(stream), bytes.into()))
}
