//! Which queue a job goes in, and who may do what there.

use std::sync::Arc;

use allot_model::{Access, Identity, Labels, PlacementRule, QueueId, QueuePath, QueueSettings, limits};

use super::{Queue, Queues};
use crate::Rejection;

#[derive(Clone)]
pub(crate) enum Destination {
    Existing(Arc<Queue>),
    New { path: QueuePath, parent: Arc<Queue> },
}

impl Destination {
    /// The nearest queue that exists, and the settings of the one that is to be made below it.
    pub(crate) fn lineage(&self) -> (QueueId, Option<&QueueSettings>) {
        match self {
            Self::Existing(queue) => (queue.id, None),
            Self::New { parent, .. } => {
                (parent.id, parent.template.as_ref().map(|template| &template.settings))
            }
        }
    }
}

impl Queues {
    /// A cluster's admins administer every queue.
    pub fn is_admin(&self, queue: QueueId, identity: &Identity) -> bool {
        identity.is_admin() || self.lists(queue, None, |own| &own.admin, identity).unwrap_or(false)
    }

    /// The first rule that answers wins. Only `requested` answers with a refusal: a job that
    /// names a queue wrongly must not land in another unnoticed.
    pub(crate) fn place(
        &self,
        requested: Option<&QueuePath>,
        labels: &Labels,
        owner: &Identity,
    ) -> Result<Destination, Rejection> {
        if self.rules.placement.is_empty() {
            return self.enter(requested.cloned().unwrap_or_else(QueuePath::default_leaf), false, owner);
        }
        let mut refusal = None;
        for placement in self
            .rules
            .placement
            .iter()
            .filter(|placement| placement.holds_for(owner))
            .take_while(|placement| placement.rule != PlacementRule::Reject)
        {
            let paths = placement.candidates(requested, labels, owner);
            // Of a user's groups, one whose queue exists comes first.
            for create in [false, true].into_iter().filter(|create| placement.create || !create) {
                for path in &paths {
                    match self.enter(path.clone(), create, owner) {
                        Ok(destination) => return Ok(destination),
                        Err(Rejection::NoSuchQueue(_)) if create != placement.create => {}
                        Err(rejection)
                            if placement.rule == PlacementRule::Requested && !placement.lenient =>
                        {
                            return Err(rejection);
                        }
                        Err(Rejection::NoSuchQueue(_)) => {}
                        Err(rejection) => refusal = refusal.or(Some(rejection)),
                    }
                }
            }
        }
        Err(refusal.unwrap_or_else(|| Rejection::Unplaced(owner.user.clone())))
    }

    /// The lowest ceiling on the way to the root holds, for all but the admins of the queue that sets it.
    pub(crate) fn check_priority(
        &self,
        destination: &Destination,
        asked: i32,
        owner: &Identity,
    ) -> Result<(), Rejection> {
        let (queue, template) = destination.lineage();
        let made = self.get(queue).zip(template.and_then(|settings| settings.max_priority));
        let ceilings =
            self.ancestors(queue).filter_map(|queue| Some((queue, queue.settings.max_priority?))).chain(made);
        let passed = ceilings.filter(|(queue, most)| asked > *most && !self.is_admin(queue.id, owner));
        passed.min_by_key(|(_, most)| *most).map_or(Ok(()), |(queue, most)| {
            Err(Rejection::PriorityTooHigh { queue: queue.path.clone(), asked, most })
        })
    }

    pub(crate) fn enter(
        &self,
        path: QueuePath,
        create: bool,
        owner: &Identity,
    ) -> Result<Destination, Rejection> {
        let parent = || self.at(&path.parent()?).filter(|parent| create && !parent.leaf && !parent.draining);
        let destination = match (self.at(&path), parent()) {
            (Some(queue), _) if !queue.leaf => return Err(Rejection::NotALeaf(path)),
            (Some(queue), _) if queue.draining => return Err(Rejection::Draining(path)),
            (Some(queue), _) => Destination::Existing(queue.clone()),
            (None, None) => return Err(Rejection::NoSuchQueue(path)),
            (None, Some(_)) if self.by_id.len() >= limits::QUEUES => return Err(Rejection::TooManyQueues),
            (None, Some(parent)) => Destination::New { path: path.clone(), parent: parent.clone() },
        };
        let (queue, template) = destination.lineage();
        let may_submit = owner.is_admin()
            || self.lists(queue, template, |own| &own.submit, owner).unwrap_or(true)
            || self.lists(queue, template, |own| &own.admin, owner).unwrap_or(false);
        if may_submit {
            Ok(destination)
        } else {
            Err(Rejection::MayNotSubmit { user: owner.user.clone(), queue: path })
        }
    }

    /// Whether the nearest list, from `below` and then `queue` upward, has `identity`. `None` if there is no list.
    fn lists(
        &self,
        queue: QueueId,
        below: Option<&QueueSettings>,
        which: impl Fn(&QueueSettings) -> &Option<Access>,
        identity: &Identity,
    ) -> Option<bool> {
        let mut settings = below.into_iter().chain(self.ancestors(queue).map(|queue| &queue.settings));
        settings.find_map(|own| which(own).as_ref()).map(|list| list.admits(identity))
    }
}
