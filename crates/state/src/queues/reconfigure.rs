//! Creates, changes and removes queues.

use std::sync::Arc;

use allot_model::{
    Clock, Name, QueueChanges, QueueId, QueuePath, QueueSettings, QueueTree, Template, Timestamp,
};

use super::{ClockId, Queue, Queues};
use crate::Rejection;

/// The settings of a queue that a placement rule creates under `parent`.
fn child_settings(parent: &QueueSettings, template: Option<&Template>) -> QueueSettings {
    template.map_or_else(|| parent.inherited(), |template| template.settings.clone())
}

impl Queues {
    /// Makes the tree match a queue file, or changes nothing.
    pub(crate) fn apply(&mut self, tree: &QueueTree, source: Arc<str>) -> Result<QueueChanges, Rejection> {
        for path in tree.queues.keys() {
            if let Some(queue) = self.at(path).filter(|queue| self.totals.contains_key(&queue.id))
                && queue.leaf != tree.is_leaf(path)
            {
                let in_use = if queue.leaf { Rejection::LeafInUse } else { Rejection::ParentInUse };
                return Err(in_use(path.clone()));
            }
        }
        let mut changes =
            QueueChanges { other: self.rules.differences(&tree.rules), ..QueueChanges::default() };
        let omitted: Vec<_> =
            self.in_tree_order().filter(|queue| !tree.queues.contains_key(&queue.path)).cloned().collect();
        omitted.iter().for_each(|queue| self.handle_omitted(queue, tree, &mut changes));
        self.declare(tree, &mut changes);
        self.source = source;
        self.rules = Arc::new(tree.rules.clone());
        Ok(changes)
    }

    /// Creates a leaf for a placement rule.
    pub(crate) fn create(&mut self, path: QueuePath, parent: &Queue) -> Arc<Queue> {
        self.insert(Queue {
            id: QueueId(self.last_id.0 + 1),
            path,
            parent: Some(parent.id),
            leaf: true,
            draining: false,
            created: true,
            settings: child_settings(&parent.settings, parent.template.as_ref()),
            template: None,
        })
    }

    /// Call this after a job has left `leaf`. Removes the draining queues, from `leaf` upwards, that now have
    /// no job, and returns their paths.
    pub(crate) fn remove_drained(&mut self, leaf: QueueId, now: Timestamp) -> Vec<QueuePath> {
        let is_empty = |queue: &&Arc<Queue>| !self.totals.contains_key(&queue.id);
        let drained: Vec<_> =
            self.ancestors(leaf).take_while(|queue| queue.draining && is_empty(queue)).cloned().collect();
        if self.get(leaf).filter(is_empty).is_some_and(|queue| queue.created) {
            self.empty_since.insert(leaf, now);
        }
        drained.iter().for_each(|queue| self.remove(queue));
        drained.iter().map(|queue| queue.path.clone()).collect()
    }

    /// Removes the queue, if a placement rule created it and it has no job.
    pub(crate) fn retire(&mut self, id: QueueId) -> Option<QueuePath> {
        let queue = self.get(id).filter(|_| self.empty_since.contains_key(&id))?.clone();
        self.remove(&queue);
        Some(queue.path.clone())
    }

    /// Handles a queue that the new queue file does not mention. A created queue stays as long as its parent
    /// does, and takes the new template. Any other queue is removed, or drains if it has jobs.
    fn handle_omitted(&mut self, queue: &Queue, tree: &QueueTree, changes: &mut QueueChanges) {
        let parent = queue.path.parent().filter(|parent| !tree.is_leaf(parent));
        let parent = parent.and_then(|parent| Some((tree.queues.get(&parent)?, tree.templates.get(&parent))));
        if let Some((parent, template)) = parent.filter(|_| queue.created) {
            let kept = Queue { draining: false, settings: child_settings(parent, template), ..queue.clone() };
            if kept != *queue {
                changes.changed.push(queue.path.clone());
                self.insert(kept);
            }
        } else if self.totals.contains_key(&queue.id) {
            changes.draining.push(queue.path.clone());
            let mut queue = Queue { draining: true, ..queue.clone() };
            let mut above = std::iter::successors(queue.path.parent(), QueuePath::parent);
            // The file no longer mentions the queue, so it inherits like any queue that has no settings of
            // its own.
            if let Some(kept) = above.find_map(|path| tree.queues.get(&path)) {
                queue.settings.preemption = kept.preemption;
            }
            self.insert(queue);
        } else {
            changes.removed.push(queue.path.clone());
            self.remove(queue);
        }
    }

    pub(super) fn declare(&mut self, tree: &QueueTree, changes: &mut QueueChanges) {
        for (path, settings) in &tree.queues {
            let known = self.at(path).cloned();
            let queue = Queue {
                id: known.as_ref().map_or(QueueId(self.last_id.0 + 1), |queue| queue.id),
                path: path.clone(),
                parent: path.parent().and_then(|parent| self.by_path.get(&parent).copied()),
                leaf: tree.is_leaf(path),
                draining: false,
                created: false,
                settings: settings.clone(),
                template: tree.templates.get(path).cloned(),
            };
            match known {
                Some(known) if *known == queue => continue,
                Some(_) => changes.changed.push(path.clone()),
                None => changes.added.push(path.clone()),
            }
            self.empty_since.remove(&queue.id);
            self.insert(queue);
        }
    }

    fn insert(&mut self, queue: Queue) -> Arc<Queue> {
        let queue = Arc::new(queue);
        self.last_id = self.last_id.max(queue.id);
        self.by_path.insert(queue.path.clone(), queue.id);
        self.children.extend(queue.parent.map(|parent| (parent, queue.id)));
        self.by_id.insert(queue.id, queue.clone());
        queue
    }

    fn remove(&mut self, queue: &Queue) {
        self.by_id.remove(&queue.id);
        self.by_path.remove(&queue.path);
        self.empty_since.remove(&queue.id);
        if let Some(parent) = queue.parent {
            self.children.remove(&(parent, queue.id));
        }
        let first = ClockId { queue: queue.id, pool: Name::default(), clock: Clock::Guarantee };
        while let Some(id) =
            self.clocks.get_next(&first).map(|(id, _)| id.clone()).filter(|id| id.queue == queue.id)
        {
            self.clocks.remove(&id);
        }
    }
}
