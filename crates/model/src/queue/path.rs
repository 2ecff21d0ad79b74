//! The names of queues.

use std::str::FromStr;

use derive_more::Display;
use serde::{Deserialize, Serialize};

use crate::name::require;
use crate::{Invalid, Name, check_text, limits};

/// A queue's full name, such as `root.prod.etl`. Each parent sorts just before its subtree.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, Display)]
#[serde(transparent)]
pub struct QueuePath(Name);

impl QueuePath {
    pub fn root() -> Self {
        Self("root".into())
    }

    /// Where a job goes if it names no queue.
    pub fn default_leaf() -> Self {
        Self("root.default".into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn parent(&self) -> Option<Self> {
        self.0.rsplit_once('.').map(|(parent, _)| Self(parent.into()))
    }

    /// The queue at `relative` below this one.
    pub fn join(&self, relative: &str) -> Result<Self, Invalid> {
        format!("{self}.{relative}").parse()
    }

    pub fn is_below(&self, ancestor: &Self) -> bool {
        self.0.strip_prefix(ancestor.as_str()).is_some_and(|rest| rest.starts_with('.'))
    }

    /// The last part of the path.
    pub fn name(&self) -> &str {
        self.0.rsplit_once('.').map_or(&self.0, |(_, name)| name)
    }

    /// The root's depth is zero.
    pub fn depth(&self) -> usize {
        self.0.matches('.').count()
    }
}

impl Ord for QueuePath {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        // The dot sorts before every character of a name, so paths are compared part by part.
        let rank = |byte: u8| if byte == b'.' { 0 } else { byte };
        self.0.bytes().map(rank).cmp(other.0.bytes().map(rank))
    }
}

impl PartialOrd for QueuePath {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

/// The prefix `root.` is optional.
impl FromStr for QueuePath {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut parts = text.trim().split('.').peekable();
        parts.next_if(|first| first.eq_ignore_ascii_case("root"));
        let mut path = String::from("root");
        for (depth, part) in parts.enumerate() {
            require!(depth < limits::QUEUE_DEPTH, "a queue is more than {} levels deep", limits::QUEUE_DEPTH);
            check_text("a queue's name", part)?;
            require!(
                part.chars().all(|c| c.is_alphanumeric() || "-_@".contains(c)),
                "queue name {part:?} may hold only letters, digits and - _ @"
            );
            path.push('.');
            path.push_str(part);
        }
        Ok(Self(path.into()))
    }
}
