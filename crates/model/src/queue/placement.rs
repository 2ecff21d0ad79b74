//! Rules that choose a job's queue.

use serde::{Deserialize, Serialize};

use crate::{Access, Identity, Labels, NAMESPACE, QueuePath};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PlacementRule {
    /// The queue that the job names.
    Requested,
    /// The queue named after the job's owner.
    User,
    /// A queue named after one of the owner's groups.
    Group,
    Fixed(QueuePath),
    Reject,
    /// The queue named after the value of one of the job's labels.
    Label(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueuePlacement {
    pub rule: PlacementRule,
    /// The rule looks for its queue below this parent.
    pub parent: QueuePath,
    /// If set, the rule looks one level further down, below the existing child of `parent` that this names.
    pub under: Option<PlacementRule>,
    /// Whether the rule creates the queue if it does not exist.
    pub create: bool,
    /// The users to whom the rule applies. None means everyone.
    pub only: Option<Access>,
    pub except: Option<Access>,
    /// Whether a job that names a queue that it cannot have moves on to the next rule, and is not refused.
    pub lenient: bool,
}

impl PlacementRule {
    /// The rules that a queue file names by a single word.
    pub fn plain() -> [(&'static str, Self); 5] {
        [
            ("requested", Self::Requested),
            ("user", Self::User),
            ("group", Self::Group),
            ("namespace", Self::Label(NAMESPACE.into())),
            ("reject", Self::Reject),
        ]
    }

    /// The queues that the rule names, best first. A name that is not valid for a queue is left out.
    fn names(
        &self,
        parent: &QueuePath,
        requested: Option<&QueuePath>,
        labels: &Labels,
        owner: &Identity,
    ) -> Vec<QueuePath> {
        // A dot would start another level.
        let named = |name: &str| parent.join(&name.replace('.', "_dot_").replace(':', "_colon_")).ok();
        match self {
            Self::Requested => requested.and_then(|path| below(parent, path)).into_iter().collect(),
            Self::User => named(&owner.user).into_iter().collect(),
            Self::Group => owner.groups.iter().filter_map(|group| named(group)).collect(),
            Self::Fixed(path) => below(parent, path).into_iter().collect(),
            Self::Label(key) => labels.get(key).and_then(|value| named(value)).into_iter().collect(),
            Self::Reject => Vec::new(),
        }
    }
}

/// Returns `path` if it is already below `parent`, and otherwise takes it as relative to `parent`.
fn below(parent: &QueuePath, path: &QueuePath) -> Option<QueuePath> {
    match path.as_str().split_once('.') {
        Some((_, relative)) if !path.is_below(parent) => parent.join(relative).ok(),
        _ => Some(path.clone()),
    }
}

impl QueuePlacement {
    /// A rule that applies to everyone, and looks below the root.
    pub fn new(rule: PlacementRule, create: bool) -> Self {
        Self {
            rule,
            parent: QueuePath::root(),
            under: None,
            create,
            only: None,
            except: None,
            lenient: false,
        }
    }

    pub fn applies_to(&self, owner: &Identity) -> bool {
        self.only.as_ref().is_none_or(|only| only.admits(owner))
            && self.except.as_ref().is_none_or(|except| !except.admits(owner))
    }

    /// The queues that the rule names, best first.
    pub fn candidates(
        &self,
        requested: Option<&QueuePath>,
        labels: &Labels,
        owner: &Identity,
    ) -> Vec<QueuePath> {
        let names = |rule: &PlacementRule, parent: &QueuePath| rule.names(parent, requested, labels, owner);
        match &self.under {
            None => names(&self.rule, &self.parent),
            Some(under) => {
                names(under, &self.parent).iter().flat_map(|parent| names(&self.rule, parent)).collect()
            }
        }
    }

    /// The rule's queue, if it is the same for every job.
    pub fn fixed_queue(&self) -> Option<QueuePath> {
        match &self.rule {
            PlacementRule::Fixed(path) if self.under.is_none() => below(&self.parent, path),
            _ => None,
        }
    }

    /// The queue under which the rule creates queues.
    pub fn creates_under(&self) -> Option<QueuePath> {
        match &self.rule {
            _ if !self.create || self.under.is_some() => None,
            PlacementRule::Reject => None,
            PlacementRule::Fixed(_) => self.fixed_queue()?.parent(),
            _ => Some(self.parent.clone()),
        }
    }

    /// Whether the rule may create a child of `path`.
    pub fn may_create_under(&self, path: &QueuePath) -> bool {
        let reaches_down = self.rule == PlacementRule::Requested || self.under.is_some();
        self.creates_under().as_ref() == Some(path)
            || self.create && reaches_down && path.is_below(&self.parent)
    }
}
