//! Chooses the nodes and GPUs for a task or a gang.

use std::borrow::Cow;

use allot_model::{NodeId, Packing, Resource};
use allot_state::WHOLE_GPU;
use rustc_hash::FxHashMap;

use super::fragmentation::GpuWorkload;
use super::index::NodeIndex;
use super::node_info::NodeInfo;
use super::{PoolNodes, key};
use crate::need::{Need, Part};

/// Of the distinct free fractions of a GPU that are large enough, only this many of the smallest are scored.
const SHARED_GPUS_SCORED: usize = 32;

/// The node and GPUs on which one task fits.
#[derive(Clone, Copy)]
pub(crate) struct Fit {
    /// The offset of the task's [`Part`].
    pub(crate) offset: u32,
    pub(crate) node: NodeId,
    pub(crate) devices: u64,
}

/// The nodes of one reservation, each as it will be once the reserver has started.
pub(crate) type ReservedNodes = FxHashMap<NodeId, NodeInfo>;

/// Chooses among a pool's free resources, leaving out those that are reserved.
#[derive(Clone, Copy)]
pub(crate) struct Picker<'a> {
    pub(crate) nodes: &'a PoolNodes,
    /// One entry for each of the pool's two possible reservations.
    reserved: [Option<&'a ReservedNodes>; 2],
}

impl PoolNodes {
    pub(crate) fn picker(&self) -> Picker<'_> {
        self.picker_excluding([None; 2])
    }

    pub(crate) fn picker_excluding<'a>(&'a self, reserved: [Option<&'a ReservedNodes>; 2]) -> Picker<'a> {
        Picker { nodes: self, reserved }
    }

    /// Finds where the task will fit once the stopping tasks are gone.
    pub(crate) fn find_projected(&self, part: &Part) -> Option<Fit> {
        let fit = |&(.., node): &(u64, u64, NodeId)| {
            let info = self.info(node).filter(|info| info.spec.passes(&part.filter))?;
            Some(Fit { offset: part.offset, node, devices: info.projected_fit(&part.request)? })
        };
        let mut with_stopping = self.by_projected_free.range(key(&part.request, NodeId(0))..);
        with_stopping.find_map(fit).or_else(|| self.picker().best_fit(part))
    }
}

impl<'a> Picker<'a> {
    pub(crate) fn fits(self, need: &Need) -> bool {
        need.one_task().map_or_else(|| self.gang(need).is_some(), |part| self.best_fit(part).is_some())
    }

    /// Chooses the fullest node on which the task fits, so that large gaps remain for large tasks.
    pub(crate) fn best_fit(self, part: &Part) -> Option<Fit> {
        let fit = |node| self.on(node, part);
        self.nodes.with_index(&part.filter, |index| index.fullest(&part.request).find_map(fit))
    }

    /// Chooses the emptiest node on which the task fits.
    pub(crate) fn worst_fit(self, part: &Part) -> Option<Fit> {
        let fit = |node| self.on(node, part);
        self.nodes.with_index(&part.filter, |index| index.emptiest(&part.request).find_map(fit))
    }

    /// Chooses a node according to the pool's `packing`.
    pub(crate) fn choose(self, part: &Part, workload: &GpuWorkload) -> Option<Fit> {
        match self.nodes.packing {
            Packing::Pack if workload.is_empty() => self.best_fit(part),
            // On a reserved node, the GPU that the index lists may be reserved while another is spare.
            Packing::Pack => {
                let fit = self
                    .nodes
                    .with_index(&part.filter, |index| self.least_fragmenting(index, part, workload));
                fit.or_else(|| self.best_fit(part))
            }
            Packing::Spread => self.nodes.with_index(&part.filter, |index| {
                let whole = |node| self.on_gpus_with(WHOLE_GPU, node, part);
                index.emptiest(&part.request).find_map(|node| whole(node).or_else(|| self.on(node, part)))
            }),
        }
    }

    /// Fits the task on `node`, if that passes the task's filter and has enough free.
    pub(crate) fn at(self, node: NodeId, part: &Part) -> Option<Fit> {
        self.nodes.info(node).filter(|info| info.spec.passes(&part.filter)).and_then(|_| self.on(node, part))
    }

    /// Finds a fit for every member of the gang, or returns `None`.
    pub(crate) fn gang(self, need: &Need) -> Option<Vec<Fit>> {
        self.nodes.in_either_order(need, |parts| self.parts(parts))
    }

    fn parts(self, parts: &[Part]) -> Option<Vec<Fit>> {
        let mut fits = Vec::new();
        let mut infos = FxHashMap::<NodeId, NodeInfo>::default();
        for part in parts {
            let wanted = fits.len() + part.count as usize;
            let spreads = self.nodes.packing == Packing::Spread;
            while fits.len() < wanted {
                let before = fits.len();
                let mut visit = |node| {
                    let Some(info) = self.info(node) else { return false };
                    let info = infos.entry(node).or_insert_with(|| info.into_owned());
                    for _ in 0..if spreads { 1 } else { wanted - fits.len() } {
                        let Some(devices) = info.fit(&part.request) else { break };
                        info.take(&part.request, devices);
                        fits.push(Fit { offset: part.offset, node, devices });
                    }
                    fits.len() == wanted
                };
                let is_done = self.nodes.with_index(&part.filter, |index| {
                    if spreads {
                        index.emptiest(&part.request).any(&mut visit)
                    } else {
                        index.fullest(&part.request).any(&mut visit)
                    }
                });
                if !is_done && (!spreads || fits.len() == before) {
                    return None;
                }
            }
        }
        Some(fits)
    }

    /// Scores only the fullest and the emptiest node for each GPU grant, so the cost does not grow with the
    /// pool.
    fn least_fragmenting(self, index: &NodeIndex, part: &Part, workload: &GpuWorkload) -> Option<Fit> {
        let request = &part.request;
        let gpus = request.get(&Resource::Gpu);
        let ends = |grant: u64| {
            let fit = |node| self.on_gpus_with(grant.min(WHOLE_GPU), node, part);
            Some([index.rising(grant, request).find_map(fit)?, index.falling(grant, request).find_map(fit)?])
        };
        // A node with no free GPU cannot strand one.
        if gpus == 0
            && let Some(fit) = index.rising(0, request).find_map(|node| self.on(node, part))
        {
            return Some(fit);
        }
        let shared = index.grants(gpus).take_while(|grant| *grant < WHOLE_GPU).filter_map(ends);
        let fits = shared.take(SHARED_GPUS_SCORED).chain(index.grants(gpus.max(WHOLE_GPU)).filter_map(ends));
        let loss = |fit: Fit| workload.loss(&self.nodes.by_id[&fit.node], request, fit.devices);
        fits.flatten().map(|fit| (loss(fit), fit)).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, fit)| fit)
    }

    fn on(self, node: NodeId, part: &Part) -> Option<Fit> {
        self.on_gpus_with(0, node, part)
    }

    fn on_gpus_with(self, free: u64, node: NodeId, part: &Part) -> Option<Fit> {
        Some(Fit { offset: part.offset, node, devices: self.info(node)?.fit_on(&part.request, free)? })
    }

    fn info(self, node: NodeId) -> Option<Cow<'a, NodeInfo>> {
        let later = self.reserved.iter().flatten().filter_map(|reserved| reserved.get(&node));
        let now = Cow::Borrowed(self.nodes.info(node)?);
        Some(later.fold(now, |info, later| Cow::Owned(info.excluding(later))))
    }
}
