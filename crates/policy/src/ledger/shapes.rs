//! The shapes of one pool: the distinct needs of its waiting tasks.
//!
//! Whether a task fits depends only on its need, so a backlog of any length takes few checks.

use std::collections::BTreeSet;
use std::sync::Arc;

use allot_model::{Filter, NodeId, Resources};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::ask::{LineId, ShapeId};
use crate::need::Need;
use crate::nodes::PoolNodes;

#[derive(Default)]
pub(crate) struct Shapes {
    shapes: Slab<Shape>,
    by_need: FxHashMap<Arc<Need>, ShapeId>,
    /// The shapes that may fit somewhere.
    active: BTreeSet<ShapeId>,
    /// The shapes that fitted nowhere, and for which no node has gained enough since.
    blocked: BTreeSet<ShapeId>,
}

struct Shape {
    need: Arc<Need>,
    /// How many groups with this shape are waiting.
    groups: usize,
    /// The lines that are parked until the shape fits.
    parked: BTreeSet<LineId>,
    /// A node that had plenty free for this shape, and so is checked first.
    hint: Option<NodeId>,
}

impl Shapes {
    pub(crate) fn acquire(&mut self, need: Need) -> ShapeId {
        let id = self.by_need.get(&need).copied().unwrap_or_else(|| {
            let need = Arc::new(need);
            let shape = Shape { need: need.clone(), groups: 0, parked: BTreeSet::new(), hint: None };
            let id = self.shapes.insert(shape);
            self.by_need.insert(need, id);
            self.active.insert(id);
            id
        });
        self.shapes[id].groups += 1;
        id
    }

    pub(crate) fn release(&mut self, id: ShapeId) {
        self.shapes[id].groups -= 1;
        if self.shapes[id].groups == 0 {
            self.by_need.remove(&self.shapes.remove(id).need);
            self.active.remove(&id);
            self.blocked.remove(&id);
        }
    }

    pub(crate) fn need(&self, id: ShapeId) -> &Arc<Need> {
        &self.shapes[id].need
    }

    pub(crate) fn request(&self, id: ShapeId) -> &Resources {
        &self.need(id).total
    }

    pub(crate) fn filters(&self) -> impl Iterator<Item = &Filter> {
        self.by_need.keys().flat_map(|need| &need.parts).map(|part| &part.filter)
    }

    /// Whether the shape fits now. If it does not, it is marked as blocked.
    pub(crate) fn fits(&mut self, id: ShapeId, nodes: &PoolNodes) -> bool {
        if self.blocked.contains(&id) {
            return false;
        }
        let Shape { need, hint, .. } = &mut self.shapes[id];
        let fits = match need.one_task() {
            Some(part) => {
                let on_hint = hint.and_then(|node| nodes.picker().at(node, part));
                *hint = on_hint.or_else(|| nodes.picker().worst_fit(part)).map(|fit| fit.node);
                hint.is_some()
            }
            None => nodes.picker().fits(need),
        };
        if !fits {
            self.active.remove(&id);
            self.blocked.insert(id);
        }
        fits
    }

    pub(crate) fn any_fits(&mut self, nodes: &PoolNodes) -> bool {
        while let Some(&id) = self.active.first() {
            if self.fits(id, nodes) {
                return true;
            }
        }
        false
    }

    /// The shapes that may fit.
    pub(crate) fn active(&self) -> impl Iterator<Item = (ShapeId, &Need)> {
        self.active.iter().map(|id| (*id, &**self.need(*id)))
    }

    pub(crate) fn park(&mut self, line: LineId) {
        self.shapes[line.shape].parked.insert(line);
    }

    /// Unblocks the shapes that have a task which fits on one of the `gained` nodes, or every shape if `all`
    /// is set. Returns their parked lines.
    pub(crate) fn unblock(&mut self, gained: &[NodeId], all: bool, nodes: &PoolNodes) -> Vec<LineId> {
        let mut lines = Vec::new();
        if gained.is_empty() && !all {
            return lines;
        }
        self.blocked.retain(|&id| {
            let shape = &mut self.shapes[id];
            let has_gained = |part| gained.iter().any(|node| nodes.picker().at(*node, part).is_some());
            let fits = all || shape.need.parts.iter().any(has_gained);
            if fits {
                self.active.insert(id);
                lines.extend(std::mem::take(&mut shape.parked));
            }
            !fits
        });
        lines
    }
}
