//! Hides task credentials in a log from a reader who may not work inside the job.
//!
//! Many jobs print their variables. A queue's admins and the owner's other tasks may read such a log, and with the
//! credential they could start steps in the job and use its secrets. The mask is as long as what it hides, so
//! offsets are the same for every reader.

use allot_model::TokenHash;
use allot_state::Job;

use super::{LogChunk, LogRead, Output};
use crate::auth::Caller;

const PREFIX: &[u8] = TokenHash::TASK_PREFIX.as_bytes();
const TAG_BYTES: usize = 64;
/// No credential is longer than this.
const LONGEST: usize = 160;
/// Fewer bytes from the end of a tag are of no use.
const HARMLESS_BYTES: usize = 16;

impl Caller {
    /// A reader chooses its offsets, so a chunk that may start within a credential is judged with the bytes before it.
    pub(super) async fn mask_credentials(&self, job: &Job, reads: &[LogRead], chunks: &mut [LogChunk]) {
        let needs_context =
            |chunk: &LogChunk| may_start_within(&chunk.stdout) || may_start_within(&chunk.stderr);
        let start = |output: &Output| output.offset.saturating_sub(LONGEST as u64);
        let earlier = reads.iter().zip(&*chunks).filter(|(_, chunk)| needs_context(chunk));
        let earlier = Vec::from_iter(earlier.map(|(read, chunk)| LogRead {
            task: read.task,
            attempt: chunk.attempt,
            stdout_offset: start(&chunk.stdout),
            stderr_offset: start(&chunk.stderr),
            tail_bytes: None,
            with_values: false,
        }));
        let mut earlier = self.read_chunks(job, &earlier, false).await.unwrap_or_default().into_iter();
        for chunk in chunks {
            let before = if needs_context(chunk) { earlier.next() } else { None };
            mask_output(&mut chunk.stdout, before.as_ref().map(|before| &before.stdout));
            mask_output(&mut chunk.stderr, before.as_ref().map(|before| &before.stderr));
        }
    }
}

fn count(bytes: &[u8], most: usize, is_wanted: impl Fn(&u8) -> bool) -> usize {
    bytes.iter().take(most).take_while(|byte| is_wanted(byte)).count()
}

/// How many bytes at the start could be the rest of a credential.
fn leading_word(data: &[u8]) -> usize {
    count(data, LONGEST, |byte| byte.is_ascii_hexdigit() || *byte == b'.' || PREFIX.contains(byte))
}

fn may_start_within(output: &Output) -> bool {
    let word = leading_word(&output.data);
    output.offset > 0 && word > 0 && word >= HARMLESS_BYTES.min(output.data.len())
}

/// `earlier` was read from [`LONGEST`] bytes before `output`. If it lacks them, the first word is hidden.
fn mask_output(output: &mut Output, earlier: Option<&Output>) {
    let wanted = output.offset.min(LONGEST as u64);
    let context = earlier
        .filter(|earlier| earlier.offset == output.offset - wanted)
        .and_then(|earlier| earlier.data.get(..wanted as usize));
    let mut bytes = [context.unwrap_or_default(), &output.data].concat();
    mask(&mut bytes);
    if context.is_none() && may_start_within(output) {
        bytes[..leading_word(&output.data)].fill(b'*');
    }
    output.data = bytes.split_off(context.map_or(0, <[u8]>::len)).into();
}

/// Hides the tag of each credential, also of one that the end cuts short.
fn mask(bytes: &mut [u8]) {
    for start in 0..bytes.len() {
        let Some(rest) = bytes[start..].strip_prefix(PREFIX) else { continue };
        let id = count(rest, LONGEST, |byte| byte.is_ascii_digit() || *byte == b'.');
        if let [b'_', tag @ ..] = &mut bytes[start + PREFIX.len() + id..] {
            let length = count(tag, TAG_BYTES, u8::is_ascii_hexdigit);
            tag[..length].fill(b'*');
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn part(log: &str, start: usize, end: usize) -> Output {
        Output { offset: start as u64, data: log.as_bytes()[start..end].to_vec().into(), written: 0 }
    }

    fn shown(log: &str, start: usize, end: usize, has_context: bool) -> String {
        let mut output = part(log, start, end);
        let earlier = part(log, start.saturating_sub(LONGEST), log.len());
        let is_read = has_context && may_start_within(&output);
        mask_output(&mut output, is_read.then_some(&earlier));
        String::from_utf8(output.data.to_vec()).unwrap()
    }

    #[test]
    fn no_choice_of_offsets_shows_more_than_the_harmless_end_of_a_tag() {
        let id = format!("{}.{1}.{1}.{1}", u64::MAX, u32::MAX);
        let log = format!("{}T=allot_task_{id}_{}\nnext\n", "-".repeat(LONGEST), "e".repeat(TAG_BYTES));
        let useful_end = log.find('\n').unwrap() - HARMLESS_BYTES;
        for start in 0..=useful_end {
            for end in start..=log.len() {
                for has_context in [true, false] {
                    let text = shown(&log, start, end, has_context);
                    assert!(text.len() == end - start && !text.replace("\nne", "").contains('e'), "{text}");
                }
            }
        }
    }

    #[test]
    fn a_digest_is_not_taken_for_a_tag() {
        let log = format!("allot_task_ and allot_task_7.0.0.1_ {}\n", "e".repeat(TAG_BYTES));
        for start in 0..log.len() {
            assert_eq!(shown(&log, start, log.len(), true), log[start..]);
        }
    }
}
