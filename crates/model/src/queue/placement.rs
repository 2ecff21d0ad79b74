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
    /// The rule's queue is looked for below this one.
    pub parent: QueuePath,
    /// Or else below a child of it that exists, and that this rule names.
    pub under: Option<PlacementRule>,
    /// Makes the queue if there is none.
    pub create: bool,
    /// Those for whom it holds, if not all.
    pub only: Option<Access>,
    pub except: Option<Access>,
    /// A queue that the job names and cannot have is passed over, rather than refused.
    pub lenient: bool,
}

impl PlacementRule {
    /// The rules that a queue file names by a word alone.
    pub fn plain() -> [(&'static str, Self); 5] {
        [
            ("requested", Self::Requested),
            ("user", Self::User),
            ("group", Self::Group),
            ("namespace", Self::Label(NAMESPACE.into())),
            ("reject", Self::Reject),
        ]
    }

    /// Best first. A name that cannot be a queue's is left out.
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

/// `path` as it is if it is already there, and otherwise taken as relative to `parent`.
fn below(parent: &QueuePath, path: &QueuePath) -> Option<QueuePath> {
    match path.as_str().split_once('.') {
        Some((_, relative)) if !path.is_below(parent) => parent.join(relative).ok(),
        _ => Some(path.clone()),
    }
}

impl QueuePlacement {
    /// For everyone, below the root.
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

    pub fn holds_for(&self, owner: &Identity) -> bool {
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

    /// The queue that it names for every job.
    pub fn fixed_queue(&self) -> Option<QueuePath> {
        match &self.rule {
            PlacementRule::Fixed(path) if self.under.is_none() => below(&self.parent, path),
            _ => None,
        }
    }

    /// The queue below which it makes others.
    pub fn nursery(&self) -> Option<QueuePath> {
        match &self.rule {
            _ if !self.create || self.under.is_some() => None,
            PlacementRule::Reject => None,
            PlacementRule::Fixed(_) => self.fixed_queue()?.parent(),
            _ => Some(self.parent.clone()),
        }
    }

    /// Whether it may make a child of `path`.
    pub fn makes_below(&self, path: &QueuePath) -> bool {
        let reaches_down = self.rule == PlacementRule::Requested || self.under.is_some();
        self.nursery().as_ref() == Some(path) || self.create && reaches_down && path.is_below(&self.parent)
    }
}
