//! What was left out of an archive, and why. The archive carries this as comments, so whoever unpacks it is told too.

use std::fmt::Display;
use std::path::Path;

/// How many entries are named for each cause. The others are counted.
const NAMED: usize = 100;
/// A longer name is shortened in the middle.
const NAME_CHARS: usize = 400;
const LOST: &str = "allot: lost: ";
const SKIPPED: &str = "allot: skipped: ";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Omission {
    /// One line, which names the entry.
    pub text: String,
    /// Whether the contents of a file are missing. A socket or a link has none.
    pub is_loss: bool,
}

impl Omission {
    pub(super) fn comment(self) -> String {
        [if self.is_loss { LOST } else { SKIPPED }, &self.text].concat()
    }

    pub(super) fn from_comment(comment: &str) -> Option<Self> {
        let text = comment.strip_prefix(LOST).or(comment.strip_prefix(SKIPPED))?;
        Some(Self { text: text.into(), is_loss: comment.starts_with(LOST) })
    }
}

#[derive(Clone, Copy)]
pub(super) enum Cause {
    /// A file or a folder could not be saved.
    Lost,
    /// An archive cannot hold this entry.
    Unsupported,
    /// The task did not write this entry.
    Stale,
}

/// For each cause, the named entries and the number of the others.
#[derive(Clone, Default)]
pub(super) struct Omissions([(Vec<String>, u64); 3]);

impl Omissions {
    pub fn add(&mut self, cause: Cause, name: &Path, why: impl Display) {
        let (named, others) = &mut self.0[cause as usize];
        if named.len() < NAMED {
            named.push(format!("{} {}", shorten(&format!("{name:?}")), shorten(&why.to_string())));
        } else {
            *others += 1;
        }
    }

    pub fn list(&self) -> Vec<Omission> {
        let of = |(at, (named, others)): (usize, &(Vec<String>, u64))| {
            let rest = (*others > 0).then(|| format!("{others} more like those"));
            let is_loss = at == Cause::Lost as usize;
            Vec::from_iter(named.iter().cloned().chain(rest).map(|text| Omission { text, is_loss }))
        };
        self.0.iter().enumerate().flat_map(of).collect()
    }
}

fn shorten(text: &str) -> String {
    let chars: Vec<_> = text.chars().collect();
    if chars.len() <= NAME_CHARS {
        return text.into();
    }
    let [start, end] =
        [&chars[..NAME_CHARS / 2], &chars[chars.len() - NAME_CHARS / 2..]].map(String::from_iter);
    format!("{start}...{end}")
}
