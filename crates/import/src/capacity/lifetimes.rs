//! The lifetimes of applications, which become time limits.

use std::time::Duration;

use allot_model::file::ParseError;
use allot_model::limits;

use crate::plan::{Plan, Settings};
use crate::tree::Node;

const DIFFERENCES: &str = "this lifetime becomes a time limit, which counts from each task's start and not from the \
                           submission; a job that asks for more than the maximum is refused, and not cut short";

/// A queue's lifetimes in seconds, after inheritance. Zero means that there is none.
#[derive(Clone, Copy, Default)]
pub struct Lifetimes {
    max: u64,
    /// This is `None` if neither the queue nor any above it has a default.
    default: Option<u64>,
}

impl Lifetimes {
    /// Returns a child's lifetimes, given its own properties.
    pub fn of_child(
        self,
        max: Option<&Node>,
        default: Option<&Node>,
        plan: &mut Plan,
    ) -> Result<Self, ParseError> {
        let max = read(max, plan)?.unwrap_or(self.max);
        let own_default = read(default, plan)?;
        if let Some(node) = default.filter(|_| max > 0 && own_default > Some(max)) {
            return Err(node.error(format!("`{}` is longer than the maximum of {max} seconds", node.name)));
        }
        // As in YARN, a queue with no maximum inherits no default.
        let inherited = self.default.map(|_| self.effective_default().min(max));
        Ok(Self { max, default: own_default.or(inherited) })
    }

    fn effective_default(self) -> u64 {
        self.default.filter(|seconds| *seconds > 0).unwrap_or(self.max)
    }

    /// Only leaves get the settings, because a child in YARN can lift its parent's maximum.
    pub fn set_on_leaf(self, leaf: &mut Settings) {
        let limit = |seconds: u64| (seconds > 0).then(|| Duration::from_secs(seconds));
        leaf.default_time_limit = limit(self.effective_default());
        leaf.max_time_limit = limit(self.max);
    }
}

/// A negative lifetime is not set. One that is too long for a time limit is as good as none.
fn read(node: Option<&Node>, plan: &mut Plan) -> Result<Option<u64>, ParseError> {
    let Some(node) = node else { return Ok(None) };
    let seconds = u64::try_from(node.number::<i64>()?).ok();
    let seconds = seconds.map(|seconds| if seconds > limits::DURATION_SECS { 0 } else { seconds });
    if seconds > Some(0) {
        plan.remark(node, DIFFERENCES);
    }
    Ok(seconds)
}
