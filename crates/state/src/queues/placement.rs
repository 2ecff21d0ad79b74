//! Which queue a job goes in, and who may do what there.

use std::sync::Arc;

use allot_model::limits::Limits;
use allot_model::{Access, Identity, Labels, PlacementRule, QueueId, QueuePath, QueueSettings};

use super::{Queue, Queues};
use crate::Rejection;

#[derive(Clone)]
pub(crate) enum Destination {
    Existing(Arc<Queue>),
    New { path: QueuePath, parent: Arc<Queue> },
}

impl Destination {
    /// The nearest queue that exists and, if a queue is to be created below it, the template's settings.
    pub(crate) fn nearest_and_template(&self) -> (QueueId, Option<&QueueSettings>) {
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
        identity.is_admin() || self.is_listed(queue, None, |own| &own.admin, identity).unwrap_or(false)
    }

    /// Applies the placement rules. The first rule that gives a queue wins. Only the rule `requested` can end
    /// the search with a refusal, so that a job that names a wrong queue does not land in another unnoticed.
    pub(crate) fn place(
        &self,
        requested: Option<&QueuePath>,
        labels: &Labels,
        owner: &Identity,
        limits: &Limits,
    ) -> Result<Destination, Rejection> {
        if self.rules.placement.is_empty() {
            return self.enter(requested.cloned().unwrap_or_else(QueuePath::default_leaf), owner);
        }
        let mut refusal = None;
        let rules = self.rules.placement.iter().filter(|placement| placement.applies_to(owner));
        for placement in rules.take_while(|placement| placement.rule != PlacementRule::Reject) {
            let is_strict = placement.rule == PlacementRule::Requested && !placement.lenient;
            let paths = placement.candidates(requested, labels, owner);
            // Among a user's groups, one whose queue exists is preferred to one whose queue must be created.
            for create in [false, true].into_iter().filter(|create| placement.create || !create) {
                for path in &paths {
                    match self.enter_or_create(path.clone(), create.then_some(limits), owner) {
                        Ok(destination) => return Ok(destination),
                        Err(Rejection::NoSuchQueue(_)) if create != placement.create => {}
                        Err(rejection) if is_strict => return Err(rejection),
                        Err(Rejection::NoSuchQueue(_)) => {}
                        Err(rejection) => refusal = refusal.or(Some(rejection)),
                    }
                }
            }
        }
        Err(refusal.unwrap_or_else(|| Rejection::NoQueueMatched(owner.user.clone())))
    }

    /// The lowest `max_priority` on the path to the root applies, except to the admins of the queue that sets
    /// it.
    pub(crate) fn check_priority(
        &self,
        destination: &Destination,
        asked: i32,
        owner: &Identity,
    ) -> Result<(), Rejection> {
        let (queue, template) = destination.nearest_and_template();
        let of_template = self.get(queue).zip(template.and_then(|settings| settings.max_priority));
        let ceilings = self.ancestors(queue).filter_map(|queue| Some((queue, queue.settings.max_priority?)));
        let exceeded = ceilings
            .chain(of_template)
            .filter(|(queue, most)| asked > *most && !self.is_admin(queue.id, owner));
        let Some((queue, most)) = exceeded.min_by_key(|(_, most)| *most) else { return Ok(()) };
        Err(Rejection::PriorityTooHigh { queue: queue.path.clone(), asked, most })
    }

    /// Checks that `owner` may submit to an existing queue.
    pub(crate) fn enter(&self, path: QueuePath, owner: &Identity) -> Result<Destination, Rejection> {
        self.enter_or_create(path, None, owner)
    }

    /// With `create`, a missing queue may be created within those limits.
    fn enter_or_create(
        &self,
        path: QueuePath,
        create: Option<&Limits>,
        owner: &Identity,
    ) -> Result<Destination, Rejection> {
        let destination = if let Some(queue) = self.at(&path) {
            ensure!(queue.leaf, Rejection::NotALeaf(path));
            ensure!(!queue.draining, Rejection::Draining(path));
            Destination::Existing(queue.clone())
        } else {
            let parent = path.parent().and_then(|parent| self.at(&parent));
            let parent = parent.filter(|parent| !parent.leaf && !parent.draining);
            let Some((parent, limits)) = parent.zip(create) else { return Err(Rejection::NoSuchQueue(path)) };
            ensure!(self.by_id.len() < limits.queues, Rejection::TooManyQueues);
            Destination::New { path: path.clone(), parent: parent.clone() }
        };
        let (queue, template) = destination.nearest_and_template();
        let may_submit = owner.is_admin()
            || self.is_listed(queue, template, |own| &own.submit, owner).unwrap_or(true)
            || self.is_listed(queue, template, |own| &own.admin, owner).unwrap_or(false);
        ensure!(may_submit, Rejection::MayNotSubmit { user: owner.user.clone(), queue: path });
        Ok(destination)
    }

    /// Whether `identity` is in the nearest access list, looking at `below` and then from `queue` up to the
    /// root. Returns None if there is no list.
    fn is_listed(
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
