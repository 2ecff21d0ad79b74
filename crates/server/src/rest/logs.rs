//! What an attempt has printed, as text.

use allot_model::JobRef;
use axum::Json;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::exchange::{Answer, Call};

use crate::error::Error;
use crate::service::logs::{LogChunk, LogRead, LogStatus, Output};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Query {
    /// By default, the first.
    group: Option<String>,
    #[serde(default)]
    index: u32,
    /// 0 for the latest.
    #[serde(default)]
    attempt: u32,
    /// The `next` of standard output in the reply before.
    #[serde(default)]
    stdout: u64,
    /// The same for standard error.
    #[serde(default)]
    stderr: u64,
    /// Reads each stream from no further back than so many bytes from its end.
    tail: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
pub struct Log {
    status: LogStatus,
    attempt: u32,
    /// The task is finished, and this is its last attempt.
    last: bool,
    /// Why it cannot be had.
    cause: Option<String>,
    stdout: LogText,
    stderr: LogText,
}

#[derive(Debug, PartialEq, Serialize, JsonSchema)]
struct LogText {
    /// Of its first byte. It is past the one asked for if what lay between is not kept.
    offset: u64,
    /// Bytes that are not UTF-8 become U+FFFD.
    text: String,
    /// Where to read on from. There is more for now if it is less than `written`.
    next: u64,
    written: u64,
}

impl LogText {
    /// A character that is cut in two is left for the next read.
    fn of(Output { offset, data, written }: Output, has_ended: bool) -> Self {
        let is_whole = has_ended && offset.saturating_add(data.len() as u64) >= written;
        let last = data.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_cut = !is_whole && str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let data = &data[..data.len() - if is_cut { last.len() } else { 0 }];
        Self {
            offset,
            text: String::from_utf8_lossy(data).into(),
            next: offset.saturating_add(data.len() as u64),
            written,
        }
    }
}

pub async fn read(Call { caller, path_parameter, query, .. }: Call<Query>) -> Answer<Log> {
    let Ok(job) = path_parameter.parse::<JobRef>();
    let job = caller.job(&job).await?;
    let group =
        query.group.map_or(Some(0), |name| job.spec.groups.iter().position(|group| *group.name == *name));
    let group = group.ok_or_else(|| Error::not_found(format!("job {} has no such group", job.id)))? as u32;
    let read = LogRead {
        task: (group, query.index),
        attempt: query.attempt,
        stdout_offset: query.stdout,
        stderr_offset: query.stderr,
        tail_bytes: query.tail,
        with_values: false,
    };
    let chunk = caller.read_logs(job.id, vec![read], false).await?.pop();
    let LogChunk { status, attempt, last, cause, stdout, stderr, .. } =
        chunk.ok_or_else(|| Error::internal("the read has no answer"))?;
    let [stdout, stderr] = [stdout, stderr].map(|output| LogText::of(output, status == LogStatus::Ended));
    Ok(Json(Log { status, attempt, last, cause, stdout, stderr }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_character_waits_for_its_other_half_unless_none_can_come() {
        let read = |data: &'static [u8], has_ended| {
            let text =
                LogText::of(Output { offset: 0, data: data.into(), written: data.len() as u64 }, has_ended);
            (text.text, text.next)
        };
        assert_eq!(read(b"a\xe2\x82", false), ("a".into(), 1));
        assert_eq!(read(b"a\xe2\x82", true), ("a\u{fffd}".into(), 3));
        assert_eq!(read(b"a\xff", false), ("a\u{fffd}".into(), 2));
    }
}
